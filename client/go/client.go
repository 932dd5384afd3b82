// Package turnwire is the Go SDK for Turnwire, a durable LLM agent loop.
//
// A [Client] starts and follows runs, and serves tools from this process. Its requests and streams
// outlive a broken connection or a restarted server: no event is lost or given twice, and no
// delivery of a tool's call is run twice.
//
// A method that lists yields every item, and fetches pages as it goes. Its filter may be nil. An
// error is the last thing that any iterator yields.
//
// The protocol's messages are in package [turnwire.io/turnwire/gen/turnwirev1].
package turnwire

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// DefaultAddress is where "turnwire serve" listens unless it is told otherwise.
const DefaultAddress = "127.0.0.1:7420"

const closeGrace = 5 * time.Second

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

// A Client is a connection to a Turnwire server. It is safe for concurrent use.
type Client struct {
	settings
	conn      *connections
	admin     pb.AdminServiceClient
	agents    pb.AgentServiceClient
	sessions  pb.SessionServiceClient
	stored    pb.StoredAgentServiceClient
	tools     pb.ToolServiceClient
	users     pb.UserServiceClient
	workflows pb.WorkflowServiceClient
	host      *host
	reached   atomic.Bool // A request has been sent, so a failure is an outage and not a wrong address.

	lifetime context.Context // It ends when the client is closed.
	end      context.CancelFunc

	mu     sync.Mutex
	leases map[string]*lease // By run id.
}

// NewClient returns a client for the server at address. It connects when it is first used. If that
// fails, the request fails at once; after that, the client waits through outages.
func NewClient(address string, options ...Option) (*Client, error) {
	c := &Client{leases: map[string]*lease{}}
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
	conn, err := newConnections(address, c.dial)
	if err != nil {
		return nil, fmt.Errorf("turnwire: %w", err)
	}
	c.conn = conn
	c.admin = pb.NewAdminServiceClient(conn)
	c.agents = pb.NewAgentServiceClient(conn)
	c.sessions = pb.NewSessionServiceClient(conn)
	c.stored = pb.NewStoredAgentServiceClient(conn)
	c.tools = pb.NewToolServiceClient(conn)
	c.users = pb.NewUserServiceClient(conn)
	c.workflows = pb.NewWorkflowServiceClient(conn)
	c.lifetime, c.end = context.WithCancel(context.Background())
	c.host = newHost(c)
	return c, nil
}

// Conn returns the connection, with the client's credentials, for a generated client such as
// turnwirev1.NewAdminServiceClient(client.Conn()). Its calls are not retried.
func (c *Client) Conn() grpc.ClientConnInterface { return c.conn }

// Shutdown takes no more calls for named toolsets, waits until the server has the results of the
// running ones, and closes the client. Runs go on at the server. If ctx ends first, Shutdown hands
// the running calls back, cancels them, and returns ctx's error.
func (c *Client) Shutdown(ctx context.Context) error {
	err := c.host.drain(ctx)
	c.end()
	c.conn.close()
	return err
}

// Close is [Client.Shutdown] with five seconds of grace.
func (c *Client) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	return c.Shutdown(ctx)
}
