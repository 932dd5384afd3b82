package io.turnwire;

import io.turnwire.v1.Call;
import io.turnwire.v1.CallResult;
import io.turnwire.v1.OutcomeUnknown;
import io.turnwire.v1.ToolOutput;
import java.lang.System.Logger.Level;

/** One call of a tool. Whatever the tool does becomes an answer. */
final class Execution {
  static final CallResult CANCELLED = CallResult.newBuilder().setCancelled(true).build();
  static final CallResult NOT_STARTED = CallResult.newBuilder().setNotStarted(true).build();
  static final CallResult ABANDONED = CallResult.newBuilder().setAbandoned(true).build();

  private Thread thread;
  private boolean cancelled;

  synchronized void cancel() {
    if (!cancelled && thread != null) {
      thread.interrupt();
    }
    cancelled = true;
  }

  /** Sets the thread that a cancel interrupts, and returns whether one has come. */
  private synchronized boolean runOn(Thread current) {
    thread = current;
    return cancelled;
  }

  CallResult run(Tool<?> tool, ToolContext context, Tracing tracing) {
    if (runOn(Thread.currentThread())) {
      return NOT_STARTED;
    }
    Object value;
    try {
      value = tracing.inSpan(context.call(), () -> tool.run(context));
    } catch (Throwable failure) {
      // Libraries report an interruption in many ways.
      return runOn(null) ? CANCELLED : failed(tool, context, failure);
    }
    runOn(null);
    if (value instanceof Throwable failure) { // As a result, it would pass for a success.
      return failed(tool, context, failure);
    }
    if (value instanceof Deferred deferred) {
      var wait = io.turnwire.v1.Deferred.newBuilder();
      if (!deferred.timeout().isZero()) {
        wait.setTimeoutSeconds(deferred.timeout().toMillis() / 1000.0);
      }
      return CallResult.newBuilder().setDeferred(wait).build();
    }
    return CallResult.newBuilder().setOutput(outputOrNote(value)).build();
  }

  private static CallResult failed(Tool<?> tool, ToolContext context, Throwable failure) {
    String cause = explain(failure, context.call());
    boolean inDoubt = !(failure instanceof ToolErrorException);
    if (inDoubt && tool.isUnknown(failure)) {
      return CallResult.newBuilder()
          .setOutcomeUnknown(OutcomeUnknown.newBuilder().setReason(cause))
          .build();
    }
    return CallResult.newBuilder()
        .setOutput(
            ToolOutput.newBuilder()
                .addContent(Content.text(cause))
                .setIsError(true)
                .setInDoubt(inDoubt))
        .build();
  }

  static String explain(Throwable failure, Call call) {
    Connection.LOG.log(
        Level.DEBUG, () -> call.getToolName() + " failed in call " + call.getCallId(), failure);
    if (failure instanceof ToolErrorException && failure.getMessage() != null) {
      return Content.remark(failure.getMessage());
    }
    String kind = failure.getClass().getSimpleName();
    return Content.remark(failure.getMessage() == null ? kind : kind + ": " + failure.getMessage());
  }

  /**
   * A tool that returned has taken effect. If a value that cannot be sent became an error, the
   * model would call again.
   */
  private static ToolOutput outputOrNote(Object value) {
    try {
      return Content.output(value);
    } catch (Throwable failure) {
      Connection.LOG.log(
          Level.WARNING, "a tool''s result cannot be sent: {0}", failure.getMessage());
      String note =
          "[Note: the tool ran, but its result cannot be sent: " + failure.getMessage() + "]";
      return ToolOutput.newBuilder()
          .addContent(Content.text(Content.remark(note)))
          .setIsError(value instanceof ToolOutput output && output.getIsError())
          .setInDoubt(value instanceof ToolOutput output && output.getInDoubt())
          .setTruncated(true)
          .build();
    }
  }
}
