package turnwire

import (
	"sync"

	"google.golang.org/protobuf/proto"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// A transcript keeps what a result needs from a run's events, which several feeds may give it.
type transcript struct {
	mu       sync.Mutex
	cursor   int64
	whole    bool // It has every event since the run's start.
	messages []*pb.Message
	end      *pb.RunEnded
}

func (t *transcript) add(event *pb.Event) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if event.GetSequence() <= t.cursor {
		return
	}
	t.cursor = event.Sequence
	switch kind := event.Kind.(type) {
	case *pb.Event_RunStarted:
		t.whole = true
	case *pb.Event_MessageAdded:
		message := proto.CloneOf(kind.MessageAdded)
		message.Sequence = event.Sequence
		t.messages = append(t.messages, message)
	case *pb.Event_ToolEnded:
		block := &pb.Block{Kind: &pb.Block_ToolResult{ToolResult: kind.ToolEnded.Result}}
		t.messages = append(t.messages, &pb.Message{Role: pb.Role_ROLE_TOOL, Content: []*pb.Block{block}, Sequence: event.Sequence})
	case *pb.Event_RunEnded:
		t.end = kind.RunEnded
	}
}

// position returns the sequence to read on from. Once the run has ended, the transcript no longer changes.
func (t *transcript) position() (cursor int64, ended bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.cursor, t.end != nil
}
