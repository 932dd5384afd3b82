package io.turnwire;

import io.grpc.Channel;
import io.grpc.ChannelCredentials;
import io.grpc.Context;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.opentelemetry.api.OpenTelemetry;
import io.turnwire.v1.Ack;
import io.turnwire.v1.EmitEventRequest;
import io.turnwire.v1.ListWorkflowsRequest;
import io.turnwire.v1.RunRequest;
import io.turnwire.v1.RunResponse;
import io.turnwire.v1.SendRequest;
import io.turnwire.v1.StartWorkflowRequest;
import io.turnwire.v1.WatchRequest;
import io.turnwire.v1.Workflow;
import java.time.Duration;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.Callable;
import java.util.concurrent.TimeUnit;

/**
 * A connection to a Turnwire server, which starts and follows runs and serves tools from this
 * process. It is thread-safe, and meant to be shared.
 *
 * <p>It connects when it is first used. If that fails, the request fails at once. After that,
 * requests and streams wait through outages: no event is lost or given twice, and no delivery of a
 * call is run twice. A request that is refused or given up throws {@link TurnwireException}.
 */
public final class TurnwireClient extends AdminVerbs implements AutoCloseable {
  /** Where {@code turnwire serve} listens unless it is told otherwise. */
  public static final String DEFAULT_ADDRESS = "127.0.0.1:7420";

  private static final Duration CLOSE_GRACE = Duration.ofSeconds(5);

  private final Host host;
  private final Leases leases;
  private final Waits waits;

  private TurnwireClient(Connection connection) {
    super(connection);
    host = new Host(connection);
    leases = new Leases(connection, host);
    waits = new Waits(this, connection, leases);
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
                this,
                connection,
                leases,
                refused,
                RunRequest.newBuilder().setStart(start).build(),
                request.onApproval),
        Run::id);
  }

  /**
   * Starts a run, and waits until it ends, or needs a call's result or an approval that {@code
   * onApproval} does not decide. Then settle those and call {@link #await(Result)}.
   */
  public Result ask(Request request) throws InterruptedException {
    return waits.ask(request);
  }

  /** Runs one tool with no model, through the same gates, and waits as {@link #ask} does. */
  public Result invoke(Invocation invocation) throws InterruptedException {
    return waits.invoke(invocation);
  }

  /**
   * Waits again, with the same options, for an {@link #ask} or {@link #invoke} that was left
   * waiting. If its client has been closed, this one takes over the run's tools.
   */
  public Result await(Result result) throws InterruptedException {
    return waits.resume(result);
  }

  /** Waits for a run of which you have only the id, as {@link #ask} does. */
  public Result await(String runId) throws InterruptedException {
    return waits.resume(runId);
  }

  /**
   * Starts a run, now or later, and leaves it to go on alone. Its tools are served while the client
   * is open.
   */
  public Ack start(Request request) throws InterruptedException {
    if (request.onApproval != null) {
      throw new IllegalArgumentException(
          "start follows no run, so it takes no onApproval: use run or ask");
    }
    return leases.start(
        request,
        (start, refused) -> {
          var send = SendRequest.newBuilder().setStart(start).build();
          return connection.retry(() -> connection.agents().send(send)).getAck();
        },
        Ack::getRunId);
  }

  /** Joins a run, live or ended, at its first event. */
  public Run attach(String runId) throws InterruptedException {
    return attach(runId, 0);
  }

  /** Joins a run after the last event that you have handled. */
  public Run attach(String runId, long afterSequence) throws InterruptedException {
    return attach(runId, afterSequence, Toolset.of());
  }

  /** Joins a run, and serves from here the tools and hooks that its request brought. */
  public Run attach(String runId, long afterSequence, Toolset tools) throws InterruptedException {
    return attach(Attachment.builder(runId).afterSequence(afterSequence).tools(tools).build());
  }

  /** Joins a run, with any of the options. */
  public Run attach(Attachment attachment) throws InterruptedException {
    Context refused = Context.ROOT;
    if (!attachment.tools.isEmpty()) {
      leases.takeBack(attachment.attach.getRunId(), attachment.tools);
      refused = leases.refused(attachment.attach.getRunId());
    }
    var first = RunRequest.newBuilder().setAttach(attachment.attach).build();
    return new Run(this, connection, leases, refused, first, attachment.onApproval);
  }

  /** Returns the tenant's workflows. */
  public List<Workflow> listWorkflows() throws InterruptedException {
    return connection
        .retry(
            () -> connection.workflows().listWorkflows(ListWorkflowsRequest.getDefaultInstance()))
        .getWorkflowsList();
  }

  /** Starts a workflow with no input. */
  public Run startWorkflow(String name) throws InterruptedException {
    return startWorkflow(name, null);
  }

  /** Starts a workflow. Its input is a record or a map, or null for none. */
  public Run startWorkflow(String name, Object input) throws InterruptedException {
    return startWorkflow(name, input, "", Map.of());
  }

  /** Starts a workflow with metadata, and with a request id that makes it safe to repeat, or "". */
  public Run startWorkflow(
      String name, Object input, String requestId, Map<String, String> metadata)
      throws InterruptedException {
    var request =
        StartWorkflowRequest.newBuilder()
            .setRequestId(Connection.orNewRequestId(requestId))
            .setName(name)
            .setInputJson(input == null ? "" : Content.json(input))
            .putAllMetadata(metadata)
            .build();
    return attach(
        connection.retry(() -> connection.workflows().startWorkflow(request)).getAck().getRunId());
  }

  /** Emits an event with no input. */
  public List<Ack> emit(String event) throws InterruptedException {
    return emit(event, null);
  }

  /** Starts every workflow that an event triggers, and names their runs. The input may be null. */
  public List<Ack> emit(String event, Object input) throws InterruptedException {
    return emit(event, input, "");
  }

  /** Emits an event with a request id, which makes it safe to repeat. */
  public List<Ack> emit(String event, Object input, String requestId) throws InterruptedException {
    var request =
        EmitEventRequest.newBuilder()
            .setRequestId(Connection.orNewRequestId(requestId))
            .setEvent(event)
            .setInputJson(input == null ? "" : Content.json(input))
            .build();
    return connection.retry(() -> connection.workflows().emitEvent(request)).getAcksList();
  }

  /** Watches a session from its first event. */
  public EventStream watch(String sessionId) {
    return watch(sessionId, 0);
  }

  /**
   * Returns a session's stored events after a sequence (0 for all), and then its live ones until
   * the stream is closed.
   */
  public EventStream watch(String sessionId, long afterSequence) {
    return watch(sessionId, afterSequence, false);
  }

  /** Watches a session, and with {@code stopAtEnd} ends after its stored events. */
  public EventStream watch(String sessionId, long afterSequence, boolean stopAtEnd) {
    var request = WatchRequest.newBuilder().setSessionId(sessionId).setStopAtEnd(stopAtEnd);
    return new EventStream(
        connection,
        Context.ROOT,
        afterSequence,
        cursor -> {
          var frames = connection.agents().watch(request.setAfterSequence(cursor).build());
          return new Iterator<>() {
            @Override
            public boolean hasNext() {
              return frames.hasNext();
            }

            @Override
            public RunResponse next() {
              return RunResponse.newBuilder().addAllEvents(frames.next().getEventsList()).build();
            }
          };
        });
  }

  /** Returns the tenant's activity, from the oldest that is kept. */
  public ActivityStream activity() throws InterruptedException {
    return activity(ActivityFilter.builder().build());
  }

  /** Returns the tenant's runs that end, and its approvals and calls that wait or are settled. */
  public ActivityStream activity(ActivityFilter filter) throws InterruptedException {
    return new ActivityStream(connection, filter);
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
   * Returns the channel, with the client's credentials, for a generated stub: {@code
   * AdminServiceGrpc.newBlockingStub(client.channel())}. Such calls are not retried.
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
      ChannelCredentials chosen = credentials;
      var channels =
          new Channels(
              () ->
                  Grpc.newChannelBuilder(address, chosen)
                      .keepAliveTime(10, TimeUnit.SECONDS)
                      .keepAliveTimeout(10, TimeUnit.SECONDS)
                      .build());
      return new TurnwireClient(
          new Connection(channels, address, token, reconnectTimeout, new Tracing(openTelemetry)));
    }
  }
}
