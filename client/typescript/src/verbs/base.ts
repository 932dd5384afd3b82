import type { Connection, Stubs } from "../connection.js";

/** What every group of the client's methods has. Each group extends the one before, and `Client` the last. */
export class Verbs {
  /** The generated clients, with this client's token. They do not retry. */
  readonly stubs: Stubs;
  readonly #connection: Connection;

  /** @internal */
  constructor(connection: Connection) {
    this.#connection = connection;
    this.stubs = connection.stubs;
  }

  /** @internal Not a field, which would show the token when a client is logged. */
  protected get connection(): Connection {
    return this.#connection;
  }
}

export async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}
