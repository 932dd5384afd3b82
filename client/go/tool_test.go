package turnwire

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"testing"
	"time"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// A decimal is like a library's: its fields are hidden, and it is read from text.
type decimal struct{ digits string }

func (d *decimal) UnmarshalText(text []byte) error { d.digits = string(text); return nil }

type invoice struct {
	Order struct {
		ID int64 `json:"id"`
	} `json:"order"`
	Amount json.Number `json:"amount"`
	Fee    decimal     `json:"fee"`
}

var quiet = slog.New(slog.DiscardHandler)

func billing(run func(invoice) (any, error)) Func[invoice] {
	return Func[invoice]{Name: "bill", Run: func(_ context.Context, _ *Call, i invoice) (any, error) { return run(i) }}
}

func compiled(t *testing.T, given Tool) *tool {
	t.Helper()
	made, err := given.compile()
	if err != nil {
		t.Fatal(err)
	}
	return made
}

func TestAKeyIsCheckedWhenItsToolIsDefined(t *testing.T) {
	for _, test := range []struct {
		per    []string
		within time.Duration
		want   string
	}{
		{[]string{"order.id", "amount"}, time.Hour, "<nil>"},
		{[]string{"Order.ID"}, 0, "not the JSON name"},
		{[]string{"order.di"}, 0, "not the JSON name"},
		{[]string{"amount."}, 0, "not the JSON name"},
		{make([]string, 9), 0, "more than 8"},
		{nil, time.Hour, "needs OncePer"},
		{[]string{"amount"}, -time.Hour, "negative"},
	} {
		bill := billing(nil)
		bill.OncePer, bill.OnceWithin = test.per, test.within
		if _, err := bill.compile(); !strings.Contains(fmt.Sprint(err), test.want) {
			t.Errorf("%q within %v: got %v, want %s", test.per, test.within, err, test.want)
		}
	}
}

func TestOnlyAToolsOwnToolErrorIsCertain(t *testing.T) {
	no := ToolError("no such order")
	tooLarge := &pb.ToolOutput{IsError: true, InDoubt: true, DetailsJson: strings.Repeat("1", 33<<20)}
	for name, test := range map[string]struct {
		run  func(invoice) (any, error)
		want string
	}{
		"returned":    {func(invoice) (any, error) { return nil, no }, "certain"},
		"as a result": {func(invoice) (any, error) { return no, nil }, "certain"},
		"wrapped":     {func(invoice) (any, error) { return nil, fmt.Errorf("mailing: %w", no) }, "in doubt"},
		"joined":      {func(invoice) (any, error) { return nil, errors.Join(no, ErrOutcomeUnknown) }, "unknown"},
		"panic":       {func(invoice) (any, error) { panic(no) }, "in doubt"},
		"nil pointer": {func(invoice) (any, error) { return nil, (*url.Error)(nil) }, "unknown"},
		"too large":   {func(invoice) (any, error) { return tooLarge, nil }, "in doubt"},
	} {
		result := compiled(t, billing(test.run)).answer(t.Context(), &Call{Call: &pb.Call{ArgumentsJson: "{}"}}, quiet)
		got := "unknown"
		if result.Output.GetInDoubt() {
			got = "in doubt"
		} else if result.Output.GetIsError() {
			got = "certain"
		} else if result.OutcomeUnknown == nil {
			got = "done"
		}
		if got != test.want {
			t.Errorf("%s: the failure is %s, want %s", name, got, test.want)
		}
	}
}

func TestAnErrorDoesNotResolveACallAsASuccess(t *testing.T) {
	if output, err := encodeOutput(ToolError("declined")); err == nil {
		t.Errorf("it became %v", output)
	}
}

func TestDigitsSurviveAHookAndReachTheTool(t *testing.T) {
	const digits = "90071992547409.93"
	bill := billing(func(i invoice) (any, error) { return fmt.Sprintf("%d %s %s", i.Order.ID, i.Amount, i.Fee.digits), nil })
	set, err := newToolset(Toolset{Tools: []Tool{bill}, Hooks: Hooks{
		Before: func(_ context.Context, call *Call) (Verdict, error) {
			var args map[string]any
			err := call.Arguments(&args)
			args["order"] = map[string]int{"id": 8}
			return Verdict{Arguments: args}, err
		},
	}})
	if err != nil {
		t.Fatal(err)
	}
	schema := set.definition.Tools[0].InputSchemaJson
	if !strings.Contains(schema, `"amount":{"type":["number","string"]},"fee":{"type":"string"}`) {
		t.Errorf("the schema takes no digits: %s", schema)
	}
	call := &pb.Call{ArgumentsJson: `{"amount": ` + digits + `, "fee": "` + digits + `"}`}
	hook := &pb.HookCall{Kind: pb.HookKind_HOOK_KIND_BEFORE_TOOL, Call: call}
	call.ArgumentsJson = set.answerHook(t.Context(), hook, quiet).GetArgumentsJson()
	got := set.tools["bill"].answer(t.Context(), &Call{Call: call}, quiet).Output.Content[0].GetText()
	if want := "8 " + digits + " " + digits; got != want {
		t.Errorf("the tool got %s, want %s", got, want)
	}
}

func TestAWrapperKeepsItsToolsTier(t *testing.T) {
	type audited struct{ Tool }
	bill := billing(nil)
	bill.Tier, bill.Definition = AlwaysConfirm, &pb.ToolDefinition{Label: "Bill"}
	if got := compiled(t, audited{bill}).definition.Tier; got != AlwaysConfirm {
		t.Errorf("the tier = %v, want AlwaysConfirm", got)
	}
}
