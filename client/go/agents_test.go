package turnwire_test

import (
	"context"
	"fmt"
	"iter"
	"reflect"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"turnwire.io/turnwire"
	pb "turnwire.io/turnwire/gen/turnwirev1"
)

func collect[T, V any](items iter.Seq2[T, error], part func(T) V) (parts []V) {
	for item, err := range items {
		parts = append(parts, part(must(item, err)))
	}
	return parts
}

func expect[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s = %v, want %v", what, got, want)
	}
}

func TestTheLifeOfAStoredAgent(t *testing.T) {
	client, ctx := connect(t), t.Context()
	must(client.PutAgent(ctx, &pb.PutAgentRequest{Name: "billing", Agent: &pb.Agent{Instructions: new("You are billing.")}}))
	first := &pb.PutAgentRequest{Name: "support", Agent: &pb.Agent{Handoffs: []string{"billing"}}, ExpectedVersion: new(int32(0))}
	must(client.PutAgent(ctx, first))
	_, err := client.PutAgent(ctx, first)
	expect(t, "a second first version", turnwire.Reason(err), "STALE_VERSION")

	told := turnwire.Func[payment]{Name: "pay", Run: func(_ context.Context, call *turnwire.Call, _ payment) (any, error) {
		return fmt.Sprintf("%s %s@%d %v", call.Tenant, call.Agent, call.AgentVersion, call.AllowedTools), nil
	}}
	request := turnwire.Request{Input: `{"cents": 1}`, Agent: "support", Tools: []turnwire.Tool{told}, StartAfter: time.Millisecond}
	runID := must(client.Start(ctx, request)).RunId
	expect(t, "the answer", must(must(client.Attach(ctx, runID, nil)).Result(ctx)).Text, "default billing@1 [pay]")

	must(client.Start(ctx, turnwire.Request{Input: "{}", StartAt: time.Now().Add(time.Hour)}))
	must(client.Start(ctx, turnwire.Request{Input: "{}", StartAfter: 2 * time.Hour}))
	due := func(run *pb.RunInfo) time.Duration { return time.Until(run.StartTime.AsTime()).Round(time.Hour) }
	scheduled := client.ListRuns(ctx, &pb.ListRunsRequest{State: pb.RunState_RUN_STATE_SCHEDULED})
	expect(t, "the delays", collect(scheduled, due), []time.Duration{2 * time.Hour, time.Hour})

	expect(t, "RateRun()", client.RateRun(ctx, runID, -1, "Slow."), nil)
	rated := collect(client.ListRuns(ctx, &pb.ListRunsRequest{Rated: "down"}), (*pb.RunInfo).GetRunId)
	expect(t, "the runs rated down", rated, []string{runID})
	none := client.ListRuns(ctx, &pb.ListRunsRequest{StopReasons: []pb.StopReason{}})
	expect(t, "the runs with none of no reasons", collect(none, (*pb.RunInfo).GetRunId), nil)

	must(client.PutAgent(ctx, &pb.PutAgentRequest{Name: "support", Draft: true}))
	var done int64
	report := must(client.Rehearse(ctx, &pb.RehearseRequest{Agent: "support@2"}, func(p *pb.RehearsalProgress) { done = p.RunsDone }))
	expect(t, "the rehearsal", fmt.Sprint(report.AgentVersion, len(report.Cases), done), "2 1 1")
	_, err = client.Rehearse(ctx, &pb.RehearseRequest{Agent: "nobody"}, nil)
	expect(t, "a rehearsal of nobody", status.Code(err), codes.NotFound)

	expect(t, "the published version", must(client.GetAgent(ctx, "support", 0)).Version, 1)
	must(client.PublishAgent(ctx, "support", 2))
	expect(t, "published", collect(client.ListAgentVersions(ctx, "support"), (*pb.AgentVersion).GetPublished), []bool{true, false})
	expect(t, "ArchiveAgent()", client.ArchiveAgent(ctx, "billing"), nil)
	expect(t, "the agents", collect(client.ListAgents(ctx), (*pb.AgentSummary).GetName), []string{"support"})
}

func TestARunWithAsManyToolsAsItCanHave(t *testing.T) {
	client, ctx := connect(t), t.Context()
	tools := payTool(func(context.Context) (any, error) { return "Paid.", nil })
	for len(tools) < 5000 {
		other := tools[0].(turnwire.Func[payment])
		other.Name = fmt.Sprint("other_", len(tools))
		tools = append(tools, other)
	}
	start := &pb.Start{Agent: &pb.Agent{ToolSearch: new(true), PinnedTools: []string{"other_7"}}}
	result := must(client.Ask(ctx, turnwire.Request{Input: `{"cents": 1}`, Tools: tools, Start: start}))
	expect(t, "the answer", result.Text, "Paid.")
	expect(t, "the unused tools", result.Receipt.Coverage.ToolsUnused, []string{"find_tools", "other_7"})
}
