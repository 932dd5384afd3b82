/** The Run stream. */

import type { MessageInitShape } from "@bufbuild/protobuf";
import type { Connection, Signals } from "./connection.js";
import type * as pb from "./gen/index.js";

export type Opening = NonNullable<MessageInitShape<typeof pb.RunRequestSchema>["frame"]>;

/** A run's frames, through any break. Until its ack has come it repeats the opening, and after that it attaches. */
export async function* runFrames(
  connection: Connection,
  opening: Opening,
  ...signals: Signals
): AsyncGenerator<pb.RunResponse> {
  let attach = opening.case === "attach" ? { afterSequence: 0n, ...opening.value } : undefined;
  const onDisconnect = opening.case === "start" ? opening.value.onDisconnect : undefined;
  async function* request() {
    yield { frame: attach ? ({ case: "attach", value: attach } as const) : opening };
  }
  const frames = connection.stream((options) => connection.stubs.agent.run(request(), options), ...signals);
  for await (const frame of frames) {
    const [ack] = frame.acks;
    if (!attach && ack) attach = { runId: ack.runId, afterSequence: ack.afterSequence, onDisconnect };
    const last = frame.events.findLast((event) => event.sequence > 0n);
    if (attach && last) attach = { ...attach, afterSequence: last.sequence };
    yield frame;
  }
}

/** Reads a run's frames to its end. That is undefined if the cursor was already past it. */
export async function endOf(
  frames: AsyncIterable<pb.RunResponse>,
  onEvent: (event: pb.Event) => void = () => {},
): Promise<pb.RunEnded | undefined> {
  for await (const { events } of frames) {
    for (const event of events) {
      onEvent(event);
      if (event.kind.case === "runEnded") return event.kind.value;
    }
  }
  return undefined;
}
