package turnwire

import (
	"cmp"
	"context"
	"crypto/rand"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// ListWorkflows returns the tenant's workflows.
func (c *Client) ListWorkflows(ctx context.Context) ([]*pb.Workflow, error) {
	answer, err := unary(ctx, c, c.workflows.ListWorkflows, &pb.ListWorkflowsRequest{})
	return answer.GetWorkflows(), err
}

// WorkflowOptions are the settings of [Client.StartWorkflow].
type WorkflowOptions struct {
	RequestID string // As in a [Request].
	Metadata  map[string]string
}

// StartWorkflow starts a workflow, whose input goes as JSON. input and options may be nil.
func (c *Client) StartWorkflow(ctx context.Context, name string, input any, options *WorkflowOptions) (*Run, error) {
	options = cmp.Or(options, &WorkflowOptions{})
	encoded, err := encodeObject("the workflow's input", input)
	if err != nil {
		return nil, err
	}
	answer, err := unary(ctx, c, c.workflows.StartWorkflow, &pb.StartWorkflowRequest{
		RequestId: cmp.Or(options.RequestID, rand.Text()),
		Name:      name,
		InputJson: encoded,
		Metadata:  options.Metadata,
	})
	if err != nil {
		return nil, err
	}
	return c.Attach(ctx, answer.Ack.RunId, nil)
}

// EmitOptions are the settings of [Client.Emit].
type EmitOptions struct {
	RequestID string // As in a [Request].
}

// Emit starts every workflow that an event triggers, and names their runs. input and options may be nil.
func (c *Client) Emit(ctx context.Context, event string, input any, options *EmitOptions) ([]*pb.Ack, error) {
	options = cmp.Or(options, &EmitOptions{})
	encoded, err := encodeObject("the event's input", input)
	if err != nil {
		return nil, err
	}
	request := &pb.EmitEventRequest{RequestId: cmp.Or(options.RequestID, rand.Text()), Event: event, InputJson: encoded}
	answer, err := unary(ctx, c, c.workflows.EmitEvent, request)
	return answer.GetAcks(), err
}
