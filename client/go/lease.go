package turnwire

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

const (
	// How often to ask whether a run that nobody follows still needs its tools.
	leaseCheckInterval = 30 * time.Second
	// How long to serve the tools of a start whose fate is not known.
	unansweredLease = time.Hour
)

// A lease is what the client keeps for a run until that ends.
type lease struct {
	toolsets []*toolset // One for each request that brought tools.
	latest   waitSettings
}

// prepare returns a request's start, and hosts its own tools. The toolset is nil if it has none.
func (c *Client) prepare(ctx context.Context, request Request) (*pb.Start, *toolset, error) {
	start, err := request.start()
	if err != nil {
		return nil, nil, err
	}
	private, err := c.bringTools(ctx, request, start)
	return start, private, err
}

type messageWithAgent interface {
	proto.Message
	GetAgent() *pb.Agent
}

// bringTools hosts a request's own tools, and names their toolset in its message.
func (c *Client) bringTools(ctx context.Context, request Request, message messageWithAgent) (*toolset, error) {
	// A repeat of the request must name the same toolset, and no other request may.
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(message)
	if err != nil {
		return nil, fmt.Errorf("turnwire: %w", err)
	}
	name := fmt.Sprintf("private-%.16x", sha256.Sum256(encoded))
	private, err := c.hostPrivately(ctx, name, request.Tools, request.Hooks)
	if agent := message.GetAgent(); private != nil {
		agent.Toolsets = append(agent.Toolsets, name)
	}
	return private, err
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

// releaseUnstarted lets go of the toolset of a start that failed: at once, unless a run may exist.
func (c *Client) releaseUnstarted(private *toolset, err error) {
	switch {
	case private == nil:
	case Reason(err) != "" && status.Code(err) != codes.Unavailable:
		c.host.release(private)
	default:
		time.AfterFunc(unansweredLease, func() { c.host.release(private) })
	}
}

// lease keeps a run's settings, and serves its tools, for as long as it needs them.
func (c *Client) lease(runID string, settings waitSettings) {
	if settings == (waitSettings{}) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.leases[runID]
	if l == nil {
		l = &lease{}
		c.leases[runID] = l
		c.checkLeaseLater(runID)
	}
	if settings.tools != nil {
		l.toolsets = append(l.toolsets, settings.tools)
	}
	l.latest = waitSettings{
		tools:        cmp.Or(settings.tools, l.latest.tools),
		approver:     cmp.Or(settings.approver, l.latest.approver),
		returnOnWait: settings.returnOnWait || l.latest.returnOnWait,
	}
}

// leased returns the settings that this client has for a run.
func (c *Client) leased(runID string) waitSettings {
	c.mu.Lock()
	defer c.mu.Unlock()
	if l := c.leases[runID]; l != nil {
		return l.latest
	}
	return waitSettings{}
}

func (c *Client) checkLeaseLater(runID string) {
	time.AfterFunc(leaseCheckInterval, func() {
		if c.leased(runID) == (waitSettings{}) || c.lifetime.Err() != nil {
			return
		}
		info, err := c.GetRun(c.lifetime, runID)
		if info.GetReceipt() != nil || status.Code(err) == codes.NotFound {
			c.endLease(runID)
		} else {
			c.checkLeaseLater(runID)
		}
	})
}

func (c *Client) endLease(runID string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if l := c.leases[runID]; l != nil {
		for _, private := range l.toolsets {
			c.host.release(private)
		}
		delete(c.leases, runID)
	}
}
