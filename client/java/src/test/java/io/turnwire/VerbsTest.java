package io.turnwire;

import static io.turnwire.LiveServer.PAY;
import static io.turnwire.LiveServer.connect;
import static io.turnwire.LiveServer.pay;
import static io.turnwire.LiveServer.paying;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.grpc.Status;
import io.turnwire.LiveServer.Payment;
import io.turnwire.v1.Ack;
import io.turnwire.v1.Agent;
import io.turnwire.v1.Approval;
import io.turnwire.v1.AskResponse;
import io.turnwire.v1.Block;
import io.turnwire.v1.Citation;
import io.turnwire.v1.DeadLetterRetry;
import io.turnwire.v1.ExportUserResponse;
import io.turnwire.v1.FailureCause;
import io.turnwire.v1.ForkSessionRequest;
import io.turnwire.v1.GetSessionRequest;
import io.turnwire.v1.GetUsageRequest;
import io.turnwire.v1.ListCallsRequest;
import io.turnwire.v1.ListEffectsRequest;
import io.turnwire.v1.ListSessionsRequest;
import io.turnwire.v1.Message;
import io.turnwire.v1.RunState;
import io.turnwire.v1.Session;
import io.turnwire.v1.StopReason;
import io.turnwire.v1.ToolStatus;
import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.condition.EnabledIfEnvironmentVariable;
import org.junit.jupiter.api.function.Executable;

@EnabledIfEnvironmentVariable(named = "TURNWIRE_TEST_ADDRESS", matches = ".+")
@Timeout(120)
class VerbsTest {
  private static String reasonOf(Executable refused) {
    return assertThrows(TurnwireException.class, refused).reason();
  }

  @Test
  void theLifeOfAUsersSessions() throws InterruptedException {
    try (var client = connect();
        var live = client.activity(ActivityFilter.builder().fromNow().userKey("bea").build())) {
      String before = live.cursor();
      Result result =
          client.ask(
              Request.builder("Say {\"cents\": 9007199254740993}")
                  .userKey("bea")
                  .sessionKey("ticket")
                  .output(Payment.class)
                  .build());
      String sessionId = result.sessionId();
      assertEquals(Optional.of(new Payment(9007199254740993L)), result.output(Payment.class));
      assertEquals(result.messages(), client.messages(sessionId, result.runId()));
      assertEquals(result.runId(), live.iterator().next().getRunId());
      var since = ActivityFilter.builder().cursor(before).stopAtEnd();
      assertTrue(client.activity(since.types(List.of("run_ended")).build()).iterator().hasNext());
      assertFalse(client.activity(since.types(List.of()).build()).iterator().hasNext());

      assertEquals(result.receipt(), client.getRun(result.runId()).getReceipt());
      var hers = RunFilter.builder().userKey("bea").since(Instant.EPOCH);
      assertEquals(
          1,
          client
              .listRuns(hers.stopReasons(List.of(StopReason.STOP_REASON_COMPLETED)).build())
              .stream()
              .count());
      assertEquals(List.of(), client.listRuns(hers.stopReasons(List.of()).build()).toList());
      assertTrue(client.getModelRequest(result.runId(), 1).toString().contains("9007199254740993"));
      assertEquals(
          1,
          client
              .getUsage(GetUsageRequest.newBuilder().setUserKey("bea").build())
              .getTotal()
              .getModelCalls());

      Session session = client.getSession(sessionId);
      assertEquals(
          session,
          client.getSession(
              GetSessionRequest.newBuilder().setSessionKey("ticket").setUserKey("bea").build()));
      try (var stored = client.watch(sessionId, 0, true)) {
        stored.forEach(event -> {});
        assertEquals(session.getLastSequence(), stored.cursor());
      }
      assertEquals(
          sessionId, client.searchSessions("cents", "bea").iterator().next().getSessionId());
      assertTrue(client.compactSession(sessionId).hasReceipt());
      Session fork = client.forkSession(sessionId);
      var sessions =
          client.listSessions(ListSessionsRequest.newBuilder().setUserKey("bea").build());
      assertEquals(2, sessions.toList().size());
      client.deleteSession(fork.getSessionId());
      assertEquals(1, sessions.toList().size());

      var exported = new ArrayList<ExportUserResponse>();
      client.exportUser("bea", exported::add);
      assertEquals(sessionId, exported.get(0).getSession().getSessionId());
      assertEquals(1, client.eraseUser("bea").getSessions());
      assertEquals("SESSION_NOT_FOUND", reasonOf(() -> client.getSession(sessionId)));
    }
  }

  @Test
  void commandsActOnARunAndItsMessagesComeInPages() throws InterruptedException {
    try (var client = connect()) {
      var request = paying(5001, pay((payment, context) -> payment.cents()));
      Result waiting = client.ask(request.build());
      Approval approval = client.listApprovals(waiting.sessionId()).iterator().next();
      try (Run run = client.attach(waiting.runId())) {
        for (int number = 0; number < 101; number++) {
          run.appendMessage("Note " + number, "note");
        }
        run.pause();
        run.approve(approval.getApprovalId(), "Less.", new Payment(7), "Cy");
        assertEquals("paused", run.result().stopReason());
        List<Message> messages = client.messages(run.sessionId());
        assertEquals(101, messages.stream().filter(each -> each.getLabel().equals("note")).count());
        assertEquals(messages, run.result().messages());
        assertEquals(messages, client.await(waiting).messages());
        assertTrue(
            client.listAudit(run.id()).stream().anyMatch(each -> each.getApprover().equals("Cy")));
      }
      var effects = ListEffectsRequest.newBuilder().setSessionId(waiting.sessionId()).build();
      assertEquals("7", client.listEffects(effects).iterator().next().getResultText());

      waiting = client.ask(request.build());
      try (Run run = client.attach(waiting.runId())) {
        run.deny(waiting.pendingApprovals().get(0).getApprovalId(), "Too much.");
        assertTrue(run.result().text().contains("Too much."));
      }
    }
  }

  @Test
  void invokedToolsPassTheGates() throws InterruptedException {
    String large = "가".repeat(400_000);
    TurnwireClient first = connect();
    Result waiting =
        first.invoke(
            Invocation.builder("pay", new Payment(5001))
                .tools(pay((payment, context) -> large))
                .build());
    assertEquals(Optional.empty(), waiting.toolResult());
    first.close();
    try (var client = connect()) {
      assertFalse(client.await(waiting).hasEnded());
      client.approve(waiting.pendingApprovals().get(0).getApprovalId());
      assertEquals(large, client.await(waiting).text());

      var later =
          Tool.builder("later", Payment.class)
              .oncePer("cents")
              .build((payment, context) -> new Deferred());
      Registration bank = client.host("bank", Toolset.of(later));
      assertEquals(
          "later",
          client.listTools(AgentOptions.builder().toolset("bank").build()).getTools(0).getName());
      assertTrue(client.getHealth().getHostsList().toString().contains("bank"));
      var call =
          Invocation.builder("later", Map.of("cents", 3)).toolset("bank").returnOnWait().build();

      assertEquals(List.of("later"), client.setKillSwitch("later").getToolNamesList());
      assertEquals("later", client.listKillSwitches().get(0).getToolPattern());
      assertEquals(
          ToolStatus.TOOL_STATUS_BLOCKED,
          client.invoke(call).toolResult().orElseThrow().getStatus());
      client.setKillSwitch("later", false, "");

      Result deferred = client.invoke(call);
      var calls =
          client.listCalls(
              ListCallsRequest.newBuilder().setSessionId(deferred.sessionId()).build());
      try (Run run = client.attach(deferred.runId())) {
        run.resolve(calls.iterator().next().getCallId(), "Done.");
      }
      assertEquals("Done.", client.await(deferred).text());
      assertEquals(1, client.listEffects("later", List.of(3)).toList().size());
      assertEquals(0, client.listEffects("later", List.of("4")).toList().size());
      assertThrows(IllegalArgumentException.class, () -> client.listEffects("later", List.of()));

      var report =
          client.backtestRules("[[tool_rules]]\nmatch = 'later'\nrequire = 'args.cents > 3'");
      assertEquals(1, report.getRulesCount());
      assertEquals(1, report.getRules(0).getFailedCount());

      bank.stop();
      assertFalse(client.getHealth().getHostsList().toString().contains("bank"));
    }
  }

  @Test
  void workflowsWebhooksAndDeadLetters() throws InterruptedException {
    try (var client = connect()) {
      assertEquals("greet", client.listWorkflows().get(0).getName());
      try (Run run = client.startWorkflow("greet", Map.of("name", "Di"))) {
        assertEquals(Optional.of("Di"), run.result().output(String.class));
      }
      List<Ack> started = client.emit("arrived", Map.of("name", "Ed"), "once");
      assertEquals(
          started.get(0).getRunId(),
          client.emit("arrived", Map.of("name", "Ed"), "once").get(0).getRunId());
      client.resumeWebhooks();
      assertEquals(List.of("call_unknown"), client.listWebhooks().get(0).getTypesList());

      Result dead = client.ask(Request.builder("Fail.").build());
      var error = assertThrows(TurnwireException.class, dead::throwIfFailed);
      assertEquals("DEAD_LETTER", error.reason());
      assertTrue(error.getMessage().matches("(?s).*\\(auth\\).*Wrong key.*"), error.getMessage());
      Result again = client.await(client.retryRun(dead.runId()).getRunId());
      assertEquals(List.of(), client.retryDeadLetters(FailureCause.FAILURE_CAUSE_QUOTA));
      DeadLetterRetry retry = client.retryDeadLetters().get(0);
      assertEquals(again.runId(), retry.getDeadRunId());
      client.dismissRun(client.await(retry.getRunId()).runId());
      assertEquals(RunState.RUN_STATE_ENDED, client.getRun(retry.getRunId()).getState());
    }
  }

  @Test
  void leftOutOptionsChooseEverything() throws InterruptedException {
    try (var client = connect()) {
      var agent =
          Agent.newBuilder().setInstructions("Be an okapi.").addAllowedTools("other").build();
      Result result =
          client.ask(
              Request.builder("Say okapi")
                  .tools(PAY)
                  .allowedTools(List.of("pay"))
                  .agent(agent)
                  .build());
      assertEquals(List.of("pay"), result.receipt().getCoverage().getToolsAvailableList());
      assertTrue(client.getModelRequest(result.runId(), 1).toString().contains("Be an okapi."));
      assertEquals(result.runId(), client.listRuns().iterator().next().getRunId());
      assertEquals(result.sessionId(), client.listSessions().iterator().next().getSessionId());
      assertEquals(
          result.sessionId(), client.searchSessions("okapi").iterator().next().getSessionId());
      try (var events = client.watch(result.sessionId());
          var activity = client.activity()) {
        assertEquals(1, events.iterator().next().getSequence());
        assertEquals(activity.iterator().next().getCursor(), activity.cursor());
      }
      assertEquals(List.of(), client.emit("unheard"));
      assertEquals(0, client.listTools().getToolsCount());
      client.setKillSwitch();
      assertEquals("*", client.listKillSwitches().get(0).getToolPattern());
      client.setKillSwitch("*", false, "");
    }
  }

  @Test
  void aSourceIsCitedOnce() {
    var source = Citation.newBuilder().setUrl("https://example.com/").build();
    var reply = Message.newBuilder().addContent(Block.newBuilder().addCitations(source));
    var answer = AskResponse.newBuilder().addMessages(reply).addMessages(reply).build();
    assertEquals(List.of(source), new Result(answer, null, null).citations());
  }

  @Test
  void aForkThatWasSentIsNotSentAgain() throws IOException, InterruptedException {
    try (var proxy = new ServerSocket(0, 8, InetAddress.getLoopbackAddress());
        var client =
            TurnwireClient.builder("127.0.0.1:" + proxy.getLocalPort())
                .token(LiveServer.TOKEN)
                .build()) {
      var cuts = new AtomicInteger();
      new Thread(() -> relay(proxy, cuts)).start();
      String sessionId = client.ask(paying(5, PAY).build()).sessionId();
      cuts.set(1);
      var fork =
          ForkSessionRequest.newBuilder().setSessionId(sessionId).setTitle("cut-here").build();
      assertEquals(
          Status.Code.UNAVAILABLE,
          assertThrows(TurnwireException.class, () -> client.forkSession(fork)).code());
      cuts.set(1);
      assertEquals(List.of(), client.searchSessions("cut-here", "nobody").toList());
      assertEquals(0, cuts.get());
    }
  }

  /** While it has cuts left, it drops a connection that carries "cut-here". */
  private static void relay(ServerSocket proxy, AtomicInteger cuts) {
    String[] server = LiveServer.ADDRESS.split(":", -1);
    try {
      while (true) {
        Socket near = proxy.accept();
        var far = new Socket(server[0], Integer.parseInt(server[1]));
        new Thread(() -> copy(near, far, cuts)).start();
        new Thread(() -> copy(far, near, new AtomicInteger())).start();
      }
    } catch (IOException e) {
      // The test has closed the proxy.
    }
  }

  private static void copy(Socket from, Socket to, AtomicInteger cuts) {
    var buffer = new byte[65536];
    try (from;
        to) {
      for (int size = from.getInputStream().read(buffer);
          size > 0;
          size = from.getInputStream().read(buffer)) {
        if (new String(buffer, 0, size, StandardCharsets.ISO_8859_1).contains("cut-here")
            && cuts.compareAndSet(1, 0)) {
          return;
        }
        to.getOutputStream().write(buffer, 0, size);
      }
    } catch (IOException e) {
      // The other direction has closed both.
    }
  }
}
