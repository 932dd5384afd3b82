"""Pydantic AI as a Temporal workflow, with a dev server of its own that stores to SQLite."""

import shutil
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin
from temporalio import workflow
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

QUEUE = "bench"


@workflow.defn
class Conversation:
    agent: Agent

    @workflow.run
    async def run(self) -> str:
        return (await self.agent.run("go")).run_id


@asynccontextmanager
async def serving(agent: Agent, folder: str) -> AsyncIterator[Callable[[], Awaitable[str]]]:
    """Gives a function that makes one run and returns its id. The sandbox is off, which favours this peer."""
    Conversation.agent = agent
    server = await WorkflowEnvironment.start_local(
        plugins=[PydanticAIPlugin()],
        dev_server_existing_path=shutil.which("temporal"),
        dev_server_database_filename=f"{folder}/temporal.db",
        dev_server_log_level="never",
    )
    client = server.client
    runner = UnsandboxedWorkflowRunner()
    worker = Worker(
        client, task_queue=QUEUE, workflows=[Conversation], plugins=[AgentPlugin(agent)], workflow_runner=runner
    )
    async with server, worker:
        yield lambda: client.execute_workflow(Conversation.run, id=uuid.uuid4().hex, task_queue=QUEUE)
