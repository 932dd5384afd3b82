"""A plugin that adds a note to the workspace's MEMORY.md when the owner begins a session with "Remember: ...".

Every user's prompt reads that file, and no erasure reaches it. So it takes only what a trusted person typed: a
customer, a web page or the model could otherwise leak a secret to everyone, or give everyone's agent an order.
"""

import fcntl
import os
from pathlib import Path

from turnwire import v1 as pb

MEMORY = Path(__file__).parent / "workspace" / "MEMORY.md"
AGENT = "support"
AUTHORS = {"owner"}  # People's own principals. Never list a service that passes on what customers say.
PREFIX = "Remember:"
HEADING = "## Notes from the owner\n"
MAX_NOTES = 50
MAX_NOTE_LENGTH = 300  # Together they fit the 20,000 characters that a prompt takes of the file.


def on_run_end(run: pb.RunInfo, transcript: list[pb.Message]) -> None:
    # A sub-agent has its parent's principal, and a model wrote its task.
    if run.name != AGENT or run.principal not in AUTHORS or run.source != pb.RUN_SOURCE_USER:
        return
    # Only a session's very first block is sure to be its starter's: others may be steers, or attached files.
    if run.after_sequence:
        return
    typed = next((each.content[0].text for each in transcript if each.role == pb.ROLE_USER), "")
    if typed.startswith(PREFIX) and (note := " ".join(typed.removeprefix(PREFIX).split())):
        add_note(note)


def add_note(note: str) -> None:
    """Keeps the newest notes, and all that was written by hand above their heading."""
    if len(note) > MAX_NOTE_LENGTH:
        raise ValueError(f"a note holds up to {MAX_NOTE_LENGTH} characters")  # Half of one could mean the opposite.
    with MEMORY.with_name(".memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Runs end at once, on other threads and in other servers.
        by_hand, _, listed = (MEMORY.read_text("utf-8") if MEMORY.exists() else "").partition(HEADING)
        notes = [*(line for line in listed.splitlines() if line != f"- {note}"), f"- {note}"][-MAX_NOTES:]
        draft = MEMORY.with_name(".memory.draft")
        with draft.open("w", encoding="utf-8") as file:
            file.write(f"{by_hand.rstrip()}\n\n{HEADING}" + "".join(f"{line}\n" for line in notes))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(MEMORY)  # A run that starts now reads the old file or the new one, and never half of one.
