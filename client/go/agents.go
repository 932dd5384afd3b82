package turnwire

import (
	"cmp"
	"context"
	"crypto/rand"
	"io"
	"iter"

	"google.golang.org/protobuf/proto"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// PutAgent stores a new version of an agent, which takes nothing from the one before. In its lists,
// nil means left out and an empty slice means none. Every method for stored agents but
// [Client.Agents] needs the scope admin.
func (c *Client) PutAgent(ctx context.Context, request *pb.PutAgentRequest) (*pb.AgentVersion, error) {
	sent := &pb.PutAgentRequest{Agent: &pb.Agent{}}
	proto.Merge(sent, request)
	sent.RequestId = cmp.Or(sent.RequestId, rand.Text())
	markEmptyLists(sent.Agent, request.GetAgent(), sent.Extends != "")
	answer, err := unary(ctx, c, c.stored.PutAgent, sent)
	return answer.GetVersion(), err
}

// GetAgent returns a version of a stored agent. 0 means the published one or, if none is, the newest.
func (c *Client) GetAgent(ctx context.Context, name string, version int32) (*pb.AgentVersion, error) {
	answer, err := unary(ctx, c, c.stored.GetAgent, &pb.GetAgentRequest{Name: name, Version: version})
	return answer.GetVersion(), err
}

// Agents yields the agents in the server's config that the tenant may run, and then its stored ones.
// An error is the last thing yielded.
func (c *Client) Agents(ctx context.Context) iter.Seq2[*pb.AgentSummary, error] {
	return paged(func(token string) ([]*pb.AgentSummary, string, error) {
		page, err := unary(ctx, c, c.agents.ListAgents, &pb.ListAgentsRequest{PageToken: token})
		return page.GetAgents(), page.GetNextPageToken(), err
	})
}

// AgentVersions yields a stored agent's versions, newest first. An error is the last thing yielded.
func (c *Client) AgentVersions(ctx context.Context, name string) iter.Seq2[*pb.AgentVersion, error] {
	return paged(func(token string) ([]*pb.AgentVersion, string, error) {
		page, err := unary(ctx, c, c.stored.ListAgentVersions, &pb.ListAgentVersionsRequest{Name: name, PageToken: token})
		return page.GetVersions(), page.GetNextPageToken(), err
	})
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
	stream, err := pb.NewAdminServiceClient(c.conn).Rehearse(ctx, request)
	for err == nil {
		var frame *pb.RehearseResponse
		frame, err = stream.Recv()
		proto.Merge(report, frame.GetReport())
		if frame.GetProgress() != nil && onProgress != nil {
			onProgress(frame.Progress)
		}
	}
	if err != io.EOF {
		return nil, cmp.Or[error](c.stopped(ctx), fromRPC(err))
	}
	return report, nil
}
