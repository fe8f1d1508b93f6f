"""/generate on the back end without torch."""

from tests.support.http import events, post

PROMPT = [5, 6, 7, 8]
GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def test_first(sim):
    body = {"input_ids": PROMPT, "sampling_params": GREEDY}
    assert post(sim, "/generate", body).ok()
    assert post(sim, "/generate", {"text": ["a", "b"], "sampling_params": GREEDY | {"n": 2}}).ok()
    more = {
        "return_logprob": True,
        "top_logprobs_num": 1,
        "logprob_start_len": 1,
        "token_ids_logprob": [3],
        "stream": True,
    }
    assert len(frames := events(sim, "/generate", body | more)) == 4
    assert frames[-1]
    assert events(sim, "/generate", {"stream": True})
