package io.turnwire;

import io.turnwire.v1.Ack;
import io.turnwire.v1.ApproveEdited;
import io.turnwire.v1.Command;
import io.turnwire.v1.Decide;

/** The methods that decide approvals, which both a client and a run have. */
abstract class ApprovalVerbs {
  abstract Ack send(Command.Builder command) throws InterruptedException;

  /** Lets a call run. */
  public Ack approve(String approvalId) throws InterruptedException {
    return approve(approvalId, "", null, "");
  }

  /** Lets a call run, with a reason for the audit log. */
  public Ack approve(String approvalId, String reason) throws InterruptedException {
    return approve(approvalId, reason, null, "");
  }

  /**
   * Lets a call run.
   *
   * @param arguments a record or a map that replaces the model's, or null to keep those
   * @param approver the person who decided, or ""
   */
  public Ack approve(String approvalId, String reason, Object arguments, String approver)
      throws InterruptedException {
    if (arguments == null) {
      return decide(approvalId, true, reason, approver);
    }
    var edit =
        ApproveEdited.newBuilder()
            .setApprovalId(approvalId)
            .setArgumentsJson(Content.json(arguments))
            .setReason(reason)
            .setApprover(approver);
    return send(Command.newBuilder().setApproveEdited(edit));
  }

  /** Denies a call. */
  public Ack deny(String approvalId) throws InterruptedException {
    return deny(approvalId, "", "");
  }

  /** Denies a call. The model sees the reason. */
  public Ack deny(String approvalId, String reason) throws InterruptedException {
    return deny(approvalId, reason, "");
  }

  /** Denies a call, and names the person who decided. */
  public Ack deny(String approvalId, String reason, String approver) throws InterruptedException {
    return decide(approvalId, false, reason, approver);
  }

  private Ack decide(String approvalId, boolean approve, String reason, String approver)
      throws InterruptedException {
    var decision = Decide.newBuilder().setApprovalId(approvalId).setApprove(approve);
    return send(Command.newBuilder().setDecide(decision.setReason(reason).setApprover(approver)));
  }
}
