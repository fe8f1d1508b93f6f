"""The formats of the files that `batch`, `diff --prompts` and `bench --prompts` read."""

import bz2
import csv
import gzip
import io
import json
import tracemalloc
import zipfile

import pytest

from sglang_scheduler.cli._prompts import json_text
from sglang_scheduler.cli._prompts.file import FileOptions, open_prompts
from sglang_scheduler.cli._prompts.names import Choice
from tests.support.prompt_files import HI, expect, one, outcomes, read


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


PROMPT = ' Grüße, "you"; a\ttab\nand a line'
CELLS = [["id", "question", "top_p", "n", "answer"], ["007", PROMPT, "0.5", "", "x"]]
CELLS += [["8", "[1, 2]", "", "2", ""]]
CSV = table(CELLS)
ITEMS = [
    {"id": "007", "question": PROMPT, "top_p": 0.5, "n": None, "answer": "x"},
    {"id": "8", "question": "[1, 2]", "top_p": None, "n": 2.0, "answer": ""},
]
CLEAN = [
    expect({"id": "007", "prompt": PROMPT, "top_p": 0.5}, {"answer": "x"}),
    expect({"id": "8", "prompt": "[1, 2]", "n": 2}, {"answer": ""}),
]
SAVED = {
    "plain.csv": CSV,
    "excel.CSV": CSV.encode("utf-8-sig"),
    "german.csv": table(CELLS, delimiter=";").replace("0.5", "0,5"),
    "stated.csv": "\ufeffsep=|\r\n" + table(CELLS, delimiter="|"),
    "quoted.csv": table(CELLS, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "typed.csv": table(CELLS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "mac.csv": CSV.replace("\r\n", "\n").replace("\n", "\r"),
    "padded.csv": ",,\r\n" + table([[*row, ""] for row in CELLS]) + ",,,,,\r\n\r\n\x1a",
    "joined.csv": table(CELLS[:2]) + "\ufeff" + table(CELLS[::2]),
    "headings.csv": CSV.replace("id,question,top_p,n,", "ID,Question ,Top P,N,"),
    "tabs.tsv": table(CELLS, delimiter="\t"),
    "unicode text.txt": table(CELLS, delimiter="\t").encode("utf-16"),
    "table on <stdin>": CSV,
    "pandas.jsonl": "\n".join(map(json.dumps, ITEMS)),
    "lines named.csv": "\n".join(map(json.dumps, ITEMS)),
    "minified.json": json.dumps(ITEMS),
    "indented.json": json.dumps(ITEMS, indent=2, ensure_ascii=False).encode("utf-16"),
    "trailing comma.json": json.dumps(ITEMS)[:-1] + ",]",
    "joined.json": "\n".join(json.dumps([item]) for item in ITEMS),
    "jq.jsonl": "\n".join(json.dumps(item, indent=2) for item in ITEMS),
    "array on <stdin>": json.dumps(ITEMS, indent=2),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(name):
    assert outcomes(read(name, SAVED[name])) == CLEAN


def test_another_encoding_is_named_and_never_guessed():
    data = CSV.encode("cp1252")
    assert outcomes(read("p.csv", data, encoding="cp1252")) == CLEAN
    with pytest.raises(ValueError, match=r"row 2 .* not UTF-8.*--encoding cp1252"):
        read("p.csv", data)


def test_rows_are_numbered_as_their_editor_shows_them():
    def names(*file):
        return [row.name for row in read(*file)]

    assert names("p.csv", 'sep=;\nprompt;x\n"a\nb";1\n\nc;2') == ["row 2", "row 4"]
    assert names("p.json", '["a", "b"]') == ["item 1", "item 2"]
    assert names("p.txt", "a\n\nb") == ["line 1", "line 3"]


def test_a_cell_may_be_long_and_a_lone_column_may_hold_commas():
    long = "a, b; " * 50_000
    assert [row.request for row in read("p.csv", f'prompt\n{long}\n"c,""d"""\n')] == [
        {"prompt": long},
        {"prompt": 'c,"d"'},
    ]


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("seed", "7.0", 7),
        ("max_new_tokens", "1E+3", 1000),
        ("temperature", " 1.000", 1.0),
        ("ignore_eos", "TRUE", True),
        ("stop", "12", "12"),
        ("stop", "\n", "\n"),
        ("stop", "[END]", "[END]"),
        ("stop", '["a", "b"]', ["a", "b"]),
        ("regex", "[1]", "[1]"),
        ("logit_bias", '{"5": 1}', {"5": 1}),
    ],
)
def test_a_cell_is_read_as_its_options_type(column, cell, value):
    rows = read("p.csv", table([["prompt", column], ["a", cell]]))
    assert outcomes(rows) == [expect({"prompt": "a", column: value})]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ("a;1.000;", "thousands mark"),
        ("a;1,000;", "thousands mark"),
        ("a;#N/A;", "max_new_tokens must be a number, got '#N/A'"),
        ("a;;WAHR", "ignore_eos must be true or false"),
        ("a;b;c;d", "has 4 cells"),
        (";5;", "'prompt' is empty"),
    ],
)
def test_a_bad_row_harms_no_other(cells, cause):
    bad, good = outcomes(read("p.csv", f"prompt;max_new_tokens;ignore_eos\n{cells}\nb"))
    assert cause in bad
    assert good == expect({"prompt": "b"})


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, "<x/>")
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.xlsx", zipped("[Content_Types].xml"), 'spreadsheet.*"CSV UTF-8"'),
        ("p.csv", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", "Office's old format"),
        ("p.zip", zipped("p.csv"), "zip archive"),
        ("p.jsonl", gzip.compress(b"{}"), "gzip"),
        ("p.bz2", bz2.compress(b"{}"), "bzip2"),
        ("p.parquet", b"PAR1\x15\x04\x15\x00", "Parquet"),
        ("p.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "an image"),
        ("p.bin", b"\x7fELF\x02\0\n", "NUL byte"),
        ("p.md", "# Notes\nHello", "--format txt"),
        ("p.csv", "Report\n\nprompt\na", "first row .* 'Report'.*--prompt-field"),
        ("p.csv", "prompt,temprature\na,1", "header .* did you mean 'temperature'"),
        ("p.csv", "prompt,Prompt\na,b", "'prompt' twice"),
        ("p.csv", 'prompt,x\na,1\n"b,2\nc,3', "row 3 .* quote"),
        ("p.csv", "prompt,x\n", "no lines"),
        ("p.json", "[]", "no lines"),
        ("p.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "expected ',' or ']'.*line 3"),
        ("p.json", '[{"prompt": "a"}', "the file's end"),
        ("p.json", '[{"prompt": "a', "Unterminated string"),
        pytest.param("p.json", '[{"a":' + "[" * 1_000_000, "nested too deeply", id="deep"),
    ],
)
def test_a_file_of_the_wrong_kind_gets_one_message(name, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(name, data)


@pytest.mark.parametrize("first", ["oops", '["a"]', "// exported today", "PAR1"])
@pytest.mark.parametrize("name", ["p.jsonl", "p.txt", "p.csv", "<stdin>"])
def test_json_lines_may_have_any_name_and_a_bad_first_line(name, first):
    bad, good = read(name, f'{first}\n{{"prompt": "a"}}\n')
    assert bad.error and (good.number, good.request) == (2, {"prompt": "a"})


@pytest.mark.parametrize("first", ['{"prompt": "a"}', "Read this, text", "text", "PAR1", "[1]"])
@pytest.mark.parametrize("name", ["p.txt", "<stdin>"])
def test_diffs_plain_text_stays_text(name, first):
    rows = read(name, f"{first}\nb\n", prefers_text=True)
    assert [row.request for row in rows] == [{"prompt": first}, {"prompt": "b"}]


@pytest.mark.parametrize("name", ["p.csv", "p.tsv"])
def test_diff_still_takes_a_bare_list_that_is_named_as_a_table(name, capsys):
    rows = read(name, "Once, long ago\r\nThe\r\n", prefers_text=True)
    assert [row.request for row in rows] == [{"prompt": "Once, long ago"}, {"prompt": "The"}]
    assert "plain text" in capsys.readouterr().err
    for text in ("query,answer\na,b", 'a\n"b, c"', "1\ta", "Report\nprompt\na"):
        with pytest.raises(ValueError, match="--prompt-field"):
            read(name, text, prefers_text=True)


def test_a_data_sets_own_column_with_an_options_name_is_data_or_names_the_way_out():
    data = {"metadata": {"year": "2020"}}
    assert one({"text": "a", **data}) == expect({"prompt": "a"}, data)
    assert one({"prompt": "a", **data}) == expect({"prompt": "a", **data})
    rows = read("p.csv", "question,Metadata\na,web")
    assert outcomes(rows) == [expect({"prompt": "a"}, {"Metadata": "web"})]
    for column in ({"metadata": {"year": 2020}}, {"priority": "high"}, {"tools": "[]"}):
        assert "--ignore-column" in one({"messages": [HI], **column})
    assert "--ignore-column" in outcomes(read("p.csv", "text,Priority\na,high"))[0]


def test_the_format_may_be_named():
    assert outcomes(read("<stdin>", json.dumps(ITEMS), prefers_text=True, format="json")) == CLEAN
    assert len(read("p.csv", "prompt\na", format="txt")) == 2


@pytest.mark.parametrize("chunk", range(1, 40, 3))
def test_an_array_is_cut_into_the_same_items_wherever_a_read_ends(monkeypatch, chunk):
    monkeypatch.setattr(json_text, "_CHUNK", chunk)
    values = [*ITEMS, -1.25e-30, 10**30, float("-inf"), '🌏"],\\' * 9, [[], {}], None, False]
    for indent in (None, 30):
        found = json_text.items(io.StringIO(json.dumps(values, indent=indent)))
        assert list(map(json.loads, found)) == values


@pytest.mark.parametrize("name", ["p.json", "p.jsonl", "p.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    item, count = {"text": "a" * 20_000}, 200
    texts = {
        "p.json": json.dumps([item] * count),
        "p.jsonl": f"{json.dumps(item)}\n" * count,
        "p.csv": "text\n" + f"{item['text']}\n" * count,
    }
    (tmp_path / name).write_text(texts[name])
    with (tmp_path / name).open("rb") as file, open_prompts(file, FileOptions(Choice())) as prompts:
        tracemalloc.start()
        try:
            assert sum(row.error is None for row in prompts.rows()) == count
            assert tracemalloc.get_traced_memory()[1] < len(texts[name]) / 4
        finally:
            tracemalloc.stop()
