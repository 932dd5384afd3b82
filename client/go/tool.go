package turnwire

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// The tiers of risk. A tool with none runs unasked.
const (
	ReadOnly      = pb.Tier_TIER_READ_ONLY      // It changes nothing.
	ConfirmOnce   = pb.Tier_TIER_CONFIRM_ONCE   // It needs approval once in a session.
	AlwaysConfirm = pb.Tier_TIER_ALWAYS_CONFIRM // Every call needs approval.
	ManualOnly    = pb.Tier_TIER_MANUAL_ONLY    // As AlwaysConfirm, and only in a run that a user started.
)

// A Tool is something that a model can call. [Func] implements it.
type Tool interface {
	compile() (*tool, error)
}

// A Func is a tool whose arguments are the struct Args, from which its schema is made. A field's
// "json" tag names it and its "jsonschema" tag describes it. It is required unless it is tagged
// omitempty or omitzero.
type Func[Args any] struct {
	Name        string
	Description string
	Tier        pb.Tier
	Idempotent  bool          // Running it twice with one call id is harmless, so a lost call may be sent again.
	Repeatable  bool          // The same call is meant to be made again and again, as a poll is.
	Timeout     time.Duration // How long a call may run. The default is the server's.

	// OncePer has the JSON names of the arguments that say what the tool acts on, such as "order_id"
	// or "order.id". A second call with the same values needs approval. Optional.
	OncePer []string
	// OnceWithin is for how long a call holds its OncePer key. The default is for ever.
	OnceWithin time.Duration

	// Run makes the call, in a goroutine of its own. ctx ends if the server cancels the call.
	//
	// A string goes to the model as it is, and so does a [*pb.ToolOutput]. [Deferred] says that the
	// result will come later. Any other value goes as JSON. The model sees an error's text. Return a
	// [ToolError] if nothing happened, and see [ErrOutcomeUnknown].
	Run func(ctx context.Context, call *Call, args Args) (any, error)

	// Preview says what a call would do, for its approver. It must change nothing. Optional.
	Preview func(ctx context.Context, call *Call, args Args) (string, error)

	// NeedsApproval returns why a person must approve this call, or "". Optional.
	NeedsApproval func(args Args) string

	// Reconcile looks up a call whose outcome is unknown. It returns the call's result if it took
	// effect, and nil if it is not found. Optional.
	Reconcile func(ctx context.Context, call *Call, args Args) (any, error)

	// UnknownOn reports whether an error from Run leaves the outcome unknown. The default is
	// [Unanswered]. It is not asked about a tool that is idempotent or read-only.
	UnknownOn func(error) bool

	// Definition holds whatever else the protocol offers, such as a label or a schema of your own.
	// It is merged over what the fields above give. Optional.
	Definition *pb.ToolDefinition
}

// A Call is the call that a tool or a hook is asked about. Give its CallId to downstream services
// as the idempotency key.
type Call struct {
	*pb.Call
	report func(text string)
}

// Progress shows text to whoever watches the run. It never blocks.
func (c *Call) Progress(text string) {
	if c.report != nil {
		c.report(text)
	}
}

// Arguments decodes the call's arguments into the value that args points to. Unlike
// [json.Unmarshal], it rounds no number in a map or a field of type any.
func (c *Call) Arguments(args any) error { return decodeArgs(c.ArgumentsJson, args) }

// Deferred is what a tool returns when its result will come later, by [Client.Resolve].
type Deferred struct {
	Timeout time.Duration // How long to wait for it. The default is the server's.
}

// Hooks are asked about every call of a run that uses their toolset, whoever serves the tool. An
// error blocks the call or withholds its result, and the model sees its text.
type Hooks struct {
	// Before sees a call before the server's gates do.
	Before func(ctx context.Context, call *Call) (Verdict, error)
	// After sees a result before anyone else does. It returns nil to pass it, or another result.
	After func(ctx context.Context, call *Call, output *pb.ToolOutput) (any, error)
}

// A Verdict is the answer of a before-hook. The zero Verdict passes the call unchanged.
type Verdict struct {
	Arguments     any    // If not nil, its JSON replaces the call's arguments.
	NeedsApproval string // If not empty, why a person must approve the call.
}

// Text returns content that consists of one text.
func Text(text string) []*pb.Block {
	return []*pb.Block{{Kind: &pb.Block_Text{Text: validUTF8(text)}}}
}

func validUTF8(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

// A tool is a Func without its type parameter.
type tool struct {
	definition    *pb.ToolDefinition
	run           func(context.Context, *Call) (any, error)
	preview       func(context.Context, *Call) (string, error)
	reconcile     func(context.Context, *Call) (any, error)
	needsApproval func(argumentsJSON string) (string, error)
	unknownOn     func(error) bool
}

func (f Func[Args]) compile() (*tool, error) {
	definition, err := f.define()
	if err != nil {
		return nil, fmt.Errorf("turnwire: tool %q: %w", f.Name, err)
	}
	t := &tool{
		definition: definition,
		run:        withArgs(f.Run),
		preview:    withArgs(f.Preview),
		reconcile:  withArgs(f.Reconcile),
		unknownOn:  f.UnknownOn,
	}
	if definition.Idempotent || definition.Tier == ReadOnly {
		t.unknownOn = func(error) bool { return false }
	} else if t.unknownOn == nil {
		t.unknownOn = Unanswered
	}
	if f.NeedsApproval != nil {
		t.needsApproval = func(argumentsJSON string) (string, error) {
			var args Args
			if err := decodeArgs(argumentsJSON, &args); err != nil {
				return "", err
			}
			return f.NeedsApproval(args), nil
		}
	}
	return t, nil
}

func (f Func[Args]) define() (*pb.ToolDefinition, error) {
	if f.Run == nil {
		return nil, errors.New("it has no Run function")
	}
	definition := &pb.ToolDefinition{
		Name:         f.Name,
		Description:  f.Description,
		Tier:         f.Tier,
		Idempotent:   f.Idempotent,
		Repeatable:   f.Repeatable,
		OncePer:      slices.Clone(f.OncePer),
		HasPreview:   f.Preview != nil,
		HasReconcile: f.Reconcile != nil,
	}
	if f.Timeout != 0 {
		definition.TimeoutSeconds = new(f.Timeout.Seconds())
	}
	if f.OnceWithin != 0 {
		definition.OnceWithinSeconds = new(f.OnceWithin.Seconds())
	}
	proto.Merge(definition, f.Definition)
	if definition.InputSchemaJson == "" {
		var err error
		if definition.InputSchemaJson, err = schemaOf(reflect.TypeFor[Args]()); err != nil {
			return nil, err
		}
	}
	return definition, checkKey(definition)
}

func withArgs[Args, T any](function func(context.Context, *Call, Args) (T, error)) func(context.Context, *Call) (T, error) {
	if function == nil {
		return nil
	}
	return func(ctx context.Context, call *Call) (none T, _ error) {
		var args Args
		if err := call.Arguments(&args); err != nil {
			return none, ToolError(err.Error())
		}
		return function(ctx, call, args)
	}
}

func decodeArgs(argumentsJSON string, args any) error {
	if err := decodeJSON(argumentsJSON, args); err != nil {
		// Not wrapped, since io.ErrUnexpectedEOF would look like a lost connection.
		return fmt.Errorf("invalid arguments: %v", err)
	}
	return nil
}

func decodeJSON(text string, value any) error {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber() // In a field of type any, a float64 would round integers past 2^53.
	return decoder.Decode(value)
}

// encodeObject gives nothing for nil, which the server takes for an empty object.
func encodeObject(name string, value any) (string, error) {
	if isNil(value) {
		return "", nil
	}
	text, err := encodeJSON(value)
	if err != nil {
		return "", fmt.Errorf("turnwire: %s: %w", name, err)
	}
	return text, nil
}

func encodeJSON(value any) (string, error) {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return validUTF8(strings.TrimSuffix(text.String(), "\n")), err
}

func encodeOutput(value any) (output *pb.ToolOutput, err error) {
	switch value := value.(type) {
	case nil:
		output = &pb.ToolOutput{}
	case *pb.ToolOutput:
		output = &pb.ToolOutput{}
		proto.Merge(output, value)
	case string:
		output = &pb.ToolOutput{Content: Text(value)}
	case error:
		return nil, errors.New("an error is not a result; for a call that failed, give a *pb.ToolOutput with IsError")
	case Deferred, *Deferred:
		return nil, errors.New("only a tool's Run can return Deferred")
	default:
		text, err := encodeJSON(value)
		if err != nil {
			return nil, err
		}
		output = &pb.ToolOutput{Content: Text(text)}
	}
	return output, checkSendable(output)
}

// checkSendable finds what would end the one stream that all of a client's tools share.
func checkSendable(message proto.Message) error {
	if size := proto.Size(message); size > 32<<20-1024 {
		return fmt.Errorf("it is %d bytes, and the limit is 32 MiB", size)
	}
	_, err := proto.Marshal(message)
	return err
}
