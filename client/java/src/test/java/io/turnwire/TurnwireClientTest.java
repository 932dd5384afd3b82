package io.turnwire;

import static io.turnwire.LiveServer.ADDRESS;
import static io.turnwire.LiveServer.PAY;
import static io.turnwire.LiveServer.TOKEN;
import static io.turnwire.LiveServer.connect;
import static io.turnwire.LiveServer.pay;
import static io.turnwire.LiveServer.paying;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.grpc.Status;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanContext;
import io.opentelemetry.api.trace.TraceFlags;
import io.opentelemetry.api.trace.TraceState;
import io.turnwire.LiveServer.Payment;
import io.turnwire.v1.AgentSummary;
import io.turnwire.v1.AgentVersion;
import io.turnwire.v1.Call;
import io.turnwire.v1.Event;
import io.turnwire.v1.QuestionKind;
import io.turnwire.v1.RehearseRequest;
import io.turnwire.v1.RunInfo;
import io.turnwire.v1.RunState;
import io.turnwire.v1.ToolOutput;
import io.turnwire.v1.ValueSource;
import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.condition.EnabledIfEnvironmentVariable;

@EnabledIfEnvironmentVariable(named = "TURNWIRE_TEST_ADDRESS", matches = ".+")
@Timeout(120)
class TurnwireClientTest {
  @Test
  void aRunHasAsManyToolsAsItCanHave() throws InterruptedException {
    var tools = new Tool<?>[5000];
    tools[0] = PAY;
    for (int number = 1; number < tools.length; number++) {
      tools[number] = Tool.builder("other_" + number, Payment.class).build((paid, context) -> "");
    }
    var request = Request.builder("{\"cents\": 1}").tools(tools);
    try (var client = connect()) {
      Result result = client.ask(request.toolSearch(true).pinnedTools(List.of("other_7")).build());
      assertEquals("Paid.", result.text());
      assertEquals(
          List.of("find_tools", "other_7"), result.receipt().getCoverage().getToolsUnusedList());
    }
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
  void credentialsAnswerSignIns() throws InterruptedException {
    try (var client = connect()) {
      var request = Request.builder("{\"cents\": 5}").userKey("ann").mcpServers(List.of("crm"));
      var call = client.ask(request.build()).pendingCalls().get(0);
      assertEquals(QuestionKind.QUESTION_KIND_SIGN_IN, call.getQuestion().getKind());
      assertFalse(call.getQuestion().getUrl().isEmpty());
      client.setCredential("ann", "crm", System.getenv("TURNWIRE_TEST_CRM_TOKEN"));
      assertTrue(client.await(call.getRunId()).text().contains("Paid."));

      client.deleteCredential("ann", "crm");
      call = client.ask(request.build()).pendingCalls().get(0);
      var declined = ToolOutput.newBuilder().setIsError(true).build();
      client.resolve(call.getSessionId(), call.getCallId(), declined);
      assertTrue(client.await(call.getRunId()).text().contains("chose not to sign in"));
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
  void theLifeOfAStoredAgent() throws InterruptedException {
    try (var client = connect()) {
      client.putAgent(
          AgentDefinition.builder("billing")
              .description("Pays.")
              .instructions("You are billing.")
              .build());
      var first =
          AgentDefinition.builder("support")
              .handoffs(List.of("billing"))
              .expectedVersion(0)
              .build();
      client.putAgent(first);
      assertEquals(
          "STALE_VERSION",
          assertThrows(TurnwireException.class, () -> client.putAgent(first)).reason());

      Tool<Payment> told =
          pay(
              (payment, context) -> {
                Call call = context.call();
                return "%s %s@%d %s"
                    .formatted(
                        call.getTenant(),
                        call.getAgent(),
                        call.getAgentVersion(),
                        call.getAllowedToolsList());
              });
      var soon = paying(1, told).agent("support").startAfter(Duration.ofMillis(1));
      String runId = client.start(soon.build()).getRunId();
      try (Run run = client.attach(runId, 0)) {
        assertEquals("default billing@1 [pay]", run.result().text());
      }

      client.start(Request.builder("{}").startAt(Instant.now().plusSeconds(3600)).build());
      client.start(Request.builder("{}").startAfter(Duration.ofHours(2)).build());
      var scheduled = RunFilter.builder().state(RunState.RUN_STATE_SCHEDULED).build();
      long now = Instant.now().getEpochSecond();
      assertEquals(
          List.of(2L, 1L),
          client.listRuns(scheduled).stream()
              .map(run -> Math.round((run.getStartTime().getSeconds() - now) / 3600.0))
              .toList());

      client.rateRun(runId, -1, "Slow.");
      var rated = client.listRuns(RunFilter.builder().rated("down").build());
      assertEquals(List.of(runId), rated.stream().map(RunInfo::getRunId).toList());

      client.putAgent(AgentDefinition.builder("support").draft().build());
      var done = new ArrayList<Long>();
      var report =
          client.rehearse(
              RehearseRequest.newBuilder().setAgent("support@2").build(),
              progress -> done.add(progress.getRunsDone()));
      assertEquals(runId, report.getCases(0).getRunId());
      assertEquals(1, done.get(done.size() - 1));
      var ofNobody = RehearseRequest.newBuilder().setAgent("nobody").build();
      assertEquals(
          Status.Code.NOT_FOUND,
          assertThrows(TurnwireException.class, () -> client.rehearse(ofNobody, progress -> {}))
              .code());

      assertEquals(1, client.getAgent("support").getVersion());
      client.publishAgent("support", 2);
      assertEquals(
          List.of(true, false),
          client.listAgentVersions("support").stream().map(AgentVersion::getPublished).toList());
      client.archiveAgent("billing");
      assertEquals(
          List.of("support"), client.listAgents().stream().map(AgentSummary::getName).toList());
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
