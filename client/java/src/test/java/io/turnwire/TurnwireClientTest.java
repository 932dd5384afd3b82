package io.turnwire;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanContext;
import io.opentelemetry.api.trace.TraceFlags;
import io.opentelemetry.api.trace.TraceState;
import io.turnwire.v1.Event;
import io.turnwire.v1.ValueSource;
import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.condition.EnabledIfEnvironmentVariable;

/**
 * Against the server of tests/languages/test_go_and_java.py. Its model calls "pay" with the input
 * as the arguments, and then says the result.
 */
@EnabledIfEnvironmentVariable(named = "TURNWIRE_TEST_ADDRESS", matches = ".+")
@Timeout(120)
class TurnwireClientTest {
  record Payment(long cents) {}

  private static final String ADDRESS = System.getenv("TURNWIRE_TEST_ADDRESS");
  private static final String TOKEN = System.getenv("TURNWIRE_TEST_TOKEN");
  private static final Tool<Payment> PAY = pay((payment, context) -> "Paid.");

  private static TurnwireClient connect() {
    return TurnwireClient.builder(ADDRESS).token(TOKEN).build();
  }

  private static Tool<Payment> pay(Tool.Handler<Payment, ?> handler) {
    return Tool.builder("pay", Payment.class)
        .needsApproval(payment -> payment.cents() > 5000)
        .build(handler);
  }

  private static Request.Builder paying(long cents, Tool<Payment> tool) {
    return Request.builder("{\"cents\": " + cents + "}").tools(tool);
  }

  @Test
  void anotherClientTakesTheToolsBack() throws InterruptedException {
    TurnwireClient first = connect();
    Result waiting = first.ask(paying(5001, PAY).build());
    assertFalse(waiting.hasEnded());
    first.close();
    assertEquals(
        "CLIENT_CLOSED",
        assertThrows(TurnwireException.class, () -> first.await(waiting.runId())).reason());

    try (var second = connect();
        Run run = second.attach(waiting.runId(), 0, Toolset.of(PAY))) {
      second.approve(waiting.pendingApprovals().get(0).getApprovalId());
      assertEquals("Paid.", run.result().text());
      var events = new ArrayList<Event>();
      run.forEach(events::add);
      assertTrue(events.get(events.size() - 1).hasRunEnded());
    }
  }

  @Test
  void anApprovalHasOriginsAndLaterWords() throws InterruptedException {
    try (var client = connect()) {
      Result waiting = client.ask(paying(5001, PAY).build());
      var origin = waiting.pendingApprovals().get(0).getOrigins(0);
      assertEquals(ValueSource.VALUE_SOURCE_USER, origin.getSource());
      try (Run run = client.attach(waiting.runId(), 0)) {
        run.followUp("Stop.");
      }
      var current = client.await(waiting.runId()).pendingApprovals().get(0);
      assertEquals(List.of("Stop."), current.getSaidSinceList());
    }
  }

  @Test
  void aRepeatedRequestPaysOnce() throws InterruptedException {
    var payments = new AtomicInteger();
    Request request =
        paying(5, pay((payment, context) -> payments.incrementAndGet()))
            .requestId(UUID.randomUUID().toString())
            .build();
    try (var first = connect();
        var second = connect()) {
      for (TurnwireClient client : List.of(first, first, second)) {
        assertEquals("1", client.ask(request).text());
      }
    }
  }

  @Test
  void aResultThatCannotBeSentIsNoError() throws InterruptedException {
    try (var client = connect()) {
      Result result = client.ask(paying(5, pay((payment, context) -> new Object())).build());
      assertTrue(result.text().contains("the tool ran, but"), result.text());
      assertEquals(1, result.receipt().getTools().getOk());
    }
  }

  @Test
  void aToolRunsInTheCallersTrace() throws Exception {
    String traceId = "07".repeat(16);
    Span caller =
        Span.wrap(
            SpanContext.create(
                traceId, "01".repeat(8), TraceFlags.getSampled(), TraceState.getDefault()));
    Request request =
        paying(5, pay((payment, context) -> Span.current().getSpanContext().getTraceId())).build();
    try (var client = connect();
        Run run =
            io.opentelemetry.context.Context.root()
                .with(caller)
                .wrap(() -> client.run(request))
                .call()) {
      assertEquals(traceId, run.result().text());
    }
  }

  @Test
  void interruptingAWaitLeavesTheRunAlone() throws InterruptedException {
    try (var client = connect()) {
      Result waiting = client.ask(paying(5001, PAY).build());
      Run run = client.attach(waiting.runId(), 0);
      Thread.currentThread().interrupt();
      assertThrows(InterruptedException.class, run::result);
      Thread.currentThread().interrupt();
      assertThrows(TurnwireException.class, () -> run.forEach(event -> {}));
      assertTrue(Thread.interrupted());

      client.approve(waiting.pendingApprovals().get(0).getApprovalId());
      assertEquals("Paid.", client.await(run.id()).text());
    }
  }

  @Test
  void theTokenIsAskedForEachTime() {
    Iterator<String> tokens = List.of("expired", TOKEN).iterator();
    try (var client = TurnwireClient.builder(ADDRESS).token(tokens::next).build()) {
      for (String reason : List.of("UNAUTHENTICATED", "RUN_NOT_FOUND")) {
        assertEquals(
            reason,
            assertThrows(TurnwireException.class, () -> client.attach("run_none", 0)).reason());
      }
    }
  }

  @Test
  void aWrongAddressFailsAtOnce() throws IOException {
    String address;
    try (var socket = new ServerSocket(0, 1, InetAddress.getLoopbackAddress())) {
      address = "127.0.0.1:" + socket.getLocalPort();
    }
    try (var client =
        TurnwireClient.builder(address).reconnectTimeout(Duration.ofDays(1)).build()) {
      for (var request : List.of(Request.builder("Hello"), paying(5, PAY))) {
        String message =
            assertThrows(TurnwireException.class, () -> client.ask(request.build())).getMessage();
        assertTrue(message.contains(address), message);
      }
    }
  }
}
