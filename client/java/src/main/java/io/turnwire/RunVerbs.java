package io.turnwire;

import io.turnwire.v1.Ack;
import io.turnwire.v1.Approval;
import io.turnwire.v1.Command;
import io.turnwire.v1.GetModelRequestRequest;
import io.turnwire.v1.GetRunRequest;
import io.turnwire.v1.GetUsageRequest;
import io.turnwire.v1.GetUsageResponse;
import io.turnwire.v1.ListApprovalsRequest;
import io.turnwire.v1.ListApprovalsResponse;
import io.turnwire.v1.ListCallsRequest;
import io.turnwire.v1.ListCallsResponse;
import io.turnwire.v1.ListRunsResponse;
import io.turnwire.v1.ModelRequest;
import io.turnwire.v1.PendingCall;
import io.turnwire.v1.RateRunRequest;
import io.turnwire.v1.ResolveCall;
import io.turnwire.v1.RunInfo;
import io.turnwire.v1.SendRequest;
import io.turnwire.v1.ToolOutput;
import java.util.List;

/** The client's methods that send commands to runs, and look up what runs do and spend. */
abstract class RunVerbs extends ApprovalVerbs {
  final Connection connection;

  RunVerbs(Connection connection) {
    this.connection = connection;
  }

  /**
   * Sends any command, and returns once it is on disk. It takes effect once, however often it has
   * to be sent.
   */
  public Ack send(Command command) throws InterruptedException {
    var identified =
        command.toBuilder().setRequestId(Connection.orNewRequestId(command.getRequestId()));
    var request = SendRequest.newBuilder().setCommand(identified).build();
    return connection.retry(() -> connection.agents().send(request)).getAck();
  }

  @Override
  Ack send(Command.Builder command) throws InterruptedException {
    return send(command.build());
  }

  /**
   * Supplies the result of a call that was deferred or has an unknown outcome: anything that a tool
   * may return. It also answers a pending call's question, which an error output declines.
   */
  public Ack resolve(String sessionId, String callId, Object result) throws InterruptedException {
    ToolOutput output = Content.output(result);
    var resolve =
        ResolveCall.newBuilder()
            .setSessionId(sessionId)
            .setCallId(callId)
            .addAllContent(output.getContentList())
            .setDetailsJson(output.getDetailsJson())
            .setIsError(output.getIsError());
    return send(Command.newBuilder().setResolveCall(resolve));
  }

  /** Returns the pending approvals, newest first. */
  public Pages<Approval> listApprovals() {
    return listApprovals("");
  }

  /** Returns one session's pending approvals, newest first. */
  public Pages<Approval> listApprovals(String sessionId) {
    var request = ListApprovalsRequest.newBuilder().setSessionId(sessionId).build();
    return connection.pages(
        token -> connection.agents().listApprovals(request.toBuilder().setPageToken(token).build()),
        ListApprovalsResponse::getApprovalsList,
        ListApprovalsResponse::getNextPageToken);
  }

  /** Returns the calls that can be resolved, newest first. */
  public Pages<PendingCall> listCalls() {
    return listCalls(ListCallsRequest.getDefaultInstance());
  }

  /** Returns those of a session or in a state. */
  public Pages<PendingCall> listCalls(ListCallsRequest request) {
    return connection.pages(
        token -> connection.agents().listCalls(request.toBuilder().setPageToken(token).build()),
        ListCallsResponse::getCallsList,
        ListCallsResponse::getNextPageToken);
  }

  /** Returns a run. */
  public RunInfo getRun(String runId) throws InterruptedException {
    var request = GetRunRequest.newBuilder().setRunId(runId).build();
    return connection.retry(() -> connection.agents().getRun(request)).getRun();
  }

  /** Returns all runs, newest first. */
  public Pages<RunInfo> listRuns() {
    return listRuns(RunFilter.builder().build());
  }

  /** Returns the runs that fit a filter, newest first. */
  public Pages<RunInfo> listRuns(RunFilter filter) {
    if (filter.wantsNone) {
      return new Pages<>(token -> new Pages.Page<>(List.of(), ""));
    }
    return connection.pages(
        token ->
            connection.agents().listRuns(filter.request.toBuilder().setPageToken(token).build()),
        ListRunsResponse::getRunsList,
        ListRunsResponse::getNextPageToken);
  }

  /** Keeps a score from -1 to 1 with a run that has ended, in place of any earlier one. */
  public void rateRun(String runId, double score) throws InterruptedException {
    rateRun(runId, score, "");
  }

  /** Rates a run, with a comment. */
  public void rateRun(String runId, double score, String comment) throws InterruptedException {
    var request =
        RateRunRequest.newBuilder()
            .setRequestId(Connection.newRequestId())
            .setRunId(runId)
            .setScore(score)
            .setComment(comment)
            .build();
    connection.retry(() -> connection.agents().rateRun(request));
  }

  /** Returns what a step, counted from 1, sent to its model. It is rebuilt from the log. */
  public ModelRequest getModelRequest(String runId, int step) throws InterruptedException {
    var request = GetModelRequestRequest.newBuilder().setRunId(runId).setStep(step).build();
    var whole = ModelRequest.newBuilder();
    connection
        .readAll(() -> connection.agents().getModelRequest(request))
        .forEach(piece -> whole.mergeFrom(piece.getRequest()));
    return whole.build();
  }

  /** Returns what model calls used and cost on each day. */
  public GetUsageResponse getUsage() throws InterruptedException {
    return getUsage(GetUsageRequest.getDefaultInstance());
  }

  /** Returns every row of a usage report, and their total. Days are in UTC, and both ends count. */
  public GetUsageResponse getUsage(GetUsageRequest filter) throws InterruptedException {
    var request = filter.toBuilder().setPageSize(1000);
    var report = connection.retry(() -> connection.agents().getUsage(request.build())).toBuilder();
    while (!report.getNextPageToken().isEmpty()) {
      request.setPageToken(report.getNextPageToken());
      var page = connection.retry(() -> connection.agents().getUsage(request.build()));
      report.addAllRows(page.getRowsList()).setNextPageToken(page.getNextPageToken());
    }
    return report.build();
  }
}
