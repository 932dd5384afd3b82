package io.turnwire.conformance;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import io.grpc.TlsChannelCredentials;
import io.turnwire.AgentBuilder;
import io.turnwire.AgentDefinition;
import io.turnwire.EventStream;
import io.turnwire.Registration;
import io.turnwire.Request;
import io.turnwire.Result;
import io.turnwire.Run;
import io.turnwire.TurnwireClient;
import io.turnwire.TurnwireException;
import io.turnwire.v1.Approval;
import io.turnwire.v1.Effect;
import io.turnwire.v1.Event;
import io.turnwire.v1.ListEffectsRequest;
import io.turnwire.v1.Message;
import io.turnwire.v1.OnDisconnect;
import java.io.BufferedReader;
import java.io.File;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.UnaryOperator;

/** Connects this SDK to the conformance kit, as docs/conformance.md describes. */
public final class Adapter {
  static final ObjectMapper JSON = new ObjectMapper();
  private static final Map<String, Adapter> CLIENTS = new ConcurrentHashMap<>();

  private final TurnwireClient client;
  private final Puppet puppet;
  private final Map<String, Run> runs = new ConcurrentHashMap<>();
  private final Map<String, Registration> toolsets = new ConcurrentHashMap<>();

  private Adapter(JsonNode request) throws IOException {
    var builder = TurnwireClient.builder(request.get("address").asText());
    if (request.hasNonNull("ca_file")) {
      builder.tls(
          TlsChannelCredentials.newBuilder()
              .trustManager(new File(request.get("ca_file").asText()))
              .build());
    }
    if (request.hasNonNull("token")) {
      builder.token(request.get("token").asText());
    }
    if (request.hasNonNull("token_file")) {
      builder.token(() -> Files.readString(Path.of(request.get("token_file").asText())));
    }
    if (request.hasNonNull("reconnect_timeout_ms")) {
      builder.reconnectTimeout(Duration.ofMillis(request.get("reconnect_timeout_ms").asLong()));
    }
    client = builder.build();
    puppet = new Puppet(request.get("client").asText());
  }

  public static void main(String[] arguments) throws IOException {
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      JsonNode request = JSON.readTree(line);
      if (request.get("op").asText().equals("answer")) {
        Puppet.deliver(request);
      } else {
        new Thread(() -> reply(request)).start();
      }
    }
    System.exit(0);
  }

  static synchronized void write(Map<String, ?> line) {
    System.out.writeBytes((JSON.valueToTree(line) + "\n").getBytes(StandardCharsets.UTF_8));
    System.out.flush();
  }

  private static void reply(JsonNode request) {
    String name = request.get("client").asText();
    try {
      if (request.get("op").asText().equals("connect")) {
        CLIENTS.put(name, new Adapter(request));
        write(Map.of("id", request.get("id"), "ok", Map.of()));
      } else {
        write(Map.of("id", request.get("id"), "ok", CLIENTS.get(name).serve(request)));
      }
    } catch (Exception failure) {
      String reason = failure instanceof TurnwireException error ? error.reason() : "";
      write(
          Map.of(
              "id",
              request.get("id"),
              "error",
              Map.of("reason", reason, "message", failure.toString())));
    }
  }

  private Map<String, ?> serve(JsonNode request) throws InterruptedException {
    UnaryOperator<String> field = name -> request.path(name).asText();
    long afterSequence = request.path("after_sequence").asLong();
    Run run = runs.get(field.apply("run_id"));
    switch (field.apply("op")) {
      case "close" -> client.shutdown(Duration.ofMillis(request.get("grace_ms").asLong()));
      case "host" ->
          toolsets.put(
              field.apply("toolset"),
              client.host(
                  field.apply("toolset"), puppet.toolset(request.get("hooks").asBoolean())));
      case "serve" -> toolsets.get(field.apply("toolset")).await();
      case "steer" -> run.steer(field.apply("text"));
      case "abort" -> run.abort("");
      case "approve" -> client.approve(field.apply("approval_id"));
      case "resolve" ->
          client.resolve(run.sessionId(), field.apply("call_id"), field.apply("text"));
      case "watch" -> {
        try (EventStream events = client.watch(field.apply("session_id"), afterSequence)) {
          writeEvents(request, events);
        }
      }
      case "put_agent" -> {
        var agent = AgentDefinition.builder(field.apply("text")).extending(field.apply("agent"));
        client.putAgent(withEmptyLists(agent, request).build());
      }
      case "run" -> {
        return keep(client.run(start(request)));
      }
      case "attach" -> {
        return keep(client.attach(field.apply("run_id"), afterSequence));
      }
      case "follow" -> {
        writeEvents(request, run);
        Result result = run.result();
        return Map.of("text", result.text(), "stop_reason", result.receipt().getStopReasonValue());
      }
      case "ask" -> {
        Result result = client.ask(start(request));
        var approvals = result.pendingApprovals().stream().map(Approval::getApprovalId).toList();
        return Map.of(
            "run_id", result.runId(), "text", result.text(), "pending_approvals", approvals);
      }
      case "wait" -> {
        return Map.of("text", client.await(field.apply("run_id")).text());
      }
      case "blob" -> {
        return Map.of(
            "text",
            new String(
                client.blob(field.apply("session_id"), field.apply("blob_id")),
                StandardCharsets.UTF_8));
      }
      case "messages" -> {
        return Map.of(
            "sequences",
            client.messages(field.apply("session_id")).stream().map(Message::getSequence).toList());
      }
      case "effects" -> {
        var key = List.of(JSON.convertValue(request.get("key"), String[].class));
        var all = ListEffectsRequest.newBuilder().setToolName(field.apply("tool_name")).build();
        var effects =
            key.isEmpty() ? client.listEffects(all) : client.listEffects(all.getToolName(), key);
        return Map.of("call_ids", effects.stream().map(Effect::getCallId).toList());
      }
      default -> throw new IllegalArgumentException("unknown op " + field.apply("op"));
    }
    return Map.of();
  }

  private Request start(JsonNode request) {
    var start = Request.builder(request.get("input").asText()).model(request.get("model").asText());
    request.get("toolsets").forEach(name -> start.toolset(name.asText()));
    if (request.get("tools").asBoolean()) {
      start.tools(puppet.toolset(false));
    }
    start.agent(request.path("agent").asText());
    if (request.path("on_disconnect").asText().equals("abort")) {
      start.onDisconnect(OnDisconnect.ON_DISCONNECT_ABORT);
    }
    return withEmptyLists(start, request).build();
  }

  private static <B extends AgentBuilder<B>> B withEmptyLists(B agent, JsonNode request) {
    for (JsonNode name : request.path("empty")) {
      switch (name.asText()) {
        case "toolsets" -> agent.toolsets(List.of());
        case "allowed_tools" -> agent.allowedTools(List.of());
        case "builtin_tools" -> agent.builtinTools(List.of());
        case "mcp_servers" -> agent.mcpServers(List.of());
        case "fallback_models" -> agent.fallbackModels(List.of());
        case "handoffs" -> agent.handoffs(List.of());
        case "sub_agents" -> agent.subAgents(List.of());
        case "deferred_tools" -> agent.deferredTools(List.of());
        default -> throw new IllegalArgumentException("unknown list " + name);
      }
    }
    return agent;
  }

  private Map<String, ?> keep(Run run) {
    runs.put(run.id(), run);
    return Map.of("run_id", run.id(), "session_id", run.sessionId());
  }

  private static void writeEvents(JsonNode request, Iterable<Event> events) {
    for (Event event : events) {
      write(
          Map.of(
              "id",
              request.get("id"),
              "event",
              Base64.getEncoder().encodeToString(event.toByteArray())));
      if (event.hasRunEnded()) {
        break;
      }
    }
  }
}
