package io.turnwire;

import io.grpc.CallOptions;
import io.grpc.Channel;
import io.grpc.ClientCall;
import io.grpc.Context;
import io.grpc.ForwardingClientCall;
import io.grpc.ForwardingClientCallListener;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.turnwire.v1.AgentServiceGrpc;
import io.turnwire.v1.SessionServiceGrpc;
import io.turnwire.v1.ToolServiceGrpc;
import io.turnwire.v1.UserServiceGrpc;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.Semaphore;
import java.util.function.Supplier;
import java.util.stream.Stream;

/**
 * Spreads a client's calls over connections. A balancer limits the streams of each, often to 100,
 * and calls past that wait. So quick calls have a connection of their own, Host has another, and
 * calls that can last share as many more as they need.
 */
final class Channels extends Channel {
  private static final int LASTING_CALLS_EACH = 64;
  private static final Set<String> LASTING_UNARY_METHODS =
      Set.of(
          AgentServiceGrpc.getAskMethod().getFullMethodName(),
          ToolServiceGrpc.getInvokeMethod().getFullMethodName(),
          SessionServiceGrpc.getCompactSessionMethod().getFullMethodName(),
          UserServiceGrpc.getEraseUserMethod().getFullMethodName());

  private record Shared(ManagedChannel channel, Semaphore places) {}

  private final Supplier<ManagedChannel> open;
  private final ManagedChannel quick;
  private final ManagedChannel host;
  private final List<Shared> lasting = new CopyOnWriteArrayList<>();

  Channels(Supplier<ManagedChannel> open) {
    this.open = open;
    quick = open.get();
    host = open.get();
  }

  @Override
  public <Q, R> ClientCall<Q, R> newCall(MethodDescriptor<Q, R> method, CallOptions options) {
    String name = method.getFullMethodName();
    if (name.equals(ToolServiceGrpc.getHostMethod().getFullMethodName())) {
      return host.newCall(method, options);
    }
    if (method.getType() == MethodDescriptor.MethodType.UNARY
        && !LASTING_UNARY_METHODS.contains(name)) {
      return quick.newCall(method, options);
    }
    Shared shared = takePlace();
    return new LastingCall<>(shared.channel().newCall(method, options), shared.places());
  }

  private synchronized Shared takePlace() {
    for (Shared shared : lasting) {
      if (shared.places().tryAcquire()) {
        return shared;
      }
    }
    if (isShutdown()) {
      return new Shared(quick, new Semaphore(0)); // It fails the call.
    }
    var added = new Shared(open.get(), new Semaphore(LASTING_CALLS_EACH - 1));
    lasting.add(added);
    return added;
  }

  @Override
  public String authority() {
    return quick.authority();
  }

  void resetConnectBackoff() {
    all().forEach(ManagedChannel::resetConnectBackoff);
  }

  boolean isShutdown() {
    return quick.isShutdown();
  }

  synchronized void shutdownNow() {
    all().forEach(ManagedChannel::shutdownNow);
  }

  private Stream<ManagedChannel> all() {
    return Stream.concat(Stream.of(quick, host), lasting.stream().map(Shared::channel));
  }

  /**
   * Gives its place back when it ends or is cancelled. A blocking call that nobody reads any more
   * never hears of its end.
   */
  private static final class LastingCall<Q, R>
      extends ForwardingClientCall.SimpleForwardingClientCall<Q, R> {
    private final Context.CancellableContext life = Context.current().withCancellation();

    LastingCall(ClientCall<Q, R> call, Semaphore places) {
      super(call);
      life.addListener(ended -> places.release(), Runnable::run);
    }

    @Override
    public void start(Listener<R> listener, Metadata headers) {
      super.start(
          new ForwardingClientCallListener.SimpleForwardingClientCallListener<>(listener) {
            @Override
            public void onClose(Status status, Metadata trailers) {
              life.close();
              super.onClose(status, trailers);
            }
          },
          headers);
    }

    @Override
    public void cancel(String message, Throwable cause) {
      life.close();
      super.cancel(message, cause);
    }
  }
}
