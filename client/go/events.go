package turnwire

import (
	"cmp"
	"context"
	"io"
	"iter"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// A WatchOption changes what [Client.Watch] yields.
type WatchOption func(*pb.WatchRequest)

// StopAtEnd ends a watch after the stored events.
func StopAtEnd() WatchOption { return func(request *pb.WatchRequest) { request.StopAtEnd = true } }

// Watch yields a session's stored events after a sequence (0 for all), and then its live ones until
// the loop is left or ctx ends. The events are as [Run.Events] gives them.
func (c *Client) Watch(ctx context.Context, sessionID string, afterSequence int64, options ...WatchOption) iter.Seq2[*pb.Event, error] {
	open := func(ctx context.Context, cursor int64) (receiver, error) {
		request := &pb.WatchRequest{SessionId: sessionID, AfterSequence: cursor}
		for _, option := range options {
			option(request)
		}
		stream, err := c.agents.Watch(ctx, request)
		return func() (*pb.RunResponse, error) {
			frame, err := stream.Recv()
			return &pb.RunResponse{Events: frame.GetEvents()}, err
		}, err
	}
	return func(yield func(*pb.Event, error) bool) {
		f := &feed{client: c, open: open, cursor: afterSequence}
		f.each(ctx, yield)
	}
}

// A receiver reads the next frame of one stream.
type receiver = func() (*pb.RunResponse, error)

// A feed reads the events of a Run or Watch stream, and opens it again from its cursor after a break.
type feed struct {
	client   *Client
	needs    context.Context // It ends if the run's own tools are refused, or its approver fails. May be nil.
	open     func(ctx context.Context, cursor int64) (receiver, error)
	cursor   int64 // The last durable event that was given.
	unread   []*pb.Event
	previews previews
	resumable[*pb.RunResponse]
}

// each yields events until the stream or the loop ends, and then hangs up.
func (f *feed) each(ctx context.Context, yield func(*pb.Event, error) bool) {
	defer f.hangUp()
	for {
		event, err := f.next(ctx)
		if err == io.EOF || !yield(event, err) || err != nil {
			return
		}
	}
}

func (f *feed) next(ctx context.Context) (*pb.Event, error) {
	for {
		for len(f.unread) > 0 {
			event := f.unread[0]
			f.unread = f.unread[1:]
			if event.Sequence > f.cursor {
				f.cursor = event.Sequence
				return event, nil
			}
			if event.Sequence == 0 && f.previews.trim(event) {
				return event, nil
			}
		}
		if _, err := needing(ctx, cmp.Or(f.needs, context.Background()), f.read); err != nil {
			return nil, err
		}
	}
}

// read waits for a frame, and keeps its events.
func (f *feed) read(ctx context.Context) (*pb.RunResponse, error) {
	frame, err := f.nextFrame(ctx, f.client, func(ctx context.Context) (receiver, error) { return f.open(ctx, f.cursor) })
	f.unread = frame.GetEvents()
	return frame, err
}

// previews remembers how much of the reply that is streaming has been given.
type previews struct {
	reply reply
	given map[block]int64 // In bytes.
}

type reply struct {
	runID     string
	modelCall int32
}

type block struct {
	kind  string
	index int32
}

// trim cuts from a delta what has been given already, and reports whether to give the preview. A
// delta that follows a hole is held back.
func (p *previews) trim(event *pb.Event) bool {
	switch kind := event.Kind.(type) {
	case *pb.Event_TextDelta:
		return p.trimDelta(event.RunId, "text", kind.TextDelta)
	case *pb.Event_ThinkingDelta:
		return p.trimDelta(event.RunId, "thinking", kind.ThinkingDelta)
	case *pb.Event_ArgumentsDelta:
		return p.trimDelta(event.RunId, "arguments", kind.ArgumentsDelta)
	case *pb.Event_PreviewDiscarded:
		if p.reply == (reply{event.RunId, kind.PreviewDiscarded.ModelCall}) {
			clear(p.given)
		}
	}
	return true
}

func (p *previews) trimDelta(runID, kind string, delta *pb.Delta) bool {
	if current := (reply{runID, delta.ModelCall}); p.given == nil || current != p.reply {
		*p = previews{current, map[block]int64{}}
	}
	key := block{kind, delta.Block}
	given := p.given[key]
	end := delta.Offset + int64(len(delta.Text))
	if end <= given || delta.Offset > given {
		return false
	}
	delta.Text = delta.Text[given-delta.Offset:]
	delta.Offset = given
	p.given[key] = end
	return true
}
