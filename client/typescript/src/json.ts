/** JSON that keeps large integers exact, and the schemas that describe it. */

import type { StandardJSONSchemaV1, StandardSchemaV1 } from "@standard-schema/spec";
import { isInteger, parse, stringify } from "lossless-json";

/** A schema that both validates and gives its JSON Schema, as those of zod 4.2 and later do. */
export type Schema<Output = unknown> = StandardSchemaV1<unknown, Output> & StandardJSONSchemaV1<unknown, Output>;
export type JsonSchema = Record<string, unknown>;

/** Like `JSON.parse`, but an integer that a number cannot hold exactly becomes a bigint. */
export function parseJson(text: string): unknown {
  const exact = (digits: string) => (isInteger(digits) && !Number.isSafeInteger(+digits) ? BigInt(digits) : +digits);
  // The parser makes a "__proto__" key the object's prototype, whose fields no gate has seen. The clone drops it.
  return structuredClone(parse(text, null, exact));
}

/** Like `JSON.stringify`, but it writes a bigint's digits, and what a Map or a Set holds. Undefined gives "". */
export function jsonText(value: unknown): string {
  return stringify(value, withContents) ?? "";
}

/** JSON would make each of these `{}`, which a model takes for "nothing found". */
function withContents(_key: string, value: unknown): unknown {
  if (value instanceof Promise || value instanceof Response) {
    throw new TypeError(`a ${value.constructor.name} is not data; await its content`);
  }
  if (value instanceof Map) return Object.fromEntries(value);
  return value instanceof Set ? [...value] : value;
}

export function isSchema(schema: Schema | JsonSchema): schema is Schema {
  return "~standard" in schema;
}

export function schemaText(schema: Schema | JsonSchema): string {
  if (!isSchema(schema)) {
    // It would pass for a JSON Schema whose keywords are all unknown, which allows anything.
    if (Object.values(schema).some((field) => "~standard" in Object(field))) {
      throw new TypeError("a schema's fields go inside an object schema, such as z.object({ ... })");
    }
    return jsonText(schema);
  }
  const { jsonSchema, vendor } = schema["~standard"];
  if (!jsonSchema) {
    throw new TypeError(`this ${vendor} schema cannot give its JSON Schema: upgrade ${vendor}, or pass a JSON Schema`);
  }
  const libraryOptions = vendor === "zod" ? { unrepresentable: "any", override: describeBigint } : {};
  const { $schema: _, ...described } = jsonSchema.input({ target: "draft-2020-12", libraryOptions });
  return jsonText(described);
}

/** zod has no JSON Schema for a bigint. With `parseJson`, it is an integer. */
function describeBigint(node: { zodSchema: { _zod: { def: { type: string } } }; jsonSchema: JsonSchema }): void {
  if (node.zodSchema._zod.def.type === "bigint") node.jsonSchema.type = "integer";
}

/** Parses the text, and checks it if the schema can. `what` names it in the error. */
export async function parseWith(schema: Schema | JsonSchema, text: string, what: string): Promise<unknown> {
  const value = parseJson(text);
  if (!isSchema(schema)) return value;
  const result = await schema["~standard"].validate(value);
  if (!result.issues) return result.value;
  const issues = result.issues.map(({ path = [], message }) => {
    const place = path.map((step) => String(typeof step === "object" ? step.key : step)).join(".");
    return place ? `${place}: ${message}` : message;
  });
  throw new TypeError(`invalid ${what}: ${issues.join("; ")}`);
}
