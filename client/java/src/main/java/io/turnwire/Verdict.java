package io.turnwire;

/** A hook's answer. */
public sealed interface Verdict {
  /** Lets the call or the result pass unchanged. */
  record Pass() implements Verdict {}

  /** Blocks the call, or withholds its result. The model sees the reason. */
  record Deny(String reason) implements Verdict {}

  /**
   * Before a call, replaces its arguments with the value's JSON. After it, replaces its result with
   * anything that a tool may return.
   */
  record Replace(Object value) implements Verdict {}

  /**
   * Before a call, has a person approve it.
   *
   * @param arguments what replaces the call's arguments, or null to keep them
   */
  record NeedsApproval(String reason, Object arguments) implements Verdict {
    /** Keeps the call's arguments. */
    public NeedsApproval(String reason) {
      this(reason, null);
    }
  }
}
