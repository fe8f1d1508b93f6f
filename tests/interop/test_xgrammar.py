"""Our masks against xgrammar's, at each step of seeded walks through the same constraint.

Both masks are compared whole, so this holds the walks under either to the other's rules. The
vocabulary has no broken UTF-8 and no backslash: xgrammar's free text may be any bytes, and
llguidance writes only the usual escapes of a JSON string.
"""

import json
import random
import re

import pytest

from sglang_ref_server.grammar import matcher
from tests.support import xgrammar_peer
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

pytestmark = pytest.mark.interop

WALKS, STEPS = 8, 150
# A row is the side that alone allows a token, how the text then ends, and the reason.
DIFFERENCES = [
    ("ours", r"-0\W*$", "llguidance's integers include -0, which is valid JSON"),
    ("xgrammar", r"\s{25}", "whitespace is bounded, or a small model might never stop"),
]
CHARACTERS = [*map(chr, range(32, 127)), "\n", "é", "｜", "，"]
CHARACTERS.remove("\\")
PIECES = [
    '{"a":1}',
    '{"',
    '":',
    '",',
    '"}',
    ", ",
    ": ",
    "true",
    "null",
    "12",
    "ab",
    "ba",
    "aa",
    ">\n",
    "\n<",
]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CLOSINGS = [
    *("</parameter>", "</arg_value>", "</cofl:value>", "<|close|>argument<|sep|>", '<|"|>'),
    *("</｜DSML｜parameter>", "</｜DSML｜ parameter>", "]<]minimax[>["),
]

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
ARGUMENTS = members(
    ["e", "l", "o"],
    s=STRING,
    e={"enum": ["u", "v"], "type": "string"},
    i={"type": "integer", "minimum": 3, "maximum": 20},
    l={"type": "array", "items": STRING, "maxItems": 2},
    o=members(["n"], n={"type": "number"}, k={"type": "boolean"}),
)
NODE = members(["kids"], n=INTEGER, kids={"type": "array", "items": {"$ref": "#/$defs/node"}})
TREE = members(top={"$ref": "#/$defs/node"}) | {"$defs": {"node": NODE}}
UNIONS = members(a={"anyOf": [STRING, {"type": "null"}]}, b={"enum": ["u", 1]})
STYLES = ["json", "gemma", "qwen_xml", "minimax_xml", "glm_xml", "kimi_k3_xml", "cohere_xml"]
STYLES += ["deepseek_xml", "deepseek_v4_1_xml", "minimax_m3_xml"]
CALLS = [tag("<f=a>", schema(members(a=INTEGER)), "</f>"), tag("<f=b>", ANY, ["</f>", "</g>"])]
TOKEN_CALLS = [tag(token("<tool_call>"), schema(INTEGER), token("</tool_call>"))]
FLAGS = [{"at_least_one": a, "stop_after_first": b} for a in (False, True) for b in (False, True)]
OTHER_TOKENS = {"exclude_tokens": ["<think>", "a"]}
FORMATS = [
    *(schema(ARGUMENTS, style=style) for style in STYLES),
    *(schema(ARGUMENTS, style=style, any_order=True) for style in ("json", "qwen_xml", "gemma")),
    *(schema(ARGUMENTS, style=style, max_whitespace_cnt=1) for style in ("json", "glm_xml")),
    *(schema(ARGUMENTS, style=style, excludes=["ab", "v"]) for style in ("json", "qwen_xml")),
    *(schema(members(a={}), style=style) for style in ("gemma", "qwen_xml", "deepseek_xml")),
    *(schema(TREE, style=style) for style in ("gemma", "cohere_xml", "minimax_m3_xml")),
    *(schema(UNIONS, style=style) for style in ("gemma", "glm_xml", "deepseek_xml", "cohere_xml")),
    schema({"type": "object", "additionalProperties": INTEGER}, style="qwen_xml"),
    form("qwen_xml_parameter", json_schema=members(s=STRING)),
    form("any_text", excludes=["aba", "<f>", "bb"]),
    tag("<", form("any_text", max_chars=3), ">"),
    tag("<", sequence(ANY, const("x"), form("star", content=const("ab"))), ["aa", "</g>"]),
    sequence(ANY, const("ab"), regex("[ab]+c?"), const("ba")),
    sequence(tag("", ANY, "</think>"), schema(members(a=STRING)), const("\n")),
    sequence(form("any_text", excludes=["b"]), schema(members(a=INTEGER))),
    sequence(schema(INTEGER), const("12")),
    either(const("ab"), regex(r"a\w{2,4}"), form("grammar", grammar='root ::= "a" root "b" | ""')),
    form("grammar", syntax="lark", grammar='start: W ["c"] "a"~1..2 | "(" start ")"\nW: /[ab]+.?/'),
    sequence(form("optional", content=const("a")), form("plus", content=regex("ab?"))),
    form("repeat", min=2, max=3, content=tag("<f>", ANY, "｜")),
    form("repeat", min=2, max=-1, content=const("ab")),
    *(form("triggered_tags", triggers=["<f="], tags=CALLS, excludes=["ab"], **f) for f in FLAGS),
    *(form("tags_with_separator", tags=CALLS, separator=", ", **flags) for flags in FLAGS),
    tag("(", form("triggered_tags", triggers=["<f=a", "<f=b"], tags=CALLS), ")"),
    *(
        form(
            "dispatch", rules=[["aa", const("!")], ["<f>", regex(r"\d")]], loop=loop, excludes=["b"]
        )
        for loop in (False, True)
    ),
    sequence(token("<think>"), form("exclude_token", **OTHER_TOKENS), const("ab")),
    tag(token("<think>"), form("any_tokens", **OTHER_TOKENS), token("</think>")),
    tag(token("<think>"), form("any_tokens", max_tokens=3), token("</think>")),
    *(
        form(
            "token_triggered_tags",
            trigger_tokens=["<tool_call>"],
            tags=TOKEN_CALLS,
            **OTHER_TOKENS | flags,
        )
        for flags in FLAGS
    ),
    *(
        form("token_dispatch", rules=[["<tool_call>", const("ab")]], loop=loop, **OTHER_TOKENS)
        for loop in (False, True)
    ),
]
MODELS = [
    *("llama", "kimi", "kimi_k3", "deepseek_r1", "deepseek_v3_1", "deepseek_v3_2", "deepseek_v4"),
    *("deepseek_v4_1", "qwen_3", "qwen_3_5", "qwen_3_coder", "mimo", "harmony", "minimax"),
    *("minimax_m3", "glm_4_7", "gemma_4", "cohere", "exaone"),
]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get", "parameters": members(["n"], s=STRING, n=INTEGER)},
    },
    {
        "type": "function",
        "function": {"name": "get_all", "parameters": members(b={"type": "boolean"})},
    },
]
CHOICES = ["auto", "required", {"type": "function", "function": {"name": "get"}}]


@pytest.fixture(scope="module")
def xgrammar():
    return xgrammar_peer.load()


def strings_in(value):
    if isinstance(value, str):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [each for part in parts for each in strings_in(part)]


class Pair:
    """Both compilers for one vocabulary, which has the strings of `spec` so that walks get far."""

    def __init__(self, xgrammar, spec=None):
        keys = re.findall(
            r'"(?:begin|end|value|triggers|excludes)": (\[.*?"\]|".*?[^\\]")', json.dumps(spec)
        )
        phrases = [each for key in keys for each in strings_in(loads(key)) if each]
        letters = [letter for each in phrases for letter in each if letter != "\\"]
        texts = dict.fromkeys(
            [*CHARACTERS, *PIECES, *MARKERS, *CLOSINGS, *phrases, *letters, "[the end]"]
        )
        self.texts, self.xgrammar = list(texts), xgrammar
        self.eos, tokens = len(texts) - 1, [text.encode() for text in texts]
        self.phrases = {at for at, text in enumerate(texts) if len(text) > 2 or text in phrases}
        self.ours = matcher.Vocabulary(tokens, [], [self.eos])
        self.info = xgrammar.TokenizerInfo(tokens, stop_token_ids=[self.eos])
        self.theirs = xgrammar.GrammarCompiler(self.info, max_threads=1)

    def compare(self, compiled, kind, text, walks=WALKS):
        first, finished = start(self.ours, kind, text), 0
        bitmask = self.xgrammar.allocate_token_bitmask(1, len(self.texts))
        for seed in range(200):  # The walks go on until one has reached the end.
            if seed >= walks and finished:
                return
            ours, theirs = first.copy(), self.xgrammar.GrammarMatcher(compiled)
            chance, written = random.Random(seed), ""
            for _ in range(STEPS):
                theirs.fill_next_token_bitmask(bitmask)
                bits = int.from_bytes(bitmask.numpy().tobytes(), "little")
                other = {at for at in range(len(self.texts)) if bits >> at & 1}
                mine = allowed(ours)
                for side, ids in (("ours", mine - other), ("xgrammar", other - mine)):
                    odd = [
                        self.texts[at]
                        for at in ids
                        if not is_listed(side, written + self.texts[at])
                    ]
                    assert not odd, f"after {written!r} only {side} allows {odd[:9]}"
                if (next_id := self.pick(chance, mine & other)) == self.eos:
                    finished += 1
                    break
                assert ours.advance(next_id) is None and theirs.accept_token(next_id)
                written += self.texts[next_id]
        pytest.fail("no walk reached the end")

    def pick(self, chance, ids):
        """Prefers what moves a walk on, or it would stay in its first string or free text."""
        marks = {at for at in ids if self.texts[at] in '"}],<ab'}
        solid = {at for at in ids if self.texts[at].strip()}
        for share, some in ((0.15, ids & {self.eos}), (0.5, ids & self.phrases - {self.eos})):
            if some and chance.random() < share:
                return chance.choice(sorted(some))
        pool = marks if marks and chance.random() < 0.4 else solid if chance.random() < 0.7 else ids
        return chance.choice(sorted(pool or ids))


def loads(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


def is_listed(side, text):
    return any(each == side and re.search(ending, text) for each, ending, _ in DIFFERENCES)


@pytest.mark.parametrize("spec", FORMATS, ids=lambda spec: spec.get("style", spec["type"]))
def test_each_format_and_the_ebnf_that_it_prints(xgrammar, spec):
    pair = Pair(xgrammar, spec)
    compiled = pair.theirs.compile_structural_tag(as_text(spec))
    pair.compare(compiled, "closed_structural_tag", as_text(spec))
    printed = str(xgrammar.Grammar.from_structural_tag(as_text(with_ids(spec, pair.texts))))
    pair.compare(compiled, "ebnf_grammar", printed)


def with_ids(value, texts, key=None):
    """xgrammar prints a tag without a vocabulary, so its tokens must be numbers."""
    if isinstance(value, dict):
        is_dispatch = value.get("type") == "token_dispatch"
        names = {name: "tokens" if is_dispatch and name == "rules" else name for name in value}
        return {name: with_ids(each, texts, names[name]) for name, each in value.items()}
    if isinstance(value, list):
        return [with_ids(each, texts, key) for each in value]
    return texts.index(value) if isinstance(value, str) and "token" in key else value


def test_the_list_of_models_is_whole(xgrammar):
    assert set(MODELS) == set(xgrammar.builtin_structural_tag._structural_tag_registry)


@pytest.mark.parametrize("model", MODELS)
def test_each_built_in_tag(xgrammar, model):
    has_tokens = model in xgrammar.builtin_structural_tag._structural_tag_marker_tokens
    settings = [{"reasoning": each} for each in ("enabled", "disabled", "auto")]
    settings += [{"token_markers": True}] * has_tokens + [{"any_order": True}]
    settings += [{"exclude_special_tokens": False, "parallel_tool_calls": False}]
    texts = [
        xgrammar.get_model_structural_tag(model, TOOLS, choice, **each).model_dump_json()
        for choice in CHOICES
        for each in settings
    ]
    pair = Pair(xgrammar, list(map(json.loads, texts)))
    for text in dict.fromkeys(texts):
        pair.compare(pair.theirs.compile_structural_tag(text), "closed_structural_tag", text, 4)
    printed = str(xgrammar.Grammar.from_structural_tag(texts[0]))
    pair.compare(pair.theirs.compile_structural_tag(texts[0]), "ebnf_grammar", printed, 4)


@pytest.mark.parametrize(
    ("maker", "arguments"),
    [
        ("builtin_json_grammar", ()),
        ("from_regex", (r"(a|ab){2,5}\d*[^é]{0,200}b",)),
        ("from_json_schema", ("{}",)),
        ("from_json_schema", (json.dumps(ARGUMENTS | {"additionalProperties": True}),)),
        ("from_json_schema", (json.dumps(members(p={"type": "string", "pattern": "^a.[^b]?$"})),)),
        ("from_json_schema", (json.dumps(members(d={"type": "string", "format": "date"})),)),
        ("from_lark", ('start: %regex {"substring_chunks": ["a", "b", "12"]} "!"',)),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_ebnf_that_it_prints(xgrammar, maker, arguments):
    pair, grammar = Pair(xgrammar), getattr(xgrammar.Grammar, maker)(*arguments)
    pair.compare(pair.theirs.compile_grammar(grammar), "ebnf_grammar", str(grammar))
