package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"

	pb "example.com/refund/gen/turnwirev1"
)

var refundTool = &pb.ToolDefinition{
	Name:        "refund",
	Description: "Refund an order.",
	Tier:        pb.Tier_TIER_ALWAYS_CONFIRM,
	InputSchemaJson: `{
		"type": "object",
		"properties": {"order_id": {"type": "integer"}, "note": {"type": "string"}},
		"required": ["order_id", "note"]
	}`,
}

func refund(argumentsJSON string) ([]byte, error) {
	// In a map[string]any the id would be a float64, and round to someone else's order.
	var arguments struct {
		OrderID int64  `json:"order_id"`
		Note    string `json:"note"`
	}
	if err := json.Unmarshal([]byte(argumentsJSON), &arguments); err != nil {
		return nil, err
	}
	show("\n[refunding %d: %s]\n", arguments.OrderID, arguments.Note)
	return json.Marshal(map[string]any{"refunded": arguments.OrderID, "note": arguments.Note})
}

// register opens a Host stream, and returns once a run may name the toolset.
func register(ctx context.Context, client pb.ToolServiceClient, name string) (pb.ToolService_HostClient, error) {
	stream, err := client.Host(ctx)
	if err != nil {
		return nil, err
	}
	toolset := &pb.Toolset{Name: name, Tools: []*pb.ToolDefinition{refundTool}, Private: true}
	// A failed Send ends the stream, and Recv then gives the reason.
	_ = stream.Send(&pb.HostRequest{Frame: &pb.HostRequest_Hello{Hello: &pb.Hello{InstanceId: randomID()}}})
	_ = stream.Send(&pb.HostRequest{Frame: &pb.HostRequest_Register{Register: toolset}})
	frame, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	if refusal := frame.GetToolsetAck().GetError(); refusal != nil {
		return nil, errors.New(refusal.Message)
	}
	return stream, nil
}

// serve answers calls until the stream fails.
func serve(stream pb.ToolService_HostClient) error {
	for {
		frame, err := stream.Recv()
		if err != nil {
			return fmt.Errorf("the Host stream ended: %w", err)
		}
		if refusal := frame.GetError(); refusal != nil {
			return errors.New(refusal.Message)
		}
		for _, call := range frame.Calls {
			answer, err := refund(call.ArgumentsJson)
			output := &pb.ToolOutput{Content: text(string(answer))}
			if err != nil {
				output = &pb.ToolOutput{Content: text(err.Error()), IsError: true}
			}
			result := &pb.CallResult{Token: call.Token, Output: output}
			_ = stream.Send(&pb.HostRequest{Results: []*pb.CallResult{result}})
		}
	}
}

func randomID() string {
	id := make([]byte, 16)
	if _, err := rand.Read(id); err != nil {
		panic(err)
	}
	return hex.EncodeToString(id)
}
