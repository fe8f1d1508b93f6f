"""What a Generate stream holds. In `sim` and `tiny`, a token is a byte."""

import gc
from dataclasses import replace
from functools import partial

import psutil
import pytest

from sglang_ref_server.rpc.sglang_api.dialects import DEFAULT
from sglang_ref_server.rpc.sglang_api.responses import FrameWriter
from sglang_ref_server.worker.generation.transcript import TextFormat
from sglang_scheduler import Rule
from tests.support.counting import lines_run
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.servers import eventually
from tests.support.sglang_api import PROMPT, answer, error, frames, many, pb, request, served
from tests.support.workers import bare_worker, generate, in_event_loop, read

SCORED = {
    "return_logprob": True,
    "logprob_start_len": 8,
    "top_logprobs_num": 2,
    "token_ids_logprob": {"ids": [7, 9]},
}
OUTPUT_LISTS = ("output_top_logprobs", "output_token_ids_logprobs")


def test_a_cumulative_frame_is_all_the_incremental_ones_so_far(sim):
    message = request("Hello world", stream=True, rid="r", ignore_eos=True, **SCORED)
    whole = frames(sim.stub.Generate(message))
    with served(incremental_streaming_output=True) as server:
        assert server.stub.GetServerInfo(pb.GetServerInfoRequest()).incremental_streaming_output
        parts = frames(server.stub.Generate(message))
    assert not sim.stub.GetServerInfo(pb.GetServerInfoRequest()).incremental_streaming_output
    assert [len(part.output_ids.ids) for part in parts] == [1, 1, 1, 1]
    assert [len(part.meta_info.input_token_logprobs.entries) for part in parts] == [3, 0, 0, 0]
    total = pb.GenerateResponse()
    for count, (part, frame) in enumerate(zip(parts, whole, strict=True), 1):
        text = total.text + part.text
        total.MergeFrom(part)
        total.text, total.meta_info.e2e_latency = text, frame.meta_info.e2e_latency
        frame.meta_info.e2e_latency += 0
        assert total == frame
        assert frame.meta_info.completion_tokens == count
        assert frame.meta_info.HasField("finish_reason") == (count == 4)
    assert not frame.HasField("index") and frame.meta_info.id == "r"
    assert frame.meta_info.finish_reason.length.length == 4
    assert frame.text == bytes(list(frame.output_ids.ids)).decode()
    unstreamed = answer(sim, ignore_eos=True, **SCORED)
    assert (unstreamed.text, unstreamed.output_ids) == (frame.text, frame.output_ids)


@in_event_loop
async def test_a_late_cumulative_frame_takes_no_more_python_than_an_early_one():
    asked = {"logprobs": True, "top_logprobs": 2, "output_text": TextFormat()}
    async with bare_worker() as worker:
        replies = await read(generate(worker, max_new_tokens=200, **asked))
    writer = FrameWriter(request(), worker.deployment, DEFAULT)
    costs = [lines_run(partial(writer.item, reply, None)) for reply in replies[:199]]
    assert len(writer.item(replies[199], None).frame.meta_info.output_top_logprobs) == 200
    assert max(costs[100:]) <= max(costs[1:100])


@in_event_loop
async def test_a_cumulative_frame_does_not_keep_its_earlier_texts():
    async with bare_worker() as worker:
        first, *_ = await read(generate(worker))
    writer, process = FrameWriter(request(), worker.deployment, DEFAULT), psutil.Process()
    before = process.memory_info().rss
    for _ in range(2000):
        item = writer.item(replace(first, update=replace(first.update), text="a" * 100), None)
    assert (item.frame.text, len(item.frame.output_ids.ids)) == ("a" * 200_000, 2000)
    assert process.memory_info().rss - before < 50 << 20  # All the texts together have 200 MB.


def test_a_batch_lets_go_of_the_prompts_that_have_ended(sim):
    def writers():
        return sum(type(each) is FrameWriter for each in gc.get_objects())

    sim.admin.script(Rule(prompt="b", stall_after_tokens=0))
    before = writers()
    call = sim.stub.Generate(request(None, text=many("a", "a", "b")))
    assert {next(call).frame.index, next(call).frame.index} == {0, 1}
    eventually(lambda: writers() <= before + 1)
    call.cancel()


def test_every_layout_of_logprobs_has_the_values_of_transformers(checkpoint):
    folder = checkpoint("llama-biases")
    with served(folder, skip_tokenizer_init=True) as server:
        frame = answer(server, ignore_eos=True, **SCORED)
        ahead = answer(server, max_new_tokens=0, **SCORED)
        assert error(server.stub.Generate(request("text"))).startswith("text: needs a tokenizer")
    ids, meta = [*PROMPT, *frame.output_ids.ids], frame.meta_info
    assert not frame.text
    first, *own = (*meta.input_token_logprobs.entries, *meta.output_token_logprobs.entries)
    no_top, *tops = (*meta.input_top_logprobs, *meta.output_top_logprobs)
    no_named, *named = (*meta.input_token_ids_logprobs, *meta.output_token_ids_logprobs)
    assert first == pb.LogprobEntry(token_id=PROMPT[8])
    assert no_top == no_named == pb.NullableTopLogprobs()
    rows = Oracle(folder).logprobs(ids)[8:-1]
    for row, token, entry, top, chosen in zip(rows, ids[9:], own, tops, named, strict=True):
        entries = [entry, *top.row.entries, *chosen.row.entries]
        expected = [token, *row.topk(2).indices.tolist(), 7, 9]
        assert [each.token_id for each in entries] == expected
        found = [each.logprob for each in entries]
        assert found == pytest.approx(row[expected].tolist(), abs=TOLERANCE)
    assert not ahead.output_ids.ids and ahead.meta_info.finish_reason.length.HasField("length")
    assert ahead.meta_info.HasField("output_token_logprobs")
    assert not ahead.meta_info.output_token_logprobs.entries  # The engine sends only the rows.
    for name in OUTPUT_LISTS:
        assert getattr(ahead.meta_info, name)[:] == getattr(meta, name)[:1]


def test_the_prompts_ids_and_the_tokens_texts_come_on_request(sim):
    plain = answer(sim, "Hello world", **SCORED)
    frame = answer(
        sim, "Hello world", return_prompt_token_ids=True, return_text_in_logprobs=True, **SCORED
    )
    assert frame.prompt_token_ids.ids == PROMPT and not plain.HasField("prompt_token_ids")
    assert [each.text for each in frame.meta_info.input_token_logprobs.entries] == ["r", "l", "d"]
    assert frame.meta_info.output_token_ids_logprobs[0].row.entries[1].text == "\t"
    assert not plain.meta_info.input_token_logprobs.entries[0].HasField("text")


@pytest.mark.parametrize(
    ("fields", "text", "tokens", "matched"),
    [
        ({"stop": "e, "}, "on", 5, {"str": "e, "}),
        ({"stop": many("x", ","), "no_stop_trim": True}, "one,", 4, {"str": ","}),
        ({"stop_token_ids": {"items": [ord(",")]}}, "one", 4, {"token": ord(",")}),
    ],
)
def test_a_stop_stays_in_the_ids_and_never_shows_in_a_frame(sim, fields, text, tokens, matched):
    sim.admin.script(Rule(text="one, two"))
    found = frames(sim.stub.Generate(request(stream=True, max_new_tokens=20, **fields)))
    assert all(text.startswith(frame.text) for frame in found)
    assert (found[-1].text, len(found[-1].output_ids.ids)) == (text, tokens)
    assert found[-1].meta_info.finish_reason.stop.matched == pb.Matched(**matched)


def test_an_ignored_eos_is_reported_and_shows_only_on_request(sim):
    eos, tokenizer = sim.deployment.metadata.eos_token_ids[0], sim.deployment.tokenizer
    sim.admin.script(Rule(tokens=[97, eos, 98, eos, 99]))
    frame = answer(sim, ignore_eos=True)
    assert frame.text == "ab" and frame.meta_info.finish_reason.length.ignored_stop.position == 2
    shown = answer(sim, ignore_eos=True, skip_special_tokens=False)
    assert shown.text == "a{0}b{0}".format(tokenizer.token_text(eos))


def test_the_last_frame_has_a_span_for_each_weight_version(sim):
    sim.admin.set_state(step_delay_s=0.1)
    sim.admin.set_weight_version("old")
    call = sim.stub.Generate(request(stream=True, ignore_eos=True, max_new_tokens=200))
    found = [next(call).frame]
    sim.stub.UpdateWeightVersion(
        pb.UpdateWeightVersionRequest(new_version="new", abort_all_requests=False)
    )
    sim.admin.set_state(step_delay_s=0)
    found += frames(call)
    old = sum(frame.meta_info.weight_version == "old" for frame in found)
    spans = [(each.version, each.start, each.end) for each in found[-1].meta_info.weight_versions]
    assert spans == [("old", 0, old), ("new", old, 200)]


def test_only_exact_quirks_lose_the_vocabularys_last_id(sim, exact):
    last = sim.deployment.metadata.vocab_size - 1
    for server, shown in ((sim, last), (exact, 0)):
        meta = answer(server, [5, last], return_logprob=True, logprob_start_len=0).meta_info
        assert [entry.token_id for entry in meta.input_token_logprobs.entries] == [5, shown]
