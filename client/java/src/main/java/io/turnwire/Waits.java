package io.turnwire;

import io.grpc.Context;
import io.grpc.Status;
import io.turnwire.v1.Approval;
import io.turnwire.v1.AskRequest;
import io.turnwire.v1.AskResponse;
import io.turnwire.v1.Block;
import io.turnwire.v1.InvokeRequest;
import io.turnwire.v1.InvokeResponse;
import io.turnwire.v1.ToolResult;
import java.util.stream.Collectors;

/** Waits for runs by Ask and Invoke, through the approvals that a handler decides. */
final class Waits {
  /** How a run was started, and on which connection. */
  record Origin(Request request, boolean isInvocation, Approver approver, Connection connection) {}

  private final TurnwireClient client;
  private final Connection connection;
  private final Leases leases;

  Waits(TurnwireClient client, Connection connection, Leases leases) {
    this.client = client;
    this.connection = connection;
    this.leases = leases;
  }

  Result ask(Request request) throws InterruptedException {
    var ask = AskRequest.newBuilder().setReturnOnWait(request.returnOnWait);
    AskResponse answer =
        leases.start(
            request,
            (start, refused) -> send(ask.setStart(start).build(), refused),
            AskResponse::getRunId);
    return decide(resultOf(answer, origin(request, false)));
  }

  Result invoke(Invocation invocation) throws InterruptedException {
    InvokeResponse answer =
        leases.start(
            invocation.request,
            (start, refused) -> send(invocation.message(start), refused),
            InvokeResponse::getRunId);
    return decide(resultOf(answer, origin(invocation.request, true)));
  }

  Result resume(String runId) throws InterruptedException {
    return waitAgain(runId, origin(Request.builder("").build(), false));
  }

  Result resume(Result result) throws InterruptedException {
    if (result.hasEnded()) {
      return result;
    }
    Toolset tools = result.origin.request().tools;
    if (!tools.isEmpty() && result.origin.connection().isClosed() && !leases.has(result.runId())) {
      leases.takeBack(result.runId(), tools);
    }
    return decide(waitAgain(result.runId(), result.origin));
  }

  private Origin origin(Request request, boolean isInvocation) {
    return new Origin(request, isInvocation, new Approver(request.onApproval), connection);
  }

  /** Goes on until the run ends, or all that it waits for is left to someone else. */
  private Result decide(Result first) throws InterruptedException {
    Result result = first;
    while (true) {
      boolean settledAny = false;
      for (Approval approval : result.pendingApprovals()) {
        settledAny |= result.origin.approver().settle(client, approval);
      }
      if (!settledAny) {
        return result;
      }
      result = waitAgain(result.runId(), result.origin);
    }
  }

  private Result waitAgain(String runId, Origin origin) throws InterruptedException {
    boolean returnOnWait = origin.request().returnOnWait;
    Context refused = leases.refused(runId);
    if (origin.isInvocation()) {
      var request = InvokeRequest.newBuilder().setRunId(runId).setReturnOnWait(returnOnWait);
      return resultOf(send(request.build(), refused), origin);
    }
    var request = AskRequest.newBuilder().setRunId(runId).setReturnOnWait(returnOnWait);
    return resultOf(send(request.build(), refused), origin);
  }

  private AskResponse send(AskRequest request, Context refused) throws InterruptedException {
    return connection.retry(refused, () -> connection.agents().ask(request));
  }

  private InvokeResponse send(InvokeRequest request, Context refused) throws InterruptedException {
    return connection.retry(refused, () -> connection.tools().invoke(request));
  }

  private Result resultOf(AskResponse answer, Origin origin) throws InterruptedException {
    if (answer.hasReceipt()) {
      leases.end(answer.getRunId());
    }
    var whole = answer.toBuilder();
    if (!answer.getNextPageToken().isEmpty()) {
      whole.addAllMessages(
          client
              .messagesFrom(answer.getNextPageToken(), answer.getSessionId(), answer.getRunId())
              .toList());
    }
    return new Result(whole.build(), null, origin);
  }

  private Result resultOf(InvokeResponse answer, Origin origin) throws InterruptedException {
    var common =
        AskResponse.newBuilder()
            .setSessionId(answer.getSessionId())
            .setRunId(answer.getRunId())
            .addAllPendingApprovals(answer.getPendingApprovalsList())
            .addAllPendingCalls(answer.getPendingCallsList());
    if (answer.hasReceipt()) {
      leases.end(answer.getRunId());
      common.setReceipt(answer.getReceipt());
    }
    ToolResult result = withWholeText(answer.getSessionId(), answer.getResult());
    common.setText(
        result.getContentList().stream().map(Block::getText).collect(Collectors.joining()));
    return new Result(common.build(), answer.hasResult() ? result : null, origin);
  }

  private ToolResult withWholeText(String sessionId, ToolResult result)
      throws InterruptedException {
    var whole = result.toBuilder();
    for (Block.Builder block : whole.getContentBuilderList()) {
      if (Content.isTextBlob(block.build())) {
        try {
          block.setText(client.textOf(sessionId, block.build()));
        } catch (TurnwireException error) {
          if (error.code() != Status.Code.PERMISSION_DENIED) {
            throw error;
          }
          // The tool has run, so a caller who may not read the session still gets what there is.
          block.setText(block.getBlob().getTextStart());
          whole.setTruncated(true);
        }
      }
    }
    return whole.build();
  }
}
