package turnwire

import (
	"context"
	"fmt"
	"slices"
	"sync"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// An ApprovalFunc is asked once about each approval of a run that is still pending, one at a time,
// whether or not anyone reads the run's events. It may block without holding up other runs. If it
// fails or panics, nothing is decided, and whoever waits on the run gets the error.
type ApprovalFunc func(ctx context.Context, approval *Approval) (Decision, error)

// An Approval is a call that waits for a decision.
type Approval struct {
	*pb.Approval
	Cause string // "tier", "unknown_outcome", "rule", "hook", "repeat" or "preview_changed".
}

// Arguments decodes the call's arguments as [Call.Arguments] does, and rounds no number.
func (a *Approval) Arguments(args any) error { return decodeArgs(a.ArgumentsJson, args) }

// An approver puts one run's approvals to an ApprovalFunc. A nil one leaves them all to a person.
type approver struct {
	client *Client
	ask    ApprovalFunc
	seen   sync.Map // By approval id.
}

func (c *Client) newApprover(ask ApprovalFunc) *approver {
	if ask == nil {
		return nil
	}
	return &approver{client: c, ask: ask}
}

// consider settles the approvals that it has not seen, and reports whether there were any.
func (a *approver) consider(ctx context.Context, approvals ...*pb.Approval) (anyNew bool, _ error) {
	if a == nil {
		return false, nil
	}
	for _, approval := range approvals {
		if _, seen := a.seen.LoadOrStore(approval.ApprovalId, true); seen {
			continue
		}
		anyNew = true
		if err := a.settle(ctx, approval); err != nil {
			a.seen.Delete(approval.ApprovalId) // A later Wait asks again.
			return true, err
		}
	}
	return anyNew, nil
}

func (a *approver) settle(ctx context.Context, shown *pb.Approval) error {
	// Only the list says whether it is still pending, and what the user has said since.
	pending, err := collect(a.client.ListApprovals(ctx, &pb.ListApprovalsRequest{SessionId: shown.SessionId}))
	index := slices.IndexFunc(pending, func(each *pb.Approval) bool { return each.ApprovalId == shown.ApprovalId })
	if err != nil || index < 0 {
		return err
	}
	approval := &Approval{pending[index], lowerName(shown.Cause, "APPROVAL_CAUSE_")}
	decision, err := recovering(a.client.logger, func() (Decision, error) { return a.ask(ctx, approval) })
	if err != nil {
		return fmt.Errorf("turnwire: OnApproval: %w", err)
	}
	if !decision.made {
		return nil
	}
	err = a.client.decide(ctx, "", shown.ApprovalId, decision)
	if reason := Reason(err); reason == "APPROVAL_SETTLED" || reason == "RUN_ENDED" { // Someone else was first.
		return nil
	}
	return err
}

// follow considers the approvals in a feed of its own, until the run ends or the client is closed.
func (a *approver) follow(ctx context.Context, f *feed) (failure error) {
	f.each(ctx, func(event *pb.Event, err error) bool {
		if failure = err; event.GetApprovalRequested() != nil {
			_, failure = a.consider(ctx, event.GetApprovalRequested())
		}
		return failure == nil
	})
	return failure
}
