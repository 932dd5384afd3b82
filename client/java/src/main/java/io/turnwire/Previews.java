package io.turnwire;

import com.google.protobuf.ByteString;
import io.turnwire.v1.Delta;
import io.turnwire.v1.Event;
import java.util.HashMap;
import java.util.Map;

/** Remembers how much of the reply that is streaming has been given. */
final class Previews {
  private record Reply(String runId, int modelCall) {}

  private record Part(Event.KindCase kind, int block) {}

  private final Map<Part, Long> givenBytes = new HashMap<>();
  private Reply reply;

  /**
   * Cuts from a delta what has been given already. Returns null if that is all of it, or if it
   * follows a hole.
   */
  Event trim(Event preview) {
    if (preview.hasPreviewDiscarded()
        && new Reply(preview.getRunId(), preview.getPreviewDiscarded().getModelCall())
            .equals(reply)) {
      givenBytes.clear();
    }
    Event.Builder trimmed = preview.toBuilder();
    Delta.Builder delta =
        switch (preview.getKindCase()) {
          case TEXT_DELTA -> trimmed.getTextDeltaBuilder();
          case THINKING_DELTA -> trimmed.getThinkingDeltaBuilder();
          case ARGUMENTS_DELTA -> trimmed.getArgumentsDeltaBuilder();
          default -> null;
        };
    if (delta == null) {
      return preview;
    }
    var current = new Reply(preview.getRunId(), delta.getModelCall());
    if (!current.equals(reply)) {
      reply = current;
      givenBytes.clear();
    }
    var part = new Part(preview.getKindCase(), delta.getBlock());
    long given = givenBytes.getOrDefault(part, 0L);
    ByteString text = delta.getTextBytes();
    long end = delta.getOffset() + text.size();
    if (end <= given || delta.getOffset() > given) {
      return null;
    }
    delta
        .setText(text.substring((int) (given - delta.getOffset())).toStringUtf8())
        .setOffset(given);
    givenBytes.put(part, end);
    return trimmed.build();
  }
}
