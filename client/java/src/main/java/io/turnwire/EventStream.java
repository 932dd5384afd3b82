package io.turnwire;

import io.grpc.Context;
import io.turnwire.v1.Event;
import io.turnwire.v1.RunResponse;
import java.util.ArrayDeque;
import java.util.Iterator;
import java.util.Queue;
import java.util.function.LongFunction;

/**
 * Events that go on from their cursor after a break: each durable one once and in order, and deltas
 * that can simply be appended.
 *
 * <p>One thread may iterate at a time, and a later loop goes on from where the last one stopped.
 * Any thread may close it. An iterator cannot throw {@link InterruptedException}, so an interrupted
 * one throws {@link TurnwireException} and leaves the thread's flag set.
 */
public final class EventStream implements Iterable<Event>, AutoCloseable {
  private final Feed<RunResponse> feed;
  private final Queue<Event> unread = new ArrayDeque<>();
  private final Previews previews = new Previews();
  private LongFunction<Iterator<RunResponse>> open;
  private Event peeked;
  private volatile long cursor;

  /** Reading throws once {@code refused}, which is that of a run's own tools, is cancelled. */
  EventStream(
      Connection connection,
      Context refused,
      long cursor,
      LongFunction<Iterator<RunResponse>> open) {
    resumeWith(cursor, open);
    feed = new Feed<>(connection, refused, () -> this.open.apply(this.cursor));
  }

  /** Sets how the stream is opened after a break. */
  void resumeWith(long cursor, LongFunction<Iterator<RunResponse>> open) {
    this.cursor = cursor;
    this.open = open;
  }

  /** Returns the sequence of the last durable event that was given. */
  public long cursor() {
    return cursor;
  }

  @Override
  public Iterator<Event> iterator() {
    return new Pull<>(this::peek, event -> take());
  }

  /** Waits for the next event, and returns null if there will be none. */
  Event peek() throws InterruptedException {
    while (peeked == null && !feed.isClosed()) {
      Event event = unread.poll();
      if (event == null) {
        read();
      } else if (event.getSequence() == 0) {
        peeked = previews.trim(event);
      } else if (event.getSequence() > cursor) {
        peeked = event;
      }
    }
    return peeked;
  }

  /** Moves past the event that {@link #peek} found. */
  Event take() {
    Event event = peeked;
    peeked = null;
    cursor = Math.max(cursor, event.getSequence());
    return event;
  }

  /**
   * Waits for a frame and keeps its events. After the last it closes the stream and returns null.
   */
  RunResponse read() throws InterruptedException {
    RunResponse frame = feed.read();
    if (frame != null) {
      unread.addAll(frame.getEventsList());
    }
    return frame;
  }

  void hangUp() {
    feed.hangUp();
  }

  /** Ends the stream, and any loop over it. */
  @Override
  public void close() {
    feed.close();
  }
}
