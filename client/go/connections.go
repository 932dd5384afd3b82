package turnwire

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// Balancers limit the streams of one connection, often to 100, and gRPC queues what is over the limit.
const longCallsPerConnection = 64

// The unary calls that can wait on a person, a model or a tool.
var longUnaryMethods = []string{
	pb.AgentService_Ask_FullMethodName,
	pb.ToolService_Invoke_FullMethodName,
	pb.SessionService_CompactSession_FullMethodName,
	pb.UserService_EraseUser_FullMethodName,
}

// connections routes each call so that none queues behind long-lived ones. A connection is made
// when it is first used, and gRPC drops one that stays idle.
type connections struct {
	address string
	options []grpc.DialOption
	quick   *grpc.ClientConn
	host    *grpc.ClientConn

	mu     sync.Mutex
	long   []*longConnection
	closed bool
}

type longConnection struct {
	*grpc.ClientConn
	calls atomic.Int32
}

func newConnections(address string, options []grpc.DialOption) (_ *connections, err error) {
	c := &connections{address: address, options: options}
	if c.quick, err = grpc.NewClient(address, options...); err != nil {
		return nil, err
	}
	c.host, err = grpc.NewClient(address, options...)
	return c, err
}

func (c *connections) Invoke(ctx context.Context, method string, request, response any, options ...grpc.CallOption) error {
	if !slices.Contains(longUnaryMethods, method) {
		return c.quick.Invoke(ctx, method, request, response, options...)
	}
	conn, release, err := c.reserve()
	if err != nil {
		return err
	}
	defer release()
	return conn.Invoke(ctx, method, request, response, options...)
}

func (c *connections) NewStream(
	ctx context.Context, description *grpc.StreamDesc, method string, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	if method == pb.ToolService_Host_FullMethodName {
		return c.host.NewStream(ctx, description, method, options...)
	}
	conn, release, err := c.reserve()
	if err != nil {
		return nil, err
	}
	options = append(slices.Clip(options), grpc.OnFinish(func(error) { release() }))
	stream, err := conn.NewStream(ctx, description, method, options...)
	if err != nil {
		release()
	}
	return stream, err
}

// reserve finds room for a long-lived call. release may be called more than once.
func (c *connections) reserve() (_ *grpc.ClientConn, release func(), _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, nil, ErrClosed
	}
	index := slices.IndexFunc(c.long, func(each *longConnection) bool { return each.calls.Load() < longCallsPerConnection })
	if index < 0 {
		conn, err := grpc.NewClient(c.address, c.options...)
		if err != nil {
			return nil, nil, err
		}
		index = len(c.long)
		c.long = append(c.long, &longConnection{ClientConn: conn})
	}
	chosen := c.long[index]
	chosen.calls.Add(1)
	return chosen.ClientConn, sync.OnceFunc(func() { chosen.calls.Add(-1) }), nil
}

// close ignores gRPC's errors, which say only that a connection is closed already.
func (c *connections) close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	_ = c.quick.Close()
	_ = c.host.Close()
	for _, conn := range c.long {
		_ = conn.Close()
	}
}
