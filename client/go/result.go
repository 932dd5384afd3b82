package turnwire

import (
	"cmp"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// A StopReason says why a run ended: "completed", "paused", "aborted", "step_limit", "loop_detected",
// "budget_exceeded", "model_error", "refused", "output_limit", "blocked", "failed" or "dead_letter".
type StopReason string

// A Result says how a run ended or, if it has no Receipt, what it waits for.
type Result struct {
	RunID      string
	SessionID  string
	StopReason StopReason // Empty while the run waits. See [Result.Err].
	Text       string     // The last reply, or the text of an invoked tool's result.
	OutputJSON string     // The answer that satisfied the agent's output schema. See [Result.Output].
	Receipt    *pb.Receipt
	Messages   []*pb.Message
	ToolResult *pb.ToolResult // What [Client.Invoke] got.

	PendingApprovals []*pb.Approval
	PendingCalls     []*pb.PendingCall
}

func stopReasonOf(receipt *pb.Receipt) StopReason {
	return StopReason(lowerName(receipt.GetStopReason(), "STOP_REASON_"))
}

// lowerName turns STOP_REASON_COMPLETED into "completed", and an unspecified value into "".
func lowerName(value fmt.Stringer, prefix string) string {
	if value.String() == prefix+"UNSPECIFIED" {
		return ""
	}
	return strings.ToLower(strings.TrimPrefix(value.String(), prefix))
}

// Err returns nil if the run completed. Otherwise it returns an [Error] that says why the run stopped
// or what it waits for. Its Reason is the stop reason in capitals, or "WAITING".
func (r *Result) Err() error {
	if r.StopReason == "completed" {
		return nil
	}
	state := "ended as " + string(r.StopReason)
	if r.Receipt == nil {
		state = "waits for " + strings.Join(r.waits(), " and ")
	}
	failure := r.Receipt.GetError()
	if cause := lowerName(failure.GetCause(), "FAILURE_CAUSE_"); cause != "" {
		state += " (" + cause + ")"
	}
	if failure.GetMessage() != "" {
		state += ": " + failure.Message
	}
	reason := strings.ToUpper(cmp.Or(string(r.StopReason), "waiting"))
	return &Error{Code: codes.FailedPrecondition, Reason: reason, Message: "run " + r.RunID + " " + state}
}

func (r *Result) waits() (waits []string) {
	for _, approval := range r.PendingApprovals {
		waits = append(waits, fmt.Sprintf("approval of %s (%s)", approval.ToolName, approval.Reason))
	}
	for _, call := range r.PendingCalls {
		waits = append(waits, "the result of "+call.ToolName)
	}
	return waits
}

// Output decodes the structured answer into the value that output points to, and rounds no number.
func (r *Result) Output(output any) error {
	if r.OutputJSON == "" {
		return cmp.Or(r.Err(), fmt.Errorf("turnwire: run %s has no structured answer; ask for one with Request.Output", r.RunID))
	}
	if err := decodeJSON(r.OutputJSON, output); err != nil {
		return fmt.Errorf("turnwire: the answer of run %s: %w", r.RunID, err)
	}
	return nil
}

// Citations returns the sources that the run's replies cite, in order and each once.
func (r *Result) Citations() (citations []*pb.Citation) {
	seen := map[[2]string]bool{}
	for _, message := range r.Messages {
		for _, block := range message.Content {
			for _, citation := range block.Citations {
				if key := [2]string{citation.Url, citation.CitedText}; !seen[key] {
					seen[key] = true
					citations = append(citations, citation)
				}
			}
		}
	}
	return citations
}
