package io.turnwire;

import io.grpc.CallOptions;
import io.grpc.Context;
import io.grpc.Status;
import io.grpc.stub.ClientCalls;
import io.turnwire.v1.Ack;
import io.turnwire.v1.AgentServiceGrpc;
import io.turnwire.v1.AppMessage;
import io.turnwire.v1.Attach;
import io.turnwire.v1.Block;
import io.turnwire.v1.Command;
import io.turnwire.v1.Event;
import io.turnwire.v1.Input;
import io.turnwire.v1.OnDisconnect;
import io.turnwire.v1.RunRequest;
import io.turnwire.v1.RunResponse;
import io.turnwire.v1.Stop;
import java.util.Iterator;
import java.util.List;

/**
 * A run on the server, which goes on whether or not anyone follows it. Iterating it gives its
 * events until it ends, as {@link EventStream} describes. The other methods may be called from any
 * thread.
 */
public final class Run extends ApprovalVerbs implements Iterable<Event>, AutoCloseable {
  private final TurnwireClient client;
  private final Connection connection;
  private final Leases leases;
  private final Ack ack;
  private final OnDisconnect onDisconnect;

  /**
   * Cancelled, with the error, if the run's tools are refused or its approvals cannot be decided.
   */
  private final Context.CancellableContext failed;

  private final EventStream events;
  private final EventStream hold;
  private final EventStream approvals;
  private final Transcript transcript = new Transcript();
  private final ReplyText text;
  private boolean iteratedFromStart;

  /** Sends a start or an attach until it is acknowledged. */
  Run(
      TurnwireClient client,
      Connection connection,
      Leases leases,
      Context refused,
      RunRequest first,
      ApprovalHandler onApproval)
      throws InterruptedException {
    this.client = client;
    this.connection = connection;
    this.leases = leases;
    failed = refused.withCancellation();
    onDisconnect =
        first.hasAttach()
            ? first.getAttach().getOnDisconnect()
            : first.getStart().getOnDisconnect();
    events = new EventStream(connection, failed, 0, cursor -> open(first));
    RunResponse frame = events.read();
    if (frame == null || frame.getAcksCount() == 0) {
      events.close();
      throw new TurnwireException(Status.Code.INTERNAL, "the server did not acknowledge the run");
    }
    ack = frame.getAcks(0);
    events.resumeWith(
        first.hasAttach() ? first.getAttach().getAfterSequence() : ack.getAfterSequence(),
        cursor -> attach(cursor, OnDisconnect.ON_DISCONNECT_UNSPECIFIED));
    hold =
        new EventStream(connection, Context.ROOT, cursor(), cursor -> attach(cursor, onDisconnect));
    if (onDisconnect == OnDisconnect.ON_DISCONNECT_ABORT) {
      connection.threads.execute(this::hold);
    }
    String logId = ack.getAsideSessionId().isEmpty() ? sessionId() : ack.getAsideSessionId();
    text = new ReplyText(iterator(), block -> client.textOf(logId, block));
    approvals =
        new EventStream(
            connection,
            failed,
            0,
            cursor -> attach(cursor, OnDisconnect.ON_DISCONNECT_UNSPECIFIED));
    if (onApproval != null) {
      connection.threads.execute(() -> decide(new Approver(onApproval)));
    }
  }

  /** Reads a stream of its own, from the start, since nobody may be reading the caller's. */
  private void decide(Approver approver) {
    try (approvals) {
      for (Event event : approvals) {
        if (event.hasApprovalRequested()) {
          approver.settle(client, event.getApprovalRequested());
        }
      }
    } catch (TurnwireException error) {
      failed.cancel(error);
    } catch (InterruptedException e) {
      failed.cancel(
          connection.isClosed() ? TurnwireException.closed() : TurnwireException.interrupted());
    }
  }

  /**
   * Keeps a run that aborts on a disconnect attached, on a stream of its own. The caller's loop may
   * be busy when a stream breaks or a token expires, and would come back too late.
   */
  private void hold() {
    try {
      hold.forEach(event -> {});
    } catch (TurnwireException error) {
      // Whoever reads the run gets the same error.
    }
  }

  /**
   * The stream only listens. Commands go by Send, so that none waits behind events that nobody
   * reads.
   */
  private Iterator<RunResponse> open(RunRequest first) {
    return ClientCalls.blockingServerStreamingCall(
        connection.channel, AgentServiceGrpc.getRunMethod(), CallOptions.DEFAULT, first);
  }

  private Iterator<RunResponse> attach(long cursor, OnDisconnect policy) {
    var attach =
        Attach.newBuilder().setRunId(id()).setAfterSequence(cursor).setOnDisconnect(policy);
    return open(RunRequest.newBuilder().setAttach(attach).build());
  }

  /** Returns the run's id. */
  public String id() {
    return ack.getRunId();
  }

  /** Returns its session's id. */
  public String sessionId() {
    return ack.getSessionId();
  }

  /** Returns the sequence of the last durable event that iterating gave. */
  public long cursor() {
    return events.cursor();
  }

  @Override
  public Iterator<Event> iterator() {
    return new Pull<>(events::peek, event -> note(events.take()));
  }

  private void note(Event event) {
    iteratedFromStart |= event.hasRunStarted();
    if (iteratedFromStart) {
      transcript.add(event);
    }
    if (event.hasRunEnded()) {
      leases.end(id());
      events.close();
    }
  }

  /**
   * Returns the text of the run's replies as it comes, whole and once across reconnects. A blank
   * line sets apart the replies of different steps, and one that was begun again in other words. It
   * takes its events from {@link #iterator}, so use one or the other.
   */
  public Iterable<String> text() {
    return text;
  }

  /** Waits for the run's end, through any approvals. It takes no events from an iterator. */
  public Result result() throws InterruptedException {
    try (var rest =
        new EventStream(
            connection, failed, transcript.cursor(), cursor -> attach(cursor, onDisconnect))) {
      while (!transcript.hasEnded()) {
        if (rest.peek() == null) {
          throw new TurnwireException(Status.Code.INTERNAL, "the stream ended before the run did");
        }
        transcript.add(rest.take());
      }
    }
    leases.end(id());
    events.hangUp();
    return transcript.result(sessionId(), id());
  }

  /** Gives the model this input before its next step. */
  public Ack steer(String text) throws InterruptedException {
    return steer(List.of(Content.text(text)));
  }

  /** Steers with input that may have images and documents. */
  public Ack steer(List<Block> content) throws InterruptedException {
    return send(Command.newBuilder().setSteer(Input.newBuilder().addAllContent(content)));
  }

  /** Gives the model this input when it would otherwise be done. */
  public Ack followUp(String text) throws InterruptedException {
    return followUp(List.of(Content.text(text)));
  }

  /** Follows up with input that may have images and documents. */
  public Ack followUp(List<Block> content) throws InterruptedException {
    return send(Command.newBuilder().setFollowUp(Input.newBuilder().addAllContent(content)));
  }

  /** Ends the run now. Calls that are not abortable are waited for. */
  public Ack abort() throws InterruptedException {
    return abort("");
  }

  /** Aborts, with a reason for the log. */
  public Ack abort(String reason) throws InterruptedException {
    return send(Command.newBuilder().setAbort(Stop.newBuilder().setReason(reason)));
  }

  /** Ends the run after this step. A run with no input continues it. */
  public Ack pause() throws InterruptedException {
    return pause("");
  }

  /** Pauses, with a reason for the log. */
  public Ack pause(String reason) throws InterruptedException {
    return send(Command.newBuilder().setPause(Stop.newBuilder().setReason(reason)));
  }

  /**
   * Supplies the result of a call that was deferred or has an unknown outcome: anything that a tool
   * may return. It also answers a pending call's question, which an error output declines.
   */
  public Ack resolve(String callId, Object result) throws InterruptedException {
    return client.resolve(sessionId(), callId, result);
  }

  /** Stores a message in the session that no model sees. */
  public Ack appendMessage(String text) throws InterruptedException {
    return appendMessage(text, "");
  }

  /** Appends a message, with your own name for its type. */
  public Ack appendMessage(String text, String label) throws InterruptedException {
    return appendMessage(List.of(Content.text(text)), label);
  }

  /** Appends a message that may have images and documents. */
  public Ack appendMessage(List<Block> content, String label) throws InterruptedException {
    return send(
        Command.newBuilder()
            .setAppendMessage(AppMessage.newBuilder().setLabel(label).addAllContent(content)));
  }

  @Override
  Ack send(Command.Builder command) throws InterruptedException {
    return client.send(command.setRunId(id()).build());
  }

  /** Stops following the run and deciding its approvals. The run goes on, and so do its tools. */
  @Override
  public void close() {
    hold.close();
    approvals.close();
    events.close();
  }
}
