import asyncio
import functools
import itertools
import json
import math
import re
import threading

import grpc
import jsonschema
import pytest
import torch

from sglang_ref_server.grammar import matcher
from sglang_ref_server.grammar.compiler import Compiler
from sglang_scheduler.text import Tokenizer
from tests.support.answers import ask
from tests.support.hub import SMOLLM
from tests.support.oracle import Oracle
from tests.support.servers import eventually, serve
from tests.support.upstream import PROMPT, completes, connect, pb, refusal, request

EOS = 258
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"enum": ["cat", "é"]}, {"type": "boolean"}]}},
}
REGEX = r"^(\d{1,3}\.){2}[a-cΔ/]+\s?\w$"
SUMS = 'root ::= sum # a comment\nsum ::= term ("+" term)?\nterm ::= [0-9] | "(" sum ")"'
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
OLDER = {"triggers": ["<f"], "structures": [{"begin": "<f>", "schema": SMALL, "end": "</f>"}]}
TAG = {"begin": "<f>", "content": {"type": "json_schema", "json_schema": SMALL}, "end": "</f>"}
NEWER = {"format": {"type": "triggered_tags", "triggers": ["<f"], "tags": [TAG]}}
# Makes triggers frequent in free text.
TAG_BIAS = {str(ord("<")): 4.5, str(ord("f")): 4.5, str(EOS): 2.5}


def is_sum(text):
    while (shorter := re.sub(r"\(\d(\+\d)?\)", "0", text)) != text:
        text = shorter
    return re.fullmatch(r"\d(\+\d)?", text)


def is_tagged(text):
    return "<f" not in re.sub(r"<f>\s*\d\d?\s*</f>", " ", text)


KINDS = {
    "regex": ("regex", REGEX, lambda text: re.fullmatch(REGEX, text, re.ASCII)),
    "json": (
        "json_schema",
        json.dumps(SCHEMA),
        lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text)),
    ),
    "ebnf": ("ebnf_grammar", SUMS, is_sum),
    "older tags": ("structural_tag", json.dumps(OLDER), is_tagged),
    "newer tags": ("structural_tag", json.dumps(NEWER), is_tagged),
}


def texts(stub, **fields):
    found = completes(stub.Generate(request(**{"temperature": 1, "max_new_tokens": 2000} | fields)))
    assert {(each.finish_reason, each.matched_token_id) for each in found} == {("stop", EOS)}
    return [bytes(each.output_ids[:-1]).decode() for each in found]


@pytest.mark.shows("regex", "json_schema", "ebnf_grammar", "structural_tag")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough
def test_two_hundred_samples_all_validate(stub, kind):
    field, grammar, is_valid = KINDS[kind]
    fields = {field: grammar, "n": 50, "logit_bias": TAG_BIAS if "tags" in kind else {}}
    found = [text for seed in range(4) for text in texts(stub, seed=seed, **fields)]
    assert len(found) == 200 and len(set(found)) > 30
    assert [text for text in found if not is_valid(text)] == []
    assert "tags" not in kind or sum("</f>" in text for text in found) > 20


def test_both_tag_shapes_are_one_constraint(stub):
    older, newer = (
        texts(stub, structural_tag=json.dumps(shape), seed=1, n=8, logit_bias=TAG_BIAS)
        for shape in (OLDER, NEWER)
    )
    assert older == newer


@pytest.fixture(scope="module")
def accepts(tiny):
    compiler = Compiler(tiny.deployment.tokenizer, tiny.deployment.metadata.vocab_size, [EOS])
    start = functools.cache(lambda kind, grammar: asyncio.run(compiler.compile(kind, grammar)))

    def check(kind, grammar, text):
        place = start(kind, grammar).copy()
        for token in [*(text.encode() if isinstance(text, str) else text), EOS]:
            if not place.allowed[token // 8] >> token % 8 & 1:
                return False
            assert place.advance(token) is None
        return True

    return check


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= w r\nw ::= [a-b]+\nr ::= "a" | "c" r', "[ab]+c*a"),
        ('root ::= w "ab"\nw ::= [a-c]*', "[a-c]*ab"),
        ('root ::= "ab" root | "a" "bc" | ', "(ab)*(abc)?"),
        ('root ::= ("a" | ){2,3} [^a]{1,} ""', "a{0,3}[^a]+"),
        (
            '\ufeffroot ::= A-b\r\n\r\nA-b ::= a_B A-b?\r\n  | "\\x63"\r\na_B ::= . "\\u0062"',
            "(.b)*(.b|c)",
        ),
        ("root ::= [a\\-c] [-b] [&&~~c[]?", "[ac]bc?"),
        ('root ::= Token("c" Token)*\nToken ::= [ab]', "[ab](c[ab])*"),
    ],
)
def test_ebnf_allows_exactly_its_language(accepts, grammar, pattern):
    for length in range(6):
        for text in map("".join, itertools.product("abc", repeat=length)):
            assert accepts("ebnf_grammar", grammar, text) == bool(re.fullmatch(pattern, text)), text


def tags(**changes):
    return NEWER["format"] | changes


ANY = {"type": "any_text"}
WORD = {"type": "tag", "begin": "[", "content": {"type": "regex", "pattern": "[a-z]+"}, "end": "z]"}
HI = {"type": "const_string", "value": "hi"}


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        (tags(), ["", "a <<f>1</f><f>2</f> b"], ["<fx", "<f>a</f>", "<f>1"]),
        (tags(at_least_one=True), ["<f>1</f> b<f>2</f>"], ["", "a"]),
        (tags(stop_after_first=True), ["a", "a<f>1</f>"], ["<f>1</f>b"]),
        (tags(at_least_one=True, stop_after_first=True), ["<f>1</f>"], ["", "<f>1</f><f>1</f>"]),
        (tags(tags=[TAG | {"content": ANY}]), ["<f>a</ <</f>b"], ["<f>a"]),
        (tags(tags=[TAG | {"content": ANY, "end": ""}]), ["a<f>b"], ["<fb"]),
        (tags(tags=[TAG | {"begin": "<f"}, TAG | {"begin": "<f12x"}]), ["<f12</f>"], ["<fx"]),
        (
            tags(triggers=["<|im_start|>"], tags=[TAG | {"begin": "<|im_start|>"}]),
            [[257, *b"1</f>"]],
            [[257], [256]],
        ),
        ({"type": "sequence", "elements": [WORD, HI, ANY]}, ["[azz]hi there"], ["[z]hi"]),
        (
            {"type": "or", "elements": [HI, {"type": "grammar", "grammar": SUMS}]},
            ["hi", "(1)"],
            [""],
        ),
        (
            {"type": "tags_with_separator", "tags": [WORD], "separator": ","},
            ["[az],[bz]", ""],
            [","],
        ),
    ],
)
def test_tag_formats(accepts, spec, good, bad):
    grammar = json.dumps({"format": spec})
    assert [text for text in good + bad if accepts("structural_tag", grammar, text)] == good


def test_json_whitespace_is_bounded_and_any_json_is_allowed(accepts):
    assert accepts("json_schema", "$$ANY$$", '{\n    "a": [1, null]\n}')
    assert not accepts("json_schema", "$$ANY$$", "[" + " " * 25 + "]")


def test_a_refusal_gives_the_reason(stub):
    assert "/$defs/Item" in refusal(stub.Generate(request(json_schema='{"$ref": "#/$defs/Item"}')))
    assert "'gone' is not defined" in refusal(stub.Generate(request(ebnf_grammar="root ::= gone")))


def test_logprobs_are_those_of_the_allowed_tokens(tiny):
    answer = ask(tiny, PROMPT, 1, regex="[ab]", top_logprobs_num=3)
    expected = Oracle(tiny.deployment.tokenizer_folder).logits(PROMPT)[-1, [97, 98]].log_softmax(0)
    (top,) = answer.top
    torch.testing.assert_close(
        torch.tensor([top[97], top[98]]).double(), expected, atol=1e-4, rtol=0
    )
    assert list(top.values())[2] == -math.inf


def test_the_end_of_a_constraint_outranks_ignore_eos_and_min_new_tokens(stub):
    assert texts(stub, regex="ab", ignore_eos=True, min_new_tokens=9) == ["ab"]
    assert texts(stub, regex="a+", min_new_tokens=9, logit_bias={str(EOS): 50}) == ["a" * 9]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bias_that_bans_all_that_is_allowed_fails_the_request(stub, temperature):
    message = request(regex="a", logit_bias={"97": -math.inf}, temperature=temperature)
    assert "allow no token" in refusal(stub.Generate(message), grpc.StatusCode.FAILED_PRECONDITION)


def test_a_slow_grammar_holds_up_nobody_can_be_aborted_and_is_compiled_once(monkeypatch):
    release, build, built = threading.Event(), Compiler._build_if_small, []
    monkeypatch.setattr(
        Compiler,
        "_build_if_small",
        lambda *args: (release.wait(), built.append(1), build(*args))[2],
    )
    with serve() as server, connect(server.address) as stub:
        slow = stub.Generate(request(regex="a", request_id="slow", n=2))
        patient = stub.Generate(request(regex="a"))
        eventually(lambda: stub.GetLoads(pb.GetLoadsRequest()).loads[0].queues.grammar == 2)
        assert len(completes(stub.Generate(request(max_new_tokens=2)))) == 1
        assert stub.Abort(pb.AbortRequest(request_id="slow")).success
        assert [each.finish_reason for each in completes(slow)] == ["abort"] * 2
        release.set()
        assert completes(patient)[0].output_ids == [ord("a"), EOS]
        assert texts(stub, regex="a") == ["a"] and len(built) == 1


@pytest.mark.interop
@pytest.mark.parametrize("kind", ["json", "ebnf"])
def test_a_real_vocabulary(kind):
    field, grammar, is_valid = KINDS[kind]
    tokenizer = Tokenizer.load(SMOLLM)
    with serve(SMOLLM) as server, connect(server.address) as stub:
        fields = {field: grammar, "n": 4, "temperature": 1, "seed": 0, "max_new_tokens": 200}
        found = completes(stub.Generate(request(tokenizer.encode("Example: "), **fields)))
    assert all(is_valid(tokenizer.decode(each.output_ids)) for each in found) and len(found) == 4


def chained(links):
    rules = [f"r{i} ::= r{i + 1}" for i in range(links)]
    refer = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}}
        for i in range(links // 2)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": refer | {f"d{links // 2}": {"type": "null"}}}
    ebnf = "\n".join(["root ::= r0", *rules, f'r{links} ::= "a"'])
    return [{"ebnf_grammar": ebnf}, {"json_schema": json.dumps(schema)}]


def test_a_very_deep_grammar_compiles_or_is_refused(stub):
    for fields in chained(19_900):
        assert completes(stub.Generate(request(max_new_tokens=3, **fields)))[0].output_ids
    for fields in chained(20_100):
        assert "the limit is 20000" in refusal(stub.Generate(request(**fields)))


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        ({"type": "or", "elements": [HI, WORD["content"]]}, ["hi", "h", "hid"], ["", "hi!"]),
        (
            {"type": "sequence", "elements": [WORD | {"content": ANY, "end": ""}, HI]},
            ["[hi", "[hi, hhi"],
            ["[hi!", "["],
        ),
    ],
)
def test_text_does_not_swallow_its_neighbour(accepts, spec, good, bad):
    grammar = json.dumps({"format": spec})
    assert [text for text in good + bad if accepts("structural_tag", grammar, text)] == good


def test_a_tag_may_end_with_the_eos_token(stub):
    spec = json.dumps({"format": {"type": "const_string", "value": "hi<|im_end|>"}})
    assert texts(stub, structural_tag=spec, logit_bias={str(EOS): 50}) == ["hi"]


def test_a_constraint_that_is_too_slow_fails_its_request(stub, monkeypatch):
    monkeypatch.setattr(matcher, "_MASK_CPU_S", -1)
    call = stub.Generate(request(ebnf_grammar="root ::= root root | [a-z]"))
    assert "less ambiguous" in refusal(call, grpc.StatusCode.FAILED_PRECONDITION)
