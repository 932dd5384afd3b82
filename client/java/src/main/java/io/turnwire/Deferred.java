package io.turnwire;

import java.time.Duration;

/**
 * What a tool returns when its result will come later, by {@link TurnwireClient#resolve}.
 *
 * @param timeout how long to wait for it, or zero for the server's default
 */
public record Deferred(Duration timeout) {
  /** Refuses a negative timeout. */
  public Deferred {
    if (timeout.isNegative()) {
      throw new IllegalArgumentException("the timeout is negative: " + timeout);
    }
  }

  /** Waits for as long as the server does by default. */
  public Deferred() {
    this(Duration.ZERO);
  }
}
