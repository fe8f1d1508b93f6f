"""Corpora save steps, and change no token."""

import asyncio
import json
import os

import pytest

from sglang_ref_server.config import StartupError
from sglang_ref_server.worker import limits
from tests.support.workers import bare_worker, failure, generate, in_event_loop, read

NGRAM = {"speculative_algorithm": "NGRAM"}
LETTERS = dict.fromkeys(b"abcdefghijklmnopqrstuvwxyz", 100)  # They survive as text.


async def run(worker, **given):
    """The output with its logprobs, and the steps that it took."""
    before = (await worker.settled_load()).engine.steps
    given |= {"max_new_tokens": 60, "logprobs": True, "top_logprobs": 2}
    last = (await read(generate(worker, logit_bias=LETTERS, **given)))[-1]
    return last.output, (await worker.settled_load()).engine.steps - before


def text_of(output):
    return bytes(token.token_id for token in output).decode()


def add(worker, name="c", *, path=None, documents=None):
    return worker.corpora.add(name, file_path=path and str(path), documents=documents)


async def refusal(*arguments, **given):
    return (await failure(add(*arguments, **given))).message


@pytest.mark.parametrize(
    ("model", "sampling"), [("sim", {}), ("tiny", {"temperature": 1, "seed": 7})]
)
@in_event_loop
async def test_drafts_from_a_corpus_are_accepted_and_change_no_token(model, sampling):
    async with bare_worker(model, **NGRAM) as worker:
        output, steps = await run(worker, **sampling)
        text = text_of(output)
        await add(worker, "wrong", documents=[text[at : at + 5] + "zzzz" for at in range(50)])
        assert (await run(worker, **sampling))[0] == output
        worker.corpora.remove("wrong")
        assert await add(worker, documents=["other", "", text]) == ("c", 5 + 1 + 60)
        drafted, fewer = await run(worker, **sampling)
        assert drafted == output and fewer < steps / 3
        worker.corpora.remove("c")
        assert await run(worker, **sampling) == (output, steps)


@in_event_loop
async def test_the_flags_corpus_is_there_from_the_start_and_after_a_reset(tmp_path):
    async with bare_worker() as plain:
        output, steps = await run(plain)
        assert "--speculative-algorithm NGRAM" in await refusal(plain, documents=["a"])
    path = tmp_path / "corpus.jsonl"
    flags = {"speculative_ngram_external_corpus_path": str(path)}
    async with bare_worker(speculative_ngram_external_sam_budget=1, **NGRAM, **flags) as worker:
        with pytest.raises(StartupError, match=r"-corpus-path: .* is not a file"):
            await worker.corpora.start()
        path.write_text(json.dumps(text_of(output)))
        await worker.corpora.start()
        worker.corpora.remove(str(path))
        await add(worker, documents=["abc"])
        await worker.reset()
        assert worker.corpora.token_counts() == {str(path): 60}
        drafted, fewer = await run(worker)
        assert drafted == output and steps / 2 <= fewer < steps * 0.75


@in_event_loop
async def test_a_file_must_be_allowed_and_hold_a_json_string_on_each_line(tmp_path):
    (inside := tmp_path / "inside").mkdir()
    (outside := tmp_path / "outside").write_text('"secret"')
    (inside / "link").symlink_to(outside)
    os.mkfifo(inside / "pipe")
    async with bare_worker(allowed_path=(str(inside),), **NGRAM) as worker:
        for path in (outside, inside / "link"):
            assert "--allowed-path" in await refusal(worker, path=path)
        for name in ("pipe", "missing", "."):
            assert "is not a file" in await refusal(worker, path=inside / name)
        for content, problem in [
            (b'"a"\n\n{"text": "b"}', "line 3 is not a JSON string"),
            (b'"\xff"', "line 1 is not a JSON string"),
            (b'"\\ud800"', "document 1 is not valid Unicode"),
            (b'""\n', "there is no text"),
        ]:
            (inside / "file").write_bytes(content)
            assert await refusal(worker, path=inside / "file") == f"file_path: {problem}"
        (inside / "file").write_bytes(b'"ab"\r\n\n "cd"\n')
        assert await add(worker, path=inside / "file") == ("c", 5)
        assert await refusal(worker, documents=["a"]) == "corpus_id: 'c' exists"
        assert "exactly one" in await refusal(worker, "d", path=inside / "file", documents=[])


@in_event_loop
async def test_the_limits_on_corpora(tmp_path, monkeypatch):
    flags = {"speculative_ngram_external_corpus_max_tokens": 40, "allowed_path": (str(tmp_path),)}
    async with bare_worker(**NGRAM, **flags) as worker:
        both = add(worker, "a", documents=["a"]), refusal(worker, "b", documents=["b"])
        assert "still being loaded" in (await asyncio.gather(*both))[1]
        for _ in range(limits.CORPORA - 1):
            await add(worker, "", documents=["a"])
        assert "33 corpora" in await refusal(worker, documents=["a"])
        worker.corpora.remove("a")
        assert "document 2 passes the 9 tokens" in await refusal(worker, documents=["a", "b" * 8])

        (path := tmp_path / "file").write_text('"a"\n"bbbbbbb"')
        for name, most, problem in [
            ("CORPUS_FILE_BYTES", 13, "the file has over 12 bytes"),
            ("FIELD_BYTES", 9, "line 2 has over 8 bytes"),
            ("TEXT_CHARS", 7, "document 2 has over 6 characters"),
        ]:
            monkeypatch.setattr(limits, name, most - 1)
            assert await refusal(worker, path=path) == f"file_path: {problem}"
            monkeypatch.setattr(limits, name, most)
        assert await add(worker, path=path) == ("c", 9)
