package turnwire

import (
	"cmp"
	"context"
	"crypto/rand"
	"iter"

	"google.golang.org/protobuf/proto"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// PutAgent stores a new version of an agent, which takes nothing from the one before. In its lists,
// nil means left out and an empty slice means none. Every method for stored agents but
// [Client.ListAgents] needs the scope admin.
func (c *Client) PutAgent(ctx context.Context, request *pb.PutAgentRequest) (*pb.AgentVersion, error) {
	sent := copyOf(request)
	sent.RequestId = cmp.Or(sent.RequestId, rand.Text())
	sent.Agent = agentToSend(request.GetAgent(), sent.Extends != "")
	answer, err := unary(ctx, c, c.stored.PutAgent, sent)
	return answer.GetVersion(), err
}

// GetAgent returns a version of a stored agent. 0 means the published one or, if none is, the newest.
func (c *Client) GetAgent(ctx context.Context, name string, version int32) (*pb.AgentVersion, error) {
	answer, err := unary(ctx, c, c.stored.GetAgent, &pb.GetAgentRequest{Name: name, Version: version})
	return answer.GetVersion(), err
}

// ListAgents yields the agents in the server's config that the tenant may run, and then its stored ones.
func (c *Client) ListAgents(ctx context.Context) iter.Seq2[*pb.AgentSummary, error] {
	return items(pages(ctx, c, c.agents.ListAgents, nil), (*pb.ListAgentsResponse).GetAgents)
}

// ListAgentVersions yields a stored agent's versions, newest first.
func (c *Client) ListAgentVersions(ctx context.Context, name string) iter.Seq2[*pb.AgentVersion, error] {
	request := &pb.ListAgentVersionsRequest{Name: name}
	return items(pages(ctx, c, c.stored.ListAgentVersions, request), (*pb.ListAgentVersionsResponse).GetVersions)
}

// PublishAgent makes a version the one that runs. An earlier one rolls the agent back.
func (c *Client) PublishAgent(ctx context.Context, name string, version int32) (*pb.AgentVersion, error) {
	answer, err := unary(ctx, c, c.stored.PublishAgent, &pb.PublishAgentRequest{Name: name, Version: version})
	return answer.GetVersion(), err
}

// ArchiveAgent stops an agent from being started, until a version is published again.
func (c *Client) ArchiveAgent(ctx context.Context, name string) error {
	_, err := unary(ctx, c, c.stored.ArchiveAgent, &pb.ArchiveAgentRequest{Name: name})
	return err
}

// Rehearse tries an agent on stored runs, and calls no tool. Its model costs money, so a broken
// connection is an error, and nothing is tried again. onProgress may be nil.
func (c *Client) Rehearse(
	ctx context.Context, request *pb.RehearseRequest, onProgress func(*pb.RehearsalProgress),
) (*pb.RehearsalReport, error) {
	report := &pb.RehearsalReport{}
	for frame, err := range readOnce(ctx, c, c.admin.Rehearse, request) {
		if err != nil {
			return nil, err
		}
		proto.Merge(report, frame.Report)
		if frame.Progress != nil && onProgress != nil {
			onProgress(frame.Progress)
		}
	}
	return report, nil
}
