package turnwire

import (
	"context"
	"iter"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

// SetCredential stores the token that this user's calls to a per_user MCP server carry. Nothing
// reads it back.
func (c *Client) SetCredential(ctx context.Context, userKey, server, token string) error {
	request := &pb.SetCredentialRequest{UserKey: userKey, Server: server, Token: token}
	_, err := unary(ctx, c, c.users.SetCredential, request)
	return err
}

// DeleteCredential deletes the user's token or sign-in for that server, if there is one.
func (c *Client) DeleteCredential(ctx context.Context, userKey, server string) error {
	request := &pb.DeleteCredentialRequest{UserKey: userKey, Server: server}
	_, err := unary(ctx, c, c.users.DeleteCredential, request)
	return err
}

// EraseUser erases a user's sessions, memories, credentials, activity and usage. A live run of theirs refuses it.
func (c *Client) EraseUser(ctx context.Context, request *pb.EraseUserRequest) (*pb.EraseUserResponse, error) {
	return unary(ctx, c, c.users.EraseUser, request)
}

// ExportUser yields what [Client.EraseUser] would erase. If the connection is lost it fails: export again.
func (c *Client) ExportUser(ctx context.Context, userKey string) iter.Seq2[*pb.ExportUserResponse, error] {
	return func(yield func(*pb.ExportUserResponse, error) bool) {
		for frame, err := range readOnce(ctx, c, c.users.ExportUser, &pb.ExportUserRequest{UserKey: userKey}) {
			isHeartbeat := err == nil && frame.Item == nil
			if !isHeartbeat && !yield(frame, err) {
				return
			}
		}
	}
}
