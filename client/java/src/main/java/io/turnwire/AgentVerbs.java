package io.turnwire;

import io.turnwire.v1.AgentSummary;
import io.turnwire.v1.AgentVersion;
import io.turnwire.v1.ArchiveAgentRequest;
import io.turnwire.v1.GetAgentRequest;
import io.turnwire.v1.ListAgentVersionsRequest;
import io.turnwire.v1.ListAgentVersionsResponse;
import io.turnwire.v1.ListAgentsRequest;
import io.turnwire.v1.ListAgentsResponse;
import io.turnwire.v1.PublishAgentRequest;
import io.turnwire.v1.RehearsalProgress;
import io.turnwire.v1.RehearsalReport;
import io.turnwire.v1.RehearseRequest;
import java.util.List;
import java.util.function.Consumer;

/**
 * The client's methods for stored agents. All but {@code listAgents} need the scope {@code admin}.
 */
abstract class AgentVerbs extends ToolVerbs {
  AgentVerbs(Connection connection) {
    super(connection);
  }

  /** Stores a new version of an agent. */
  public AgentVersion putAgent(AgentDefinition definition) throws InterruptedException {
    var request = definition.request.toBuilder();
    request.setRequestId(Connection.orNewRequestId(request.getRequestId()));
    return connection.retry(() -> connection.storedAgents().putAgent(request.build())).getVersion();
  }

  /** Returns a stored agent's published version or, if it has none, its newest. */
  public AgentVersion getAgent(String name) throws InterruptedException {
    return getAgent(name, 0);
  }

  /** Returns one version of a stored agent. */
  public AgentVersion getAgent(String name, int version) throws InterruptedException {
    var request = GetAgentRequest.newBuilder().setName(name).setVersion(version).build();
    return connection.retry(() -> connection.storedAgents().getAgent(request)).getVersion();
  }

  /** Returns the config's agents that the tenant may run, and then its stored ones. */
  public List<AgentSummary> listAgents() throws InterruptedException {
    var request = ListAgentsRequest.getDefaultInstance();
    return connection
        .pages(
            token ->
                connection.agents().listAgents(request.toBuilder().setPageToken(token).build()),
            ListAgentsResponse::getAgentsList,
            ListAgentsResponse::getNextPageToken)
        .toList();
  }

  /** Returns a stored agent's versions, newest first. */
  public Pages<AgentVersion> listAgentVersions(String name) {
    var request = ListAgentVersionsRequest.newBuilder().setName(name).build();
    return connection.pages(
        token ->
            connection
                .storedAgents()
                .listAgentVersions(request.toBuilder().setPageToken(token).build()),
        ListAgentVersionsResponse::getVersionsList,
        ListAgentVersionsResponse::getNextPageToken);
  }

  /** Makes a version the one that runs. An earlier one rolls the agent back. */
  public AgentVersion publishAgent(String name, int version) throws InterruptedException {
    var request = PublishAgentRequest.newBuilder().setName(name).setVersion(version).build();
    return connection.retry(() -> connection.storedAgents().publishAgent(request)).getVersion();
  }

  /** Stops an agent from being started, until a version is published again. */
  public void archiveAgent(String name) throws InterruptedException {
    var request = ArchiveAgentRequest.newBuilder().setName(name).build();
    connection.retry(() -> connection.storedAgents().archiveAgent(request));
  }

  /**
   * Tries a version, such as "support@8", on that agent's stored runs, and calls no tool. Its model
   * costs money, so a broken connection throws, and nothing is tried again.
   */
  public RehearsalReport rehearse(String agent) throws InterruptedException {
    return rehearse(RehearseRequest.newBuilder().setAgent(agent).build(), progress -> {});
  }

  /** Rehearses on some of the runs or within a cost, and reports its progress. */
  public RehearsalReport rehearse(RehearseRequest request, Consumer<RehearsalProgress> onProgress)
      throws InterruptedException {
    var report = RehearsalReport.newBuilder();
    connection.streamOnce(
        () -> connection.admin().rehearse(request),
        frame -> {
          report.mergeFrom(frame.getReport());
          if (frame.hasProgress()) {
            onProgress.accept(frame.getProgress());
          }
        });
    return report.build();
  }
}
