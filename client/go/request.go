package turnwire

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"reflect"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "turnwire.io/turnwire/gen/turnwirev1"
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

	// Output is a struct, such as Invoice{}, whose schema the answer must fit. Read it with [Result.Output].
	Output any

	OnApproval ApprovalFunc // Decides the run's approvals. [Client.Start] takes none.
	// ReturnOnWait makes [Client.Ask] and [Client.Invoke] return also for a call that someone else is to resolve.
	ReturnOnWait bool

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

// start returns the request as a message, with an id.
func (r Request) start() (*pb.Start, error) {
	if r.StartAfter != 0 && !r.StartAt.IsZero() {
		return nil, errors.New("turnwire: give StartAfter or StartAt, not both")
	}
	start := copyOf(r.Start)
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
	if r.Output != nil {
		t := reflect.TypeOf(r.Output)
		if t.Kind() == reflect.Pointer {
			t = t.Elem()
		}
		schema, err := schemaOf(t)
		if err != nil {
			return nil, fmt.Errorf("turnwire: Output: %w", err)
		}
		start.Agent.OutputSchemaJson = &schema
	}
	start.RequestId = cmp.Or(start.RequestId, rand.Text())
	return start, nil
}

// invocation returns the request as the call of one tool.
func (r Request) invocation(toolName string, arguments any) (*pb.InvokeRequest, error) {
	start, err := r.start()
	if err != nil {
		return nil, err
	}
	invocation := &pb.InvokeRequest{
		RequestId:    start.RequestId,
		SessionId:    start.SessionId,
		Agent:        start.Agent,
		ToolName:     toolName,
		Metadata:     start.Metadata,
		UserKey:      start.UserKey,
		ReturnOnWait: r.ReturnOnWait,
	}
	for field := range start.ProtoReflect().Range {
		if invocation.ProtoReflect().Descriptor().Fields().ByName(field.Name()) == nil {
			return nil, fmt.Errorf("turnwire: Invoke takes no %s", field.Name())
		}
	}
	encoded, err := encodeObject("the arguments", arguments)
	invocation.ArgumentsJson = cmp.Or(encoded, "{}")
	return invocation, err
}

// agentToSend returns a copy of an agent, which may be nil, with its empty lists marked.
func agentToSend(given *pb.Agent, extends bool) *pb.Agent {
	sent := copyOf(given)
	markEmptyLists(sent, given, extends || sent.Name != "")
	return sent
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
