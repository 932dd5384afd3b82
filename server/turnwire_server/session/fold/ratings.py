"""Folds a rating, which changes nothing that a model or a run sees."""

from hashlib import sha256

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.state import SessionState, remember


def run_rated(state: SessionState, record: Record) -> None:
    remember(state.rating_digests, record.event.run_id, digest_of(record.event.run_rated))


def digest_of(rating: pb.Rating) -> bytes:
    """The same for a rating that is sent again."""
    return sha256(repr((rating.principal, rating.score, rating.comment)).encode()).digest()
