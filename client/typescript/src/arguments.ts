/** Checks and conversions of what a caller gives. Plain JavaScript has no compiler to catch a mistake. */

import { type Timestamp, timestampFromDate } from "@bufbuild/protobuf/wkt";

/** The lower-case names of a protocol enum's values, such as "dead_letter". */
export type Word<Enum> = Exclude<Lowercase<keyof Enum & string>, "unspecified">;

type Enum = Record<number, string>;

/** Without a type check, `user_key` would start a session that belongs to no user, or list every user's. */
export function checkKeys<Options extends object>(
  given: Options,
  known: readonly (keyof Options & string)[] | Record<string, unknown>,
  what: string,
): void {
  const keys: readonly string[] = Array.isArray(known) ? known : Object.keys(known);
  if (typeof given !== "object") throw new TypeError(`${what} takes an object with any of ${keys.join(", ")}`);
  const misspelt = Object.keys(given).find((key) => !keys.includes(key));
  if (misspelt) throw new TypeError(`unknown option "${misspelt}"; ${what} takes ${keys.join(", ")}`);
}

/** Turns "queue" into `OnBusy.QUEUE`. The enum's own values pass too, and undefined is its 0. */
export function enumValue(values: Enum, option: string, word: string | number = 0): number {
  if (typeof word === "number") return word;
  const named = Object.entries(values).filter(([number]) => Number(number) > 0);
  const found = named.find(([, name]) => name.toLowerCase() === word);
  if (found) return Number(found[0]);
  throw new TypeError(`${option} is one of ${named.map(([, name]) => name.toLowerCase()).join(", ")}, not "${word}"`);
}

/** A value that only a newer server knows is "unspecified". */
export function wordOf<Values extends Enum>(values: Values, value: number): Word<Values> | "unspecified" {
  return (values[value]?.toLowerCase() ?? "unspecified") as Word<Values>;
}

export function timestamp(option: string, time: Date | undefined): Timestamp | undefined {
  if (time === undefined) return undefined;
  if (time instanceof Date && !Number.isNaN(time.getTime())) return timestampFromDate(time);
  throw new TypeError(`${option} is a valid Date, not ${time}`);
}
