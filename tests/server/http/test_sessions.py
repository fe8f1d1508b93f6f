"""Sessions and corpora over HTTP. tests/server/worker has their rules."""

import pytest

from tests.support.http import events, get, post
from tests.support.servers import serve

SAMPLING = {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True}
FIRST = list(b"Once upon a time")


def body(ids, session=None, **fields):
    given = {"input_ids": ids, "sampling_params": SAMPLING, "session_params": session}
    return given | {"return_logprob": True, "top_logprobs_num": 2} | fields


def open_session(server, **fields):
    return post(server, "/open_session", {"capacity_of_str_len": 1} | fields)


def test_a_turn_is_its_history_sent_whole_and_finds_that_in_the_cache(sim):
    name = open_session(sim).ok()
    first = post(sim, "/generate", body(FIRST, {"id": name})).ok()
    history = FIRST + first["output_ids"]
    after = {"id": name, "rid": first["meta_info"]["id"]}
    turn = post(sim, "/generate", body([70, 71], after)).ok()
    assert turn["meta_info"]["cached_tokens"] == 32  # These are the history's whole pages.
    streamed = events(sim, "/generate", body([70, 71], after, stream=True))[-1]
    whole = post(sim, "/generate", body([*history, 70, 71])).ok()
    for key in ("prompt_tokens", "output_token_logprobs", "output_top_logprobs"):
        assert turn["meta_info"][key] == streamed["meta_info"][key] == whole["meta_info"][key]

    for more, length in [({}, 36), ({"offset": 3}, 3), ({"drop_previous_output": True}, 16)]:
        reply = post(sim, "/generate", body([], after | more)).ok()
        assert reply["meta_info"]["prompt_tokens"] == length
    several = {"sampling_params": SAMPLING | {"n": 2}}
    samples = post(sim, "/generate", body([[1], [2]], after, **several)).ok()
    assert len(samples) == 4
    for sample in samples:
        reply = post(sim, "/generate", body([3], {"id": name, "rid": sample["meta_info"]["id"]}))
        assert reply.ok()["meta_info"]["prompt_tokens"] == 36 + 1 + 20 + 1

    post(sim, "/generate", body([5], after | {"replace": True})).ok()
    gone = post(sim, "/generate", body([5], {"id": name, "rid": turn["meta_info"]["id"]}))
    assert gone.status == 400 and "has no turn" in gone.message


def test_opening_and_closing(sim):
    assert open_session(sim, session_id="s", streaming=True, timeout=60).ok() == "s"
    twice = open_session(sim, session_id="s")
    assert (twice.status, twice.json()) == (400, {"error": {"message": twice.message}})
    assert "capacity_of_str_len" in post(sim, "/open_session", {}).message
    assert "timeout" in open_session(sim, timeout=-1).message
    lengths = [post(sim, "/generate", body([5], {"id": "s"})).ok()["meta_info"] for _ in "ab"]
    assert [each["prompt_tokens"] for each in lengths] == [1, 22]
    for _ in range(2):
        closed = post(sim, "/close_session", {"session_id": "s"})
        assert (closed.status, closed.text) == (200, "")
    late = post(sim, "/generate", body([5], {"id": "s"}))
    assert late.status == 400 and "does not exist" in late.message


@pytest.mark.parametrize(
    ("session", "field"),
    [
        ([], "session_params"),
        ({"id": 5}, "session_params.id"),
        ({"rid": "a"}, "session_params.id"),
        ({"id": "s", "offset": True}, "session_params.offset"),
        ({"id": "s", "colour": 1}, "session_params"),
        ({"id": "s", "share_history": True}, "session_params.share_history"),
    ],
)
def test_bad_session_params_are_refused_by_name(sim, session, field):
    open_session(sim, session_id="s").ok()
    reply = post(sim, "/generate", body(FIRST, session))
    assert reply.status == 400 and reply.message.startswith(f"{field}: ")


def test_corpora_need_speculation(sim):
    reply = get(sim, "/list_external_corpora")
    assert reply.status == 400 and "--speculative-algorithm NGRAM" in reply.message
    assert reply.json().keys() == {"success", "corpus_token_counts", "message"}


def test_corpora_are_added_listed_and_removed(tmp_path):
    (path := tmp_path / "corpus.jsonl").write_text('"abc"\n"de"\n')
    flags = {"speculative_algorithm": "NGRAM", "speculative_ngram_external_corpus_path": str(path)}
    with serve("sim", http_port=0, allowed_path=(str(tmp_path),), **flags) as server:
        added = post(server, "/add_external_corpus", {"documents": ["a", "b"]}).ok()
        assert added["success"] and added["loaded_token_count"] == 3
        post(server, "/add_external_corpus", {"corpus_id": "c", "file_path": str(path)}).ok()
        assert post(server, "/remove_external_corpus", {"corpus_id": str(path)}).ok()["success"]
        counts = get(server, "/list_external_corpora").ok()["corpus_token_counts"]
        assert counts == {added["corpus_id"]: 3, "c": 6}
        for route, given, field in [
            ("/add_external_corpus", {}, "file_path, documents"),
            ("/add_external_corpus", {"documents": [1]}, "documents[0]"),
            ("/add_external_corpus", {"token_chunks": [[1]]}, "token_chunks"),
            ("/remove_external_corpus", {}, "corpus_id"),
        ]:
            reply = post(server, route, given)
            assert reply.status == 400 and reply.message.startswith(f"{field}: ")
