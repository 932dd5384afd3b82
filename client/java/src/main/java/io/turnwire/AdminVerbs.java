package io.turnwire;

import io.turnwire.v1.Ack;
import io.turnwire.v1.DeadLetterRetry;
import io.turnwire.v1.DismissRunRequest;
import io.turnwire.v1.FailureCause;
import io.turnwire.v1.GetHealthRequest;
import io.turnwire.v1.GetHealthResponse;
import io.turnwire.v1.ListWebhooksRequest;
import io.turnwire.v1.ResumeWebhooksRequest;
import io.turnwire.v1.RetryDeadLettersRequest;
import io.turnwire.v1.RetryDeadLettersResponse;
import io.turnwire.v1.RetryRunRequest;
import io.turnwire.v1.Webhook;
import java.util.List;

/**
 * The client's methods for dead letters, webhooks and health. They need the scope {@code admin}.
 */
abstract class AdminVerbs extends AgentVerbs {
  AdminVerbs(Connection connection) {
    super(connection);
  }

  /**
   * Retries a dead letter as a new run, or ends a run's wait for its next attempt. If the
   * connection breaks once it is sent, it throws and is not repeated.
   */
  public Ack retryRun(String runId) throws InterruptedException {
    var request = RetryRunRequest.newBuilder().setRunId(runId).build();
    return connection.once(connection.admin(), stub -> stub.retryRun(request)).getAck();
  }

  /**
   * Retries the dead letters with these causes. With none named, all but those that lost their
   * worker.
   */
  public List<DeadLetterRetry> retryDeadLetters(FailureCause... causes)
      throws InterruptedException {
    var request = RetryDeadLettersRequest.newBuilder().addAllCauses(List.of(causes)).build();
    return connection
        .pages(
            token ->
                connection
                    .admin()
                    .retryDeadLetters(request.toBuilder().setPageToken(token).build()),
            RetryDeadLettersResponse::getRetriesList,
            RetryDeadLettersResponse::getNextPageToken)
        .toList();
  }

  /**
   * Takes a dead letter off the list. If the connection breaks once it is sent, it throws and is
   * not repeated.
   */
  public void dismissRun(String runId) throws InterruptedException {
    var request = DismissRunRequest.newBuilder().setRunId(runId).build();
    connection.once(connection.admin(), stub -> stub.dismissRun(request));
  }

  /** Returns the tenant's webhooks, and how far behind each is. */
  public List<Webhook> listWebhooks() throws InterruptedException {
    return connection
        .retry(() -> connection.admin().listWebhooks(ListWebhooksRequest.getDefaultInstance()))
        .getWebhooksList();
  }

  /**
   * Sends disabled webhooks their backlogs, and ends any wait that a {@code Retry-After} asked for.
   */
  public void resumeWebhooks() throws InterruptedException {
    connection.retry(
        () -> connection.admin().resumeWebhooks(ResumeWebhooksRequest.getDefaultInstance()));
  }

  /** Returns the tenant's hosts and MCP servers, and the API keys in a cooldown. */
  public GetHealthResponse getHealth() throws InterruptedException {
    return connection.retry(
        () -> connection.admin().getHealth(GetHealthRequest.getDefaultInstance()));
  }
}
