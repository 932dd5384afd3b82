"""The platform's tools. One host serves them to every company."""

from turnwire import Tier, ToolContext, ToolError, tool

# Stands for the companies' own order systems: cents, by company, customer and order.
ORDERS = {("acme", "ann", 7): 4250, ("globex", "bob", 7): 990}


def _price(context: ToolContext, order_id: int) -> int:
    try:
        return ORDERS[context.tenant, context.user_key, order_id]
    except KeyError:
        raise ToolError(f"This customer has no order {order_id}.") from None


@tool(tier=Tier.READ_ONLY)
async def look_up_order(context: ToolContext, order_id: int) -> str:
    """Says what one of the customer's orders cost."""
    return f"Order {order_id} cost {_price(context, order_id)} cents."


@tool(once_per=["order_id"])
async def refund(context: ToolContext, order_id: int) -> str:
    """Refunds one of the customer's orders in full."""
    cents = _price(context, order_id)
    print(f"{context.tenant}: {context.agent} refunds {cents} cents to {context.user_key}", flush=True)
    return f"Refunded {cents} cents."


orders = [look_up_order, refund]
