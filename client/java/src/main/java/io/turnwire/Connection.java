package io.turnwire;

import io.grpc.CallOptions;
import io.grpc.Channel;
import io.grpc.ClientCall;
import io.grpc.ClientInterceptor;
import io.grpc.ClientInterceptors;
import io.grpc.ClientStreamTracer;
import io.grpc.Context;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.grpc.stub.AbstractStub;
import io.turnwire.v1.AdminServiceGrpc;
import io.turnwire.v1.AgentServiceGrpc;
import io.turnwire.v1.SessionServiceGrpc;
import io.turnwire.v1.StoredAgentServiceGrpc;
import io.turnwire.v1.ToolServiceGrpc;
import io.turnwire.v1.UserServiceGrpc;
import io.turnwire.v1.WorkflowServiceGrpc;
import java.lang.System.Logger;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;

/** A client's channels and threads, and requests that outlive a broken connection. */
final class Connection {
  static final Logger LOG = System.getLogger("io.turnwire");

  final Channel channel;
  final Duration reconnectTimeout;
  final Tracing tracing;
  final ExecutorService threads = Executors.newCachedThreadPool(Connection::daemon);

  private final Channels channels;
  private final String address;
  private final boolean renewsToken;

  /** A request has been sent, so a failure is an outage and not a wrong address. */
  private volatile boolean reached;

  Connection(
      Channels channels, String address, Bearer token, Duration reconnectTimeout, Tracing tracing) {
    this.channels = channels;
    this.address = address;
    this.reconnectTimeout = reconnectTimeout;
    this.tracing = tracing;
    renewsToken = token != null && token.renews;
    ClientInterceptor authorized = withOptions(options -> options.withCallCredentials(token));
    channel =
        ClientInterceptors.intercept(channels, authorized, whenSent(() -> reached = true), tracing);
  }

  private static ClientInterceptor withOptions(UnaryOperator<CallOptions> change) {
    return new ClientInterceptor() {
      @Override
      public <Q, R> ClientCall<Q, R> interceptCall(
          MethodDescriptor<Q, R> method, CallOptions given, Channel next) {
        return next.newCall(method, change.apply(given));
      }
    };
  }

  private static ClientInterceptor whenSent(Runnable note) {
    var observer =
        new ClientStreamTracer.Factory() {
          @Override
          public ClientStreamTracer newClientStreamTracer(
              ClientStreamTracer.StreamInfo info, Metadata headers) {
            return new ClientStreamTracer() {
              @Override
              public void outboundHeaders() {
                note.run();
              }
            };
          }
        };
    return withOptions(options -> options.withStreamTracerFactory(observer));
  }

  private static Thread daemon(Runnable work) {
    var thread = new Thread(work, "turnwire");
    thread.setDaemon(true);
    return thread;
  }

  AgentServiceGrpc.AgentServiceBlockingStub agents() {
    return AgentServiceGrpc.newBlockingStub(channel);
  }

  SessionServiceGrpc.SessionServiceBlockingStub sessions() {
    return SessionServiceGrpc.newBlockingStub(channel);
  }

  StoredAgentServiceGrpc.StoredAgentServiceBlockingStub storedAgents() {
    return StoredAgentServiceGrpc.newBlockingStub(channel);
  }

  ToolServiceGrpc.ToolServiceBlockingStub tools() {
    return ToolServiceGrpc.newBlockingStub(channel);
  }

  UserServiceGrpc.UserServiceBlockingStub users() {
    return UserServiceGrpc.newBlockingStub(channel);
  }

  WorkflowServiceGrpc.WorkflowServiceBlockingStub workflows() {
    return WorkflowServiceGrpc.newBlockingStub(channel);
  }

  AdminServiceGrpc.AdminServiceBlockingStub admin() {
    return AdminServiceGrpc.newBlockingStub(channel);
  }

  /**
   * Makes attempts at a request that is safe to repeat, until one succeeds or the client gives up.
   */
  <T> T retry(Supplier<T> attempt) throws InterruptedException {
    var outage = new Outage(reconnectTimeout);
    while (true) {
      try {
        return attempt.get();
      } catch (StatusRuntimeException failure) {
        outage.sleepOrThrow(TurnwireException.from(failure));
      }
    }
  }

  /** Likewise for a wait on a run, which throws as soon as {@code refused} is cancelled. */
  <T> T retry(Context refused, Supplier<T> attempt) throws InterruptedException {
    Context.CancellableContext call = Context.current().withCancellation();
    Context.CancellationListener hangUp = context -> call.cancel(null);
    refused.addListener(hangUp, Runnable::run);
    Context previous = call.attach();
    try {
      return retry(attempt);
    } catch (TurnwireException error) {
      throw refused.cancellationCause() instanceof TurnwireException refusal ? refusal : error;
    } finally {
      refused.removeListener(hangUp);
      call.detachAndCancel(previous, null);
    }
  }

  /** Makes a request that is not safe to repeat. It is tried again only if it did nothing. */
  <S extends AbstractStub<S>, T> T once(S stub, Function<S, T> attempt)
      throws InterruptedException {
    var outage = new Outage(reconnectTimeout);
    while (true) {
      var sent = new AtomicBoolean();
      try {
        return attempt.apply(stub.withInterceptors(whenSent(() -> sent.set(true))));
      } catch (StatusRuntimeException failure) {
        var error = TurnwireException.from(failure);
        if (sent.get() && !error.didNothing()) {
          throwIfStopped();
          throw error;
        }
        outage.sleepOrThrow(error);
      }
    }
  }

  /** Returns every frame of a stream that ends by itself. After a break it starts again. */
  <T> List<T> readAll(Supplier<Iterator<T>> open) throws InterruptedException {
    return retry(
        () -> {
          var frames = new ArrayList<T>();
          open.get().forEachRemaining(frames::add);
          return frames;
        });
  }

  /** Reads a stream that is not safe to repeat. If {@code take} throws, the stream is cancelled. */
  <T> void streamOnce(Supplier<Iterator<T>> open, Consumer<T> take) throws InterruptedException {
    try (Context.CancellableContext call = Context.current().withCancellation()) {
      call.run(() -> open.get().forEachRemaining(take));
    } catch (StatusRuntimeException failure) {
      throwIfStopped();
      throw TurnwireException.from(failure);
    }
  }

  private void throwIfStopped() throws InterruptedException {
    if (isClosed()) {
      throw TurnwireException.closed();
    }
    if (Thread.interrupted()) {
      throw new InterruptedException();
    }
  }

  /** {@code fetch} takes a page's token. */
  <P, T> Pages<T> pages(
      Function<String, P> fetch, Function<P, List<T>> items, Function<P, String> nextToken) {
    return new Pages<>(
        token -> {
          P page = retry(() -> fetch.apply(token));
          return new Pages.Page<>(items.apply(page), nextToken.apply(page));
        });
  }

  static String newRequestId() {
    return UUID.randomUUID().toString();
  }

  static String orNewRequestId(String given) {
    return given.isEmpty() ? newRequestId() : given;
  }

  boolean wasReached() {
    return reached;
  }

  boolean isClosed() {
    return channels.isShutdown();
  }

  void close() {
    channels.shutdownNow();
    threads.shutdownNow();
  }

  /** Paces the attempts of one request or stream. */
  final class Outage {
    /** An attempt that lasted this long was working, as when a proxy cuts a long wait. */
    private static final Duration WORKING_AFTER = Duration.ofSeconds(1);

    private final Duration patience;
    private int failures;
    private long firstFailure;
    private long lastTry;
    private int tokenFailures;
    private long firstTokenFailure;

    Outage(Duration patience) {
      this.patience = patience;
    }

    /** Sleeps until the next attempt is due, or throws what is to be reported instead. */
    void sleepOrThrow(TurnwireException error) throws InterruptedException {
      throwIfStopped();
      if (renewsToken && error.isAboutToken()) {
        sleepForToken(error);
        return;
      }
      tokenFailures = 0;
      if (!error.isRetriable() || Context.current().isCancelled()) {
        throw error;
      }
      boolean fromTransport = error.reason().isEmpty();
      if (failures == 0 || (fromTransport && since(lastTry).compareTo(WORKING_AFTER) > 0)) {
        failures = 0;
        firstFailure = System.nanoTime();
      }
      if (!reached || since(firstFailure).plus(error.retryAfter()).compareTo(patience) >= 0) {
        throw fromTransport ? unreachable(error) : error;
      }
      sleep(Math.max(error.retryAfter().toMillis(), 25L << Math.min(failures++, 4)));
    }

    /**
     * Even a host gives up on a source that has no good token, since its owner must hear of that.
     */
    private void sleepForToken(TurnwireException error) throws InterruptedException {
      if (error.reason().equals("TOKEN_EXPIRED") && error.field().isEmpty()) {
        // The token was good when the request began.
        failures = 0;
        tokenFailures = 0;
      }
      if (tokenFailures == 0) {
        firstTokenFailure = System.nanoTime();
      }
      if (!reached
          || (tokenFailures > 0 && since(firstTokenFailure).compareTo(reconnectTimeout) >= 0)) {
        throw error;
      }
      sleep(25L << Math.min(tokenFailures++, 6));
    }

    private void sleep(long millis) throws InterruptedException {
      Thread.sleep(millis + ThreadLocalRandom.current().nextLong(millis / 2));
      channels.resetConnectBackoff(); // gRPC's own grows to two minutes.
      lastTry = System.nanoTime();
    }

    private TurnwireException unreachable(TurnwireException cause) {
      var error =
          new TurnwireException(
              Status.Code.UNAVAILABLE,
              "cannot reach a Turnwire server at " + address + ": " + cause.getMessage());
      error.initCause(cause);
      return error;
    }

    private static Duration since(long nanoTime) {
      return Duration.ofNanos(System.nanoTime() - nanoTime);
    }
  }
}
