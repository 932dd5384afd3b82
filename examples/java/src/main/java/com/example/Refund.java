package com.example;

import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.turnwire.v1.Agent;
import io.turnwire.v1.Receipt;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;

/** Hosts a refund tool, starts a run that uses it, approves the call, steers, and prints the receipt. */
public final class Refund {
  public static void main(String[] args) {
    System.setOut(new PrintStream(System.out, true, StandardCharsets.UTF_8));
    String address = args.length > 0 ? args[0] : "127.0.0.1:7420";
    String toolset = "refunds-" + UUID.randomUUID();
    Agent.Builder agent = Agent.newBuilder().addToolsets(toolset);
    if (args.length > 1) {
      agent.setModel(args[1]);
    }

    ManagedChannel channel = ManagedChannelBuilder.forTarget(address).usePlaintext().build();
    var outcome = new CompletableFuture<Receipt>(); // Either stream can fail it.
    new HostStream(outcome, () -> new RunStream(outcome).open(channel, agent.build())).open(channel, toolset);
    try {
      Receipt receipt = outcome.join();
      System.out.printf(
          "%n[%s steps=%d tools_ok=%d input_tokens=%d output_tokens=%d]%n",
          receipt.getStopReason(),
          receipt.getSteps(),
          receipt.getTools().getOk(),
          receipt.getUsage().getInputTokens(),
          receipt.getUsage().getOutputTokens());
      if (receipt.hasError()) {
        fail(receipt.getError().getMessage());
      }
    } catch (CompletionException error) {
      fail(error.getCause().getMessage());
    } finally {
      channel.shutdownNow();
    }
  }

  /** Prints what a model wrote, less the control characters that would drive the terminal. */
  static void show(String format, Object... values) {
    System.out.print(format.formatted(values).replaceAll("[\\p{Cc}&&[^\\n\\t]]", ""));
  }

  private static void fail(String message) {
    System.err.println("error: " + message);
    System.exit(1);
  }
}
