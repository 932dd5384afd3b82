package io.turnwire;

import io.turnwire.v1.Approval;
import io.turnwire.v1.PendingCall;
import io.turnwire.v1.Receipt;
import java.util.List;

/**
 * How a run ended, or what it waits for.
 *
 * @param text the last reply
 * @param outputJson the answer that satisfied the agent's output schema
 * @param receipt empty while the run waits. Check its stop reason: a failed model or a spent budget
 *     throws nothing
 */
public record Result(
    String runId,
    String sessionId,
    String text,
    String outputJson,
    Receipt receipt,
    List<Approval> pendingApprovals,
    List<PendingCall> pendingCalls) {
  /** Returns whether the run has ended, and so has its receipt. */
  public boolean hasEnded() {
    return !receipt.equals(Receipt.getDefaultInstance());
  }
}
