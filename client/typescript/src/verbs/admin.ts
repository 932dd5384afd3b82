import { create, merge } from "@bufbuild/protobuf";
import { checkKeys, timestamp } from "../arguments.js";
import * as pb from "../gen/index.js";
import { AgentVerbs } from "./agents.js";

/** Which stored calls to judge. */
export interface BacktestOptions {
  since?: Date;
  agent?: string;
  onProgress?(progress: pb.BacktestProgress): void;
  /** Stops the backtest. */
  signal?: AbortSignal;
}

/** The client's methods that operate a tenant. */
export class AdminVerbs extends AgentVerbs {
  /** Blocks calls of the matching tools, or releases the block. The answer names the tools that it blocks. */
  async setKillSwitch(
    toolPattern = "*",
    options: { engaged?: boolean; reason?: string } = {},
  ): Promise<pb.SetKillSwitchResponse> {
    checkKeys(options, ["engaged", "reason"], "setKillSwitch");
    const request = { killSwitch: { toolPattern, reason: options.reason }, engaged: options.engaged ?? true };
    return this.connection.call((call) => this.stubs.admin.setKillSwitch(request, call));
  }

  async listKillSwitches(): Promise<pb.KillSwitch[]> {
    return (await this.connection.call((call) => this.stubs.admin.listKillSwitches({}, call))).killSwitches;
  }

  /** The tenant's webhooks, and how far behind each is. */
  async listWebhooks(): Promise<pb.Webhook[]> {
    return (await this.connection.call((call) => this.stubs.admin.listWebhooks({}, call))).webhooks;
  }

  /** Sends the tenant's disabled webhooks their backlogs, and ends any wait that a `Retry-After` asked for. */
  async resumeWebhooks(): Promise<void> {
    await this.connection.call((call) => this.stubs.admin.resumeWebhooks({}, call));
  }

  /** The tenant's connected hosts and their toolsets, its MCP servers, and the API keys in a cooldown. */
  getHealth(): Promise<pb.GetHealthResponse> {
    return this.connection.call((call) => this.stubs.admin.getHealth({}, call));
  }

  /** Judges stored calls by the `[[tool_rules]]` in a text, and changes nothing. A break throws. */
  async backtestRules(draftToml: string, options: BacktestOptions = {}): Promise<pb.BacktestReport> {
    checkKeys(options, ["since", "agent", "onProgress", "signal"], "backtestRules");
    const request = { draftToml, sinceTime: timestamp("since", options.since), agent: options.agent };
    const whole = create(pb.BacktestReportSchema);
    const frames = this.connection.streamOnce((call) => this.stubs.admin.backtestRules(request, call), options.signal);
    for await (const { report, progress } of frames) {
      for (const rule of report?.rules ?? []) {
        const earlier = whole.rules[rule.index];
        if (earlier) merge(pb.RuleReportSchema, earlier, rule);
        else whole.rules.push(rule);
      }
      if (report) merge(pb.BacktestReportSchema, whole, { ...report, rules: [] });
      if (progress) options.onProgress?.(progress);
    }
    return whole;
  }
}
