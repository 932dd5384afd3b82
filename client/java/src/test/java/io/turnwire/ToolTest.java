package io.turnwire;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.fasterxml.jackson.annotation.JsonProperty;
import com.fasterxml.jackson.annotation.JsonPropertyDescription;
import com.fasterxml.jackson.databind.JsonNode;
import io.opentelemetry.api.OpenTelemetry;
import io.turnwire.v1.Call;
import io.turnwire.v1.CallResult;
import io.turnwire.v1.HookCall;
import io.turnwire.v1.HookKind;
import io.turnwire.v1.ToolOutput;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.math.BigDecimal;
import java.net.ConnectException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.time.LocalDate;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeoutException;
import java.util.function.UnaryOperator;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.function.Executable;

@Timeout(120)
class ToolTest {
  record Booking(
      @JsonProperty("room_id") @JsonPropertyDescription("The room") long roomId,
      LocalDate day,
      BigDecimal price,
      Optional<String> note) {}

  @Test
  void theSchemaComesFromTheRecord() {
    String schema =
        Tool.builder("book", Booking.class)
            .build((booking, context) -> null)
            .definition
            .getInputSchemaJson();
    assertEquals(
        """
        {"type":"object","properties":{"room_id":{"type":"integer","description":"The room"},\
        "day":{"type":"string","format":"date"},"price":{"type":"number"},"note":{"type":["string","null"]}},\
        "required":["room_id","day","price"],"additionalProperties":false}""",
        schema);
    assertThrows(
        IllegalArgumentException.class,
        () -> Tool.builder("say", String.class).build((text, context) -> text));
  }

  @Test
  void argumentsAndResultsAreExact() {
    String json =
        "{\"room_id\":9007199254740993,\"day\":\"2027-01-31\",\"price\":0.10,\"note\":null}";
    assertEquals(json, Content.json(Content.arguments(json, Booking.class)));
    assertEquals("\uFFFD😀", Content.text((char) 0xD83D + "😀").getText());
  }

  @Test
  void digitsSurviveAHookAndReachTheTool() {
    var book = Tool.builder("book", Booking.class).build((booking, context) -> booking.price());
    var call = Call.newBuilder().setArgumentsJson("{\"room_id\":7,\"price\":90071992547409.93}");
    var hook = HookCall.newBuilder().setKind(HookKind.HOOK_KIND_BEFORE_TOOL).setCall(call).build();
    for (Class<?> type : List.of(Booking.class, Map.class, JsonNode.class)) {
      var tools =
          Toolset.of(book).withBefore(context -> new Verdict.Replace(context.arguments(type)));
      var result = answer(book, Hooks.answer(tools, hook).getArgumentsJson());
      assertEquals("90071992547409.93", result.getOutput().getContent(0).getText());
    }
  }

  @Test
  void aKeyIsCheckedWhenItsToolIsDefined() {
    Map<String, UnaryOperator<Tool.Builder<Booking>>> mistakes =
        Map.of(
            "\"roomId\", which is not", tool -> tool.oncePer("roomId"),
            "\"day.\", which is not", tool -> tool.oncePer("room_id", "day."),
            "takes 1 to 8", tool -> tool.oncePer(),
            "needs oncePer", tool -> tool.onceWithin(Duration.ofHours(1)),
            "at least", tool -> tool.oncePer("room_id").onceWithin(Duration.ZERO));
    mistakes.forEach(
        (complaint, mistake) -> {
          Executable define =
              () ->
                  mistake
                      .apply(Tool.builder("book", Booking.class))
                      .build((booking, context) -> null);
          String message = assertThrows(IllegalArgumentException.class, define).getMessage();
          assertTrue(message.contains(complaint), message);
        });
  }

  @Test
  void onlyAToolsOwnToolErrorIsCertain() {
    var no = new ToolErrorException("No such room.", new TimeoutException());
    assertEquals(
        ToolOutput.newBuilder().addContent(Content.text("No such room.")).setIsError(true).build(),
        failing(no).getOutput());
    assertEquals(
        failing(no),
        answer(Tool.builder("book", Booking.class).build((booking, context) -> no), "{}"));
    assertThrows(IllegalArgumentException.class, () -> Content.output(no));
    assertTrue(
        failing(new IllegalStateException(new ToolErrorException("No."))).getOutput().getInDoubt());
    assertTrue(failing(new ConnectException()).getOutput().getInDoubt());
    assertTrue(failing(new CancellationException()).hasOutcomeUnknown());
  }

  private static CallResult failing(Exception failure) {
    return answer(
        Tool.builder("book", Booking.class)
            .build(
                (booking, context) -> {
                  throw failure;
                }),
        "{}");
  }

  private static CallResult answer(Tool<?> tool, String arguments) {
    var context =
        new ToolContext(Call.newBuilder().setArgumentsJson(arguments).build(), text -> {});
    return new Execution().run(tool, context, new Tracing(OpenTelemetry.noop()));
  }

  @Test
  void aBankThatHangsOrHangsUpLeavesTheOutcomeUnknown() throws Exception {
    int port;
    try (var bank = new ServerSocket(0, 10, InetAddress.getLoopbackAddress())) {
      port = bank.getLocalPort();
      for (String reply : List.of("", "HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nPaid")) {
        var served = CompletableFuture.runAsync(() -> replyAndHangUp(bank, reply));
        assertTrue(Failures.wentUnanswered(pay(port, Duration.ofMinutes(1))), reply);
        served.join();
      }
      assertTrue(Failures.wentUnanswered(pay(port, Duration.ofSeconds(2))));
    }
    assertFalse(Failures.wentUnanswered(pay(port, Duration.ofMinutes(1))));
    assertFalse(Failures.wentUnanswered(new IOException("no such ledger")));
  }

  private static void replyAndHangUp(ServerSocket bank, String reply) {
    try (Socket socket = bank.accept()) {
      var request =
          new BufferedReader(
              new InputStreamReader(socket.getInputStream(), StandardCharsets.UTF_8));
      assertTrue(request.lines().anyMatch(String::isEmpty));
      socket.getOutputStream().write(reply.getBytes(StandardCharsets.UTF_8));
    } catch (IOException e) {
      throw new AssertionError(e);
    }
  }

  private static Exception pay(int port, Duration timeout) {
    var request =
        HttpRequest.newBuilder(URI.create("http://127.0.0.1:" + port))
            .timeout(timeout)
            .POST(HttpRequest.BodyPublishers.noBody())
            .build();
    return new IllegalStateException(
        "paying",
        assertThrows(
            IOException.class,
            () -> HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString())));
  }
}
