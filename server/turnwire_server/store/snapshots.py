"""Snapshots of a session's folded state, so that a long log need not be folded again. Any can be thrown away."""

import asyncio
import io
import logging
import pickle
import sys
from contextlib import suppress
from copy import copy
from functools import cache
from hashlib import sha256
from pathlib import Path

from google.protobuf.message import Message

from turnwire_server.session import calls, run_states, waits
from turnwire_server.session import state as state_module
from turnwire_server.session.bound_tools import callable_tools
from turnwire_server.session.state import Run, SessionState
from turnwire_server.store import shared_content
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.store.locks import lock_session
from turnwire_server.store.log import SessionRef
from turnwire_server.util.errors import Refused

EVENTS_BETWEEN_RUNS = 200
EVENTS_WITHIN_A_RUN = 5000
EVENTS_PER_MESSAGE = 10
MAX_BYTES = 16 << 20
_STATE_MODULES = {state_module.__name__, calls.__name__, waits.__name__}
logger = logging.getLogger(__name__)


def is_due(state: SessionState, last_sequence: int) -> bool:
    """Whether a snapshot would save work. Until a session is compacted, its state is about as large as its log."""
    is_working = state.run is not None and state.run.info.state not in run_states.SUSPENDED
    interval = EVENTS_WITHIN_A_RUN if is_working else EVENTS_BETWEEN_RUNS
    is_smaller_than_log = state.sequence >= EVENTS_PER_MESSAGE * len(state.history)
    return state.sequence - last_sequence >= interval and is_smaller_than_log and not state.awaits_hooks()


async def save(database: Database, key: SessionRef, state: SessionState, now: float) -> None:
    session_id, parts = key.session_id, shared_content.Parts()
    data = await asyncio.to_thread(_encode, state, parts)

    async def write(connection: Connection) -> None:
        conversation_id = await lock_session(connection, session_id)
        await shared_content.save(connection, *key, conversation_id, parts, now)
        await connection.execute(
            "INSERT INTO snapshots (session_id, fold_digest, data) VALUES ($1, $2, $3) "
            "ON CONFLICT (session_id) DO UPDATE SET fold_digest = excluded.fold_digest, data = excluded.data",
            *(session_id, _fold_digest(), data),
        )

    if len(data) <= MAX_BYTES:
        with suppress(Refused):
            await database.transact(write, bulky=True)


async def load(database: Database, key: SessionRef) -> SessionState:
    """The session's snapshot, or an empty state if it has none that this code wrote."""
    for fold_digest, data in await database.query(
        "SELECT fold_digest, data FROM snapshots WHERE session_id = $1", key.session_id
    ):
        try:
            if fold_digest == _fold_digest():
                state = await asyncio.to_thread(decode, data)
                for run in _planned_runs(state):
                    await shared_content.put_back_tools(database.query, key.tenant, run.plan)
                    run.tools = callable_tools(run.plan)
                return state
        except Exception as error:
            logger.warning("the snapshot of session %s is damaged, and is ignored: %r", key.session_id, error)
    return SessionState()


def _encode(state: SessionState, parts: shared_content.Parts) -> bytes:
    """Without its runs' tools, which the log has stored apart already."""
    slim = state.copy()
    if slim.last_run and slim.last_run is not slim.run:
        slim.last_run = slim.last_run.copy()
    for run in _planned_runs(slim):
        run.plan, run.tools = copy(run.plan), {}
        shared_content.take_out_tools(run.plan, parts)
    return pickle.dumps(slim)


def _planned_runs(state: SessionState) -> set[Run]:
    return {run for run in (state.run, state.last_run, *state.queue) if run}


def decode(data: bytes) -> SessionState:
    state = _StateUnpickler(io.BytesIO(data)).load()
    if not isinstance(state, SessionState):
        raise pickle.UnpicklingError("it is not a session's state")
    return state


class _StateUnpickler(pickle.Unpickler):
    """Builds only what a state is made of, so that nothing in the database can run as code."""

    def find_class(self, module: str, name: str) -> type:
        found = getattr(sys.modules.get(module), name, None)
        if isinstance(found, type) and (found.__module__ in _STATE_MODULES or issubclass(found, Message)):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a session's state")


@cache
def _fold_digest() -> bytes:
    """A digest of the code that folds a log, so that no change to it can be forgotten here."""
    sources = sorted(Path(state_module.__file__).parent.rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in sources)).digest()
