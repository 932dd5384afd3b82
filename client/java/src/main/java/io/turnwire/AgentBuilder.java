package io.turnwire;

import io.turnwire.v1.Agent;
import io.turnwire.v1.ToolDefinition;
import java.util.List;

/**
 * The settings of an agent, which a {@link Request} and an {@link AgentDefinition} share.
 *
 * @param <B> the builder itself
 */
public abstract class AgentBuilder<B extends AgentBuilder<B>> {
  AgentBuilder() {}

  abstract Agent.Builder definition();

  abstract B self();

  /** Chooses the model, as {@code provider:name}. */
  public B model(String model) {
    definition().setModel(model);
    return self();
  }

  /** Sets the system prompt. */
  public B instructions(String instructions) {
    definition().setInstructions(instructions);
    return self();
  }

  /** Adds a named toolset, which {@link TurnwireClient#host} serves from any process. */
  public B toolset(String name) {
    definition().addToolsets(name);
    return self();
  }

  /** Adds named toolsets. An empty list takes away a named agent's own. */
  public B toolsets(List<String> names) {
    definition().addAllToolsets(orNone(names, ""));
    return self();
  }

  /** Adds tools that have no host. An empty list takes away a named agent's own. */
  public B deferredTools(List<ToolDefinition> tools) {
    definition()
        .clearDeferredTools()
        .addAllDeferredTools(orNone(tools, ToolDefinition.getDefaultInstance()));
    return self();
  }

  /** Lets only the tools that match these patterns run. An empty list allows none. */
  public B allowedTools(List<String> patterns) {
    definition().clearAllowedTools().addAllAllowedTools(orNone(patterns, ""));
    return self();
  }

  /** Chooses the built-in tools. An empty list means none. */
  public B builtinTools(List<String> names) {
    definition().clearBuiltinTools().addAllBuiltinTools(orNone(names, ""));
    return self();
  }

  /** Chooses the MCP servers. An empty list means none. */
  public B mcpServers(List<String> names) {
    definition().clearMcpServers().addAllMcpServers(orNone(names, ""));
    return self();
  }

  /** Chooses the models to try when the first cannot answer. An empty list means none. */
  public B fallbackModels(List<String> models) {
    definition().clearFallbackModels().addAllFallbackModels(orNone(models, ""));
    return self();
  }

  /** Says what the agent is for. Its first line tells another agent's model when to choose it. */
  public B description(String description) {
    definition().setDescription(description);
    return self();
  }

  /** Chooses the agents that it may give the conversation to. An empty list means none. */
  public B handoffs(List<String> names) {
    definition().clearHandoffs().addAllHandoffs(orNone(names, ""));
    return self();
  }

  /** Chooses the agents that it may give a task to. An empty list means none. */
  public B subAgents(List<String> names) {
    definition().clearSubAgents().addAllSubAgents(orNone(names, ""));
    return self();
  }

  /** Has the model search for its tools. By default it does when they are too many for it. */
  public B toolSearch(boolean on) {
    definition().setToolSearch(on);
    return self();
  }

  /** Chooses, by patterns, the tools that it is shown even then. An empty list means none. */
  public B pinnedTools(List<String> patterns) {
    definition().clearPinnedTools().addAllPinnedTools(orNone(patterns, ""));
    return self();
  }

  /** On the wire an empty list is one that was left out, and one blank entry means none. */
  private static <T> List<T> orNone(List<T> list, T blank) {
    return list.isEmpty() ? List.of(blank) : list;
  }
}
