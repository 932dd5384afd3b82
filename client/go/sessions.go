package turnwire

import (
	"context"
	"crypto/rand"
	"iter"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// GetSession finds a session by its id, or by its key and the user key that it was started with.
func (c *Client) GetSession(ctx context.Context, request *pb.GetSessionRequest) (*pb.Session, error) {
	answer, err := unary(ctx, c, c.sessions.GetSession, request)
	return answer.GetSession(), err
}

// ListSessions yields sessions, newest first.
func (c *Client) ListSessions(ctx context.Context, filter *pb.ListSessionsRequest) iter.Seq2[*pb.Session, error] {
	return items(pages(ctx, c, c.sessions.ListSessions, filter), (*pb.ListSessionsResponse).GetSessions)
}

// Messages yields a session's messages, oldest first. One run's are in its [Result].
func (c *Client) Messages(ctx context.Context, sessionID string) iter.Seq2[*pb.Message, error] {
	return c.messages(ctx, &pb.ListMessagesRequest{SessionId: sessionID})
}

func (c *Client) messages(ctx context.Context, filter *pb.ListMessagesRequest) iter.Seq2[*pb.Message, error] {
	return items(pages(ctx, c, c.sessions.ListMessages, filter), (*pb.ListMessagesResponse).GetMessages)
}

// SearchSessions yields the messages that hold every word of a query, in sessions with exactly its
// user key, or in all.
func (c *Client) SearchSessions(ctx context.Context, request *pb.SearchSessionsRequest) iter.Seq2[*pb.SearchHit, error] {
	return items(pages(ctx, c, c.sessions.SearchSessions, request), (*pb.SearchSessionsResponse).GetHits)
}

// ForkSession copies a session. It fails if it is cut off after it was sent.
func (c *Client) ForkSession(ctx context.Context, request *pb.ForkSessionRequest) (*pb.Session, error) {
	answer, err := unaryOnce(ctx, c, c.sessions.ForkSession, request)
	return answer.GetSession(), err
}

// CompactSession shortens what the model sees of an idle session. A nil agent means the models of its last run.
func (c *Client) CompactSession(ctx context.Context, sessionID string, agent *pb.Agent) (*pb.CompactSessionResponse, error) {
	request := &pb.CompactSessionRequest{RequestId: rand.Text(), SessionId: sessionID}
	if agent != nil {
		request.Agent = agentToSend(agent, false)
	}
	return unary(ctx, c, c.sessions.CompactSession, request)
}

// DeleteSession erases an idle session. It fails if it is cut off after it was sent.
func (c *Client) DeleteSession(ctx context.Context, sessionID string) error {
	_, err := unaryOnce(ctx, c, c.sessions.DeleteSession, &pb.DeleteSessionRequest{SessionId: sessionID})
	return err
}

// Blob fetches the content that a blob block stands in for.
func (c *Client) Blob(ctx context.Context, sessionID, blobID string) (data []byte, _ error) {
	pieces, err := readAll(ctx, c, c.sessions.GetBlob, &pb.GetBlobRequest{SessionId: sessionID, BlobId: blobID})
	for _, piece := range pieces {
		data = append(data, piece.Data...)
	}
	return data, err
}
