package turnwire

import (
	"errors"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// ErrClosed is returned by a client that has been closed.
var ErrClosed = errors.New("turnwire: the client is closed")

// An Error is a request that the server refused, or that did not reach it. A run that fails gives
// one only from [Result.Err].
type Error struct {
	Code       codes.Code
	Message    string        // For people.
	Reason     string        // A constant such as "RUN_ENDED". Empty if the error is the transport's.
	Field      string        // The field at fault, if one is.
	RetryAfter time.Duration // When the server may grant the same request, if it said so.
}

func (e *Error) Error() string { return "turnwire: " + e.Message }

// GRPCStatus lets [status.Code] read the error.
func (e *Error) GRPCStatus() *status.Status { return status.New(e.Code, e.Message) }

// Reason returns the Reason of the [Error] in err's tree, or "" if there is none.
func Reason(err error) string {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Reason
	}
	return ""
}

func fromRPC(err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	s := status.Convert(err)
	e := &Error{Code: s.Code(), Message: s.Message()}
	for _, detail := range s.Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			e.Reason = detail.Reason
			e.Field = detail.Metadata["field"]
		case *errdetails.RetryInfo:
			e.RetryAfter = detail.RetryDelay.AsDuration()
		}
	}
	return e
}

func fromRefusal(r *pb.Refusal) *Error {
	return &Error{Code: codes.Code(r.Code), Message: r.Message, Reason: r.Reason, Field: r.Field}
}
