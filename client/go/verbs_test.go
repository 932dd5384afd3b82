package turnwire_test

import (
	"context"
	"os"
	"slices"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"turnwire.io/turnwire"
	pb "turnwire.io/turnwire/gen/turnwirev1"
)

func itself[T any](value T) T { return value }

func TestTheLifeOfAUsersSessions(t *testing.T) {
	client, ctx := connect(t), t.Context()
	user := "gopher"
	activity := must(client.Activity(ctx, &pb.WatchActivityRequest{FromNow: true, UserKey: &user}))
	result := must(client.Ask(ctx, turnwire.Request{Input: "Say marmalade", UserKey: user, SessionKey: "breakfast"}))
	for item, err := range activity.Items(ctx) {
		expect(t, "the activity", []string{must(item, err).RunId, activity.Cursor()}, []string{result.RunID, item.Cursor})
		break
	}
	none := must(client.Activity(ctx, &pb.WatchActivityRequest{Types: []string{}, StopAtEnd: true}))
	expect(t, "the activity of no types", collect(none.Items(ctx), itself), nil)

	expect(t, "GetRun()", must(client.GetRun(ctx, result.RunID)).UserKey, user)
	expect(t, "GetModelRequest()", must(client.GetModelRequest(ctx, result.RunID, 1)).DigestCheck, pb.DigestCheck_DIGEST_CHECK_MATCHES)
	expect(t, "GetUsage()", must(client.GetUsage(ctx, &pb.GetUsageRequest{UserKey: user})).Total.ModelCalls, 1)
	must(client.Ask(ctx, turnwire.Request{Input: "Say toast", UserKey: "another gopher"}))
	byUser := &pb.GetUsageRequest{GroupBy: pb.UsageGrouping_USAGE_GROUPING_USER}
	rows := len(must(client.GetUsage(ctx, byUser)).Rows)
	byUser.PageSize = 1
	expect(t, "the rows of small pages", len(must(client.GetUsage(ctx, byUser)).Rows), rows)

	session := must(client.GetSession(ctx, &pb.GetSessionRequest{SessionKey: "breakfast", UserKey: user})).SessionId
	hits := client.SearchSessions(ctx, &pb.SearchSessionsRequest{Query: "marmalade", UserKey: user})
	expect(t, "the hits", collect(hits, (*pb.SearchHit).GetSessionId), []string{session, session})
	fork := must(client.ForkSession(ctx, &pb.ForkSessionRequest{SessionId: session})).SessionId
	sessions := client.ListSessions(ctx, &pb.ListSessionsRequest{UserKey: &user, PageSize: 1})
	expect(t, "the sessions", collect(sessions, (*pb.Session).GetSessionId), []string{fork, session})
	expect(t, "CompactSession()", must(client.CompactSession(ctx, session, nil)).Receipt.StopReason, pb.StopReason_STOP_REASON_COMPLETED)
	must(0, client.DeleteSession(ctx, fork))
	expect(t, "the first export", collect(client.ExportUser(ctx, user), itself)[0].GetSession().GetSessionId(), session)
	expect(t, "EraseUser()", must(client.EraseUser(ctx, &pb.EraseUserRequest{UserKey: user, SkipRewrite: true})).Sessions, 1)
}

func TestOperatingAToolset(t *testing.T) {
	client, ctx := connect(t), t.Context()
	bank := must(client.Host(ctx, turnwire.Toolset{Name: "bank", Tools: payTool(paid)}))
	expect(t, "Start()", bank.Start(ctx), nil)
	expect(t, "whether GetHealth() has a host", len(must(client.GetHealth(ctx)).Hosts) > 0, true)
	agent := &pb.Agent{Toolsets: []string{"bank"}}
	expect(t, "ListTools()", must(client.ListTools(ctx, agent)).Tools[0].Name, "pay")
	agent.AllowedTools = []string{}
	expect(t, "the tools when none is allowed", len(must(client.ListTools(ctx, agent)).Tools), 0)

	request := turnwire.Request{Toolsets: []string{"bank"}}
	expect(t, "SetKillSwitch()", must(client.SetKillSwitch(ctx, "pay", nil)).ToolNames, []string{"pay"})
	expect(t, "ListKillSwitches()", must(client.ListKillSwitches(ctx))[0].ToolPattern, "pay")
	blocked := must(client.Invoke(ctx, "pay", payment{5}, request))
	must(client.SetKillSwitch(ctx, "pay", &turnwire.KillSwitchOptions{Release: true}))
	expect(t, "a call under a switch", blocked.ToolResult.Status, pb.ToolStatus_TOOL_STATUS_BLOCKED)
	audit := client.ListAudit(ctx, &pb.ListAuditRequest{RunId: blocked.RunID})
	expect(t, "the audit", collect(audit, (*pb.AuditEntry).GetToolName), []string{"pay"})

	done := must(client.Invoke(ctx, "pay", payment{4242}, request))
	effects := client.ListEffects(ctx, &pb.ListEffectsRequest{SessionId: done.SessionID})
	expect(t, "the effects", collect(effects, (*pb.Effect).GetCallId), []string{done.ToolResult.CallId})
	draft := &pb.BacktestRulesRequest{DraftToml: "[[tool_rules]]\nmatch = 'pay'\nrequire = 'args.cents != 4242'"}
	var read int64
	rules := must(client.BacktestRules(ctx, draft, func(progress *pb.BacktestProgress) { read = progress.SessionsRead })).Rules
	expect(t, "the backtest", []any{len(rules), rules[0].Match, len(rules[0].Failed), read > 0}, []any{1, "pay", 1, true})

	expect(t, "Stop()", bank.Stop(ctx), nil)
	expect(t, "Wait()", bank.Wait(ctx), nil)
	expectIn(t, "Start() after Stop()", bank.Start(ctx), "was stopped")
}

func TestWorkflowsAndWebhooks(t *testing.T) {
	client, ctx := connect(t), t.Context()
	expect(t, "ListWorkflows()", must(client.ListWorkflows(ctx))[0].Name, "greet")
	input := map[string]string{"name": "Kim"}
	expect(t, "the output", must(must(client.StartWorkflow(ctx, "greet", input, nil)).Result(ctx)).OutputJSON, `"Kim"`)
	once := &turnwire.EmitOptions{RequestID: "arrival"}
	runID := must(client.Emit(ctx, "arrived", input, once))[0].RunId
	expect(t, "a repeated event's run", must(client.Emit(ctx, "arrived", input, once))[0].RunId, runID)
	expect(t, "ResumeWebhooks()", client.ResumeWebhooks(ctx), nil)
	expect(t, "ListWebhooks()", must(client.ListWebhooks(ctx))[0].Types, []string{"call_unknown"})
}

func TestOnlyARepeatableRequestIsSentAgain(t *testing.T) {
	var sent []string
	losingFirstAnswers := func(
		ctx context.Context, method string, request, answer any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
	) error {
		err := invoke(ctx, method, request, answer, conn, options...)
		if !slices.Contains(sent, method) {
			err = status.Error(codes.Unavailable, "the answer was lost")
		}
		sent = append(sent, method)
		return err
	}
	lossy := turnwire.WithDialOptions(grpc.WithUnaryInterceptor(losingFirstAnswers))
	client, ctx := connect(t, turnwire.WithToken(os.Getenv("TURNWIRE_TEST_TOKEN")), lossy), t.Context()
	session := must(client.Ask(ctx, turnwire.Request{Input: "Say once"})).SessionID
	_, forkErr := client.ForkSession(ctx, &pb.ForkSessionRequest{SessionId: session})
	_, retryErr := client.RetryRun(ctx, "run_none")
	for _, err := range []error{forkErr, retryErr, client.DismissRun(ctx, "run_none"), client.DeleteSession(ctx, session)} {
		expectIn(t, "a request with no id", err, "the answer was lost")
	}
}

func TestDeadLetters(t *testing.T) {
	client, ctx := connect(t), t.Context()
	dead := must(client.Ask(ctx, turnwire.Request{Input: "Fail."}))
	expectIn(t, "Err()", dead.Err(), "ended as dead_letter (auth)")
	retried := must(client.Wait(ctx, must(client.RetryRun(ctx, dead.RunID)).RunId))
	retries := must(client.RetryDeadLetters(ctx, pb.FailureCause_FAILURE_CAUSE_AUTH))
	expect(t, "RetryDeadLetters()", retries[0].DeadRunId, retried.RunID)
	must(0, client.DismissRun(ctx, must(client.Wait(ctx, retries[0].RunId)).RunID))
	left := client.ListRuns(ctx, &pb.ListRunsRequest{State: pb.RunState_RUN_STATE_DEAD_LETTER})
	expect(t, "the dead letters", collect(left, itself), nil)
}
