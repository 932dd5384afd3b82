package turnwire

import (
	"strings"
	"testing"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

func TestAReplyThatIsBegunAgainIsNotGivenTwice(t *testing.T) {
	for want, tries := range map[string][]string{
		"It has shipped.":       {"It |has", "It h|as ship|ped."},
		"It has\n\nIt is late.": {"It |has", "It |is| late."},
		"It has shipped":        {"It has shipped", "It |has"},
		"가나\n\n가낙\n\nNo. 가낙":    {"가나", "가|낙", "No.| 가낙"},
	} {
		var reply replyText
		got := ""
		for call, try := range tries {
			for text := range strings.SplitSeq(try, "|") {
				got += reply.addDelta(&pb.Delta{ModelCall: int32(call + 1), Text: text})
			}
		}
		if got != want {
			t.Errorf("the text of %q = %q, want %q", tries, got, want)
		}
	}
}
