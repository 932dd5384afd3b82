package turnwire

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"iter"

	"google.golang.org/protobuf/proto"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// GetRun returns where a run stands.
func (c *Client) GetRun(ctx context.Context, runID string) (*pb.RunInfo, error) {
	answer, err := unary(ctx, c, c.agents.GetRun, &pb.GetRunRequest{RunId: runID})
	return answer.GetRun(), err
}

// ListRuns yields runs, newest first. StopReasons that are empty, and not nil, match none.
func (c *Client) ListRuns(ctx context.Context, filter *pb.ListRunsRequest) iter.Seq2[*pb.RunInfo, error] {
	if isEmpty(filter.GetStopReasons()) { // On the wire, no reasons means all of them.
		return func(func(*pb.RunInfo, error) bool) {}
	}
	return items(pages(ctx, c, c.agents.ListRuns, filter), (*pb.ListRunsResponse).GetRuns)
}

// RateRun keeps a score from -1 to 1 with a run that has ended, in place of any earlier one.
func (c *Client) RateRun(ctx context.Context, runID string, score float64, comment string) error {
	request := &pb.RateRunRequest{RequestId: rand.Text(), RunId: runID, Score: &score, Comment: comment}
	_, err := unary(ctx, c, c.agents.RateRun, request)
	return err
}

// ListApprovals yields the approvals that are pending, newest first.
func (c *Client) ListApprovals(ctx context.Context, filter *pb.ListApprovalsRequest) iter.Seq2[*pb.Approval, error] {
	return items(pages(ctx, c, c.agents.ListApprovals, filter), (*pb.ListApprovalsResponse).GetApprovals)
}

// ListCalls yields the calls that can be resolved, newest first.
func (c *Client) ListCalls(ctx context.Context, filter *pb.ListCallsRequest) iter.Seq2[*pb.PendingCall, error] {
	return items(pages(ctx, c, c.agents.ListCalls, filter), (*pb.ListCallsResponse).GetCalls)
}

// ListEffects yields the calls that changed something, or may have, newest first. A Key has a value
// for each of [Func.OncePer].
func (c *Client) ListEffects(ctx context.Context, filter *pb.ListEffectsRequest) iter.Seq2[*pb.Effect, error] {
	if isEmpty(filter.GetKey()) { // On the wire that is no filter, and every other order's effects would pass for this one's.
		return func(yield func(*pb.Effect, error) bool) {
			yield(nil, errors.New("turnwire: the key must have a value for each path of OncePer"))
		}
	}
	return items(pages(ctx, c, c.tools.ListEffects, filter), (*pb.ListEffectsResponse).GetEffects)
}

// ListAudit yields the decisions of gates, approvers and operators, newest first.
func (c *Client) ListAudit(ctx context.Context, filter *pb.ListAuditRequest) iter.Seq2[*pb.AuditEntry, error] {
	return items(pages(ctx, c, c.tools.ListAudit, filter), (*pb.ListAuditResponse).GetEntries)
}

// ListTools returns the tools that an agent would be allowed, and warnings about sources that could not be listed.
func (c *Client) ListTools(ctx context.Context, agent *pb.Agent) (*pb.ListToolsResponse, error) {
	whole := &pb.ListToolsResponse{}
	for page, err := range pages(ctx, c, c.tools.ListTools, &pb.ListToolsRequest{Agent: agentToSend(agent, false)}) {
		if err != nil {
			return nil, err
		}
		whole.Tools = append(whole.Tools, page.Tools...)
		whole.Warnings = append(whole.Warnings, page.Warnings...)
	}
	return whole, nil
}

// GetModelRequest returns what a step, counted from 1, sent to its model. It is rebuilt from the log,
// and its DigestCheck says whether it is the same.
func (c *Client) GetModelRequest(ctx context.Context, runID string, step int32) (*pb.ModelRequest, error) {
	frames, err := readAll(ctx, c, c.agents.GetModelRequest, &pb.GetModelRequestRequest{RunId: runID, Step: step})
	if err != nil {
		return nil, err
	}
	request := &pb.ModelRequest{}
	for _, frame := range frames {
		proto.Merge(request, frame.Request)
	}
	return request, nil
}

// GetUsage returns what model calls used and cost: every row, and their total. A nil request groups by day.
func (c *Client) GetUsage(ctx context.Context, request *pb.GetUsageRequest) (*pb.GetUsageResponse, error) {
	request = copyOf(request)
	request.PageSize = cmp.Or(request.PageSize, 1000)
	all, err := collect(pages(ctx, c, c.agents.GetUsage, request))
	if err != nil {
		return nil, err
	}
	report := all[0]
	for _, page := range all[1:] {
		report.Rows = append(report.Rows, page.Rows...)
	}
	report.NextPageToken = ""
	return report, nil
}
