package io.turnwire;

import io.grpc.Context;
import java.time.Duration;

/** A toolset that is being served. */
public final class Registration implements AutoCloseable {
  final io.turnwire.v1.Toolset definition;
  final Toolset toolset;

  /** Cancelled, with the error, if the server will not have the toolset served. */
  final Context.CancellableContext refused = Context.ROOT.withCancellation();

  private final Host host;

  // The host's lock guards the rest.
  int users = 1; // A private toolset has one for each request that named it.
  boolean accepted; // On the current stream.
  boolean withdrawing;
  boolean gone;
  TurnwireException error; // Why it is gone, unless it was withdrawn.

  Registration(Host host, io.turnwire.v1.Toolset definition, Toolset toolset) {
    this.host = host;
    this.definition = definition;
    this.toolset = toolset;
  }

  /**
   * Blocks until the toolset is withdrawn or the client is closed.
   *
   * @throws TurnwireException if the server refused the toolset when it was offered again
   */
  public void await() throws InterruptedException {
    host.await(Host.FOREVER, () -> gone);
    if (error != null && !error.reason().equals("CLIENT_CLOSED")) {
      throw error;
    }
  }

  /**
   * Takes no more calls, and waits until the server has the results of the running ones.
   *
   * @return false if the time ran out. The calls then go on until the client is closed
   */
  public boolean drain(Duration timeout) throws InterruptedException {
    close();
    return host.await(timeout, () -> gone && !host.holdsCallOf(this));
  }

  /** Drains for as long as it takes. */
  public void drain() throws InterruptedException {
    drain(Host.FOREVER);
  }

  /** Closes it, and waits briefly until the server knows, so that no later run is sent here. */
  public void stop() throws InterruptedException {
    close();
    host.await(Host.FAREWELL, () -> gone);
  }

  /** Takes no more calls. Those that are running go on. */
  @Override
  public void close() {
    host.release(this);
  }
}
