"""The counters and histograms, which count what this server has committed."""

from opentelemetry.metrics import Histogram, Meter

from turnwire import v1 as pb
from turnwire_server.monitoring.commits import dispatched_call
from turnwire_server.session.calls import DEFERRED
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.log import SessionRef
from turnwire_server.telemetry import TENANT, model_attributes
from turnwire_server.util.wording import short_name

Labels = dict[str, str]
_SECONDS = [0.01 * 2**power for power in range(16)]
_USAGE_COUNTERS = {
    "input_tokens": "gen_ai.client.inference.usage.input_tokens",
    "output_tokens": "gen_ai.client.inference.usage.output_tokens",
    "cache_read_tokens": "gen_ai.client.inference.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.client.inference.usage.cache_write.input_tokens",
    "reasoning_tokens": "gen_ai.client.inference.usage.reasoning.output_tokens",
}


class Counters:
    """An observer of commits. It counts each model call where it was made, so a sub-agent's count once."""

    def __init__(self, meter: Meter) -> None:
        def seconds(name: str, description: str) -> Histogram:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS)

        self._model_seconds = seconds("gen_ai.client.operation.duration", "Requests to models.")
        self._tool_seconds = seconds("turnwire.tool.duration", "Tool calls, from their last dispatch to their end.")
        self._run_seconds = seconds("turnwire.run.duration", "Runs that have ended.")
        self._tokens_per_call = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Tokens in each request to a model.",
            explicit_bucket_boundaries_advisory=[4**power for power in range(14)],
        )
        self._tokens = {
            field: meter.create_counter(name, "{token}", "Tokens, as providers report them.")
            for field, name in _USAGE_COUNTERS.items()
        }
        self._cost = meter.create_counter("turnwire.cost", "{USD}", "The estimated cost of models, in US dollars.")
        self._calls = meter.create_counter("turnwire.tool.calls", "{call}", "Tool calls that have ended, sent or not.")
        self._switched_off = meter.create_counter(
            "turnwire.kill_switch.blocked_calls", "{call}", "Tool calls that a kill switch stopped."
        )
        self._broken_rules = meter.create_counter(
            "turnwire.rule.failures", "{check}", "Checks of a rule's `require` that a call failed."
        )
        self._retries = meter.create_counter("turnwire.retries", "{retry}", "Attempts that will be made again.")
        self._dead_letters = meter.create_counter("turnwire.dead_letters", "{run}", "Runs that were given up.")

    def __call__(self, key: SessionRef, tx: Transaction) -> None:
        tenant = {TENANT: key.tenant}
        open_call = tx.committed.run.open_model_call if tx.committed.run else None
        model = open_call.model if open_call else ""
        for kind, event in tx.events:
            match kind:
                case "model_call_started":
                    model = event.model_call_started.model
                case "model_call_ended":
                    self._count_model_call(event.model_call_ended, tenant | model_attributes(model))
                case "tool_ended":
                    self._count_tool_call(event.tool_ended.result, tx, tenant)
                case "retry_scheduled" if event.retry_scheduled.HasField("error"):
                    self._retries.add(1, tenant | _error_type(event.retry_scheduled.error))
                case "run_ended":
                    self._count_run(event.run_ended.receipt, tenant)
        for entry in tx.audit_entries:
            if entry.rule:
                self._broken_rules.add(1, tenant | {"turnwire.rule": entry.rule, "turnwire.decision": entry.decision})

    def _count_model_call(self, ended: pb.ModelCallEnded, labels: Labels) -> None:
        if ended.HasField("error"):
            labels = labels | _error_type(ended.error)
        self._model_seconds.record(ended.latency_ms / 1000, labels)
        if ended.HasField("usage"):
            self._tokens_per_call.record(ended.usage.input_tokens, labels | {"gen_ai.token.type": "input"})
            self._tokens_per_call.record(ended.usage.output_tokens, labels | {"gen_ai.token.type": "output"})
            for field, counter in self._tokens.items():
                if tokens := getattr(ended.usage, field):
                    counter.add(tokens, labels)
        if ended.cost_usd:
            self._cost.add(float(ended.cost_usd), labels)

    def _count_tool_call(self, result: pb.ToolResult, tx: Transaction, tenant: Labels) -> None:
        """Only a call that was sent is labelled with its tool, since a model can make up any number of names."""
        labels = tenant | {"turnwire.tool.status": short_name(pb.ToolStatus, result.status)}
        self._calls.add(1, labels)
        if (denial := tx.denials.get(result.call_id)) and denial.gate == "kill_switch":
            self._switched_off.add(1, tenant)
        if (call := dispatched_call(tx, result.call_id)) and call.phase != DEFERRED:
            seconds = max(0, tx.now - call.dispatched_at)
            self._tool_seconds.record(seconds, labels | {"gen_ai.tool.name": call.tool_name})

    def _count_run(self, receipt: pb.Receipt, tenant: Labels) -> None:
        reason = short_name(pb.StopReason, receipt.stop_reason)
        self._run_seconds.record(receipt.duration_ms / 1000, tenant | {"turnwire.stop_reason": reason})
        if receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER:
            self._dead_letters.add(1, tenant | _error_type(receipt.error))


def _error_type(failure: pb.Failure) -> Labels:
    return {"error.type": short_name(pb.FailureCause, failure.cause)}
