"""Reading a run's events."""

from turnwire import v1 as pb


def kind(event):
    return event.WhichOneof("kind")


def of(events, name):
    """The bodies of the events of one kind."""
    return [getattr(event, name) for event in events if kind(event) == name]


def results(events):
    return [ended.result for ended in of(events, "tool_ended")]


def statuses(events):
    return [pb.ToolStatus.Name(result.status).removeprefix("TOOL_STATUS_").lower() for result in results(events)]


async def until(stream, name, seen=None):
    """Read a run or a watch up to the next event of a kind, and return its body."""
    async for event in stream:
        if seen is not None:
            seen.append(event)
        if kind(event) == name:
            return getattr(event, name)
    raise AssertionError(f"the stream ended with no {name}")


async def replay(client, session_id):
    return [event async for event in client.watch(session_id, stop_at_end=True) if event.sequence]


async def user_sequences(client, session_id):
    return [message.sequence async for message in client.list_messages(session_id) if message.role == pb.ROLE_USER]
