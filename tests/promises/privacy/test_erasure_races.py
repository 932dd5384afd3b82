"""An erasure races each operation that adds to or copies a user's data, on a second server."""

import asyncio
import random

import pytest

from tests.admin.conftest import db, postgres, postgres_url  # noqa: F401
from tests.admin.test_erasure import call, obedient
from tests.support.events import user_sequences
from tests.support.gating import Till, principal
from tests.support.greedy import chat_body
from tests.support.stores import file_bytes, opened, rows_by_table
from tests.support.web import ANY_PORT, JWT, http_client, signed
from turnwire import Client, Document, OutcomeUnknown, Tier, TurnwireError, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure
from turnwire_server.store import memories, snapshots
from turnwire_server.store.migrations import migrate
from turnwire_server.store.reports import audit

ROUNDS = 3
CONFIG = (
    principal("shop")
    + JWT
    + '[agents.help]\nbuiltin_tools = ["memory", "delegate", "session_search"]\ntoolsets = ["shop"]\n'
    + '[agents.keeper]\nbuiltin_tools = ["memory"]\nreview_memory = true\n'
)


class User:
    """Has a secret that is in all of their data, and that no racing request holds: what holds it later is a copy."""

    def __init__(self, name, shop, own, http):
        self.name, self.secret, self.shop, self.own, self.http = name, f"secret-of-{name}", shop, own, http

    async def begin(self):
        file = Document(self.secret.encode() * 200, "text/plain")
        self.chat = await self.own.ask([self.secret, file], agent="help", session_key="chat")
        await self.own.ask(call("memory", action="save", text=self.secret), agent="help")

    def ask(self, text, **options):
        return self.own.ask(text, **{"agent": "help", "session_id": self.chat.session_id} | options)

    async def fork(self):
        return lambda: asyncio.gather(*(self.own.fork_session(self.chat.session_id) for _ in range(4)))

    async def forks_of_forks(self):
        async def chain(session_id=self.chat.session_id):
            for _ in range(6):
                session_id = (await self.own.fork_session(session_id)).session_id

        return chain

    async def rewind(self):
        await self.ask("more")
        cut = (await user_sequences(self.own, self.chat.session_id))[-1]
        return lambda: self.own.fork_session(self.chat.session_id, before_sequence=cut, take_session_key=True)

    async def edit_in_a_chat(self):
        await self.http.post("/chat/help", json=(body := chat_body("chat", "more")))
        body["messages"][0]["parts"][0]["text"] = "other"
        return lambda: self.http.post("/chat/help", json=body)

    async def next_turn(self):
        return lambda: self.ask("more")

    async def new_session_with_memory(self):
        return lambda: self.ask("hello", session_id=None)

    async def start_by_key(self):
        return lambda: self.ask("hello", session_id=None, session_key="chat")

    async def search(self):
        return lambda: self.ask(call("session_search", query="secret"), session_id=None)

    async def remember(self):
        return lambda: self.ask("remember")

    async def promote(self):
        for _ in range(memories.VOTES_TO_PROMOTE):
            await self.ask(call("memory", action="propose", text=f"{self.secret}!"), session_id=None)
        return lambda: self.ask("hello")

    async def review(self):
        return lambda: self.ask("hello", agent="keeper")

    async def sub_agent(self):
        return lambda: self.ask(call("delegate", task="hello"))

    async def compact(self):
        await self.ask("more")
        return lambda: self.shop.compact_session(self.chat.session_id)

    async def approve(self):
        [approval] = (await self.ask(call("pay", cents=1))).pending_approvals
        return lambda: self.own.approve(approval.approval_id, reason=self.secret)

    async def aside(self):
        [approval] = (await self.ask(call("pay", cents=2))).pending_approvals
        return lambda: asyncio.gather(self.ask("any news?", on_busy="aside"), self.own.deny(approval.approval_id))

    async def settle(self):
        await self.ask(call("wire"))
        [unknown] = [each async for each in self.own.list_calls()]
        return lambda: self.shop.resolve_call(unknown.session_id, unknown.call_id, self.secret)

    async def rate(self):
        return lambda: self.own.rate_run(self.chat.run_id, -1, self.secret)

    async def retry(self):
        dead = await self.ask("fail")
        return lambda: self.shop.retry_run(dead.run_id)


OPERATIONS = [name for name in vars(User) if not name.startswith("_") and name not in ("begin", "ask")]


def script(request):
    """It writes the user's secret, wherever it sees it, into a summary, a review's proposal or the memory."""
    seen = repr(request)
    secret = "secret-of-" + seen.partition("secret-of-")[2][:10] if "secret-of-" in seen else "nothing"
    if request.last_text == "fail":
        return Failure(404)
    if request.last_text == "remember":
        return Call("memory", {"action": "save", "key": "again", "text": secret})
    return obedient(request) if request.last_text.startswith("call ") else f"- {secret}"


@tool
def wire() -> str:
    raise OutcomeUnknown("the bank did not answer")


async def erase(client, name):
    """A live run refuses it, so it is tried until none does."""
    while True:
        try:
            return await client.erase_user(name, skip_rewrite=True)
        except TurnwireError as error:
            assert error.reason == "SESSION_BUSY"


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS)
async def test_an_erasure_wins(serve, model, db, monkeypatch, operation):  # noqa: F811
    monkeypatch.setattr(snapshots, "is_due", lambda state, _: state.run is None)
    chance, model.script = random.Random(operation), script
    eraser, racer = [await serve(CONFIG, token="shop", http=ANY_PORT) for _ in range(2)]
    await racer.client.host("shop", [Till(tier=Tier.ALWAYS_CONFIRM).tool, wire]).start()
    for service in (eraser, racer):
        stagger(service.server, chance, monkeypatch)
    for number in range(ROUNDS):
        token = signed(name := f"person-{number:03}", "run approve")
        async with Client(racer.address, token=token) as own, http_client(racer, token) as http:
            user = User(name, racer.client, own, http)
            await user.begin()
            race = await getattr(user, operation)()
            assert user.secret in repr(await rows_by_table(db))
            outcome, erased = await asyncio.gather(race(), erase(eraser.client, name), return_exceptions=True)
            assert isinstance(erased, pb.EraseUserResponse)
            assert not isinstance(outcome, Exception) or outcome.code.name in ("NOT_FOUND", "FAILED_PRECONDITION")
    await racer.stop()  # It has finished whatever it was writing.
    rows = await rows_by_table(db)
    assert [table for table in rows if "secret-of-" in repr(rows[table])] == []
    if operation not in ("new_session_with_memory", "start_by_key", "search", "edit_in_a_chat"):
        assert [table for table in rows if "person-" in repr(rows[table])] == []
    if not isinstance(db, str):
        await eraser.client.erase_user("nobody")  # It rewrites the file.
        assert b"secret-of-" not in file_bytes(db)


def stagger(server, chance, monkeypatch):
    """Holds back each of the server's transactions by a seeded time, so that the two servers' fall in many orders."""
    database = server._live_config.planner._services.database
    transact = database.transact

    async def later(*arguments, **options):
        await asyncio.sleep(chance.choice((0, 0, 0, 0.002, 0.01, 0.04)))
        return await transact(*arguments, **options)

    monkeypatch.setattr(database, "transact", later)


async def test_a_start_that_read_the_memory_before_the_erasure_reads_it_again(serve, model, db, monkeypatch):  # noqa: F811
    client, model.script = (await serve()).client, obedient
    ann = {"user_key": "ann", "builtin_tools": ["memory"]}
    await client.ask(call("memory", action="save", text="a secret"), **ann)
    snapshot = memories.Memories.snapshot

    async def erased_meanwhile(*arguments):
        text = await snapshot(*arguments)
        await client.erase_user("ann")
        return text

    monkeypatch.setattr(memories.Memories, "snapshot", erased_meanwhile)
    await client.ask("hello", **ann)
    assert "a secret" not in model.requests[-1].system + repr(await rows_by_table(db))


async def test_a_users_own_approval_leaves_no_name_and_a_managers_keeps_hers(serve, model, db):  # noqa: F811
    service, model.script = await serve(CONFIG.replace(JWT, JWT + "allow_services = true\n"), token="shop"), obedient
    shop = service.client
    await shop.host("shop", [Till(tier=Tier.ALWAYS_CONFIRM).tool]).start()
    ann = Client(service.address, token=signed("ann@example.com", "run approve", user_key="customer-7"))
    manager = Client(service.address, token=signed("manager", "approve", user_key=None))
    async with ann, manager:
        for cents, approver in enumerate((ann, manager)):
            asked = await ann.ask(call("delegate", task=call("pay", cents=cents)), agent="help")
            await approver.approve(asked.pending_approvals[0].approval_id, reason="Ann's card ends in 4242")
            await ann.wait(asked)
            await shop.delete_session(asked.session_id)
    await shop.erase_user("customer-7")
    approvals = [(each.decided_by, each.reason) async for each in shop.list_audit() if each.decision == "approved"]
    assert approvals == [("jwt:manager", ""), (audit.ERASED_USER, "")]
    left = repr(await rows_by_table(db))
    assert [word for word in ("ann@example.com", "customer-7", "ends in 4242") if word in left] == []


async def test_the_migration_tells_a_users_own_decisions_from_those_of_staff(db):  # noqa: F811
    decisions = [
        ("ann", "jwt:auth0|1"),
        ("ann", "jwt:manager"),
        ("bob", "jwt:manager"),
        (None, "jwt:cy"),
        ("ann", "shop"),
    ]
    async with opened(db) as database:
        await migrate(database, to=2)
        for number, (user_key, principal_name) in enumerate(decisions):
            entry = pb.AuditEntry(decision="approved", decided_by=principal_name, reason="why").SerializeToString()
            await database.execute("INSERT INTO audit_log VALUES ($1, 't', $1, $2)", str(number), entry)
            if user_key:
                sql = "INSERT INTO runs (run_id, tenant, session_id, parent_id, state, info, user_key) VALUES "
                await database.execute(sql + "($1, 't', '', '', 6, $2, $3)", str(number), b"", user_key)
        await migrate(database)
        for user_key in ("ann", "cy"):
            await database.transact(lambda connection, user_key=user_key: audit.forget_user(connection, "t", user_key))
        entries = (await audit.list_entries(database, "t", pb.ListAuditRequest())).entries[::-1]
    assert [each.decided_by for each in entries] == ["erased user", "jwt:manager", "jwt:manager", "erased user", "shop"]
    assert [each.reason for each in entries] == ["", "", "why", "", ""]
