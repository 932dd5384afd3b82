/** A tenant's activity, as a stream that goes on from its cursor after a break. */

import { checkKeys } from "./arguments.js";
import type { Connection } from "./connection.js";
import type * as pb from "./gen/index.js";

/** Which activity to give. With no `cursor` it begins at the oldest that is kept, unless `fromNow`. */
export interface ActivityOptions {
  cursor?: string;
  fromNow?: boolean;
  /** End after what is stored, and do not wait for more. */
  stopAtEnd?: boolean;
  /** Such as "approval_requested". An empty list gives no items. */
  types?: readonly string[];
  userKey?: string;
  signal?: AbortSignal;
}

/** Gives each item once, through any outage. Call `close` when you are done, or declare it with `await using`. */
export class ActivityStream implements AsyncIterable<pb.Activity>, AsyncDisposable {
  /** Where to go on from, once the item that iteration last gave has been handled. */
  cursor: string;
  readonly #frames: AsyncGenerator<pb.WatchActivityResponse>;
  readonly #closing = new AbortController();
  readonly #ready: pb.Activity[] = [];
  /** On the wire, no types means all of them. */
  readonly #wantsNone: boolean;

  /** @internal Returns once it has connected, which fixes the moment that `fromNow` means. */
  static async open(connection: Connection, options: ActivityOptions): Promise<ActivityStream> {
    checkKeys(options, ["cursor", "fromNow", "stopAtEnd", "types", "userKey", "signal"], "activity");
    if (options.types && !Array.isArray(options.types)) throw new TypeError('types is a list, such as ["run_ended"]');
    const stream = new ActivityStream(connection, options);
    await stream.#refill();
    return stream;
  }

  private constructor(connection: Connection, options: ActivityOptions) {
    this.cursor = options.cursor ?? "";
    this.#wantsNone = options.types?.length === 0;
    this.#frames = activityFrames(connection, options, this.#closing.signal);
  }

  /** A loop that is left with `break` can be taken up again. */
  async *[Symbol.asyncIterator](): AsyncGenerator<pb.Activity> {
    do {
      for (let item = this.#ready.shift(); item; item = this.#ready.shift()) {
        this.cursor = item.cursor;
        yield item;
      }
    } while (await this.#refill());
  }

  /** Ends the stream, and any loop over it. */
  async close(): Promise<void> {
    this.#closing.abort();
    await this.#frames.return(undefined);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #refill(): Promise<boolean> {
    try {
      const { value: frame } = await this.#frames.next();
      if (!frame) return false;
      if (!this.#wantsNone) this.#ready.push(...frame.items);
      if (this.#ready.length === 0) this.cursor = frame.cursor || this.cursor;
      return true;
    } catch (error) {
      if (this.#closing.signal.aborted) return false;
      throw error;
    }
  }
}

async function* activityFrames(
  connection: Connection,
  { signal, types, ...rest }: ActivityOptions,
  closing: AbortSignal,
): AsyncGenerator<pb.WatchActivityResponse> {
  let request = { ...rest, types: types?.slice() };
  const frames = connection.stream((call) => connection.stubs.agent.watchActivity(request, call), signal, closing);
  for await (const frame of frames) {
    if (frame.cursor) request = { ...request, cursor: frame.cursor, fromNow: false };
    yield frame;
  }
}
