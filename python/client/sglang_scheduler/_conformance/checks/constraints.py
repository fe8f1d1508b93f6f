"""Checks of constraints. Each allows few texts, so that any model's answer can be judged."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from grpc import StatusCode

from sglang_scheduler._conformance.calls import expect_refusal
from sglang_scheduler._conformance.requests import Request, Sampling
from sglang_scheduler._conformance.samples import samples_of
from sglang_scheduler._conformance.target import FORCE, Target
from sglang_scheduler._conformance.verdicts import Skipped, clip, equal, expect


def _text(target: Target, constraint: Sampling) -> tuple[str, str]:
    tokenizer = target.tokenizer
    sample = target.sample(tokens=128, sampling={"ignore_eos": False, **constraint})
    return tokenizer.decode(sample.ids), sample.ending[0]


def _says(target: Target, allowed: Sequence[str], constraint: Sampling) -> None:
    text, reason = _text(target, constraint)
    expect(text.lstrip(" ") in allowed, "the text", f"one of {allowed}", text)
    equal("finish_reason", reason, "stop")


def _says_json(target: Target, allowed: Sequence[str], schema: dict[str, Any]) -> None:
    text, reason = _text(target, {"json_schema": json.dumps(schema)})
    compact = "".join(text.split())
    is_cut = reason == "length" and any(each.startswith(compact) for each in allowed)
    if is_cut and compact not in allowed:
        raise Skipped("the model spent its tokens on the whitespace that JSON allows")
    expect(compact in allowed, "the text", f"one of {allowed}", text)


def _object(value: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {"a": value},
        "required": ["a"],
        "additionalProperties": False,
    }


def _obeys_tag(target: Target, tag: dict[str, Any]) -> None:
    token, _ = target.letter()
    sampling: Sampling = {"ignore_eos": False, "structural_tag": json.dumps(tag)}
    request = Request(tokens=12, bias={token: FORCE}, sampling=sampling)
    call = target.finish(request)
    if call.code is StatusCode.INVALID_ARGUMENT and call.details:
        raise Skipped(f"the server refuses this format: {clip(call.details)}")
    text = target.tokenizer.decode(samples_of(call, request)[0].ids)
    holds = re.fullmatch(r"q\s*(7\s*(z.*)?)?", text, re.DOTALL)
    expect(holds, "the text", "one that begins 'q7z'", text)


def check_regex(target: Target) -> None:
    _says(target, ["red7", "green7"], {"regex": "(red|green)7"})


def check_ebnf(target: Target) -> None:
    _says(target, ["yes!", "no!"], {"ebnf_grammar": 'root ::= ("yes" | "no") "!"'})


def check_json_schema(target: Target) -> None:
    _says_json(target, ['{"a":true}', '{"a":false}'], _object({"type": "boolean"}))


def check_json_schema_references(target: Target) -> None:
    items = {"Item": {"enum": [7]}, "Other": {"enum": ["x"]}}
    _says_json(target, ['{"a":7}'], {**_object({"$ref": "#/$defs/Item"}), "$defs": items})


def check_dangling_reference_is_refused(target: Target) -> None:
    schema = json.dumps(_object({"$ref": "#/$defs/Missing"}))
    expect_refusal(target.finish(Request(sampling={"json_schema": schema})), "a dangling $ref")


def check_bad_regex_is_refused(target: Target) -> None:
    expect_refusal(target.finish(Request(sampling={"regex": "(a"})), "the regex '(a'")


def check_structural_tag_with_structures(target: Target) -> None:
    structure = {"begin": "q", "schema": {"enum": [7]}, "end": "z"}
    _obeys_tag(target, {"type": "structural_tag", "triggers": ["q"], "structures": [structure]})


def check_structural_tag_with_format(target: Target) -> None:
    content = {"type": "json_schema", "json_schema": {"enum": [7]}}
    tag = {"type": "tag", "begin": "q", "content": content, "end": "z"}
    tags = {"type": "triggered_tags", "triggers": ["q"], "tags": [tag]}
    _obeys_tag(target, {"type": "structural_tag", "format": tags})


def check_hold_for_every_sample(target: Target) -> None:
    tokenizer = target.tokenizer
    sampling: Sampling = {"temperature": 1, "ignore_eos": False, "regex": "[ab]{3}"}
    for sample in target.samples(Request(n=3, tokens=8, stream=True, sampling=sampling)):
        text = tokenizer.decode(sample.ids)
        expect(re.fullmatch(" ?[ab]{3}", text), "the text", "a match of [ab]{3}", text)


def check_no_nan_in_logprobs(target: Target) -> None:
    sample = target.sample(top=5, sampling={"ignore_eos": False, "regex": "a"})
    values = sample.logprobs + [value for row in sample.rows for _, value in row]
    expect(values and not any(map(math.isnan, values)), "the logprobs", "no NaN", values)
