package io.turnwire;

import io.grpc.Status;
import io.grpc.stub.ClientCallStreamObserver;
import io.grpc.stub.StreamObserver;
import io.turnwire.v1.Call;
import io.turnwire.v1.CallResult;
import io.turnwire.v1.Hello;
import io.turnwire.v1.HookCall;
import io.turnwire.v1.HookReply;
import io.turnwire.v1.HostRequest;
import io.turnwire.v1.HostResponse;
import io.turnwire.v1.Progress;
import io.turnwire.v1.ToolServiceGrpc;
import io.turnwire.v1.ToolsetAck;
import java.lang.System.Logger.Level;
import java.time.Duration;
import java.util.ArrayDeque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Queue;
import java.util.UUID;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.function.BooleanSupplier;

/**
 * Serves all of a client's toolsets, on one Host stream after another. docs/protocol.md has its
 * rules. Its monitor guards all of its state.
 */
final class Host {
  static final Duration FOREVER = Duration.ofNanos(Long.MAX_VALUE);

  /** How long a closing client waits for its last acks. */
  static final Duration FAREWELL = Duration.ofSeconds(2);

  /** An after-hook is shown a whole result. */
  private static final int MAX_FRAME_BYTES = 32 << 20;

  /** A call whose token has no ack. */
  private static final class Held {
    final Execution execution = new Execution();
    final Registration registration;
    CallResult result; // Null while the tool runs.

    Held(Registration registration) {
      this.registration = registration;
    }
  }

  private record Sent(Registration registration, boolean isWithdrawal) {}

  private final Connection connection;
  private final String instanceId = UUID.randomUUID().toString();
  private final Map<String, Registration> registrations = new HashMap<>();
  private final Map<String, Held> held = new HashMap<>();
  private final Queue<Sent> unanswered = new ArrayDeque<>();
  private Stream stream; // Null between streams.
  private int runningHooks;
  private boolean serving;
  private boolean closing;

  Host(Connection connection) {
    this.connection = connection;
  }

  /**
   * Registers a toolset, and waits for the server's answer. A repeated request shares the private
   * toolset of the first.
   */
  synchronized Registration offer(io.turnwire.v1.Toolset definition, Toolset toolset)
      throws InterruptedException {
    Registration registration = add(definition, toolset);
    try {
      if (!await(
          connection.reconnectTimeout.plusSeconds(10),
          () -> registration.accepted || registration.gone)) {
        throw new TurnwireException(
            Status.Code.UNAVAILABLE, "no answer to the registration of tools");
      }
      if (registration.error != null) {
        throw registration.error;
      }
      return registration;
    } catch (InterruptedException | TurnwireException failure) {
      release(registration);
      throw failure;
    }
  }

  private Registration add(io.turnwire.v1.Toolset definition, Toolset toolset) {
    if (closing || connection.isClosed()) {
      throw TurnwireException.closed();
    }
    Registration old = registrations.get(definition.getName());
    if (old != null && definition.getPrivate() && !old.withdrawing) {
      old.users++;
      return old;
    }
    if (old != null) {
      forget(old, null);
    }
    var registration = new Registration(this, definition, toolset);
    registrations.put(definition.getName(), registration);
    if (stream != null) {
      register(registration);
    } else if (!serving) {
      serving = true;
      connection.threads.execute(this::serve);
    }
    return registration;
  }

  synchronized void release(Registration registration) {
    if (--registration.users <= 0) {
      withdraw(registration);
    }
  }

  /**
   * Gives running calls a while to finish and be stored, and then hands back those that have not.
   */
  synchronized boolean shutdown(Duration grace) throws InterruptedException {
    for (Registration registration : List.copyOf(registrations.values())) {
      if (!registration.definition
          .getPrivate()) { // No other host can take the next call of a private toolset.
        withdraw(registration);
      }
    }
    boolean drained;
    try {
      drained = await(grace, () -> !serving || (allAcked() && runningHooks == 0));
    } finally {
      handBack();
    }
    await(FAREWELL, () -> stream == null || allAcked());
    return drained;
  }

  private void handBack() {
    closing = true;
    for (Registration registration : List.copyOf(registrations.values())) {
      registration.error = TurnwireException.closed();
      withdraw(registration);
    }
    held.forEach(
        (token, call) -> {
          finish(token, call, Execution.ABANDONED);
          call.execution.cancel();
        });
  }

  private boolean allAcked() {
    return held.isEmpty() && unanswered.isEmpty();
  }

  synchronized boolean holdsCallOf(Registration registration) {
    return serving && held.values().stream().anyMatch(call -> call.registration == registration);
  }

  /** Waits for a condition, and returns false if the time runs out. */
  synchronized boolean await(Duration timeout, BooleanSupplier done) throws InterruptedException {
    long begun = System.nanoTime();
    while (!done.getAsBoolean()) {
      long left = TimeUnit.NANOSECONDS.convert(timeout) - (System.nanoTime() - begun);
      if (left <= 0) {
        return false;
      }
      TimeUnit.NANOSECONDS.timedWait(this, left);
    }
    return true;
  }

  /**
   * Never gives up on a server that it has reached, since a suspended run may need its tools hours
   * from now.
   */
  private void serve() {
    Connection.Outage outage = connection.new Outage(FOREVER);
    try {
      while (true) {
        outage.sleepOrThrow(connect().awaitEnd());
      }
    } catch (TurnwireException error) {
      stopServing(error);
    } catch (InterruptedException e) {
      stopServing(TurnwireException.closed());
    }
  }

  private synchronized void stopServing(TurnwireException error) {
    serving = false;
    if (!connection.isClosed() && (connection.wasReached() || error.isAboutToken())) {
      Connection.LOG.log(Level.ERROR, "tools are not hosted: {0}", error.getMessage());
      registrations.values().forEach(registration -> registration.refused.cancel(error));
    }
    List.copyOf(registrations.values()).forEach(registration -> forget(registration, error));
    notifyAll();
  }

  private synchronized Stream connect() {
    var opened = new Stream();
    stream = opened;
    opened.requests =
        (ClientCallStreamObserver<HostRequest>)
            ToolServiceGrpc.newStub(connection.channel)
                .withMaxInboundMessageSize(MAX_FRAME_BYTES)
                .host(opened);
    send(
        HostRequest.newBuilder()
            .setHello(
                Hello.newBuilder()
                    .setInstanceId(instanceId)
                    .addAllHeldTokens(held.keySet())
                    .setMaxFrameBytes(MAX_FRAME_BYTES)));
    registrations.values().forEach(this::register);
    held.values().stream()
        .filter(call -> call.result != null)
        .forEach(call -> send(HostRequest.newBuilder().addResults(call.result)));
    return opened;
  }

  private synchronized void disconnect(Stream ended, TurnwireException error) {
    if (stream != ended) {
      return;
    }
    stream = null;
    ended.requests.cancel("the host is reconnecting", null);
    unanswered.clear();
    for (Registration registration : List.copyOf(registrations.values())) {
      registration.accepted = false;
      if (registration.withdrawing) {
        forget(registration, null);
      }
    }
    ended.error = error;
    ended.end.countDown();
    notifyAll();
  }

  private synchronized void receive(Stream from, HostResponse frame) {
    if (stream != from || connection.isClosed()) {
      return; // A call from an old stream is not in the next hello, so it could run twice.
    }
    frame.getAckedTokensList().forEach(held::remove);
    frame.getCallsList().forEach(this::take);
    switch (frame.getFrameCase()) {
      case CANCEL ->
          Optional.ofNullable(held.get(frame.getCancel()))
              .ifPresent(call -> call.execution.cancel());
      case HOOK_CALL -> takeHook(frame.getHookCall());
      case TOOLSET_ACK -> takeAck(frame.getToolsetAck());
      case ERROR ->
          Connection.LOG.log(
              Level.DEBUG,
              "the server refused a frame from this host: {0}",
              frame.getError().getMessage());
      default -> {}
    }
    notifyAll();
  }

  private void take(Call call) {
    String token = call.getToken();
    var taken = new Held(registrations.get(call.getToolset()));
    if (held.putIfAbsent(token, taken) != null) {
      return;
    }
    Optional<Tool<?>> tool =
        Optional.ofNullable(taken.registration)
            .flatMap(found -> found.toolset.find(call.getToolName()));
    if (closing || tool.isEmpty()) {
      finish(token, taken, Execution.NOT_STARTED);
      return;
    }
    var context = new ToolContext(call, text -> report(token, taken, text));
    connection.threads.execute(
        () -> finish(token, taken, taken.execution.run(tool.get(), context, connection.tracing)));
  }

  /** Keeps and sends a call's first answer, unless the server no longer wants one. */
  private synchronized void finish(String token, Held call, CallResult result) {
    if (held.get(token) == call && call.result == null) {
      call.result = result.toBuilder().setToken(token).build();
      send(HostRequest.newBuilder().addResults(call.result));
    }
  }

  private synchronized void report(String token, Held call, String text) {
    if (held.get(token) == call
        && call.result == null
        && stream != null
        && stream.requests.isReady()) {
      send(
          HostRequest.newBuilder()
              .setProgress(Progress.newBuilder().setToken(token).setText(Content.remark(text))));
    }
  }

  private void takeHook(HookCall hook) {
    Registration registration = registrations.get(hook.getToolset());
    runningHooks++;
    connection.threads.execute(
        () -> reply(Hooks.answer(registration == null ? null : registration.toolset, hook)));
  }

  private synchronized void reply(HookReply reply) {
    send(HostRequest.newBuilder().setHookReply(reply));
    runningHooks--;
    notifyAll();
  }

  private void register(Registration registration) {
    unanswered.add(new Sent(registration, false));
    send(HostRequest.newBuilder().setRegister(registration.definition));
  }

  /** Keeps the toolset until the ack, for the calls that are already on their way. */
  private void withdraw(Registration registration) {
    if (stream == null || registration.gone) {
      forget(registration, null);
    } else if (!registration.withdrawing) {
      registration.withdrawing = true;
      unanswered.add(new Sent(registration, true));
      send(HostRequest.newBuilder().setUnregister(registration.definition.getName()));
    }
  }

  private void takeAck(ToolsetAck ack) {
    Sent sent = unanswered.poll();
    if (sent == null) {
      return;
    }
    if (sent.isWithdrawal()) {
      forget(sent.registration(), null);
    } else if (!ack.hasError()) {
      sent.registration().accepted = true;
    } else if (ack.getError().getCode() == Status.Code.UNAVAILABLE.value()) {
      disconnect(stream, new TurnwireException(ack.getError()));
    } else {
      var error = new TurnwireException(ack.getError());
      String name = sent.registration().definition.getName();
      Connection.LOG.log(
          Level.ERROR, "the toolset {0} is not hosted: {1}", name, error.getMessage());
      sent.registration().refused.cancel(error);
      forget(sent.registration(), error);
    }
  }

  private void forget(Registration registration, TurnwireException error) {
    if (registrations.remove(registration.definition.getName(), registration)) {
      registration.gone = true;
      if (registration.error == null) {
        registration.error = error;
      }
      notifyAll();
    }
  }

  private void send(HostRequest.Builder frame) {
    if (stream != null) {
      stream.requests.onNext(frame.build());
    }
  }

  /** One Host stream. */
  private final class Stream implements StreamObserver<HostResponse> {
    final CountDownLatch end = new CountDownLatch(1);
    ClientCallStreamObserver<HostRequest> requests;
    TurnwireException error;

    TurnwireException awaitEnd() throws InterruptedException {
      end.await();
      return error;
    }

    @Override
    public void onNext(HostResponse frame) {
      receive(this, frame);
    }

    @Override
    public void onError(Throwable failure) {
      disconnect(this, TurnwireException.from(failure));
    }

    @Override
    public void onCompleted() {
      disconnect(
          this, new TurnwireException(Status.Code.UNAVAILABLE, "the server ended the Host stream"));
    }
  }
}
