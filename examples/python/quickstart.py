"""An agent whose tool lives in this process. The server runs the loop, and calls back for the tool.

python quickstart.py --model PROVIDER:NAME
"""

import argparse
import asyncio
import os

from turnwire import Client, Tier, TurnwireError, tool

STOCK = {"teapot": 37, "mug": 0}


@tool(tier=Tier.READ_ONLY)
def count_stock(item: str) -> str:
    """Count how many of an item are in stock.

    Args:
        item: A singular noun, such as "mug".
    """
    print(f"[count_stock({item!r}) runs in the client]")
    return f"{STOCK[item]} in stock" if item in STOCK else f"Unknown item. The items are: {', '.join(STOCK)}."


async def main(server: str, model: str | None) -> None:
    async with Client(server, token=os.environ.get("TURNWIRE_TOKEN")) as client:
        result = await client.ask("How many of the item teapot are in stock?", model=model, tools=[count_stock])
    result.raise_for_failure()
    print(result.text)
    print(f"[{result.receipt.steps} steps, {result.receipt.usage.output_tokens} tokens written]")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default=os.environ.get("TURNWIRE_SERVER", "127.0.0.1:7420"))
    parser.add_argument("--model", default=os.environ.get("TURNWIRE_MODEL"), help="PROVIDER:NAME")
    try:
        asyncio.run(main(**vars(parser.parse_args())))
    except TurnwireError as error:
        raise SystemExit(error.message) from None
