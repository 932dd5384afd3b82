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
import java.util.Arrays;
import java.util.List;
import java.util.regex.Pattern;
import javax.net.ssl.SSLHandshakeException;

/** Tells from a tool's exception whether the tool may have taken effect all the same. */
public final class Failures {
  // Other libraries' classes are matched by name, so that the SDK depends on none of them.
  private static final Pattern CONNECT_FAILURES =
      Pattern.compile("(.*Connect|.*ConnectionRequest|.*Pool(Acquire)?)TimeoutException");
  private static final Pattern LOST_CONNECTIONS =
      Pattern.compile(
          "(.*Timeout|ConnectionClosed|NoHttpResponse|PrematureClose|StreamReset|TruncatedChunk)Exception");

  private Failures() {}

  /**
   * Returns whether the chain of causes holds a timeout or a lost connection, after a request could
   * have been sent. A failure to connect does not count.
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
      return code == Status.Code.DEADLINE_EXCEEDED || code == Status.Code.UNAVAILABLE;
    }
    return failure instanceof SocketException
        || failure instanceof InterruptedIOException
        || failure instanceof EOFException
        || failure instanceof ClosedChannelException
        || LOST_CONNECTIONS.matcher(failure.getClass().getSimpleName()).matches()
        || (failure instanceof IOException && thrownByTheJdksHttp(failure));
  }

  /** It reports a reset stream or a reply that was cut short as a plain IOException. */
  private static boolean thrownByTheJdksHttp(Throwable failure) {
    return Arrays.stream(failure.getStackTrace())
        .limit(1)
        .map(StackTraceElement::getClassName)
        .anyMatch(
            name ->
                name.startsWith("jdk.internal.net.http.") || name.startsWith("sun.net.www.http."));
  }
}
