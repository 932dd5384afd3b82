/** The answers of Ask and Invoke, as results. */

import { Code } from "@connectrpc/connect";
import { replaceTextBlobs, withText } from "./blobs.js";
import type { Connection } from "./connection.js";
import { textOf } from "./content.js";
import { TurnwireError } from "./errors.js";
import type * as pb from "./gen/index.js";
import type { WaitOptions } from "./options.js";
import { parseOutput, Result } from "./result.js";

export type Answer = pb.AskResponse | pb.InvokeResponse;

export function resultOf<Output>(
  connection: Connection,
  answer: Answer,
  options: WaitOptions<Output>,
): Promise<Result<Output>> {
  if (answer.$typeName === "turnwire.v1.AskResponse") return askResult(connection, answer, options);
  return invokeResult(connection, answer, options.signal);
}

async function askResult<Output>(
  connection: Connection,
  answer: pb.AskResponse,
  options: WaitOptions<Output>,
): Promise<Result<Output>> {
  const { sessionId, runId, messages, nextPageToken: pageToken } = answer;
  if (pageToken) {
    const { listMessages } = connection.stubs.session;
    const rest = connection.list(
      listMessages,
      { sessionId, runId, pageToken },
      (page) => page.messages,
      options.signal,
    );
    try {
      for await (const message of rest) messages.push(message);
    } catch (error) {
      if (!isForbidden(error)) throw error;
    }
  }
  return new Result({ ...answer, output: await parseOutput(answer.outputJson, options) });
}

async function invokeResult<Output>(
  connection: Connection,
  answer: pb.InvokeResponse,
  signal: AbortSignal | undefined,
): Promise<Result<Output>> {
  const toolResult = answer.result;
  if (toolResult) {
    try {
      toolResult.content = await withText(connection, answer.sessionId, toolResult.content, signal);
    } catch (error) {
      if (!isForbidden(error)) throw error;
      toolResult.content = await replaceTextBlobs(toolResult.content, (blob) => blob.textStart);
      toolResult.truncated = true;
    }
  }
  return new Result({ ...answer, toolResult, text: textOf(toolResult?.content ?? []) });
}

/** The run has been made, so a caller who may not read its session still gets what there is. */
function isForbidden(error: unknown): boolean {
  return error instanceof TurnwireError && error.code === Code.PermissionDenied;
}
