package io.turnwire;

/**
 * Decides a run's approvals. It is asked once about each that is still pending, one at a time,
 * whether or not anyone reads the events. It may block, which holds up no other run.
 */
@FunctionalInterface
public interface ApprovalHandler {
  /**
   * Returns true to approve, false to deny, or null to leave it to a person.
   *
   * @throws Exception to decide nothing. Whoever waits on the run gets it as the cause of a {@link
   *     TurnwireException} with the reason {@code ON_APPROVAL_FAILED}
   */
  Boolean decide(PendingApproval approval) throws Exception;
}
