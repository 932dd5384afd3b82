package io.turnwire;

import io.turnwire.v1.Agent;
import io.turnwire.v1.Start;
import java.util.Objects;

/**
 * The settings that a {@link Request} and an {@link Invocation} share.
 *
 * @param <B> the builder itself
 */
public abstract class RunBuilder<B extends RunBuilder<B>> extends AgentBuilder<B> {
  final Start.Builder start = Start.newBuilder();
  Toolset tools = Toolset.of();
  ApprovalHandler onApproval;
  boolean returnOnWait;

  RunBuilder() {}

  @Override
  Agent.Builder definition() {
    return start.getAgentBuilder();
  }

  /** Names an agent, such as "support" or "support@3". */
  public B agent(String name) {
    start.getAgentBuilder().setName(name);
    return self();
  }

  /** Serves these tools from this process for this run alone, until it ends. */
  public B tools(Tool<?>... tools) {
    return tools(Toolset.of(tools));
  }

  /** Serves these tools and hooks from this process for this run alone, until it ends. */
  public B tools(Toolset tools) {
    this.tools = Objects.requireNonNull(tools, "tools");
    return self();
  }

  /** Goes on with a session. */
  public B sessionId(String sessionId) {
    start.setSessionId(sessionId);
    return self();
  }

  /** Says whose session it is. */
  public B userKey(String userKey) {
    start.setUserKey(userKey);
    return self();
  }

  /** Adds a fact for tools and hooks. No model sees it. */
  public B metadata(String name, String value) {
    start.putMetadata(name, value);
    return self();
  }

  /**
   * Makes the request safe to repeat, even from another process. The default is a new random id
   * each time that it is used.
   */
  public B requestId(String requestId) {
    start.setRequestId(requestId);
    return self();
  }

  /** Has a function decide the run's approvals. */
  public B onApproval(ApprovalHandler handler) {
    onApproval = Objects.requireNonNull(handler, "handler");
    return self();
  }

  /** Has {@code ask} and {@code invoke} return also for a call that someone else is to resolve. */
  public B returnOnWait() {
    returnOnWait = true;
    return self();
  }
}
