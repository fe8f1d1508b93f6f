"""Where grammars are compiled, and that the work ends with its callers."""

import asyncio
import contextlib
import json
import os
import resource
import signal
from pathlib import Path

import pytest

from sglang_ref_server.grammar import GrammarError, cache, child, compiler, matcher
from sglang_ref_server.worker.errors import ErrorKind
from sglang_ref_server.worker.generation.params import Grammar
from tests.support.servers import eventually, spawn
from tests.support.upstream import completes, connect, refusal, request
from tests.support.workers import (
    bare_worker,
    failure,
    generate,
    in_event_loop,
    outcomes,
    read,
    start,
    until,
)

# It takes minutes to check that no two of these patterns overlap.
ENDLESS = json.dumps({"patternProperties": {f"^p{i}x.*$": {} for i in range(15_000)}})
CLASH = {"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "^b"}]}
EVEN = {"type": "integer", "minimum": 1, "maximum": 3, "multipleOf": 2}
LIGHT = json.dumps({"allOf": [{"type": "array", "maxItems": 3}, {"items": EVEN}]})


@pytest.fixture
def children(monkeypatch):
    """The processes that were started."""
    started, start_child = [], child.Child.__init__

    def record(self):
        start_child(self)
        started.append(self._process)

    monkeypatch.setattr(child.Child, "__init__", record)
    yield started
    for process in started:
        process.kill()


@pytest.fixture
def no_trial_ends(monkeypatch):
    monkeypatch.setattr(compiler, "_TRIAL_S", 60)


@pytest.fixture
def all_are_hosted(monkeypatch, no_trial_ends):
    monkeypatch.setattr(compiler.Compiler, "_admits", lambda *_: False)


def schema(text):
    return Grammar("json_schema", "json_schema", text)


def regex(text):
    return Grammar("regex", "regex", text)


async def texts(worker, grammar, request_id="r", **given):
    replies = generate(worker, request_id, grammar=grammar, **{"max_new_tokens": 300} | given)
    return [
        bytes(ids[:-1]).decode() for _, (_, ids) in sorted(outcomes(await read(replies)).items())
    ]


def have_ended(processes):
    return all(process.returncode is not None for process in processes)


@in_event_loop
async def test_a_small_grammar_needs_no_child_and_a_cached_one_waits_for_nothing(children):
    async with bare_worker() as worker:
        grammars = worker.deployment.grammars
        first, second = await asyncio.gather(*(grammars.compile("regex", "ab") for _ in range(2)))
        with pytest.raises(StopIteration) as at_once:
            grammars.compile("regex", "ab").send(None)
    assert first is second is at_once.value.value and not children


@in_event_loop
async def test_light_grammars_share_one_child_and_then_need_none(children, no_trial_ends):
    async with bare_worker() as worker:
        grammars = worker.deployment.grammars
        await grammars.compile("json_schema", LIGHT)
        with pytest.raises(GrammarError, match="Unsatisfiable"):
            await grammars.compile("json_schema", json.dumps(CLASH))
        await grammars.compile("json_schema", f"{LIGHT} ")
        children[0].kill()
        (text,) = await texts(worker, schema(LIGHT))
    assert set(json.loads(text)) <= {2} and len(children) == 1


@in_event_loop
async def test_a_hosted_grammar_gives_the_same_samples(children, monkeypatch, no_trial_ends):
    sampling = {"n": 8, "temperature": 1, "seed": 5}
    async with bare_worker() as worker:
        expected = await texts(worker, regex("[a-f]{2,9}"), **sampling)
        monkeypatch.setattr(compiler.Compiler, "_admits", lambda *_: False)
        for _ in range(2):
            assert await texts(worker, regex("([a-f]{2,9})"), **sampling) == expected
    assert len(set(expected)) > 4 and len(children) == 1


@in_event_loop
async def test_a_host_that_dies_fails_its_requests_and_is_replaced(children, all_are_hosted):
    async with bare_worker() as worker:
        replies = generate(worker, grammar=regex("a{9000}"), max_new_tokens=9000)
        await anext(replies)
        children[0].kill()
        assert "ran out of time or memory" in (await failure(read(replies))).message
        assert await texts(worker, regex("a{9000}"), max_new_tokens=3) == ["aa"]


@in_event_loop
async def test_a_host_outlasts_the_signal_that_begins_a_drain(children, all_are_hosted):
    async with bare_worker() as worker:
        assert await texts(worker, regex("abc")) == ["abc"]
        children[0].terminate()
        assert await texts(worker, regex("abc")) == ["abc"]
    assert len(children) == 1


@in_event_loop
async def test_hosts_are_bounded_and_end_with_their_last_use(children, monkeypatch, all_are_hosted):
    async with bare_worker() as worker:
        monkeypatch.setattr(cache, "_MOST_BYTES", 0)
        replies = generate(worker, grammar=regex("a{9000}"), max_new_tokens=9000)
        await anext(replies)
        monkeypatch.setattr(compiler, "_HOSTED_BYTES", 0)
        assert (await failure(texts(worker, regex("b"), "other"))).kind is ErrorKind.EXHAUSTED
        assert not have_ended(children[:1])
        await replies.aclose()
        await texts(worker, None, "unconstrained", max_new_tokens=1)
        await until(lambda: have_ended(children))


@in_event_loop
async def test_a_compile_ends_with_its_last_caller_and_holds_up_nobody(children, no_trial_ends):
    async with bare_worker() as worker:
        calls = {name: start(worker, name, grammar=schema(ENDLESS), n=2) for name in "ab"}
        await until(lambda: children)
        assert worker.load().preparing == 2 and await worker.abort("a")
        assert outcomes(await calls["a"]) == dict.fromkeys(range(2), ("abort", []))
        assert await texts(worker, regex("ab")) == ["ab"]
        assert len(children) == 1 and not have_ended(children)
        calls["b"].cancel()
        await until(lambda: have_ended(children))


@pytest.mark.slow
@in_event_loop
async def test_a_quick_compile_passes_the_long_ones(children, monkeypatch):
    monkeypatch.setattr(compiler, "_CHILDREN_IN_A_LANE", 1)
    monkeypatch.setattr(compiler, "_TRIAL_S", 0)
    async with bare_worker() as worker:
        calls = [start(worker, str(i), grammar=schema(ENDLESS + " " * i)) for i in range(2)]
        await until(lambda: len(children) == 3)
        monkeypatch.setattr(compiler, "_TRIAL_S", 60)
        assert await texts(worker, schema(LIGHT + " " * 40_000))
        assert not any(call.done() for call in calls)
    await asyncio.gather(*calls)


@pytest.mark.slow
@in_event_loop
async def test_a_compile_that_takes_too_long_is_refused_and_stopped(children, monkeypatch):
    monkeypatch.setattr(compiler, "_TRIAL_S", 0)
    monkeypatch.setattr(compiler, "_SECONDS", 0.05)
    async with bare_worker() as worker:
        error = await failure(texts(worker, schema(ENDLESS)))
    assert error.message == "json_schema: takes over 0.05 s to compile"
    await until(lambda: have_ended(children))


@in_event_loop
async def test_the_cache_keeps_the_latest_that_fit(monkeypatch):
    compiled = []

    async def compile(_, text):
        compiled.append(text)
        return cache.Compiled(None, size=int(text))

    monkeypatch.setattr(cache, "_MOST_GRAMMARS", 3)
    monkeypatch.setattr(cache, "_MOST_BYTES", 10_000)
    kept = cache.Cache(compile)
    for size in [1, 2, 3, 1, 4, 1, 2, 20_000, 1, 6000, 5000, 5000, 6000]:
        await kept.get("regex", str(size))
    assert list(map(int, compiled)) == [1, 2, 3, 4, 2, 20_000, 6000, 5000, 6000]


@in_event_loop
async def test_tags_that_spell_ever_new_tokens_are_hosted(children, monkeypatch, no_trial_ends):
    monkeypatch.setattr(matcher, "SPELLINGS", 1)
    tag = json.dumps({"format": {"type": "const_string", "value": "<|im_start|>"}})
    async with bare_worker() as worker:
        position = await worker.deployment.grammars.compile("structural_tag", tag)
    assert isinstance(position, child.HostedPosition) and position.allowed[257 // 8] >> 257 % 8 & 1


def children_of(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(path.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(path)
    return found


def has_ended(stat):
    try:
        return stat.read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_child_ends_with_the_server(number):
    with spawn("--model-path", "sim") as process, connect(process.address) as stub:
        call, seen = stub.Generate(request(json_schema=ENDLESS)), set()
        eventually(lambda: seen.update(children_of(process.pid)) or len(seen) == 2)
        if number == signal.SIGTERM:
            call.cancel()
        os.kill(process.pid, number)
        assert process.wait() == (0 if number == signal.SIGTERM else -number)
        eventually(lambda: all(map(has_ended, seen)))


@pytest.mark.slow
def test_a_compile_that_runs_out_of_memory_fails_alone():
    with spawn("--model-path", "sim") as process, connect(process.address) as stub:
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (768 << 20, 768 << 20))
        message = request(regex=r"\pL" * 333_333)
        assert "MiB to compile" in refusal(stub.Generate(message))
        assert completes(stub.Generate(request(json_schema=LIGHT)))
