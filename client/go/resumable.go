package turnwire

import (
	"context"
)

// A resumable is a stream that opens when it is read, and again after every break.
type resumable[Frame any] struct {
	receive func() (Frame, error) // Nil between streams.
	cancel  context.CancelFunc
}

// nextFrame waits for a frame. A stream outlives the ctx of a read that succeeds.
func (r *resumable[Frame]) nextFrame(
	ctx context.Context, c *Client, open func(context.Context) (func() (Frame, error), error),
) (Frame, error) {
	return retry(ctx, c, func() (none Frame, err error) {
		defer func() {
			if err != nil {
				r.hangUp()
			}
		}()
		var streamCtx context.Context
		if r.receive == nil {
			streamCtx, r.cancel = context.WithCancel(context.WithoutCancel(ctx))
		}
		stop := context.AfterFunc(ctx, r.cancel)
		defer stop()
		if r.receive == nil {
			if r.receive, err = open(streamCtx); err != nil {
				return none, err
			}
		}
		return r.receive()
	})
}

func (r *resumable[Frame]) hangUp() {
	if r.cancel != nil {
		r.cancel()
	}
	r.receive = nil
}
