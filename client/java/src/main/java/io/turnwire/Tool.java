package io.turnwire;

import io.turnwire.v1.Tier;
import io.turnwire.v1.ToolDefinition;
import java.lang.System.Logger.Level;
import java.time.Duration;
import java.util.List;
import java.util.Objects;
import java.util.Optional;
import java.util.function.Consumer;
import java.util.function.Predicate;

/**
 * Something that a model can call. It is immutable.
 *
 * <p>Its schema is made from the record {@code A}. Every component is required unless it is an
 * {@link Optional}. Jackson's {@code @JsonProperty} names one, and {@code @JsonPropertyDescription}
 * describes it.
 *
 * @param <A> the record of its arguments
 */
public final class Tool<A> {
  /**
   * A function of one call. Each runs on a thread of its own.
   *
   * @param <A> the record of the call's arguments
   * @param <R> what it returns
   */
  @FunctionalInterface
  public interface Handler<A, R> {
    R handle(A arguments, ToolContext context) throws Exception;
  }

  private static final int MAX_KEY_PATHS = 8;

  final ToolDefinition definition;
  private final Class<A> type;
  private final Handler<A, ?> handler;
  private final Handler<A, String> preview;
  private final Handler<A, Optional<?>> reconcile;
  private final Predicate<A> needsApproval;
  private final Predicate<Throwable> unknownOn;

  private Tool(Builder<A> builder, Handler<A, ?> handler) {
    var described =
        builder
            .definition
            .clone()
            .setHasPreview(builder.preview != null)
            .setHasReconcile(builder.reconcile != null);
    if (described.getInputSchemaJson().isEmpty()) {
      described.setInputSchemaJson(Content.schema(builder.type));
    }
    definition = described.build();
    checkKey(definition);
    type = builder.type;
    this.handler = Objects.requireNonNull(handler, "handler");
    preview = builder.preview;
    reconcile = builder.reconcile;
    needsApproval = builder.needsApproval;
    unknownOn = builder.unknownOn;
  }

  /** Returns a builder of a tool with this name and record of arguments. */
  public static <A> Builder<A> builder(String name, Class<A> arguments) {
    return new Builder<>(name, arguments);
  }

  Object run(ToolContext context) throws Exception {
    A arguments;
    try {
      arguments = context.arguments(type);
    } catch (IllegalArgumentException e) {
      throw new ToolErrorException(e.getMessage(), e);
    }
    return handler.handle(arguments, context);
  }

  String preview(ToolContext context) throws Exception {
    return preview.handle(context.arguments(type), context);
  }

  Optional<?> reconcile(ToolContext context) throws Exception {
    return reconcile.handle(context.arguments(type), context);
  }

  boolean hasCondition() {
    return needsApproval != null;
  }

  boolean needsApproval(String argumentsJson) {
    return hasCondition() && needsApproval.test(Content.arguments(argumentsJson, type));
  }

  boolean isUnknown(Throwable failure) {
    boolean harmless = definition.getIdempotent() || definition.getTier() == Tier.TIER_READ_ONLY;
    try {
      return Failures.causes(failure).stream().anyMatch(OutcomeUnknownException.class::isInstance)
          || (!harmless && unknownOn.test(failure));
    } catch (RuntimeException e) {
      Connection.LOG.log(Level.WARNING, "unknownOn failed, so the outcome is unknown", e);
      return true;
    }
  }

  private static void checkKey(ToolDefinition definition) {
    String name = definition.getName();
    if (definition.hasOnceWithinSeconds() && definition.getOncePerCount() == 0) {
      throw new IllegalArgumentException(name + ": onceWithin needs oncePer");
    }
    for (String path : definition.getOncePerList()) {
      if (!Content.mayHave(definition.getInputSchemaJson(), path)) {
        throw new IllegalArgumentException(
            name
                + ": oncePer has \""
                + path
                + "\", which is not the JSON name of one of its arguments");
      }
    }
  }

  /**
   * A tool's settings, all of which are optional.
   *
   * @param <A> the record of its arguments
   */
  public static final class Builder<A> {
    private final ToolDefinition.Builder definition = ToolDefinition.newBuilder();
    private final Class<A> type;
    private Handler<A, String> preview;
    private Handler<A, Optional<?>> reconcile;
    private Predicate<A> needsApproval;
    private Predicate<Throwable> unknownOn = Failures::wentUnanswered;

    private Builder(String name, Class<A> type) {
      definition.setName(name);
      this.type = Objects.requireNonNull(type, "arguments");
    }

    /** Tells the model what the tool does. */
    public Builder<A> description(String description) {
      definition.setDescription(description);
      return this;
    }

    /** Says how risky it is. With no tier it runs unasked. */
    public Builder<A> tier(Tier tier) {
      definition.setTier(tier);
      return this;
    }

    /**
     * Says that running it twice with one call id is harmless, so that a lost call may be sent
     * again.
     */
    public Builder<A> idempotent() {
      definition.setIdempotent(true);
      return this;
    }

    /**
     * Gives the JSON names of the arguments that say what it acts on, such as "order_id" or
     * "order.id". A second call with the same values needs approval.
     */
    public Builder<A> oncePer(String... paths) {
      if (paths.length < 1 || paths.length > MAX_KEY_PATHS) {
        throw new IllegalArgumentException(
            definition.getName() + ": oncePer takes 1 to " + MAX_KEY_PATHS + " arguments");
      }
      definition.clearOncePer().addAllOncePer(List.of(paths));
      return this;
    }

    /** Sets for how long a call holds its {@link #oncePer} key. The default is for ever. */
    public Builder<A> onceWithin(Duration window) {
      if (window.toMillis() <= 0) {
        throw new IllegalArgumentException(
            definition.getName() + ": onceWithin must be at least a millisecond");
      }
      definition.setOnceWithinSeconds(window.toMillis() / 1000.0);
      return this;
    }

    /** Says that the same call is meant to be made again and again, as a poll is. */
    public Builder<A> repeatable() {
      definition.setRepeatable(true);
      return this;
    }

    /** Sets how long a call may run. The default is the server's. */
    public Builder<A> timeout(Duration timeout) {
      definition.setTimeoutSeconds(timeout.toMillis() / 1000.0);
      return this;
    }

    /** Says what a call would do, for its approver. It must change nothing. */
    public Builder<A> preview(Handler<A, String> preview) {
      this.preview = Objects.requireNonNull(preview, "preview");
      return this;
    }

    /** Has a person approve the calls whose arguments meet a condition. */
    public Builder<A> needsApproval(Predicate<A> condition) {
      needsApproval = Objects.requireNonNull(condition, "condition");
      return this;
    }

    /**
     * Looks up a call whose outcome is unknown. It gives the call's result if it took effect, and
     * {@code Optional.empty()} if it is not found.
     */
    public Builder<A> reconcile(Handler<A, Optional<?>> lookup) {
      reconcile = Objects.requireNonNull(lookup, "lookup");
      return this;
    }

    /**
     * Chooses the exceptions that leave the outcome unknown, in place of {@link
     * Failures#wentUnanswered}. It is not asked about a tool that is idempotent or read-only.
     */
    public Builder<A> unknownOn(Predicate<Throwable> test) {
      unknownOn = Objects.requireNonNull(test, "test");
      return this;
    }

    /** Sets whatever else the protocol offers, such as a label or a schema of your own. */
    public Builder<A> customize(Consumer<ToolDefinition.Builder> change) {
      change.accept(definition);
      return this;
    }

    /**
     * Returns the tool. Its thread is interrupted if the server cancels the call.
     *
     * <p>A {@code String} or a {@link io.turnwire.v1.ToolOutput} goes to the model as it is, and
     * any other value as JSON. {@link Deferred} says that the result will come later. The model
     * sees an exception's message. Throw {@link ToolErrorException} if nothing happened, and see
     * {@link OutcomeUnknownException}.
     */
    public Tool<A> build(Handler<A, ?> handler) {
      return new Tool<>(this, handler);
    }
  }
}
