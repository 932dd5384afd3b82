package turnwire_test

import (
	"context"
	"encoding/json"
	"errors"
	"iter"
	"strings"
	"testing"

	"turnwire.io/turnwire"
	pb "turnwire.io/turnwire/gen/turnwirev1"
)

const largeSum = `{"cents": 9007199254740993}`

func joined(texts iter.Seq2[string, error]) string {
	return strings.Join(collect(texts, itself), "")
}

func expectIn(t *testing.T, what string, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("%s = %v, want an error with %q", what, err, want)
	}
}

// nextApproval reads a run's events up to its next approval.
func nextApproval(t *testing.T, run *turnwire.Run) string {
	t.Helper()
	for event, err := range run.Events(t.Context()) {
		if approval := must(event, err).GetApprovalRequested(); approval != nil {
			return approval.ApprovalId
		}
	}
	t.Fatal("the run ended with no approval")
	return ""
}

func TestTextIsWholeAndOnce(t *testing.T) {
	client, ctx := connect(t), t.Context()
	request := turnwire.Request{Input: largeSum, Tools: payTool(paid), SessionKey: "text"}
	run := must(client.Run(ctx, request))
	approvalID := nextApproval(t, run)
	aside := must(client.Run(ctx, turnwire.Request{
		Input: "Any news?", SessionKey: "text", Start: &pb.Start{OnBusy: pb.OnBusy_ON_BUSY_ASIDE},
	}))
	expect(t, "an aside's text", joined(aside.Text(ctx)), must(aside.Result(ctx)).Text)
	must(0, run.FollowUp(ctx, "Again."))
	must(0, run.Approve(ctx, approvalID))
	live := joined(run.Text(ctx))
	expect(t, "the live text", live, "Paid.\n\nPaid.")
	expect(t, "the text after the end", joined(must(client.Attach(ctx, run.ID, nil)).Text(ctx)), live)

	long := must(client.Ask(ctx, turnwire.Request{Input: "Go on at length."}))
	text := joined(must(client.Attach(ctx, long.RunID, nil)).Text(ctx))
	expect(t, "whether the reply is a blob", long.Messages[1].Content[0].GetBlob() != nil, true)
	expect(t, "whether its text is whole", text == strings.Repeat("가", 349_520), true)
}

func TestOnApproval(t *testing.T) {
	client, ctx := connect(t), t.Context()
	asked := make(chan *turnwire.Approval, 10)
	answering := func(decision turnwire.Decision, err error) turnwire.Request {
		decide := func(_ context.Context, approval *turnwire.Approval) (turnwire.Decision, error) {
			asked <- approval
			return decision, err
		}
		return turnwire.Request{Input: largeSum, Tools: payTool(paid), OnApproval: decide}
	}

	run := must(client.Run(ctx, answering(turnwire.Approve(), nil)))
	expect(t, "an approved run", must(run.Result(ctx)).Text, "Paid.")
	var arguments map[string]any
	approval := <-asked
	must(0, approval.Arguments(&arguments))
	expect(t, "the approval", []any{approval.Cause, arguments["cents"]}, []any{"hook", json.Number("9007199254740993")})

	denied := must(client.Ask(ctx, answering(turnwire.Deny("Too much."), nil)))
	expect(t, "whether the model saw the denial", strings.Contains(denied.Text, "Too much."), true)
	<-asked

	left := must(client.Ask(ctx, answering(turnwire.LeaveToAPerson(), nil)))
	expectIn(t, "Err() of a run that waits", must(client.Wait(ctx, left.RunID)).Err(), "waits for approval of pay")
	expect(t, "how often it was asked", len(asked), 1)
	<-asked

	broken := errors.New("no approver")
	failing := must(client.Attach(ctx, left.RunID, &turnwire.AttachOptions{OnApproval: answering(turnwire.Approve(), broken).OnApproval}))
	_, err := failing.Result(ctx)
	expect(t, "whether Result() has the function's error", errors.Is(err, broken), true)
	<-asked

	must(0, failing.FollowUp(ctx, "Stop."))
	lost := make(chan []string, 1)
	losing := func(ctx context.Context, approval *turnwire.Approval) (turnwire.Decision, error) {
		lost <- approval.SaidSince
		return turnwire.Deny("Too late."), client.Approve(ctx, approval.ApprovalId)
	}
	late := must(client.Attach(ctx, left.RunID, &turnwire.AttachOptions{AfterSequence: failing.Cursor(), OnApproval: losing}))
	expect(t, "a lost race", must(late.Result(ctx)).Err(), nil)
	expect(t, "SaidSince", <-lost, []string{"Stop."})

	request := answering(turnwire.Approve(), nil)
	request.OnApproval = func(ctx context.Context, approval *turnwire.Approval) (turnwire.Decision, error) {
		return turnwire.Deny("Too late."), client.Approve(ctx, approval.ApprovalId)
	}
	expect(t, "a race that Ask lost", must(client.Ask(ctx, request)).Text, "Paid.")
	request.OnApproval = func(context.Context, *turnwire.Approval) (turnwire.Decision, error) { panic("no terminal") }
	_, err = client.Ask(ctx, request)
	expectIn(t, "Ask()", err, "no terminal")
	_, err = client.Start(ctx, request)
	expectIn(t, "Start()", err, "OnApproval")
}

func TestOnApprovalSkipsWhatAReplayShowsSettled(t *testing.T) {
	client, ctx := connect(t), t.Context()
	pay := turnwire.Func[payment]{Name: "pay", Tier: turnwire.AlwaysConfirm}
	pay.Run = func(context.Context, *turnwire.Call, payment) (any, error) { return "Paid.", nil }
	previews := 0
	pay.Preview = func(context.Context, *turnwire.Call, payment) (string, error) { // A changed preview asks again.
		previews++
		return []string{"At one price.", "At another."}[min(previews, 2)-1], nil
	}
	waiting := must(client.Ask(ctx, turnwire.Request{Input: largeSum, Tools: []turnwire.Tool{pay}}))
	must(0, client.Approve(ctx, waiting.PendingApprovals[0].ApprovalId))
	causes := make(chan string, 2)
	approve := func(_ context.Context, approval *turnwire.Approval) (turnwire.Decision, error) {
		causes <- approval.Cause
		return turnwire.Approve(), nil
	}
	must(must(client.Attach(ctx, waiting.RunID, &turnwire.AttachOptions{OnApproval: approve})).Result(ctx))
	expect(t, "the first cause", <-causes, "preview_changed")
}

func TestCommandsAndResults(t *testing.T) {
	client, ctx := connect(t), t.Context()
	later := turnwire.Func[payment]{Name: "pay", Tier: turnwire.AlwaysConfirm}
	later.Run = func(context.Context, *turnwire.Call, payment) (any, error) { return turnwire.Deferred{}, nil }
	request := turnwire.Request{Input: largeSum, Tools: []turnwire.Tool{later}}
	run := must(client.Run(ctx, request))
	edit := turnwire.WithArguments(payment{Cents: 7})
	must(0, run.Approve(ctx, nextApproval(t, run), edit, turnwire.WithApprover("Kim"), turnwire.WithReason("Less.")))
	must(client.Wait(ctx, run.ID))
	call := collect(client.ListCalls(ctx, &pb.ListCallsRequest{SessionId: run.SessionID}), itself)[0]
	expect(t, "the edited arguments", strings.ReplaceAll(call.ArgumentsJson, " ", ""), `{"cents":7}`)
	must(0, run.AppendMessage(ctx, "memo", "Seen."))
	must(0, run.Resolve(ctx, call.CallId, "Paid later."))
	result := must(run.Result(ctx))
	expect(t, "the stop reason", result.StopReason, "completed")
	stored := collect(client.Messages(ctx, run.SessionID), (*pb.Message).GetSequence)
	late := must(client.Attach(ctx, run.ID, &turnwire.AttachOptions{AfterSequence: run.Cursor()}))
	for _, result := range []*turnwire.Result{result, must(late.Result(ctx)), must(client.Wait(ctx, run.ID))} {
		var sequences []int64
		for _, message := range result.Messages {
			sequences = append(sequences, message.Sequence)
		}
		expect(t, "the messages", sequences, stored)
	}
	for event, err := range client.Watch(ctx, run.SessionID, 0, turnwire.StopAtEnd()) {
		if decided := must(event, err).GetApprovalDecided(); decided != nil {
			expect(t, "the decision", decided.Approver+" "+decided.Reason, "Kim Less.")
		}
	}

	run = must(client.Run(ctx, request))
	approvalID := nextApproval(t, run)
	must(0, run.Pause(ctx, "Lunch."))
	must(0, run.Deny(ctx, approvalID, "No."))
	expect(t, "Err() of a paused run", turnwire.Reason(must(run.Result(ctx)).Err()), "PAUSED")

	var answer payment
	must(0, must(client.Ask(ctx, turnwire.Request{Input: "Say " + largeSum, Output: payment{}})).Output(&answer))
	expect(t, "Output()", answer.Cents, 9007199254740993)
	expectIn(t, "Output() with no schema", result.Output(&answer), "Request.Output")

	cited := &pb.Block{Citations: []*pb.Citation{{Url: "a"}, {Url: "b"}, {Url: "a"}}}
	citing := turnwire.Result{Messages: []*pb.Message{{Content: []*pb.Block{cited}}}}
	expect(t, "Citations()", citing.Citations(), cited.Citations[:2])
}

func TestInvoke(t *testing.T) {
	client, ctx := connect(t), t.Context()
	long := strings.Repeat("x", 2<<20)
	request := turnwire.Request{Tools: payTool(func(context.Context) (any, error) { return long, nil })}
	expect(t, "the length of the text", len(must(client.Invoke(ctx, "pay", payment{5}, request)).Text), len(long))

	request.Tools = payTool(paid)
	waiting := must(client.Invoke(ctx, "pay", payment{5001}, request))
	must(0, client.Approve(ctx, waiting.PendingApprovals[0].ApprovalId))
	result := must(connect(t).Wait(ctx, waiting.RunID))
	expect(t, "the result", []any{result.Text, result.ToolResult.Status}, []any{"Paid.", pb.ToolStatus_TOOL_STATUS_OK})

	request.OnApproval = func(context.Context, *turnwire.Approval) (turnwire.Decision, error) { return turnwire.Approve(), nil }
	expect(t, "an approved invocation", must(client.Invoke(ctx, "pay", payment{5001}, request)).Text, "Paid.")
	_, err := client.Invoke(ctx, "pay", nil, turnwire.Request{Input: "Hello"})
	expectIn(t, "Invoke()", err, "takes no input")
}
