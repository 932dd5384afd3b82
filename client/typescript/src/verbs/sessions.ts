import { randomUUID } from "node:crypto";
import { create } from "@bufbuild/protobuf";
import { checkKeys } from "../arguments.js";
import { readBlob } from "../blobs.js";
import { Position } from "../events.js";
import * as pb from "../gen/index.js";
import { type AgentOptions, agentOnly } from "../options.js";
import { RunVerbs } from "./runs.js";

/** Which of a session's events to give. */
export interface WatchOptions {
  /** Give only the events after this sequence. */
  after?: bigint | number;
  /** End after the stored events, and do not wait for new ones. */
  stopAtEnd?: boolean;
  signal?: AbortSignal;
}

/** How much of a session to copy. The default is all. */
export interface ForkOptions {
  throughSequence?: bigint | number;
  /** To edit or regenerate, the sequence of the user's message. */
  beforeSequence?: bigint | number;
  title?: string;
  /** Moves the original's key to the copy, and aborts the original's runs. */
  takeSessionKey?: boolean;
}

/** The client's methods for sessions. */
export class SessionVerbs extends RunVerbs {
  /** By its id, or by its key and the user key that it was started with. */
  async getSession(which: string | { sessionKey: string; userKey?: string }): Promise<pb.Session> {
    if (typeof which !== "string") checkKeys(which, ["sessionKey", "userKey"], "getSession");
    const request = typeof which === "string" ? { sessionId: which } : which;
    const { session } = await this.connection.call((call) => this.stubs.session.getSession(request, call));
    return session ?? create(pb.SessionSchema);
  }

  /** Newest first. */
  listSessions(filter: { userKey?: string; sessionKey?: string } = {}): AsyncGenerator<pb.Session> {
    checkKeys(filter, ["userKey", "sessionKey"], "listSessions");
    return this.connection.list(this.stubs.session.listSessions, filter, (page) => page.sessions);
  }

  /** A session's messages, or one of its runs', oldest first. */
  messages(sessionId: string, options: { runId?: string; signal?: AbortSignal } = {}): AsyncGenerator<pb.Message> {
    checkKeys(options, ["runId", "signal"], "messages");
    const request = { sessionId, runId: options.runId };
    return this.connection.list(this.stubs.session.listMessages, request, (page) => page.messages, options.signal);
  }

  /** The messages that hold every word of the query, in sessions with exactly this user key, or in all. */
  searchSessions(
    query: string,
    filter: { userKey?: string; allUsers?: boolean; includeCalls?: boolean } = {},
  ): AsyncGenerator<pb.SearchHit> {
    checkKeys(filter, ["userKey", "allUsers", "includeCalls"], "searchSessions");
    return this.connection.list(this.stubs.session.searchSessions, { ...filter, query }, (page) => page.hits);
  }

  /** A session's stored events after a cursor, and then its live ones: each once, through any outage. */
  async *watch(sessionId: string, { after = 0, stopAtEnd, signal }: WatchOptions = {}): AsyncGenerator<pb.Event> {
    const position = new Position(BigInt(after));
    const frames = this.connection.stream(
      (call) => this.stubs.agent.watch({ sessionId, afterSequence: position.cursor, stopAtEnd }, call),
      signal,
    );
    for await (const { events } of frames) {
      for (const event of events) if (position.advance(event)) yield event;
    }
  }

  /** Copies a session. */
  async forkSession(sessionId: string, options: ForkOptions = {}): Promise<pb.Session> {
    checkKeys(options, ["throughSequence", "beforeSequence", "title", "takeSessionKey"], "forkSession");
    const { throughSequence = 0, beforeSequence = 0 } = options;
    const sequences = { throughSequence: BigInt(throughSequence), beforeSequence: BigInt(beforeSequence) };
    const request = { ...options, ...sequences, sessionId };
    const { session } = await this.connection.callOnce((call) => this.stubs.session.forkSession(request, call));
    return session ?? create(pb.SessionSchema);
  }

  /** Shortens what a model sees of the session. The log keeps everything. */
  async compactSession(sessionId: string, options: AgentOptions = {}): Promise<pb.CompactSessionResponse> {
    const agent = Object.keys(options).length ? agentOnly(options, "compactSession") : undefined;
    const request = { requestId: randomUUID(), sessionId, agent };
    return this.connection.wait((call) => this.stubs.session.compactSession(request, call));
  }

  async deleteSession(sessionId: string): Promise<void> {
    await this.connection.callOnce((call) => this.stubs.session.deleteSession({ sessionId }, call));
  }

  /** The content that a `blob` block, or its id, stands for. */
  blob(sessionId: string, blob: pb.Blob | string, options: { signal?: AbortSignal } = {}): Promise<Buffer> {
    return readBlob(this.connection, sessionId, typeof blob === "string" ? blob : blob.blobId, options.signal);
  }
}
