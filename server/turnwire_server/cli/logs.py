"""The server's log on stderr, with every key that the process knows taken out."""

import json
import logging
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime

from pydantic import BaseModel, SecretStr

from turnwire_server.cli.terminal import complain, note
from turnwire_server.redaction import Redactor

SHORTEST_SECRET = 6
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSWORD")


def for_machines(config: BaseModel, level: str) -> None:
    """Logs one JSON object a line. The level is Turnwire's own: libraries log requests in full below `warning`."""
    logging.getLogger("turnwire_server").setLevel(level.upper())
    _install(_JsonLines(config))


def for_people(config: BaseModel) -> None:
    """Logs warnings and errors as plain lines."""
    _install(_PlainLines(config))


def _install(handler: logging.Handler) -> None:
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


class _Redacting(logging.Handler):
    """A handler that knows the secrets in the config and the environment."""

    def __init__(self, config: BaseModel) -> None:
        super().__init__()
        variables = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name.upper()))
        self.redact = Redactor((*_secrets_in(config), *variables), min_length=SHORTEST_SECRET).redact


class _JsonLines(_Redacting):
    """Writes each record as one line of JSON."""

    def emit(self, record: logging.LogRecord) -> None:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": self.redact(record.getMessage()),
        }
        if record.exc_info:
            entry["exception"] = self.redact(logging.Formatter().formatException(record.exc_info))
        try:
            note(json.dumps(entry), "plain")
        except OSError:
            self.handleError(record)


class _PlainLines(_Redacting):
    """Writes each record as a sentence, without its traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
        complain(self.redact(record.getMessage() + cause))


def _secrets_in(value: object) -> Iterator[str]:
    match value:
        case SecretStr():
            yield value.get_secret_value()
        case BaseModel():
            yield from _secrets_in(vars(value))
        case dict():
            yield from _secrets_in(list(value.values()))
        case list() | tuple():
            for item in value:
                yield from _secrets_in(item)
