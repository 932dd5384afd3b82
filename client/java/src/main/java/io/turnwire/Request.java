package io.turnwire;

import io.turnwire.v1.Block;
import io.turnwire.v1.Message;
import io.turnwire.v1.OnBusy;
import io.turnwire.v1.OnDisconnect;
import io.turnwire.v1.Start;
import java.time.Duration;
import java.time.Instant;
import java.util.List;
import java.util.function.Consumer;

/** What a run is to do. It is immutable. */
public final class Request {
  final Start start;
  final Toolset tools;
  final ApprovalHandler onApproval; // Null if there is none.
  final boolean returnOnWait;

  Request(RunBuilder<?> builder) {
    start = builder.start.build();
    tools = builder.tools;
    onApproval = builder.onApproval;
    returnOnWait = builder.returnOnWait;
  }

  /** Returns a builder of a request with the user's message. An empty one means "continue". */
  public static Builder builder(String input) {
    return builder(input.isEmpty() ? List.of() : List.of(Content.text(input)));
  }

  /** Returns a builder of a request whose message may have images and documents. */
  public static Builder builder(List<Block> input) {
    var builder = new Builder();
    builder.start.addAllInput(input);
    return builder;
  }

  /** A request's settings, all of which are optional. */
  public static final class Builder extends RunBuilder<Builder> {
    private Builder() {}

    @Override
    Builder self() {
      return this;
    }

    /** Stores the run now, to begin after this long. It replaces {@link #startAt}. */
    public Builder startAfter(Duration delay) {
      start.setStartAfterSeconds(delay.getSeconds() + delay.getNano() / 1e9);
      return this;
    }

    /** Stores the run now, to begin then. It replaces {@link #startAfter}. */
    public Builder startAt(Instant time) {
      start.setStartTime(Content.timestamp(time));
      return this;
    }

    /** Gives your own name for a session, which its first use creates. */
    public Builder sessionKey(String sessionKey) {
      start.setSessionKey(sessionKey);
      return this;
    }

    /** Says what to do if the session has a live run. By default the request is refused. */
    public Builder onBusy(OnBusy policy) {
      start.setOnBusy(policy);
      return this;
    }

    /** Says what becomes of the run if its {@link Run} is closed or lost. By default it goes on. */
    public Builder onDisconnect(OnDisconnect policy) {
      start.setOnDisconnect(policy);
      return this;
    }

    /** Adds a fact for the model. */
    public Builder signal(String name, String value) {
      start.putSignals(name, value);
      return this;
    }

    /** Gives a new session its title. */
    public Builder title(String title) {
      start.setTitle(title);
      return this;
    }

    /** Gives your own id for the input, which its message keeps. */
    public Builder messageId(String messageId) {
      start.setMessageId(messageId);
      return this;
    }

    /** Gives a new session messages to begin from. */
    public Builder history(List<Message> messages) {
      start.clearHistory().addAllHistory(messages);
      return this;
    }

    /** Sets how long the server may hold deltas to merge them. */
    public Builder mergeDeltas(Duration window) {
      start.setMergeDeltasMs(Math.toIntExact(window.toMillis()));
      return this;
    }

    /** Sets whatever else the protocol offers. Here an empty list is one that is left out. */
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
