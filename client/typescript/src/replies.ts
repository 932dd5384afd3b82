/** A run's replies as text, from deltas that may be lost, dropped or begun again. */

import { textOf } from "./content.js";
import * as pb from "./gen/index.js";

const BLANK_LINE = "\n\n";

/** A step's reply so far. */
export interface Draft {
  text: string;
  isWhole: boolean;
}

/** Reads a run's events. It keeps its place, so a loop that is left with `break` can be taken up again. */
export class Replies {
  readonly #events: AsyncIterable<pb.Event>;
  readonly #withText: (content: pb.Block[]) => Promise<pb.Block[]>;
  #streamed = newStream(0);
  /** What has been given of this step's reply. */
  #given = "";
  #hasGivenAny = false;

  constructor(events: AsyncIterable<pb.Event>, withText: (content: pb.Block[]) => Promise<pb.Block[]>) {
    this.#events = events;
    this.#withText = withText;
  }

  async *drafts(): AsyncGenerator<Draft> {
    for await (const { kind } of this.#events) {
      if (kind.case === "textDelta") {
        if (this.#append(kind.value)) yield { text: this.#streamed.text, isWhole: false };
      } else if (kind.case === "previewDiscarded" && kind.value.modelCall === this.#streamed.modelCall) {
        this.#streamed = newStream(0);
      } else if (kind.case === "messageAdded" && kind.value.role === pb.Role.ASSISTANT) {
        this.#streamed.isOver = true;
        yield { text: textOf(await this.#withText(kind.value.content)), isWhole: true };
      }
    }
  }

  async *text(): AsyncGenerator<string> {
    for await (const draft of this.drafts()) {
      const news = this.#news(draft);
      if (draft.isWhole) this.#given = "";
      if (news) yield news;
    }
  }

  /** False if the whole message has come, or must be waited for since another reader took some of the deltas. */
  #append({ modelCall, block, offset, text }: pb.Delta): boolean {
    if (modelCall !== this.#streamed.modelCall) this.#streamed = newStream(modelCall);
    const streamed = this.#streamed;
    streamed.isOver ||= Number(offset) !== (streamed.bytesByBlock.get(block) ?? 0);
    streamed.bytesByBlock.set(block, Number(offset) + Buffer.byteLength(text));
    streamed.text += text;
    return !streamed.isOver;
  }

  #news({ text, isWhole }: Draft): string {
    const given = this.#given;
    if (!text || (isWhole ? given.trimEnd() === text.trimEnd() : given.startsWith(text))) return "";
    const opening = this.#hasGivenAny ? BLANK_LINE : "";
    this.#given = text;
    this.#hasGivenAny = true;
    return given && text.startsWith(given) ? text.slice(given.length) : opening + text;
  }
}

function newStream(modelCall: number) {
  return { modelCall, text: "", bytesByBlock: new Map<number, number>(), isOver: false };
}
