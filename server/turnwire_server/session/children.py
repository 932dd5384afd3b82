"""The kinds of child run, and how each differs from a run that a caller or a trigger starts."""

from typing import NamedTuple

from turnwire import v1 as pb


class Traits(NamedTuple):
    """What sets one kind of run apart."""

    name: str
    is_child: bool = True
    """It takes no command but an abort, is outside its tenant's quota of runs, and is never listed as a dead letter."""
    own_slot: bool = True
    """It counts towards `max_running_runs`. If not, it uses the slot of a parent that waits for it."""
    may_wait: bool = False
    is_mirrored: bool = False
    """Its waits and unknown calls are shown on its parent, and are listed, audited and answered there."""
    is_activity: bool = False
    """Its end is in its tenant's activity."""


TOP_LEVEL = Traits("a run", is_child=False, may_wait=True, is_activity=True)
CHILD_TRAITS = {
    (pb.RUN_KIND_AGENT, pb.RUN_SOURCE_DELEGATION): Traits(
        "a sub-agent", own_slot=False, may_wait=True, is_mirrored=True
    ),
    (pb.RUN_KIND_AGENT, pb.RUN_SOURCE_ASIDE): Traits("an aside", is_activity=True),
    (pb.RUN_KIND_MEMORY_REVIEW, pb.RUN_SOURCE_DELEGATION): Traits("a memory review"),
}


def traits_of(run: pb.RunInfo) -> Traits:
    return CHILD_TRAITS.get((run.kind, run.source), TOP_LEVEL)
