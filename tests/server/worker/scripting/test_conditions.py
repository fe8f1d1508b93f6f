"""Rules that match a pattern, or a seeded share of the calls."""

import random

import psutil
import pytest

from sglang_scheduler.script import Rule
from tests.support.workers import failure, in_event_loop, journal, scripted, start, until


async def winners(worker, prompts):
    for prompt in prompts:
        await start(worker, prompt=prompt, max_new_tokens=1)
    return [entry.rule for entry in await journal(worker)][-len(prompts) :]


@in_event_loop
async def test_a_pattern_is_sought_anywhere_and_means_what_it_does_in_go():
    cases = [
        (r"(?i)ORDER #\d+", "my order #12.", "order #١٢"),
        (r"^a.c$", "aéc", "abc\n"),
        (r"\Q<|im_end|>\C\E", "<|im_end|>\\C", "im_end"),
        (r"\\C[[:upper:]]\p{Greek}", "\\CAδ", "\\Caδ"),
        ("(a+)+$", "aa", "a" * 99 + "!"),
    ]
    async with scripted() as worker:
        for pattern, *prompts in cases:
            await worker.scripting.set_rules([Rule(prompt_regex=pattern)])
            assert await winners(worker, prompts) == [0, None], pattern


@in_event_loop
async def test_what_re2_or_go_lacks_is_refused(capfd):
    async with scripted() as worker:
        for pattern in ("(", r"(a)\1", "(?=a)", r"a\C", "a{1001}"):
            error = await failure(worker.scripting.set_rules([Rule(prompt_regex=pattern)]))
            assert error.message.startswith("rules[0]: prompt_regex "), pattern
    assert capfd.readouterr().err == ""


@pytest.mark.thorough
@in_event_loop
async def test_a_long_search_holds_up_no_short_one_and_ends_with_its_caller():
    def children():
        return set(psutil.Process().children())

    noise = "".join(random.Random(0).choices("ab", k=2_000_000))
    rules = Rule(prompt_regex="a[ab]{1000}" * 20 + "c"), Rule(prompt_regex="ab$")
    async with scripted(*rules) as worker:
        before = children()
        slow = start(worker, "slow", noise)
        await until(lambda: children() - before)
        searching = children() - before
        assert await winners(worker, ["ab"]) == [1]
        slow.cancel()
        assert (await journal(worker, ended=2))[-1].outcome == "cancelled"
        await until(lambda: not children() & searching)
        assert await winners(worker, ["x" * 100 + "ab", "x" * 100]) == [1, None]


@in_event_loop
async def test_the_draws_follow_the_schemas_formula_and_start_again_with_the_script():
    # `printf 7:0:1 | sha256sum` and so on give the digests behind these.
    rules = [Rule(prompt="a", probability=0.5, seed=7), Rule(probability=0.5, seed=7)]
    async with scripted() as worker:
        for _ in range(2):
            await worker.scripting.set_rules(rules)
            assert await winners(worker, "a" * 10) == [1, 1, 0, 0, 0, None, 0, 0, 1, None]


@in_event_loop
async def test_chance_is_a_condition_like_the_others():
    rules = Rule(probability=0, unhealthy=True), Rule(probability=1, times=2)
    async with scripted(*rules) as worker:
        assert await winners(worker, "aaa") == [1, 1, None]
        assert await worker.unhealthy_reason() is None
