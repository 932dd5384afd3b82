import type * as pb from "./gen/index.js";

/** What a reader has been given of a run's or a session's events, so that it gets nothing twice. */
export class Position {
  /** The sequence of the last durable event. */
  cursor: bigint;
  #reply = "";
  /** How many bytes of each block of that reply have been given. */
  readonly #given = new Map<string, number>();

  constructor(cursor: bigint) {
    this.cursor = cursor;
  }

  /** Moves past an event, and says whether to give it. A delta loses the text that was already given. */
  advance({ sequence, runId, kind }: pb.Event): boolean {
    if (sequence > 0n) {
      if (sequence <= this.cursor) return false;
      this.cursor = sequence;
    } else if (kind.case === "previewDiscarded") {
      if (this.#reply === `${runId} ${kind.value.modelCall}`) this.#given.clear();
    } else if (kind.case === "textDelta" || kind.case === "thinkingDelta" || kind.case === "argumentsDelta") {
      return this.#trim(kind.value, `${runId} ${kind.value.modelCall}`, `${kind.case} ${kind.value.block}`);
    }
    return true;
  }

  /** A delta that follows a hole is held back: the server sends the text so far again. */
  #trim(delta: pb.Delta, reply: string, block: string): boolean {
    if (reply !== this.#reply) {
      this.#reply = reply;
      this.#given.clear();
    }
    const given = this.#given.get(block) ?? 0;
    const repeated = given - Number(delta.offset);
    const bytes = Buffer.from(delta.text);
    if (repeated < 0 || repeated >= bytes.length) return false;
    delta.text = bytes.toString("utf8", repeated);
    delta.offset = BigInt(given);
    this.#given.set(block, given + bytes.length - repeated);
    return true;
  }
}
