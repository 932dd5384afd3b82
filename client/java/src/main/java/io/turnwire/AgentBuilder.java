package io.turnwire;

import com.google.protobuf.Descriptors.FieldDescriptor;
import io.turnwire.v1.Agent;
import io.turnwire.v1.InterruptMode;
import io.turnwire.v1.Tier;
import io.turnwire.v1.ToolDefinition;
import java.math.BigDecimal;
import java.util.List;

/**
 * The settings of an agent, for every builder that describes one.
 *
 * @param <B> the builder itself
 */
public abstract class AgentBuilder<B extends AgentBuilder<B>> {
  AgentBuilder() {}

  abstract Agent.Builder definition();

  abstract B self();

  /** Begins from a definition, such as a stored version's. The other settings override it. */
  public B agent(Agent base) {
    Agent own = definition().build();
    definition().clear().mergeFrom(base);
    own.getAllFields().keySet().stream()
        .filter(FieldDescriptor::isRepeated)
        .forEach(definition()::clearField);
    definition().mergeFrom(own);
    return self();
  }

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

  /** Chooses the model that writes summaries and reviews memory. */
  public B auxiliaryModel(String model) {
    definition().setAuxiliaryModel(model);
    return self();
  }

  /** Sets the riskiest tier that may run. */
  public B riskCeiling(Tier tier) {
    definition().setRiskCeiling(tier);
    return self();
  }

  /** Has the model asked for a final answer after this many steps. */
  public B maxSteps(int steps) {
    definition().setMaxSteps(steps);
    return self();
  }

  /** Limits the tokens of the whole run. */
  public B maxTokens(long tokens) {
    definition().getBudgetBuilder().setMaxTokens(tokens);
    return self();
  }

  /** Limits what the run's model calls cost. */
  public B maxCostUsd(BigDecimal dollars) {
    definition().getBudgetBuilder().setMaxCostUsd(dollars.toPlainString());
    return self();
  }

  /** Limits the run's time, less its waits for approvals and results. */
  public B maxSeconds(double seconds) {
    definition().getBudgetBuilder().setMaxSeconds(seconds);
    return self();
  }

  /** Says what a steer does to running calls. */
  public B interruptMode(InterruptMode mode) {
    definition().setInterruptMode(mode);
    return self();
  }

  /** Runs calls one at a time. */
  public B sequentialTools(boolean on) {
    definition().setSequentialTools(on);
    return self();
  }

  /** Starts a call that is not read-only only after those before it have ended. */
  public B orderedWrites(boolean on) {
    definition().setOrderedWrites(on);
    return self();
  }

  /** Has the answer fit a record, which {@link Result#output} then reads. */
  public B output(Class<?> type) {
    definition().setOutputSchemaJson(Content.schema(type));
    return self();
  }

  /** Has the answer fit a JSON Schema. */
  public B outputSchemaJson(String schema) {
    definition().setOutputSchemaJson(schema);
    return self();
  }

  /** Sets the model's temperature. */
  public B temperature(double temperature) {
    definition().setTemperature(temperature);
    return self();
  }

  /** Limits the tokens of one reply. */
  public B maxOutputTokens(int tokens) {
    definition().setMaxOutputTokens(tokens);
    return self();
  }

  /** Sets how hard the model thinks, such as "low". */
  public B reasoningEffort(String effort) {
    definition().setReasoningEffort(effort);
    return self();
  }

  /** Says whether the model states its reason for each call, as it does by default. */
  public B traceIntent(boolean on) {
    definition().setTraceIntent(on);
    return self();
  }

  /** Sets how often one call may give one result before the model is warned. */
  public B maxRepeats(int repeats) {
    definition().setMaxRepeats(repeats);
    return self();
  }

  /** On the wire an empty list is one that was left out, and one blank entry means none. */
  private static <T> List<T> orNone(List<T> list, T blank) {
    return list.isEmpty() ? List.of(blank) : list;
  }
}
