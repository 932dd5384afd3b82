package turnwire

import (
	"context"
	"crypto/rand"
	"fmt"

	"google.golang.org/protobuf/proto"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// Send sends any command, and returns once it is on disk. It takes effect once, however often it
// has to be sent.
func (c *Client) Send(ctx context.Context, command *pb.Command) (*pb.Ack, error) {
	command = proto.CloneOf(command)
	if command.RequestId == "" {
		command.RequestId = rand.Text()
	}
	response, err := unary(ctx, c, c.agents.Send, &pb.SendRequest{Kind: &pb.SendRequest_Command{Command: command}})
	return response.GetAck(), err
}

// Resolve supplies the result of a call that was deferred or has an unknown outcome. The result is
// anything that [Func.Run] may return. It also answers a pending call's Question, which a
// [pb.ToolOutput] with IsError declines.
func (c *Client) Resolve(ctx context.Context, sessionID, callID string, result any) error {
	output, err := encodeOutput(result)
	if err != nil {
		return fmt.Errorf("turnwire: the result of %s: %w", callID, err)
	}
	_, err = c.Send(ctx, &pb.Command{Kind: &pb.Command_ResolveCall{ResolveCall: &pb.ResolveCall{
		SessionId:   sessionID,
		CallId:      callID,
		Content:     output.Content,
		DetailsJson: output.DetailsJson,
		IsError:     output.IsError,
	}}})
	return err
}

// Steer gives the model this input before its next step. more may hold images and documents.
func (r *Run) Steer(ctx context.Context, text string, more ...*pb.Block) error {
	return r.send(ctx, &pb.Command{Kind: &pb.Command_Steer{Steer: &pb.Input{Content: content(text, more)}}})
}

// FollowUp gives the model this input when it would otherwise be done.
func (r *Run) FollowUp(ctx context.Context, text string, more ...*pb.Block) error {
	return r.send(ctx, &pb.Command{Kind: &pb.Command_FollowUp{FollowUp: &pb.Input{Content: content(text, more)}}})
}

// AppendMessage stores a message in the session that no model sees. label is your name for its type.
func (r *Run) AppendMessage(ctx context.Context, label, text string, more ...*pb.Block) error {
	message := &pb.AppMessage{Label: label, Content: content(text, more)}
	return r.send(ctx, &pb.Command{Kind: &pb.Command_AppendMessage{AppendMessage: message}})
}

// Abort ends the run now. Calls that are not abortable are waited for.
func (r *Run) Abort(ctx context.Context, reason string) error {
	return r.send(ctx, &pb.Command{Kind: &pb.Command_Abort{Abort: &pb.Stop{Reason: reason}}})
}

// Pause ends the run after this step. A request with no input continues it.
func (r *Run) Pause(ctx context.Context, reason string) error {
	return r.send(ctx, &pb.Command{Kind: &pb.Command_Pause{Pause: &pb.Stop{Reason: reason}}})
}

// Resolve is [Client.Resolve] for a call of this run's session.
func (r *Run) Resolve(ctx context.Context, callID string, result any) error {
	return r.client.Resolve(ctx, r.SessionID, callID, result)
}

func (r *Run) send(ctx context.Context, command *pb.Command) error {
	command.RunId = r.ID
	_, err := r.client.Send(ctx, command)
	return err
}

func content(text string, more []*pb.Block) []*pb.Block {
	if text == "" && len(more) > 0 {
		return more
	}
	return append(Text(text), more...)
}
