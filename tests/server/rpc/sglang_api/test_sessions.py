"""The RPCs of sessions and corpora. tests/server/worker has their rules."""

import json

from grpc import StatusCode

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb
from tests.support.sglang_api import PROMPT, answer, error, request, served, status


def session(**members):
    return {"session_params": json.dumps({"id": "s"} | members)}


def test_a_turn_is_its_history_sent_whole(sim):
    opening = pb.OpenSessionRequest(session_id="s")
    assert sim.stub.OpenSession(opening).session_id == "s"
    status(sim.stub.OpenSession, opening, StatusCode.ALREADY_EXISTS)
    history = [*PROMPT, *answer(sim, rid="a", **session()).output_ids.ids]
    turn = answer(sim, [7, 8], return_logprob=True, **session(rid="a"))
    whole = answer(sim, [*history, 7, 8], return_logprob=True)
    assert turn.meta_info.output_token_logprobs == whole.meta_info.output_token_logprobs
    assert turn.meta_info.cached_tokens == len(history) - 1
    assert "is empty" in error(sim.stub.Generate(request([], **session(rid="a"))))
    sim.stub.CloseSession(pb.CloseSessionRequest(session_id="s"))
    assert "does not exist" in error(sim.stub.Generate(request(**session())))


def test_what_opens_a_session_and_what_is_no_turn(sim):
    name = sim.stub.OpenSession(pb.OpenSessionRequest(streaming=True)).session_id
    lengths = [answer(sim, [5], **session(id=name)).meta_info.prompt_tokens for _ in "ab"]
    assert lengths == [1, 6]
    assert "timeout" in status(sim.stub.OpenSession, pb.OpenSessionRequest(timeout=float("nan")))
    assert answer(sim, session_params="{}").output_ids == answer(sim).output_ids
    for text in ("{", "[" * 9999, " " * 99_999):
        assert error(sim.stub.Generate(request(session_params=text))).startswith("session_params: ")
    assert "only one" in error(sim.stub.Generate(request(session_id="x", **session(id=name))))


def test_corpora_are_added_listed_and_removed(sim):
    listing, adding = pb.ListExternalCorporaRequest(), pb.AddExternalCorpusRequest
    assert "NGRAM" in sim.stub.ListExternalCorpora(listing).message
    with served(speculative_algorithm="NGRAM") as server:
        stub = server.stub
        added = stub.AddExternalCorpus(adding(corpus_id="c", documents={"items": ["ab", "c"]}))
        assert (added.success, added.corpus_id, added.loaded_token_count) == (True, "c", 4)
        refused = stub.AddExternalCorpus(adding(file_path=__file__))
        assert not refused.success and "--allowed-path" in refused.message
        assert stub.ListExternalCorpora(listing).corpus_token_counts == {"c": 4}
        assert stub.RemoveExternalCorpus(pb.RemoveExternalCorpusRequest(corpus_id="c")).success
        assert stub.ListExternalCorpora(listing) == pb.ListExternalCorporaResponse(success=True)
