"""A result's repr, and its way back from JSON."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from sglang_scheduler import (
    Completion,
    GenerateResult,
    PromptLogprob,
    Score,
    TokenLogprob,
    ToolCall,
    Usage,
)

COMPLETION = Completion(
    index=0,
    token_ids=[7] * 1000,
    text="é" * 1000,
    finish_reason="stop",
    matched_stop=7,
    logprobs=[TokenLogprob(7, -0.5, {7: -0.5, 8: -math.inf}, {9: -3.0}, "é")] * 1000,
    next_token_logprobs={},
    tool_calls=[ToolCall(name="add", arguments={"1": [None, 2]}, index=0, id="call_1")],
    hidden_states=[[0.25, 1.0]],
    routed_experts=[[1, 2]],
)
RESULT = GenerateResult(
    request_id="r",
    completions=[COMPLETION, replace(COMPLETION, index=1, text=None, matched_stop="7")],
    prompt_logprobs=[PromptLogprob(1, None, {}), PromptLogprob(2, -1.0, {2: -1.0})],
    usage=Usage(prompt_tokens=2, cached_tokens=0, completion_tokens=2000),
    weight_versions=["v"],
)


def test_a_result_comes_back_from_its_json():
    restored = GenerateResult.from_json(RESULT.to_json())
    assert restored == RESULT
    assert restored.completions[0].tool_calls[0].id == "call_1"


def test_a_result_that_the_first_release_stored_is_read():
    stored = Path(__file__).parent / "cli" / "batch_version_1.jsonl"
    result = GenerateResult.from_dict(json.loads(stored.read_text().splitlines()[0])["result"])
    assert (result.completions[0].token_ids, result.weight_versions) == ([7], ["7"])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"request_id"', '"id"', "result has no 'request_id'"),
        (
            '"token_ids": [7',
            '"token_ids": [true',
            r"completions\[0\].token_ids\[0\] cannot be True",
        ),
        ('"top": {"7"', '"top": {"x"', "top cannot have the key 'x'"),
        ('"matched_stop": 7', '"matched_stop": []', r"matched_stop cannot be \[\]"),
        ("{", "", "Extra data"),
    ],
)
def test_other_json_is_refused_by_its_path(old, new, cause):
    with pytest.raises(ValueError, match=cause):
        GenerateResult.from_json(RESULT.to_json().replace(old, new, 1))


def test_a_repr_is_short_however_large_the_result():
    assert repr(COMPLETION) == (
        f"Completion(index=0, token_ids=<1000>, text='{'é' * 80}'...<1000 characters>, "
        "finish_reason='stop', matched_stop=7, logprobs=<1000>, tool_calls=<1: add>, "
        "hidden_states=<1>, routed_experts=<1>)"
    )
    many = repr(replace(RESULT, completions=[COMPLETION] * 500))
    assert len(many) < 1200 and "<497 more>" in many and "completion_tokens=2000" in many
    score = Score(logprob=0.0, tokens=RESULT.prompt_logprobs, is_greedy=False)
    assert repr(score) == "Score(logprob=0.0, tokens=<2>, is_greedy=False)"
