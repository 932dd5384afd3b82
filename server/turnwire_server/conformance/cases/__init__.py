"""Every case of the kit. docs/protocol.md states the rules that they check."""

from turnwire_server.conformance.cases import host_answers, host_calls, host_stream, run_data, run_stream

# The Host stream's come first, since one of them spends most of its time waiting.
CASES = [
    *host_stream.stream,
    *host_stream.drain,
    *host_calls.results,
    *host_calls.delivery,
    *host_calls.cancel,
    *host_answers.hooks,
    *host_answers.outcomes,
    *run_stream.acks,
    *run_stream.cursor,
    *run_data.previews,
    *run_data.data,
]
