import json
import random
import urllib.request
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sglang_ref_server.engine.scheduler import Scheduler
from sglang_ref_server.worker import limits
from sglang_ref_server.worker.telemetry import cache_feed
from tests.support.servers import eventually, serve
from tests.support.upstream import common, completes, connect, pb, refusal, request


def generate(stub, prompt=(1, 2), tokens=1, **fields):
    return list(stub.Generate(request(prompt, max_new_tokens=tokens, ignore_eos=True, **fields)))


def subscribe(stub, after=0, **fields):
    asked = common.SubscribeKvEventsRequest(start_sequence_number=after, **fields)
    return stub.SubscribeKvEvents(asked, timeout=120)


class Mirror:
    """A subscriber that checks each event against what it holds."""

    def __init__(self):
        self.parents, self.applied, self.seen = {}, -1, set()

    def follow(self, server, stream):
        server.worker.engine.core.call(lambda _: None).result()
        blocks = server.worker.engine.core.call(Scheduler.cached_blocks).result()
        with server.loop_held():  # The changes have then reached the feed.
            published = server.worker.cache_feed.next_number - 1
        while self.applied < published:
            self.apply(next(stream))
        assert set(self.parents) == blocks

    def apply(self, batch):
        if batch.sequence_number <= self.applied:
            return
        opens_snapshot = batch.HasField("snapshot") and batch.snapshot.index == 0
        assert opens_snapshot or batch.sequence_number == self.applied + 1
        self.applied = batch.sequence_number
        for event in batch.events:
            self.seen.add("snapshot" if opens_snapshot else event.WhichOneof("data"))
            if event.HasField("cleared"):
                self.parents.clear()
            for gone in event.removed.block_hashes:
                assert gone not in self.parents.values()
                del self.parents[gone]
            stored = event.stored
            parent = stored.parent_block_hash if stored.HasField("parent_block_hash") else None
            for block in stored.blocks:
                assert block.block_hash not in self.parents and parent in (None, *self.parents)
                self.parents[block.block_hash], parent = parent, block.block_hash


@pytest.mark.shows("SubscribeKvEvents", "start_sequence_number")
def test_a_subscriber_holds_exactly_the_servers_cache(monkeypatch):
    monkeypatch.setattr(limits, "KV_EVENT_HISTORY", 100)
    chance, mirror = random.Random(0), Mirror()
    with serve(page_size=2, max_total_tokens=60) as server, connect(server.address) as stub:
        stream = subscribe(stub)
        stream.initial_metadata()  # Comes before any batch.
        for turn in range(40):
            is_away = turn % 5 == 4
            if is_away:
                stream.cancel()
            for _ in range(chance.choice([1, 20]) if is_away else 1):
                salt = {"cache_salt": chance.choice(["", "s"])}
                prompt = chance.choices(range(2), k=chance.randint(1, 12))
                generate(stub, prompt, 6, n=2, temperature=1, seed=turn, custom_params=salt)
            if turn % 9 == 7:
                assert stub.FlushCache(common.FlushCacheRequest()).success
            if is_away:
                stream = subscribe(stub, mirror.applied)
            mirror.follow(server, stream)
        Mirror().follow(server, subscribe(stub))
        assert "subscribe from 0" in refusal(subscribe(stub, 10**6), grpc.StatusCode.OUT_OF_RANGE)
    assert mirror.seen == {"stored", "removed", "cleared", "snapshot"}


def test_the_hashes_are_sglangs_and_a_drain_ends_the_stream():
    with serve(page_size=4) as server, connect(server.address) as stub:
        generate(stub, range(1, 10))
        generate(stub, range(1, 6), custom_params={"cache_salt": "mine"})
        stream = subscribe(stub)
        (plain,), (salted,) = next(stream).events, next(stream).events
        assert [(b.block_hash, b.token_ids, b.block_size) for b in plain.stored.blocks] == [
            (-3488128144981237669, [1, 2, 3, 4], 4),
            (5674439469042975057, [5, 6, 7, 8], 4),
        ]
        assert salted.stored.cache_salt == "mine" and salted.event_id > plain.event_id
        server.begin_drain()
        refusal(stream, grpc.StatusCode.UNAVAILABLE)


@pytest.mark.shows("load_records_before_first_batch")
def test_load_only_batches_go_to_those_who_ask():
    with serve() as server, connect(server.address) as stub:
        quiet, asking = subscribe(stub), subscribe(stub, load_records_before_first_batch=True)
        first = next(asking)
        assert first.load.load_only and not first.events and first.load.max_running_requests == 256
        generate(stub, range(20))
        assert next(quiet).events


@pytest.fixture
def profiled(tmp_path):
    with serve(allowed_path=(str(tmp_path),)) as server, connect(server.address) as stub:
        yield stub


def start(stub, folder=None, **fields):
    fields |= {"output_dir": str(folder)} if folder else {}
    return stub.StartProfile(common.StartProfileRequest(**fields))


def stop(stub):
    return stub.StopProfile(common.StopProfileRequest())


def events(path):
    return json.loads(Path(path).read_text())["traceEvents"]


def stages(folder):
    return [
        [each["name"] for each in events(path) if each.get("cat") == "user_annotation"]
        for path in sorted(folder.iterdir())
    ]


@pytest.mark.shows("StartProfile", "StopProfile", "with_stack", "record_shapes", "activities")
@pytest.mark.parametrize("plain", [False, True])
def test_a_trace_holds_what_was_asked_for(profiled, tmp_path, plain):
    fields = {"with_stack": False, "record_shapes": False, "activities": ["CPU"]}
    assert not stop(profiled).success
    assert start(profiled, tmp_path, **fields if plain else {"activities": ["CPU", "MEM"]}).success
    assert not start(profiled, tmp_path).success
    generate(profiled, tokens=2)
    found = events(stop(profiled).message.removeprefix("wrote "))
    assert any(each.get("cat") == "python_function" for each in found) != plain
    assert any("Input Dims" in each.get("args", ()) for each in found) != plain
    assert any(each.get("name") == "[memory]" for each in found) != plain


@pytest.mark.shows("output_dir", "start_step", "num_steps", "profile_by_stage")
def test_profiling_by_steps_and_stages(profiled, tmp_path):
    assert "--allowed-path" in start(profiled, tmp_path / "..").message
    generate(profiled, tokens=3)
    steps = int(profiled.GetServerInfo(pb.GetServerInfoRequest()).scheduler_info["steps"])
    assert start(profiled, tmp_path / "a", start_step=steps + 1, num_steps=2).success
    generate(profiled, tokens=9)
    assert stages(tmp_path / "a") == [["decode"] * 2] and not stop(profiled).success
    assert start(profiled, tmp_path / "b", num_steps=3, profile_by_stage=True).success
    generate(profiled, tokens=9)
    assert stages(tmp_path / "b") == [["prefill"], ["decode"] * 3]


def test_metrics_count_what_happened():
    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = opener.open(f"http://127.0.0.1:{server.metrics_port}/metrics").read().decode()
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return {
            s.name.removeprefix("sglang:") + s.labels.get("outcome", ""): s.value for s in samples
        }

    flags = {"enable_metrics": True, "metrics_port": 0, "max_running_requests": 1}
    with serve(served_model_name='a"\nb', **flags) as server, connect(server.address) as stub:
        generate(stub, range(20), 5, n=2)
        generate(stub, range(20), 3, stream=True)
        assert scrape().items() >= {
            ("prompt_tokens_total", 40),
            ("cached_tokens_total", 16),
            ("cache_hit_rate", 0.4),
            ("generation_tokens_total", 13),
            ("time_to_first_token_seconds_count", 2),
            ("inter_token_latency_seconds_count", 10),
            ("num_requests_totallength", 2),
        }
        endless = stub.Generate(request(ignore_eos=True, n=3, stream=True))
        next(endless)
        assert scrape().items() >= {("num_running_reqs", 1), ("num_queue_reqs", 2)}
        endless.cancel()
        eventually(lambda: scrape().get("num_requests_totalcancelled") == 1)


@pytest.mark.shows("reason")
def test_an_abort_logs_its_reason(stub, caplog):
    caplog.set_level("INFO", "sglang_ref_server")
    endless = stub.Generate(request(request_id="gone", ignore_eos=True, stream=True))
    next(endless)
    assert stub.Abort(pb.AbortRequest(request_id="gone", reason="Stream dropped")).success
    assert "aborted 'gone', for the reason 'Stream dropped'" in caplog.messages


def test_nobody_resumes_from_the_middle_of_a_snapshot(monkeypatch):
    monkeypatch.setattr(limits, "KV_EVENT_HISTORY", 8)
    monkeypatch.setattr(cache_feed, "_SNAPSHOT_BLOCKS_PER_BATCH", 4)
    with serve(page_size=1) as server, connect(server.address) as stub:
        generate(stub, tokens=30)
        first = next(subscribe(stub))
        assert first.snapshot.count > 1
        refusal(subscribe(stub, first.sequence_number), grpc.StatusCode.OUT_OF_RANGE)
        Mirror().follow(server, subscribe(stub))


@pytest.mark.slow
def test_a_subscriber_gets_a_snapshot_only_beyond_the_history():
    with serve("sim", page_size=1) as server, connect(server.address) as stub:
        for token in (1, 2):
            completes(
                stub.Generate(request([token] * (limits.KV_EVENT_HISTORY // 2), max_new_tokens=1))
            )
        first = next(subscribe(stub))
        assert (first.sequence_number, first.HasField("snapshot")) == (0, False)
        completes(stub.Generate(request([3], max_new_tokens=1)))
        assert next(subscribe(stub)).snapshot.blocks == limits.KV_EVENT_HISTORY + 1
