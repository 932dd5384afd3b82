package io.turnwire.conformance;

import com.fasterxml.jackson.databind.JsonNode;
import io.turnwire.Deferred;
import io.turnwire.OutcomeUnknownException;
import io.turnwire.Tool;
import io.turnwire.ToolContext;
import io.turnwire.ToolErrorException;
import io.turnwire.Toolset;
import io.turnwire.Verdict;
import io.turnwire.v1.Tier;
import java.io.IOException;
import java.net.SocketException;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicInteger;

/** The tools and hooks of one client, which do as the kit says. */
record Puppet(String client) {
  record Order(long order) {}

  static final class BankException extends IOException {
    private static final long serialVersionUID = 1L;
    private final int status;

    BankException(int status) {
      super("the bank's client failed");
      this.status = status;
    }

    public int getStatusCode() {
      return status;
    }
  }

  private static final AtomicInteger INVOCATIONS = new AtomicInteger();
  private static final Map<Integer, CompletableFuture<JsonNode>> WAITING =
      new ConcurrentHashMap<>();

  static void deliver(JsonNode answer) {
    Optional.ofNullable(WAITING.remove(answer.get("invocation").asInt()))
        .ifPresent(waiting -> waiting.complete(answer));
  }

  Toolset toolset(boolean withHooks) {
    Tool.Handler<Order, Object> handler =
        (order, context) -> {
          context.progress("working");
          return invoke(context.call().getToolName(), context, order);
        };
    Toolset tools =
        Toolset.of(
            Tool.builder("pay", Order.class).build(handler),
            Tool.builder("lookup", Order.class).tier(Tier.TIER_READ_ONLY).build(handler),
            Tool.builder("ship", Order.class)
                .idempotent()
                .oncePer("order")
                .onceWithin(Duration.ofHours(1))
                .build(handler),
            Tool.builder("poll", Order.class).repeatable().build(handler),
            Tool.builder("refund", Order.class)
                .tier(Tier.TIER_ALWAYS_CONFIRM)
                .preview((order, context) -> (String) invoke("preview", context, null))
                .reconcile(
                    (order, context) -> Optional.ofNullable(invoke("reconcile", context, null)))
                .build(handler));
    return withHooks
        ? tools
            .withBefore(context -> hook("before", context))
            .withAfter((context, output) -> hook("after", context))
        : tools;
  }

  private Verdict hook(String function, ToolContext context) throws Exception {
    Object value = invoke(function, context, null);
    if (value instanceof Verdict verdict) {
      return verdict;
    }
    return value == null ? new Verdict.Pass() : new Verdict.Replace(value);
  }

  /** Tells the kit that a function was called, and does as it answers. */
  private Object invoke(String function, ToolContext context, Order order) throws Exception {
    int number = INVOCATIONS.incrementAndGet();
    var answer = new CompletableFuture<JsonNode>();
    WAITING.put(number, answer);
    var line =
        new HashMap<String, Object>(
            Map.of(
                "invocation",
                number,
                "client",
                client,
                "function",
                function,
                "call_id",
                context.callId()));
    if (order != null) {
      line.put("order", Long.toString(order.order()));
    }
    Adapter.write(line);
    try {
      return act(answer.get(), order);
    } catch (InterruptedException e) {
      Adapter.write(Map.of("cancelled", number, "client", client));
      throw e;
    }
  }

  private static Object act(JsonNode answer, Order order) throws IOException {
    String text = answer.get("text").asText();
    return switch (answer.get("action").asText()) {
      case "return" -> text.repeat(answer.get("repeat").asInt());
      case "echo" -> order;
      case "fail" -> throw new IllegalStateException(text);
      case "refuse" -> throw new ToolErrorException(text);
      case "http_error" -> throw new BankException(Integer.parseInt(text));
      case "disconnect" ->
          throw new IllegalStateException("the bank's client failed", new SocketException());
      case "unsendable" -> new Object();
      case "timeout" ->
          throw new IllegalStateException("the bank's client failed", new TimeoutException());
      case "unknown" -> throw new OutcomeUnknownException(text);
      case "defer" -> new Deferred();
      case "deny" -> new Verdict.Deny(text);
      case "needs_approval" -> new Verdict.NeedsApproval(text);
      case "rewrite" -> Adapter.JSON.readTree(text);
      default -> null;
    };
  }
}
