/** Content that is too large for a frame. */

import type { Connection } from "./connection.js";
import type * as pb from "./gen/index.js";

export function readBlob(
  connection: Connection,
  sessionId: string,
  blobId: string,
  signal?: AbortSignal,
): Promise<Buffer> {
  return connection.call(async (call) => {
    const pieces = [];
    for await (const { data } of connection.stubs.session.getBlob({ sessionId, blobId }, call)) pieces.push(data);
    return Buffer.concat(pieces);
  }, signal);
}

/** The blocks, with what `textFor` gives in place of each blob that stands for text. */
export function replaceTextBlobs(
  content: readonly pb.Block[],
  textFor: (blob: pb.Blob) => Promise<string> | string,
): Promise<pb.Block[]> {
  const replace = async (block: pb.Block): Promise<pb.Block> => {
    const { kind } = block;
    if (kind.case !== "blob" || kind.value.mediaType !== "text/plain" || kind.value.documentName !== undefined) {
      return block;
    }
    return { ...block, kind: { case: "text", value: await textFor(kind.value) } };
  };
  return Promise.all(content.map(replace));
}

/** The blocks, with the text that travelled as blobs fetched. */
export function withText(
  connection: Connection,
  sessionId: string,
  content: readonly pb.Block[],
  signal?: AbortSignal,
): Promise<pb.Block[]> {
  return replaceTextBlobs(content, async ({ blobId }) => `${await readBlob(connection, sessionId, blobId, signal)}`);
}
