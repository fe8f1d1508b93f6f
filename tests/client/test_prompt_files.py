"""The reader behind `batch`, `diff --prompts` and `bench --prompts`."""

import bz2
import csv
import gzip
import io
import json
import tracemalloc
import zipfile

import pytest

from sglang_scheduler import ChatOptions
from sglang_scheduler._input.request import parse_chat
from sglang_scheduler.cli._prompts import json_text
from sglang_scheduler.cli._prompts.file import FileOptions, open_prompts
from sglang_scheduler.cli._prompts.names import Choice
from sglang_scheduler.cli.diff.prompts import gather

HI = {"role": "user", "content": "Hi"}
BRIEF = {"role": "system", "content": "Be brief."}


def read(name, data, field=None, ignored=(), prefers_text=False, **settings):
    file = io.BytesIO(data.encode() if isinstance(data, str) else data)
    file.name = name
    reading = FileOptions(Choice(field, frozenset(ignored)), **settings)
    with open_prompts(file, reading, prefers_text=prefers_text) as prompts:
        return list(prompts.rows())


def outcomes(rows):
    """JSON text tells 2 from 2.0, as the client and `batch`'s keys do."""
    return [
        str(row.error or json.dumps([row.request, row.columns], sort_keys=True)) for row in rows
    ]


def expect(request, columns=None):
    return json.dumps([request, columns or {}], sort_keys=True)


def one(fields, **settings):
    return outcomes(read("p.jsonl", json.dumps(fields), **settings))[0]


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


def turns(*speakers):
    return [{"from": speaker, "value": "Hi"} for speaker in speakers]


@pytest.mark.parametrize(
    ("fields", "request_", "columns"),
    [
        ({"text": "a", "question": "b"}, {"prompt": "b"}, {"text": "a"}),
        ({"prompt": [1.0, 2], "id": 3.0}, {"prompt": [1, 2], "id": 3}, {}),
        ({"prompt": "a", "messages": None, "tools": None}, {"prompt": "a"}, {}),
        ({"prompt": None, "messages": [HI]}, {"messages": [HI]}, {}),
        ({"prompt": [HI], "score": float("nan")}, {"messages": [HI]}, {"score": None}),
        (
            {"conversations": turns("human", "gpt", "human", "gpt"), "system": "Be brief."},
            {"messages": [BRIEF, HI, {"role": "assistant", "content": "Hi"}, HI]},
            {"conversations": turns("gpt")},
        ),
        ({"turns": ["Hi", "More"]}, {"messages": [HI]}, {"turns": ["More"]}),
        ({"turns": 2, "text": "a"}, {"prompt": "a"}, {"turns": 2}),
        (
            {"conversations": turns("system", "human", "gpt")},
            {"messages": [{"role": "system", "content": "Hi"}, HI]},
            {"conversations": turns("gpt")},
        ),
        (
            {"instruction": "Who?", "context": "Ada", "response": "x", "category": "qa"},
            {"messages": [{"role": "user", "content": "Who?\n\nAda"}]},
            {"response": "x", "category": "qa"},
        ),
        ({"instruction": "Hi", "input": "", "output": "x"}, {"messages": [HI]}, {"output": "x"}),
        (
            {"instruction": "Add.", "input": "1, 2"},
            {"messages": [{"role": "user", "content": "Add.\n\n1, 2"}]},
            {},
        ),
    ],
)
def test_public_data_sets_are_understood(fields, request_, columns):
    assert one(fields) == expect(request_, columns)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": "a", "messages": [HI]}, "both"),
        ({"prompt": None, "text": "the answer"}, "'prompt' is empty"),
        ({"query": "a", "turns": "2"}, "--prompt-field"),
        ({"prompt": ["a", "b"]}, "a list of texts"),
        ({"question": 5}, "'question' must be text"),
        ({"query": "a"}, "It has 'query'. Name the prompt's with --prompt-field"),
        ({"conversations": turns("gpt")}, "no turn of the user's"),
        ({"conversations": turns("observation")}, "from 'observation'"),
    ],
)
def test_a_row_without_one_clear_prompt_is_refused(fields, cause):
    assert cause in one(fields)


def test_the_prompts_column_may_be_named():
    fields = {"Query": "a", "prompt": "b", "messages": [HI]}
    assert one(fields, field="query") == expect({"prompt": "a"}, {"prompt": "b", "messages": [HI]})
    assert one(fields, field="messages") == expect(
        {"messages": [HI]}, {"Query": "a", "prompt": "b"}
    )
    assert "no 'other', which --prompt-field names" in one(fields, field="other")
    rows = read("p.csv", "q;messages\na, b;[3 new\n", field="q")
    assert outcomes(rows) == [expect({"prompt": "a, b"}, {"messages": "[3 new"})]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *(("temprature", "temperature"), ("Temperature", "temperature"), ("topP", "top_p")),
        *(("max_tokens", "max_new_tokens"), ("max_new_tokns", "max_new_tokens"), ("sede", "seed")),
        *(("stops", "stop"), ("image", "images"), ("repitition_penality", "repetition_penalty")),
    ],
)
def test_a_near_miss_of_an_option_is_an_error_unless_it_is_declared_data(name, meant):
    assert f"did you mean {meant!r}" in one({"prompt": "a", name: 1})
    assert one({"prompt": "a", name: 1}, ignored=[name.lower()]) == expect(
        {"prompt": "a"}, {name: 1}
    )


def test_the_columns_of_public_data_sets_are_no_near_misses():
    names = "answer act topic category prompt_id label source step speed code meta team x reasoning"
    names += " type name steps min max seen decoded in_tokens output_tokens question_id reference"
    columns = dict.fromkeys(names.split(), 1)
    assert one({"prompt": "a", **columns}) == expect({"prompt": "a"}, columns)


@pytest.mark.parametrize("name", sorted(ChatOptions.__optional_keys__))
def test_a_null_is_kept_just_where_the_client_takes_it(name):
    """Such a line has always been valid, so its key has the null."""
    try:
        parse_chat([HI], {name: None}, stream=False)
        kept = {name: None}
    except TypeError:
        kept = {}
    assert one({"messages": [HI], name: None}) == expect({"messages": [HI], **kept})


def openai(url="/v1/chat/completions", **body):
    prompt = {"messages": [HI]} if "chat" in url else {"prompt": ["a"]}
    return {"custom_id": "one", "method": "POST", "url": url, "body": prompt | body}


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ({"max_tokens": 2.0, "max_completion_tokens": 2, "seed": None}, {"max_new_tokens": 2}),
        ({"top_k": 5, "stream": False, "parallel_tool_calls": False}, {"top_k": 5}),
        ({"logprobs": True, "top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [1]}}}},
            {"json_schema": {"enum": [1]}},
        ),
    ],
)
def test_an_openai_body_is_translated(body, options):
    line = openai(model="m", metadata={"a": "b"}, **body)
    labels = {"body.model": "m", "body.metadata": {"a": "b"}}
    assert one(line) == expect({"id": "one", "messages": [HI], **options}, labels)


def test_azures_url_is_a_chats():
    assert one(openai("/chat/completions")) == expect({"id": "one", "messages": [HI]})


def test_diff_takes_the_neutral_options_that_openai_lines_spell_out(capsys):
    line = openai(temperature=0, top_p=1, frequency_penalty=0, presence_penalty=0.0, logprobs=False)
    file = io.BytesIO(json.dumps(line).encode())
    assert len(gather((), file, FileOptions(Choice(), "jsonl"))) == 1
    assert "greedy: logprobs, top_p" in capsys.readouterr().err


def test_an_openai_completion_counts_its_logprobs():
    request = {"id": "one", "prompt": "a", "logprobs": True, "top_logprobs": 0}
    assert one(openai("/v1/completions", logprobs=0, echo=False)) == expect(request)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (openai("/v1/embeddings"), "the command `embed`"),
        (openai("/v1/responses"), "url must be"),
        (openai() | {"method": "GET"}, "method must be POST"),
        (openai(messages=None), "body.messages is missing"),
        (openai("/v1/completions", prompt=["a", "b"]), "several prompts"),
        (openai("/v1/completions", best_of=3), "body.best_of cannot be 3"),
        (openai(max_tokens=1, max_completion_tokens=2), "max_completion_tokens contradicts"),
        (openai(reasoning_effort="low"), "'reasoning_effort' in the body cannot be honoured"),
        (openai(tools=[{"name": "f"}], parallel_tool_calls=False), "parallel_tool_calls"),
        (openai(response_format={"type": "yaml"}), "response_format must be"),
    ],
)
def test_what_an_openai_line_cannot_have_is_refused_by_name(line, cause):
    (row,) = read("p.jsonl", json.dumps(line))
    assert cause in str(row.error)
    assert row.request["id"] == "one"
