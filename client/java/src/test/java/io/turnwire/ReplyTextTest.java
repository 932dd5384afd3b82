package io.turnwire;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.turnwire.v1.Block;
import io.turnwire.v1.Delta;
import io.turnwire.v1.Event;
import io.turnwire.v1.Message;
import io.turnwire.v1.PreviewDiscarded;
import io.turnwire.v1.Role;
import java.util.List;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.condition.EnabledIfEnvironmentVariable;

@Timeout(120)
class ReplyTextTest {
  private static Event delta(int modelCall, String text) {
    return Event.newBuilder()
        .setTextDelta(Delta.newBuilder().setModelCall(modelCall).setText(text))
        .build();
  }

  private static Event reply(String text) {
    var message =
        Message.newBuilder()
            .setRole(Role.ROLE_ASSISTANT)
            .addContent(Block.newBuilder().setThinking("Hm."))
            .addContent(Content.text(text));
    return Event.newBuilder().setMessageAdded(message).build();
  }

  private static String textOf(Event... events) {
    return String.join("|", new ReplyText(List.of(events).iterator(), Block::getText));
  }

  @Test
  void lostDeltasAreMadeUpAndStepsAreSetApart() {
    assertEquals(
        "One| two|\n\nThree",
        textOf(reply(""), delta(2, "One"), reply("One two"), reply(""), reply("Three"), reply("")));
  }

  @Test
  void aReplyThatIsBegunAgainGivesNothingTwice() {
    assertEquals(
        "One t|wo", textOf(delta(1, "One t"), delta(2, "One"), delta(2, " two"), reply("One two")));
    assertEquals(
        "One t|\n\nOne six|.",
        textOf(delta(1, "One t"), delta(2, "One"), delta(2, " six"), reply("One six.")));
    var discarded =
        Event.newBuilder()
            .setPreviewDiscarded(PreviewDiscarded.newBuilder().setModelCall(1))
            .build();
    assertEquals("One|!", textOf(delta(1, "One"), discarded, delta(1, "One!"), reply("One!")));
  }

  @Test
  @EnabledIfEnvironmentVariable(named = "TURNWIRE_TEST_ADDRESS", matches = ".+")
  void aReplyThatTravelsAsABlobIsFetched() throws InterruptedException {
    String large = "가".repeat(349_520);
    try (var client = LiveServer.connect();
        Run live = client.run(Request.builder("Go on at length.").build())) {
      assertTrue(large.equals(String.join("", live.text())));
      assertTrue(live.result().messages().get(1).getContent(0).hasBlob());
      try (Run ended = client.attach(live.id())) {
        assertTrue(large.equals(String.join("", ended.text())));
      }
    }
  }
}
