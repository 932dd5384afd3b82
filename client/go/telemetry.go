package turnwire

import (
	"context"
	"sync/atomic"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
)

// observer sees every RPC of a client. It adds the caller's trace context, and notes when a request
// has left for the server.
type observer struct{ reached *atomic.Bool }

func (observer) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context {
	headers := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, headers)
	for name, value := range headers {
		ctx = metadata.AppendToOutgoingContext(ctx, name, value)
	}
	return ctx
}

func (o observer) HandleRPC(_ context.Context, event stats.RPCStats) {
	if _, ok := event.(*stats.OutHeader); ok {
		o.reached.Store(true)
	}
}

func (observer) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }

func (observer) HandleConn(context.Context, stats.ConnStats) {}

// startSpan continues the run's trace in a tool. It records nothing unless the program has set a
// tracer provider.
func startSpan(ctx context.Context, call *Call) (context.Context, trace.Span) {
	ctx = propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier(call.TraceContext))
	return otel.Tracer("turnwire").Start(ctx, "tool "+call.ToolName, trace.WithAttributes(
		attribute.String("gen_ai.tool.name", call.ToolName),
		attribute.String("gen_ai.tool.call.id", call.CallId),
	))
}
