"""What derives from ratings: a run's latest one, and a row of `run_scores` for each agent version that had the run.

Means are taken when they are asked for, so a rating that is replaced or erased leaves no total to correct.
"""

from collections.abc import Sequence

from turnwire import v1 as pb
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.util.clock import utc_day


def agents_of(run: pb.RunInfo) -> list[tuple[str, int]]:
    """The name and version of each agent that has had the run, in turn."""
    return [(run.name, run.agent_version), *((each.to_agent, each.to_version) for each in run.hand_offs)]


async def save(connection: Connection, tenant: str, user_key: str, run_id: str, rating: pb.Rating) -> None:
    """The row is locked first, since a late result in another session may be changing its receipt."""
    [(stored,)] = await connection.execute("UPDATE runs SET info = info WHERE run_id = $1 RETURNING info", run_id)
    run = pb.RunInfo.FromString(stored)
    run.rating.CopyFrom(rating)
    rated = "up" if rating.score > 0 else "down" if rating.score < 0 else None
    sql = "UPDATE runs SET info = $2, rated = $3 WHERE run_id = $1"
    await connection.execute(sql, run_id, run.SerializeToString(), rated)
    day = utc_day(run.create_time.seconds)
    await connection.execute_many(
        "INSERT INTO run_scores (session_id, run_id, agent, agent_version, tenant, day, user_key, score) "
        "VALUES ($1, $2, $3, $4, $5, $6, $7, $8) "
        "ON CONFLICT (session_id, run_id, agent, agent_version) DO UPDATE SET score = excluded.score",
        [(run.session_id, run_id, *agent, tenant, day, user_key, rating.score) for agent in agents_of(run)],
    )


async def fill_in(
    database: Database, rows: Sequence[pb.UsageRow], key: str, where: str, values: Sequence[object]
) -> None:
    """Gives each row the ratings of its key, each run once. `key` and `where` are SQL."""
    scores = f"SELECT DISTINCT {key} AS name, run_id, score FROM run_scores WHERE {where}"
    sql = f"SELECT name, count(*), avg(score) FROM ({scores}) AS scores GROUP BY name"
    found = {name: (count, mean) for name, count, mean in await database.query(sql, *values)}
    for row in rows:
        if row.key in found:
            row.ratings, row.mean_score = found[row.key]
