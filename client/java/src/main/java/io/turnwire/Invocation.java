package io.turnwire;

import io.turnwire.v1.InvokeRequest;
import io.turnwire.v1.Start;
import java.util.Objects;

/** One tool to run with no model, for {@link TurnwireClient#invoke}. It is immutable. */
public final class Invocation {
  final Request request;
  private final String toolName;
  private final String argumentsJson;

  private Invocation(Builder builder) {
    request = new Request(builder);
    toolName = builder.toolName;
    argumentsJson = builder.argumentsJson;
  }

  /** Returns a builder of a call. Its arguments are a record or a map, or null for none. */
  public static Builder builder(String toolName, Object arguments) {
    return new Builder(toolName, arguments == null ? "{}" : Content.json(arguments));
  }

  /** {@code start} is the request's, with its id and its toolset. */
  InvokeRequest message(Start start) {
    return InvokeRequest.newBuilder()
        .setToolName(toolName)
        .setArgumentsJson(argumentsJson)
        .setReturnOnWait(request.returnOnWait)
        .setRequestId(start.getRequestId())
        .setSessionId(start.getSessionId())
        .setAgent(start.getAgent())
        .putAllMetadata(start.getMetadataMap())
        .setUserKey(start.getUserKey())
        .build();
  }

  /** An invocation's settings, which say where the tool comes from and which gates apply. */
  public static final class Builder extends RunBuilder<Builder> {
    private final String toolName;
    private final String argumentsJson;

    private Builder(String toolName, String argumentsJson) {
      this.toolName = Objects.requireNonNull(toolName, "toolName");
      this.argumentsJson = argumentsJson;
    }

    @Override
    Builder self() {
      return this;
    }

    /** Returns the invocation. */
    public Invocation build() {
      return new Invocation(this);
    }
  }
}
