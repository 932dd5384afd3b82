package com.example;

import com.google.gson.Gson;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import io.grpc.Channel;
import io.grpc.stub.StreamObserver;
import io.turnwire.v1.*;
import java.math.BigInteger;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;

/** Serves the refund tool. Runs {@code ready} once a run may name the toolset. */
final class HostStream implements StreamObserver<HostResponse> {
  private static final ToolDefinition REFUND =
      ToolDefinition.newBuilder()
          .setName("refund")
          .setDescription("Refund an order.")
          .setTier(Tier.TIER_ALWAYS_CONFIRM)
          .setInputSchemaJson(
              """
              {
                "type": "object",
                "properties": {"order_id": {"type": "integer"}, "note": {"type": "string"}},
                "required": ["order_id", "note"]
              }
              """)
          .build();

  private final CompletableFuture<?> outcome;
  private final Runnable ready;
  private StreamObserver<HostRequest> requests;

  HostStream(CompletableFuture<?> outcome, Runnable ready) {
    this.outcome = outcome;
    this.ready = ready;
  }

  private static ToolOutput refund(String argumentsJson) {
    // In a Map<String, Object> the id would be a Double, and round to someone else's order.
    JsonObject arguments = JsonParser.parseString(argumentsJson).getAsJsonObject();
    BigInteger orderId = arguments.get("order_id").getAsBigDecimal().toBigIntegerExact();
    String note = arguments.get("note").getAsString();
    Refund.show("%n[refunding %d: %s]%n", orderId, note);
    String answer = new Gson().toJson(Map.of("refunded", orderId, "note", note));
    return ToolOutput.newBuilder().addContent(Block.newBuilder().setText(answer)).build();
  }

  // This and onNext are synchronized because a stream takes one write at a time.
  synchronized void open(Channel channel, String name) {
    requests = ToolServiceGrpc.newStub(channel).host(this);
    var hello = Hello.newBuilder().setInstanceId(UUID.randomUUID().toString());
    var toolset = Toolset.newBuilder().setName(name).addTools(REFUND).setPrivate(true);
    requests.onNext(HostRequest.newBuilder().setHello(hello).build());
    requests.onNext(HostRequest.newBuilder().setRegister(toolset).build());
  }

  @Override
  public synchronized void onNext(HostResponse frame) {
    for (Call call : frame.getCallsList()) {
      var result = CallResult.newBuilder().setToken(call.getToken()).setOutput(refund(call.getArgumentsJson()));
      requests.onNext(HostRequest.newBuilder().addResults(result).build());
    }
    switch (frame.getFrameCase()) {
      case TOOLSET_ACK -> {
        if (frame.getToolsetAck().hasError()) {
          onError(new IllegalStateException(frame.getToolsetAck().getError().getMessage()));
        } else {
          ready.run();
        }
      }
      case ERROR -> onError(new IllegalStateException(frame.getError().getMessage()));
      default -> {}
    }
  }

  @Override
  public void onError(Throwable error) {
    outcome.completeExceptionally(error);
  }

  @Override
  public void onCompleted() {
    onError(new IllegalStateException("the Host stream ended"));
  }
}
