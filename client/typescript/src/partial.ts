/** A structured answer that is still being written. */

import { randomUUID } from "node:crypto";
import { Allow, parse } from "partial-json";
import { parseNumbersAs } from "./json.js";
import type { Draft } from "./replies.js";

/** Any field may be missing, and any string cut short. No schema has yet made a bigint or a Date of its JSON. */
export type DeepPartial<T> = T extends string
  ? string
  : T extends bigint
    ? bigint | number
    : T extends Date
      ? Date | string
      : T extends readonly (infer Item)[]
        ? DeepPartial<Item>[]
        : T extends object
          ? { [Key in keyof T]?: DeepPartial<T[Key]> }
          : T;

const OPENING = /(?:^|```\w*)\s*([{[].*)/s;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"?|-?\d[\d.eE+-]*/g;
/** partial-json rounds numbers, so they pass through it as strings that begin with this. */
const MARK = randomUUID();
const MARKED_NUMBER = new RegExp(`"${MARK}([^"]*)"`, "g");

/** The value of each draft that says more than the one before. */
export async function* partialOutputs<Output>(drafts: AsyncIterable<Draft>): AsyncGenerator<DeepPartial<Output>> {
  let last = "";
  for await (const { text, isWhole } of drafts) {
    const opened = !isWhole && OPENING.exec(text)?.[1];
    if (!opened) continue;
    let value: unknown;
    try {
      const json = closed(opened);
      if (json === last) continue;
      value = parseNumbersAs(json, String);
      last = json;
    } catch {
      continue; // It is not JSON. The server mends it, or asks the model again.
    }
    yield value as DeepPartial<Output>;
  }
}

/** The JSON so far, with its strings and brackets closed. A number that may have more digits is left out. */
function closed(opened: string): string {
  const marked = opened.replace(STRING_OR_NUMBER, (token, offset) => {
    if (token.startsWith('"')) return token;
    return offset + token.length < opened.length ? `"${MARK}${token}"` : "";
  });
  return JSON.stringify(parse(marked, Allow.STR | Allow.COLLECTION)).replace(MARKED_NUMBER, "$1");
}
