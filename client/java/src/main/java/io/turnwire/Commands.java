package io.turnwire;

import io.turnwire.v1.ApproveEdited;
import io.turnwire.v1.Command;
import io.turnwire.v1.Decide;
import io.turnwire.v1.ResolveCall;
import io.turnwire.v1.ToolOutput;

/** The commands that both a client and a run can send. */
final class Commands {
  private Commands() {}

  static Command.Builder approve(
      String approvalId, String reason, Object arguments, String approver) {
    if (arguments == null) {
      return Command.newBuilder()
          .setDecide(decision(approvalId, reason, approver).setApprove(true));
    }
    return Command.newBuilder()
        .setApproveEdited(
            ApproveEdited.newBuilder()
                .setApprovalId(approvalId)
                .setArgumentsJson(Content.json(arguments))
                .setReason(reason)
                .setApprover(approver));
  }

  static Command.Builder deny(String approvalId, String reason, String approver) {
    return Command.newBuilder().setDecide(decision(approvalId, reason, approver));
  }

  private static Decide.Builder decision(String approvalId, String reason, String approver) {
    return Decide.newBuilder().setApprovalId(approvalId).setReason(reason).setApprover(approver);
  }

  static Command.Builder resolve(String sessionId, String callId, Object result) {
    ToolOutput output = Content.output(result);
    return Command.newBuilder()
        .setResolveCall(
            ResolveCall.newBuilder()
                .setSessionId(sessionId)
                .setCallId(callId)
                .addAllContent(output.getContentList())
                .setDetailsJson(output.getDetailsJson())
                .setIsError(output.getIsError()));
  }
}
