/** JavaScript values as the protocol's blocks: a caller's input, and what a tool returns. */

import { create, isMessage } from "@bufbuild/protobuf";
import * as pb from "./gen/index.js";
import { jsonText } from "./json.js";

/** Text, an `image`, a `document`, or a list of them. */
export type Content = string | pb.Block | readonly (string | pb.Block)[];

/** A PNG, JPEG, GIF, WebP or HEIC picture, as input or in a tool's result. */
export function image(data: Uint8Array, mediaType = "image/png"): pb.Block {
  return create(pb.BlockSchema, { kind: { case: "image", value: { data, mediaType } } });
}

/** A PDF, xlsx, docx or text file, as input or in a tool's result. The model sees its name. */
export function document(data: Uint8Array, mediaType = "application/pdf", name = ""): pb.Block {
  return create(pb.BlockSchema, { kind: { case: "document", value: { data, mediaType, name } } });
}

/** The text of a message's or a result's blocks. */
export function textOf(content: readonly pb.Block[]): string {
  return content.map(({ kind }) => (kind.case === "text" ? kind.value : "")).join("");
}

/** A tool's result in full. */
export class ToolOutput {
  /** What the model sees: anything that a tool may return. */
  readonly content: unknown;
  /** Reaches the caller as JSON, and never the model. */
  readonly details: unknown;
  /** The tool failed for certain, and had no effect. */
  readonly isError: boolean;

  constructor(content: unknown, options: { details?: unknown; isError?: boolean } = {}) {
    this.content = content;
    this.details = options.details;
    this.isError = options.isError ?? false;
  }
}

export function inputBlocks(content: Content): pb.Block[] {
  return [content].flat().map(block);
}

export function toolOutput(value: unknown): pb.ToolOutput {
  if (isMessage(value, pb.ToolOutputSchema)) return value;
  if (value instanceof Error) {
    throw new TypeError("an error is not a result; for a failed call, give new ToolOutput(text, { isError: true })");
  }
  const { content, details, isError } = value instanceof ToolOutput ? value : new ToolOutput(value);
  // An array is data, and goes as JSON, unless it holds something that only a block can carry.
  const parts = Array.isArray(content) && content.some(isBlock) ? content : [content];
  const blocks = parts.filter((part) => part !== undefined).map(block);
  return create(pb.ToolOutputSchema, { content: blocks, detailsJson: jsonText(details), isError });
}

function isBlock(value: unknown): value is pb.Block {
  return isMessage(value, pb.BlockSchema);
}

function block(value: unknown): pb.Block {
  if (isBlock(value)) return value;
  return create(pb.BlockSchema, { kind: { case: "text", value: typeof value === "string" ? value : jsonText(value) } });
}
