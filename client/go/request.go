package turnwire

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

const (
	// How often to ask whether a run that nobody follows still needs its tools.
	leaseCheckInterval = 30 * time.Second
	// How long to serve the tools of a start whose fate is not known.
	unansweredLease = time.Hour
)

// A Request describes a run. Every field is optional. In Toolsets and the lists of Start.Agent, nil
// means left out and an empty slice means none.
type Request struct {
	Input        string // The user's message. None means "continue".
	Agent        string // A named agent, such as "support" or "support@3".
	Model        string // "provider:name".
	Instructions string

	Tools    []Tool   // Served from this process for this run alone, until it ends.
	Hooks    Hooks    // Likewise.
	Toolsets []string // Named toolsets, which [Client.Host] serves from any process.

	SessionID  string // The session to go on with.
	SessionKey string // Your own name for a session, which its first use creates.
	UserKey    string
	Metadata   map[string]string // For tools and hooks. No model sees it.

	// With either, the run is stored now and begins then. Give such a request to [Client.Start].
	StartAfter time.Duration
	StartAt    time.Time

	// RequestID makes the request safe to repeat, even from another process. The default is random.
	RequestID string

	// Start holds whatever else the protocol offers, such as images, a budget or hand-offs. The
	// fields above are merged into a copy of it.
	Start *pb.Start
}

func (r Request) start() *pb.Start {
	start := &pb.Start{}
	proto.Merge(start, r.Start)
	proto.Merge(start, &pb.Start{
		RequestId:  r.RequestID,
		SessionId:  r.SessionID,
		SessionKey: r.SessionKey,
		UserKey:    r.UserKey,
		Metadata:   r.Metadata,
		Agent:      &pb.Agent{Name: r.Agent, Toolsets: r.Toolsets},
	})
	if r.Input != "" {
		start.Input = append(start.Input, Text(r.Input)...)
	}
	if r.Model != "" {
		start.Agent.Model = &r.Model
	}
	if r.Instructions != "" {
		start.Agent.Instructions = &r.Instructions
	}
	if r.StartAfter != 0 {
		start.Later = &pb.Start_StartAfterSeconds{StartAfterSeconds: r.StartAfter.Seconds()}
	} else if !r.StartAt.IsZero() {
		start.Later = &pb.Start_StartTime{StartTime: timestamppb.New(r.StartAt)}
	}
	markEmptyLists(start.Agent, r.Start.GetAgent(), start.Agent.Name != "")
	if start.Agent.Name != "" {
		markNone(&start.Agent.Toolsets, r.Toolsets, "")
	}
	return start
}

// markEmptyLists mends the copy of an agent that is to be sent. On the wire an empty list is one
// that was left out, and one blank entry means none.
func markEmptyLists(sent, given *pb.Agent, hasBase bool) {
	markNone(&sent.AllowedTools, given.GetAllowedTools(), "")
	if hasBase {
		markNone(&sent.FallbackModels, given.GetFallbackModels(), "")
		markNone(&sent.BuiltinTools, given.GetBuiltinTools(), "")
		markNone(&sent.McpServers, given.GetMcpServers(), "")
		markNone(&sent.Toolsets, given.GetToolsets(), "")
		markNone(&sent.DeferredTools, given.GetDeferredTools(), &pb.ToolDefinition{})
		markNone(&sent.Handoffs, given.GetHandoffs(), "")
		markNone(&sent.SubAgents, given.GetSubAgents(), "")
		markNone(&sent.PinnedTools, given.GetPinnedTools(), "")
	}
}

func markNone[T any](sent *[]T, given []T, blank T) {
	if isEmpty(given) && len(*sent) == 0 {
		*sent = []T{blank}
	}
}

func isEmpty[T any](list []T) bool { return list != nil && len(list) == 0 }

// prepare gives a request its id, and hosts its own tools. The toolset is nil if it has none.
func (c *Client) prepare(ctx context.Context, request Request) (*pb.Start, *toolset, error) {
	if request.StartAfter != 0 && !request.StartAt.IsZero() {
		return nil, nil, errors.New("turnwire: give StartAfter or StartAt, not both")
	}
	start := request.start()
	if start.RequestId == "" {
		start.RequestId = rand.Text()
	}
	// A repeat of the request must name the same toolset, and no other request may.
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(start)
	if err != nil {
		return nil, nil, fmt.Errorf("turnwire: %w", err)
	}
	name := fmt.Sprintf("private-%.16x", sha256.Sum256(encoded))
	private, err := c.hostPrivately(ctx, name, request.Tools, request.Hooks)
	if private != nil {
		start.Agent.Toolsets = append(start.Agent.Toolsets, name)
	}
	return start, private, err
}

func (c *Client) hostPrivately(ctx context.Context, name string, tools []Tool, hooks Hooks) (*toolset, error) {
	if len(tools) == 0 && hooks.Before == nil && hooks.After == nil {
		return nil, nil
	}
	private, err := newToolset(Toolset{Name: name, Tools: tools, Hooks: hooks})
	if err != nil {
		return nil, err
	}
	private.definition.Private = true
	return c.host.offer(ctx, private)
}

// lease serves a private toolset for as long as its run needs it. err is what came of the start.
func (c *Client) lease(private *toolset, runID string, err error) {
	if private == nil {
		return
	}
	switch {
	case err == nil:
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.leases[runID] == nil {
			c.checkLeaseLater(runID)
		}
		c.leases[runID] = append(c.leases[runID], private)
	case Reason(err) != "" && status.Code(err) != codes.Unavailable:
		c.host.release(private)
	default:
		time.AfterFunc(unansweredLease, func() { c.host.release(private) })
	}
}

// leased returns the toolset that this client last hosted for a run, or nil.
func (c *Client) leased(runID string) *toolset {
	c.mu.Lock()
	defer c.mu.Unlock()
	if all := c.leases[runID]; len(all) > 0 {
		return all[len(all)-1]
	}
	return nil
}

func (c *Client) checkLeaseLater(runID string) {
	time.AfterFunc(leaseCheckInterval, func() {
		c.mu.Lock()
		leased := c.leases[runID] != nil
		c.mu.Unlock()
		if !leased || c.lifetime.Err() != nil {
			return
		}
		answer, err := unary(c.lifetime, c, c.agents.GetRun, &pb.GetRunRequest{RunId: runID})
		if answer.GetRun().GetReceipt() != nil || status.Code(err) == codes.NotFound {
			c.endLeases(runID)
		} else {
			c.checkLeaseLater(runID)
		}
	})
}

func (c *Client) endLeases(runID string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, private := range c.leases[runID] {
		c.host.release(private)
	}
	delete(c.leases, runID)
}
