package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"turnwire.io/turnwire"
	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// A puppet has the tools and hooks of the client of that name. They do as the kit says.
type puppet string

type order struct {
	Order int64 `json:"order"`
}

type bankError struct{ StatusCode int }

func (*bankError) Error() string { return "the bank's client failed" }

var (
	invocations atomic.Int64
	waiting     sync.Map // By invocation: where its answer goes.
)

func deliver(answer request) {
	if answers, ok := waiting.LoadAndDelete(answer.Invocation); ok {
		answers.(chan request) <- answer
	}
}

func (p puppet) tools() []turnwire.Tool {
	run := func(ctx context.Context, call *turnwire.Call, args order) (any, error) {
		call.Progress("working")
		return p.invoke(ctx, call.ToolName, call, &args)
	}
	return []turnwire.Tool{
		turnwire.Func[order]{Name: "pay", Run: run},
		turnwire.Func[order]{Name: "lookup", Tier: turnwire.ReadOnly, Run: run},
		turnwire.Func[order]{Name: "ship", Idempotent: true, OncePer: []string{"order"}, OnceWithin: time.Hour, Run: run},
		turnwire.Func[order]{Name: "poll", Repeatable: true, Run: run},
		turnwire.Func[order]{
			Name: "refund",
			Tier: turnwire.AlwaysConfirm,
			Run:  run,
			Preview: func(ctx context.Context, call *turnwire.Call, _ order) (string, error) {
				preview, err := p.invoke(ctx, "preview", call, nil)
				return fmt.Sprint(preview), err
			},
			Reconcile: func(ctx context.Context, call *turnwire.Call, _ order) (any, error) {
				return p.invoke(ctx, "reconcile", call, nil)
			},
		},
	}
}

func (p puppet) hooks() turnwire.Hooks {
	return turnwire.Hooks{
		Before: func(ctx context.Context, call *turnwire.Call) (turnwire.Verdict, error) {
			value, err := p.invoke(ctx, "before", call, nil)
			verdict, _ := value.(turnwire.Verdict)
			return verdict, err
		},
		After: func(ctx context.Context, call *turnwire.Call, _ *pb.ToolOutput) (any, error) {
			return p.invoke(ctx, "after", call, nil)
		},
	}
}

// invoke tells the kit that a function was called, and does as it answers.
func (p puppet) invoke(ctx context.Context, function string, call *turnwire.Call, args *order) (any, error) {
	number := int(invocations.Add(1))
	answers := make(chan request, 1)
	waiting.Store(number, answers)
	called := line{"invocation": number, "client": p, "function": function, "call_id": call.CallId}
	if args != nil {
		called["order"] = strconv.FormatInt(args.Order, 10)
	}
	write(called)
	select {
	case answer := <-answers:
		return act(answer, args)
	case <-ctx.Done():
		write(line{"cancelled": number, "client": p})
		return nil, ctx.Err()
	}
}

func act(answer request, args *order) (any, error) {
	switch answer.Action {
	case "return":
		return strings.Repeat(answer.Text, answer.Repeat), nil
	case "echo":
		return args, nil
	case "fail", "deny":
		return nil, errors.New(answer.Text)
	case "refuse":
		return nil, turnwire.ToolError(answer.Text)
	case "http_error":
		status, _ := strconv.Atoi(answer.Text)
		return nil, &bankError{status}
	case "disconnect":
		return nil, fmt.Errorf("the bank's client failed: %w", syscall.ECONNRESET)
	case "unsendable":
		return make(chan int), nil
	case "timeout":
		return nil, fmt.Errorf("the bank's client failed: %w", context.DeadlineExceeded)
	case "unknown":
		return nil, fmt.Errorf("%w: %s", turnwire.ErrOutcomeUnknown, answer.Text)
	case "defer":
		return turnwire.Deferred{}, nil
	case "needs_approval":
		return turnwire.Verdict{NeedsApproval: answer.Text}, nil
	case "rewrite":
		return turnwire.Verdict{Arguments: json.RawMessage(answer.Text)}, nil
	}
	return nil, nil
}
