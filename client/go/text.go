package turnwire

import (
	"context"
	"iter"
	"strings"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// Text yields the text of the run's replies as it is written, whole and once, with a blank line
// between replies. If a reply is begun again and differs, a blank line and the new one follow. It
// takes its events from [Run.Events], and like it goes on from where the last loop stopped.
func (r *Run) Text(ctx context.Context) iter.Seq2[string, error] {
	return alone(r, func(yield func(string, error) bool) {
		give := func(text string, err error) bool { return text == "" && err == nil || yield(text, err) && err == nil }
		if r.reply.stored != nil && !give(r.finishReply(ctx)) {
			return
		}
		r.eachEvent(ctx, func(event *pb.Event, err error) bool {
			switch kind := event.GetKind().(type) {
			case *pb.Event_TextDelta:
				return give(r.reply.addDelta(kind.TextDelta), nil)
			case *pb.Event_PreviewDiscarded:
				if kind.PreviewDiscarded.ModelCall == r.reply.modelCall {
					r.reply.written = 0
				}
			case *pb.Event_MessageAdded:
				if message := kind.MessageAdded; message.Role == pb.Role_ROLE_ASSISTANT {
					r.reply.stored = message
					return give(r.finishReply(ctx))
				}
			}
			return give("", err)
		})
	})
}

// finishReply returns what the deltas left out of the stored reply.
func (r *Run) finishReply(ctx context.Context) (string, error) {
	var whole strings.Builder
	for _, block := range r.reply.stored.Content {
		text, err := r.client.textOf(ctx, r.blobsIn, block)
		if err != nil {
			return "", err
		}
		whole.WriteString(text)
	}
	r.reply.written = 0
	rest := r.reply.add(whole.String())
	r.reply = replyText{follows: r.reply.follows || len(r.reply.given) > 0}
	return rest, nil
}

// replyText compares each try at one reply with what has been given of it.
type replyText struct {
	follows   bool // An earlier reply was given.
	given     []byte
	modelCall int32
	written   int         // How much of given this try has written.
	stored    *pb.Message // Kept until its blobs have been fetched.
}

func (t *replyText) addDelta(delta *pb.Delta) string {
	if delta.ModelCall != t.modelCall {
		t.modelCall, t.written = delta.ModelCall, 0
	}
	return t.add(delta.Text)
}

// add takes more of the current try, and returns what to give.
func (t *replyText) add(text string) (fresh string) {
	start := t.written
	t.written += len(text)
	repeated := min(len(text), len(t.given)-start)
	if text[:repeated] != string(t.given[start:start+repeated]) {
		t.given = append(t.given[:start], text...)
		return "\n\n" + string(t.given)
	}
	fresh = text[repeated:]
	if t.follows && len(t.given) == 0 && fresh != "" {
		fresh = "\n\n" + fresh
	}
	t.given = append(t.given, text[repeated:]...)
	return fresh
}

// textOf returns a block's text, which it fetches if a blob stands for it.
func (c *Client) textOf(ctx context.Context, sessionID string, block *pb.Block) (string, error) {
	if !isTextBlob(block) {
		return block.GetText(), nil
	}
	data, err := c.Blob(ctx, sessionID, block.GetBlob().BlobId)
	return string(data), err
}

func isTextBlob(block *pb.Block) bool {
	return block.GetBlob().GetMediaType() == "text/plain" && block.GetBlob().DocumentName == nil
}
