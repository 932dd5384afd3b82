import com.fasterxml.jackson.annotation.JsonProperty;
import com.fasterxml.jackson.annotation.JsonPropertyDescription;
import io.turnwire.PendingApproval;
import io.turnwire.Request;
import io.turnwire.Result;
import io.turnwire.Run;
import io.turnwire.Tool;
import io.turnwire.ToolContext;
import io.turnwire.ToolErrorException;
import io.turnwire.TurnwireClient;
import io.turnwire.TurnwireException;
import io.turnwire.v1.Receipt;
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

  public static void main(String[] arguments) throws InterruptedException {
    var request =
        Request.builder("Refund order " + BROKEN_ORDER + ", which arrived broken.")
            .tools(REFUND)
            .onApproval(Refund::askAPerson);
    if (arguments.length > 1) {
      request.model(arguments[1]);
    }
    String address = arguments.length > 0 ? arguments[0] : TurnwireClient.DEFAULT_ADDRESS;
    try (var client = TurnwireClient.create(address);
        Run run = client.run(request.build())) {
      for (String text : run.text()) {
        SCREEN.print(printable(text));
      }
      Result result = run.result().throwIfFailed();
      Receipt receipt = result.receipt();
      SCREEN.printf(
          "%n[%s steps=%d tools_ok=%d]%n",
          result.stopReason(), receipt.getSteps(), receipt.getTools().getOk());
    } catch (TurnwireException error) {
      System.err.println("error: " + printable(error.getMessage()));
      System.exit(1);
    }
  }

  private static boolean askAPerson(PendingApproval approval) throws IOException {
    Payment payment = approval.arguments(Payment.class);
    approval.saidSince().forEach(said -> SCREEN.print(printable("\nThe user added: " + said)));
    SCREEN.print(
        printable(
            "%n%s%nNote: %s%nAsked because %s.%nApprove? [y/N] "
                .formatted(approval.preview(), payment.note(), approval.reason())));
    String answer = KEYBOARD.readLine();
    return answer != null && answer.strip().equalsIgnoreCase("y");
  }

  /** Removes the control characters with which a model could drive the terminal. */
  private static String printable(String text) {
    return text.replaceAll("[\\p{Cc}&&[^\\r\\n\\t]]|\\r(?!\\n)", "");
  }
}
