// Adapter connects this SDK to the conformance kit, as docs/conformance.md describes.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"log"
	"os"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"turnwire.io/turnwire"
	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// A request is any line from the kit.
type request struct {
	ID, Invocation, Repeat                           int
	Op, Client, Address, Toolset, Input, Model, Text string
	Action, Token, Agent                             string
	Toolsets, Key, Empty                             []string
	Hooks, Tools                                     bool

	CAFile        string `json:"ca_file"`
	TokenFile     string `json:"token_file"`
	ReconnectMS   int    `json:"reconnect_timeout_ms"`
	OnDisconnect  string `json:"on_disconnect"`
	GraceMS       int    `json:"grace_ms"`
	RunID         string `json:"run_id"`
	SessionID     string `json:"session_id"`
	ApprovalID    string `json:"approval_id"`
	CallID        string `json:"call_id"`
	BlobID        string `json:"blob_id"`
	ToolName      string `json:"tool_name"`
	AfterSequence int64  `json:"after_sequence"`
}

type line map[string]any

var (
	output  sync.Mutex
	clients sync.Map // By name.
	runs    sync.Map // By runKey.
	hosted  sync.Map // By the toolset's name.
)

type runKey struct{ client, runID string }

func main() {
	input := json.NewDecoder(os.Stdin)
	for {
		var r request
		if err := input.Decode(&r); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		if r.Op == "answer" {
			deliver(r)
			continue
		}
		go func() {
			if ok, err := serve(context.Background(), r); err != nil {
				write(line{"id": r.ID, "error": line{"reason": turnwire.Reason(err), "message": err.Error()}})
			} else {
				write(line{"id": r.ID, "ok": ok})
			}
		}()
	}
}

func write(l line) {
	output.Lock()
	defer output.Unlock()
	if err := json.NewEncoder(os.Stdout).Encode(l); err != nil {
		log.Fatal(err)
	}
}

func connect(r request) error {
	var options []turnwire.Option
	if r.CAFile != "" {
		pem, err := os.ReadFile(r.CAFile)
		if err != nil {
			return err
		}
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(pem)
		options = append(options, turnwire.WithTLS(&tls.Config{RootCAs: roots}))
	}
	if r.Token != "" {
		options = append(options, turnwire.WithToken(r.Token))
	}
	if r.TokenFile != "" {
		options = append(options, turnwire.WithTokenFunc(func(context.Context) (string, error) {
			token, err := os.ReadFile(r.TokenFile)
			return string(token), err
		}))
	}
	if r.ReconnectMS != 0 {
		options = append(options, turnwire.WithReconnectTimeout(time.Duration(r.ReconnectMS)*time.Millisecond))
	}
	client, err := turnwire.NewClient(r.Address, options...)
	clients.Store(r.Client, client)
	return err
}

func startOf(r request) turnwire.Request {
	agent := &pb.Agent{}
	start := turnwire.Request{Input: r.Input, Model: r.Model, Agent: r.Agent, Start: &pb.Start{Agent: agent}}
	start.Toolsets = append(start.Toolsets, r.Toolsets...)
	if r.Tools {
		start.Tools = puppet(r.Client).tools()
	}
	if r.OnDisconnect == "abort" {
		start.Start.OnDisconnect = pb.OnDisconnect_ON_DISCONNECT_ABORT
	}
	lists := map[string]*[]string{
		"toolsets":        &start.Toolsets,
		"allowed_tools":   &agent.AllowedTools,
		"builtin_tools":   &agent.BuiltinTools,
		"mcp_servers":     &agent.McpServers,
		"fallback_models": &agent.FallbackModels,
		"handoffs":        &agent.Handoffs,
		"sub_agents":      &agent.SubAgents,
	}
	for _, name := range r.Empty {
		if name == "deferred_tools" {
			agent.DeferredTools = []*pb.ToolDefinition{}
		} else {
			*lists[name] = []string{}
		}
	}
	return start
}

func serve(ctx context.Context, r request) (line, error) {
	if r.Op == "connect" {
		return line{}, connect(r)
	}
	stored, _ := clients.Load(r.Client)
	client := stored.(*turnwire.Client)
	stored, _ = runs.Load(runKey{r.Client, r.RunID})
	run, _ := stored.(*turnwire.Run)
	start := startOf(r)
	keep := func(run *turnwire.Run, err error) (line, error) {
		if err != nil {
			return nil, err
		}
		runs.Store(runKey{r.Client, run.ID}, run)
		return line{"run_id": run.ID, "session_id": run.SessionID}, nil
	}

	switch r.Op {
	case "close":
		ctx, cancel := context.WithTimeout(ctx, time.Duration(r.GraceMS)*time.Millisecond)
		defer cancel()
		if err := client.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
			return line{}, err
		}
		return line{}, nil
	case "host":
		toolset := turnwire.Toolset{Name: r.Toolset, Tools: puppet(r.Client).tools()}
		if r.Hooks {
			toolset.Hooks = puppet(r.Client).hooks()
		}
		registration, err := client.Host(ctx, toolset)
		hosted.Store(r.Toolset, registration)
		return line{}, err
	case "serve":
		registration, _ := hosted.Load(r.Toolset)
		return line{}, registration.(*turnwire.Registration).Wait(ctx)
	case "wait":
		result, err := client.Wait(ctx, r.RunID)
		if err != nil {
			return nil, err
		}
		return line{"text": result.Text}, nil
	case "put_agent":
		start.Start.Agent.Toolsets = start.Toolsets
		_, err := client.PutAgent(ctx, &pb.PutAgentRequest{Name: r.Text, Extends: r.Agent, Agent: start.Start.Agent})
		return line{}, err
	case "run":
		return keep(client.Run(ctx, start))
	case "attach":
		return keep(client.Attach(ctx, r.RunID, &turnwire.AttachOptions{AfterSequence: r.AfterSequence}))
	case "follow":
		if err := writeEvents(r, run.Events(ctx)); err != nil {
			return nil, err
		}
		result, err := run.Result(ctx)
		if err != nil {
			return nil, err
		}
		return line{"text": result.Text, "stop_reason": result.Receipt.GetStopReason()}, nil
	case "ask":
		result, err := client.Ask(ctx, start)
		if err != nil {
			return nil, err
		}
		approvals := []string{}
		for _, approval := range result.PendingApprovals {
			approvals = append(approvals, approval.ApprovalId)
		}
		return line{"run_id": result.RunID, "text": result.Text, "pending_approvals": approvals}, nil
	case "watch":
		return line{}, writeEvents(r, client.Watch(ctx, r.SessionID, r.AfterSequence))
	case "steer":
		return line{}, run.Steer(ctx, r.Text)
	case "abort":
		return line{}, run.Abort(ctx, "")
	case "approve":
		return line{}, client.Approve(ctx, r.ApprovalID)
	case "resolve":
		return line{}, client.Resolve(ctx, run.SessionID, r.CallID, r.Text)
	case "blob":
		data, err := client.Blob(ctx, r.SessionID, r.BlobID)
		return line{"text": string(data)}, err
	case "messages":
		sequences := []int64{}
		for message, err := range client.Messages(ctx, r.SessionID) {
			if err != nil {
				return nil, err
			}
			sequences = append(sequences, message.Sequence)
		}
		return line{"sequences": sequences}, nil
	case "effects":
		ids := []string{}
		for effect, err := range client.ListEffects(ctx, &pb.ListEffectsRequest{ToolName: r.ToolName, Key: r.Key}) {
			if err != nil {
				return nil, err
			}
			ids = append(ids, effect.CallId)
		}
		return line{"call_ids": ids}, nil
	}
	return nil, fmt.Errorf("unknown op %q", r.Op)
}

func writeEvents(r request, events iter.Seq2[*pb.Event, error]) error {
	for event, err := range events {
		if err != nil {
			return err
		}
		encoded, err := proto.Marshal(event)
		if err != nil {
			return err
		}
		write(line{"id": r.ID, "event": encoded})
		if event.GetRunEnded() != nil {
			break
		}
	}
	return nil
}
