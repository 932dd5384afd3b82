package turnwire

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/url"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A ToolError is returned by a tool that is certain that it did nothing. The model sees its text,
// and may try again. After any other error, or a panic, the call is in doubt: it may have taken
// effect. So is a call that wraps a ToolError, which may be about one step of several.
type ToolError string

func (e ToolError) Error() string { return string(e) }

// ErrOutcomeUnknown is returned or wrapped by a tool that cannot tell whether it took effect. The
// model then cannot call the tool again without approval. Errors for which [Func.UnknownOn] is true
// have the same effect.
var ErrOutcomeUnknown = errors.New("the outcome is unknown")

// Unanswered reports whether err's tree holds a timeout, a cancellation, a lost connection, or an
// HTTP status of 408 or 500 and up. A failure to connect does not count.
func Unanswered(err error) bool {
	switch err {
	case io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.EPIPE, context.Canceled:
		return true
	case nil:
		return false
	}
	// An error with a status of success is about an answer that could not be read.
	if code := httpStatus(err); code/100 == 2 || code == 408 || code/100 == 5 {
		return true
	}
	switch e := err.(type) {
	case *url.Error:
		// net/http has many unexported errors for a broken connection.
		return e.Op != "parse" && !neverConnected(e)
	case *net.OpError, *net.DNSError:
		return !neverConnected(e)
	case interface{ GRPCStatus() *status.Status }:
		s := e.GRPCStatus()
		broke := s.Code() == codes.DeadlineExceeded || s.Code() == codes.Unavailable || s.Code() == codes.Canceled
		return broke && !strings.Contains(s.Message(), "Error while dialing")
	case interface{ Unwrap() []error }:
		return slices.ContainsFunc(e.Unwrap(), Unanswered)
	}
	if e, ok := err.(interface{ Timeout() bool }); ok && e.Timeout() && !neverConnected(err) {
		return true
	}
	return Unanswered(errors.Unwrap(err))
}

// Stripe has only words for an answer that it cannot read, such as a proxy's page about a 504.
var unreadByStripe = regexp.MustCompile(`^Couldn't deserialize JSON \(response status: (\d+)`)

// httpStatus finds it by name, so that the SDK imports no library. It returns 0 if there is none.
func httpStatus(err error) int {
	switch e := err.(type) {
	case interface{ HTTPStatusCode() int }:
		return e.HTTPStatusCode()
	case interface{ StatusCode() int }:
		return e.StatusCode()
	}
	if value := reflect.Indirect(reflect.ValueOf(err)); value.Kind() == reflect.Struct {
		for _, name := range []string{"HTTPStatusCode", "StatusCode"} {
			if field, ok := value.Type().FieldByName(name); ok {
				if code, err := value.FieldByIndexErr(field.Index); err == nil && code.CanInt() {
					return int(code.Int())
				}
			}
		}
	}
	if found := unreadByStripe.FindStringSubmatch(err.Error()); found != nil {
		code, _ := strconv.Atoi(found[1])
		return code
	}
	return 0
}

func neverConnected(err error) bool {
	if e, ok := errors.AsType[*net.OpError](err); ok {
		return e.Op == "dial" || e.Op == "proxyconnect"
	}
	_, noAddress := errors.AsType[*net.DNSError](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	return noAddress || untrusted
}
