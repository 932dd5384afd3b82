package io.turnwire;

import io.grpc.Status;
import io.grpc.StatusException;
import io.grpc.StatusRuntimeException;
import java.io.EOFException;
import java.io.IOException;
import java.io.InterruptedIOException;
import java.net.ConnectException;
import java.net.NoRouteToHostException;
import java.net.SocketException;
import java.net.SocketTimeoutException;
import java.net.UnknownHostException;
import java.nio.channels.ClosedChannelException;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CancellationException;
import java.util.regex.Pattern;
import javax.net.ssl.SSLHandshakeException;

/** Tells from a tool's exception whether its outcome is unknown. Any other is still in doubt. */
public final class Failures {
  // Other libraries' classes are matched by name, so that the SDK depends on none of them.
  private static final Pattern CONNECT_FAILURES =
      Pattern.compile("(.*Connect|.*ConnectionRequest|.*Pool(Acquire)?)TimeoutException");
  private static final Pattern LOST_CONNECTIONS =
      Pattern.compile(
          "(.*Timeout|ConnectionClosed|NoHttpResponse|PrematureClose|StreamReset|TruncatedChunk)Exception");
  // The JDK and OkHttp have no class for these.
  private static final Pattern CUT_SHORT =
      Pattern.compile(
          "RST_STREAM|GOAWAY|Premature EOF|unexpected end of stream|^timeout$|^Canceled$");
  private static final List<String> STATUS_GETTERS =
      List.of("getStatusCode", "statusCode", "status", "code");

  private Failures() {}

  /**
   * Returns whether the chain of causes holds a timeout, an interruption, a lost connection, or an
   * HTTP status of 408 or 500 and up. A failure to connect does not count.
   */
  public static boolean wentUnanswered(Throwable failure) {
    List<Throwable> causes = causes(failure);
    return causes.stream().noneMatch(Failures::neverConnected)
        && causes.stream().anyMatch(Failures::broke);
  }

  static List<Throwable> causes(Throwable failure) {
    var causes = new ArrayList<Throwable>();
    for (Throwable each = failure; each != null && !causes.contains(each); each = each.getCause()) {
      causes.add(each);
    }
    return causes;
  }

  private static boolean neverConnected(Throwable failure) {
    return failure instanceof ConnectException
        || failure instanceof UnknownHostException
        || failure instanceof NoRouteToHostException
        || failure instanceof SSLHandshakeException
        || (failure instanceof SocketTimeoutException
            && "connect timed out".equalsIgnoreCase(failure.getMessage()))
        || CONNECT_FAILURES.matcher(failure.getClass().getSimpleName()).matches();
  }

  private static boolean broke(Throwable failure) {
    if (failure instanceof StatusRuntimeException || failure instanceof StatusException) {
      Status.Code code = Status.fromThrowable(failure).getCode();
      return code == Status.Code.DEADLINE_EXCEEDED
          || code == Status.Code.UNAVAILABLE
          || code == Status.Code.CANCELLED;
    }
    return failure instanceof SocketException
        || failure instanceof InterruptedIOException
        || failure instanceof InterruptedException
        || failure instanceof CancellationException
        || failure instanceof EOFException
        || failure instanceof ClosedChannelException
        || LOST_CONNECTIONS.matcher(failure.getClass().getSimpleName()).matches()
        || (failure instanceof IOException
            && CUT_SHORT.matcher(String.valueOf(failure.getMessage())).find())
        || STATUS_GETTERS.stream().anyMatch(name -> leavesUnknown(get(failure, name)));
  }

  /** An exception with a status of success is about an answer that could not be read. */
  private static boolean leavesUnknown(Object status) {
    Object number = status instanceof Integer ? status : get(status, "value"); // Spring wraps it.
    return number instanceof Integer code && (code / 100 == 2 || code == 408 || code / 100 == 5);
  }

  /** Returns what the method of that name gives, or null. */
  private static Object get(Object target, String name) {
    if (target == null) {
      return null;
    }
    try {
      var method = target.getClass().getMethod(name);
      method.trySetAccessible(); // Its class may not be public.
      return method.invoke(target);
    } catch (ReflectiveOperationException e) {
      return null;
    }
  }
}
