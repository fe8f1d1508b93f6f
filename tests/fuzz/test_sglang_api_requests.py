"""On sglang-api-v1, each prompt ends with a valid frame or a refusal that names a field."""

import collections
import contextlib
import re

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ref_server.engine.events import NO_TOKEN_LEFT
from tests.fuzz.messages import CONTEXT, GRAMMAR, TOKEN, VALID, VOCAB_SIZE, WORD, spoil
from tests.support.servers import eventually
from tests.support.sglang_api import batch, many, pb, request, served

pytestmark = pytest.mark.thorough

IDS = st.lists(TOKEN, min_size=1, max_size=20)
CONSTRAINTS = {name: VALID[name] for name in ("regex", "json_schema", "structural_tag")} | {
    "ebnf": GRAMMAR,
    "choice": st.lists(WORD, min_size=1, max_size=3),
}
_SAME = """temperature min_p frequency_penalty presence_penalty repetition_penalty max_new_tokens
    min_new_tokens stream_interval ignore_eos no_stop_trim skip_special_tokens stream return_logprob
    logprob_start_len top_logprobs_num require_reasoning"""
OPTIONS = {name: VALID[name] for name in _SAME.split()} | {
    "stop": VALID["stop"].map(lambda stops: many(*stops)),
    "stop_token_ids": IDS.map(lambda ids: {"items": ids}),
    "token_ids_logprob": IDS.map(lambda ids: {"ids": ids}),
    "return_text_in_logprobs": st.just(True),
}
PROMPTS = st.one_of(
    IDS.map(lambda ids: {"input_ids": {"ids": ids}}),
    WORD.map(lambda text: {"text": text}),
    st.lists(IDS, min_size=1, max_size=3).map(lambda prompts: batch(*prompts)),
    st.lists(WORD, min_size=1, max_size=3).map(lambda texts: {"text": many(*texts)}),
)
SERVERS = [
    pytest.param({}, id="sim"),
    pytest.param({"exact_quirks": True, "incremental_streaming_output": True}, id="sim-exact"),
    pytest.param({"model": "tiny", "threads": 1}, id="tiny", marks=pytest.mark.slow),
]


@pytest.fixture(params=SERVERS)
def server(request):
    flags = {"context_length": CONTEXT + 6, "max_total_tokens": 128, "page_size": 4}
    with served(**flags | request.param) as server:
        server.accepted = accepted = collections.Counter()
        yield server
    assert accepted[True] >= accepted.total() / 5, "too few requests got past the checks"


def spoiled(draw, message):
    for _ in range(draw(st.integers(0, 2))):
        has_params = isinstance(message, pb.GenerateRequest) and draw(st.booleans())
        spoil(draw, message.sampling_params.one if has_params else message)
    return message


@st.composite
def generate_requests(draw):
    names = draw(st.lists(st.sampled_from(sorted(OPTIONS)), max_size=8, unique=True))
    names += draw(st.lists(st.sampled_from(sorted(CONSTRAINTS)), max_size=1))
    fields = {name: draw((OPTIONS | CONSTRAINTS)[name]) for name in names}
    return spoiled(draw, request(None, **draw(PROMPTS), **fields))


@st.composite
def score_requests(draw):
    message = pb.OpenAiScoreRequest(
        query={"text": draw(WORD)},
        items={"texts": {"items": draw(st.lists(WORD, max_size=3))}},
        label_token_ids={"one": {"ids": draw(IDS)}},
        apply_softmax=draw(st.booleans()),
    )
    return spoiled(draw, message)


def check_refusal(message, text):
    field = re.match(r"\w+(?=[^:]*: )", text)
    assert (field and field[0] in message.DESCRIPTOR.fields_by_name) or NO_TOKEN_LEFT in text, text


def check_frames(server, message, index, frames):
    is_incremental, ids, text = server.deployment.config.incremental_streaming_output, [], ""
    assert message.stream or len(frames) == 1
    for frame in frames:
        new, meta = frame.output_ids.ids[:], frame.meta_info
        assert is_incremental or (new[: len(ids)] == ids and frame.text.startswith(text))
        ids, text = (ids + new, text + frame.text) if is_incremental else (new, frame.text)
        assert meta.completion_tokens == len(ids) and meta.cached_tokens <= meta.prompt_tokens
        assert meta.HasField("finish_reason") == (frame is frames[-1])
        entries = meta.output_token_logprobs.entries
        assert all(entry.logprob <= 1e-5 for entry in entries)  # And not NaN.
        assert not (entries and ids) or [entry.token_id for entry in entries] == new
    assert all(0 <= each < VOCAB_SIZE for each in ids)
    lists = message.sampling_params
    params = lists.many.items[index] if lists.HasField("many") else lists.one
    room = CONTEXT + 6 - meta.prompt_tokens
    most = params.max_new_tokens if params.HasField("max_new_tokens") else room
    assert len(ids) == most if meta.finish_reason.HasField("length") else len(ids) <= most


def check_idle(server, is_accepted):
    server.accepted[is_accepted] += 1
    eventually(lambda: not ((s := server.admin.state()).used_pages or s.running or s.waiting), 10)


@settings(max_examples=30)
@given(message=generate_requests())
def test_generate(server, message):
    call, by_index = server.stub.Generate(message, timeout=60), collections.defaultdict(list)
    with contextlib.suppress(grpc.RpcError):
        for item in call:
            body = getattr(item, item.WhichOneof("item"))
            by_index[body.index].append(body)
    if call.code() is not grpc.StatusCode.OK:
        assert call.code() is grpc.StatusCode.INVALID_ARGUMENT, call.details()
        check_refusal(message, call.details())
        return check_idle(server, False)
    count = max(len(message.text.many.items), len(message.input_ids.many.items), 1)
    assert sorted(by_index) == list(range(count))
    is_accepted = False
    for index, bodies in by_index.items():
        if isinstance(last := bodies[-1], pb.GenerateStreamError):
            assert last.error.code == 400
            check_refusal(message, last.error.message)
        else:
            check_frames(server, message, index, bodies)
            is_accepted = True
    check_idle(server, is_accepted)


@settings(max_examples=10)
@given(message=score_requests())
def test_score(server, message):
    call = server.stub.OpenAiScore.future(message, timeout=60)
    if is_accepted := call.code() is grpc.StatusCode.OK:
        rows = call.result().scores.matrix.values
        assert all(row.items and all(0 <= each <= 1.00001 for each in row.items) for row in rows)
    else:
        assert call.code() is grpc.StatusCode.INVALID_ARGUMENT, call.details()
        check_refusal(message, call.details())
    check_idle(server, is_accepted)
