package io.turnwire;

import io.grpc.Context;
import io.grpc.StatusRuntimeException;
import java.util.Iterator;
import java.util.function.Supplier;

/** The frames of a streaming call, which is opened when it is read and again after each break. */
final class Feed<T> {
  private final Connection connection;
  private final Context refused;
  private final Supplier<Iterator<T>> open;
  private Iterator<T> frames;
  private volatile Context.CancellableContext call;
  private volatile boolean closed;

  /** Reading throws once {@code refused} is cancelled. */
  Feed(Connection connection, Context refused, Supplier<Iterator<T>> open) {
    this.connection = connection;
    this.refused = refused;
    this.open = open;
  }

  /** Waits for a frame. After the last it closes the feed and returns null. */
  T read() throws InterruptedException {
    T frame = connection.retry(this::readOnce);
    if (frame == null) {
      close();
    }
    return frame;
  }

  private T readOnce() {
    try {
      if (frames == null && !closed) {
        call = refused.withCancellation();
        call.run(() -> frames = open.get());
      }
      return !closed && frames.hasNext() ? frames.next() : null;
    } catch (StatusRuntimeException failure) {
      frames = null;
      hangUp();
      throw refused.cancellationCause() instanceof TurnwireException refusal ? refusal : failure;
    }
  }

  /** Ends the current call. A reader takes that for a break, and opens another. */
  void hangUp() {
    if (call != null) {
      call.cancel(null);
    }
  }

  boolean isClosed() {
    return closed;
  }

  void close() {
    closed = true;
    hangUp();
  }
}
