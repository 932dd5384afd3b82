package turnwire

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
)

// An attempt that lasted this long was working, as when a proxy cuts a long wait.
const workingAfter = time.Second

// unrepeatable marks the failure of an attempt that may have taken effect, and must not do so twice.
type unrepeatable struct{ error }

func (u unrepeatable) Unwrap() error { return u.error }

// An outage paces the attempts of one request or stream.
type outage struct {
	client   *Client
	patience time.Duration
	failures int
	since    time.Time // The first failure.
	lastTry  time.Time

	tokenFailures int
	tokenSince    time.Time
}

// wait sleeps until the next attempt is due, or returns the error to report instead.
func (o *outage) wait(ctx context.Context, cause error) error {
	if err := o.client.stopped(ctx); err != nil {
		return err
	}
	err := fromRPC(cause)
	if _, final := cause.(unrepeatable); final {
		return err
	}
	if _, renews := o.client.token.(tokenFunc); renews && (err.Reason == "TOKEN_EXPIRED" || err.Reason == "TOKEN_FAILED") {
		return o.waitForToken(ctx, err)
	}
	o.tokenFailures = 0
	if !err.retriable() {
		return err
	}
	if o.failures == 0 || err.Reason == "" && time.Since(o.lastTry) > workingAfter {
		o.failures = 0
		o.since = time.Now()
	}
	if !o.client.reached.Load() || time.Since(o.since)+err.RetryAfter >= o.patience {
		if err.Reason == "" {
			err.Message = fmt.Sprintf("cannot reach a server at %s: %s", o.client.conn.address, err.Message)
		}
		return err
	}
	delay := max(err.RetryAfter, 25*time.Millisecond<<min(o.failures, 4))
	o.failures++
	return o.sleep(ctx, delay)
}

// stopped returns why the caller no longer wants an answer, or nil.
func (c *Client) stopped(ctx context.Context) error {
	if c.lifetime.Err() != nil {
		return ErrClosed
	}
	return ctx.Err()
}

// waitForToken gives up on a function that has no good token even for a host, whose owner must hear of that.
func (o *outage) waitForToken(ctx context.Context, err *Error) error {
	if err.Reason == "TOKEN_EXPIRED" && err.Field == "" { // The token was good when the request began.
		o.failures, o.tokenFailures = 0, 0
	}
	if o.tokenFailures == 0 {
		o.tokenSince = time.Now()
	}
	if !o.client.reached.Load() || o.tokenFailures > 0 && time.Since(o.tokenSince) >= o.client.reconnectTimeout {
		return err
	}
	delay := 25 * time.Millisecond << min(o.tokenFailures, 6)
	o.tokenFailures++
	return o.sleep(ctx, delay)
}

func (o *outage) sleep(ctx context.Context, delay time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-o.client.lifetime.Done():
		return ErrClosed
	case <-time.After(delay + rand.N(delay/2)):
	}
	o.lastTry = time.Now()
	return nil
}

// retriable reports whether the same request may yet succeed. Proxies report a broken connection
// under many codes, but only the server gives a reason.
func (e *Error) retriable() bool {
	switch e.Code {
	case codes.Unavailable:
		return true
	case codes.Canceled, codes.Internal, codes.Unknown, codes.DeadlineExceeded:
		// gRPC tells of a request that it cannot encode, such as invalid UTF-8, only in words.
		return e.Reason == "" && !strings.Contains(e.Message, "error while marshaling")
	default:
		return e.RetryAfter > 0
	}
}

// retry makes attempts until one succeeds or ends with io.EOF, or the client gives up.
func retry[T any](ctx context.Context, c *Client, attempt func() (T, error)) (T, error) {
	o := outage{client: c, patience: c.reconnectTimeout}
	for {
		value, err := attempt()
		if err == nil || err == io.EOF {
			return value, err
		}
		if err := o.wait(ctx, err); err != nil {
			return value, err
		}
	}
}

// needing waits on a run, and fails with the cause as soon as something that the run needs does.
func needing[T any](ctx, needed context.Context, wait func(context.Context) (T, error)) (T, error) {
	if needed.Done() == nil {
		return wait(ctx)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(needed, cancel)()
	value, err := wait(ctx)
	if errors.Is(err, context.Canceled) && needed.Err() != nil {
		err = context.Cause(needed)
	}
	return value, err
}
