import com.fasterxml.jackson.annotation.JsonProperty;
import com.stripe.Stripe;
import com.stripe.StripeClient;
import com.stripe.param.RefundCreateParams;
import io.turnwire.Tool;
import io.turnwire.ToolContext;
import io.turnwire.Toolset;
import io.turnwire.TurnwireClient;
import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Duration;
import okhttp3.FormBody;
import okhttp3.OkHttpClient;

/** Hosts a refund tool for each of Java's usual clients: {@code Payer SERVER BANK}. */
public final class Payer {
  record Refund(String charge, @JsonProperty("timeout_ms") int timeoutMs) {}

  private static final HttpClient HTTP = HttpClient.newHttpClient();
  private static final OkHttpClient OK_HTTP = new OkHttpClient();
  private static String bank;

  static String withStripe(Refund refund, ToolContext context) throws Exception {
    StripeClient stripe =
        StripeClient.builder()
            .setApiKey("sk_test_made_up")
            .setApiBase(bank)
            .setReadTimeout(refund.timeoutMs())
            .build();
    var params = RefundCreateParams.builder().setCharge(refund.charge()).build();
    return stripe.v1().refunds().create(params).getId();
  }

  static String withJavaNetHttp(Refund refund, ToolContext context) throws Exception {
    var request =
        HttpRequest.newBuilder(URI.create(bank + "/v1/refunds"))
            .header("Idempotency-Key", context.callId())
            .timeout(Duration.ofMillis(refund.timeoutMs()))
            .POST(HttpRequest.BodyPublishers.ofString("charge=" + refund.charge()))
            .build();
    var response = HTTP.send(request, HttpResponse.BodyHandlers.ofString());
    if (response.statusCode() != 200) {
      throw new IOException("The bank answered " + response.statusCode());
    }
    return response.body();
  }

  static String withOkHttp(Refund refund, ToolContext context) throws Exception {
    var request =
        new okhttp3.Request.Builder()
            .url(bank + "/v1/refunds")
            .header("Idempotency-Key", context.callId())
            .post(new FormBody.Builder().add("charge", refund.charge()).build())
            .build();
    var http = OK_HTTP.newBuilder().readTimeout(Duration.ofMillis(refund.timeoutMs())).build();
    try (var response = http.newCall(request).execute()) {
      if (!response.isSuccessful()) {
        throw new IOException("Unexpected code " + response);
      }
      return response.body().string();
    }
  }

  public static void main(String[] arguments) throws Exception {
    bank = arguments[1];
    Stripe.enableTelemetry = false;
    try (var client = TurnwireClient.create(arguments[0])) {
      client.host(
          "shop",
          Toolset.of(
              Tool.builder("with_stripe", Refund.class).build(Payer::withStripe),
              Tool.builder("with_java_net_http", Refund.class).build(Payer::withJavaNetHttp),
              Tool.builder("with_okhttp", Refund.class).build(Payer::withOkHttp)));
      System.out.println("hosting");
      System.in.readAllBytes();
    }
    System.exit(0); // OkHttp's threads would linger.
  }
}
