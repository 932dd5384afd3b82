/** What an author of tools and hooks writes with. */

import { create } from "@bufbuild/protobuf";
import * as pb from "./gen/index.js";
import { type JsonSchema, type Schema, schemaText } from "./json.js";

const TIERS = {
  read_only: pb.Tier.READ_ONLY,
  confirm_once: pb.Tier.CONFIRM_ONCE,
  always_confirm: pb.Tier.ALWAYS_CONFIRM,
  manual_only: pb.Tier.MANUAL_ONLY,
};
const OPTIONS = {
  name: true,
  description: true,
  input: true,
  run: true,
  label: true,
  tier: true,
  needsApproval: true,
  idempotent: true,
  oncePer: true,
  onceWithinMs: true,
  repeatable: true,
  exclusive: true,
  abortable: true,
  timeoutMs: true,
  preview: true,
  reconcile: true,
  unknownOn: true,
} satisfies Record<keyof ToolOptions<unknown>, true>;
const MAX_KEY_PATHS = 8;

type Awaitable<T> = T | Promise<T>;

/** How risky a tool is. "manual_only" needs approval as "always_confirm" does, and is blocked in an unattended run. */
export type Tier = keyof typeof TIERS;

/** The call being made. Its `callId` is the same on every delivery: use it as an idempotency key. */
export interface ToolContext extends Readonly<Omit<pb.Call, "$typeName" | "$unknown" | "token">> {
  /** The arguments as `parseJson` reads them, before any schema. */
  readonly arguments: Record<string, unknown>;
  /** Aborted when the call should stop. A tool that returns all the same has its result kept. */
  readonly signal: AbortSignal;
  /** The `deps` that were given with this tool or hook. */
  readonly deps?: unknown;
  /** Shows the text to whoever watches the run. */
  progress(text: string): void;
}

/** A tool's definition and its functions. `Input` is what its schema makes of the arguments. */
export interface ToolOptions<Input> {
  name: string;
  /** Tells the model what the tool does. */
  description: string;
  /** A Standard Schema, such as zod's, or a JSON Schema. Use `z.coerce.bigint()` for an integer that may pass 2^53. */
  input?: Schema<Input> | JsonSchema;
  /**
   * Returns text, data to send as JSON, an `image` or a `document`, a `ToolOutput`, or a `Deferred`.
   * Throw a `ToolError` if nothing happened. After any other error, the call may have taken effect.
   */
  run(input: Input, context: ToolContext): unknown;
  /** A name to show people. No model sees it. */
  label?: string;
  /** With none, the tool runs unasked, and is taken to have effects. */
  tier?: Tier;
  /** Whether a person must approve this call, or the reason why. */
  needsApproval?(input: Input, context: ToolContext): Awaitable<boolean | string>;
  /** Running it twice with one call id is harmless, so a lost call may be sent again. */
  idempotent?: boolean;
  /** The arguments that name what it acts on, such as `["order"]` or `["order.id"]`. A second call with the same values needs approval. */
  oncePer?: readonly string[];
  /** For how long a call holds its `oncePer` key. The default is for ever. */
  onceWithinMs?: number;
  /** The same call is meant to be made again and again, as a poll is, so a repeat is never skipped. */
  repeatable?: boolean;
  /** It runs alone, after the earlier calls of its step and before the later ones. */
  exclusive?: boolean;
  /** An abort or a steer may cancel it. By default they do not cancel a risky tool, such as one with `oncePer`. */
  abortable?: boolean;
  /** How long a call may run. The default is the server's. */
  timeoutMs?: number;
  /** Changes nothing, and returns text to show with an approval. */
  preview?(input: Input, context: ToolContext): Awaitable<string>;
  /** For a call whose outcome is unknown: returns its result if it took effect, and `undefined` if it is not found. */
  reconcile?(input: Input, context: ToolContext): unknown;
  /** Further errors that leave the outcome unknown, as timeouts and lost connections do. `false` leaves those in doubt. */
  unknownOn?: ((error: unknown) => boolean) | false;
}

/** What `tool` makes. */
export interface Tool<Input = unknown> extends Readonly<Omit<ToolOptions<Input>, "input">> {
  readonly input: Schema | JsonSchema;
  /** What the server is told. */
  readonly definition: pb.ToolDefinition;
}

/** Defines a tool, for a run's `tools` or for `Client.host`. To wrap one, write `tool({ ...refund, run })`. */
export function tool<Input = Record<string, unknown>>(options: ToolOptions<Input>): Tool<Input> {
  const { name, description, label, tier, idempotent, repeatable, exclusive, abortable, timeoutMs } = options;
  // In plain JavaScript, a misspelt tier would otherwise let a payment through unasked.
  const misspelt = Object.keys(options).find((key) => !Object.hasOwn(OPTIONS, key) && key !== "definition");
  if (misspelt)
    throw new TypeError(`${name}: unknown option "${misspelt}"; a tool takes ${Object.keys(OPTIONS).join(", ")}`);
  if (options.needsApproval !== undefined && typeof options.needsApproval !== "function") {
    throw new TypeError(`${name}: needsApproval is a function; to ask about every call, give tier: "always_confirm"`);
  }
  if (tier !== undefined && !Object.hasOwn(TIERS, tier)) {
    throw new TypeError(`${name}: tier is one of ${Object.keys(TIERS).join(", ")}, not "${tier}"`);
  }
  const input = options.input ?? { type: "object" };
  if (repeatable !== undefined && typeof repeatable !== "boolean") {
    throw new TypeError(`${name}: repeatable is true or false`);
  }
  const inputSchemaJson = schemaText(input);
  checkKey(options, JSON.parse(inputSchemaJson));
  const definition = create(pb.ToolDefinitionSchema, {
    name,
    description,
    label,
    inputSchemaJson,
    tier: tier && TIERS[tier],
    idempotent,
    oncePer: options.oncePer?.slice(),
    onceWithinSeconds: options.onceWithinMs && options.onceWithinMs / 1000,
    repeatable,
    exclusive,
    abortable,
    timeoutSeconds: timeoutMs && timeoutMs / 1000,
    hasPreview: options.preview !== undefined,
    hasReconcile: options.reconcile !== undefined,
  });
  // A spread would lose what an instance inherits from its class, such as `needsApproval`.
  const given = Object.keys(OPTIONS).flatMap((key) => (key in options ? [[key, Reflect.get(options, key)]] : []));
  return { ...Object.fromEntries(given), input, definition };
}

function checkKey<Input>({ name, oncePer, onceWithinMs }: ToolOptions<Input>, schema: JsonSchema): void {
  if (onceWithinMs !== undefined && !(Number.isFinite(onceWithinMs) && onceWithinMs > 0)) {
    throw new TypeError(`${name}: onceWithinMs is a number above 0; leave it out to hold a key for ever`);
  }
  if (oncePer === undefined) {
    if (onceWithinMs !== undefined) throw new TypeError(`${name}: onceWithinMs needs oncePer`);
    return;
  }
  if (!Array.isArray(oncePer) || oncePer.length < 1 || oncePer.length > MAX_KEY_PATHS) {
    throw new TypeError(`${name}: oncePer is a list of 1 to ${MAX_KEY_PATHS} arguments, such as ["order"]`);
  }
  for (const path of oncePer) {
    if (typeof path !== "string" || !mayHave(schema, path.split("."))) {
      throw new TypeError(`${name}: oncePer names "${path}", which is not one of its arguments`);
    }
  }
}

/** False only if a step is empty, or the schema lists its properties and the step is not among them. */
function mayHave(schema: JsonSchema | undefined, [step, ...rest]: string[]): boolean {
  if (!step) return step === undefined;
  const properties = Object(schema?.properties);
  if (Object.hasOwn(properties, step)) return mayHave(properties[step], rest);
  return (!schema?.properties || Boolean(schema.additionalProperties)) && mayHave(undefined, rest);
}

/** A tool returns this when its result will come later, by `resolveCall`. Its host may then go away. */
export class Deferred {
  /** How long the call waits. The default is the server's time for an approval. */
  readonly timeoutMs: number | undefined;

  constructor(options: { timeoutMs?: number } = {}) {
    this.timeoutMs = options.timeoutMs;
  }
}

/** A tool throws this when it is certain that it did nothing. The model sees the message, and may try again. */
export class ToolError extends Error {
  override readonly name = "ToolError";
}

/** A tool throws this when it cannot tell whether it took effect. */
export class OutcomeUnknownError extends Error {
  override readonly name = "OutcomeUnknownError";
}

/** Returns nothing to pass a call. Or it denies the call, changes its arguments, or gives a reason to ask a person. */
export type BeforeTool = (
  context: ToolContext,
) => Awaitable<{ deny?: string; arguments?: Record<string, unknown>; needsApproval?: string } | undefined>;

/** Returns nothing to pass a result. Or it withholds the result, or gives anything that a tool may return instead. */
export type AfterTool = (
  context: ToolContext,
  output: pb.ToolOutput,
) => Awaitable<{ deny?: string; result?: unknown } | undefined>;

/** Functions that see every call of each run that uses their toolset. One that throws blocks the call. */
export interface Hooks {
  beforeTool?: BeforeTool;
  afterTool?: AfterTool;
  /** Any value, such as a database. The hooks, and the tools given with them, get it as `context.deps`. */
  deps?: unknown;
}
