"""The same dialogues on real SGLang and on our server."""

import pytest

from sglang_scheduler import SchedulerClient, ServerError
from tests.engines.answers import PROMPT, PROMPT_IDS
from tests.engines.services import HTTP
from tests.support.http import post
from tests.support.servers import serve

OPTIONS = {"temperature": 0, "max_new_tokens": 4, "logprobs": True}
BOS, MORE = 1, [284, 965]


@pytest.fixture(scope="module")
def ours(smollm):
    with serve(smollm, protocol="sglang-api-v1", http_port=0, context_length=512) as server:
        yield server


def dialogue(target, tokenizer):
    with SchedulerClient(target, tokenizer=tokenizer) as client:
        with client.sessions.open(idle_timeout_s=600) as session:
            first = session.generate(PROMPT, **OPTIONS)
            second = session.stream(" And that of Spain is", after=first, **OPTIONS).result()
            turns = [first, second]
            for prompt, options in [
                ([BOS, *MORE], {"after": second}),
                (MORE, {"after": first}),
                (MORE, {"after": second, "offset": 3}),
                (MORE, {"after": second, "offset": -2}),
                (MORE, {"after": second, "drop_previous_output": True}),
                (MORE, {}),
            ]:
                turns.append(session.generate(prompt, **options, **OPTIONS))
            if client.protocol() == "sglang-http":
                turns.append(session.generate("", after=second, **OPTIONS))
            else:
                with pytest.raises(ServerError, match="empty"):
                    session.generate("", after=second)
            stopped = session.generate(PROMPT, stop=" Paris", **OPTIONS)
            turns += [stopped, session.generate(MORE, after=stopped, **OPTIONS)]
            with pytest.raises(ServerError):
                session.generate(MORE, after="unknown")
        with pytest.raises(ServerError, match="does not exist"):
            session.generate(MORE, after=first)
    return turns


@pytest.mark.services("sglang-1.0.1", HTTP)
def test_a_dialogue_has_the_same_tokens_on_our_server(engine, ours, smollm):
    own = ours.http_url if engine.protocol == "sglang-http" else ours.address
    for real, turn in zip(dialogue(engine.address, smollm), dialogue(own, smollm), strict=True):
        (expected,), (sample,) = real.completions, turn.completions
        assert turn.usage.prompt_tokens == real.usage.prompt_tokens
        assert (sample.token_ids, sample.text) == (expected.token_ids, expected.text)
        logprobs = [each.logprob for each in expected.logprobs]
        assert [each.logprob for each in sample.logprobs] == pytest.approx(logprobs, abs=1e-3)


def streaming_dialogue(url):
    """Returns each turn's prompt and output, or its status if it is refused."""
    name = post(url, "/open_session", {"capacity_of_str_len": 0, "streaming": True}).ok()
    outcomes, sampling = [], {"temperature": 0, "max_new_tokens": 3}
    for place, params in enumerate(
        [
            {"offset": -1},
            {},
            {},
            {"offset": -1},
            {"offset": -3, "rid": f"{name}1"},
            {"offset": -4},
            {"offset": 2},
            {"drop_previous_output": True},
            {"replace": True},
            {"share_history": True},
        ]
    ):
        body = {"input_ids": [BOS, *PROMPT_IDS], "rid": f"{name}{place}"}
        body |= {"sampling_params": sampling, "session_params": {"id": name} | params}
        if (reply := post(url, "/generate", body)).status == 200:
            outcomes.append(
                (reply.json()["meta_info"]["prompt_tokens"], reply.json()["output_ids"])
            )
        else:
            outcomes.append(reply.status)
    assert post(url, "/close_session", {"session_id": name}).status == 200
    return outcomes


@pytest.mark.services(HTTP)
def test_a_streaming_session_and_its_forks_are_the_same_on_our_server(service, start_engine, ours):
    real = streaming_dialogue(start_engine(service, "--enable-streaming-session").address)
    assert real.count(400) == 5 and streaming_dialogue(ours.http_url) == real
