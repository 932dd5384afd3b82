package turnwire

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// An ApprovalFunc is asked once about each approval of a run that is still pending, one at a time,
// whether or not anyone reads the run's events. It may block without holding up other runs. If it
// fails or panics, nothing is decided, and whoever waits on the run gets the error.
type ApprovalFunc func(ctx context.Context, approval *Approval) (Decision, error)

// An Approval is a call that waits for a decision.
type Approval struct {
	*pb.Approval
	Cause string // "tier", "unknown_outcome", "rule", "hook", "repeat" or "preview_changed".
}

// Arguments decodes the call's arguments as [Call.Arguments] does, and rounds no number. A field that
// is absent or null is an error, since it would pass for zero: use a pointer for an optional one. So
// are keys that differ only in case, since a struct would take the last and the tool might take another.
func (a *Approval) Arguments(args any) error {
	var plain any
	if err := decodeArgs(a.ArgumentsJson, &plain); err != nil {
		return err
	}
	if err := refuseCaseTwins(plain); err != nil {
		return err
	}
	if err := decodeArgs(a.ArgumentsJson, args); err != nil {
		return err
	}
	return refuseAbsent(reflect.TypeOf(args), plain, "arguments")
}

// refuseAbsent fails if value lacks a part of t, unless that part can be nil.
func refuseAbsent(t reflect.Type, value any, path string) (err error) {
	kind := t.Kind()
	list, _ := value.([]any)
	object, isObject := value.(map[string]any)
	switch {
	case value == nil:
		if !slices.Contains([]reflect.Kind{reflect.Pointer, reflect.Interface, reflect.Map, reflect.Slice}, kind) {
			return fmt.Errorf("invalid arguments: %s is absent or null; make it a pointer if it is optional", path)
		}
	case reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]()): // It reads itself.
	case kind == reflect.Pointer:
		return refuseAbsent(t.Elem(), value, path)
	case kind == reflect.Slice || kind == reflect.Array:
		for index, item := range list {
			err = cmp.Or(err, refuseAbsent(t.Elem(), item, fmt.Sprint(path, ".", index)))
		}
	case kind == reflect.Map:
		for key, member := range object {
			err = cmp.Or(err, refuseAbsent(t.Elem(), member, path+"."+key))
		}
	case kind == reflect.Struct && isObject:
		for field := range t.Fields() {
			err = cmp.Or(err, refuseAbsentField(field, object, path))
		}
	}
	return err
}

func refuseAbsentField(field reflect.StructField, object map[string]any, path string) error {
	tag := field.Tag.Get("json")
	name, _, _ := strings.Cut(tag, ",")
	if kind := field.Type.Kind(); field.Anonymous && name == "" && (kind == reflect.Struct || kind == reflect.Pointer) {
		return refuseAbsent(field.Type, object, path)
	}
	if tag == "-" || !field.IsExported() && !field.Anonymous {
		return nil
	}
	name = cmp.Or(name, field.Name)
	var value any
	for key, member := range object {
		if strings.EqualFold(key, name) {
			value = member
		}
	}
	return refuseAbsent(field.Type, value, path+"."+name)
}

func refuseCaseTwins(value any) error {
	children, _ := value.([]any)
	object, _ := value.(map[string]any)
	byFolded := make(map[string]string, len(object))
	for key, child := range object {
		folded := strings.ToUpper(strings.ToLower(key)) // Both, for letters such as the Kelvin sign and the long s.
		if twin, found := byFolded[folded]; found {
			return fmt.Errorf("invalid arguments: the keys %q and %q differ only in case", twin, key)
		}
		byFolded[folded] = key
		children = append(children, child)
	}
	for _, child := range children {
		if err := refuseCaseTwins(child); err != nil {
			return err
		}
	}
	return nil
}

// An approver puts one run's approvals to an ApprovalFunc. A nil one leaves them all to a person.
type approver struct {
	client *Client
	ask    ApprovalFunc
	seen   sync.Map // By approval id.
}

func (c *Client) newApprover(ask ApprovalFunc) *approver {
	if ask == nil {
		return nil
	}
	return &approver{client: c, ask: ask}
}

// consider settles the approvals that it has not seen, and reports whether there were any.
func (a *approver) consider(ctx context.Context, approvals ...*pb.Approval) (anyNew bool, _ error) {
	if a == nil {
		return false, nil
	}
	for _, approval := range approvals {
		if _, seen := a.seen.LoadOrStore(approval.ApprovalId, true); seen {
			continue
		}
		anyNew = true
		if err := a.settle(ctx, approval); err != nil {
			a.seen.Delete(approval.ApprovalId) // A later Wait asks again.
			return true, err
		}
	}
	return anyNew, nil
}

func (a *approver) settle(ctx context.Context, shown *pb.Approval) error {
	// Only the list says whether it is still pending, and what the user has said since.
	pending, err := collect(a.client.ListApprovals(ctx, &pb.ListApprovalsRequest{SessionId: shown.SessionId}))
	index := slices.IndexFunc(pending, func(each *pb.Approval) bool { return each.ApprovalId == shown.ApprovalId })
	if err != nil || index < 0 {
		return err
	}
	approval := &Approval{pending[index], lowerName(shown.Cause, "APPROVAL_CAUSE_")}
	decision, err := recovering(a.client.logger, func() (Decision, error) { return a.ask(ctx, approval) })
	if err != nil {
		return fmt.Errorf("turnwire: OnApproval: %w", err)
	}
	if !decision.made {
		return nil
	}
	err = a.client.decide(ctx, "", shown.ApprovalId, decision)
	if reason := Reason(err); reason == "APPROVAL_SETTLED" || reason == "RUN_ENDED" { // Someone else was first.
		return nil
	}
	return err
}

// follow considers the approvals in a feed of its own, until the run ends or the client is closed.
func (a *approver) follow(ctx context.Context, f *feed) (failure error) {
	f.each(ctx, func(event *pb.Event, err error) bool {
		if failure = err; event.GetApprovalRequested() != nil {
			_, failure = a.consider(ctx, event.GetApprovalRequested())
		}
		return failure == nil
	})
	return failure
}
