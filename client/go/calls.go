package turnwire

import (
	"cmp"
	"context"
	"io"
	"iter"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// unary calls a method that is safe to repeat.
func unary[Request, Response any](
	ctx context.Context, c *Client, method func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (Response, error) {
	return retry(ctx, c, func() (Response, error) { return method(ctx, request) })
}

// unaryOnce calls a method that has no request id. It tries again only if the server did nothing.
func unaryOnce[Request, Response any](
	ctx context.Context, c *Client, method func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (Response, error) {
	return retry(ctx, c, func() (Response, error) {
		var sentTo peer.Peer
		response, err := method(ctx, request, grpc.Peer(&sentTo))
		if err != nil && sentTo.Addr != nil && !fromRPC(err).turnedAway() {
			err = unrepeatable{err}
		}
		return response, err
	})
}

// turnedAway reports whether the server asked for the request later or with a new token, and did nothing.
func (e *Error) turnedAway() bool {
	return e.RetryAfter > 0 || e.Reason == "TOKEN_EXPIRED" && e.Field != ""
}

// copyOf returns a message that is safe to change, and an empty one for nil.
func copyOf[M proto.Message](message M) M {
	copied := message.ProtoReflect().New().Interface().(M)
	proto.Merge(copied, message)
	return copied
}

type page interface{ GetNextPageToken() string }

// pages yields each answer of a method that takes a page_token. first may be nil.
func pages[Request proto.Message, Page page](
	ctx context.Context, c *Client, method func(context.Context, Request, ...grpc.CallOption) (Page, error), first Request,
) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		request := copyOf(first)
		token := request.ProtoReflect().Descriptor().Fields().ByName("page_token")
		for {
			answer, err := unary(ctx, c, method, request)
			if !yield(answer, err) || answer.GetNextPageToken() == "" {
				return
			}
			request.ProtoReflect().Set(token, protoreflect.ValueOfString(answer.GetNextPageToken()))
		}
	}
}

// items yields what each page holds.
func items[Page, Item any](pages iter.Seq2[Page, error], of func(Page) []*Item) iter.Seq2[*Item, error] {
	return func(yield func(*Item, error) bool) {
		for page, err := range pages {
			if err != nil {
				yield(nil, err)
				return
			}
			for _, item := range of(page) {
				if !yield(item, nil) {
					return
				}
			}
		}
	}
}

// collect returns what came before any error.
func collect[Item any](items iter.Seq2[Item, error]) (all []Item, _ error) {
	for item, err := range items {
		if err != nil {
			return all, err
		}
		all = append(all, item)
	}
	return all, nil
}

// readOnce yields the frames of a stream that ends by itself. Once it is open, a break is an error.
func readOnce[Request, Frame any](
	ctx context.Context, c *Client,
	method func(context.Context, Request, ...grpc.CallOption) (grpc.ServerStreamingClient[Frame], error), request Request,
) iter.Seq2[*Frame, error] {
	return func(yield func(*Frame, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := unary(ctx, c, method, request)
		if err != nil {
			yield(nil, err)
			return
		}
		for {
			frame, err := stream.Recv()
			if err != nil && err != io.EOF {
				yield(nil, cmp.Or[error](c.stopped(ctx), fromRPC(err)))
			}
			if err != nil || !yield(frame, nil) {
				return
			}
		}
	}
}

// readAll returns the frames of a stream that ends by itself. After a break, it reads from the start.
func readAll[Request, Frame any](
	ctx context.Context, c *Client,
	method func(context.Context, Request, ...grpc.CallOption) (grpc.ServerStreamingClient[Frame], error), request Request,
) ([]*Frame, error) {
	return retry(ctx, c, func() (frames []*Frame, _ error) {
		stream, err := method(ctx, request)
		for err == nil {
			var frame *Frame
			if frame, err = stream.Recv(); err == io.EOF {
				return frames, nil
			}
			frames = append(frames, frame)
		}
		return nil, err
	})
}
