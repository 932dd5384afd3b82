package io.turnwire;

/**
 * The server of tests/languages/test_go_and_java.py. Its model calls "pay" with the input as the
 * arguments, and then says the result. It repeats what follows "Say ", and fails on "Fail.".
 */
final class LiveServer {
  record Payment(long cents) {}

  static final String ADDRESS = System.getenv("TURNWIRE_TEST_ADDRESS");
  static final String TOKEN = System.getenv("TURNWIRE_TEST_TOKEN");
  static final Tool<Payment> PAY = pay((payment, context) -> "Paid.");

  private LiveServer() {}

  static TurnwireClient connect() {
    return TurnwireClient.builder(ADDRESS).token(TOKEN).build();
  }

  static Tool<Payment> pay(Tool.Handler<Payment, ?> handler) {
    return Tool.builder("pay", Payment.class)
        .needsApproval(payment -> payment.cents() > 5000)
        .build(handler);
  }

  static Request.Builder paying(long cents, Tool<Payment> tool) {
    return Request.builder("{\"cents\": " + cents + "}").tools(tool);
  }
}
