package io.turnwire;

import io.turnwire.v1.AuditEntry;
import io.turnwire.v1.BacktestProgress;
import io.turnwire.v1.BacktestReport;
import io.turnwire.v1.BacktestRulesRequest;
import io.turnwire.v1.Effect;
import io.turnwire.v1.KillSwitch;
import io.turnwire.v1.ListAuditRequest;
import io.turnwire.v1.ListAuditResponse;
import io.turnwire.v1.ListEffectsRequest;
import io.turnwire.v1.ListEffectsResponse;
import io.turnwire.v1.ListKillSwitchesRequest;
import io.turnwire.v1.ListToolsRequest;
import io.turnwire.v1.ListToolsResponse;
import io.turnwire.v1.RuleReport;
import io.turnwire.v1.SetKillSwitchRequest;
import io.turnwire.v1.SetKillSwitchResponse;
import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;

/** The client's methods that look up tools and their calls, and gate them. */
abstract class ToolVerbs extends SessionVerbs {
  ToolVerbs(Connection connection) {
    super(connection);
  }

  /** Returns the tools of an inline agent with no settings. */
  public ListToolsResponse listTools() throws InterruptedException {
    return listTools(AgentOptions.builder().build());
  }

  /**
   * Returns the tools that an agent would be allowed, and warnings about sources that could not be
   * listed.
   */
  public ListToolsResponse listTools(AgentOptions options) throws InterruptedException {
    var request = ListToolsRequest.newBuilder().setAgent(options.agent);
    var whole = ListToolsResponse.newBuilder();
    do {
      whole
          .clearNextPageToken()
          .mergeFrom(connection.retry(() -> connection.tools().listTools(request.build())));
      request.setPageToken(whole.getNextPageToken());
    } while (!whole.getNextPageToken().isEmpty());
    return whole.build();
  }

  /** Returns the calls that changed something, or may have, newest first. */
  public Pages<Effect> listEffects() {
    return listEffects(ListEffectsRequest.getDefaultInstance());
  }

  /**
   * Returns a tool's effects with one key.
   *
   * @param key a value for each path of {@link Tool.Builder#oncePer}, in any order
   */
  public Pages<Effect> listEffects(String toolName, List<?> key) {
    // On the wire an empty key is no filter, and every other order's effects would pass for this
    // one's.
    if (key.isEmpty() || key.stream().anyMatch(Objects::isNull)) {
      throw new IllegalArgumentException(
          "key must have a value for each path of oncePer, not " + key);
    }
    var request = ListEffectsRequest.newBuilder().setToolName(toolName);
    key.forEach(value -> request.addKey(keyText(value)));
    return listEffects(request.build());
  }

  /** Returns those of a tool or a session. In the request, an empty key is one that is left out. */
  public Pages<Effect> listEffects(ListEffectsRequest request) {
    return connection.pages(
        token -> connection.tools().listEffects(request.toBuilder().setPageToken(token).build()),
        ListEffectsResponse::getEffectsList,
        ListEffectsResponse::getNextPageToken);
  }

  private static String keyText(Object value) {
    String json = Content.json(value);
    return json.startsWith("\"") ? Content.parse(json, String.class, "key") : json;
  }

  /** Returns the decisions of gates, approvers and operators, newest first. */
  public Pages<AuditEntry> listAudit() {
    return listAudit("");
  }

  /** Returns those about one run. */
  public Pages<AuditEntry> listAudit(String runId) {
    var request = ListAuditRequest.newBuilder().setRunId(runId).build();
    return connection.pages(
        token -> connection.tools().listAudit(request.toBuilder().setPageToken(token).build()),
        ListAuditResponse::getEntriesList,
        ListAuditResponse::getNextPageToken);
  }

  /** Blocks calls of every tool. */
  public SetKillSwitchResponse setKillSwitch() throws InterruptedException {
    return setKillSwitch("*");
  }

  /** Blocks calls of the tools that match a pattern, such as "*". The answer names them. */
  public SetKillSwitchResponse setKillSwitch(String toolPattern) throws InterruptedException {
    return setKillSwitch(toolPattern, true, "");
  }

  /** Engages a switch, or releases the one with this pattern. */
  public SetKillSwitchResponse setKillSwitch(String toolPattern, boolean engaged, String reason)
      throws InterruptedException {
    var request =
        SetKillSwitchRequest.newBuilder()
            .setKillSwitch(KillSwitch.newBuilder().setToolPattern(toolPattern).setReason(reason))
            .setEngaged(engaged)
            .build();
    return connection.retry(() -> connection.admin().setKillSwitch(request));
  }

  /** Returns the switches that are engaged. */
  public List<KillSwitch> listKillSwitches() throws InterruptedException {
    return connection
        .retry(
            () -> connection.admin().listKillSwitches(ListKillSwitchesRequest.getDefaultInstance()))
        .getKillSwitchesList();
  }

  /**
   * Judges stored calls by the {@code [[tool_rules]]} in a text, and changes nothing. A broken
   * connection throws.
   */
  public BacktestReport backtestRules(String draftToml) throws InterruptedException {
    return backtestRules(
        BacktestRulesRequest.newBuilder().setDraftToml(draftToml).build(), progress -> {});
  }

  /** Backtests on the calls since a time or of one agent, and reports its progress. */
  public BacktestReport backtestRules(
      BacktestRulesRequest request, Consumer<BacktestProgress> onProgress)
      throws InterruptedException {
    var report = BacktestReport.newBuilder();
    connection.streamOnce(
        () -> connection.admin().backtestRules(request),
        frame -> {
          for (RuleReport rule : frame.getReport().getRulesList()) {
            int index = rule.getIndex();
            (index < report.getRulesCount()
                    ? report.getRulesBuilder(index)
                    : report.addRulesBuilder())
                .mergeFrom(rule);
          }
          report.mergeFrom(frame.getReport().toBuilder().clearRules().build());
          if (frame.hasProgress()) {
            onProgress.accept(frame.getProgress());
          }
        });
    return report.build();
  }
}
