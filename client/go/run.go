package turnwire

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"sync"
	"sync/atomic"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// A Result says how a run ended or, if it has no Receipt, what it waits for.
type Result struct {
	RunID      string
	SessionID  string
	Text       string      // The last reply.
	OutputJSON string      // The answer that satisfied the agent's output schema.
	Receipt    *pb.Receipt // Check its StopReason: a failed model or a spent budget is no error.

	PendingApprovals []*pb.Approval
	PendingCalls     []*pb.PendingCall
}

// Ask starts a run, and waits until it ends or needs an approval or a call's result. In the second
// case, settle those and call [Client.Wait].
func (c *Client) Ask(ctx context.Context, request Request) (*Result, error) {
	start, private, err := c.prepare(ctx, request)
	if err != nil {
		return nil, err
	}
	answer, err := c.ask(ctx, &pb.AskRequest{Start: start}, private)
	c.lease(private, answer.GetRunId(), err)
	if err != nil {
		return nil, err
	}
	return c.resultOf(answer), nil
}

// Start starts a run, now or later, and leaves it to go on alone. Its tools are served while the
// client is open.
func (c *Client) Start(ctx context.Context, request Request) (*pb.Ack, error) {
	start, private, err := c.prepare(ctx, request)
	if err != nil {
		return nil, err
	}
	answer, err := unary(ctx, c, c.agents.Send, &pb.SendRequest{Kind: &pb.SendRequest_Start{Start: start}})
	c.lease(private, answer.GetAck().GetRunId(), err)
	return answer.GetAck(), err
}

// Wait waits again for a run that [Client.Ask] left waiting.
func (c *Client) Wait(ctx context.Context, runID string) (*Result, error) {
	answer, err := c.ask(ctx, &pb.AskRequest{RunId: runID}, c.leased(runID))
	if err != nil {
		return nil, err
	}
	return c.resultOf(answer), nil
}

func (c *Client) ask(ctx context.Context, request *pb.AskRequest, private *toolset) (*pb.AskResponse, error) {
	return needing(ctx, private, func(ctx context.Context) (*pb.AskResponse, error) {
		return unary(ctx, c, c.agents.Ask, request)
	})
}

func (c *Client) resultOf(answer *pb.AskResponse) *Result {
	if answer.Receipt != nil {
		c.endLeases(answer.RunId)
	}
	return &Result{
		RunID:            answer.RunId,
		SessionID:        answer.SessionId,
		Text:             answer.Text,
		OutputJSON:       answer.OutputJson,
		Receipt:          answer.Receipt,
		PendingApprovals: answer.PendingApprovals,
		PendingCalls:     answer.PendingCalls,
	}
}

// A Run is a run on the server, which goes on whether or not anyone follows it. It holds a stream
// until [Run.Events] or [Run.Result] returns, or [Run.Close] is called. It is safe for concurrent use.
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
	end     atomic.Pointer[pb.RunEnded]
}

// Run starts a run, and returns once the server has stored it. ctx bounds only that wait.
func (c *Client) Run(ctx context.Context, request Request) (*Run, error) {
	start, private, err := c.prepare(ctx, request)
	if err != nil {
		return nil, err
	}
	return c.join(ctx, &pb.RunRequest{Frame: &pb.RunRequest_Start{Start: start}}, private)
}

// AttachOptions are the settings of [Client.Attach].
type AttachOptions struct {
	AfterSequence int64  // The last event that you have handled.
	Tools         []Tool // Those that the run's request brought, to serve them from here.
	Hooks         Hooks  // Likewise.
}

// Attach joins a run, live or ended. options may be nil.
func (c *Client) Attach(ctx context.Context, runID string, options *AttachOptions) (*Run, error) {
	if options == nil {
		options = &AttachOptions{}
	}
	var private *toolset
	if len(options.Tools) > 0 || options.Hooks.Before != nil || options.Hooks.After != nil {
		answer, err := unary(ctx, c, c.agents.GetRun, &pb.GetRunRequest{RunId: runID})
		if err != nil {
			return nil, err
		}
		names := answer.Run.GetPrivateToolsets()
		if len(names) == 0 {
			return nil, fmt.Errorf("turnwire: run %s was started with no tools of its caller's", runID)
		}
		if private, err = c.hostPrivately(ctx, names[len(names)-1], options.Tools, options.Hooks); err != nil {
			return nil, err
		}
	}
	return c.join(ctx, attachFrame(runID, options.AfterSequence, pb.OnDisconnect_ON_DISCONNECT_UNSPECIFIED), private)
}

func attachFrame(runID string, cursor int64, policy pb.OnDisconnect) *pb.RunRequest {
	attach := &pb.Attach{RunId: runID, AfterSequence: cursor, OnDisconnect: policy}
	return &pb.RunRequest{Frame: &pb.RunRequest_Attach{Attach: attach}}
}

// join sends a start or an attach until it is acknowledged.
func (c *Client) join(ctx context.Context, first *pb.RunRequest, private *toolset) (*Run, error) {
	f := &feed{client: c, tools: private, open: func(ctx context.Context, _ int64) (receiver, error) { return c.openRun(ctx, first) }}
	frame, err := f.read(ctx)
	if err == io.EOF || err == nil && len(frame.Acks) == 0 {
		f.hangUp()
		err = errors.New("turnwire: the server did not acknowledge the run")
	}
	if err != nil {
		c.lease(private, "", err)
		return nil, err
	}
	ack := frame.Acks[0]
	c.lease(private, ack.RunId, nil)
	attacher := func(policy pb.OnDisconnect) func(context.Context, int64) (receiver, error) {
		return func(ctx context.Context, cursor int64) (receiver, error) {
			return c.openRun(ctx, attachFrame(ack.RunId, cursor, policy))
		}
	}
	policy := first.GetStart().GetOnDisconnect()
	f.open = attacher(pb.OnDisconnect_ON_DISCONNECT_UNSPECIFIED)
	f.cursor = ack.AfterSequence
	if attach := first.GetAttach(); attach != nil {
		f.cursor = attach.AfterSequence
	}
	run := &Run{ID: ack.RunId, SessionID: ack.SessionId, client: c, feed: f, open: attacher(policy)}
	run.aborts = policy == pb.OnDisconnect_ON_DISCONNECT_ABORT
	run.cursor.Store(f.cursor)
	run.hold()
	return run, nil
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
	return func(yield func(*pb.Event, error) bool) {
		if !r.reading.TryLock() {
			yield(nil, errors.New("turnwire: another loop is reading this run's events"))
			return
		}
		defer r.reading.Unlock()
		r.hold()
		defer r.hangUp()
		r.feed.each(ctx, func(event *pb.Event, err error) bool {
			r.cursor.Store(r.feed.cursor)
			ended := r.noteEnd(event)
			return yield(event, err) && !ended
		})
	}
}

func (r *Run) noteEnd(event *pb.Event) bool {
	end := event.GetRunEnded()
	if end != nil {
		r.end.Store(end)
		r.client.endLeases(r.ID)
	}
	return end != nil
}

// Cursor returns the sequence of the last durable event that [Run.Events] gave.
func (r *Run) Cursor() int64 { return r.cursor.Load() }

// Result waits for the run's end, through any approvals. It takes no events from [Run.Events].
func (r *Run) Result(ctx context.Context) (*Result, error) {
	defer r.Close()
	// The second pass is for a run that was attached to after its last event.
	for _, cursor := range []int64{r.Cursor(), 0} {
		if err := r.readToEnd(ctx, cursor); err != nil {
			return nil, err
		}
		if end := r.end.Load(); end != nil {
			return &Result{RunID: r.ID, SessionID: r.SessionID, Text: end.Text, OutputJSON: end.OutputJson, Receipt: end.Receipt}, nil
		}
	}
	return nil, errors.New("turnwire: the stream ended before the run did")
}

func (r *Run) readToEnd(ctx context.Context, cursor int64) error {
	f := &feed{client: r.client, tools: r.feed.tools, open: r.open, cursor: cursor}
	defer f.hangUp()
	for r.end.Load() == nil {
		event, err := f.next(ctx)
		if err == io.EOF {
			break
		}
		if err != nil {
			return err
		}
		r.noteEnd(event)
	}
	return nil
}

// Close gives up the run's stream, unless a loop is reading it. The run goes on, and so do its tools.
func (r *Run) Close() {
	if r.reading.TryLock() {
		defer r.reading.Unlock()
		r.hangUp()
	}
}

// Steer gives the model this input before its next step.
func (r *Run) Steer(ctx context.Context, text string) error {
	return r.send(ctx, &pb.Command{Kind: &pb.Command_Steer{Steer: &pb.Input{Content: Text(text)}}})
}

// FollowUp gives the model this input when it would otherwise be done.
func (r *Run) FollowUp(ctx context.Context, text string) error {
	return r.send(ctx, &pb.Command{Kind: &pb.Command_FollowUp{FollowUp: &pb.Input{Content: Text(text)}}})
}

// Abort ends the run now. Calls that are not abortable are waited for.
func (r *Run) Abort(ctx context.Context, reason string) error {
	return r.send(ctx, &pb.Command{Kind: &pb.Command_Abort{Abort: &pb.Stop{Reason: reason}}})
}

func (r *Run) send(ctx context.Context, command *pb.Command) error {
	command.RunId = r.ID
	_, err := r.client.Send(ctx, command)
	return err
}
