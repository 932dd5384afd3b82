package io.turnwire;

import io.turnwire.v1.Agent;
import io.turnwire.v1.PutAgentRequest;
import java.util.function.Consumer;

/** A new version of a stored agent, for {@link TurnwireClient#putAgent}. It is immutable. */
public final class AgentDefinition {
  final PutAgentRequest request;

  private AgentDefinition(Builder builder) {
    request = builder.request.build();
  }

  /** Returns a builder of a version, which takes nothing from the one before. */
  public static Builder builder(String name) {
    var builder = new Builder();
    builder.request.setName(name);
    return builder;
  }

  /** A version's settings, all of which are optional. */
  public static final class Builder extends AgentBuilder<Builder> {
    private final PutAgentRequest.Builder request = PutAgentRequest.newBuilder();

    private Builder() {}

    @Override
    Agent.Builder definition() {
      return request.getAgentBuilder();
    }

    @Override
    Builder self() {
      return this;
    }

    /** Gives it the settings and the bounds of an agent in the server's config. */
    public Builder extending(String name) {
      request.setExtends(name);
      return this;
    }

    /** Has it refused unless this is the newest version so far. 0 means that there is none. */
    public Builder expectedVersion(int version) {
      request.setExpectedVersion(version);
      return this;
    }

    /** Stores it without publishing it. */
    public Builder draft() {
      request.setDraft(true);
      return this;
    }

    /** Says whether end users may start it. */
    public Builder endUsers(boolean allowed) {
      request.setEndUsers(allowed);
      return this;
    }

    /** Makes it safe to store again, even from another process. */
    public Builder requestId(String requestId) {
      request.setRequestId(requestId);
      return this;
    }

    /** Sets whatever else the protocol offers. Here an empty list is one that is left out. */
    public Builder customize(Consumer<PutAgentRequest.Builder> change) {
      change.accept(request);
      return this;
    }

    /** Returns the definition. */
    public AgentDefinition build() {
      return new AgentDefinition(this);
    }
  }
}
