package turnwire

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"runtime/debug"

	"go.opentelemetry.io/otel/codes"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

const maxRemarkBytes = 100_000

// A Toolset is tools and hooks under a name that any run can give in [Request.Toolsets]. Several
// processes can host it at once.
type Toolset struct {
	Name  string
	Tools []Tool
	Hooks Hooks
}

// A toolset runs the user's functions, and turns whatever they do into an answer.
type toolset struct {
	definition *pb.Toolset
	tools      map[string]*tool
	hooks      Hooks
	refused    context.Context // It ends, with the cause, if the server will not have the toolset served.
	refuse     context.CancelCauseFunc

	// The host's mutex guards the rest.
	users       int  // A private toolset has one for each request that named it.
	accepted    bool // On the current stream.
	withdrawing bool
	gone        bool
	err         error // Why it is gone, unless it was withdrawn.
}

func newToolset(set Toolset) (*toolset, error) {
	s := &toolset{
		definition: &pb.Toolset{Name: set.Name, BeforeToolHook: set.Hooks.Before != nil, AfterToolHook: set.Hooks.After != nil},
		tools:      map[string]*tool{},
		hooks:      set.Hooks,
	}
	s.refused, s.refuse = context.WithCancelCause(context.Background())
	for _, each := range set.Tools {
		t, err := each.compile()
		if err != nil {
			return nil, err
		}
		s.tools[t.definition.Name] = t
		s.definition.Tools = append(s.definition.Tools, t.definition)
		if t.needsApproval != nil {
			s.definition.BeforeToolHook = true
		}
	}
	if err := checkSendable(s.definition); err != nil {
		return nil, fmt.Errorf("turnwire: toolset %q: %w", set.Name, err)
	}
	return s, nil
}

// refusal returns s.refused, or a context that never ends if s is nil.
func (s *toolset) refusal() context.Context {
	if s == nil {
		return context.Background()
	}
	return s.refused
}

// answer runs a call. Whatever the tool does becomes its result.
func (t *tool) answer(ctx context.Context, call *Call, logger *slog.Logger) *pb.CallResult {
	if ctx.Err() != nil {
		return &pb.CallResult{NotStarted: true}
	}
	ctx, span := startSpan(ctx, call)
	defer span.End()
	value, err := recovering(logger, func() (any, error) { return t.run(ctx, call) })
	if returned, ok := value.(error); ok && err == nil && !isNil(value) { // As a result, it would pass for a success.
		err = returned
	}
	if err != nil {
		span.SetStatus(codes.Error, "the tool failed")
		return t.failure(ctx, err, logger)
	}
	if deferred, ok := asDeferred(value); ok {
		result := &pb.CallResult{Deferred: &pb.Deferred{}}
		if deferred.Timeout > 0 {
			result.Deferred.TimeoutSeconds = new(deferred.Timeout.Seconds())
		}
		return result
	}
	return &pb.CallResult{Output: outputOrNote(value, logger)}
}

func (t *tool) failure(ctx context.Context, err error, logger *slog.Logger) *pb.CallResult {
	text := remark(fmt.Sprint(err))
	_, certain := err.(ToolError)
	switch {
	case ctx.Err() != nil: // Libraries report a cancellation in many ways.
		return &pb.CallResult{Cancelled: true}
	case !certain && t.isUnknown(err, logger):
		return &pb.CallResult{OutcomeUnknown: &pb.OutcomeUnknown{Reason: text}}
	default:
		return &pb.CallResult{Output: &pb.ToolOutput{Content: Text(text), IsError: true, InDoubt: !certain}}
	}
}

// isUnknown is also true if asking panics, as the methods of a nil pointer may.
func (t *tool) isUnknown(err error, logger *slog.Logger) bool {
	unknown, failed := recovering(logger, func() (bool, error) {
		return errors.Is(err, ErrOutcomeUnknown) || t.unknownOn(err), nil
	})
	return unknown || failed != nil
}

// outputOrNote encodes what a tool returned. The tool has taken effect, so if a value that cannot
// be sent became an error, the model would call again.
func outputOrNote(value any, logger *slog.Logger) *pb.ToolOutput {
	output, err := recovering(logger, func() (*pb.ToolOutput, error) { return encodeOutput(value) })
	if err == nil {
		return output
	}
	logger.Warn("turnwire: a tool's result cannot be sent", "error", err)
	note := remark(fmt.Sprintf("[Note: the tool ran, but its result cannot be sent: %v]", err))
	return &pb.ToolOutput{Content: Text(note), IsError: output.GetIsError(), InDoubt: output.GetInDoubt(), Truncated: true}
}

// answerHook runs a hook. s is nil if this host does not have the toolset.
func (s *toolset) answerHook(ctx context.Context, hook *pb.HookCall, logger *slog.Logger) *pb.HookReply {
	reply, err := recovering(logger, func() (*pb.HookReply, error) { return s.verdict(ctx, hook) })
	if err == nil {
		err = checkSendable(reply)
	}
	if err != nil && hook.Kind == pb.HookKind_HOOK_KIND_RECONCILE {
		logger.Warn("turnwire: a call could not be reconciled", "error", err)
		reply = &pb.HookReply{}
	} else if err != nil {
		reply = &pb.HookReply{Verdict: &pb.HookReply_Block{Block: cmp.Or(remark(fmt.Sprint(err)), "the hook failed")}}
	}
	reply.HookId = hook.HookId
	return reply
}

func (s *toolset) verdict(ctx context.Context, hook *pb.HookCall) (*pb.HookReply, error) {
	if s == nil {
		return nil, fmt.Errorf("this host has no toolset %q", hook.Toolset)
	}
	call := &Call{Call: hook.Call}
	t := &tool{}
	if own := s.tools[call.ToolName]; own != nil && call.Toolset == s.definition.Name {
		t = own
	}
	switch {
	case hook.Kind == pb.HookKind_HOOK_KIND_BEFORE_TOOL && s.definition.BeforeToolHook:
		return s.before(ctx, call, t)
	case hook.Kind == pb.HookKind_HOOK_KIND_AFTER_TOOL && s.hooks.After != nil:
		value, err := s.hooks.After(ctx, call, hook.Output)
		if err != nil || isNil(value) {
			return &pb.HookReply{}, err
		}
		output, err := encodeOutput(value)
		return &pb.HookReply{Verdict: &pb.HookReply_Output{Output: output}}, err
	case hook.Kind == pb.HookKind_HOOK_KIND_PREVIEW && t.preview != nil:
		preview, err := t.preview(ctx, call)
		return &pb.HookReply{Verdict: &pb.HookReply_Preview{Preview: remark(preview)}}, err
	case hook.Kind == pb.HookKind_HOOK_KIND_RECONCILE && t.reconcile != nil:
		value, err := t.reconcile(ctx, call)
		if _, deferred := asDeferred(value); err != nil || deferred || isNil(value) {
			return &pb.HookReply{}, err
		}
		output, err := encodeOutput(value)
		return &pb.HookReply{Verdict: &pb.HookReply_Output{Output: output}}, err
	}
	return nil, fmt.Errorf("this host has no such hook for the toolset %q", hook.Toolset)
}

// before asks the toolset's hook, and then the tool's own condition about the arguments that it left.
func (s *toolset) before(ctx context.Context, call *Call, t *tool) (_ *pb.HookReply, err error) {
	var verdict Verdict
	if s.hooks.Before != nil {
		if verdict, err = s.hooks.Before(ctx, call); err != nil {
			return nil, err
		}
	}
	reply := &pb.HookReply{}
	if !isNil(verdict.Arguments) {
		arguments, err := encodeJSON(verdict.Arguments)
		if err != nil {
			return nil, err
		}
		reply.Verdict = &pb.HookReply_ArgumentsJson{ArgumentsJson: arguments}
	}
	reason := verdict.NeedsApproval
	if reason == "" && t.needsApproval != nil {
		if reason, err = t.needsApproval(cmp.Or(reply.GetArgumentsJson(), call.ArgumentsJson)); err != nil {
			return nil, err
		}
	}
	if reason != "" {
		ask := &pb.NeedsApproval{Reason: remark(reason), ArgumentsJson: reply.GetArgumentsJson()}
		return &pb.HookReply{NeedsApproval: ask}, nil
	}
	return reply, nil
}

func asDeferred(value any) (Deferred, bool) {
	if pointer, ok := value.(*Deferred); ok && pointer != nil {
		return *pointer, true
	}
	deferred, ok := value.(Deferred)
	return deferred, ok
}

// isNil also sees a nil pointer or map inside value, which is how a lookup says "not found".
func isNil(value any) bool {
	switch v := reflect.ValueOf(value); v.Kind() {
	case reflect.Invalid:
		return true
	case reflect.Pointer, reflect.Map, reflect.Slice:
		return v.IsNil()
	default:
		return false
	}
}

// recovering turns a panic in the user's code into an error, as net/http does for a handler.
func recovering[T any](logger *slog.Logger, function func() (T, error)) (_ T, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			logger.Error("turnwire: panic", "cause", cause, "stack", string(debug.Stack()))
			err = fmt.Errorf("panic: %v", cause)
			if wrapped, ok := cause.(error); ok {
				err = fmt.Errorf("panic: %w", wrapped)
			}
		}
	}()
	return function()
}

func remark(text string) string { return validUTF8(text[:min(len(text), maxRemarkBytes)]) }
