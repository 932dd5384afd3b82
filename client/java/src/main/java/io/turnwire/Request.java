package io.turnwire;

import com.google.protobuf.Timestamp;
import io.turnwire.v1.Agent;
import io.turnwire.v1.Start;
import java.time.Duration;
import java.time.Instant;
import java.util.Objects;
import java.util.function.Consumer;

/** What a run is to do. It is immutable. */
public final class Request {
  final Start start;
  final Toolset tools;

  private Request(Builder builder) {
    start = builder.start.build();
    tools = builder.tools;
  }

  /** Returns a builder of a request with the user's message. An empty one means "continue". */
  public static Builder builder(String input) {
    var builder = new Builder();
    if (!input.isEmpty()) {
      builder.start.addInput(Content.text(input));
    }
    return builder;
  }

  /** A request's settings, all of which are optional. */
  public static final class Builder extends AgentBuilder<Builder> {
    private final Start.Builder start = Start.newBuilder();
    private Toolset tools = Toolset.of();

    private Builder() {}

    @Override
    Agent.Builder definition() {
      return start.getAgentBuilder();
    }

    @Override
    Builder self() {
      return this;
    }

    /** Names an agent, such as "support" or "support@3". */
    public Builder agent(String name) {
      start.getAgentBuilder().setName(name);
      return this;
    }

    /** Serves these tools from this process for this run alone, until it ends. */
    public Builder tools(Tool<?>... tools) {
      return tools(Toolset.of(tools));
    }

    /** Serves these tools and hooks from this process for this run alone, until it ends. */
    public Builder tools(Toolset tools) {
      this.tools = Objects.requireNonNull(tools, "tools");
      return this;
    }

    /** Stores the run now, to begin after this long. It replaces {@link #startAt}. */
    public Builder startAfter(Duration delay) {
      start.setStartAfterSeconds(delay.getSeconds() + delay.getNano() / 1e9);
      return this;
    }

    /** Stores the run now, to begin then. It replaces {@link #startAfter}. */
    public Builder startAt(Instant time) {
      start.setStartTime(
          Timestamp.newBuilder().setSeconds(time.getEpochSecond()).setNanos(time.getNano()));
      return this;
    }

    /** Goes on with a session. */
    public Builder sessionId(String sessionId) {
      start.setSessionId(sessionId);
      return this;
    }

    /** Gives your own name for a session, which its first use creates. */
    public Builder sessionKey(String sessionKey) {
      start.setSessionKey(sessionKey);
      return this;
    }

    /** Says whose session it is. */
    public Builder userKey(String userKey) {
      start.setUserKey(userKey);
      return this;
    }

    /** Adds a fact for tools and hooks. No model sees it. */
    public Builder metadata(String name, String value) {
      start.putMetadata(name, value);
      return this;
    }

    /**
     * Makes the request safe to repeat, even from another process. The default is a new random id
     * each time that it is used.
     */
    public Builder requestId(String requestId) {
      start.setRequestId(requestId);
      return this;
    }

    /**
     * Sets whatever else the protocol offers, such as images or a budget. Here an empty list is one
     * that is left out.
     */
    public Builder customize(Consumer<Start.Builder> change) {
      change.accept(start);
      return this;
    }

    /** Returns the request. */
    public Request build() {
      return new Request(this);
    }
  }
}
