package io.turnwire;

/**
 * Thrown by a tool that cannot tell whether it took effect. The model then cannot call it again
 * without approval. A timeout or a lost connection has the same effect: see {@link
 * Failures#wentUnanswered}.
 */
public class OutcomeUnknownException extends RuntimeException {
  private static final long serialVersionUID = 1L;

  /** The model and the operator see the reason. */
  public OutcomeUnknownException(String reason) {
    super(reason);
  }

  /** The model and the operator see the reason. */
  public OutcomeUnknownException(String reason, Throwable cause) {
    super(reason, cause);
  }
}
