"""The config's `[timeouts]`, with how long an approval stays open."""

from turnwire_server.util.settings import PositiveSeconds, Settings


class Timeouts(Settings):
    """The server's deadlines, in seconds."""

    find_host: PositiveSeconds = 60
    host_reconnect: PositiveSeconds = 30
    tool_call: PositiveSeconds = 600
    cancel: PositiveSeconds = 2
    hook: PositiveSeconds = 30
    approval: PositiveSeconds = 24 * 3600
    disconnect: PositiveSeconds = 10
    lease: PositiveSeconds = 5
    drain: PositiveSeconds = 20
    heartbeat: PositiveSeconds = 15
