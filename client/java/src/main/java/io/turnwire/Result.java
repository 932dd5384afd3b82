package io.turnwire;

import io.grpc.Status;
import io.turnwire.v1.Approval;
import io.turnwire.v1.AskResponse;
import io.turnwire.v1.Citation;
import io.turnwire.v1.Message;
import io.turnwire.v1.PendingCall;
import io.turnwire.v1.Receipt;
import io.turnwire.v1.StopReason;
import io.turnwire.v1.ToolResult;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.stream.Collectors;
import java.util.stream.Stream;

/** How a run ended, or what it waits for. It is immutable. */
public final class Result {
  /** What any client needs to wait again. Null for the result of a {@link Run}. */
  final Waits.Origin origin;

  private final AskResponse answer;
  private final ToolResult toolResult;

  Result(AskResponse answer, ToolResult toolResult, Waits.Origin origin) {
    this.answer = answer;
    this.toolResult = toolResult;
    this.origin = origin;
  }

  /** Returns the run's id. */
  public String runId() {
    return answer.getRunId();
  }

  /** Returns its session's id. */
  public String sessionId() {
    return answer.getSessionId();
  }

  /** Returns the last reply, or the text of an invoked tool's result. */
  public String text() {
    return answer.getText();
  }

  /** Returns the run's messages, oldest first. */
  public List<Message> messages() {
    return answer.getMessagesList();
  }

  /** Returns the answer that satisfied the output schema, or "". */
  public String outputJson() {
    return answer.getOutputJson();
  }

  /** Parses that answer, if there is one, with every number exact. */
  public <T> Optional<T> output(Class<T> type) {
    return outputJson().isEmpty()
        ? Optional.empty()
        : Optional.ofNullable(Content.parse(outputJson(), type, "output"));
  }

  /** Returns what an invoked tool gave, once its call has ended. */
  public Optional<ToolResult> toolResult() {
    return Optional.ofNullable(toolResult);
  }

  /** Returns why the run stopped and what it spent. It is empty while the run waits. */
  public Receipt receipt() {
    return answer.getReceipt();
  }

  /** Returns the approvals that the run waits for. */
  public List<Approval> pendingApprovals() {
    return answer.getPendingApprovalsList();
  }

  /** Returns the calls whose results the run waits for. */
  public List<PendingCall> pendingCalls() {
    return answer.getPendingCallsList();
  }

  /** Returns whether the run has ended, and so has its receipt. */
  public boolean hasEnded() {
    return answer.hasReceipt();
  }

  /** Returns why the run ended, such as "completed" or "budget_exceeded", or "" while it waits. */
  public String stopReason() {
    return Content.name(receipt().getStopReason(), "STOP_REASON_");
  }

  /** Returns the sources that the run's replies cite, in order and each once. */
  public List<Citation> citations() {
    var cited = new LinkedHashMap<List<String>, Citation>();
    messages().stream()
        .flatMap(message -> message.getContentList().stream())
        .flatMap(block -> block.getCitationsList().stream())
        .forEach(each -> cited.put(List.of(each.getUrl(), each.getCitedText()), each));
    return List.copyOf(cited.values());
  }

  /**
   * Returns this result if the run completed.
   *
   * @throws TurnwireException if it did not. The message has the receipt's cause, and the reason is
   *     the stop reason in capitals, or {@code WAITING}
   */
  public Result throwIfFailed() {
    if (!hasEnded()) {
      String waits =
          Stream.concat(
                  pendingApprovals().stream()
                      .map(
                          each ->
                              "approval of " + each.getToolName() + " (" + each.getReason() + ")"),
                  pendingCalls().stream().map(each -> "the result of " + each.getToolName()))
              .collect(Collectors.joining(" and "));
      throw new TurnwireException(
          Status.Code.FAILED_PRECONDITION, "run " + runId() + " waits for " + waits, "WAITING");
    }
    if (receipt().getStopReason() != StopReason.STOP_REASON_COMPLETED) {
      String cause = Content.name(receipt().getError().getCause(), "FAILURE_CAUSE_");
      String detail = receipt().getError().getMessage();
      String message =
          "run "
              + runId()
              + " ended as "
              + stopReason()
              + (cause.isEmpty() ? "" : " (" + cause + ")")
              + (detail.isEmpty() ? "" : ": " + detail);
      throw new TurnwireException(
          Status.Code.FAILED_PRECONDITION, message, stopReason().toUpperCase(Locale.ROOT));
    }
    return this;
  }

  @Override
  public String toString() {
    return "Result[runId=%s, stopReason=%s, text=%s]".formatted(runId(), stopReason(), text());
  }
}
