package io.turnwire;

import io.grpc.CallOptions;
import io.grpc.Channel;
import io.grpc.ClientCall;
import io.grpc.ClientInterceptor;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.stub.MetadataUtils;
import io.opentelemetry.api.OpenTelemetry;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.StatusCode;
import io.opentelemetry.api.trace.Tracer;
import io.opentelemetry.api.trace.propagation.W3CTraceContextPropagator;
import io.opentelemetry.context.Context;
import io.opentelemetry.context.propagation.TextMapGetter;
import io.turnwire.v1.Call;
import java.util.Map;
import java.util.concurrent.Callable;

/** Carries the caller's trace to the server, and the run's trace into tools. */
final class Tracing implements ClientInterceptor {
  private static final TextMapGetter<Map<String, String>> FROM_MAP = Map::get;

  private final Tracer tracer;

  Tracing(OpenTelemetry openTelemetry) {
    tracer = openTelemetry.getTracer("turnwire");
  }

  @Override
  public <Q, R> ClientCall<Q, R> interceptCall(
      MethodDescriptor<Q, R> method, CallOptions options, Channel next) {
    var headers = new Metadata();
    W3CTraceContextPropagator.getInstance()
        .inject(
            Context.current(),
            headers,
            (carrier, name, value) ->
                carrier.put(Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER), value));
    return MetadataUtils.newAttachHeadersInterceptor(headers).interceptCall(method, options, next);
  }

  /** Runs a tool in a span of its run's trace. */
  Object inSpan(Call call, Callable<Object> tool) throws Exception {
    Context parent =
        W3CTraceContextPropagator.getInstance()
            .extract(Context.root(), call.getTraceContextMap(), FROM_MAP);
    Span span =
        tracer
            .spanBuilder("tool " + call.getToolName())
            .setParent(parent)
            .setAttribute("gen_ai.tool.name", call.getToolName())
            .setAttribute("gen_ai.tool.call.id", call.getCallId())
            .startSpan();
    try {
      return parent.with(span).wrap(tool).call();
    } catch (Exception failure) {
      span.setStatus(StatusCode.ERROR);
      throw failure;
    } finally {
      span.end();
    }
  }
}
