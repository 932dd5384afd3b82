package turnwire

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/url"
	"slices"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// ErrOutcomeUnknown is returned or wrapped by a tool that cannot tell whether it took effect. The
// model then cannot call the tool again without approval. Errors for which [Func.UnknownOn] is true
// have the same effect.
var ErrOutcomeUnknown = errors.New("the outcome is unknown")

// Unanswered reports whether err's tree holds a timeout or a lost connection, after a request could
// have been sent. A failure to connect does not count.
func Unanswered(err error) bool {
	switch err {
	case io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.EPIPE:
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
		broke := s.Code() == codes.DeadlineExceeded || s.Code() == codes.Unavailable
		return broke && !strings.Contains(s.Message(), "Error while dialing")
	case interface{ Unwrap() []error }:
		return slices.ContainsFunc(e.Unwrap(), Unanswered)
	case nil:
		return false
	}
	if e, ok := err.(interface{ Timeout() bool }); ok && e.Timeout() && !neverConnected(err) {
		return true
	}
	return Unanswered(errors.Unwrap(err))
}

func neverConnected(err error) bool {
	if e, ok := errors.AsType[*net.OpError](err); ok {
		return e.Op == "dial" || e.Op == "proxyconnect"
	}
	_, noAddress := errors.AsType[*net.DNSError](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	return noAddress || untrusted
}
