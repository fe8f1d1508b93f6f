"""A chat template or an archive from a server cannot take the client's time or memory."""

import pytest

from sglang_scheduler import TokenizerError
from sglang_scheduler.text import Tokenizer, _budget
from tests.support.fake_scheduler import zipped

HELLO = [{"role": "user", "content": "Hello"}]
TOO_LARGE = "makes a value of more than"


def render(source, messages=HELLO):
    files = {"tokenizer.json": '{"model": {"vocab": {"a": 0}}}', "chat_template.jinja": source}
    return Tokenizer.from_archive(zipped(files)).render_chat(messages)


def repeated(start, step):
    loop = f"{{% for _ in range(99) %}}{{% set n.v = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(v={start}) %}}{loop}{{{{ n.v }}}}"


@pytest.mark.parametrize(
    "expression",
    [
        "'a' * 10**10",
        "10**10 * [1]",
        "['a' * 10**6] * 10**5",
        "'a' | center(10**10)",
        "'a'.ljust(10**10)",
        "['a'] | map('center', 10**10) | list",
        "('a\\n' * 10**5) | indent(width=10**5)",
        "('a' * 10**5) | replace('a', 'b' * 10**5)",
        "('a' * 10**5).replace('', 'b' * 10**5)",
        "range(10**5) | join('a' * 10**5)",
        "('a' * 10**5).join(range(10**5) | map('string'))",
        "'%9999999999d' % 1",
        "'%9999999999d' | format(1)",
        "'{:9999999999}'.format(1)",
        "('\\t' * 10**5).expandtabs(10**5)",
        "('a' * 10**7).strip('b' * 10**7 + 'a')",
        "[1] | batch(10**10, 0) | list",
        "[1] | tojson(indent=10**10)",
        "range(10**5) | list | tojson(indent=10**5)",
    ],
)
def test_a_huge_value_is_refused_before_it_is_made(expression):
    with pytest.raises(TokenizerError, match=TOO_LARGE):
        render("{{ " + expression + " }}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (repeated("'a'", "n.v ~ n.v"), TOO_LARGE),
        (repeated("'a'", "n.v + n.v"), TOO_LARGE),
        (repeated("[]", "[n.v, n.v]"), TOO_LARGE),
        (repeated("3", "n.v * n.v"), "integer of more than"),
        ("{{ 9 ** (9 ** 9) }}", "integer of more than"),
        ("{% for _ in range(10**5) %}" + "a" * 1000 + "{% endfor %}", TOO_LARGE),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses too deeply"),
        ("{{ '%*d' % (10**10, 1) }}", "width from a value"),
        pytest.param("a" * 300_000, "longer than", id="long"),
    ],
    ids=lambda value: value[:60],
)
def test_a_runaway_template_is_stopped(source, message):
    with pytest.raises(TokenizerError, match=message):
        render(source)


@pytest.mark.parametrize("condition", ["", "if false"])
def test_nested_loops_run_out_of_time(monkeypatch, condition):
    monkeypatch.setattr(_budget, "MAX_CPU_S", 0.05)
    loops = f"{{% for a in r %}}{{% for b in r {condition} %}}{{% endfor %}}{{% endfor %}}"
    with pytest.raises(TokenizerError, match="runs for more than"):
        render("{% set r = range(10**5) %}" + loops)


def test_a_chain_of_lazy_filters_runs_out_of_time(monkeypatch):
    monkeypatch.setattr(_budget, "MAX_CPU_S", 0.05)
    with pytest.raises(TokenizerError, match="runs for more than"):
        render("{{ ('a' * 10**7)" + " | select" * 50 + " | reject | first }}")


def test_a_long_conversation_is_within_the_limits():
    messages = [{"role": "user", "content": "word " * 1000}] * 1000
    source = "{% for m in messages[1:] %}{{ m.role ~ ': ' + m.content | trim }}{% endfor %}"
    assert render(source, messages) == ("user: " + ("word " * 1000).strip()) * 999


@pytest.mark.parametrize("path", ["../a", "a/../../b", "/a", "C:a", "..\\a"])
def test_a_path_that_leaves_the_archive_is_refused(path):
    with pytest.raises(TokenizerError, match="leaves the archive"):
        Tokenizer.from_archive(zipped({"tokenizer.json": "{}", path: ""}))
