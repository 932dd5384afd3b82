package io.turnwire;

import com.google.protobuf.ByteString;
import io.grpc.Channel;
import io.grpc.ChannelCredentials;
import io.grpc.Context;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.opentelemetry.api.OpenTelemetry;
import io.turnwire.v1.Ack;
import io.turnwire.v1.AdminServiceGrpc;
import io.turnwire.v1.AgentSummary;
import io.turnwire.v1.AgentVersion;
import io.turnwire.v1.ArchiveAgentRequest;
import io.turnwire.v1.AskRequest;
import io.turnwire.v1.AskResponse;
import io.turnwire.v1.Attach;
import io.turnwire.v1.Command;
import io.turnwire.v1.Decide;
import io.turnwire.v1.DeleteCredentialRequest;
import io.turnwire.v1.Effect;
import io.turnwire.v1.GetAgentRequest;
import io.turnwire.v1.GetBlobRequest;
import io.turnwire.v1.ListAgentVersionsRequest;
import io.turnwire.v1.ListAgentVersionsResponse;
import io.turnwire.v1.ListAgentsRequest;
import io.turnwire.v1.ListAgentsResponse;
import io.turnwire.v1.ListEffectsRequest;
import io.turnwire.v1.ListEffectsResponse;
import io.turnwire.v1.ListMessagesRequest;
import io.turnwire.v1.ListMessagesResponse;
import io.turnwire.v1.ListRunsRequest;
import io.turnwire.v1.ListRunsResponse;
import io.turnwire.v1.Message;
import io.turnwire.v1.PublishAgentRequest;
import io.turnwire.v1.RateRunRequest;
import io.turnwire.v1.RehearsalProgress;
import io.turnwire.v1.RehearsalReport;
import io.turnwire.v1.RehearseRequest;
import io.turnwire.v1.ResolveCall;
import io.turnwire.v1.RunInfo;
import io.turnwire.v1.RunRequest;
import io.turnwire.v1.RunResponse;
import io.turnwire.v1.SendRequest;
import io.turnwire.v1.SetCredentialRequest;
import io.turnwire.v1.ToolOutput;
import io.turnwire.v1.ToolServiceGrpc;
import io.turnwire.v1.UserServiceGrpc;
import io.turnwire.v1.WatchRequest;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;

/**
 * A connection to a Turnwire server, which starts and follows runs and serves tools from this
 * process. It is thread-safe, and meant to be shared.
 *
 * <p>It connects when it is first used. If that fails, the request fails at once. After that,
 * requests and streams wait through outages: no event is lost or given twice, and no delivery of a
 * call is run twice. A request that is refused or given up throws {@link TurnwireException}.
 */
public final class TurnwireClient implements AutoCloseable {
  /** Where {@code turnwire serve} listens unless it is told otherwise. */
  public static final String DEFAULT_ADDRESS = "127.0.0.1:7420";

  private static final Duration CLOSE_GRACE = Duration.ofSeconds(5);

  private final Connection connection;
  private final Host host;
  private final Leases leases;

  private TurnwireClient(Connection connection) {
    this.connection = connection;
    host = new Host(connection);
    leases = new Leases(connection, host);
  }

  /** Returns a client with no TLS and no token. */
  public static TurnwireClient create(String address) {
    return builder(address).build();
  }

  /** Returns a builder of a client for the server at {@code HOST:PORT}. */
  public static Builder builder(String address) {
    return new Builder(address);
  }

  /** Starts a run, and returns once the server has stored it. */
  public Run run(Request request) throws InterruptedException {
    return leases.start(
        request,
        (start, refused) ->
            new Run(
                this, connection, leases, refused, RunRequest.newBuilder().setStart(start).build()),
        Run::id);
  }

  /**
   * Starts a run, and waits until it ends or needs an approval or a call's result. In the second
   * case, settle those and call {@link #await}.
   */
  public Result ask(Request request) throws InterruptedException {
    return resultOf(
        leases.start(
            request,
            (start, refused) -> ask(AskRequest.newBuilder().setStart(start).build(), refused),
            AskResponse::getRunId));
  }

  private AskResponse ask(AskRequest request, Context refused) throws InterruptedException {
    return connection.retry(refused, () -> connection.agents().ask(request));
  }

  /**
   * Starts a run, now or later, and leaves it to go on alone. Its tools are served while the client
   * is open.
   */
  public Ack start(Request request) throws InterruptedException {
    return leases.start(
        request, (start, refused) -> send(SendRequest.newBuilder().setStart(start)), Ack::getRunId);
  }

  /** Waits again for a run that {@link #ask(Request)} left waiting. */
  public Result await(String runId) throws InterruptedException {
    return resultOf(ask(AskRequest.newBuilder().setRunId(runId).build(), leases.refused(runId)));
  }

  private Result resultOf(AskResponse answer) {
    if (answer.hasReceipt()) {
      leases.end(answer.getRunId());
    }
    return new Result(
        answer.getRunId(),
        answer.getSessionId(),
        answer.getText(),
        answer.getOutputJson(),
        answer.getReceipt(),
        answer.getPendingApprovalsList(),
        answer.getPendingCallsList());
  }

  /** Joins a run, live or ended, after the last event that you have handled (0 for none). */
  public Run attach(String runId, long afterSequence) throws InterruptedException {
    return join(runId, afterSequence, Context.ROOT);
  }

  private Run join(String runId, long afterSequence, Context refused) throws InterruptedException {
    var attach = Attach.newBuilder().setRunId(runId).setAfterSequence(afterSequence);
    return new Run(
        this, connection, leases, refused, RunRequest.newBuilder().setAttach(attach).build());
  }

  /** Joins a run, and serves from here the tools and hooks that its request brought. */
  public Run attach(String runId, long afterSequence, Toolset tools) throws InterruptedException {
    leases.takeBack(runId, tools);
    return join(runId, afterSequence, leases.refused(runId));
  }

  /**
   * Returns a session's stored events after a sequence (0 for all), and then its live ones until
   * the stream is closed.
   */
  public EventStream watch(String sessionId, long afterSequence) {
    var request = WatchRequest.newBuilder().setSessionId(sessionId);
    return new EventStream(
        connection,
        Context.ROOT,
        afterSequence,
        cursor -> {
          var frames = connection.agents().watch(request.setAfterSequence(cursor).build());
          return () ->
              frames.hasNext()
                  ? RunResponse.newBuilder().addAllEvents(frames.next().getEventsList()).build()
                  : null;
        });
  }

  /**
   * Serves a toolset under a name that any run can give, through any outage, until it is drained or
   * the client is closed. Several processes can host it at once. Returns once the server has
   * accepted it.
   */
  public Registration host(String name, Toolset toolset) throws InterruptedException {
    return host.offer(toolset.define(name, false), toolset);
  }

  /**
   * Sends any command, and returns once it is on disk. It takes effect once, however often it has
   * to be sent.
   */
  public Ack send(Command command) throws InterruptedException {
    var identified = command.toBuilder();
    if (command.getRequestId().isEmpty()) {
      identified.setRequestId(UUID.randomUUID().toString());
    }
    return send(SendRequest.newBuilder().setCommand(identified));
  }

  private Ack send(SendRequest.Builder request) throws InterruptedException {
    return connection.retry(() -> connection.agents().send(request.build())).getAck();
  }

  /** Lets a call run. To name the approver or change the arguments, use {@link #send}. */
  public void approve(String approvalId) throws InterruptedException {
    send(
        Command.newBuilder()
            .setDecide(Decide.newBuilder().setApprovalId(approvalId).setApprove(true))
            .build());
  }

  /** Refuses a call. The model sees the reason. */
  public void deny(String approvalId, String reason) throws InterruptedException {
    send(
        Command.newBuilder()
            .setDecide(Decide.newBuilder().setApprovalId(approvalId).setReason(reason))
            .build());
  }

  /**
   * Supplies the result of a call that was deferred or has an unknown outcome: anything that a tool
   * may return. It also answers a pending call's question, which an error output declines.
   */
  public void resolve(String sessionId, String callId, Object result) throws InterruptedException {
    ToolOutput output = Content.output(result);
    var resolve =
        ResolveCall.newBuilder()
            .setSessionId(sessionId)
            .setCallId(callId)
            .addAllContent(output.getContentList())
            .setDetailsJson(output.getDetailsJson())
            .setIsError(output.getIsError());
    send(Command.newBuilder().setResolveCall(resolve).build());
  }

  /** Stores the token that this user's calls to a {@code per_user} MCP server carry. */
  public void setCredential(String userKey, String server, String token)
      throws InterruptedException {
    var users = UserServiceGrpc.newBlockingStub(connection.channel);
    var request = SetCredentialRequest.newBuilder().setUserKey(userKey).setServer(server);
    connection.retry(() -> users.setCredential(request.setToken(token).build()));
  }

  /** Deletes the user's token or sign-in for that server, if there is one. */
  public void deleteCredential(String userKey, String server) throws InterruptedException {
    var users = UserServiceGrpc.newBlockingStub(connection.channel);
    var request = DeleteCredentialRequest.newBuilder().setUserKey(userKey).setServer(server);
    connection.retry(() -> users.deleteCredential(request.build()));
  }

  /** Fetches the content that a blob block stands in for. */
  public byte[] blob(String sessionId, String blobId) throws InterruptedException {
    var request = GetBlobRequest.newBuilder().setSessionId(sessionId).setBlobId(blobId).build();
    return connection.retry(
        () -> {
          var pieces = new ArrayList<ByteString>();
          connection
              .sessions()
              .getBlob(request)
              .forEachRemaining(piece -> pieces.add(piece.getData()));
          return ByteString.copyFrom(pieces).toByteArray();
        });
  }

  /** Returns all of a session's messages, oldest first. */
  public List<Message> messages(String sessionId) throws InterruptedException {
    var request = ListMessagesRequest.newBuilder().setSessionId(sessionId);
    return connection.pages(
        token -> connection.sessions().listMessages(request.setPageToken(token).build()),
        ListMessagesResponse::getMessagesList,
        ListMessagesResponse::getNextPageToken);
  }

  /**
   * Returns the calls that changed something, or may have, newest first.
   *
   * @param toolName the tool, or "" for every tool
   * @param key nothing, or a value for each path of {@link Tool.Builder#oncePer}
   */
  public List<Effect> effects(String toolName, String... key) throws InterruptedException {
    var tools = ToolServiceGrpc.newBlockingStub(connection.channel);
    var request = ListEffectsRequest.newBuilder().setToolName(toolName).addAllKey(List.of(key));
    return connection.pages(
        token -> tools.listEffects(request.setPageToken(token).build()),
        ListEffectsResponse::getEffectsList,
        ListEffectsResponse::getNextPageToken);
  }

  /**
   * Returns the runs that fit a filter, newest first. In it, an empty list is one that is left out.
   */
  public List<RunInfo> runs(ListRunsRequest filter) throws InterruptedException {
    return connection.pages(
        token -> connection.agents().listRuns(filter.toBuilder().setPageToken(token).build()),
        ListRunsResponse::getRunsList,
        ListRunsResponse::getNextPageToken);
  }

  /** Keeps a score from -1 to 1 with a run that has ended, in place of any earlier one. */
  public void rateRun(String runId, double score, String comment) throws InterruptedException {
    var request = RateRunRequest.newBuilder().setRunId(runId).setScore(score).setComment(comment);
    request.setRequestId(UUID.randomUUID().toString());
    connection.retry(() -> connection.agents().rateRun(request.build()));
  }

  /**
   * Tries an agent on stored runs, and calls no tool. Its model costs money, so a broken connection
   * throws, and nothing is tried again.
   */
  public RehearsalReport rehearse(RehearseRequest request, Consumer<RehearsalProgress> onProgress)
      throws InterruptedException {
    var report = RehearsalReport.newBuilder();
    connection.streamOnce(
        () -> AdminServiceGrpc.newBlockingStub(connection.channel).rehearse(request),
        frame -> {
          report.mergeFrom(frame.getReport());
          if (frame.hasProgress()) {
            onProgress.accept(frame.getProgress());
          }
        });
    return report.build();
  }

  /** Stores a new version of an agent. Like the next four, it needs the scope {@code admin}. */
  public AgentVersion putAgent(AgentDefinition definition) throws InterruptedException {
    var request = definition.request.toBuilder();
    if (request.getRequestId().isEmpty()) {
      request.setRequestId(UUID.randomUUID().toString());
    }
    return connection.retry(() -> connection.storedAgents().putAgent(request.build())).getVersion();
  }

  /** Returns a version of a stored agent. 0 means the published one or, if none is, the newest. */
  public AgentVersion getAgent(String name, int version) throws InterruptedException {
    var request = GetAgentRequest.newBuilder().setName(name).setVersion(version).build();
    return connection.retry(() -> connection.storedAgents().getAgent(request)).getVersion();
  }

  /** Returns a stored agent's versions, newest first. */
  public List<AgentVersion> agentVersions(String name) throws InterruptedException {
    var request = ListAgentVersionsRequest.newBuilder().setName(name);
    return connection.pages(
        token -> connection.storedAgents().listAgentVersions(request.setPageToken(token).build()),
        ListAgentVersionsResponse::getVersionsList,
        ListAgentVersionsResponse::getNextPageToken);
  }

  /** Makes a version the one that runs. An earlier one rolls the agent back. */
  public AgentVersion publishAgent(String name, int version) throws InterruptedException {
    var request = PublishAgentRequest.newBuilder().setName(name).setVersion(version).build();
    return connection.retry(() -> connection.storedAgents().publishAgent(request)).getVersion();
  }

  /** Stops an agent from being started, until a version is published again. */
  public void archiveAgent(String name) throws InterruptedException {
    var request = ArchiveAgentRequest.newBuilder().setName(name).build();
    connection.retry(() -> connection.storedAgents().archiveAgent(request));
  }

  /** Returns the config's agents that the tenant may run, and then its stored ones. */
  public List<AgentSummary> agents() throws InterruptedException {
    var request = ListAgentsRequest.newBuilder();
    return connection.pages(
        token -> connection.agents().listAgents(request.setPageToken(token).build()),
        ListAgentsResponse::getAgentsList,
        ListAgentsResponse::getNextPageToken);
  }

  /**
   * Returns the channel, with the client's credentials, for the RPCs that have no method here:
   * {@code AdminServiceGrpc.newBlockingStub(client.channel())}. Such calls are not retried.
   */
  public Channel channel() {
    return connection.channel;
  }

  /**
   * Takes no more calls for named toolsets, waits until the server has the results of the running
   * ones, and closes the client. Runs go on at the server.
   *
   * @return false if the grace ran out, and so running calls were handed back and interrupted
   */
  public boolean shutdown(Duration grace) throws InterruptedException {
    try {
      return host.shutdown(grace);
    } finally {
      connection.close();
    }
  }

  /**
   * Shuts down with five seconds of grace. If the thread is interrupted it closes at once, and
   * leaves the flag set.
   */
  @Override
  public void close() {
    try {
      shutdown(CLOSE_GRACE);
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
    }
  }

  /** A client's settings. */
  public static final class Builder {
    private final String address;
    private ChannelCredentials credentials = InsecureChannelCredentials.create();
    private Bearer token;
    private Duration reconnectTimeout = Duration.ofMinutes(1);
    private OpenTelemetry openTelemetry = OpenTelemetry.noop();

    private Builder(String address) {
      this.address = Objects.requireNonNull(address, "address");
    }

    /** Connects with TLS, as {@link io.grpc.TlsChannelCredentials} describes it. */
    public Builder tls(ChannelCredentials credentials) {
      this.credentials = Objects.requireNonNull(credentials, "credentials");
      return this;
    }

    /** Sends a bearer token. */
    public Builder token(String token) {
      Objects.requireNonNull(token, "token");
      this.token = new Bearer(() -> token, false);
      return this;
    }

    /**
     * Sends a token that can change. The source is called for every request and every reconnection,
     * so it should cache. When a token expires, requests, streams and hosted tools go on with a new
     * one. They fail if it gives no good token within the reconnect timeout.
     */
    public Builder token(Callable<String> source) {
      token = new Bearer(Objects.requireNonNull(source, "source"), true);
      return this;
    }

    /**
     * Sets how long a request or a stream of events waits through an outage. The default is a
     * minute. Hosted tools wait without limit.
     */
    public Builder reconnectTimeout(Duration timeout) {
      reconnectTimeout = Objects.requireNonNull(timeout, "timeout");
      return this;
    }

    /** Records a span for each call of a tool. Trace context is passed on without this too. */
    public Builder openTelemetry(OpenTelemetry openTelemetry) {
      this.openTelemetry = Objects.requireNonNull(openTelemetry, "openTelemetry");
      return this;
    }

    /** Returns the client, which the caller must close. */
    public TurnwireClient build() {
      ManagedChannel channel =
          Grpc.newChannelBuilder(address, credentials)
              .keepAliveTime(10, TimeUnit.SECONDS)
              .keepAliveTimeout(10, TimeUnit.SECONDS)
              .build();
      return new TurnwireClient(
          new Connection(channel, address, token, reconnectTimeout, new Tracing(openTelemetry)));
    }
  }
}
