"""Changes one run's course while its tool is running, and stops another in mid-sentence.

python steer_and_abort.py --model PROVIDER:NAME
"""

import argparse
import asyncio
import os

from turnwire import Client, Run, Tier, TurnwireError, tool
from turnwire import v1 as pb


@tool(tier=Tier.READ_ONLY)
async def get_weather(city: str) -> str:
    """Get the weather in a city."""
    if "Oslo" in city:
        await asyncio.sleep(60)  # A slow service. The steer cancels this call.
    return f"It is 24 degrees and sunny in {city}."


async def steer(client: Client, model: str | None) -> None:
    run = await client.run("What is the weather in Oslo?", model=model, tools=[get_weather])
    steered = False
    async for event in run:
        show(event)
        if event.HasField("tool_dispatched") and not steered:
            steered = True
            await run.steer("Forget Oslo. What is the weather in Lisbon?")
    await show_end(run)


async def abort(client: Client, model: str | None) -> None:
    run = await client.run("Tell me a long story.", model=model)
    written = 0
    async for text in run.text():
        print(text, end="", flush=True)
        written += len(text)
        if written > 40:
            await run.abort("that is enough")
            break
    await show_end(run)


def show(event: pb.Event) -> None:
    match event.WhichOneof("kind"):
        case "text_delta":
            print(event.text_delta.text, end="", flush=True)
        case "tool_started":
            print(f"[calling {event.tool_started.tool_name} {event.tool_started.arguments_json}]")
        case "input_queued":
            print(f"[steering: {event.input_queued.content[0].text}]")
        case "tool_ended":
            print(f"[{pb.ToolStatus.Name(event.tool_ended.result.status)}]")


async def show_end(run: Run) -> None:
    result = await run.result()
    if result.stop_reason != "aborted":
        result.raise_for_failure()
    print(f"\n[{result.stop_reason}]\n")


async def main(server: str, model: str | None) -> None:
    async with Client(server, token=os.environ.get("TURNWIRE_TOKEN")) as client:
        await steer(client, model)
        await abort(client, model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default=os.environ.get("TURNWIRE_SERVER", "127.0.0.1:7420"))
    parser.add_argument("--model", default=os.environ.get("TURNWIRE_MODEL"), help="PROVIDER:NAME")
    try:
        asyncio.run(main(**vars(parser.parse_args())))
    except TurnwireError as error:
        raise SystemExit(error.message) from None
