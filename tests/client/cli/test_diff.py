import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from sglang_ref_server.config import PROTOCOLS
from sglang_scheduler.cli.diff.prompts import BUILT_IN
from tests.support.fake_scheduler import FakeScheduler, complete, pb, row
from tests.support.paths import DOCS
from tests.support.servers import serve

pytestmark = pytest.mark.thorough

A, B, C = b"abc"
HOSTILE = '</dd></style><script>alert(1)</script><img src=x onerror="x">&amp;\x1b[2J\u202e'


@pytest.fixture(scope="module")
def nudged(tiny, tmp_path_factory):
    """The tiny model with one number changed."""
    folder = tmp_path_factory.mktemp("nudged") / "model"
    shutil.copytree(tiny.deployment.tokenizer_folder, folder)
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with serve(folder) as server:
        yield server


@pytest.fixture
def compare(run, tiny):
    def compare(other, *flags, status=0):
        result = run("diff", tiny.address, other, "--json", *flags, status=status)
        return json.loads(result.stdout, parse_constant=pytest.fail)

    return compare


@pytest.fixture
def fakes(run, tiny):
    """Runs `diff` on two servers. Each is (its output, its logprob for any token)."""
    servers = FakeScheduler(), FakeScheduler()

    def answer(server, output, logprobs):
        def reply(_):
            request = server.requests()[-1]
            done.complete.CopyFrom(complete([]).complete)
            if request.sampling_params.max_new_tokens:
                values = {"token_ids": output, "token_logprobs": [logprobs[t] for t in output]}
                done.CopyFrom(complete(output, output_logprobs=values))
                return
            ids = request.tokenized.input_ids[request.logprob_start_len :]
            done.complete.input_logprobs.CopyFrom(
                pb.InputLogProbs(
                    token_ids=ids,
                    token_logprobs=[{}, *({"value": logprobs[t]} for t in ids[1:])],
                    top_logprobs=[row({}), *(row({t: logprobs[t]}) for t in ids[1:])],
                )
            )

        done = pb.GenerateResponse()
        server.play(reply, done)

    def fakes(a, b, *flags, status, prompt="x"):
        answer(servers[0], *a)
        answer(servers[1], *b)
        given = ["--tokenizer", tiny.deployment.tokenizer_folder, "--prompt", prompt, *flags]
        return run("diff", *(each.address for each in servers), *given, status=status)

    yield fakes
    for server in servers:
        server.stop()


def test_equal_servers_have_no_gap(compare, run, tiny):
    with serve() as twin:
        report = compare(twin.address, "--max-new-tokens", 8)
        printed = run("diff", tiny.address, twin.address, "--prompt", "Hi").stdout
    assert report["same"] and report["max_gap"] < 1e-5
    assert [(p["prompt"], p["verdict"]) for p in report["prompts"]] == [
        (prompt, "same") for prompt in BUILT_IN
    ]
    assert printed.splitlines()[-1].startswith("0 of 1 prompts differ (same: 1)")


def test_one_nudged_weight_is_found_and_the_gaps_go_past_the_divergence(compare, client, nudged):
    report = compare(nudged.address, status=1)
    assert not report["same"] and report["max_gap"] > report["mean_gap"] > 1e-3
    found = next(each for each in report["prompts"] if each["verdict"] == "diverges")
    ids, at = [token["token_id"] for token in found["tokens"]], found["divergence"]["position"]
    assert ids[:at] == found["output_b"][:at] and ids[at] != found["output_b"][at]
    with type(client)(nudged.address) as other:
        for side, key in ((client, "logprob_a"), (other, "logprob_b")):
            expected = [token.logprob for token in side.score(found["prompt_ids"], ids).tokens]
            assert [token[key] for token in found["tokens"]] == pytest.approx(expected, abs=1e-4)
    assert compare(nudged.address, "--prompt", found["prompt"], "--tolerance", 50)["same"]


# 0.5.3rc0 has no logprobs to compare.
@pytest.mark.parametrize("protocol", [name for name in PROTOCOLS[1:] if name != "sglang-0.5.3rc0"])
def test_each_protocol_can_be_either_side(compare, run, nudged, protocol):
    with serve(protocol=protocol) as other:
        report = compare(other.address, "--prompt", "Hello")
        assert report["b"]["protocol"] == protocol and report["max_gap"] < 1e-4
        for pair in ((other.address, nudged.address), (nudged.address, other.address)):
            flags = "--prompt", BUILT_IN[0], "--prompt", BUILT_IN[1], "--max-new-tokens", 64
            assert "diverges" in run("diff", *pair, *flags, status=1).stdout


def test_a_protocol_without_logprobs_is_refused_by_name(run, nudged):
    with serve("sim", protocol="sglang-0.5.3rc0") as other:
        result = run("diff", nudged.address, other.address, "--prompt", "Hello", status=2)
    assert "sglang-0.5.3rc0 cannot honour" in result.stderr


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (([A], {A: -1}), ([A], {A: -1.005}), "same"),
        (([A], {A: -math.inf}), ([A], {A: -math.inf}), "same"),
        (([A], {A: -1}), ([A], {A: -1.02}), "drifts"),
        (([A], {A: -1}), ([A], {A: -math.inf}), "drifts"),
        (([A], {A: -1}), ([A], {A: math.nan}), "drifts"),
        (([A], {A: -1, B: -1.004}), ([B], {A: -1.004, B: -1}), "near-tie"),
        (([A, C], {A: -1, B: -1, C: -1}), ([B, C], {A: -1, B: -1, C: -2}), "drifts"),
        (([A], {A: -1, B: -2}), ([B], {A: -2, B: -1}), "diverges"),
        (([A], {A: -1, B: -5}), ([B], {A: -1, B: -5}), "diverges"),  # B's sampler is at fault.
        (([A, B], {A: -1, B: -1}), ([A], {A: -1, B: -1}), "diverges"),
        (([A], {A: -1, B: -1}), ([A, B], {A: -1, B: -1}), "diverges"),
    ],
)
def test_verdicts(fakes, tmp_path, a, b, verdict):
    status = int(verdict in ("drifts", "diverges"))
    page = tmp_path / "diff.html"
    printed = fakes(a, b, "--tolerance", 0.01, "--html", page, status=status).stdout
    assert printed.splitlines()[2].startswith(verdict) and f">{verdict}<" in page.read_text("utf-8")
    printed = fakes(a, b, "--tolerance", 0.01, "--json", status=status).stdout
    assert json.loads(printed, parse_constant=pytest.fail)["prompts"][0]["verdict"] == verdict


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_hostile_text_stays_text(fakes, tmp_path):
    ids, logprobs = list(HOSTILE.encode()), dict.fromkeys(range(256), -1)
    path = tmp_path / "diff.html"
    sides = (ids, logprobs), ([0x1B, *ids], logprobs)
    printed = fakes(*sides, "--html", path, prompt=HOSTILE[::-1] + HOSTILE, status=0).stdout
    assert "'\\x1b'" in printed and all(line.isprintable() for line in printed.splitlines())
    page = Page(path)
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    assert page.text.count(shown) == 3  # The prompt, and both outputs.
    assert not {tag for tag, _ in page.elements} & {"script", "img", "link", "a"}
    names = {name for _, attributes in page.elements for name in attributes}
    assert names == {"lang", "charset", "http-equiv", "content", "name"} | {
        *("class", "tabindex", "data-details")
    }
    (policy,) = (each["content"] for _, each in page.elements if "http-equiv" in each)
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy


def test_a_character_takes_the_colour_of_its_worst_token(fakes, tmp_path):
    ids = list("aΔb".encode())
    same, path = dict.fromkeys(ids, -1), tmp_path / "diff.html"
    fakes((ids, same), (ids, same | {ids[1]: -2, B: -1.002}), "--html", path, status=1)
    tokens = [each for _, each in Page(path).elements if "data-details" in each]
    assert [each["class"] for each in tokens] == ["token g0", "token g4", "token g1"]
    assert "id 206  A -1.00000  B -2.00000  gap 1\ntoken 2" in tokens[1]["data-details"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("prompts.txt", 'Grüße\r\n\r\n  \r\n{"a": 1}'),
        ("prompts.JSONL", '{"id": 1, "prompt": "Grüße"}\r\r\r{"prompt": "{\\"a\\": 1}"}\r'),
    ],
)
def test_files_are_read_as_people_save_them(compare, tiny, tmp_path, encoding, name, text):
    (tmp_path / name).write_bytes(text.encode(encoding))
    report = compare(tiny.address, "--prompts", tmp_path / name, "--max-new-tokens", 1)
    found = [(each["name"], each["prompt"]) for each in report["prompts"]]
    assert found == [("line 1", "Grüße"), ("line 4", '{"a": 1}')]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", b"\n \n", "has no lines"),
        ("p.txt", b"ok\nGr\xfc\xdfe\n", "line 2 of the prompts file: it is not UTF-8"),
        ("p.txt", b"Hello\0", "holds a NUL byte"),
        ("p.jsonl", b"Hello\n", "line 1 of the prompts file: it is not one JSON object"),
        ("p.jsonl", b'{"prompt": "a", "temperature": 1}', "but has 'temperature'"),
        ("p.jsonl", b'{"prompt": [1, true]}', "text or a list of token ids"),
        ("p.jsonl", b'{"prompt": []}', "line 1: it has no tokens"),
        ("p.jsonl", b'{"prompt": [99999]}', "line 1: A at 127.0.0.1"),
    ],
)
def test_a_bad_file_is_trouble(run, tiny, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    flags = "--prompts", tmp_path / name
    assert message in run("diff", tiny.address, tiny.address, *flags, status=2).stderr


def test_bad_options_are_trouble_and_overwrite_nothing(run, tiny, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Hello")
    for message, *flags in [
        ("is the prompts file", "--prompts", prompts, "--html", prompts),
        ("there is no folder", "--html", tmp_path / "gone" / "diff.html"),
        ("not a finite number", "--tolerance", "nan"),
        ("No such option", "--target", tiny.address),
    ]:
        assert message in run("diff", tiny.address, tiny.address, *flags, status=2).stderr
    assert prompts.read_text() == "Hello"


def test_a_server_that_is_gone_or_says_nothing_is_trouble(run, tiny, fakes):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert f"B at {address}: UNAVAILABLE" in run("diff", tiny.address, address, status=2).stderr
    assert "generated no tokens" in fakes(([], {}), ([], {}), status=2).stderr


def test_the_manuals_commands_run(tiny, tmp_path):
    page = (DOCS / "guides" / "diff.md").read_text("utf-8")
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = re.sub(r"127\.0\.0\.1:3000\d", tiny.address, script)
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    assert "B agrees with A" in Page(tmp_path / "diff.html").text
