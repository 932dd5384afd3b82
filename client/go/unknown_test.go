package turnwire_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"turnwire.io/turnwire"
)

type bankError struct{ StatusCode int }

func (e *bankError) Error() string { return http.StatusText(e.StatusCode) }

func TestUnanswered(t *testing.T) {
	bank := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/hangs":
			<-r.Context().Done()
		case "/hangs-up":
			panic(http.ErrAbortHandler)
		case "/cuts-its-reply":
			w.Header().Set("Content-Length", "10")
		}
	}))
	defer bank.Close()
	gone := httptest.NewServer(nil)
	gone.Close()
	pay := func(url string, timeout time.Duration) error {
		response, err := (&http.Client{Timeout: timeout}).Post(url, "text/plain", nil)
		if err == nil {
			defer response.Body.Close()
			_, err = io.ReadAll(response.Body)
		}
		return fmt.Errorf("paying: %w", err)
	}
	_, noFile := os.Open(t.TempDir() + "/ledger")

	for name, test := range map[string]struct {
		err  error
		want bool
	}{
		"hangs":          {pay(bank.URL+"/hangs", 300*time.Millisecond), true},
		"hangs up":       {pay(bank.URL+"/hangs-up", 0), true},
		"cuts its reply": {pay(bank.URL+"/cuts-its-reply", 0), true},
		"refuses":        {pay(gone.URL, 0), false},
		"one of two":     {errors.Join(pay(gone.URL, 0), pay(bank.URL+"/hangs-up", 0)), true},
		"cancelled":      {fmt.Errorf("paying: %w", context.Canceled), true},
		"status 408":     {fmt.Errorf("paying: %w", &bankError{408}), true},
		"status 503":     {&bankError{503}, true},
		"status 402":     {&bankError{402}, false},
		"missing file":   {noFile, false},
		"declined":       {errors.New("the card has expired"), false},
	} {
		if got := turnwire.Unanswered(test.err); got != test.want {
			t.Errorf("%s: Unanswered(%v) = %v, want %v", name, test.err, got, test.want)
		}
	}
}
