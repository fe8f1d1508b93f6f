"""Routed experts and their record on sim, whose choices follow from the tokens."""

import base64
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from sglang_ref_server.cli import main
from sglang_ref_server.config import StartupError
from sglang_ref_server.worker import limits
from sglang_scheduler import AdminClient, SchedulerClient, ServerError, UnsupportedError
from tests.support.http import events, post
from tests.support.servers import eventually, serve
from tests.support.workers import bare_worker, failure, generate, in_event_loop, read, start, until

PROMPT = [7, 8, 9] * 7
ON = {"enable_return_routed_experts": True, "page_size": 4}
SAMPLING = {"max_new_tokens": 6, "ignore_eos": True}
BODY = {"input_ids": PROMPT, "sampling_params": SAMPLING, "return_routed_experts": True}


def expected(tokens, start=0):
    rows = [[0, 0, *((t + at + j) % 64 for j in (2, 3, 4, 5))] for at, t in enumerate(tokens)]
    return rows[start:-1]


def rows_in(data):
    data = base64.b64decode(data) if isinstance(data, str) else b"".join(data)
    return list(map(list, struct.iter_unpack("<6i", data)))


def checked(replies, prompt):
    """Return the last update of each sample, whose experts are right."""
    ends = [reply for reply in replies if reply.output is not None]
    for end in ends:
        tokens = [*prompt, *(token.token_id for token in end.output)]
        assert rows_in(end.update.finish.experts) == expected(tokens)
    return [end.update for end in ends]


@pytest.fixture(scope="module")
def sim():
    with serve("sim", http_port=0, chunked_prefill_size=5, **ON) as server:
        yield server


@pytest.mark.parametrize("door", ["address", "http_url"])
def test_the_client_gets_a_row_for_each_position(sim, door):
    with SchedulerClient(getattr(sim, door)) as client:
        assert client.generate(PROMPT, **SAMPLING).completions[0].routed_experts == []
        for first, limit in [(0, 6), (5, 6), (-1, 6), (21, 6), (21, 1), (0, 0), (21, 0)]:
            options = {"routed_experts_from": first, "max_new_tokens": limit, "ignore_eos": True}
            result = client.generate(PROMPT, n=3, **options)
            assert result.usage.cached_tokens == 20
            for each in result.completions:
                rows = expected(PROMPT + each.token_ids, 20 if first == -1 else first)
                assert each.routed_experts == rows
        with pytest.raises(ServerError, match="routed_experts_start_len: must be from -1 to 21"):
            client.generate(PROMPT, routed_experts_from=22)


def test_only_the_last_frame_of_a_stream_has_them(sim):
    *earlier, last = events(sim, "/generate", BODY | {"stream": True})
    assert earlier and not any("routed_experts" in frame["meta_info"] for frame in earlier)
    assert rows_in(last["meta_info"]["routed_experts"]) == expected(PROMPT + last["output_ids"])


def test_openai_has_the_first_choices_in_sglext_or_each_in_its_meta_info(sim):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3, "n": 2}
    body |= {"return_routed_experts": True, "routed_experts_start_len": 2}
    body |= {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
    whole = post(sim, "/v1/chat/completions", body).ok()
    streamed = events(sim, "/v1/chat/completions", body | {"stream": True})[-1]
    for more in (whole["sglext"], streamed["sglext"]):
        tokens = more["input_ids"] + more["output_ids"][0]
        assert rows_in(more["routed_experts"]) == expected(tokens, 2)
    reply = post(sim, "/v1/chat/completions", body | {"return_meta_info": True}).ok()
    more = reply["sglext"]
    assert "routed_experts" not in more
    for choice, output in zip(reply["choices"], more["output_ids"], strict=True):
        rows = expected(more["input_ids"] + output, 2)
        assert rows_in(choice["meta_info"]["routed_experts"]) == rows
    body = {"prompt": PROMPT, "max_tokens": 1, "return_routed_experts": True}
    reply = post(sim, "/v1/completions", body).ok()
    assert rows_in(reply["sglext"]["routed_experts"]) == expected([*PROMPT, 0])


@in_event_loop
async def test_preemption_forks_and_rejected_drafts_change_no_row():
    flags = {"max_total_tokens": 96, "speculative_algorithm": "NGRAM", "chunked_prefill_size": 7}
    async with bare_worker("sim", **ON, **flags) as worker:
        options = {"routed_experts": True, "n": 3, "temperature": 1, "max_new_tokens": 30}
        options |= {"seed": 1, "logit_bias": dict.fromkeys((7, 8, 9), 50)}
        tasks = [start(worker, f"r{at}", PROMPT[at:], **options) for at in range(3)]
        ends = [end for at in range(3) for end in checked(await tasks[at], PROMPT[at:])]
        assert len(ends) == 9 and any(end.preemptions for end in ends)
        assert any(0 < end.accepted_tokens < end.drafted_tokens for end in ends)


@in_event_loop
async def test_a_copied_page_brings_its_rows_into_the_cache():
    async with bare_worker("sim", **ON) as worker:
        replies = await read(generate(worker, prompt=PROMPT, n=3, temperature=1, max_new_tokens=9))
        for output in [reply.output for reply in replies if reply.output]:
            longer = PROMPT + [token.token_id for token in output]
            (end,) = checked(
                await read(generate(worker, prompt=longer, routed_experts=True)), longer
            )
            assert end.cached_tokens == 28


@in_event_loop
async def test_a_sample_that_is_aborted_without_its_pages_keeps_its_rows():
    async with bare_worker("sim", **ON) as worker:
        task = start(worker, prompt=PROMPT, routed_experts=True, max_new_tokens=None)
        await until(lambda: worker.engine.load.generated_tokens > 2)
        await worker.pausing.pause("retract")
        worker.abort_all()
        assert [end.finish.reason for end in checked(await task, PROMPT)] == ["abort"]


@in_event_loop
async def test_the_limit_on_routed_experts():
    async with bare_worker("sim", context_length=2**16, **ON) as worker:
        tokens, length = divmod(limits.EXPERT_IDS // 6, 1000)
        options = {"routed_experts": True, "n": 1000, "max_new_tokens": tokens}
        replies = generate(worker, prompt=[1] * length, **options)
        assert (await anext(replies)).tokens
        await replies.aclose()
        error = await failure(read(generate(worker, "s", [1] * (length + 1), **options)))
        assert error.message.startswith("routed_experts: they could have")


@in_event_loop
async def test_rows_that_could_outgrow_a_message_are_refused_at_once(monkeypatch):
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 32 << 10)
    async with bare_worker("sim", **ON) as worker:
        options = {"prompt": [1] * 1000, "max_new_tokens": 1}
        error = await failure(read(generate(worker, routed_experts=True, **options)))
        assert error.message.startswith("routed_experts: a complete could have")
        assert await read(generate(worker, routed_experts=True, experts_from=500, **options))


def test_each_half_of_a_pair_returns_its_own_rows():
    first = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
    with (
        serve("sim", http_port=0, **first, **ON) as prefill,
        serve("sim", http_port=0, disaggregation_mode="decode", **ON) as decode,
    ):
        body = BODY | {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1}
        body["bootstrap_port"] = prefill.bootstrap_port
        with ThreadPoolExecutor() as pool:
            head, tail = pool.map(lambda to: post(to, "/generate", body).ok(), (prefill, decode))
        rows = [
            row for each in (head, tail) for row in rows_in(each["meta_info"]["routed_experts"])
        ]
        assert rows == expected(PROMPT + tail["output_ids"])
        alone = post(decode, "/generate", body | {"bootstrap_host": "2.2.2.2"}).ok()
        assert alone["meta_info"]["cached_tokens"] == 20  # The rows came with the KV.
        rows = rows_in(alone["meta_info"]["routed_experts"])
        assert rows == expected(PROMPT + alone["output_ids"])


def test_pages_from_the_disk_have_their_rows(tmp_path):
    flags = {"hicache_storage_backend": "file", "allowed_path": (str(tmp_path),), **ON}
    with serve("sim", http_port=0, **flags) as server:
        post(server, "/generate", BODY | {"return_routed_experts": False}).ok()
        eventually(lambda: len([path for path in tmp_path.rglob("*") if path.is_file()]) >= 5)
    with serve("sim", http_port=0, **flags) as server:
        reply = post(server, "/generate", BODY).ok()
    assert reply["meta_info"]["cached_tokens"] == 20
    assert rows_in(reply["meta_info"]["routed_experts"]) == expected(PROMPT + reply["output_ids"])


@pytest.mark.thorough
@pytest.mark.parametrize(("door", "size", "steps"), [("address", -1, 6), ("http_url", 4, 4)])
def test_a_dump_has_each_steps_counts(tmp_path, door, size, steps):
    import torch

    flags = {"mode": "stat", "buffer_size": size, "dir": str(tmp_path / "new")}
    flags = {f"expert_distribution_recorder_{name}": value for name, value in flags.items()}
    with (
        serve("sim", http_port=0, enable_admin=True, **flags) as server,
        SchedulerClient(server.address) as client,
        AdminClient(getattr(server, door)) as admin,
    ):
        client.generate([1, 2], **SAMPLING)
        admin.start_expert_record()
        output = client.generate(PROMPT, **SAMPLING).completions[0].token_ids
        admin.stop_expert_record()
        client.generate([1, 2], **SAMPLING)
        told = admin.dump_expert_record()
        admin.dump_expert_record()
    first, second = sorted((tmp_path / "new").glob("expert_distribution_recorder_*.pt"))
    assert told == (str(first) if door == "address" else None)
    counts = torch.zeros(steps, 3, 64, dtype=torch.int32)
    for position, row in enumerate(expected(PROMPT + output)):
        if (step := max(position - 20, 0)) >= 6 - steps:
            counts[step % steps, [1, 1, 2, 2], row[2:]] += 1
    dump = torch.load(first, weights_only=True)
    assert torch.equal(dump.pop("logical_count"), counts)
    assert dump == {"rank": 0, "average_utilization_rate_over_window": None}
    assert not torch.load(second, weights_only=True)["logical_count"].any()


@pytest.mark.thorough
def test_a_reset_stops_and_empties_the_record(tmp_path):
    import torch

    flags = {"mode": "stat", "dir": str(tmp_path)}
    flags = {f"expert_distribution_recorder_{name}": value for name, value in flags.items()}
    with (
        serve("sim", enable_admin=True, **flags) as server,
        SchedulerClient(server.address) as client,
        AdminClient(server.address) as admin,
    ):
        admin.start_expert_record()
        client.generate(PROMPT, **SAMPLING)
        admin.reset()
        client.generate(PROMPT, **SAMPLING)
        assert not torch.load(admin.dump_expert_record(), weights_only=True)["logical_count"].any()


@pytest.mark.parametrize("name", ["dir", "buffer-size"])
def test_the_recorders_flags_need_its_mode(name):
    flag = f"--expert-distribution-recorder-{name}"
    result = CliRunner().invoke(main, ["--model-path", "sim", "--dry-run", flag, "5"])
    assert f"'{flag}': needs --expert-distribution-recorder-mode" in result.output


def test_without_its_flag_each_feature_is_refused_by_name():
    with serve("sim", http_port=0, enable_admin=True) as server:
        assert "--enable-return-routed-experts" in post(server, "/generate", BODY).message
        for target in (server.address, server.http_url):
            with SchedulerClient(target) as client, AdminClient(target) as admin:
                with pytest.raises(UnsupportedError, match="routed_experts"):
                    client.generate(PROMPT, routed_experts=True)
                with pytest.raises(ServerError, match="--expert-distribution-recorder-mode"):
                    admin.start_expert_record()
    refusal = pytest.raises(StartupError, match="--enable-return-routed-experts needs a mixture")
    with refusal, serve("sim", is_embedding=True, **ON):
        pass
