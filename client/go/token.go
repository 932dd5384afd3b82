package turnwire

import (
	"context"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const tokenTimeout = 10 * time.Second

type fixedToken string

func (t fixedToken) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	token := strings.TrimSpace(string(t))
	if token == "" || strings.ContainsFunc(token, func(r rune) bool { return r < ' ' || r > '~' }) {
		return nil, status.Error(codes.Unauthenticated, "the token must be printable ASCII, and not empty")
	}
	return map[string]string{"authorization": "Bearer " + token}, nil
}

func (fixedToken) RequireTransportSecurity() bool { return false }

type tokenFunc func(context.Context) (string, error)

func (f tokenFunc) GetRequestMetadata(ctx context.Context, _ ...string) (metadata map[string]string, err error) {
	ctx, cancel := context.WithTimeout(ctx, tokenTimeout)
	defer cancel()
	token, err := f(ctx)
	if err == nil {
		metadata, err = fixedToken(token).GetRequestMetadata(ctx)
	}
	if err != nil {
		message := "the token function failed: " + status.Convert(err).Message()
		return nil, &Error{Code: codes.Unavailable, Reason: "TOKEN_FAILED", Message: message}
	}
	return metadata, nil
}

func (tokenFunc) RequireTransportSecurity() bool { return false }
