// Refund starts a run that can refund an order, and asks you before it pays.
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"sync"
	"time"

	"turnwire.io/turnwire"
)

const brokenOrder int64 = 9007199254740993

type refund struct {
	OrderID int64  `json:"order_id"`
	Note    string `json:"note" jsonschema:"why the customer gets the money back"`
}

// payments stands in for a bank, which pays once for each idempotency key.
var payments sync.Map

var refundTool = turnwire.Func[refund]{
	Name:        "refund",
	Description: "Refund an order.",
	Tier:        turnwire.AlwaysConfirm,
	OncePer:     []string{"order_id"},
	OnceWithin:  time.Minute, // Only so that you can run this again.
	Preview: func(_ context.Context, _ *turnwire.Call, r refund) (string, error) {
		return fmt.Sprintf("Refund order %d in full.", r.OrderID), nil
	},
	Run: func(_ context.Context, call *turnwire.Call, r refund) (any, error) {
		if r.OrderID != brokenOrder {
			return nil, turnwire.ToolError("There is no such order.")
		}
		payment, _ := payments.LoadOrStore(call.CallId, r)
		return payment, nil
	},
	Reconcile: func(_ context.Context, call *turnwire.Call, _ refund) (any, error) {
		payment, _ := payments.Load(call.CallId)
		return payment, nil // A nil payment says "not found".
	},
}

func main() {
	log.SetFlags(0)
	address := flag.String("server", turnwire.DefaultAddress, "the server's address")
	model := flag.String("model", "", "provider:name; the default is the server's")
	flag.Parse()
	if err := converse(*address, *model); err != nil {
		log.Fatal("error: ", printable(err.Error()))
	}
}

func converse(address, model string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	context.AfterFunc(ctx, stop) // A second interrupt ends the program, even at a question.
	client, err := turnwire.NewClient(address)
	if err != nil {
		return err
	}
	defer client.Close()

	run, err := client.Run(ctx, turnwire.Request{
		Input:      fmt.Sprintf("Refund order %d, which arrived broken.", brokenOrder),
		Model:      model,
		Tools:      []turnwire.Tool{refundTool},
		OnApproval: askAPerson,
	})
	if err != nil {
		return err
	}
	for text, err := range run.Text(ctx) {
		if err != nil {
			return err
		}
		fmt.Print(printable(text))
	}
	result, err := run.Result(ctx)
	if err != nil {
		return err
	}
	fmt.Printf("\n[%s steps=%d tools_ok=%d]\n", result.StopReason, result.Receipt.Steps, result.Receipt.Tools.GetOk())
	return result.Err()
}

var keyboard = bufio.NewScanner(os.Stdin)

func askAPerson(_ context.Context, a *turnwire.Approval) (turnwire.Decision, error) {
	question := fmt.Sprintf("\n%s\n%s %s\nAsked because %s.\nApprove? [y/N] ", a.Preview, a.ToolName, a.ArgumentsJson, a.Reason)
	fmt.Print(printable(question))
	if keyboard.Scan() && strings.EqualFold(strings.TrimSpace(keyboard.Text()), "y") {
		return turnwire.Approve(), nil
	}
	return turnwire.Deny("The operator said no."), nil
}

var controls = regexp.MustCompile(`[^\P{Cc}\n\t]`)

// printable removes the control characters with which a model could drive the terminal.
func printable(text string) string { return controls.ReplaceAllString(text, "") }
