package turnwire

import (
	"context"
	"fmt"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// A Decision is the answer to an approval. Make one with [Approve], [Deny] or [LeaveToAPerson], which is the zero value.
type Decision struct {
	made      bool
	approve   bool
	reason    string
	approver  string
	arguments any
}

// A DecisionOption adds to a [Decision].
type DecisionOption func(*Decision)

// WithReason says why, for the audit log.
func WithReason(reason string) DecisionOption { return func(d *Decision) { d.reason = reason } }

// WithApprover names the person who decides.
func WithApprover(name string) DecisionOption { return func(d *Decision) { d.approver = name } }

// WithArguments has an approved call run with this value's JSON in place of the model's arguments.
func WithArguments(arguments any) DecisionOption {
	return func(d *Decision) { d.arguments = arguments }
}

// Approve is the decision to let a call run.
func Approve(options ...DecisionOption) Decision {
	return Decision{made: true, approve: true}.with(options)
}

// Deny is the decision to deny a call. The model sees the reason.
func Deny(reason string, options ...DecisionOption) Decision {
	return Decision{made: true, reason: reason}.with(options)
}

// LeaveToAPerson decides nothing, so the run waits on.
func LeaveToAPerson() Decision { return Decision{} }

func (d Decision) with(options []DecisionOption) Decision {
	for _, option := range options {
		option(&d)
	}
	return d
}

// Approve lets a call run.
func (c *Client) Approve(ctx context.Context, approvalID string, options ...DecisionOption) error {
	return c.decide(ctx, "", approvalID, Approve(options...))
}

// Deny denies a call. The model sees the reason.
func (c *Client) Deny(ctx context.Context, approvalID, reason string, options ...DecisionOption) error {
	return c.decide(ctx, "", approvalID, Deny(reason, options...))
}

// Approve lets a call of this run go ahead.
func (r *Run) Approve(ctx context.Context, approvalID string, options ...DecisionOption) error {
	return r.client.decide(ctx, r.ID, approvalID, Approve(options...))
}

// Deny denies a call of this run. The model sees the reason.
func (r *Run) Deny(ctx context.Context, approvalID, reason string, options ...DecisionOption) error {
	return r.client.decide(ctx, r.ID, approvalID, Deny(reason, options...))
}

func (c *Client) decide(ctx context.Context, runID, approvalID string, d Decision) error {
	decide := &pb.Decide{ApprovalId: approvalID, Approve: d.approve, Reason: d.reason, Approver: d.approver}
	command := &pb.Command{RunId: runID, Kind: &pb.Command_Decide{Decide: decide}}
	if d.approve && d.arguments != nil {
		arguments, err := encodeJSON(d.arguments)
		if err != nil {
			return fmt.Errorf("turnwire: the arguments for %s: %w", approvalID, err)
		}
		edit := &pb.ApproveEdited{ApprovalId: approvalID, ArgumentsJson: arguments, Reason: d.reason, Approver: d.approver}
		command.Kind = &pb.Command_ApproveEdited{ApproveEdited: edit}
	}
	_, err := c.Send(ctx, command)
	return err
}
