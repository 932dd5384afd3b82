import { randomUUID } from "node:crypto";
import { create, isMessage, merge } from "@bufbuild/protobuf";
import type { CallOptions } from "@connectrpc/connect";
import { checkKeys, timestamp } from "../arguments.js";
import * as pb from "../gen/index.js";
import { type AgentDefinition, agentMessage } from "../options.js";
import { all } from "./base.js";
import { UserVerbs } from "./users.js";

/** How a version of an agent is stored. */
export interface PutAgentOptions
  extends Partial<Pick<pb.PutAgentRequest, "extends" | "expectedVersion" | "endUsers" | "requestId">> {
  /** `false` stores a draft. */
  publish?: boolean;
  /** A version to edit. It gives whatever the definition, `extends` and `endUsers` leave out. */
  from?: pb.AgentVersion;
}

/** Which stored runs to rehearse, and how much that may cost. */
export interface RehearseOptions {
  since?: Date;
  rated?: "up" | "down";
  maxCostUsd?: string | number;
  onProgress?(progress: pb.RehearsalProgress): void;
  /** Stops the rehearsal. */
  signal?: AbortSignal;
}

/** The client's methods for a tenant's stored agents. */
export class AgentVerbs extends UserVerbs {
  /** Tries an agent, such as "support@8", on stored runs, and calls no tool. Its model costs money, so a break throws. */
  async rehearse(agent: string, options: RehearseOptions = {}): Promise<pb.RehearsalReport> {
    checkKeys(options, ["since", "rated", "maxCostUsd", "onProgress", "signal"], "rehearse");
    const { since, rated, maxCostUsd } = options;
    const request = { agent, sinceTime: timestamp("since", since), rated, maxCostUsd: maxCostUsd?.toString() };
    const report = create(pb.RehearsalReportSchema);
    const frames = this.connection.streamOnce((call) => this.stubs.admin.rehearse(request, call), options.signal);
    for await (const frame of frames) {
      if (frame.report) merge(pb.RehearsalReportSchema, report, frame.report);
      if (frame.progress) options.onProgress?.(frame.progress);
    }
    return report;
  }

  /** Stores a new version, which is whole unless `from` is given. Like the next four, it needs the scope `admin`. */
  async putAgent(name: string, definition: AgentDefinition, options: PutAgentOptions = {}): Promise<pb.AgentVersion> {
    const request = putMessage(name, definition, options);
    return this.#version((call) => this.stubs.storedAgent.putAgent(request, call));
  }

  /** With no `version`, the published one or, if none is, the newest. */
  getAgent(name: string, version = 0): Promise<pb.AgentVersion> {
    return this.#version((call) => this.stubs.storedAgent.getAgent({ name, version }, call));
  }

  /** A stored agent's versions, newest first. */
  listAgentVersions(name: string): AsyncGenerator<pb.AgentVersion> {
    return this.connection.list(this.stubs.storedAgent.listAgentVersions, { name }, (page) => page.versions);
  }

  /** Makes a version the one that runs. An earlier one rolls the agent back. */
  publishAgent(
    name: string,
    version: number,
    options: { expectedPublishedVersion?: number } = {},
  ): Promise<pb.AgentVersion> {
    checkKeys(options, ["expectedPublishedVersion"], "publishAgent");
    return this.#version((call) => this.stubs.storedAgent.publishAgent({ ...options, name, version }, call));
  }

  /** Stops an agent from being started, until a version is published again. */
  async archiveAgent(name: string): Promise<void> {
    await this.connection.call((call) => this.stubs.storedAgent.archiveAgent({ name }, call));
  }

  /** The agents in the server's config that this tenant may run, and then its stored ones. */
  listAgents(): Promise<pb.AgentSummary[]> {
    return all(this.connection.list(this.stubs.agent.listAgents, {}, (page) => page.agents));
  }

  async #version(request: (call: CallOptions) => Promise<{ version?: pb.AgentVersion }>): Promise<pb.AgentVersion> {
    return (await this.connection.call(request)).version ?? create(pb.AgentVersionSchema);
  }
}

function putMessage(name: string, definition: AgentDefinition, options: PutAgentOptions): pb.PutAgentRequest {
  checkKeys(options, ["extends", "expectedVersion", "publish", "from", "endUsers", "requestId"], "putAgent");
  // In `{ ...version.agent, allowedTools: [] }`, the list would pass for one that was left out, and allow every tool.
  if (isMessage(definition))
    throw new TypeError("give a plain object; to edit a version, give it as the option `from`");
  const { from, publish = true, requestId, expectedVersion } = options;
  const { extends: base = from?.extends, endUsers = from?.endUsers } = options;
  const kept = Object.entries(from?.agent ?? {}).filter(
    ([key, value]) => !key.startsWith("$") && !(Array.isArray(value) && !value.length),
  );
  const agent = agentMessage({ ...Object.fromEntries(kept), ...definition }, Boolean(base));
  return create(pb.PutAgentRequestSchema, {
    extends: base,
    endUsers,
    expectedVersion,
    name,
    agent,
    draft: !publish,
    requestId: requestId || randomUUID(),
  });
}
