package io.turnwire;

import io.turnwire.v1.WatchActivityRequest;
import java.util.List;

/** Chooses the items of {@link TurnwireClient#activity}. It is immutable. */
public final class ActivityFilter {
  final WatchActivityRequest request;

  /** On the wire, no types means all of them. */
  final boolean wantsNone;

  private ActivityFilter(Builder builder) {
    request = builder.request.build();
    wantsNone = builder.wantsNone;
  }

  /** Returns a builder that begins with all that is kept, and all that follows. */
  public static Builder builder() {
    return new Builder();
  }

  /** A filter's settings, all of which are optional. */
  public static final class Builder {
    private final WatchActivityRequest.Builder request = WatchActivityRequest.newBuilder();
    private boolean wantsNone;

    private Builder() {}

    /** Goes on after a cursor. */
    public Builder cursor(String cursor) {
      request.setCursor(cursor);
      return this;
    }

    /** Gives only what happens from now on, in place of a cursor. */
    public Builder fromNow() {
      request.setFromNow(true);
      return this;
    }

    /** Ends after all that is stored. */
    public Builder stopAtEnd() {
      request.setStopAtEnd(true);
      return this;
    }

    /** Chooses types, such as "run_ended". An empty list means none. */
    public Builder types(List<String> types) {
      request.clearTypes().addAllTypes(types);
      wantsNone = types.isEmpty();
      return this;
    }

    /** Chooses one user's sessions. */
    public Builder userKey(String userKey) {
      request.setUserKey(userKey);
      return this;
    }

    /** Returns the filter. */
    public ActivityFilter build() {
      return new ActivityFilter(this);
    }
  }
}
