package io.turnwire;

import io.grpc.Metadata;
import io.grpc.Status;
import io.turnwire.v1.Refusal;
import java.time.Duration;
import java.util.Objects;

/**
 * A request that the server refused, or that did not reach it. A run that fails is one only for
 * {@link Result#throwIfFailed}.
 */
public final class TurnwireException extends RuntimeException {
  private static final long serialVersionUID = 1L;

  private final Status.Code code;
  private final String reason;
  private final String field;
  private final Duration retryAfter;

  TurnwireException(Status.Code code, String message) {
    this(code, message, "", "", Duration.ZERO);
  }

  TurnwireException(Status.Code code, String message, String reason) {
    this(code, message, reason, "", Duration.ZERO);
  }

  TurnwireException(Refusal refusal) {
    this(
        Status.fromCodeValue(refusal.getCode()).getCode(),
        refusal.getMessage(),
        refusal.getReason(),
        refusal.getField(),
        Duration.ZERO);
  }

  private TurnwireException(
      Status.Code code, String message, String reason, String field, Duration retryAfter) {
    super(message);
    this.code = code;
    this.reason = reason;
    this.field = field;
    this.retryAfter = retryAfter;
  }

  /** Reads the error of a generated stub. */
  public static TurnwireException from(Throwable failure) {
    if (failure instanceof TurnwireException already) {
      return already;
    }
    Status status = Status.fromThrowable(failure);
    if (status.getCause() instanceof TurnwireException own) {
      return own;
    }
    Metadata trailers =
        Objects.requireNonNullElseGet(Status.trailersFromThrowable(failure), Metadata::new);
    String message = Objects.requireNonNullElse(status.getDescription(), status.getCode().name());
    String seconds = trailer(trailers, "turnwire-retry-after");
    var error =
        new TurnwireException(
            status.getCode(),
            status.getCause() == null ? message : message + ": " + status.getCause().getMessage(),
            trailer(trailers, "turnwire-reason"),
            trailer(trailers, "turnwire-field"),
            Duration.ofMillis(
                seconds.isEmpty() ? 0 : Math.round(Double.parseDouble(seconds) * 1000)));
    error.initCause(failure);
    return error;
  }

  private static String trailer(Metadata trailers, String name) {
    return Objects.requireNonNullElse(
        trailers.get(Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER)), "");
  }

  static TurnwireException closed() {
    return new TurnwireException(
        Status.Code.CANCELLED, "the client is closed", "CLIENT_CLOSED", "", Duration.ZERO);
  }

  /** For an iterator, which cannot throw {@link InterruptedException}. It sets the flag again. */
  static TurnwireException interrupted() {
    Thread.currentThread().interrupt();
    return new TurnwireException(Status.Code.CANCELLED, "the thread was interrupted");
  }

  static TurnwireException tokenFailed(Throwable cause) {
    String message = "the token function failed: " + cause;
    var error =
        new TurnwireException(Status.Code.UNAVAILABLE, message, "TOKEN_FAILED", "", Duration.ZERO);
    error.initCause(cause);
    return error;
  }

  /** Returns the gRPC status. */
  public Status.Code code() {
    return code;
  }

  /** Returns a constant such as {@code RUN_ENDED}, or "" for an error of the transport. */
  public String reason() {
    return reason;
  }

  /** Returns the field at fault, or "". */
  public String field() {
    return field;
  }

  /** Returns when the server may grant the same request, or zero if it did not say. */
  public Duration retryAfter() {
    return retryAfter;
  }

  boolean isAboutToken() {
    return reason.equals("TOKEN_EXPIRED") || reason.equals("TOKEN_FAILED");
  }

  /** The server turned the request away before it began. */
  boolean didNothing() {
    return !retryAfter.isZero() || (reason.equals("TOKEN_EXPIRED") && !field.isEmpty());
  }

  /** Proxies report a broken connection under many codes, but only the server gives a reason. */
  boolean isRetriable() {
    return switch (code) {
      case UNAVAILABLE -> true;
      case CANCELLED, INTERNAL, UNKNOWN, DEADLINE_EXCEEDED -> reason.isEmpty();
      default -> !retryAfter.isZero();
    };
  }
}
