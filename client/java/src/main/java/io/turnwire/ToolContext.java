package io.turnwire;

import io.turnwire.v1.Call;
import java.util.function.Consumer;

/** The call that a tool or a hook is asked about. */
public final class ToolContext {
  private final Call call;
  private final Consumer<String> progress;

  /** Makes a context, as a test of your own tool would. */
  public ToolContext(Call call, Consumer<String> progress) {
    this.call = call;
    this.progress = progress;
  }

  /**
   * Returns the id that is the same on every delivery. Give it to downstream services as the
   * idempotency key.
   */
  public String callId() {
    return call.getCallId();
  }

  /**
   * Returns all that the server says of the call: its tool, run, session, tenant, user key and
   * metadata, and its agent with that one's version, allowed tools and active skills.
   */
  public Call call() {
    return call;
  }

  /** Parses the call's arguments, with every number exact. */
  public <T> T arguments(Class<T> type) {
    return Content.arguments(call.getArgumentsJson(), type);
  }

  /** Shows text to whoever watches the run. It never waits for the network. */
  public void progress(String text) {
    progress.accept(text);
  }
}
