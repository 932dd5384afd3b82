"""Traces and metrics. This class is telemetry switched off: it makes no span and imports nothing of OpenTelemetry."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import grpc

from turnwire import v1 as pb


def _ignore(*_: object) -> None:
    pass


class Telemetry:
    def interceptors(self) -> Sequence[grpc.aio.ServerInterceptor]:
        return ()

    def trace_context(self) -> Mapping[str, str]:
        """The current span, in a form that can be stored or sent."""
        return {}

    def attempt(self, run: pb.RunInfo, parent: Mapping[str, str]) -> AbstractContextManager[object]:
        return nullcontext()

    def model_call(
        self, run: pb.RunInfo, model: str, newest_input: Sequence[pb.Block]
    ) -> AbstractContextManager[Callable[[pb.ModelCallEnded, Sequence[pb.Block]], None]]:
        """Gives a function to report the call's end and its reply to."""
        return nullcontext(_ignore)

    def tool_call(
        self, call: pb.ToolStarted
    ) -> AbstractContextManager[Callable[[pb.ToolStatus.ValueType, Sequence[pb.Block]], None]]:
        """Gives a function to report the call's status and output to."""
        return nullcontext(_ignore)

    def committed(self, events: Iterable[pb.Event]) -> None:
        pass

    def close(self) -> None:
        pass
