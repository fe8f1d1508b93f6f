"""Whatever a server streams, the client gives a consistent result or one of its own errors."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_scheduler import (
    Completion,
    Delta,
    SchedulerClient,
    SchedulerError,
    ServerError,
)
from sglang_scheduler.text import Tokenizer
from tests.fuzz.replies import HTTP, SCHEMAS, streams
from tests.support.fake_http import FakeHttp
from tests.support.fake_scheduler import WAIT_S, zipped
from tests.support.vocabularies import BYTE_FALLBACK

pytestmark = pytest.mark.thorough

TOKENIZER = {
    "tokenizer.json": json.dumps(BYTE_FALLBACK),
    "chat_template.jinja": "{{ tools }}{{ messages[0].content }}",
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
OPTIONS = st.lists(
    st.sampled_from(
        [
            {"logprobs": True},
            {"top_logprobs": 2},
            {"prompt_logprobs": True},
            {"prompt_logprobs_from": 1},
            {"max_new_tokens": 0},
            {"decode": True},
            {"stop": ["a", " b", "c", "d", "é"], "decode": True},  # Too many for vLLM to match.
            {"token_ids_logprob": [4]},
            {"hidden_states": True},
            {"tools": [TOOL]},
            {"prompt": "a b"},
        ]
    ),
    max_size=3,
).map(lambda parts: {name: value for part in parts for name, value in part.items()})
FAILURES = [code for code in grpc.StatusCode if code.name not in ("OK", "DEADLINE_EXCEEDED")]


class Player(grpc.GenericRpcHandler):
    """Answers Generate, of any service, with `messages` and then `code`."""

    messages, code = (), None

    def service(self, call):
        messages, code = self.messages, self.code

        def play(_, context):
            yield from messages
            if code is not None:
                context.abort(code, "scripted")

        is_generate = call.method.endswith(("/Generate", "/GenerateStream"))
        return grpc.unary_stream_rpc_method_handler(play) if is_generate else None

    def over_http(self, exchange):
        """A failure is a status, or a connection that breaks once the stream has begun."""
        messages, code = self.messages, self.code
        if not exchange.body["stream"]:
            return exchange.reply(b"".join(messages[-1:]), 500 if code else 200)
        exchange.begin_stream()
        for message in messages:
            exchange.event(message)
        exchange.close_connection = code is not None
        if code is None:
            exchange.write(b"")


@pytest.fixture(scope="module")
def stage():
    player, tokenizer = Player(), Tokenizer.from_archive(zipped(TOKENIZER))
    server = grpc.server(ThreadPoolExecutor(4), handlers=[player])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: server.stop(None).wait())
        web = stack.enter_context(FakeHttp({"/generate": player.over_http}))
        clients = {
            name: SchedulerClient(target, protocol=name, tokenizer=tokenizer, max_retries=0)
            for name, target in (dict.fromkeys(SCHEMAS, address) | {HTTP: web.url}).items()
        }
        yield player, {name: stack.enter_context(each) for name, each in clients.items()}


def call(client, options, events):
    """Unstreamed if `events` is None."""
    is_chat, options = "tools" in options, dict(options)
    prompt = options.pop("prompt", [3, 4, 5])
    prompt = [{"role": "user", "content": "a"}] if is_chat else prompt
    if events is None:
        return (client.chat if is_chat else client.generate)(prompt, **options)
    with (client.stream_chat if is_chat else client.stream)(prompt, **options) as stream:
        events.extend(stream)
        return stream.result()


def check(result, options, events):
    assert [each.index for each in result.completions] == list(range(options["n"]))
    assert result.usage.completion_tokens == sum(len(c.token_ids) for c in result.completions)
    json.loads(result.to_json(), parse_constant=pytest.fail)
    for sample in result.completions:
        if options.get("logprobs"):
            assert [each.token_id for each in sample.logprobs] == sample.token_ids
        if events is not None:
            own = [event for event in events if event.index == sample.index]
            deltas = [event for event in own if isinstance(event, Delta)]
            assert [i for delta in deltas for i in delta.token_ids] == sample.token_ids
            assert "".join(delta.text or "" for delta in deltas) == (sample.text or "")
            assert not any(isinstance(event, Completion) for event in own[:-1])


@pytest.mark.parametrize("protocol", [*SCHEMAS, HTTP])
@settings(max_examples=40)
@given(
    data=st.data(),
    n=st.integers(1, 2),
    options=OPTIONS,
    streamed=st.booleans(),
    code=st.none() | st.none() | st.sampled_from(FAILURES),
)
def test_any_stream_ends_in_a_result_or_our_error(
    stage, protocol, data, n, options, streamed, code
):
    player, clients = stage
    player.messages, player.code = data.draw(streams(protocol, n)), code
    options, events = options | {"n": n, "timeout_s": WAIT_S}, [] if streamed else None
    try:
        result = call(clients[protocol], options, events)
    except SchedulerError as error:
        assert not (isinstance(error, ServerError) and "Deadline" in error.message)
        if partial := getattr(error, "partial", None):
            check(partial, options, events)
    else:
        check(result, options, events)
        assert all(sample.finish_reason is not None for sample in result.completions)
        if streamed:
            assert sum(isinstance(event, Completion) for event in events) == n
