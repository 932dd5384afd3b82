package io.turnwire;

import io.turnwire.v1.Agent;

/**
 * An agent that is asked about and not run, as by {@link TurnwireClient#listTools}. It is
 * immutable.
 */
public final class AgentOptions {
  final Agent agent;

  private AgentOptions(Builder builder) {
    agent = builder.agent.build();
  }

  /** Returns a builder of an inline agent, unless it is given a name. */
  public static Builder builder() {
    return new Builder();
  }

  /** An agent's settings, all of which are optional. */
  public static final class Builder extends AgentBuilder<Builder> {
    private final Agent.Builder agent = Agent.newBuilder();

    private Builder() {}

    @Override
    Agent.Builder definition() {
      return agent;
    }

    @Override
    Builder self() {
      return this;
    }

    /** Names an agent, such as "support" or "support@3". */
    public Builder agent(String name) {
      agent.setName(name);
      return this;
    }

    /** Returns the options. */
    public AgentOptions build() {
      return new AgentOptions(this);
    }
  }
}
