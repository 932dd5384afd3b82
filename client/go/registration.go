package turnwire

import (
	"cmp"
	"context"
	"errors"
	"fmt"
)

// A Registration is a toolset that is being served.
type Registration struct {
	host    *host
	toolset *toolset
}

// Host serves a toolset, through any outage, until it is stopped or the client is closed. It
// returns once the server has accepted the toolset, and ctx bounds only that wait.
func (c *Client) Host(ctx context.Context, set Toolset) (*Registration, error) {
	compiled, err := newToolset(set)
	if err != nil {
		return nil, err
	}
	if _, err := c.host.offer(ctx, compiled); err != nil {
		return nil, err
	}
	return &Registration{c.host, compiled}, nil
}

// Start returns once the server has accepted the toolset. [Client.Host] has waited for that once, so
// this blocks only in an outage, as a check of readiness should. A toolset that was stopped is an error.
func (r *Registration) Start(ctx context.Context) error {
	var stopped error
	err := r.host.await(ctx, func() bool {
		if s := r.toolset; s.gone || s.withdrawing {
			stopped = cmp.Or(s.err, fmt.Errorf("turnwire: the toolset %q was stopped; call Host again", s.definition.Name))
		}
		return stopped != nil || r.toolset.accepted
	})
	return cmp.Or(err, stopped)
}

// Wait blocks until the toolset is no longer served, or ctx ends. It returns nil after a stop or
// the client's close, and otherwise why the server refused the toolset when it was offered again.
func (r *Registration) Wait(ctx context.Context) error {
	if err := r.host.await(ctx, func() bool { return r.toolset.gone }); err != nil {
		return err
	}
	if errors.Is(r.toolset.err, ErrClosed) {
		return nil
	}
	return r.toolset.err
}

// Stop takes no more calls. Those that are running go on.
func (r *Registration) Stop(ctx context.Context) error {
	r.host.release(r.toolset)
	// With an after-hook, the server's answer waits for the running calls.
	brief, cancel := context.WithTimeout(ctx, farewellTimeout)
	defer cancel()
	if r.host.await(brief, func() bool { return r.toolset.gone }) != nil {
		return ctx.Err()
	}
	return nil
}

// Drain takes no more calls, and waits until the server has the results of the running ones. If ctx
// ends first, they go on until the client is closed.
func (r *Registration) Drain(ctx context.Context) error {
	r.host.release(r.toolset)
	return r.host.await(ctx, func() bool { return r.toolset.gone && !r.host.holdsCallOf(r.toolset) })
}
