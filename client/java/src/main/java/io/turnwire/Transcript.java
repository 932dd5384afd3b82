package io.turnwire;

import io.turnwire.v1.AskResponse;
import io.turnwire.v1.Block;
import io.turnwire.v1.Event;
import io.turnwire.v1.Message;
import io.turnwire.v1.Role;
import io.turnwire.v1.RunEnded;
import java.util.ArrayList;
import java.util.List;

/** What a result needs from a run's events. Several readers may add them, each with no gap. */
final class Transcript {
  private final List<Message> messages = new ArrayList<>();
  private long cursor;
  private RunEnded end;

  synchronized void add(Event event) {
    if (event.getSequence() <= cursor) {
      return;
    }
    cursor = event.getSequence();
    switch (event.getKindCase()) {
      case MESSAGE_ADDED ->
          messages.add(event.getMessageAdded().toBuilder().setSequence(cursor).build());
      case TOOL_ENDED ->
          messages.add(
              Message.newBuilder()
                  .setRole(Role.ROLE_TOOL)
                  .addContent(Block.newBuilder().setToolResult(event.getToolEnded().getResult()))
                  .setSequence(cursor)
                  .build());
      case RUN_ENDED -> end = event.getRunEnded();
      default -> {}
    }
  }

  synchronized long cursor() {
    return cursor;
  }

  synchronized boolean hasEnded() {
    return end != null;
  }

  synchronized Result result(String sessionId, String runId) {
    var answer =
        AskResponse.newBuilder()
            .setSessionId(sessionId)
            .setRunId(runId)
            .setText(end.getText())
            .setOutputJson(end.getOutputJson())
            .setReceipt(end.getReceipt())
            .addAllMessages(messages);
    return new Result(answer.build(), null, null);
  }
}
