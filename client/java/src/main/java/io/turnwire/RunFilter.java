package io.turnwire;

import io.turnwire.v1.ListRunsRequest;
import io.turnwire.v1.RunState;
import io.turnwire.v1.StopReason;
import java.time.Instant;
import java.util.List;

/** Chooses the runs of {@link TurnwireClient#listRuns}. It is immutable. */
public final class RunFilter {
  final ListRunsRequest request;

  /** On the wire, no stop reasons means all of them. */
  final boolean wantsNone;

  private RunFilter(Builder builder) {
    request = builder.request.build();
    wantsNone = builder.wantsNone;
  }

  /** Returns a builder that begins with all runs. */
  public static Builder builder() {
    return new Builder();
  }

  /** A filter's settings, all of which are optional. */
  public static final class Builder {
    private final ListRunsRequest.Builder request = ListRunsRequest.newBuilder();
    private boolean wantsNone;

    private Builder() {}

    /** Chooses one session's. */
    public Builder sessionId(String sessionId) {
      request.setSessionId(sessionId);
      return this;
    }

    /** Chooses those in one state. */
    public Builder state(RunState state) {
      request.setState(state);
      return this;
    }

    /** Chooses those that were accepted at this time or later. */
    public Builder since(Instant time) {
      request.setSinceTime(Content.timestamp(time));
      return this;
    }

    /** Chooses those that were accepted before this time. */
    public Builder before(Instant time) {
      request.setBeforeTime(Content.timestamp(time));
      return this;
    }

    /** Chooses those that ended for one of these reasons. An empty list means none. */
    public Builder stopReasons(List<StopReason> reasons) {
      request.clearStopReasons().addAllStopReasons(reasons);
      wantsNone = reasons.isEmpty();
      return this;
    }

    /** Chooses those of one agent, workflow or invoked tool. */
    public Builder name(String name) {
      request.setName(name);
      return this;
    }

    /** Chooses one user's. */
    public Builder userKey(String userKey) {
      request.setUserKey(userKey);
      return this;
    }

    /** Adds a pair that their metadata must have. */
    public Builder metadata(String name, String value) {
      request.putMetadata(name, value);
      return this;
    }

    /** Chooses those that were rated "up" or "down". */
    public Builder rated(String direction) {
      request.setRated(direction);
      return this;
    }

    /** Returns the filter. */
    public RunFilter build() {
      return new RunFilter(this);
    }
  }
}
