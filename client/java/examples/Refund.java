import com.fasterxml.jackson.annotation.JsonProperty;
import com.fasterxml.jackson.annotation.JsonPropertyDescription;
import io.turnwire.Request;
import io.turnwire.Run;
import io.turnwire.Tool;
import io.turnwire.ToolContext;
import io.turnwire.ToolErrorException;
import io.turnwire.TurnwireClient;
import io.turnwire.TurnwireException;
import io.turnwire.v1.Approval;
import io.turnwire.v1.Event;
import io.turnwire.v1.Message;
import io.turnwire.v1.Receipt;
import io.turnwire.v1.Role;
import io.turnwire.v1.Tier;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.ConcurrentHashMap;

/**
 * Starts a run that can refund an order, and asks you before it pays: {@code Refund [ADDRESS
 * [MODEL]]}.
 */
public final class Refund {
  record Payment(
      @JsonProperty("order_id") long orderId,
      @JsonPropertyDescription("Why the customer gets the money back") String note) {}

  private static final long BROKEN_ORDER = 9007199254740993L;

  /** Stands in for a bank, which pays once for each idempotency key. */
  private static final Map<String, Payment> PAYMENTS = new ConcurrentHashMap<>();

  private static final Tool<Payment> REFUND =
      Tool.builder("refund", Payment.class)
          .description("Refund an order.")
          .tier(Tier.TIER_ALWAYS_CONFIRM)
          .oncePer("order_id")
          .onceWithin(Duration.ofMinutes(1)) // Only so that you can run this again.
          .preview((payment, context) -> "Refund order " + payment.orderId() + " in full.")
          .reconcile((payment, context) -> Optional.ofNullable(PAYMENTS.get(context.callId())))
          .build(Refund::pay);

  private static final BufferedReader KEYBOARD =
      new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
  private static final PrintStream SCREEN =
      new PrintStream(System.out, true, StandardCharsets.UTF_8);

  private Refund() {}

  private static Payment pay(Payment payment, ToolContext context) {
    if (payment.orderId() != BROKEN_ORDER) {
      throw new ToolErrorException("There is no such order.");
    }
    return PAYMENTS.computeIfAbsent(context.callId(), key -> payment);
  }

  public static void main(String[] arguments) throws IOException, InterruptedException {
    var request =
        Request.builder("Refund order " + BROKEN_ORDER + ", which arrived broken.").tools(REFUND);
    if (arguments.length > 1) {
      request.model(arguments[1]);
    }
    try {
      Receipt receipt =
          converse(
              arguments.length > 0 ? arguments[0] : TurnwireClient.DEFAULT_ADDRESS,
              request.build());
      SCREEN.printf(
          "%n[%s steps=%d tools_ok=%d]%n",
          receipt.getStopReason(), receipt.getSteps(), receipt.getTools().getOk());
      if (receipt.hasError()) {
        fail(receipt.getError().getMessage());
      }
    } catch (TurnwireException error) {
      fail(error.getMessage());
    }
  }

  private static Receipt converse(String address, Request request)
      throws IOException, InterruptedException {
    try (var client = TurnwireClient.create(address);
        Run run = client.run(request)) {
      for (Event event : run) {
        switch (event.getKindCase()) {
          case MESSAGE_ADDED -> showIfReply(event.getMessageAdded());
          case APPROVAL_REQUESTED -> askAPerson(client, event.getApprovalRequested());
          default -> {}
        }
      }
      return run.result().receipt();
    }
  }

  /** Deltas come sooner, but those that are sent during a reconnect are lost. */
  private static void showIfReply(Message message) {
    if (message.getRole() == Role.ROLE_ASSISTANT) {
      message.getContentList().forEach(block -> SCREEN.print(printable(block.getText())));
    }
  }

  private static void askAPerson(TurnwireClient client, Approval approval)
      throws IOException, InterruptedException {
    SCREEN.print(
        printable(
            "%n%s%n%s %s%nAsked because %s.%nApprove? [y/N] "
                .formatted(
                    approval.getPreview(),
                    approval.getToolName(),
                    approval.getArgumentsJson(),
                    approval.getReason())));
    String answer = KEYBOARD.readLine();
    if (answer != null && answer.strip().equalsIgnoreCase("y")) {
      client.approve(approval.getApprovalId());
    } else {
      client.deny(approval.getApprovalId(), "The operator said no.");
    }
  }

  private static void fail(String message) {
    System.err.println("error: " + printable(message));
    System.exit(1);
  }

  /** Removes the control characters with which a model could drive the terminal. */
  private static String printable(String text) {
    return text.replaceAll("[\\p{Cc}&&[^\\r\\n\\t]]|\\r(?!\\n)", "");
  }
}
