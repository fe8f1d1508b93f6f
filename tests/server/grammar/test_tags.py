"""Structural tags and printed EBNF, on a made-up vocabulary. The oracle is an interop test."""

import itertools
import json
import random
import re

import pytest

from sglang_ref_server.grammar import GrammarError, matcher
from sglang_ref_server.grammar.source import translate
from sglang_ref_server.grammar.stop_tokens import WithStopTokens
from sglang_ref_server.grammar.tree import writer
from tests.support.tag_formats import (
    ANY,
    allowed,
    as_text,
    const,
    either,
    form,
    members,
    regex,
    schema,
    sequence,
    start,
    tag,
    token,
)

OPEN, CLOSE, PADDING, CALL, EOS = range(256, 261)
TOKENS = [bytes([byte]) for byte in range(256)] + [b"<|a|>", b"<|/a|>", b"", b"<|call|>", b"<|e|>"]
VOCABULARY = matcher.Vocabulary(TOKENS, [OPEN, CLOSE, CALL, EOS], [EOS, CALL])
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def compiled(spec):
    if isinstance(spec, str):
        return start(VOCABULARY, "ebnf_grammar", spec)
    return start(VOCABULARY, "structural_tag", as_text(spec))


def after(position, output):
    """Returns None if the output, a text or a list of texts and ids, is not allowed."""
    position = position.copy()
    for part in [output] if isinstance(output, str) else output:
        for each in part.encode() if isinstance(part, str) else [part]:
            if not position.allowed[each // 8] >> each % 8 & 1:
                return None
            assert position.advance(each) is None
    return position


def accepted(spec, outputs):
    first = compiled(spec)
    return [each for each in outputs if (last := after(first, each)) and EOS in allowed(last)]


def in_lark(text):
    return form("grammar", grammar=text, syntax="lark")


def dispatch(**fields):
    return form("dispatch", rules=[["aa", const("!")], ["｜x", regex(r"\d")]], **fields)


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        (form("any_text", excludes=["aba", "bb"]), ["", "aab", "éab，"], ["aaba", "abb"]),
        (tag("<", ANY, ["/a>", "/b>"]), ["<x/a>", "<//b>"], ["</a>x/b>", "<x"]),
        (tag("<", form("any_text", max_chars=2), "/>"), ["<é//>"], ["<abc/>", "</>/>"]),
        (sequence(form("any_text", max_chars=2), const("ab")), ["aaab"], ["aaaab"]),
        (sequence(ANY, const("｜")), ["a，｜", "｜｜"], ["a，"]),
        (sequence(tag("<", regex("(?i).+"), ">"), const("a")), ["<a>>a", "<>a>a"], ["<>a"]),
        (sequence(regex(r"\p{Lu}+"), const("Éa")), ["ÉÉa"], ["Éa", "aÉa"]),
        (sequence(schema(INTEGER), const("1")), ["121"], ["12", "1"]),
        (sequence(ANY, schema(members(a=STRING))), ['{"a": "{"a":""}'], ['{"a": 1}']),
        (form("star", content=schema(INTEGER)), ["", "00", "1-2"], ["-"]),
        (in_lark('start: W "a" // end\nW: /[ab]+/'), ["aa", "baba"], ["a", "ab"]),
        (in_lark('start: ["x."i] "0".."2"~2..3\n  | <|a|>'), ["X.01", [OPEN]], ["0", "xx01", "03"]),
        (form("optional", content=const("a")), ["", "a"], ["aa"]),
        (form("plus", content=regex("ab?")), ["aab", "aba"], ["", "abb"]),
        (form("repeat", min=2, max=3, content=regex("aa?")), ["aa", "a" * 6], ["a", "a" * 7]),
        (form("repeat", min=1, max=-1, content=const("a")), ["a" * 9], [""]),
        (dispatch(excludes=["b"]), ["a", "aa!，｜x1a"], ["aaa!", "b", "｜xa"]),
        (dispatch(loop=False), ["b", "baa!"], ["aa!b"]),
        (sequence(dispatch(excludes=["."]), const(".a")), ["aa!.a"], ["..a"]),
        (tag(token("<|a|>"), const("x"), token(CLOSE)), [[OPEN, "x", CLOSE]], ["<|a|>x<|/a|>"]),
        (tag("<|a|>", ANY, "<|/a|>"), [[OPEN, "x", CLOSE], "<|a|><|/a|>"], [[OPEN, CLOSE, CLOSE]]),
        (form("exclude_token", exclude_tokens=["a"]), ["b", [OPEN]], ["a", "bb", [PADDING]]),
        (
            tag("", form("any_tokens", max_tokens=2, exclude_tokens=[97]), token(CLOSE)),
            [[CLOSE], ["b", OPEN, CLOSE]],
            [["bbb", CLOSE], ["a", CLOSE], [CLOSE, CLOSE]],
        ),
        (
            either(sequence(token(97), const("!")), sequence(form("exclude_token"), const("?"))),
            ["a!", "a?", "b?"],
            ["b!"],
        ),
        (
            form("token_triggered_tags", trigger_tokens=[OPEN], tags=[tag(token(OPEN), ANY, "!")]),
            ["", ["a", OPEN, "b!c", OPEN, "!"]],
            [[OPEN, "b"]],
        ),
        (
            form("token_dispatch", rules=[["<|a|>", const("b")]], loop=False, exclude_tokens=["c"]),
            ["a", ["a", OPEN, "b"]],
            ["c", [OPEN, "ba"]],
        ),
        ('root ::= s "." \ns ::= (("a" s) | ("b")) (=("."))', ["aab."], ["a."]),
        ('root ::= ((x{2, -1}))\nx ::= (("a"))', ["aaa"], ["a"]),
        (
            'root ::= TagDispatch(\n ("<f", x),\n loop_after_dispatch=false,\n excludes=("z")\n)\n'
            'x ::= Regex("^.+$", json_string=true)',
            ["a", "a<fz"],
            ["z", '<f"'],
        ),
        ('root ::= t "z"\nt[max_chars=1] ::= TagDispatch(excludes=("z"))', ["az"], ["aaz", "zz"]),
        (
            'root ::= Token(256, 257) t\nt[max_tokens=1] ::= ("" | (x t))\nx ::= ExcludeToken(97)',
            [[OPEN], [CLOSE, "b"]],
            [[OPEN, "a"], [OPEN, "bb"]],
        ),
        ('root ::= TokenTagDispatch((256, x), excludes=())\nx ::= "b"', [[OPEN, "ba"]], [[OPEN]]),
        ('root ::= "a" x | "b"\nx ::= "c" y\ny ::= [^\\0-\\U0010ffff]', ["b"], ["a", "ac"]),
        ('root ::= Substring("a", "bc", "d")', ["", "bcd", "abc"], ["ad", "b"]),
        ('root ::= "<|a|>" [^b]', [[OPEN, "a"]], [[CLOSE, "a"]]),
    ],
    ids=lambda value: value.get("type") if isinstance(value, dict) else "",
)
def test_a_format_allows_its_language(spec, good, bad):
    assert accepted(spec, good + bad) == good


ARGUMENTS = members(
    ["l"], s=STRING, l={"type": "array", "items": {"type": "integer", "maximum": 5}}
)
DSML, M3 = "｜DSML｜", "]<]minimax[>["
WRITTEN = {
    "json": '{"s": "a<b", "l": [1,2]}',
    "gemma": '{s:<|"|>a<b<|"|>,l:[1,2]}',
    "qwen_xml": "<parameter=s>\na<b\n</parameter>\n<parameter=l>\n[1,2]\n</parameter>\n",
    "minimax_xml": '<parameter name="s">a<b</parameter><parameter name="l">[1,2]</parameter>',
    "glm_xml": "<arg_key>s</arg_key>\n<arg_value>a<b</arg_value>"
    "<arg_key>l</arg_key><arg_value>[1,2]</arg_value>",
    **{
        style: f'<{name} name="s" string="true">a<b</{name}>'
        f'<{name} name="l" string="false">[1,2]</{name}>'
        for style, name in [
            ("deepseek_xml", f"{DSML}parameter"),
            ("deepseek_v4_1_xml", f"{DSML} parameter"),
        ]
    },
    "kimi_k3_xml": '<|open|>argument key="s" type="string"<|sep|>a<b<|close|>argument<|sep|>'
    '<|open|>argument key="l" type="array"<|sep|>[1,2]<|close|>argument<|sep|>',
    "cohere_xml": '<cofl:value name="s" type="raw">a<b</cofl:value>'
    '<cofl:value name="l" type="list"><cofl:value type="json">2</cofl:value></cofl:value>',
    "minimax_m3_xml": f"{M3}<s>a<b{M3}</s>{M3}<l>{M3}<item>2{M3}</item>{M3}</l>",
}


@pytest.mark.parametrize("style", WRITTEN)
def test_a_style_writes_its_arguments(style):
    good = WRITTEN[style]
    bad = [good.replace("2", "6"), re.sub(r"\bs\b", "t", good), ""]
    assert accepted(schema(ARGUMENTS, style=style), [good, *bad]) == [good]


@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["\nab\n", "a<c"], ["a", "abcd"]),
        ({"type": "string", "pattern": "^a+$"}, ["aa"], ["ab"]),
        ({"type": "string", "pattern": "@", "minLength": 3}, ["a@b"], ["a@", "abc"]),
        ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29"]),
        ({"type": ["string", "null"], "maxLength": 1}, ["a", "null"], ["nul"]),
        (
            {"anyOf": [STRING | {"maxLength": 1}, INTEGER | {"minimum": 10}, {"type": "object"}]},
            ["a", "12", "{}"],
            ["ab", "1a"],
        ),
        ({"enum": ["a b", 1, [2], None]}, ["a b", "1", "[2]", "null"], ['"a b"', "[1]"]),
        ({"$ref": "#"}, ['{"v": {}}'], ['{"v": 1}']),
        (True, ["a", '{"a'], ["</parameter>"]),
    ],
)
def test_a_parameter_keeps_to_its_schema(value, good, bad):
    good, bad = ([f"<parameter=v>{each}</parameter>" for each in some] for some in (good, bad))
    assert accepted(schema(members(["v"], v=value), style="qwen_xml"), good + bad) == good


TREE = members(["kids"], n=INTEGER | {"minimum": 0}, kids={"type": "array", "items": {"$ref": "#"}})
PAIR = {"type": "array", "prefixItems": [{"const": 1}, {"type": "null"}], "minItems": 1}


@pytest.mark.parametrize(
    ("value", "options", "good", "bad"),
    [
        (members(a=INTEGER, b=STRING), {"any_order": True}, ['{"b":"","a":1}'], ['{"b":""}']),
        (members(a=INTEGER), {"max_whitespace_cnt": 1}, ['{"a": 1}'], ['{"a":  1}']),
        (members(a=INTEGER), {"max_whitespace_cnt": 0}, ['{"a":1}'], ['{"a": 1}']),
        ({"type": "array", "items": STRING}, {"excludes": ["no"]}, ['["n", "o"]'], ['["a no"]']),
        ({"enum": ["no", "yes"]}, {"excludes": ["no"]}, ['"yes"'], ['"no"']),
        (TREE, {"style": "gemma"}, ["{n:1,kids:[{n:2,kids:[{n:3,kids:[{n:4}]}]}]}"], ["{n:-1}"]),
        (
            members(a=INTEGER) | {"minProperties": 2, "maxProperties": 2},
            {"style": "gemma"},
            ["{a:1,b:2}"],
            ["{a:1}", "{a:1,b:2,c:3}"],
        ),
        (PAIR, {"style": "gemma"}, ["[1]", '[1,null,{a:[<|"|><|"|>]}]'], ["[]", "[1,1]"]),
        (
            members(["ab"], ab=INTEGER) | {"additionalProperties": {"type": "null"}},
            {"style": "gemma"},
            ["{}", "{a:null}", "{ab:1,abc:null}"],
            ["{ab:null}", "{,a:null}"],
        ),
    ],
)
def test_a_schema_with_options(value, options, good, bad):
    assert accepted(schema(value, **options), good + bad) == good


def random_format(chance, depth):
    """Returns a format and the regex of its language."""
    if not depth or chance.random() < 0.2:
        word = "".join(chance.choices("abc", k=chance.randint(1, 2)))
        pattern = chance.choice(["[ab]+", "a*b?", "(ab)*", "[^a]{1,2}", "c[^c]*c"])
        # A look-ahead would see past the text's end, so its language is written out.
        first, last = word[0], word[-1]
        lacking = f"([^{first}]|{first}+[^{first}{last}])*{first}*"
        lacking = f"([^{first}]|{first}[^{first}])*{first}?" if first == last else lacking
        text = form("any_text", excludes=[word]), f"[^{word}]*" if len(word) == 1 else lacking
        return chance.choice([(const(word), word), (regex(pattern), pattern), text])
    (first, a), (second, b) = (random_format(chance, depth - 1) for _ in range(2))
    return chance.choice(
        [
            *[(sequence(first, second), f"({a})({b})")] * 3,
            (either(first, second), f"{a}|{b}"),
            (form("star", content=first), f"({a})*"),
            (form("repeat", min=1, max=2, content=first), f"({a}){{1,2}}"),
        ]
    )


def test_no_lexeme_swallows_another_in_random_formats():
    texts = ["".join(each) for n in range(5) for each in itertools.product("abc", repeat=n)]
    for seed in range(40):
        spec, pattern = random_format(random.Random(seed), 3)
        assert accepted(spec, texts) == [each for each in texts if re.fullmatch(pattern, each)], (
            spec
        )


def test_free_text_is_read_in_runs_where_nothing_rivals_it():
    calls = [tag("<f>", schema(ARGUMENTS, style="qwen_xml"), "</f>")]
    spec = sequence(tag("", ANY, "</t>"), form("triggered_tags", triggers=["<f"], tags=calls))
    source, _ = translate("structural_tag", as_text(spec), is_trial=True)
    assert source.count(r"/[^\x{3c}]+/") == len(re.findall(r"^text\d+_0:", source, re.M)) == 3


@pytest.mark.parametrize("end", ["<|call|>", token("<|call|>")], ids=["string", "token"])
def test_an_end_token_is_allowed_only_where_it_completes_the_tag(end):
    first = compiled(tag("f", schema(STRING), end))
    assert not {CALL, EOS} & allowed(after(first, 'f"a'))
    last = after(first, 'f"a"')
    assert {CALL, EOS} & allowed(last) == {CALL} and max(allowed(last)) < len(TOKENS)
    assert last.must_end == isinstance(end, dict) and after(last, [CALL]).ended


@pytest.mark.parametrize("may_complete", [True, False])
def test_a_stop_token_may_complete_a_tag(may_complete):
    inner = compiled(tag("f", schema(STRING), "<|/a|>"))
    first = WithStopTokens(inner, {CLOSE}, EOS, may_complete=may_complete)
    assert after(first, ['f"a', CLOSE]) is None
    last = after(first, ['f"a"', CLOSE])
    assert last.ended if may_complete else last is None


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (form("any_text", max_tokens=3), "any_text cannot have max_tokens"),
        (form("any_text", excludes=[""]), "excludes must be strings that are not empty"),
        (form("any_text", colour="red"), "the key 'colour' is not supported"),
        (form("any_text", excludes=["a" * 3001]), "has 3001 characters in one text's triggers"),
        (form("grammar", grammar='start: "a"', syntax="peg"), "syntax must be 'ebnf' or 'lark'"),
        (in_lark('start: "a"\n%ignore " "'), """cannot read '%ignore " "' in line 2"""),
        (in_lark('start: a\na[lazy]: "a"'), "cannot read 'a[lazy]"),
        (form("repeat", min=2, max=1, content=ANY), "max must be -1 or at least min"),
        (form("repeat", min=-1, max=1, content=ANY), "min must be from 0"),
        (form("dispatch", rules=[["a"]]), "rules must be pairs"),
        (tag("a", ANY, [1]), "end must be a string, a list"),
        (token("<|b|>"), "the model has no token '<|b|>'"),
        (token(len(TOKENS)), "the model has no token 261"),
        (sequence(token(EOS), const("a")), "a token that ends the output must come last"),
        (sequence(form("any_tokens"), const("a")), "text must not begin where any_tokens"),
        (sequence(schema(INTEGER | {"minimum": 3}), const("1")), "cannot be told from the text"),
        (schema(True, style="yaml"), "the style 'yaml' is not one of"),
        (schema(STRING, style="qwen_xml"), "needs the schema of an object"),
        (schema({"patternProperties": {"a": INTEGER}}, style="gemma"), "patternProperties is not"),
        ("root ::= x\nx ::= []", "allows no output"),
        ('root[lazy] ::= "a"', "cannot have the option [lazy]"),
        ("root ::= TagDispatch(stop_eos=true)", "TagDispatch has no argument 'stop_eos'"),
        ('root ::= Token("a")', "cannot read the arguments of Token"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(spec, words):
    with pytest.raises(GrammarError, match=re.escape(words)):
        compiled(spec)


DOUBLING = {
    f"d{i}": members(a={"$ref": f"#/$defs/d{i + 1}"}, b={"$ref": f"#/$defs/d{i + 1}"})
    for i in range(40)
}


@pytest.mark.parametrize(
    "spec",
    [
        sequence(ANY, const("a"), *[form("grammar", grammar="root ::= [ab]")] * 40),
        schema({"$ref": "#/$defs/d0", "$defs": DOUBLING | {"d40": STRING}}, style="gemma"),
    ],
    ids=["ambiguous", "doubling"],
)
def test_a_short_tag_that_is_costly_to_translate_leaves_the_server(spec):
    with pytest.raises(matcher.OutOfFuel):
        translate("structural_tag", json.dumps({"format": spec}), is_trial=True)


def test_a_grammar_too_ambiguous_to_search_is_still_exact(monkeypatch):
    monkeypatch.setattr(writer, "_OPTIONAL_FUEL", 10)
    spec = sequence(ANY, const("a"), regex("[ab]{2}"))
    assert accepted(spec, ["baab", "abb", "bab", "abbb"]) == ["baab", "abb"]
