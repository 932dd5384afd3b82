// Payer hosts a refund tool for each of Go's usual clients: payer SERVER BANK.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/stripe/stripe-go/v85"

	"turnwire.io/turnwire"
)

type refund struct {
	Charge    string `json:"charge"`
	TimeoutMS int    `json:"timeout_ms"`
}

func (r refund) client() *http.Client {
	return &http.Client{Timeout: time.Duration(r.TimeoutMS) * time.Millisecond}
}

var server, bank = os.Args[1], os.Args[2]

func withStripe(ctx context.Context, _ *turnwire.Call, r refund) (any, error) {
	backends := stripe.NewBackendsWithConfig(&stripe.BackendConfig{URL: &bank, HTTPClient: r.client(), EnableTelemetry: new(false)})
	client := stripe.NewClient("sk_test_made_up", stripe.WithBackends(backends))
	made, err := client.V1Refunds.Create(ctx, &stripe.RefundCreateParams{Charge: &r.Charge})
	if err != nil {
		return nil, fmt.Errorf("refunding: %w", err)
	}
	return made.ID, nil
}

func withNetHTTP(ctx context.Context, call *turnwire.Call, r refund) (any, error) {
	form := strings.NewReader(url.Values{"charge": {r.Charge}}.Encode())
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, bank+"/v1/refunds", form)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Idempotency-Key", call.CallId)
	response, err := r.client().Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the bank answered %s", response.Status)
	}
	body, err := io.ReadAll(response.Body)
	return string(body), err
}

func main() {
	client, err := turnwire.NewClient(server)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	tools := []turnwire.Tool{
		turnwire.Func[refund]{Name: "with_stripe", Run: withStripe},
		turnwire.Func[refund]{Name: "with_net_http", Run: withNetHTTP},
	}
	if _, err := client.Host(context.Background(), turnwire.Toolset{Name: "shop", Tools: tools}); err != nil {
		log.Fatal(err)
	}
	fmt.Println("hosting")
	io.Copy(io.Discard, os.Stdin)
}
