package io.turnwire;

import static io.turnwire.LiveServer.PAY;
import static io.turnwire.LiveServer.connect;
import static io.turnwire.LiveServer.paying;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.turnwire.LiveServer.Payment;
import io.turnwire.v1.Approval;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.condition.EnabledIfEnvironmentVariable;

@EnabledIfEnvironmentVariable(named = "TURNWIRE_TEST_ADDRESS", matches = ".+")
@Timeout(120)
class OnApprovalTest {
  private static final long LARGE = 9007199254740993L;

  private static Request deciding(ApprovalHandler handler) {
    return paying(LARGE, PAY).onApproval(handler).build();
  }

  @Test
  void anAmountThatItsTypeCannotHoldIsAnError() {
    for (String json : List.of("{\"cents\": 500.99}", "{\"cents\": null}", "{}")) {
      var approval = new PendingApproval(Approval.newBuilder().setArgumentsJson(json).build());
      assertThrows(IllegalArgumentException.class, () -> approval.arguments(Payment.class), json);
    }
  }

  @Test
  void itApprovesDeniesOrLeavesToAPerson() throws InterruptedException {
    try (var client = connect()) {
      ApprovalHandler exact =
          approval ->
              approval.cause().equals("hook") && approval.arguments(Payment.class).cents() == LARGE;
      assertEquals("Paid.", client.ask(deciding(exact)).throwIfFailed().text());
      assertEquals(
          "Paid.",
          client
              .invoke(
                  Invocation.builder("pay", new Payment(LARGE))
                      .tools(PAY)
                      .onApproval(exact)
                      .build())
              .text());
      try (Run run = client.run(deciding(approval -> false))) {
        assertEquals(1, run.result().receipt().getTools().getBlocked());
      }
      assertThrows(IllegalArgumentException.class, () -> client.start(deciding(exact)));

      var asked = new CopyOnWriteArrayList<PendingApproval>();
      Result waiting =
          client.await(
              client.ask(
                  deciding(
                      approval -> {
                        asked.add(approval);
                        return null;
                      })));
      assertEquals(1, asked.size());
      var error = assertThrows(TurnwireException.class, waiting::throwIfFailed);
      assertEquals("WAITING", error.reason());
      assertTrue(error.getMessage().contains("approval of pay"), error.getMessage());

      try (Run run = client.attach(waiting.runId())) {
        run.followUp("Hurry.");
      }
      long latest = client.getSession(waiting.sessionId()).getLastSequence();
      try (Run run =
          client.attach(
              Attachment.builder(waiting.runId())
                  .afterSequence(latest)
                  .onApproval(asked::add)
                  .build())) {
        assertEquals("completed", run.result().stopReason());
      }
      assertEquals(List.of("Hurry."), asked.get(1).saidSince());
    }
  }

  @Test
  void aFailureDecidesNothingAndReachesWhoeverWaits() throws InterruptedException {
    var failure = new IOException("No terminal.");
    Request request =
        deciding(
            approval -> {
              throw failure;
            });
    try (var client = connect();
        Run run = client.run(request)) {
      assertSame(failure, assertThrows(TurnwireException.class, run::result).getCause());
      assertSame(
          failure,
          assertThrows(TurnwireException.class, () -> run.text().forEach(text -> {})).getCause());
      assertEquals(1, client.listApprovals(run.sessionId()).toList().size());
      assertSame(
          failure, assertThrows(TurnwireException.class, () -> client.ask(request)).getCause());
    }
  }

  @Test
  void aBlockedHandlerHoldsUpNoOtherRunAndMayLoseTheRace() throws InterruptedException {
    try (var client = connect()) {
      ApprovalHandler slow =
          approval -> {
            client.ask(deciding(other -> true)).throwIfFailed();
            client.deny(approval.approvalId(), "Someone was quicker.");
            return true;
          };
      assertTrue(client.ask(deciding(slow)).text().contains("Someone was quicker."));
      try (Run run = client.run(deciding(slow))) {
        assertTrue(run.result().text().contains("Someone was quicker."));
      }
    }
  }

  @Test
  void aSettledApprovalIsNotPutToIt() throws InterruptedException {
    try (var client = connect()) {
      Approval shown = client.ask(paying(LARGE, PAY).build()).pendingApprovals().get(0);
      client.deny(shown.getApprovalId());
      var asked = new ArrayList<PendingApproval>();
      assertTrue(new Approver(asked::add).settle(client, shown));
      assertEquals(List.of(), asked);
    }
  }
}
