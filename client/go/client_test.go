package turnwire_test

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"turnwire.io/turnwire"
	pb "turnwire.io/turnwire/gen/turnwirev1"
)

type payment struct {
	Cents int64 `json:"cents"`
}

// connect reaches the server of tests/languages/test_go_and_java.py. Its model calls "pay" with the
// input as the arguments, and then says the result.
func connect(t *testing.T, options ...turnwire.Option) *turnwire.Client {
	t.Helper()
	address := os.Getenv("TURNWIRE_TEST_ADDRESS")
	if address == "" {
		t.Skip("needs the server that make test-languages starts")
	}
	if len(options) == 0 {
		options = append(options, turnwire.WithToken(os.Getenv("TURNWIRE_TEST_TOKEN")))
	}
	client := must(turnwire.NewClient(address, options...))
	t.Cleanup(func() { client.Close() })
	return client
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func payTool(run func(context.Context) (any, error)) []turnwire.Tool {
	return []turnwire.Tool{turnwire.Func[payment]{
		Name: "pay",
		NeedsApproval: func(p payment) string {
			if p.Cents > 5000 {
				return "a large sum"
			}
			return ""
		},
		Run: func(ctx context.Context, _ *turnwire.Call, _ payment) (any, error) { return run(ctx) },
	}}
}

func paid(context.Context) (any, error) { return "Paid.", nil }

func TestACredentialAnswersASignIn(t *testing.T) {
	client, ctx := connect(t), t.Context()
	crm := &pb.Start{Agent: &pb.Agent{McpServers: []string{"crm"}}}
	request := turnwire.Request{Input: `{"cents": 5}`, UserKey: "ann", Start: crm}
	waiting := must(client.Ask(ctx, request))
	if asked := waiting.PendingCalls[0].Question; asked.Kind != pb.QuestionKind_QUESTION_KIND_SIGN_IN || asked.Url == "" {
		t.Fatalf("Question = %v, want a sign-in with a link", asked)
	}
	must(0, client.SetCredential(ctx, "ann", "crm", os.Getenv("TURNWIRE_TEST_CRM_TOKEN")))
	if text := must(client.Wait(ctx, waiting.RunID)).Text; !strings.Contains(text, "Paid.") {
		t.Errorf("Text = %q, want the tool's result", text)
	}

	must(0, client.DeleteCredential(ctx, "ann", "crm"))
	call := must(client.Ask(ctx, request)).PendingCalls[0]
	must(0, client.Resolve(ctx, call.SessionId, call.CallId, &pb.ToolOutput{IsError: true}))
	if text := must(client.Wait(ctx, call.RunId)).Text; !strings.Contains(text, "chose not to sign in") {
		t.Errorf("Text = %q, want a declined sign-in", text)
	}
}

func TestAnotherClientTakesTheToolsBack(t *testing.T) {
	first, second := connect(t), connect(t)
	waiting := must(first.Ask(t.Context(), turnwire.Request{Input: `{"cents": 5001}`, Tools: payTool(paid)}))
	if len(waiting.PendingApprovals) != 1 || waiting.Receipt != nil {
		t.Fatalf("Ask() = %v, want one pending approval", waiting)
	}
	first.Close()
	if _, err := first.Wait(t.Context(), waiting.RunID); !errors.Is(err, turnwire.ErrClosed) {
		t.Errorf("Wait() after Close() = %v, want ErrClosed", err)
	}

	run := must(second.Attach(t.Context(), waiting.RunID, &turnwire.AttachOptions{Tools: payTool(paid)}))
	if err := second.Approve(t.Context(), waiting.PendingApprovals[0].ApprovalId); err != nil {
		t.Fatal(err)
	}
	if got := must(run.Result(t.Context())).Text; got != "Paid." {
		t.Errorf("Result().Text = %q, want Paid.", got)
	}
	var last *pb.Event
	for event, err := range run.Events(t.Context()) {
		last = must(event, err)
	}
	if last.GetRunEnded() == nil {
		t.Errorf("the last event after Result() = %v, want run_ended", last)
	}
}

func TestAnApprovalHasOriginsAndLaterWords(t *testing.T) {
	client := connect(t)
	waiting := must(client.Ask(t.Context(), turnwire.Request{Input: `{"cents": 5001}`, Tools: payTool(paid)}))
	if got := waiting.PendingApprovals[0].Origins; len(got) != 1 || got[0].Source != pb.ValueSource_VALUE_SOURCE_USER {
		t.Errorf("Origins = %v, want one from the user", got)
	}
	if err := must(client.Attach(t.Context(), waiting.RunID, nil)).FollowUp(t.Context(), "Stop."); err != nil {
		t.Fatal(err)
	}
	waiting = must(client.Wait(t.Context(), waiting.RunID))
	if got := waiting.PendingApprovals[0].SaidSince; len(got) != 1 || got[0] != "Stop." {
		t.Errorf("SaidSince = %q, want Stop.", got)
	}
}

func TestARepeatedRequestPaysOnce(t *testing.T) {
	var payments atomic.Int32
	tools := payTool(func(context.Context) (any, error) { return payments.Add(1), nil })
	request := turnwire.Request{Input: `{"cents": 5}`, Tools: tools, RequestID: rand.Text()}
	client := connect(t)
	for _, client := range []*turnwire.Client{client, client, connect(t)} {
		if got := must(client.Ask(t.Context(), request)).Text; got != "1" {
			t.Errorf("Ask().Text = %q, want 1", got)
		}
	}
}

func TestWhatAToolDoesBecomesItsResult(t *testing.T) {
	client := connect(t)
	for want, run := range map[string]func(context.Context) (any, error){
		"panic: no ledger":    func(context.Context) (any, error) { panic("no ledger") },
		"the tool ran, but":   func(context.Context) (any, error) { return make(chan int), nil },
		"caf\uFFFD":           func(context.Context) (any, error) { return "caf\xe9", nil },
		`{"to":"<Kim & Co>"}`: func(context.Context) (any, error) { return map[string]string{"to": "<Kim & Co>"}, nil },
	} {
		got := must(client.Ask(t.Context(), turnwire.Request{Input: `{"cents": 5}`, Tools: payTool(run)})).Text
		if !strings.Contains(got, want) {
			t.Errorf("the result = %q, want it to hold %q", got, want)
		}
	}
}

func TestAToolRunsInTheCallersTrace(t *testing.T) {
	id := trace.TraceID{7}
	ctx := trace.ContextWithSpanContext(t.Context(), trace.NewSpanContext(trace.SpanContextConfig{
		TraceID: id, SpanID: trace.SpanID{1}, TraceFlags: trace.FlagsSampled,
	}))
	tools := payTool(func(ctx context.Context) (any, error) {
		return trace.SpanContextFromContext(ctx).TraceID().String(), nil
	})
	run := must(connect(t).Run(ctx, turnwire.Request{Input: `{"cents": 5}`, Tools: tools}))
	if got := must(run.Result(ctx)).Text; got != id.String() {
		t.Errorf("the tool's trace = %s, want %s", got, id)
	}
}

func TestCancellingAWaitLeavesTheRunAlone(t *testing.T) {
	client := connect(t)
	run := must(client.Run(t.Context(), turnwire.Request{Input: `{"cents": 5001}`, Tools: payTool(paid)}))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var approval *pb.Approval
	var last error
	for event, err := range run.Events(ctx) {
		if last = err; event.GetApprovalRequested() != nil {
			approval = event.GetApprovalRequested()
			cancel()
		}
	}
	if !errors.Is(last, context.Canceled) {
		t.Fatalf("Events() ended with %v, want context.Canceled", last)
	}
	if err := client.Approve(t.Context(), approval.ApprovalId); err != nil {
		t.Fatal(err)
	}
	if got := must(client.Wait(t.Context(), run.ID)).Text; got != "Paid." {
		t.Errorf("Wait().Text = %q, want Paid.", got)
	}
}

func TestTheTokenIsAskedForEachTime(t *testing.T) {
	token := "expired"
	client := connect(t, turnwire.WithTokenFunc(func(context.Context) (string, error) { return token, nil }))
	for _, want := range []string{"UNAUTHENTICATED", "RUN_NOT_FOUND"} {
		if _, err := client.Attach(t.Context(), "run_none", nil); turnwire.Reason(err) != want {
			t.Errorf("Attach() = %v, want the reason %s", err, want)
		}
		token = os.Getenv("TURNWIRE_TEST_TOKEN")
	}
}

func TestAnEmptyKeyIsAnError(t *testing.T) {
	var last error
	for _, last = range connect(t).ListEffects(t.Context(), &pb.ListEffectsRequest{Key: []string{}}) {
	}
	if last == nil || !strings.Contains(last.Error(), "OncePer") {
		t.Errorf("ListEffects() = %v, want an error about the key", last)
	}
}

func TestTextThatIsNotUTF8IsNotRetried(t *testing.T) {
	if err := connect(t).Deny(t.Context(), "approval_none", "caf\xe9"); err == nil || strings.Contains(err.Error(), "cannot reach") {
		t.Errorf("Deny() = %v, want an error about the text", err)
	}
}

func TestAWrongAddressFailsAtOnce(t *testing.T) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	listener.Close()
	client := must(turnwire.NewClient(listener.Addr().String(), turnwire.WithReconnectTimeout(1<<62)))
	defer client.Close()
	for _, tools := range [][]turnwire.Tool{nil, payTool(paid)} {
		_, err := client.Ask(t.Context(), turnwire.Request{Input: "Hello", Tools: tools})
		if status.Code(err) != codes.Unavailable || !strings.Contains(err.Error(), listener.Addr().String()) {
			t.Errorf("Ask() = %v, want Unavailable with the address", err)
		}
	}
}
