"""Each protocol's traffic replays, and clients find the protocol as they did on the engine."""

import dataclasses

import pytest

from sglang_ref_server.config import PROTOCOLS, StartupError
from sglang_scheduler import SchedulerClient
from sglang_scheduler._recording import file
from tests.support import recording
from tests.support.outcomes import describe_result
from tests.support.recorded_engines import ENGINES
from tests.support.replaying import replay
from tests.support.servers import serve

from .calls import call, complete, request


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_a_recording_that_began_after_the_detection_still_shows_its_protocol(engine, play):
    server = play(*(each for each in engine.recorded() if "Reflection" not in each.method))
    with SchedulerClient(server.address) as client:
        assert client.protocol() == server.facts["protocol"] == engine.protocol


def test_the_flag_names_the_revision_that_a_recording_does_not_show(play):
    recorded = call(request(), complete(7))
    assert play(recorded).facts["protocol"] == "sglang"
    with SchedulerClient(play(recorded, protocol="sglang-0.5.6").address) as client:
        assert client.protocol() == "sglang-0.5.6"
    with pytest.raises(StartupError, match="--protocol is vllm, but the recording is of sglang or"):
        play(recorded, protocol="vllm")
    with pytest.raises(StartupError, match=r"but the recording is of sglang-smg$"):
        play(*ENGINES["sglang-0.5.23"].recorded(), protocol="sglang")


def traffic(address):
    with SchedulerClient(address) as client:
        results = [client.generate([5, 6, 7], max_new_tokens=4, decode=False) for _ in range(2)]
        with client.stream([5, 6], max_new_tokens=3, decode=False) as stream:
            results.append(stream.result())
        if client.protocol() == "sglang-api-v1":
            with client.sessions.open() as session:
                results.append(session.generate("Hi", max_new_tokens=2))
                results.append(session.generate("More", max_new_tokens=2, after=results[-1]))
        described = [describe_result(each, with_text=True) for each in results]
        return client.protocol(), client.health(), described


@pytest.mark.thorough
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_the_recorder_saw_replays_with_equal_results(protocol, tmp_path):
    path = tmp_path / "traffic.jsonl"
    with serve("sim", protocol=protocol) as server, recording.proxy(server.address, path) as proxy:
        live = traffic(proxy)
    with replay(path, replay_speed=10) as server:
        assert server.facts["protocol"] == protocol and traffic(server.address) == live

    # A gateway cancels each stream once it has the last message.
    cancelled = {"status": "CANCELLED", "abandoned": True}
    calls = file.read(path)
    file.write(
        path, [dataclasses.replace(c, **cancelled) if "/Gen" in c.method else c for c in calls]
    )
    with replay(path) as server:
        assert traffic(server.address) == live
