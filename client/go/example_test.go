package turnwire_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"turnwire.io/turnwire"
)

// A process that serves a toolset to any run until it is told to stop, and then finishes its calls.
func ExampleClient_Host() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	client, err := turnwire.NewClient(turnwire.DefaultAddress)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	type order struct {
		ID int64 `json:"id"`
	}
	track := turnwire.Func[order]{
		Name: "track",
		Tier: turnwire.ReadOnly,
		Run: func(_ context.Context, _ *turnwire.Call, o order) (any, error) {
			return fmt.Sprintf("Order %d has shipped.", o.ID), nil
		},
	}
	shop, err := client.Host(ctx, turnwire.Toolset{Name: "shop", Tools: []turnwire.Tool{track}})
	if err != nil {
		log.Fatal(err)
	}
	log.Print(shop.Wait(ctx))
}
