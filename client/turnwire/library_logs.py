"""How the server quiets its libraries, whose loggers a local client's program may be using too."""

import logging

SERVER_THREAD = "turnwire-server"

_server_is_local = False


def leave_the_program_alone() -> None:
    """From now on, `quiet` applies only to a local server's thread."""
    global _server_is_local
    _server_is_local = True


def quiet(name: str, level: int) -> None:
    """Drops the server's records below this level, from a logger and those that are now under it."""
    if not _server_is_local:
        logging.getLogger(name).setLevel(level)
        return
    # Unlike a level, a filter is not inherited.
    children = [each for each in list(logging.root.manager.loggerDict) if each.startswith(f"{name}.")]
    for logger in map(logging.getLogger, (name, *children)):
        logger.addFilter(lambda record: record.threadName != SERVER_THREAD or record.levelno >= level)
