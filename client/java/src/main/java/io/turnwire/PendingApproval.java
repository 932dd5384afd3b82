package io.turnwire;

import io.turnwire.v1.Approval;
import java.util.List;

/**
 * A call that waits for a decision.
 *
 * @param details all that the server says of it, such as its earlier effects and broken rules
 */
public record PendingApproval(Approval details) {
  /** Returns the id to decide it by. */
  public String approvalId() {
    return details.getApprovalId();
  }

  /** Returns the tool that would run. */
  public String toolName() {
    return details.getToolName();
  }

  /** Parses the arguments that the tool would get, with every number exact. */
  public <T> T arguments(Class<T> type) {
    return Content.argumentsToApprove(details.getArgumentsJson(), type);
  }

  /**
   * Returns why it is asked, for programs: "tier", "repeat", "unknown_outcome", "rule", "hook" or
   * "preview_changed".
   */
  public String cause() {
    return Content.name(details.getCause(), "APPROVAL_CAUSE_");
  }

  /** Returns why it is asked, in words. */
  public String reason() {
    return details.getReason();
  }

  /** Returns what the tool says that it would do, or "". */
  public String preview() {
    return details.getPreview();
  }

  /** Returns what the user has said that the model has yet to read. */
  public List<String> saidSince() {
    return details.getSaidSinceList();
  }
}
