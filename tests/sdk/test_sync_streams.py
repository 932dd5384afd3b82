"""The sync client's streams, frame by frame, with the test in the server's place."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import grpc_testing
import pytest
from google.protobuf import descriptor_pool

from turnwire import SyncClient, ToolContext, TurnwireError
from turnwire import v1 as pb

OK, UNAVAILABLE = grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE
AGENT, TOOL, SHARED = (
    descriptor_pool.Default().FindServiceByName(f"turnwire.v1.{n}Service") for n in ("Agent", "Tool", "Multiplex")
)
ACK = pb.Ack(session_id="s", run_id="r")


class Stream:
    def __init__(self, channel, method):
        self.metadata, self.rpc = channel.take_stream_stream(method)
        self.rpc.send_initial_metadata(())
        self.opening = self.rpc.take_request()
        self.take = self.rpc.take_request
        self.send = self.rpc.send_response

    def end(self, code=OK, details=""):
        self.rpc.terminate((), code, details)

    def accept_toolset(self):
        toolset = self.take().register
        self.send(pb.HostResponse(toolset_ack=pb.ToolsetAck(name=toolset.name)))
        return toolset

    def call(self, token, tool_name):
        self.send(
            pb.HostResponse(calls=[pb.Call(token=token, toolset="set", tool_name=tool_name, arguments_json="{}")])
        )


class SharedRpc:
    """The next RPC that the client begins on its Multiplex stream."""

    def __init__(self, harness, name):
        if harness.shared is None:
            harness.headers, harness.shared = harness.channel.take_stream_stream(SHARED.methods_by_name["Multiplex"])
            harness.shared.send_initial_metadata(())
            harness.shared.send_response(pb.MultiplexResponse())
        while not (begun := [part for part in harness.shared.take_request().parts if part.HasField("begin")]):
            pass
        (part,) = begun
        assert part.begin.method == f"/turnwire.v1.AgentService/{name}"
        self._harness, self._id, self.metadata = harness, part.id, harness.headers
        self.opening = getattr(pb, f"{name}Request").FromString(part.begin.request)

    def send(self, response):
        self._write(response=response.SerializeToString())

    def events(self, *events, ack=None):
        self.send(pb.RunResponse(acks=[ack] if ack else [], events=events))

    def end(self, code=OK, details=""):
        if code is UNAVAILABLE:
            broken, self._harness.shared = self._harness.shared, None
            broken.terminate((), code, details)
        else:
            self._write(ended=True, error=None if code is OK else pb.Refusal(code=code.value[0], message=details))

    def _write(self, **part):
        self._harness.shared.send_response(pb.MultiplexResponse(parts=[pb.ResponsePart(id=self._id, **part)]))


class Harness:
    def __init__(self, threads):
        self.channel = grpc_testing.channel([AGENT, TOOL, SHARED], grpc_testing.strict_real_time())
        self.shared = None
        self.client = SyncClient(channel=self.channel, token="secret")
        self.later = threads.submit

    def stream(self, name):
        return Stream(self.channel, TOOL.methods_by_name[name]) if name == "Host" else SharedRpc(self, name)

    def started(self, ack=ACK):
        starting = self.later(self.client.run, "hi")
        stream = self.stream("Run")
        stream.events(ack=ack)
        return starting.result(), stream

    def hosting(self, *tools):
        starting = self.later(self.client.host("set", tools).start)
        stream = self.stream("Host")
        stream.accept_toolset()
        starting.result()
        return stream


@pytest.fixture
def harness():
    with ThreadPoolExecutor() as threads:
        harness = Harness(threads)
        yield harness
        harness.client.close(grace=0)


def started(sequence=1):
    return pb.Event(sequence=sequence, run_started=pb.RunInfo())


def step(sequence):
    return pb.Event(sequence=sequence, step_started=pb.Step())


def ended(sequence):
    return pb.Event(sequence=sequence, run_ended=pb.RunEnded(text="done"))


def delta(text, offset=0, model_call=1):
    return pb.Event(text_delta=pb.Delta(text=text, offset=offset, model_call=model_call))


def test_a_start_with_no_ack_is_repeated_with_its_request_id(harness):
    starting = harness.later(harness.client.run, "hi")
    first = harness.stream("Run")
    first.end(UNAVAILABLE, "Socket closed")
    second = harness.stream("Run")
    second.events(ack=ACK)
    assert starting.result().run_id == "r"
    assert first.opening.start.request_id
    assert second.opening == first.opening
    assert ("authorization", "Bearer secret") in second.metadata


def test_the_cursor_survives_a_second_break_before_any_event(harness):
    run, stream = harness.started()
    stream.events(started(), step(2))
    assert [next(run).sequence, next(run).sequence] == [1, 2]
    for _ in range(2):
        stream.end(UNAVAILABLE)
        stream = harness.stream("Run")
        assert (stream.opening.attach.run_id, stream.opening.attach.after_sequence) == ("r", 2)
        stream.events(ack=ACK)
    stream.events(step(3), ended(4))
    stream.end()
    assert [event.sequence for event in run] == [3, 4]
    assert run.cursor == 4
    assert run.result().text == "done"


def test_a_break_before_the_first_event_resumes_from_the_ack(harness):
    _, stream = harness.started(pb.Ack(session_id="s", run_id="r", after_sequence=40))
    stream.end(UNAVAILABLE)
    assert harness.stream("Run").opening.attach.after_sequence == 40


def test_text_so_far_is_trimmed_by_byte_offset(harness):
    run, stream = harness.started()
    stream.events(delta("안녕"), delta("하", 6))
    assert [next(run).text_delta.text for _ in range(2)] == ["안녕", "하"]
    stream.end(UNAVAILABLE)
    stream = harness.stream("Run")
    stream.events(delta("안녕하"), delta("안녕하세요"), delta("!", 15), delta("next", model_call=2), ack=ACK)
    stream.end()
    assert [(e.text_delta.text, e.text_delta.offset) for e in run] == [("세요", 9), ("!", 15), ("next", 0)]


def test_a_command_is_sent_again_with_its_request_id(harness):
    run, stream = harness.started()
    stream.end()
    steering = harness.later(run.steer, "left")
    first = harness.stream("Send")
    first.end(UNAVAILABLE, "Socket closed")
    second = harness.stream("Send")
    second.send(pb.SendResponse(ack=pb.Ack(input_id="i")))
    assert steering.result().input_id == "i"
    assert first.opening == second.opening
    assert first.opening.command.request_id
    assert first.opening.command.run_id == "r"


def test_a_refusal_on_reconnecting_reaches_the_iterator_and_the_result(harness):
    run, stream = harness.started()
    stream.end(UNAVAILABLE)
    harness.stream("Run").end(grpc.StatusCode.NOT_FOUND, "there is no run 'r'")
    for waiting in (run.result, run.__next__):
        with pytest.raises(TurnwireError, match="there is no run") as caught:
            waiting()
        assert caught.value.code is grpc.StatusCode.NOT_FOUND


def test_a_caller_that_falls_far_behind_catches_up_from_the_log(harness):
    large = [pb.Event(sequence=n, message_added=pb.Message(content=[{"text": "x" * 2**20}])) for n in range(2, 12)]
    run, stream = harness.started()
    stream.events(started())
    assert next(run).sequence == 1
    for event in [*large, ended(12)]:
        stream.events(event)
    stream.end()
    result = harness.later(run.result)
    replay = harness.stream("Run")
    replay.events(started(), *large, ended(12), ack=ACK)
    replay.end()
    assert len(result.result().messages) == 10

    rest = harness.later(list, run)
    replay = harness.stream("Run")
    assert replay.opening.attach.after_sequence == 1
    replay.events(*large, ended(12), ack=ACK)
    replay.end()
    assert [event.sequence for event in rest.result()] == list(range(2, 13))


def test_a_watch_resumes_from_its_cursor(harness):
    watch = harness.client.watch("s", 5, stop_at_end=True)
    first = harness.later(next, watch)
    stream = harness.stream("Watch")
    stream.send(pb.WatchResponse(events=[step(6)]))
    assert first.result().sequence == 6
    events = harness.later(list, watch)
    stream.end(UNAVAILABLE)
    stream = harness.stream("Watch")
    assert stream.opening.after_sequence == 6
    stream.send(pb.WatchResponse(events=[step(7)]))
    stream.end()
    assert [event.sequence for event in events.result()] == [7]


@pytest.mark.slow
def test_a_host_names_its_tokens_and_registers_before_it_resends(harness):
    release, ran = threading.Event(), []

    def slow():
        ran.append("slow")
        release.wait(10)

    def quick():
        ran.append("quick")

    first = harness.hosting(slow, quick)
    first.call("running", "slow")
    first.call("stored", "quick")
    assert first.take().results[0].token == "stored"
    first.send(pb.HostResponse(acked_tokens=["stored"]))
    first.call("finished", "quick")
    kept = first.take().results[0]
    first.end(UNAVAILABLE)

    second = harness.stream("Host")
    assert second.opening.hello.instance_id == first.opening.hello.instance_id
    assert sorted(second.opening.hello.held_tokens) == ["finished", "running"]
    assert second.accept_toolset().name == "set"
    assert second.take().results[0] == kept
    second.call("running", "slow")
    second.call("finished", "quick")
    second.call("new", "quick")
    assert second.take().results[0].token == "new"
    release.set()
    assert second.take().results[0].token == "running"
    assert sorted(ran) == ["quick", "quick", "quick", "slow"]


@pytest.mark.slow
def test_a_cancel_stops_a_coroutine_and_only_tells_a_thread(harness):
    async def coroutine(context: ToolContext):
        context.progress("waiting")
        await asyncio.Event().wait()

    def thread(context: ToolContext):
        context.progress("waiting")
        return f"told: {context.cancellation.wait(10)}"

    stream = harness.hosting(coroutine, thread)
    results = {}
    for name in ("coroutine", "thread"):
        stream.call(name, name)
        assert stream.take().progress.text == "waiting"
        stream.send(pb.HostResponse(cancel=name))
        results[name] = stream.take().results[0]
    assert results["coroutine"].cancelled
    assert not results["thread"].cancelled
    assert results["thread"].output.content[0].text == "told: True"


def test_closing_waits_for_a_running_call_and_its_ack(harness):
    release = threading.Event()

    def slow(context: ToolContext):
        context.progress("waiting")
        return release.wait(10)

    stream = harness.hosting(slow)
    stream.call("t", "slow")
    stream.take()
    closing = harness.later(harness.client.close, 30)
    assert stream.take().unregister == "set"
    stream.send(pb.HostResponse(toolset_ack=pb.ToolsetAck(name="set")))
    release.set()
    assert stream.take().results[0].output.content[0].text == "true"
    assert not closing.done()
    stream.send(pb.HostResponse(acked_tokens=["t"]))
    closing.result(10)


def test_closing_wakes_whoever_waits(harness):
    run, _ = harness.started()
    waiting = [harness.later(run.result), harness.later(next, run)]
    harness.client.close()
    for each in [*waiting, harness.later(run.abort)]:
        assert each.exception(10).reason == "CLIENT_CLOSED"
