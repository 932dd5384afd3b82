package io.turnwire;

import io.grpc.Status;
import io.turnwire.v1.Approval;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/** Puts one run's approvals to a handler, and sends its decisions. */
final class Approver {
  private static final Set<String> LOST_RACES = Set.of("APPROVAL_SETTLED", "RUN_ENDED");

  private final ApprovalHandler handler;
  private final Set<String> seen = ConcurrentHashMap.newKeySet();

  /** With a null handler it leaves all to a person. */
  Approver(ApprovalHandler handler) {
    this.handler = handler;
  }

  /** Returns true if the approval is newly known to be settled, by the handler or anyone else. */
  boolean settle(RunVerbs client, Approval shown) throws InterruptedException {
    String id = shown.getApprovalId();
    if (handler == null || seen.contains(id)) {
      return false;
    }
    // What was shown may be out of date, and an event lacks what the user has said since.
    Optional<Approval> pending =
        client.listApprovals(shown.getSessionId()).toList().stream()
            .filter(each -> each.getApprovalId().equals(id))
            .findFirst();
    if (!seen.add(id)) {
      return false;
    }
    if (pending.isEmpty()) {
      return true;
    }
    Boolean approved = ask(pending.get());
    if (approved == null) {
      return false;
    }
    try {
      if (approved) {
        client.approve(id);
      } else {
        client.deny(id);
      }
    } catch (TurnwireException error) {
      if (!LOST_RACES.contains(error.reason())) {
        throw error;
      }
    }
    return true;
  }

  private Boolean ask(Approval approval) throws InterruptedException {
    try {
      return handler.decide(new PendingApproval(approval));
    } catch (InterruptedException e) {
      throw e;
    } catch (Exception | Error failure) {
      String message =
          "onApproval failed, so run %s still waits for approval %s: %s"
              .formatted(approval.getRunId(), approval.getApprovalId(), failure);
      var error = new TurnwireException(Status.Code.UNKNOWN, message, "ON_APPROVAL_FAILED");
      error.initCause(failure);
      throw error;
    }
  }
}
