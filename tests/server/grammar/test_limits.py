"""The limits page's rows on constraints, from just below and just above."""

import json

import grpc
import pytest

from sglang_ref_server.grammar import compiler, matcher
from tests.support import vllm
from tests.support.servers import serve
from tests.support.upstream import completes, connect, refusal, request

NO_SPACES = dict.fromkeys(map(str, b" \t\r\n}"), -100)


@pytest.fixture(scope="module")
def sim():
    with serve("sim") as server, connect(server.address) as stub:
        yield stub


def schema(value):
    return {"json_schema": json.dumps(value)}


def optional(count):
    properties = {f"field{i}": {"type": "null"} for i in range(count)}
    return schema({"type": "object", "properties": properties, "additionalProperties": False})


def any_of(count):
    options = [{"type": "array", "prefixItems": [{"const": i}]} for i in range(count)]
    return schema({"type": "array", "minItems": 1, "items": {"anyOf": options}})


def any_of_optional(count):
    options = [{"type": "object", "properties": {"a": {"const": i}, "b": {}}} for i in range(count)]
    return schema({"anyOf": options})


def alternatives(count):
    words = " | ".join(f'"w{i}"' for i in range(count))
    return {"ebnf_grammar": f'root ::= "a" ({words}) root?'}


def tag(kind, **fields):
    return {"structural_tag": json.dumps({"format": {"type": kind, **fields}})}


def strings(words):
    return [{"type": "const_string", "value": word} for word in words]


def elements(count):
    either = {"type": "or", "elements": strings(f"w{i}" for i in range(count))}
    return tag("sequence", elements=[*strings("a"), either])


def parts(count):  # The brackets in a string are not parts.
    return schema({"const": "[{", "examples": [[]] * (count - 2)})


def depth(count):
    return {"json_schema": '{"items": ' * (count - 1) + "{}" + "}" * (count - 1)}


def heavy(*row):
    return pytest.param(*row, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("make", "limit", "words"),
    [
        (optional, 1000, "has 1001 optional properties in a row, but the limit is 1000"),
        (parts, 20_000, "has 20001 objects and arrays, but the limit is 20000"),
        (depth, 127, "over 127 levels"),
        (lambda n: {"ebnf_grammar": f'root ::= {"(" * n}"a"{")" * n}'}, 26, "too deeply"),
        (lambda n: {"regex": f"{'(' * n}a{')' * n}"}, 250, "over 250 levels"),
        heavy(any_of, 2000, "has 2001 ways to begin one anyOf"),
        heavy(any_of_optional, 500, "has 2004 ways to begin one anyOf"),
        heavy(alternatives, 2000, "has 2001 alternatives in a group"),
        heavy(lambda n: tag("any_text", excludes=["a" * n]), 3000, "has 3001 characters in one"),
        heavy(elements, 2000, "has 2001 tags or elements"),
        heavy(lambda n: {"regex": "a" * n}, 1_000_000, "has 1000001 characters"),
        heavy(lambda n: schema({"const": "a" * (n - 13)}), 1_000_000, "has 1000001 characters"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:20]),
)
def test_a_limit_is_served_and_one_more_is_refused(sim, make, limit, words):
    fields = {"max_new_tokens": 14, "logit_bias": NO_SPACES}
    assert completes(sim.Generate(request(**fields, **make(limit))))[0].output_ids
    assert words in refusal(sim.Generate(request(**fields, **make(limit + 1))))


@pytest.mark.slow
def test_a_choice_that_only_opens_the_output_may_be_wider(sim):
    words = [str(i)[::-1] for i in range(1000, 3500)]
    rule = "word ::= " + " | ".join(map(json.dumps, words))
    for fields in (
        {"ebnf_grammar": f'root ::= word tail\ntail ::= "" | "!" tail\n{rule}'},
        tag("grammar", grammar=f"root ::= word\n{rule}"),
        tag("or", elements=strings(words)),
    ):
        [sample] = completes(sim.Generate(request(max_new_tokens=4, **fields)))
        assert bytes(sample.output_ids).decode() in words
    again = request(ebnf_grammar=f'root ::= word | "(" root ")"\n{rule}')
    assert "has 2500 alternatives in a group" in refusal(sim.Generate(again))


@pytest.mark.slow
def test_subschemas_are_counted_as_they_combine(sim):
    def combined(count):
        choices = ([{"minLength": i} for i in range(n)] for n in (200, count))
        return schema({"type": "null", "allOf": [{"anyOf": each} for each in choices]})

    below, above = combined(250), combined(251)
    assert completes(sim.Generate(request(**below)))
    assert "over 50000 subschemas" in refusal(sim.Generate(request(**above)))


@pytest.mark.slow
def test_the_samples_copies_of_a_heavy_grammar_are_counted_first(sim, monkeypatch):
    monkeypatch.setattr(compiler, "COPIES_BYTES", 64 << 20)
    fields = {"regex": "b" * 1_000_000, "max_new_tokens": 2}
    assert len(completes(sim.Generate(request(n=2, **fields)))) == 2
    assert "for each of 1024 samples" in refusal(sim.Generate(request(n=1024, **fields)))


def test_a_sample_that_runs_out_of_lexer_states_is_told_so(sim, monkeypatch):
    monkeypatch.setattr(matcher, "_LEXER_STATES", 100)
    assert completes(sim.Generate(request(regex="c{50}", max_new_tokens=200)))
    call = sim.Generate(request(regex="c{150}", max_new_tokens=200))
    assert "states of its lexer" in refusal(call, grpc.StatusCode.FAILED_PRECONDITION)


@pytest.mark.slow
def test_a_choice_is_counted_as_it_was_sent():
    with serve("sim", protocol="vllm") as server, vllm.connect(server.address) as stub:
        answer = vllm.generate(stub, choice={"choices": [" " * 300_000]}, max_tokens=2)
    assert answer.output_ids == [32, 32]
