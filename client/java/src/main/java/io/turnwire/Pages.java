package io.turnwire;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Queue;
import java.util.Spliterator;
import java.util.Spliterators;
import java.util.stream.Stream;
import java.util.stream.StreamSupport;

/**
 * A list on the server, which is fetched a page at a time as it is read. Each loop starts again
 * from the first. An interrupted loop throws {@link TurnwireException} and leaves the thread's flag
 * set.
 *
 * @param <T> its items
 */
public final class Pages<T> implements Iterable<T> {
  record Page<T>(List<T> items, String nextToken) {}

  interface Fetch<T> {
    Page<T> page(String token) throws InterruptedException;
  }

  private final Fetch<T> fetch;

  Pages(Fetch<T> fetch) {
    this.fetch = fetch;
  }

  @Override
  public Iterator<T> iterator() {
    var reader = new Reader();
    return new Pull<>(reader::peek, item -> reader.unread.remove());
  }

  /** Returns a stream that fetches only the pages that it needs. */
  public Stream<T> stream() {
    return StreamSupport.stream(
        Spliterators.spliteratorUnknownSize(iterator(), Spliterator.ORDERED), false);
  }

  /** Fetches every page. */
  public List<T> toList() throws InterruptedException {
    var reader = new Reader();
    var all = new ArrayList<T>();
    while (reader.peek() != null) {
      all.add(reader.unread.remove());
    }
    return all;
  }

  private final class Reader {
    final Queue<T> unread = new ArrayDeque<>();
    private String token = "";
    private boolean hasMore = true;

    T peek() throws InterruptedException {
      while (unread.isEmpty() && hasMore) {
        Page<T> page = fetch.page(token);
        unread.addAll(page.items());
        token = page.nextToken();
        hasMore = !token.isEmpty();
      }
      return unread.peek();
    }
  }
}
