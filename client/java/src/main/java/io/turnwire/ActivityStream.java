package io.turnwire;

import io.grpc.Context;
import io.turnwire.v1.Activity;
import io.turnwire.v1.WatchActivityRequest;
import io.turnwire.v1.WatchActivityResponse;
import java.util.ArrayDeque;
import java.util.Iterator;
import java.util.Queue;

/**
 * A tenant's activity, which goes on from its cursor after a break. It is iterated and closed as an
 * {@link EventStream} is.
 */
public final class ActivityStream implements Iterable<Activity>, AutoCloseable {
  private final WatchActivityRequest.Builder request;
  private final boolean wantsNone;
  private final Feed<WatchActivityResponse> feed;
  private final Queue<Activity> unread = new ArrayDeque<>();
  private volatile String cursor;

  /** Connects, which fixes the moment that "from now" means. */
  ActivityStream(Connection connection, ActivityFilter filter) throws InterruptedException {
    request = filter.request.toBuilder();
    wantsNone = filter.wantsNone;
    cursor = request.getCursor();
    feed =
        new Feed<>(
            connection, Context.ROOT, () -> connection.agents().watchActivity(request.build()));
    read();
  }

  /** Returns where to go on from, once the item that was last given has been handled. */
  public String cursor() {
    return cursor;
  }

  @Override
  public Iterator<Activity> iterator() {
    return new Pull<>(this::peek, item -> cursor = unread.remove().getCursor());
  }

  private Activity peek() throws InterruptedException {
    while (unread.isEmpty() && !feed.isClosed()) {
      read();
    }
    return unread.peek();
  }

  private void read() throws InterruptedException {
    WatchActivityResponse frame = feed.read();
    if (frame == null || frame.getCursor().isEmpty()) {
      return;
    }
    request.setCursor(frame.getCursor()).setFromNow(false);
    if (wantsNone || frame.getItemsCount() == 0) {
      cursor = frame.getCursor();
    } else {
      unread.addAll(frame.getItemsList());
    }
  }

  /** Ends the stream, and any loop over it. */
  @Override
  public void close() {
    feed.close();
  }
}
