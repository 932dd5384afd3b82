package io.turnwire;

import io.turnwire.v1.ToolOutput;
import java.util.Collection;
import java.util.List;
import java.util.Objects;
import java.util.Optional;

/**
 * Tools and hooks that are served together. It is immutable.
 *
 * <p>Its hooks are asked about every call of a run that uses it, whoever serves the tool. A hook
 * that throws blocks the call or withholds its result.
 */
public final class Toolset {
  /** Sees a call before the server's gates do. */
  @FunctionalInterface
  public interface BeforeHook {
    Verdict before(ToolContext context) throws Exception;
  }

  /** Sees a result before anyone else does. */
  @FunctionalInterface
  public interface AfterHook {
    Verdict after(ToolContext context, ToolOutput output) throws Exception;
  }

  private final List<Tool<?>> tools;
  final BeforeHook before;
  final AfterHook after;

  private Toolset(List<Tool<?>> tools, BeforeHook before, AfterHook after) {
    this.tools = tools;
    this.before = before;
    this.after = after;
  }

  /** Returns a toolset with no hooks. */
  public static Toolset of(Tool<?>... tools) {
    return of(List.of(tools));
  }

  /** Returns a toolset with no hooks. */
  public static Toolset of(Collection<? extends Tool<?>> tools) {
    return new Toolset(List.copyOf(tools), null, null);
  }

  /** Returns a copy with this before-hook. */
  public Toolset withBefore(BeforeHook hook) {
    return new Toolset(tools, Objects.requireNonNull(hook, "hook"), after);
  }

  /** Returns a copy with this after-hook. */
  public Toolset withAfter(AfterHook hook) {
    return new Toolset(tools, before, Objects.requireNonNull(hook, "hook"));
  }

  boolean isEmpty() {
    return tools.isEmpty() && before == null && after == null;
  }

  Optional<Tool<?>> find(String name) {
    return tools.stream().filter(tool -> tool.definition.getName().equals(name)).findFirst();
  }

  io.turnwire.v1.Toolset define(String name, boolean isPrivate) {
    var definition =
        io.turnwire.v1.Toolset.newBuilder()
            .setName(name)
            .setPrivate(isPrivate)
            .setBeforeToolHook(before != null || tools.stream().anyMatch(Tool::hasCondition))
            .setAfterToolHook(after != null);
    tools.forEach(tool -> definition.addTools(tool.definition));
    return Content.sendable(definition.build());
  }
}
