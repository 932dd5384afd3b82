package turnwire

import (
	"context"
	"crypto/rand"
	"io"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// An after-hook is shown a whole result.
const maxFrameBytes = 32 << 20

const (
	maxProgressBacklog = 1000
	farewellTimeout    = 2 * time.Second // How long a closing client waits for its last acks.
)

// A host serves all of a client's toolsets, on one Host stream after another. docs/protocol.md has
// its rules.
type host struct {
	client     *Client
	instanceID string

	mu         sync.Mutex
	changed    chan struct{} // Closed and replaced by unlock.
	toolsets   map[string]*toolset
	held       map[string]*heldCall // By token, until the server acks it.
	hooks      int                  // How many are running.
	serving    bool                 // The serve goroutine is running.
	closing    bool                 // Calls that still come are handed back.
	stream     *outbox              // Nil between streams.
	unanswered []registration       // What was sent on this stream and has no ack, in order.
}

type heldCall struct {
	toolset *toolset
	cancel  context.CancelFunc
	result  *pb.CallResult // Nil while the tool runs.
}

type registration struct {
	toolset  *toolset
	withdraw bool
}

func newHost(c *Client) *host {
	return &host{
		client:     c,
		instanceID: rand.Text(),
		changed:    make(chan struct{}),
		toolsets:   map[string]*toolset{},
		held:       map[string]*heldCall{},
	}
}

// unlock ends a change, and wakes whoever awaits one.
func (h *host) unlock() {
	close(h.changed)
	h.changed = make(chan struct{})
	h.mu.Unlock()
}

// await waits for a condition, which it checks with the mutex held.
func (h *host) await(ctx context.Context, done func() bool) error {
	for {
		h.mu.Lock()
		finished := done()
		changed := h.changed
		h.mu.Unlock()
		if finished {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// offer registers a toolset and waits for the server's answer. It returns the one that serves,
// which for a repeated request is the private toolset of the first.
func (h *host) offer(ctx context.Context, s *toolset) (*toolset, error) {
	s, err := h.add(s)
	if err != nil {
		return nil, err
	}
	// After the stream gives up, which names the cause. The sum can overflow.
	patience, cancel := context.WithTimeout(ctx, max(h.client.reconnectTimeout, h.client.reconnectTimeout+10*time.Second))
	defer cancel()
	if h.await(patience, func() bool { err = s.err; return s.accepted || s.gone }) != nil {
		if err = ctx.Err(); err == nil {
			err = &Error{Code: codes.Unavailable, Message: "no answer to the registration of tools"}
		}
	}
	if err != nil {
		h.release(s)
		return nil, err
	}
	return s, nil
}

func (h *host) add(s *toolset) (*toolset, error) {
	h.mu.Lock()
	defer h.unlock()
	if h.closing {
		return nil, ErrClosed
	}
	if old := h.toolsets[s.definition.Name]; old != nil {
		if s.definition.Private && !old.withdrawing {
			old.users++
			return old, nil
		}
		h.forget(old, nil)
	}
	s.users = 1
	h.toolsets[s.definition.Name] = s
	if h.stream != nil {
		h.register(s)
	} else if !h.serving {
		h.serving = true
		go h.serve()
	}
	return s, nil
}

func (h *host) release(s *toolset) {
	h.mu.Lock()
	defer h.unlock()
	if s.users--; s.users <= 0 {
		h.withdraw(s)
	}
}

// drain gives running calls until ctx ends, and then hands back those that have not finished.
func (h *host) drain(ctx context.Context) error {
	h.mu.Lock()
	for _, s := range h.toolsets {
		if !s.definition.Private { // No other host can take the next call of a private toolset.
			h.withdraw(s)
		}
	}
	h.unlock()
	err := h.await(ctx, func() bool { return !h.serving || len(h.held)+len(h.unanswered)+h.hooks == 0 })

	h.mu.Lock()
	h.closing = true
	for _, s := range h.toolsets {
		s.err = ErrClosed
		h.withdraw(s)
	}
	for token, call := range h.held {
		if call.result == nil {
			h.keepAndSend(token, call, &pb.CallResult{Abandoned: true})
			call.cancel()
		}
	}
	h.unlock()
	farewell, cancel := context.WithTimeout(h.client.lifetime, farewellTimeout)
	defer cancel()
	_ = h.await(farewell, func() bool { return h.stream == nil || len(h.held)+len(h.unanswered) == 0 })
	return err
}

// serve never gives up on a server that it has reached, since a suspended run may need its tools
// hours from now.
func (h *host) serve() {
	ctx := h.client.lifetime
	o := &outage{client: h.client, patience: math.MaxInt64}
	var err error
	for err == nil {
		err = o.wait(ctx, h.converse(ctx, o))
	}
	h.mu.Lock()
	defer h.unlock()
	h.serving = false
	isRefusal := ctx.Err() == nil && (h.client.reached.Load() || Reason(err) != "")
	if isRefusal {
		h.client.logger.Error("turnwire: tools are not hosted", "error", err)
	}
	for _, s := range h.toolsets {
		if isRefusal {
			s.refuse(err)
		}
		h.forget(s, err)
	}
}

// converse reads one stream until it breaks. Only it reads, so no call can come between two streams.
func (h *host) converse(ctx context.Context, o *outage) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := h.client.tools.Host(ctx, grpc.MaxCallRecvMsgSize(maxFrameBytes))
	if err != nil {
		return err
	}
	h.connect(newOutbox(ctx, stream.Send))
	defer h.disconnect()
	for {
		frame, err := stream.Recv()
		if err == io.EOF {
			return &Error{Code: codes.Unavailable, Message: "the server ended the Host stream"}
		}
		if err != nil {
			return err
		}
		if err := h.receive(frame); err != nil {
			return err
		}
		o.failures = 0
	}
}

func (h *host) connect(stream *outbox) {
	h.mu.Lock()
	defer h.unlock()
	h.stream = stream
	hello := &pb.Hello{InstanceId: h.instanceID, HeldTokens: slices.Collect(maps.Keys(h.held)), MaxFrameBytes: maxFrameBytes}
	h.stream.put(&pb.HostRequest{Frame: &pb.HostRequest_Hello{Hello: hello}})
	for _, s := range h.toolsets {
		h.register(s)
	}
	for token, call := range h.held {
		if call.result != nil {
			h.keepAndSend(token, call, call.result)
		}
	}
}

func (h *host) disconnect() {
	h.mu.Lock()
	defer h.unlock()
	h.stream = nil
	h.unanswered = nil
	for _, s := range h.toolsets {
		s.accepted = false
		if s.withdrawing {
			h.forget(s, nil)
		}
	}
}

func (h *host) receive(frame *pb.HostResponse) error {
	h.mu.Lock()
	defer h.unlock()
	for _, token := range frame.AckedTokens {
		delete(h.held, token)
	}
	for _, call := range frame.Calls {
		if h.held[call.Token] == nil {
			h.take(call)
		}
	}
	switch frame := frame.Frame.(type) {
	case *pb.HostResponse_Cancel:
		if call := h.held[frame.Cancel]; call != nil && call.result == nil {
			call.cancel()
		}
	case *pb.HostResponse_HookCall:
		h.takeHook(frame.HookCall)
	case *pb.HostResponse_ToolsetAck:
		return h.takeAck(frame.ToolsetAck)
	case *pb.HostResponse_Error:
		h.client.logger.Info("turnwire: the server refused a frame from this host", "error", frame.Error.Message)
	}
	return nil
}

// The methods below need the mutex to be held.

func (h *host) take(call *pb.Call) {
	token := call.Token
	held := &heldCall{toolset: h.toolsets[call.Toolset]}
	h.held[token] = held
	if h.closing || held.toolset == nil || held.toolset.tools[call.ToolName] == nil {
		h.keepAndSend(token, held, &pb.CallResult{NotStarted: true})
		return
	}
	ctx, cancel := context.WithCancel(h.client.lifetime)
	held.cancel = cancel
	running := func() bool { return h.held[token] == held && held.result == nil }
	report := func(text string) {
		h.mu.Lock()
		defer h.mu.Unlock()
		if running() && h.stream.len() < maxProgressBacklog {
			h.stream.put(&pb.HostRequest{Frame: &pb.HostRequest_Progress{Progress: &pb.Progress{Token: token, Text: remark(text)}}})
		}
	}
	go func() {
		defer cancel()
		logger := h.client.logger.With("tool", call.ToolName, "call_id", call.CallId)
		result := held.toolset.tools[call.ToolName].answer(ctx, &Call{call, report}, logger)
		h.mu.Lock()
		defer h.unlock()
		if running() {
			h.keepAndSend(token, held, result)
		}
	}()
}

func (h *host) keepAndSend(token string, call *heldCall, result *pb.CallResult) {
	if call.result == nil {
		result.Token = token
		call.result = result
	}
	h.stream.put(&pb.HostRequest{Results: []*pb.CallResult{result}})
}

func (h *host) takeHook(hook *pb.HookCall) {
	s := h.toolsets[hook.Toolset]
	h.hooks++
	go func() {
		logger := h.client.logger.With("tool", hook.Call.GetToolName(), "call_id", hook.Call.GetCallId())
		reply := s.answerHook(h.client.lifetime, hook, logger)
		h.mu.Lock()
		defer h.unlock()
		h.hooks--
		h.stream.put(&pb.HostRequest{Frame: &pb.HostRequest_HookReply{HookReply: reply}})
	}()
}

func (h *host) holdsCallOf(s *toolset) bool {
	for _, call := range h.held {
		if call.toolset == s {
			return h.serving
		}
	}
	return false
}

func (h *host) register(s *toolset) {
	h.unanswered = append(h.unanswered, registration{toolset: s})
	h.stream.put(&pb.HostRequest{Frame: &pb.HostRequest_Register{Register: s.definition}})
}

// withdraw keeps the toolset until the ack, for the calls that are already on their way.
func (h *host) withdraw(s *toolset) {
	if h.stream == nil || s.gone {
		h.forget(s, nil)
	} else if !s.withdrawing {
		s.withdrawing = true
		h.unanswered = append(h.unanswered, registration{toolset: s, withdraw: true})
		h.stream.put(&pb.HostRequest{Frame: &pb.HostRequest_Unregister{Unregister: s.definition.Name}})
	}
}

// takeAck returns an error if the registration must be repeated on a new stream.
func (h *host) takeAck(ack *pb.ToolsetAck) error {
	if len(h.unanswered) == 0 {
		return nil
	}
	sent := h.unanswered[0]
	h.unanswered = h.unanswered[1:]
	switch {
	case sent.withdraw:
		h.forget(sent.toolset, nil)
	case ack.Error == nil:
		sent.toolset.accepted = true
	case codes.Code(ack.Error.Code) == codes.Unavailable:
		return fromRefusal(ack.Error)
	default:
		err := fromRefusal(ack.Error)
		h.client.logger.Error("turnwire: a toolset is not hosted", "toolset", sent.toolset.definition.Name, "error", err)
		sent.toolset.refuse(err)
		h.forget(sent.toolset, err)
	}
	return nil
}

func (h *host) forget(s *toolset, err error) {
	if s.gone {
		return
	}
	delete(h.toolsets, s.definition.Name)
	s.gone = true
	if s.err == nil {
		s.err = err
	}
}
