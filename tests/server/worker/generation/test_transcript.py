"""Replies carry their text when a protocol asks for it. In `sim`, a token is a byte."""

import pytest

from sglang_ref_server.worker.generation.params import VLLM
from sglang_ref_server.worker.generation.transcript import TextFormat
from sglang_scheduler.script import Rule
from tests.support.workers import bare_worker, failure, generate, in_event_loop, read

PLAIN, KEEPS = TextFormat(), TextFormat(keeps_stop=True)


async def texts(rule, text_format=PLAIN, **given):
    """Returns the chunks' texts, and the complete's."""
    async with bare_worker(enable_admin=True) as worker:
        await worker.scripting.set_rules([rule])
        given = {"max_new_tokens": 40, "ignore_eos": False} | given
        *chunks, complete = await read(generate(worker, output_text=text_format, **given))
    return [chunk.text for chunk in chunks], complete.text


@pytest.mark.parametrize(
    ("output", "text_format", "given", "expected"),
    [
        ("a€b", PLAIN, {}, "a€b"),
        ("a€b", PLAIN, {"max_new_tokens": 3}, "a\ufffd"),
        ("one END two", PLAIN, {"stop": ["END"]}, "one "),
        ("one END two", KEEPS, {"stop": ["END"]}, "one END"),
        ("one EN", PLAIN, {"stop": ["END"]}, "one EN"),
        ("aaab.", PLAIN, {"stop": ["aab", "b."]}, "a"),
        ("a.b", PLAIN, {"stop_token_ids": [ord(".")]}, "a"),
        ("a.b", KEEPS, {"stop_token_ids": [ord(".")]}, "a."),
        ("a.bc.d", PLAIN, {"stop": ["."], "min_new_tokens": 3, "semantics": VLLM}, "a.bc"),
    ],
)
@pytest.mark.parametrize("sizes", [(), (1,), (2, 3)])
@in_event_loop
async def test_the_chunks_add_up_to_the_trimmed_text(output, text_format, given, expected, sizes):
    chunks, whole = await texts(Rule(text=output, chunks=sizes), text_format, **given)
    assert "".join(chunks) == whole == expected


@in_event_loop
async def test_only_what_may_be_a_stop_or_half_a_character_waits():
    chunks, _ = await texts(Rule(text="aENé", chunks=(1,)), stop=["END"])
    assert chunks[:5] == ["a", "", "", "", "ENé"]


@in_event_loop
async def test_an_unstreamed_sample_has_its_whole_text():
    assert await texts(Rule(text="one, two"), stream=False, stop=[","]) == ([], "one")


@in_event_loop
async def test_special_tokens_show_only_on_request():
    async with bare_worker() as worker:
        tokenizer = worker.deployment.tokenizer
    special = max(tokenizer.special_token_ids)
    rule, shown = Rule(tokens=[97, special, 98]), TextFormat(skip_special_tokens=False)
    given = {"ignore_eos": True, "max_new_tokens": 3}
    assert (await texts(rule, **given))[1] == "ab"
    assert (await texts(rule, shown, **given))[1] == f"a{tokenizer.token_text(special)}b"


@in_event_loop
async def test_text_needs_a_tokenizer():
    async with bare_worker(skip_tokenizer_init=True) as worker:
        error = await failure(read(generate(worker, output_text=PLAIN)))
    assert error.message.startswith("output_text: needs a tokenizer")
