package io.turnwire;

import io.turnwire.v1.Attach;
import io.turnwire.v1.OnDisconnect;
import java.util.Objects;

/** How to join a run, for {@link TurnwireClient#attach(Attachment)}. It is immutable. */
public final class Attachment {
  final Attach attach;
  final Toolset tools;
  final ApprovalHandler onApproval; // Null if there is none.

  private Attachment(Builder builder) {
    attach = builder.attach.build();
    tools = builder.tools;
    onApproval = builder.onApproval;
  }

  /** Returns a builder that joins a run at its first event. */
  public static Builder builder(String runId) {
    var builder = new Builder();
    builder.attach.setRunId(runId);
    return builder;
  }

  /** An attachment's settings, all of which are optional. */
  public static final class Builder {
    private final Attach.Builder attach = Attach.newBuilder();
    private Toolset tools = Toolset.of();
    private ApprovalHandler onApproval;

    private Builder() {}

    /** Goes on after the last event that you have handled. */
    public Builder afterSequence(long sequence) {
      attach.setAfterSequence(sequence);
      return this;
    }

    /** Says what becomes of the run if its {@link Run} is closed or lost. By default it goes on. */
    public Builder onDisconnect(OnDisconnect policy) {
      attach.setOnDisconnect(policy);
      return this;
    }

    /** Serves from here the tools and hooks that the run's request brought. */
    public Builder tools(Toolset tools) {
      this.tools = Objects.requireNonNull(tools, "tools");
      return this;
    }

    /** Has a function decide the run's approvals, those that already wait included. */
    public Builder onApproval(ApprovalHandler handler) {
      onApproval = Objects.requireNonNull(handler, "handler");
      return this;
    }

    /** Returns the attachment. */
    public Attachment build() {
      return new Attachment(this);
    }
  }
}
