package turnwire

import (
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// waitSettings say how to wait for a run with Ask or Invoke.
type waitSettings struct {
	tools        *toolset // The run's own, or nil.
	approver     *approver
	returnOnWait bool
}

// Ask starts a run, and waits until it ends or needs an approval or a call's result. In the second
// case, settle those and call [Client.Wait].
func (c *Client) Ask(ctx context.Context, request Request) (*Result, error) {
	start, private, err := c.prepare(ctx, request)
	if err != nil {
		return nil, err
	}
	return c.startAndWait(ctx, request, private, func(ctx context.Context) (*Result, error) {
		return c.ask(ctx, &pb.AskRequest{Start: start, ReturnOnWait: request.ReturnOnWait})
	})
}

// Invoke runs one tool with no model, through the same gates, and returns when [Client.Ask] would.
// arguments go as JSON. A request with what only a model needs, such as Input, is an error.
func (c *Client) Invoke(ctx context.Context, toolName string, arguments any, request Request) (*Result, error) {
	invocation, err := request.invocation(toolName, arguments)
	if err != nil {
		return nil, err
	}
	private, err := c.bringTools(ctx, request, invocation)
	if err != nil {
		return nil, err
	}
	return c.startAndWait(ctx, request, private, func(ctx context.Context) (*Result, error) { return c.invoke(ctx, invocation) })
}

// Wait waits again for a run that [Client.Ask] or [Client.Invoke] left waiting. On the client that
// started it, the request's OnApproval and ReturnOnWait still hold.
func (c *Client) Wait(ctx context.Context, runID string) (*Result, error) {
	settings := c.leased(runID)
	result, err := c.waitAgain(ctx, runID, settings)
	if err != nil {
		return nil, err
	}
	return c.waitThroughApprovals(ctx, result, settings)
}

func (c *Client) startAndWait(
	ctx context.Context, request Request, private *toolset, start func(context.Context) (*Result, error),
) (*Result, error) {
	settings := waitSettings{private, c.newApprover(request.OnApproval), request.ReturnOnWait}
	result, err := needing(ctx, private.refusal(), start)
	if err != nil {
		c.releaseUnstarted(private, err)
		return nil, err
	}
	c.lease(result.RunID, settings)
	return c.waitThroughApprovals(ctx, result, settings)
}

// waitThroughApprovals goes on until the run ends, or waits only for what the approver does not settle.
func (c *Client) waitThroughApprovals(ctx context.Context, result *Result, settings waitSettings) (*Result, error) {
	for result.Receipt == nil {
		anyNew, err := settings.approver.consider(ctx, result.PendingApprovals...)
		if err != nil {
			return nil, fmt.Errorf("%w (run %s still waits)", err, result.RunID)
		}
		if !anyNew {
			return result, nil
		}
		if result, err = c.waitAgain(ctx, result.RunID, settings); err != nil {
			return nil, err
		}
	}
	c.endLease(result.RunID)
	return result, nil
}

func (c *Client) waitAgain(ctx context.Context, runID string, settings waitSettings) (*Result, error) {
	result, err := needing(ctx, settings.tools.refusal(), func(ctx context.Context) (*Result, error) {
		return c.ask(ctx, &pb.AskRequest{RunId: runID, ReturnOnWait: settings.returnOnWait})
	})
	if err != nil || result.Receipt == nil || result.Receipt.ModelCalls > 0 {
		return result, err
	}
	// A run that called no model may be an invocation, whose result only Invoke gives.
	info, err := c.GetRun(ctx, runID)
	if err != nil {
		return nil, err
	}
	if info.Kind == pb.RunKind_RUN_KIND_INVOKE {
		return c.invoke(ctx, &pb.InvokeRequest{RunId: runID})
	}
	return result, nil
}

func (c *Client) ask(ctx context.Context, request *pb.AskRequest) (*Result, error) {
	answer, err := unary(ctx, c, c.agents.Ask, request)
	if err != nil {
		return nil, err
	}
	result := resultOf(answer)
	result.Text, result.OutputJSON, result.Messages = answer.Text, answer.OutputJson, answer.Messages
	if answer.NextPageToken != "" {
		filter := &pb.ListMessagesRequest{SessionId: answer.SessionId, RunId: answer.RunId, PageToken: answer.NextPageToken}
		rest, err := collect(c.messages(ctx, filter))
		if err != nil {
			return nil, err
		}
		result.Messages = append(result.Messages, rest...)
	}
	return result, nil
}

func (c *Client) invoke(ctx context.Context, request *pb.InvokeRequest) (*Result, error) {
	answer, err := unary(ctx, c, c.tools.Invoke, request)
	if err != nil {
		return nil, err
	}
	result := resultOf(answer)
	result.ToolResult = answer.Result
	for _, block := range answer.Result.GetContent() {
		text, err := c.textOf(ctx, answer.SessionId, block)
		if status.Code(err) == codes.PermissionDenied {
			// The tool has run, so a caller who may not read the session still gets what there is.
			text, answer.Result.Truncated = block.GetBlob().TextStart, true
		} else if err != nil {
			return nil, err
		}
		if isTextBlob(block) {
			block.Kind = &pb.Block_Text{Text: text}
		}
		result.Text += text
	}
	return result, nil
}

// An outcome is an answer of Ask or Invoke.
type outcome interface {
	GetRunId() string
	GetSessionId() string
	GetReceipt() *pb.Receipt
	GetPendingApprovals() []*pb.Approval
	GetPendingCalls() []*pb.PendingCall
}

func resultOf(answer outcome) *Result {
	return &Result{
		RunID:            answer.GetRunId(),
		SessionID:        answer.GetSessionId(),
		StopReason:       stopReasonOf(answer.GetReceipt()),
		Receipt:          answer.GetReceipt(),
		PendingApprovals: answer.GetPendingApprovals(),
		PendingCalls:     answer.GetPendingCalls(),
	}
}
