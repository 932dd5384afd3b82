package turnwire

import (
	"fmt"
	"strings"
	"testing"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

func TestAnApproverIsNotShownAnotherAmountThanTheTool(t *testing.T) {
	var payment struct{ Cents int }
	read := func(arguments string) error {
		return (&Approval{Approval: &pb.Approval{ArgumentsJson: arguments}}).Arguments(&payment)
	}
	if err := read(`{"cents": 5, "fee": {"Cents": 1}}`); err != nil || payment.Cents != 5 {
		t.Errorf("got %d and %v, want 5", payment.Cents, err)
	}
	for _, twins := range []string{`{"cents": 99999, "Cents": 1}`, `{"items": [{"cents": 99999, "cent\u017f": 1}]}`} {
		if err := read(twins); err == nil || !strings.Contains(err.Error(), "differ only in case") {
			t.Errorf("%s gave %v", twins, err)
		}
	}
}

func TestAnAbsentAmountDoesNotPassForZero(t *testing.T) {
	type amount struct {
		Cents int `json:"cents,omitempty"`
	}
	type payment struct {
		amount
		Fees []amount `json:"fees"`
		Tip  *amount  `json:"tip"`
		Own  int      `json:"-"`
	}
	for arguments, want := range map[string]string{
		`{"cents": 0}`: "<nil>",
		`{"CENTS": 5, "tip": null, "fees": [{"cents": 1}]}`: "<nil>",
		`{}`:                         "arguments.cents is absent",
		`{"cents": null}`:            "arguments.cents is absent",
		`{"cents": 5, "tip": {}}`:    "arguments.tip.cents is absent",
		`{"cents": 5, "fees": [{}]}`: "arguments.fees.0.cents is absent",
	} {
		err := (&Approval{Approval: &pb.Approval{ArgumentsJson: arguments}}).Arguments(&payment{})
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s gave %v, want %s", arguments, err, want)
		}
	}
}
