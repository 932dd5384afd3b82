package turnwire

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"sync"
	"sync/atomic"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// A Run is a run on the server, which goes on whether or not anyone follows it. It holds a stream
// until [Run.Events], [Run.Text] or [Run.Result] returns, or [Run.Close] is called. It is safe for concurrent use.
type Run struct {
	ID        string
	SessionID string

	client  *Client
	reading sync.Mutex // Held by the loop that reads feed.
	feed    *feed
	open    func(context.Context, int64) (receiver, error)
	aborts  bool               // With ON_DISCONNECT_ABORT.
	letGo   context.CancelFunc // Ends hold. Guarded by reading.
	cursor  atomic.Int64

	transcript transcript
	reply      replyText // Guarded by reading.
	blobsIn    string    // The session that holds its blobs, which for an aside is another.
}

// Start starts a run, now or later, and leaves it to go on alone. Its tools are served while the
// client is open.
func (c *Client) Start(ctx context.Context, request Request) (*pb.Ack, error) {
	if request.OnApproval != nil {
		return nil, errors.New("turnwire: Start does not follow its run, so give OnApproval to Run or Attach")
	}
	start, private, err := c.prepare(ctx, request)
	if err != nil {
		return nil, err
	}
	answer, err := unary(ctx, c, c.agents.Send, &pb.SendRequest{Kind: &pb.SendRequest_Start{Start: start}})
	if err != nil {
		c.releaseUnstarted(private, err)
		return nil, err
	}
	c.lease(answer.Ack.RunId, waitSettings{tools: private})
	return answer.Ack, nil
}

// Run starts a run, and returns once the server has stored it. ctx bounds only that wait.
func (c *Client) Run(ctx context.Context, request Request) (*Run, error) {
	start, private, err := c.prepare(ctx, request)
	if err != nil {
		return nil, err
	}
	return c.join(ctx, &pb.RunRequest{Frame: &pb.RunRequest_Start{Start: start}}, private, request.OnApproval)
}

// AttachOptions are the settings of [Client.Attach].
type AttachOptions struct {
	AfterSequence int64  // The last event that you have handled.
	Tools         []Tool // Those that the run's request brought, to serve them from here.
	Hooks         Hooks  // Likewise.
	OnApproval    ApprovalFunc
	OnDisconnect  pb.OnDisconnect // With ABORT, this takes the place of the stream that started the run.
}

// Attach joins a run, live or ended. options may be nil.
func (c *Client) Attach(ctx context.Context, runID string, options *AttachOptions) (*Run, error) {
	if options == nil {
		options = &AttachOptions{}
	}
	var private *toolset
	if len(options.Tools) > 0 || options.Hooks.Before != nil || options.Hooks.After != nil {
		info, err := c.GetRun(ctx, runID)
		if err != nil {
			return nil, err
		}
		names := info.PrivateToolsets
		if len(names) == 0 {
			return nil, fmt.Errorf("turnwire: run %s was started with no tools of its caller's", runID)
		}
		if private, err = c.hostPrivately(ctx, names[len(names)-1], options.Tools, options.Hooks); err != nil {
			return nil, err
		}
	}
	return c.join(ctx, attachFrame(runID, options.AfterSequence, options.OnDisconnect), private, options.OnApproval)
}

func attachFrame(runID string, cursor int64, policy pb.OnDisconnect) *pb.RunRequest {
	attach := &pb.Attach{RunId: runID, AfterSequence: cursor, OnDisconnect: policy}
	return &pb.RunRequest{Frame: &pb.RunRequest_Attach{Attach: attach}}
}

// join sends a start or an attach until it is acknowledged.
func (c *Client) join(ctx context.Context, first *pb.RunRequest, private *toolset, onApproval ApprovalFunc) (*Run, error) {
	f := &feed{client: c, needs: private.refusal(), open: func(ctx context.Context, _ int64) (receiver, error) { return c.openRun(ctx, first) }}
	frame, err := f.read(ctx)
	if err == io.EOF || err == nil && len(frame.Acks) == 0 {
		f.hangUp()
		err = errors.New("turnwire: the server did not acknowledge the run")
	}
	if err != nil {
		c.releaseUnstarted(private, err)
		return nil, err
	}
	ack := frame.Acks[0]
	c.lease(ack.RunId, waitSettings{tools: private})
	attacher := func(policy pb.OnDisconnect) func(context.Context, int64) (receiver, error) {
		return func(ctx context.Context, cursor int64) (receiver, error) {
			return c.openRun(ctx, attachFrame(ack.RunId, cursor, policy))
		}
	}
	policy := cmp.Or(first.GetStart().GetOnDisconnect(), first.GetAttach().GetOnDisconnect())
	f.open = attacher(pb.OnDisconnect_ON_DISCONNECT_UNSPECIFIED)
	f.cursor = ack.AfterSequence
	if attach := first.GetAttach(); attach != nil {
		f.cursor = attach.AfterSequence
	}
	run := &Run{ID: ack.RunId, SessionID: ack.SessionId, client: c, feed: f, open: attacher(policy)}
	run.aborts = policy == pb.OnDisconnect_ON_DISCONNECT_ABORT
	run.cursor.Store(f.cursor)
	run.transcript.cursor = f.cursor
	run.blobsIn = cmp.Or(ack.AsideSessionId, ack.SessionId)
	run.hold()
	if onApproval != nil {
		run.approveWith(ctx, c.newApprover(onApproval))
	}
	return run, nil
}

// approveWith has the approver read the run from its start, since an approval before the cursor may
// still be pending. Its failure ends every wait on the run.
func (r *Run) approveWith(ctx context.Context, a *approver) {
	var fail context.CancelCauseFunc
	r.feed.needs, fail = context.WithCancelCause(r.feed.needs)
	f := &feed{client: r.client, open: r.feed.open}
	go func() {
		_, err := needing(context.WithoutCancel(ctx), r.client.lifetime, func(ctx context.Context) (any, error) {
			return nil, a.follow(ctx, f)
		})
		if err != nil && r.client.lifetime.Err() == nil {
			r.client.logger.Error("turnwire: a run's approvals are left to a person", "run_id", r.ID, "error", err)
			fail(err)
		}
	}()
}

// hold keeps a run that aborts on a disconnect attached, on a stream of its own. The caller's loop
// may be busy when a stream breaks or a token expires, and would come back too late.
func (r *Run) hold() {
	if r.aborts && r.letGo == nil {
		var ctx context.Context
		ctx, r.letGo = context.WithCancel(r.client.lifetime)
		f := &feed{client: r.client, open: r.open, cursor: r.Cursor()}
		go f.each(ctx, func(*pb.Event, error) bool { return true })
	}
}

func (r *Run) hangUp() {
	r.feed.hangUp()
	if r.letGo != nil {
		r.letGo()
		r.letGo = nil
	}
}

// openRun opens a stream that only listens. Commands go by Send, so that none waits behind events
// that nobody reads.
func (c *Client) openRun(ctx context.Context, first *pb.RunRequest) (receiver, error) {
	stream, err := c.agents.Run(ctx)
	if err != nil {
		return nil, err
	}
	if err := stream.Send(first); err != nil && err != io.EOF { // After io.EOF, Recv has the status.
		return nil, err
	}
	return stream.Recv, stream.CloseSend()
}

// Events yields the run's events until it ends: each durable event once and in order, and deltas
// that can simply be appended. An error is the last thing yielded. A later loop goes on from where
// this one stopped. Only one loop may read at a time.
func (r *Run) Events(ctx context.Context) iter.Seq2[*pb.Event, error] {
	return alone(r, func(yield func(*pb.Event, error) bool) { r.eachEvent(ctx, yield) })
}

// alone runs a loop over the run's feed, unless another is running.
func alone[T any](r *Run, loop iter.Seq2[T, error]) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		if !r.reading.TryLock() {
			yield(*new(T), errors.New("turnwire: another loop is reading this run's events"))
			return
		}
		defer r.reading.Unlock()
		r.hold()
		defer r.hangUp()
		loop(yield)
	}
}

func (r *Run) eachEvent(ctx context.Context, yield func(*pb.Event, error) bool) {
	r.feed.each(ctx, func(event *pb.Event, err error) bool {
		r.cursor.Store(r.feed.cursor)
		r.note(&r.transcript, event)
		return yield(event, err) && event.GetRunEnded() == nil
	})
}

func (r *Run) note(t *transcript, event *pb.Event) {
	t.add(event)
	if event.GetRunEnded() != nil {
		r.client.endLease(r.ID)
	}
}

// Cursor returns the sequence of the last durable event that [Run.Events] gave.
func (r *Run) Cursor() int64 { return r.cursor.Load() }

// Result waits for the run's end, through any approvals. It takes no events from [Run.Events].
func (r *Run) Result(ctx context.Context) (*Result, error) {
	defer r.Close()
	t := &r.transcript
	ended, err := r.readToEnd(ctx, t)
	if err == nil && !(ended && t.whole) { // The run was joined after its start.
		t = &transcript{}
		ended, err = r.readToEnd(ctx, t)
	}
	if err != nil {
		return nil, err
	}
	if !ended {
		return nil, errors.New("turnwire: the stream ended before the run did")
	}
	return &Result{
		RunID:      r.ID,
		SessionID:  r.SessionID,
		StopReason: stopReasonOf(t.end.Receipt),
		Text:       t.end.Text,
		OutputJSON: t.end.OutputJson,
		Receipt:    t.end.Receipt,
		Messages:   t.messages,
	}, nil
}

func (r *Run) readToEnd(ctx context.Context, t *transcript) (ended bool, _ error) {
	f := &feed{client: r.client, needs: r.feed.needs, open: r.open}
	defer f.hangUp()
	for f.cursor, ended = t.position(); !ended; _, ended = t.position() {
		event, err := f.next(ctx)
		if err == io.EOF {
			break
		}
		if err != nil {
			return false, err
		}
		r.note(t, event)
	}
	return ended, nil
}

// Close gives up the run's stream, unless a loop is reading it. The run goes on, and so do its
// tools and OnApproval.
func (r *Run) Close() {
	if r.reading.TryLock() {
		defer r.reading.Unlock()
		r.hangUp()
	}
}
