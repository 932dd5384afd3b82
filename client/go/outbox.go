package turnwire

import (
	"context"
	"sync"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// An outbox queues the frames of one Host stream, so that a slow write holds up no tool and no
// read. Its length is bounded by the calls that the server has sent. A nil outbox drops frames.
type outbox struct {
	mu     sync.Mutex
	frames []*pb.HostRequest
	wake   chan struct{}
}

// newOutbox writes frames with send until that fails or ctx ends.
func newOutbox(ctx context.Context, send func(*pb.HostRequest) error) *outbox {
	o := &outbox{wake: make(chan struct{}, 1)}
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-o.wake:
			}
			for _, frame := range o.takeAll() {
				if send(frame) != nil {
					return // The stream's reader learns why.
				}
			}
		}
	}()
	return o
}

func (o *outbox) put(frame *pb.HostRequest) {
	if o == nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.frames = append(o.frames, frame)
	select {
	case o.wake <- struct{}{}:
	default:
	}
}

func (o *outbox) len() int {
	if o == nil {
		return 0
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.frames)
}

func (o *outbox) takeAll() []*pb.HostRequest {
	o.mu.Lock()
	defer o.mu.Unlock()
	frames := o.frames
	o.frames = nil
	return frames
}
