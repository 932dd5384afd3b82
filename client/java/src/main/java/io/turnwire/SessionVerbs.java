package io.turnwire;

import com.google.protobuf.ByteString;
import io.turnwire.v1.Block;
import io.turnwire.v1.CompactSessionRequest;
import io.turnwire.v1.CompactSessionResponse;
import io.turnwire.v1.DeleteCredentialRequest;
import io.turnwire.v1.DeleteSessionRequest;
import io.turnwire.v1.EraseUserRequest;
import io.turnwire.v1.EraseUserResponse;
import io.turnwire.v1.ExportUserRequest;
import io.turnwire.v1.ExportUserResponse;
import io.turnwire.v1.ForkSessionRequest;
import io.turnwire.v1.GetBlobRequest;
import io.turnwire.v1.GetBlobResponse;
import io.turnwire.v1.GetSessionRequest;
import io.turnwire.v1.ListMessagesRequest;
import io.turnwire.v1.ListMessagesResponse;
import io.turnwire.v1.ListSessionsRequest;
import io.turnwire.v1.ListSessionsResponse;
import io.turnwire.v1.Message;
import io.turnwire.v1.SearchHit;
import io.turnwire.v1.SearchSessionsRequest;
import io.turnwire.v1.SearchSessionsResponse;
import io.turnwire.v1.Session;
import io.turnwire.v1.SetCredentialRequest;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.function.Consumer;

/** The client's methods for sessions, and for what is kept about each user. */
abstract class SessionVerbs extends RunVerbs {
  SessionVerbs(Connection connection) {
    super(connection);
  }

  /** Returns a session. */
  public Session getSession(String sessionId) throws InterruptedException {
    return getSession(GetSessionRequest.newBuilder().setSessionId(sessionId).build());
  }

  /** Returns a session by its key, and the user key that it was started with. */
  public Session getSession(GetSessionRequest request) throws InterruptedException {
    return connection.retry(() -> connection.sessions().getSession(request)).getSession();
  }

  /** Returns all sessions, newest first. */
  public Pages<Session> listSessions() {
    return listSessions(ListSessionsRequest.getDefaultInstance());
  }

  /** Returns those with a user key or a session key. */
  public Pages<Session> listSessions(ListSessionsRequest request) {
    return connection.pages(
        token ->
            connection.sessions().listSessions(request.toBuilder().setPageToken(token).build()),
        ListSessionsResponse::getSessionsList,
        ListSessionsResponse::getNextPageToken);
  }

  /** Returns a session's messages, oldest first. */
  public List<Message> messages(String sessionId) throws InterruptedException {
    return messages(sessionId, "");
  }

  /** Returns one run's messages, oldest first. */
  public List<Message> messages(String sessionId, String runId) throws InterruptedException {
    return messagesFrom("", sessionId, runId).toList();
  }

  Pages<Message> messagesFrom(String firstToken, String sessionId, String runId) {
    var request = ListMessagesRequest.newBuilder().setSessionId(sessionId).setRunId(runId).build();
    return connection.pages(
        token ->
            connection
                .sessions()
                .listMessages(
                    request.toBuilder().setPageToken(token.isEmpty() ? firstToken : token).build()),
        ListMessagesResponse::getMessagesList,
        ListMessagesResponse::getNextPageToken);
  }

  /** Searches the sessions that have no user key. */
  public Pages<SearchHit> searchSessions(String query) {
    return searchSessions(query, "");
  }

  /** Finds the messages that hold every word of a query, in sessions with exactly this user key. */
  public Pages<SearchHit> searchSessions(String query, String userKey) {
    return searchSessions(
        SearchSessionsRequest.newBuilder().setQuery(query).setUserKey(userKey).build());
  }

  /** Searches likewise, and with {@code setAllUsers} in all sessions. */
  public Pages<SearchHit> searchSessions(SearchSessionsRequest request) {
    return connection.pages(
        token ->
            connection.sessions().searchSessions(request.toBuilder().setPageToken(token).build()),
        SearchSessionsResponse::getHitsList,
        SearchSessionsResponse::getNextPageToken);
  }

  /**
   * Copies a session up to its last finished step. If the connection breaks once it is sent, it
   * throws and is not repeated.
   */
  public Session forkSession(String sessionId) throws InterruptedException {
    return forkSession(ForkSessionRequest.newBuilder().setSessionId(sessionId).build());
  }

  /**
   * Forks likewise. To edit or regenerate, give the sequence of the user's message to {@code
   * setBeforeSequence}.
   */
  public Session forkSession(ForkSessionRequest request) throws InterruptedException {
    return connection.once(connection.sessions(), stub -> stub.forkSession(request)).getSession();
  }

  /** Shortens what the model sees of an idle session, with the models of its last run. */
  public CompactSessionResponse compactSession(String sessionId) throws InterruptedException {
    return compact(CompactSessionRequest.newBuilder().setSessionId(sessionId));
  }

  /** Compacts with this agent's window and summariser. */
  public CompactSessionResponse compactSession(String sessionId, AgentOptions options)
      throws InterruptedException {
    return compact(
        CompactSessionRequest.newBuilder().setSessionId(sessionId).setAgent(options.agent));
  }

  private CompactSessionResponse compact(CompactSessionRequest.Builder request)
      throws InterruptedException {
    request.setRequestId(Connection.newRequestId());
    return connection.retry(() -> connection.sessions().compactSession(request.build()));
  }

  /**
   * Erases an idle session. If the connection breaks once it is sent, it throws and is not
   * repeated.
   */
  public void deleteSession(String sessionId) throws InterruptedException {
    var request = DeleteSessionRequest.newBuilder().setSessionId(sessionId).build();
    connection.once(connection.sessions(), stub -> stub.deleteSession(request));
  }

  /** Fetches the content that a blob block stands in for. */
  public byte[] blob(String sessionId, String blobId) throws InterruptedException {
    var request = GetBlobRequest.newBuilder().setSessionId(sessionId).setBlobId(blobId).build();
    var pieces = connection.readAll(() -> connection.sessions().getBlob(request));
    return ByteString.copyFrom(pieces.stream().map(GetBlobResponse::getData).toList())
        .toByteArray();
  }

  /** Returns a block's text, and fetches it if it travels as a blob. */
  String textOf(String sessionId, Block block) throws InterruptedException {
    return Content.isTextBlob(block)
        ? new String(blob(sessionId, block.getBlob().getBlobId()), StandardCharsets.UTF_8)
        : block.getText();
  }

  /** Stores the token that this user's calls to a {@code per_user} MCP server carry. */
  public void setCredential(String userKey, String server, String token)
      throws InterruptedException {
    var request =
        SetCredentialRequest.newBuilder()
            .setUserKey(userKey)
            .setServer(server)
            .setToken(token)
            .build();
    connection.retry(() -> connection.users().setCredential(request));
  }

  /** Deletes the user's token or sign-in for that server, if there is one. */
  public void deleteCredential(String userKey, String server) throws InterruptedException {
    var request =
        DeleteCredentialRequest.newBuilder().setUserKey(userKey).setServer(server).build();
    connection.retry(() -> connection.users().deleteCredential(request));
  }

  /**
   * Erases a user's sessions, memories, credentials, activity and usage. A live run of theirs
   * refuses it.
   */
  public EraseUserResponse eraseUser(String userKey) throws InterruptedException {
    return eraseUser(EraseUserRequest.newBuilder().setUserKey(userKey).build());
  }

  /** Erases likewise, and with {@code setSkipRewrite} does not rewrite SQLite's file. */
  public EraseUserResponse eraseUser(EraseUserRequest request) throws InterruptedException {
    return connection.retry(() -> connection.users().eraseUser(request));
  }

  /**
   * Gives each item that {@link #eraseUser} would erase. If the connection breaks it throws: export
   * again.
   */
  public void exportUser(String userKey, Consumer<ExportUserResponse> onItem)
      throws InterruptedException {
    var request = ExportUserRequest.newBuilder().setUserKey(userKey).build();
    connection.streamOnce(
        () -> connection.users().exportUser(request),
        frame -> {
          if (frame.getItemCase() != ExportUserResponse.ItemCase.ITEM_NOT_SET) {
            onItem.accept(frame);
          }
        });
  }
}
