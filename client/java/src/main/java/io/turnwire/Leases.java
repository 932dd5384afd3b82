package io.turnwire;

import io.grpc.Context;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.turnwire.v1.GetRunRequest;
import io.turnwire.v1.RunInfo;
import io.turnwire.v1.Start;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;

/** Serves the tools that requests bring, for as long as their runs need them. */
final class Leases {
  /** How often to ask whether a run that nobody follows has ended. */
  private static final Duration CHECK_INTERVAL = Duration.ofSeconds(30);

  /** How long to serve the tools of a start whose fate is not known. */
  private static final Duration UNANSWERED_LEASE = Duration.ofHours(1);

  /** Sends a start. {@code refused} is cancelled if its tools are refused. */
  interface Starter<T> {
    T send(Start start, Context refused) throws InterruptedException;
  }

  private final Connection connection;
  private final Host host;
  private final Map<String, List<Registration>> byRunId = new HashMap<>();

  Leases(Connection connection, Host host) {
    this.connection = connection;
    this.host = host;
  }

  /** Gives a request its id, hosts its tools, and sends it. */
  <T> T start(Request request, Starter<T> starter, Function<T, String> runId)
      throws InterruptedException {
    Start.Builder start = request.start.toBuilder();
    start.setRequestId(Connection.orNewRequestId(start.getRequestId()));
    if (request.tools.isEmpty()) {
      return starter.send(start.build(), Context.ROOT);
    }
    // A repeat of the request must name the same toolset, and no other request may.
    String name = "private-" + UUID.nameUUIDFromBytes(start.build().toByteArray());
    start.getAgentBuilder().addToolsets(name);
    Registration tools = host.offer(request.tools.define(name, true), request.tools);
    try {
      T answer = starter.send(start.build(), tools.refused);
      add(runId.apply(answer), tools);
      return answer;
    } catch (InterruptedException | TurnwireException failure) {
      if (failure instanceof TurnwireException error
          && !error.reason().isEmpty()
          && error.code() != Status.Code.UNAVAILABLE) {
        host.release(tools);
      } else {
        after(UNANSWERED_LEASE, () -> host.release(tools));
      }
      throw failure;
    }
  }

  /** Hosts the tools that another client's request brought. */
  void takeBack(String runId, Toolset tools) throws InterruptedException {
    List<String> names = connection.retry(() -> describe(runId)).getPrivateToolsetsList();
    if (names.isEmpty()) {
      throw new IllegalArgumentException(
          "run " + runId + " was started with no tools of its caller's");
    }
    add(runId, host.offer(tools.define(names.get(names.size() - 1), true), tools));
  }

  /** Returns what is cancelled if the tools last hosted for a run are refused. */
  synchronized Context refused(String runId) {
    List<Registration> all = byRunId.get(runId);
    return all == null ? Context.ROOT : all.get(all.size() - 1).refused;
  }

  synchronized void end(String runId) {
    byRunId.getOrDefault(runId, List.of()).forEach(host::release);
    byRunId.remove(runId);
  }

  private synchronized void add(String runId, Registration tools) {
    if (byRunId.putIfAbsent(runId, new ArrayList<>()) == null) {
      after(CHECK_INTERVAL, () -> check(runId));
    }
    byRunId.get(runId).add(tools);
  }

  synchronized boolean has(String runId) {
    return byRunId.containsKey(runId);
  }

  private void check(String runId) {
    if (has(runId) && !hasEnded(runId)) {
      after(CHECK_INTERVAL, () -> check(runId));
    } else {
      end(runId);
    }
  }

  private boolean hasEnded(String runId) {
    try {
      return describe(runId).hasReceipt();
    } catch (StatusRuntimeException failure) {
      return failure.getStatus().getCode() == Status.Code.NOT_FOUND;
    }
  }

  private RunInfo describe(String runId) {
    return connection.agents().getRun(GetRunRequest.newBuilder().setRunId(runId).build()).getRun();
  }

  /** Does nothing if the client has been closed by then. */
  private void after(Duration delay, Runnable work) {
    CompletableFuture.delayedExecutor(delay.toSeconds(), TimeUnit.SECONDS, connection.threads)
        .execute(work);
  }
}
