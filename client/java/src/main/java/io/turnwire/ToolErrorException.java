package io.turnwire;

/**
 * Thrown by a tool that is certain that it did nothing. The model sees the message, and may try
 * again. After any other exception, even one that this caused, the call is in doubt: it may have
 * taken effect.
 */
public class ToolErrorException extends RuntimeException {
  private static final long serialVersionUID = 1L;

  /** The model sees the message. */
  public ToolErrorException(String message) {
    super(message);
  }

  /** The model sees the message. The failure is certain whatever the cause is. */
  public ToolErrorException(String message, Throwable cause) {
    super(message, cause);
  }
}
