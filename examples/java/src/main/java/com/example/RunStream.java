package com.example;

import io.grpc.Channel;
import io.grpc.stub.StreamObserver;
import io.turnwire.v1.*;
import java.util.concurrent.CompletableFuture;

/** Starts a run and follows it to its receipt. */
final class RunStream implements StreamObserver<RunResponse> {
  private static final String PROMPT = "Refund order 9007199254740993 with the note: 상품이 파손되었습니다";
  private static final String STEER = "Also say when the money will arrive.";

  private final CompletableFuture<Receipt> outcome;
  private StreamObserver<RunRequest> requests;
  private boolean steered;

  RunStream(CompletableFuture<Receipt> outcome) {
    this.outcome = outcome;
  }

  // This and onNext are synchronized because a stream takes one write at a time.
  synchronized void open(Channel channel, Agent agent) {
    requests = AgentServiceGrpc.newStub(channel).run(this);
    var start = Start.newBuilder().addInput(Block.newBuilder().setText(PROMPT)).setAgent(agent);
    requests.onNext(RunRequest.newBuilder().setStart(start).build());
  }

  @Override
  public synchronized void onNext(RunResponse frame) {
    for (Ack ack : frame.getAcksList()) {
      if (ack.hasError()) {
        System.out.printf("%n[refused: %s]%n", ack.getError().getMessage());
      } else if (!ack.getInputId().isEmpty()) {
        System.out.printf("%n[steer accepted]%n");
      }
    }
    for (Event event : frame.getEventsList()) {
      switch (event.getKindCase()) {
        case TEXT_DELTA -> Refund.show("%s", event.getTextDelta().getText());
        case APPROVAL_REQUESTED -> approve(event.getApprovalRequested());
        // Any sooner, and the steer would skip the call or withdraw its approval.
        case TOOL_ENDED -> steerOnce();
        case RUN_ENDED -> outcome.complete(event.getRunEnded().getReceipt());
        default -> {}
      }
    }
  }

  @Override
  public void onError(Throwable error) {
    outcome.completeExceptionally(error);
  }

  @Override
  public void onCompleted() {
    onError(new IllegalStateException("the Run stream ended before the run did")); // No effect after a receipt.
  }

  private void approve(Approval approval) {
    Refund.show("%n[approving %s %s]%n", approval.getToolName(), approval.getArgumentsJson());
    send(Command.newBuilder().setDecide(Decide.newBuilder().setApprovalId(approval.getApprovalId()).setApprove(true)));
  }

  private void steerOnce() {
    if (!steered) {
      steered = true;
      send(Command.newBuilder().setSteer(Input.newBuilder().addContent(Block.newBuilder().setText(STEER))));
    }
  }

  private void send(Command.Builder command) {
    requests.onNext(RunRequest.newBuilder().setCommand(command).build());
  }
}
