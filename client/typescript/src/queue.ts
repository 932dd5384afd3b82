import { EventEmitter, once } from "node:events";

/** Values that one side adds and another iterates. An iteration that is left early loses none. */
export class Queue<T> implements AsyncIterable<T> {
  readonly #changes = new EventEmitter();
  #values: T[] = [];
  #ended = false;

  get size(): number {
    return this.#values.length;
  }

  /** Does nothing once the queue has ended. */
  push(value: T): void {
    if (this.#ended) return;
    this.#values.push(value);
    this.#changes.emit("change");
  }

  /** Iteration stops after the values that are in the queue now. */
  end(): void {
    this.#ended = true;
    this.#changes.emit("change");
  }

  /** Ends the queue, and drops its values. */
  discard(): void {
    this.#values = [];
    this.end();
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<T> {
    while (this.size > 0 || !this.#ended) {
      if (this.size > 0) yield this.#values.shift() as T;
      else await once(this.#changes, "change");
    }
  }
}
