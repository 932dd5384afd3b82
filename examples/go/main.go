// Refund hosts a tool, starts a run that uses it, approves the call, steers, and prints the receipt.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"regexp"

	"google.golang.org/grpc"

	pb "example.com/refund/gen/turnwirev1"
)

const (
	prompt = "Refund order 9007199254740993 with the note: 상품이 파손되었습니다"
	steer  = "Also say when the money will arrive."
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("error: ")
	address := flag.String("server", "127.0.0.1:7420", "the server's address")
	model := flag.String("model", "", "provider:name; the default is the server's")
	flag.Parse()

	conn, err := grpc.Dial(*address, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	toolset := "refunds-" + randomID()
	tools, err := register(ctx, pb.NewToolServiceClient(conn), toolset)
	if err != nil {
		log.Fatal(err)
	}
	go func() { log.Fatal(serve(tools)) }()

	agent := &pb.Agent{Toolsets: []string{toolset}}
	if *model != "" {
		agent.Model = model
	}
	receipt, err := run(ctx, pb.NewAgentServiceClient(conn), agent)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("\n[%s steps=%d tools_ok=%d input_tokens=%d output_tokens=%d]\n", receipt.StopReason, receipt.Steps,
		receipt.Tools.GetOk(), receipt.Usage.GetInputTokens(), receipt.Usage.GetOutputTokens())
	if receipt.Error != nil {
		log.Fatal(receipt.Error.Message)
	}
}

func run(ctx context.Context, client pb.AgentServiceClient, agent *pb.Agent) (*pb.Receipt, error) {
	stream, err := client.Run(ctx)
	if err != nil {
		return nil, err
	}
	// A failed Send ends the stream, and Recv then gives the reason.
	_ = stream.Send(&pb.RunRequest{Frame: &pb.RunRequest_Start{Start: &pb.Start{Input: text(prompt), Agent: agent}}})
	send := func(command *pb.Command) {
		_ = stream.Send(&pb.RunRequest{Frame: &pb.RunRequest_Command{Command: command}})
	}
	steered := false
	for {
		frame, err := stream.Recv()
		if err == io.EOF {
			return nil, errors.New("the Run stream ended before the run did")
		} else if err != nil {
			return nil, err
		}
		for _, ack := range frame.Acks {
			if ack.Error != nil {
				fmt.Printf("\n[refused: %s]\n", ack.Error.Message)
			} else if ack.InputId != "" {
				fmt.Println("\n[steer accepted]")
			}
		}
		for _, event := range frame.Events {
			switch kind := event.Kind.(type) {
			case *pb.Event_TextDelta:
				show("%s", kind.TextDelta.Text)
			case *pb.Event_ApprovalRequested:
				approval := kind.ApprovalRequested
				show("\n[approving %s %s]\n", approval.ToolName, approval.ArgumentsJson)
				decision := &pb.Decide{ApprovalId: approval.ApprovalId, Approve: true}
				send(&pb.Command{Kind: &pb.Command_Decide{Decide: decision}})
			case *pb.Event_ToolEnded:
				// Any sooner, and the steer would skip the call or withdraw its approval.
				if !steered {
					steered = true
					send(&pb.Command{Kind: &pb.Command_Steer{Steer: &pb.Input{Content: text(steer)}}})
				}
			case *pb.Event_RunEnded:
				return kind.RunEnded.Receipt, nil
			}
		}
	}
}

var controls = regexp.MustCompile(`[^\P{Cc}\n\t]`)

// show prints what a model wrote, less the control characters that would drive the terminal.
func show(format string, values ...any) {
	fmt.Print(controls.ReplaceAllString(fmt.Sprintf(format, values...), ""))
}

func text(s string) []*pb.Block {
	return []*pb.Block{{Kind: &pb.Block_Text{Text: s}}}
}
