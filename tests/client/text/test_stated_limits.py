"""Each of the client's rows on the limits page, at the limit and just past it."""

import io
import itertools
import sys
import zipfile
from types import SimpleNamespace

import pytest

from sglang_scheduler import TokenizerError
from sglang_scheduler.text import Tokenizer, _budget
from sglang_scheduler.text._replies.fields import read_template
from tests.support.fake_scheduler import zipped

FILES = {"tokenizer.json": '{"model": {"vocab": {"a": 0}}}'}
CHARS = 33_554_432


def render(source):
    tokenizer = Tokenizer.from_archive(zipped(FILES | {"chat_template.jinja": source}))
    return tokenizer.render_chat([{"role": "user", "content": "Hello"}])


def holds_at(limit, attempt, message):
    """Return what `attempt` gives at the limit, having seen it refused one further."""
    with pytest.raises(TokenizerError, match=message):
        attempt(limit + 1)
    return attempt(limit)


@pytest.mark.slow
def test_the_size_of_an_archive():
    def load(size):  # A ZIP file is read from its end, so anything may come before it.
        return Tokenizer.from_archive(zipped(FILES).rjust(size, b"\0"))

    assert holds_at(200 << 20, load, "larger than 200 MiB").vocab_size == 1


def test_the_entries_of_an_archive():
    def load(count):
        return Tokenizer.from_archive(zipped(FILES | {f"{i}.txt": "" for i in range(1, count)}))

    assert holds_at(50, load, "51 entries").vocab_size == 1


def test_the_unpacked_size_of_an_archive():
    def load(size):
        archive = io.BytesIO(zipped(FILES))
        with zipfile.ZipFile(archive, "a") as bundle:
            bundle.writestr("unread.bin", "")
            bundle.getinfo("unread.bin").file_size = size - len(FILES["tokenizer.json"])
        return Tokenizer.from_archive(archive.getvalue())

    assert holds_at(500 << 20, load, "more than 500 MiB").vocab_size == 1


def test_the_source_of_a_template():
    assert len(holds_at(256 << 10, lambda size: render("a" * size), "longer than")) == 256 << 10


def test_a_rendered_chat():
    def chat(size):
        return render(f"a{{{{ 'a' * {size - 1} }}}}")

    assert len(holds_at(CHARS, chat, "a value of more than")) == CHARS


def test_a_value_on_the_way():
    def make(size):
        return render(f"{{% set x = 'a' * {size} %}}{{{{ x | length }}}}")

    assert holds_at(CHARS, make, "a value of more than") == str(CHARS)


def test_all_values_together():
    def make(total):
        again = "{% for _ in range(30) %}{% set y = x + '' %}{% endfor %}"
        return render(f"{{% set x = 'a' * {CHARS} %}}{again}{rest(total - 31 * CHARS)}done")

    def rest(size):
        return f"{{% set y = 'a' * {size - 100} %}}{{% set y = 'a' * {100 - len('done')} %}}"

    assert holds_at(32 * CHARS, make, "characters in all") == "done"


def test_a_range():
    def count(size):
        return render(f"{{{{ range({size}) | length }}}}")

    assert holds_at(100_000, count, "range of more than 100000") == "100000"


def test_the_time_of_a_rendering(monkeypatch):
    def spend(milliseconds):
        clock = itertools.chain([0], itertools.repeat(milliseconds / 1000))
        monkeypatch.setattr(_budget, "time", SimpleNamespace(thread_time=clock.__next__))
        return render("{{ 1 }}")

    assert holds_at(5000, spend, "more than 5 s") == "1"


@pytest.mark.parametrize(
    "form", ["2 ** ({} - 1)", "2 ** ({} - 2) * 2", "2 ** ({0} - 2) + 2 ** ({0} - 2)"]
)
def test_the_bits_of_an_integer(form):
    def make(bits):
        return render("{{ " + form.format(bits) + " }}")

    assert holds_at(8192, make, "more than 8192 bits") == str(2**8191)


def test_the_depth_of_recursion():
    def recurse(depth):
        macro = "{% macro f(n) %}{{ f(n - 1) if n else 'end' }}{% endmacro %}"
        return render(f"{macro}{{{{ f({depth}) }}}}")

    assert recurse(sys.getrecursionlimit() // 10) == "end"  # A macro's call takes several frames.
    with pytest.raises(TokenizerError, match="recurses too deeply"):
        recurse(sys.getrecursionlimit())


def test_the_size_of_a_response_template():
    def read(fields, parts):
        specs = {f"mark{index}": {"open": f"<{index}>"} for index in range(fields)}
        return read_template({"start_anchor_pattern": "[ab]" * parts, "fields": specs})[1]

    assert len(read(32, 2000)) == 32
    with pytest.raises(ValueError, match="from 1 to 32 fields"):
        read(33, 1)
    with pytest.raises(ValueError, match="too many parts"):
        read(1, 2001)
