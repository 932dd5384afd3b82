"""Admits a rating. It is an event in the log of the run's session, after the run's end."""

from functools import partial

from turnwire import v1 as pb
from turnwire_server.commands.admission import Admission, Prepared
from turnwire_server.policy import validation
from turnwire_server.policy.caller import Caller
from turnwire_server.session.fold.ratings import digest_of
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import runs
from turnwire_server.store.log import SessionRef
from turnwire_server.util.errors import conflict, invalid


async def admit(admission: Admission, caller: Caller, request: pb.RateRunRequest) -> None:
    screen = admission.screen()

    async def prepare() -> Prepared:
        if not (request.HasField("score") and -1 <= request.score <= 1):
            raise invalid("score", "give a number from -1 to 1")
        validation.remark(request.comment, "comment")
        run = await runs.get(admission.database, caller.tenant, request.run_id)
        if not run.HasField("receipt"):
            raise conflict("RUN_NOT_ENDED", f"run {run.run_id} has not ended; rate it once it has")
        # The plans of an ended run are no longer at hand, and it may have had several agents.
        screen.use(admission.policies.redact_anywhere())
        rating = pb.Rating(
            score=request.score or 0, comment=await screen.remark(request.comment), principal=caller.principal
        )
        return await admission.journals.open(SessionRef(caller.tenant, run.session_id)), partial(_rate, run, rating)

    await admission.admit_once(caller, request.request_id, request, prepare, screen=screen)


def _rate(run: pb.RunInfo, rating: pb.Rating, tx: Transaction) -> pb.Ack:
    """`run` was read before this change, so the state has the last word on a rating that came meanwhile."""
    if tx.state.rating_digests.get(run.run_id, digest_of(run.rating)) != digest_of(rating):
        event = pb.Event(run_rated=rating)
        event.run_rated.create_time.FromMicroseconds(int(tx.now * 1e6))
        tx.add(event, run_id=run.run_id)
    return pb.Ack(run_id=run.run_id)
