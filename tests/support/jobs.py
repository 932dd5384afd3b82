"""A task queue's jobs. As a program, it is a worker that takes them all and never finishes one."""

import asyncio
import sys
from pathlib import Path

from turnwire import Client, tool

STAGES = ["model", "tool", "child", "retry", "approval"]
JOBS = [f"{verb} {stage}" for verb in ("ask", "run") for stage in STAGES] + ["invoke tool", "invoke approval"]


def bank(books: Path):
    @tool(needs_approval=lambda job: job.endswith("approval"))
    async def pay(job: str) -> str:
        """Pay."""
        with books.open("a") as file:
            print(job, file=file)
        if job.endswith("tool"):
            await asyncio.Event().wait()
        return "paid"

    return pay


async def deliver(client, job, books):
    """`ask` and `invoke` return while an approval waits."""
    options = {"tools": [bank(books)], "request_id": job}
    if job.startswith("invoke"):
        return await client.invoke("pay", {"job": job}, **options)
    if job.startswith("ask"):
        return await client.ask(job, builtin_tools=["delegate"], **options)
    return await (await client.run(job, builtin_tools=["delegate"], **options)).result()


async def work(config, db, books):
    client = Client.local(config=config, db=db)
    try:
        await asyncio.gather(client.ask("no tools"), *(deliver(client, job, Path(books)) for job in JOBS))
    finally:
        await client.close(grace=0)


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:]))
