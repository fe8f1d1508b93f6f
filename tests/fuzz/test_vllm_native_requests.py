"""Any request to vLLM's own services gets a valid answer, or a refusal that names a field."""

import collections
import re

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ref_server.engine.events import NO_TOKEN_LEFT
from tests.fuzz.messages import CONTEXT, TOKEN, VALID, VOCAB_SIZE, WORD, spoil
from tests.support.servers import eventually
from tests.support.vllm_native import ids_of, pb, request, served

pytestmark = pytest.mark.thorough

SHARED = """temperature top_k min_p frequency_penalty presence_penalty repetition_penalty seed
    max_new_tokens min_new_tokens stop_token_ids ignore_eos skip_special_tokens"""
SWITCHES = "output_logprobs prompt_logprobs prompt_token_ids include_stop_strings"
TOKENS = st.lists(TOKEN, min_size=1, max_size=4)
FIELDS = {
    **{name: VALID[name] for name in SHARED.split()},
    **dict.fromkeys(SWITCHES.split(), st.just(True)),
    "prompt": TOKENS | TOKENS.map(lambda few: few * 9) | WORD,
    "stop_strings": VALID["stop"],
    "stream_interval": st.integers(1, 4),
    "allowed_token_ids": TOKENS,
    "bad_words_token_ids": TOKENS.map(lambda ids: [{"ids": ids}]),
    "structured_output": st.one_of(
        VALID[valid].map(lambda text, name=name: {name: text})
        for name, valid in (("regex",) * 2, ("grammar",) * 2, ("json", "json_schema"))
    ),
}
REFUSALS = ("INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION")
SERVERS = [("sim", False), ("sim", True), pytest.param(("tiny", False), marks=pytest.mark.slow)]


@pytest.fixture(params=SERVERS, ids=str)
def worker(request):
    model, is_exact = request.param
    flags = {"context_length": CONTEXT, "max_total_tokens": 128, "page_size": 4}
    with served(model, exact_quirks=is_exact, enable_admin=True, **flags) as worker:
        worker.is_exact, worker.accepted = is_exact, collections.Counter()
        yield worker
    assert worker.accepted[True] >= worker.accepted.total() / 5, "too few got past the checks"


@st.composite
def requests(draw):
    names = draw(st.lists(st.sampled_from(list(FIELDS)), max_size=8, unique=True))
    message = request(**{name: draw(FIELDS[name]) for name in names})
    for _ in range(draw(st.integers(0, 2))):
        spoil(draw, message)
    return message


def check_refusal(worker, message, error):
    text, kind = error.details(), message.DESCRIPTOR
    if worker.is_exact and error.code() is grpc.StatusCode.UNAVAILABLE:
        assert text.startswith("the real engine dies"), text
        return
    field = re.match(r"\w+(?=[^:]*: )", text)
    is_named = field and field[0] in {*kind.fields_by_name, *kind.oneofs_by_name}
    assert error.code().name in REFUSALS and (is_named or NO_TOKEN_LEFT in text), text


def check_replies(message, replies):
    wanted, prompt, info = message.response, replies[0].prompt_info, replies[-1].outputs.finish_info
    outputs, count = [each.outputs for each in replies], info.num_output_tokens
    assert sum(each.HasField("finish_info") for each in outputs) == 1
    assert sum(each.num_tokens for each in outputs) == count
    assert len(ids_of(replies)) == count * wanted.output_token_ids
    assert all(each < VOCAB_SIZE for each in ids_of(replies))
    for part, size in (
        *((each, each.num_tokens * wanted.output_logprobs) for each in outputs),
        (
            prompt,
            prompt.num_prompt_tokens * (wanted.prompt_logprobs and prompt.num_prompt_tokens > 1),
        ),
    ):
        assert len(part.logprobs) == len(part.ranks) == len(part.candidate_tokens) == size
        assert all(each <= 1e-5 for each in part.logprobs)  # And not NaN.
    assert all(1 <= rank <= VOCAB_SIZE for each in outputs for rank in each.ranks)
    most = min(message.stopping.max_new_tokens or CONTEXT, CONTEXT - prompt.num_prompt_tokens)
    assert info.finish_reason in (info.STOP, info.LENGTH)
    assert count == most if info.finish_reason == info.LENGTH else count <= most
    assert [(each.start, each.end) for each in info.weight_versions.spans] == [(0, count)]


@settings(max_examples=50)
@given(message=requests(), stream=st.booleans())
def test_generate(worker, message, stream):
    try:
        replies = list(worker.streamed(message)) if stream else [worker.whole(message)]
    except grpc.RpcError as error:
        worker.accepted[False] += 1
        check_refusal(worker, message, error)
    else:
        worker.accepted[True] += 1
        check_replies(message, replies)
    load = worker.server.worker.load
    eventually(lambda: not (load().engine.used_tokens or load().running or load().waiting), 10)


@settings(max_examples=20)
@given(data=st.data())
def test_control(worker, data):
    name = data.draw(st.sampled_from(["Abort", "PauseGeneration", "Sleep", "WakeUp"]))
    spoil(data.draw, message := getattr(pb, f"{name}Request")())
    try:
        worker.channel.unary_unary(f"/vllm.Control/{name}")(message.SerializeToString(), timeout=60)
    except grpc.RpcError as error:
        check_refusal(worker, message, error)
    worker.control.WakeUp()
    assert worker.generate(max_new_tokens=1).outputs.num_tokens == 1
