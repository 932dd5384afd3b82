package turnwire

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/proto"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// RetryRun retries a dead letter as a new run, or ends a run's wait for its next attempt. It fails if
// it is cut off after it was sent.
func (c *Client) RetryRun(ctx context.Context, runID string) (*pb.Ack, error) {
	answer, err := unaryOnce(ctx, c, c.admin.RetryRun, &pb.RetryRunRequest{RunId: runID})
	return answer.GetAck(), err
}

// RetryDeadLetters retries the dead letters with these causes or, with none, all but those that lost
// their worker. With an error, it returns the retries that were made before it.
func (c *Client) RetryDeadLetters(ctx context.Context, causes ...pb.FailureCause) ([]*pb.DeadLetterRetry, error) {
	request := &pb.RetryDeadLettersRequest{Causes: causes}
	return collect(items(pages(ctx, c, c.admin.RetryDeadLetters, request), (*pb.RetryDeadLettersResponse).GetRetries))
}

// DismissRun takes a dead letter off the list. It fails if it is cut off after it was sent.
func (c *Client) DismissRun(ctx context.Context, runID string) error {
	_, err := unaryOnce(ctx, c, c.admin.DismissRun, &pb.DismissRunRequest{RunId: runID})
	return err
}

// KillSwitchOptions are the settings of [Client.SetKillSwitch].
type KillSwitchOptions struct {
	Release bool   // Removes the block.
	Reason  string // For the audit log and the model.
}

// SetKillSwitch blocks calls of the tools that match a pattern, or of all for "*". The answer
// names them. options may be nil.
func (c *Client) SetKillSwitch(ctx context.Context, toolPattern string, options *KillSwitchOptions) (*pb.SetKillSwitchResponse, error) {
	options = cmp.Or(options, &KillSwitchOptions{})
	killSwitch := &pb.KillSwitch{ToolPattern: toolPattern, Reason: options.Reason}
	return unary(ctx, c, c.admin.SetKillSwitch, &pb.SetKillSwitchRequest{KillSwitch: killSwitch, Engaged: !options.Release})
}

// ListKillSwitches returns those that are engaged.
func (c *Client) ListKillSwitches(ctx context.Context) ([]*pb.KillSwitch, error) {
	answer, err := unary(ctx, c, c.admin.ListKillSwitches, &pb.ListKillSwitchesRequest{})
	return answer.GetKillSwitches(), err
}

// ListWebhooks returns the tenant's webhooks, and how far behind each is.
func (c *Client) ListWebhooks(ctx context.Context) ([]*pb.Webhook, error) {
	answer, err := unary(ctx, c, c.admin.ListWebhooks, &pb.ListWebhooksRequest{})
	return answer.GetWebhooks(), err
}

// ResumeWebhooks sends the tenant's disabled webhooks their backlogs, and ends any wait that a Retry-After asked for.
func (c *Client) ResumeWebhooks(ctx context.Context) error {
	_, err := unary(ctx, c, c.admin.ResumeWebhooks, &pb.ResumeWebhooksRequest{})
	return err
}

// GetHealth returns the tenant's connected hosts and their toolsets, its MCP servers, and the API keys in a cooldown.
func (c *Client) GetHealth(ctx context.Context) (*pb.GetHealthResponse, error) {
	return unary(ctx, c, c.admin.GetHealth, &pb.GetHealthRequest{})
}

// BacktestRules judges stored calls by a draft's rules, and changes nothing. A broken connection is an
// error. onProgress may be nil.
func (c *Client) BacktestRules(
	ctx context.Context, request *pb.BacktestRulesRequest, onProgress func(*pb.BacktestProgress),
) (*pb.BacktestReport, error) {
	report := &pb.BacktestReport{}
	for frame, err := range readOnce(ctx, c, c.admin.BacktestRules, request) {
		if err != nil {
			return nil, err
		}
		if frame.Report != nil {
			mergeBacktest(report, frame.Report)
		}
		if frame.Progress != nil && onProgress != nil {
			onProgress(frame.Progress)
		}
	}
	return report, nil
}

// mergeBacktest joins rules by their index, and the rest as protobuf does.
func mergeBacktest(report, part *pb.BacktestReport) {
	for _, rule := range part.Rules {
		if int(rule.Index) < len(report.Rules) {
			proto.Merge(report.Rules[rule.Index], rule)
		} else {
			report.Rules = append(report.Rules, rule)
		}
	}
	part.Rules = nil
	proto.Merge(report, part)
}
