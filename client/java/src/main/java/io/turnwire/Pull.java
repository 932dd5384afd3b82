package io.turnwire;

import java.util.Iterator;
import java.util.NoSuchElementException;
import java.util.function.Consumer;

/** An iterator over a source that blocks. */
final class Pull<T> implements Iterator<T> {
  interface Source<T> {
    /** Waits for the next item, and returns null if there will be none. It may be asked again. */
    T peek() throws InterruptedException;
  }

  private final Source<T> source;
  private final Consumer<T> movePast;

  Pull(Source<T> source, Consumer<T> movePast) {
    this.source = source;
    this.movePast = movePast;
  }

  @Override
  public boolean hasNext() {
    return peek() != null;
  }

  @Override
  public T next() {
    T item = peek();
    if (item == null) {
      throw new NoSuchElementException();
    }
    movePast.accept(item);
    return item;
  }

  private T peek() {
    try {
      return source.peek();
    } catch (InterruptedException e) {
      throw TurnwireException.interrupted();
    }
  }
}
