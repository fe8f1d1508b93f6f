"""Go's Jinja writes what transformers' does and fails where that fails, or says that it cannot."""

import itertools
import random
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from sglang_ref_server.checkpoint.tiny import tokenizer as tiny_tokenizer
from sglang_scheduler.text import Tokenizer

MESSAGES = [{"role": "user", "content": "Go on."}]
CANNOT = "would not render as in Python"


def lines(name):
    """Each line is a template, in which ⏎ is a line break. Lines that begin with ## are titles."""
    text = Path(__file__).with_name("jinja").joinpath(name).read_text(encoding="utf-8")
    return [line.replace("⏎", "\n") for line in text.split("\n") if line and line[:2] != "##"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "tokenizer.json").write_text(tiny_tokenizer.files()["tokenizer.json"], "utf-8")
    return folder


def in_transformers(source, variables):
    """The prompt, or None for an error."""
    try:
        options = {"chat_template": source, "add_generation_prompt": True, **variables}
        return render_jinja_template([MESSAGES], **options)[0][0]
    except Exception:
        return None


def in_go(drive, folder, cases):
    chats = [{"template": s, "chat": {"messages": MESSAGES, "variables": v}} for s, v in cases]
    return zip(cases, drive(folder, chats), strict=True)


def outcomes(drive, folder, cases):
    """Each case with its prompt in transformers and in Go, where None stands for an error."""
    return [
        (case, in_transformers(*case), None if "error" in ours else ours["text"])
        for case, ours in in_go(drive, folder, cases)
    ]


@pytest.mark.parametrize(("name", "fails"), [("rendered.txt", False), ("failing.txt", True)])
def test_small_templates_do_what_they_do_in_transformers(drive, folder, name, fails):
    for (source, _), theirs, ours in outcomes(drive, folder, [(each, {}) for each in lines(name)]):
        assert (ours, theirs is None) == (theirs, fails), source


@pytest.mark.parametrize("name", ["rendered.txt", "failing.txt"])
def test_they_do_so_in_the_python_client_too(folder, name):
    def in_python(source):
        try:
            return tokenizer.render_chat(MESSAGES, chat_template=source)
        except ValueError:
            return None

    tokenizer = Tokenizer.load(folder)
    assert [each for each in lines(name) if in_python(each) != in_transformers(each, {})] == []


def test_what_go_lacks_is_refused(drive, folder):
    for (source, _), ours in in_go(drive, folder, [(each, {}) for each in lines("lacked.txt")]):
        assert in_transformers(source, {}) is not None, source
        assert CANNOT in ours.get("error", ""), source


VALUES = r"""
    missing; none; true; false; 0; 1; -2; 7; 2.0; -0.5; 1e22; ''; 'a'; ' 12 '; 'ab, Ab a'; '<%s>';
    " ßΟΔΟΣ it's İǆ\n\n\x1cé "; '<i>'|safe; []; [3, 1, 2]; ['b', 'A', 'a']; [[1, 'x'], ['a', none]];
    [{'a': 2}, {'a': 1}, {}]; (); ('a', 'b'); {}; {'b': 1, 'a': [], 'items': 0}; {1: 'a'}; range(3);
    {'a': 1}.items(); {'a': 1}.keys(); [0, 1, 2]|select; namespace(a=1); 'a'.upper
"""
WITH_ONE = """
    v; [v]; -v; +v; not v; v.a; v.0; v.items; v['items']; v.get; v.pop; v.count; v.title; v[1:];
    v[::-1]
"""
FILTERS = """
    abs batch capitalize count default dictsort escape first float format indent int items join
    last length list lower map max min reject rejectattr replace reverse round safe select
    selectattr sort string sum title tojson trim unique upper wordcount
"""
TESTS = """
    boolean callable defined divisibleby escaped even false float in integer iterable lower mapping
    none number odd sameas sequence string true undefined upper
"""
METHODS = """
    capitalize copy count endswith find format get index isdigit isspace items join keys lower
    lstrip partition removeprefix removesuffix replace rfind rindex rpartition rsplit rstrip split
    splitlines startswith strip title upper values zfill
"""
OPERATORS = "+ - * / // % ** ~ == != < <= > >= in and or"
WITH_TWO = """
    v[w]; v[w:]; v[:w]; v[::w]; v[w::-1]; {v: w}; dict(v, a=w); range(v, w)|list;
    range(0, v, w)|list; v|map(attribute=w); v|map(attribute='a', default=w); v|sort(attribute=w);
    v|select('eq', w); v|tojson(indent=w); v|tojson(sort_keys=w); v|tojson(separators=w);
    v|indent(w, true, true); v|replace(w, '-'); v|default(w, true); 'a b  a '.split(v, w);
    'a b  a '.rsplit(v, w); 'aéa'.find('', v, w); 'aéa'.rfind('a', v, w); 'aéa'.replace(v, '-', w);
    '%s %02d %.2f' % (v, w, w)
"""


def parts(text):
    return [each.strip() for each in text.split(";")]


@pytest.mark.slow
def test_no_operation_on_any_kind_of_value_gives_another_result(drive, folder):
    values, filters = parts(VALUES), FILTERS.split()
    callables = [
        *(f"v|{name}" for name in filters),
        *(f"v is {name}" for name in TESTS.split()),
        *(f"v.{name}" for name in METHODS.split()),
    ]
    with_two = [f"v {operator} w" for operator in OPERATORS.split()] + parts(WITH_TWO)
    choice = " else ".join(f"{value} if # == {at}" for at, value in enumerate(values))
    sets = f"{{% set v, w = {choice.replace('#', 'i')}, {choice.replace('#', 'j')} %}}"
    # The text of a generator or a function holds its address, so those are shown in other ways.
    shown = (
        "{{ 'function' if r is callable and r is defined else"
        " ['generator', r|list] if r is iterable and r is not sequence else [r] }}"
    )
    cases = []
    for expressions, partners in (
        (parts(WITH_ONE) + [f"{each}()" for each in callables], [0]),
        (with_two + [f"{each}(w)" for each in callables], range(len(values))),
    ):
        for each, i, j in itertools.product(expressions, range(len(values)), partners):
            cases.append((f"{sets}{{% set r = {each} %}}{shown}", {"i": i, "j": j}))
    # A fifth of them is enough, and those of one template stay together for transformers' cache.
    rng = random.Random(0)
    found = outcomes(drive, folder, [case for case in cases if rng.random() < 0.2])
    assert [each for each in found if each[2] not in (each[1], None)] == []
    rendered = [ours is not None for _, theirs, ours in found if theirs is not None]
    assert sum(rendered) > 0.85 * len(rendered)
