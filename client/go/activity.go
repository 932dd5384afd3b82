package turnwire

import (
	"context"
	"io"
	"iter"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// An ActivityStream gives a tenant's activity, and goes on from its cursor after a break. It holds a
// stream until [ActivityStream.Items] returns or it is closed. It is for one goroutine.
type ActivityStream struct {
	client    *Client
	request   *pb.WatchActivityRequest // Its cursor follows the last frame.
	wantsNone bool                     // On the wire, no types means all of them.
	stream    resumable[*pb.WatchActivityResponse]
	unread    []*pb.Activity
	cursor    string
}

// Activity follows the tenant's runs that end, and its approvals and calls that wait or are settled.
// With no cursor it begins at the oldest that is kept. It returns once it is connected, which fixes
// the moment that FromNow means. request may be nil.
func (c *Client) Activity(ctx context.Context, request *pb.WatchActivityRequest) (*ActivityStream, error) {
	s := &ActivityStream{client: c, request: copyOf(request), wantsNone: isEmpty(request.GetTypes()), cursor: request.GetCursor()}
	if err := s.read(ctx); err != nil && err != io.EOF {
		return nil, err
	}
	return s, nil
}

// Items yields each item once. A later loop goes on from where this one stopped.
func (s *ActivityStream) Items(ctx context.Context) iter.Seq2[*pb.Activity, error] {
	return func(yield func(*pb.Activity, error) bool) {
		defer s.Close()
		for {
			for len(s.unread) > 0 {
				item := s.unread[0]
				s.unread, s.cursor = s.unread[1:], item.Cursor
				if !yield(item, nil) {
					return
				}
			}
			if err := s.read(ctx); err != nil {
				if err != io.EOF {
					yield(nil, err)
				}
				return
			}
		}
	}
}

// Cursor returns where to go on from, once the last item that was given has been handled.
func (s *ActivityStream) Cursor() string { return s.cursor }

// Close gives up the stream.
func (s *ActivityStream) Close() { s.stream.hangUp() }

func (s *ActivityStream) read(ctx context.Context) error {
	frame, err := s.stream.nextFrame(ctx, s.client, s.open)
	if err != nil || frame.Cursor == "" {
		return err
	}
	s.request.Cursor, s.request.FromNow = frame.Cursor, false
	if s.wantsNone || len(frame.Items) == 0 {
		s.cursor = frame.Cursor
	} else {
		s.unread = frame.Items
	}
	return nil
}

func (s *ActivityStream) open(ctx context.Context) (func() (*pb.WatchActivityResponse, error), error) {
	stream, err := s.client.agents.WatchActivity(ctx, s.request)
	if err != nil {
		return nil, err
	}
	return stream.Recv, nil
}
