/** The tools and hooks that a run brings with it, which this process serves until the run ends. */

import { createHash, randomUUID } from "node:crypto";
import { isMessage, toBinary } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import type { Connection } from "./connection.js";
import { TurnwireError } from "./errors.js";
import { endOf, runFrames } from "./frames.js";
import * as pb from "./gen/index.js";
import type { Host } from "./host.js";
import type { Hosted } from "./options.js";
import { Toolset } from "./toolset.js";

/** A run's own tools, while this process serves them. */
export interface Lease {
  toolset: Toolset;
  connection: Connection;
  /** Aborted, with the error, if the server refuses to have them served. */
  refused: AbortSignal;
  release(): void;
}

/** One client's leases. */
export class Leases {
  readonly #connection: Connection;
  readonly #host: Host;
  /** By run id, for the runs that `wait` may be asked about. */
  readonly #kept = new Map<string, Lease>();

  constructor(connection: Connection, host: Host) {
    this.#connection = connection;
    this.#host = host;
  }

  of(runId: string): Lease | undefined {
    return this.#kept.get(runId);
  }

  /** Gives the request an id, and a toolset for what this process hosts. */
  async prepare(
    request: pb.Start | pb.InvokeRequest,
    hosted: Hosted,
    signal?: AbortSignal,
  ): Promise<Lease | undefined> {
    request.requestId ||= randomUUID();
    if (!hostsAnything(hosted)) return undefined;
    // A repeat of the request, even from a new process, must name the same toolset, and no other request may.
    const bytes = toBinary(isMessage(request, pb.StartSchema) ? pb.StartSchema : pb.InvokeRequestSchema, request);
    const name = `private-${createHash("sha256").update(bytes).digest("hex").slice(0, 32)}`;
    request.agent?.toolsets.push(name);
    return this.#lease(new Toolset(name, hosted.tools ?? [], hosted, true), signal);
  }

  /** Serves the tools of a run that was started elsewhere. */
  async takeBack(runId: string, hosted: Hosted, signal?: AbortSignal): Promise<Lease | undefined> {
    if (!hostsAnything(hosted)) return undefined;
    const { run } = await this.#connection.call((call) => this.#connection.stubs.agent.getRun({ runId }, call), signal);
    const name = run?.privateToolsets.at(-1);
    if (!name) {
      const message = `run ${runId} was started with no tools of its caller's, so there are none to take back`;
      throw new TurnwireError(message, { code: Code.FailedPrecondition, reason: "NO_PRIVATE_TOOLSET" });
    }
    return this.#keep(runId, await this.#lease(new Toolset(name, hosted.tools ?? [], hosted, true), signal));
  }

  /** Serves a lease's tools from here, if the client that had it has been closed. */
  async takeOver(runId: string, lease: Lease | undefined, signal?: AbortSignal): Promise<void> {
    if (!lease?.connection.isClosed || this.#kept.has(runId)) return;
    this.keepUntilEnd(runId, await this.#lease(lease.toolset, signal));
  }

  /** For a live run that nobody here follows. */
  keepUntilEnd(runId: string, lease: Lease | undefined): void {
    releaseAtEnd(this.#connection, runId, lease && this.#keep(runId, lease));
  }

  async #lease(toolset: Toolset, signal?: AbortSignal): Promise<Lease> {
    const refusal = new AbortController();
    const served = await this.#host.offer(toolset, signal, (error) => refusal.abort(error));
    return { toolset, connection: this.#connection, refused: refusal.signal, release: () => void served.drain() };
  }

  #keep(runId: string, lease: Lease): Lease {
    this.#kept.set(runId, lease);
    const release = () => {
      this.#kept.delete(runId);
      lease.release();
    };
    return { ...lease, release };
  }
}

function hostsAnything({ tools, beforeTool, afterTool, deps }: Hosted): boolean {
  if (tools && !Array.isArray(tools)) throw new TypeError("tools is a list, such as [refund]");
  if (tools?.length || beforeTool || afterTool) return true;
  if (deps === undefined) return false;
  throw new TypeError("deps reach only the tools and hooks given with them; a named toolset gets its own in `host`");
}

/** Follows a run that nobody else here does. If it cannot be followed, its tools stay until the client closes. */
export function releaseAtEnd(connection: Connection, runId: string, lease: Lease | undefined): void {
  if (!lease) return;
  endOf(runFrames(connection, { case: "attach", value: { runId } })).then(lease.release, (error) => {
    // A later start goes with its session's key to a fork.
    if (error instanceof TurnwireError && error.reason === "SESSION_KEY_MOVED") releaseAtEnd(connection, runId, lease);
  });
}

/** After any failure but a refusal, a run may exist and need its tools. */
export async function releasingIfRefused<T>(lease: Lease | undefined, starting: Promise<T>): Promise<T> {
  try {
    return await starting;
  } catch (error) {
    if (error instanceof TurnwireError && error.code !== Code.Unavailable) lease?.release();
    throw error;
  }
}
