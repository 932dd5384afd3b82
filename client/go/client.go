// Package turnwire is the Go SDK for Turnwire, a durable LLM agent loop.
//
// A [Client] starts and follows runs, and serves tools from this process. Its requests and streams
// outlive a broken connection or a restarted server: no event is lost or given twice, and no
// delivery of a tool's call is run twice.
//
// The protocol's messages are in package [turnwire.io/turnwire/gen/turnwirev1].
package turnwire

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// DefaultAddress is where "turnwire serve" listens unless it is told otherwise.
const DefaultAddress = "127.0.0.1:7420"

const (
	closeGrace   = 5 * time.Second
	tokenTimeout = 10 * time.Second
)

// An Option configures a [Client].
type Option func(*settings)

type settings struct {
	reconnectTimeout time.Duration
	logger           *slog.Logger
	token            credentials.PerRPCCredentials
	dial             []grpc.DialOption
}

// WithTLS connects with TLS. A nil config trusts the system's roots.
func WithTLS(config *tls.Config) Option {
	return WithDialOptions(grpc.WithTransportCredentials(credentials.NewTLS(config)))
}

// WithToken sends a bearer token.
func WithToken(token string) Option {
	return func(s *settings) { s.token = fixedToken(token) }
}

// WithTokenFunc sends the bearer token that token returns. It is called for every request and
// every reconnection, so it should cache. Its context ends after ten seconds.
// When a token expires, requests, streams and hosted tools
// go on with a new one. They fail if it gives no good token within the reconnect timeout.
func WithTokenFunc(token func(context.Context) (string, error)) Option {
	return func(s *settings) { s.token = tokenFunc(token) }
}

// WithReconnectTimeout sets how long a request or a stream of events waits through an outage. The
// default is a minute. Hosted tools wait without limit.
func WithReconnectTimeout(timeout time.Duration) Option {
	return func(s *settings) { s.reconnectTimeout = timeout }
}

// WithLogger sets where problems with hosted tools are logged. The default is [slog.Default].
func WithLogger(logger *slog.Logger) Option {
	return func(s *settings) { s.logger = logger }
}

// WithDialOptions adds gRPC options, which take precedence over the SDK's own.
func WithDialOptions(options ...grpc.DialOption) Option {
	return func(s *settings) { s.dial = append(s.dial, options...) }
}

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

// A Client is a connection to a Turnwire server. It is safe for concurrent use.
type Client struct {
	settings
	conn     *grpc.ClientConn
	agents   pb.AgentServiceClient
	sessions pb.SessionServiceClient
	stored   pb.StoredAgentServiceClient
	host     *host
	reached  atomic.Bool // A request has been sent, so a failure is an outage and not a wrong address.

	lifetime context.Context // It ends when the client is closed.
	end      context.CancelFunc

	mu     sync.Mutex
	leases map[string][]*toolset // By run id: the private toolsets that live runs need.
}

// NewClient returns a client for the server at address. It connects when it is first used. If that
// fails, the request fails at once; after that, the client waits through outages.
func NewClient(address string, options ...Option) (*Client, error) {
	c := &Client{leases: map[string][]*toolset{}}
	c.settings = settings{
		reconnectTimeout: time.Minute,
		logger:           slog.Default(),
		dial: []grpc.DialOption{
			grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 10 * time.Second}),
			grpc.WithConnectParams(grpc.ConnectParams{
				Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 2, Jitter: 0.2, MaxDelay: time.Second},
				MinConnectTimeout: 5 * time.Second,
			}),
			grpc.WithStatsHandler(observer{&c.reached}),
		},
	}
	for _, option := range options {
		option(&c.settings)
	}
	if c.token != nil {
		c.dial = append(c.dial, grpc.WithPerRPCCredentials(c.token))
	}
	conn, err := grpc.NewClient(address, c.dial...)
	if err != nil {
		return nil, fmt.Errorf("turnwire: %w", err)
	}
	c.conn = conn
	c.agents = pb.NewAgentServiceClient(conn)
	c.sessions = pb.NewSessionServiceClient(conn)
	c.stored = pb.NewStoredAgentServiceClient(conn)
	c.lifetime, c.end = context.WithCancel(context.Background())
	c.host = newHost(c)
	return c, nil
}

// Conn returns the connection, with the client's credentials, for the RPCs that have no method
// here: turnwirev1.NewAdminServiceClient(client.Conn()). Such calls are not retried.
func (c *Client) Conn() grpc.ClientConnInterface { return c.conn }

// Shutdown takes no more calls for named toolsets, waits until the server has the results of the
// running ones, and closes the client. Runs go on at the server. If ctx ends first, Shutdown hands
// the running calls back, cancels them, and returns ctx's error.
func (c *Client) Shutdown(ctx context.Context) error {
	err := c.host.drain(ctx)
	c.end()
	_ = c.conn.Close() // It fails only if it is closed already.
	return err
}

// Close is [Client.Shutdown] with five seconds of grace.
func (c *Client) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	return c.Shutdown(ctx)
}

// Send sends any command, and returns once it is on disk. It takes effect once, however often it
// has to be sent.
func (c *Client) Send(ctx context.Context, command *pb.Command) (*pb.Ack, error) {
	command = proto.CloneOf(command)
	if command.RequestId == "" {
		command.RequestId = rand.Text()
	}
	response, err := unary(ctx, c, c.agents.Send, &pb.SendRequest{Kind: &pb.SendRequest_Command{Command: command}})
	return response.GetAck(), err
}

// Approve lets a call run. To name the approver or change the arguments, use [Client.Send].
func (c *Client) Approve(ctx context.Context, approvalID string) error {
	return c.decide(ctx, &pb.Decide{ApprovalId: approvalID, Approve: true})
}

// Deny refuses a call. The model sees the reason.
func (c *Client) Deny(ctx context.Context, approvalID, reason string) error {
	return c.decide(ctx, &pb.Decide{ApprovalId: approvalID, Reason: reason})
}

func (c *Client) decide(ctx context.Context, decision *pb.Decide) error {
	_, err := c.Send(ctx, &pb.Command{Kind: &pb.Command_Decide{Decide: decision}})
	return err
}

// Resolve supplies the result of a call that was deferred or has an unknown outcome. The result is
// anything that [Func.Run] may return. It also answers a pending call's Question, which a
// [pb.ToolOutput] with IsError declines.
func (c *Client) Resolve(ctx context.Context, sessionID, callID string, result any) error {
	output, err := encodeOutput(result)
	if err != nil {
		return fmt.Errorf("turnwire: the result of %s: %w", callID, err)
	}
	_, err = c.Send(ctx, &pb.Command{Kind: &pb.Command_ResolveCall{ResolveCall: &pb.ResolveCall{
		SessionId:   sessionID,
		CallId:      callID,
		Content:     output.Content,
		DetailsJson: output.DetailsJson,
		IsError:     output.IsError,
	}}})
	return err
}

// SetCredential stores the token that this user's calls to a per_user MCP server carry. Nothing
// reads it back.
func (c *Client) SetCredential(ctx context.Context, userKey, server, token string) error {
	request := &pb.SetCredentialRequest{UserKey: userKey, Server: server, Token: token}
	_, err := unary(ctx, c, pb.NewUserServiceClient(c.conn).SetCredential, request)
	return err
}

// DeleteCredential deletes the user's token or sign-in for that server, if there is one.
func (c *Client) DeleteCredential(ctx context.Context, userKey, server string) error {
	request := &pb.DeleteCredentialRequest{UserKey: userKey, Server: server}
	_, err := unary(ctx, c, pb.NewUserServiceClient(c.conn).DeleteCredential, request)
	return err
}

// Blob fetches the content that a blob block stands in for.
func (c *Client) Blob(ctx context.Context, sessionID, blobID string) ([]byte, error) {
	return retry(ctx, c, func() ([]byte, error) {
		stream, err := c.sessions.GetBlob(ctx, &pb.GetBlobRequest{SessionId: sessionID, BlobId: blobID})
		if err != nil {
			return nil, err
		}
		var data []byte
		for {
			piece, err := stream.Recv()
			if err == io.EOF {
				return data, nil
			}
			if err != nil {
				return nil, err
			}
			data = append(data, piece.Data...)
		}
	})
}

// Messages yields all of a session's messages, oldest first. An error is the last thing yielded.
func (c *Client) Messages(ctx context.Context, sessionID string) iter.Seq2[*pb.Message, error] {
	return paged(func(token string) ([]*pb.Message, string, error) {
		page, err := unary(ctx, c, c.sessions.ListMessages, &pb.ListMessagesRequest{SessionId: sessionID, PageToken: token})
		return page.GetMessages(), page.GetNextPageToken(), err
	})
}

// Effects yields the calls that changed something, or may have, newest first. toolName may be "" for
// every tool. key, if given, has a value for each of [Func.OncePer]. An error is the last thing yielded.
func (c *Client) Effects(ctx context.Context, toolName string, key ...string) iter.Seq2[*pb.Effect, error] {
	list := pb.NewToolServiceClient(c.conn).ListEffects
	return paged(func(token string) ([]*pb.Effect, string, error) {
		if isEmpty(key) { // On the wire that is no filter, and every other order's effects would pass for this one's.
			return nil, "", errors.New("turnwire: the key must have a value for each path of OncePer")
		}
		page, err := unary(ctx, c, list, &pb.ListEffectsRequest{ToolName: toolName, Key: key, PageToken: token})
		return page.GetEffects(), page.GetNextPageToken(), err
	})
}

// Runs yields the runs that fit a filter, which may be nil, newest first. An error is the last thing yielded.
func (c *Client) Runs(ctx context.Context, filter *pb.ListRunsRequest) iter.Seq2[*pb.RunInfo, error] {
	return paged(func(token string) ([]*pb.RunInfo, string, error) {
		if isEmpty(filter.GetStopReasons()) { // On the wire, no reasons means all of them.
			return nil, "", nil
		}
		request := &pb.ListRunsRequest{}
		proto.Merge(request, filter)
		request.PageToken = token
		page, err := unary(ctx, c, c.agents.ListRuns, request)
		return page.GetRuns(), page.GetNextPageToken(), err
	})
}

// RateRun keeps a score from -1 to 1 with a run that has ended, in place of any earlier one.
func (c *Client) RateRun(ctx context.Context, runID string, score float64, comment string) error {
	request := &pb.RateRunRequest{RequestId: rand.Text(), RunId: runID, Score: &score, Comment: comment}
	_, err := unary(ctx, c, c.agents.RateRun, request)
	return err
}

func paged[T any](fetch func(token string) (items []*T, next string, err error)) iter.Seq2[*T, error] {
	return func(yield func(*T, error) bool) {
		for token := ""; ; {
			items, next, err := fetch(token)
			if err != nil {
				yield(nil, err)
				return
			}
			for _, item := range items {
				if !yield(item, nil) {
					return
				}
			}
			if token = next; token == "" {
				return
			}
		}
	}
}
