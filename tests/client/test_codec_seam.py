"""A protocol costs one dialect and one codec, even one that has nothing in common with ours.

The made-up service here speaks JSON, takes text and answers with text.
"""

import dataclasses
import inspect
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from sglang_scheduler import ServerError, UnsupportedError
from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler._wire import dialects, registry
from sglang_scheduler._wire.codec import Codec
from sglang_scheduler._wire.rpc import Rpc, StreamRpc
from sglang_scheduler.info import CacheCleared, KvBatch
from sglang_scheduler.text import Tokenizer
from tests.support.fake_scheduler import WAIT_S
from tests.support.vocabularies import UNIGRAM, as_json

MUSE = dialects.Dialect(
    name="muse", service="poetry.Muse", takes_ids=False, takes_text=True, lacks=("seed",)
)
WAIT = object()  # At this step the server waits until the client cancels the call.


class MuseCodec(Codec):
    def sends_text(self, request):
        return True

    def generate(self, request, prompt, token_text):
        def read(data):
            verse = json.loads(data)
            if "cough" in verse:
                return None
            finish = Finish(verse["fin"]) if "fin" in verse else None
            return Update(verse.get("voice", 0), [], [], 3, 0, None, finish, verse["words"])

        def explain(error):
            return UnsupportedError("no muse") if error.code.name == "UNIMPLEMENTED" else error

        wish = {"opening": prompt, "voices": request.n, "taboos": request.stop}
        return StreamRpc("/poetry.Muse/Recite", json.dumps(wish).encode(), read, explain)

    def embed(self, prompt, segments=()):
        payload = json.dumps(prompt).encode()
        return Rpc("/poetry.Muse/Scan", payload, lambda replies: json.loads(replies[0]))

    def kv_events(self, after):
        def read(data):
            number = json.loads(data)
            return None if number is None else KvBatch(number, 0.0, [CacheCleared()], False)

        return StreamRpc("/poetry.Muse/Forget", json.dumps(after).encode(), read)


class MuseServer(grpc.GenericRpcHandler):
    """Plays `scripts[method]`, and notes every path that is called, served or not."""

    def __init__(self):
        self.scripts, self.paths, self.requests = {}, [], []
        self.ended = threading.Event()

    def service(self, handler_call_details):
        self.paths.append(path := handler_call_details.method)
        if (script := self.scripts.get(path.removeprefix("/poetry.Muse/"))) is None:
            return None

        def play(request, context):
            self.requests.append(request)
            context.add_callback(self.ended.set)
            for step in script:
                if step is WAIT:
                    self.ended.wait(2 * WAIT_S)
                elif isinstance(step, grpc.StatusCode):
                    context.abort(step, "the muse has left")
                else:
                    yield json.dumps(step).encode()

        return grpc.unary_stream_rpc_method_handler(play, json.loads)


@pytest.fixture
def muse():
    muse = MuseServer()
    server = grpc.server(ThreadPoolExecutor(4), handlers=[muse])
    muse.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield muse
    server.stop(None).wait()


@pytest.fixture
def plug_in(monkeypatch, connect, muse):
    def plug_in(tokenizer=None, **changes):
        monkeypatch.setitem(dialects.DIALECTS, "muse", dataclasses.replace(MUSE, **changes))
        monkeypatch.setitem(registry.CODECS, "poetry.Muse", MuseCodec)
        return connect(muse.address, protocol="muse", tokenizer=tokenizer)

    return plug_in


def verses(*words, fin="length"):
    return [*({"words": each} for each in words), {"words": "", "fin": fin}]


def tokenizer_with_template():
    config = {"chat_template": "{{ messages[0].content }}."}
    files = {"tokenizer.json": as_json(UNIGRAM), "tokenizer_config.json": json.dumps(config)}
    return Tokenizer("a test", {name: text.encode() for name, text in files.items()})


def drain(client, events, into):
    if not inspect.isasyncgen(events):
        into.extend(events)
        return

    async def read():
        async for each in events:
            into.append(each)

    client._loop.run_until_complete(read())


def test_text_goes_in_and_comes_out_with_no_tokenizer(plug_in, muse):
    muse.scripts["Recite"] = [
        {"words": " are"},
        {"cough": True},
        {"voice": 1, "words": " fade", "fin": "stop"},
        {"words": " réd", "fin": "length"},
    ]
    client = plug_in()
    with client.stream("Roses", n=2) as stream:
        events = [(type(each).__name__, each.index, each.text) for each in stream]
    assert events == [
        ("Delta", 0, " are"),
        ("Delta", 1, " fade"),
        ("Completion", 1, " fade"),
        ("Delta", 0, " réd"),
        ("Completion", 0, " are réd"),
    ]
    result = client.generate("Roses", n=2)
    assert result.completions == stream.result().completions
    assert [each.finish_reason for each in result.completions] == ["length", "stop"]
    assert result.usage.prompt_tokens == 3
    assert muse.requests == [{"opening": "Roses", "voices": 2, "taboos": []}] * 2
    assert set(muse.paths) == {"/poetry.Muse/Recite"}
    assert client.generate("Roses", n=2, decode=False).completions[0].text is None


def test_a_text_is_embedded_as_text(plug_in, muse):
    muse.scripts["Scan"] = [[0.5, 0.25]]
    assert plug_in().embed("Roses") == [0.5, 0.25]
    assert muse.requests == ["Roses"]


def test_text_is_tokenized_only_for_a_protocol_that_needs_ids(plug_in, muse):
    muse.scripts["Recite"], tokenizer = verses("ok"), tokenizer_with_template()
    plug_in(tokenizer, takes_ids=True).generate("ab")
    plug_in(tokenizer, takes_ids=True).generate([7, 8])
    result = plug_in(tokenizer, takes_ids=True, takes_text=False).generate("ab")
    assert [each["opening"] for each in muse.requests] == ["ab", [7, 8], tokenizer.encode("ab")]
    assert result.completions[0].text == "ok"


@pytest.mark.parametrize("takes_ids", [False, True])
def test_a_chat_is_rendered_here_and_the_servers_text_is_parsed(plug_in, muse, takes_ids):
    muse.scripts["Recite"] = verses("<thi", "nk>hm</think>", "Violets")
    tokenizer = tokenizer_with_template()
    result = plug_in(tokenizer, takes_ids=takes_ids).chat([{"role": "user", "content": "Roses"}])
    assert (result.completions[0].reasoning, result.completions[0].text) == ("hm", "Violets")
    assert muse.requests[0]["opening"] == (tokenizer.encode("Roses.") if takes_ids else "Roses.")


def test_no_delta_shows_part_of_a_stop_string_in_the_servers_text(plug_in, muse):
    muse.scripts["Recite"] = verses("are b", "right and b", "lue", fin="stop")
    with plug_in().stream("Roses", stop="blue") as stream:
        assert [each.text for each in stream] == ["are ", "bright and ", "are bright and "]
    assert muse.requests[0]["taboos"] == ["blue"]
    muse.scripts["Recite"] = verses("are b")
    assert plug_in().generate("Roses", stop="blue").completions[0].text == "are b"


@pytest.mark.parametrize(("no_stop_trim", "text"), [(False, "are "), (True, "are blue")])
def test_the_client_stops_on_text_for_a_server_that_cannot(plug_in, muse, no_stop_trim, text):
    muse.scripts["Recite"] = [{"words": "are bl"}, {"words": "ue, and"}, WAIT]
    result = plug_in(max_stops=0).generate("Roses", stop="blue", no_stop_trim=no_stop_trim)
    (sample,) = result.completions
    assert (sample.text, sample.finish_reason, sample.matched_stop) == (text, "stop", "blue")
    assert muse.requests[0]["taboos"] == []
    assert muse.ended.wait(WAIT_S)


def test_a_failure_keeps_the_text_so_far_and_the_codec_may_explain_it(plug_in, muse):
    client = plug_in()
    with pytest.raises(UnsupportedError, match="no muse"):
        client.generate("Roses")
    muse.scripts["Recite"] = [{"words": " are"}, grpc.StatusCode.INTERNAL]
    with pytest.raises(ServerError, match="the muse has left") as caught:
        client.generate("Roses")
    assert caught.value.partial.completions[0].text == " are"


def test_any_streaming_call_is_data(plug_in, muse):
    muse.scripts["Forget"] = [5, None, 6, grpc.StatusCode.DATA_LOSS]
    client, batches = plug_in(), []
    with pytest.raises(ServerError, match="DATA_LOSS"):
        drain(client, client.kv_events(after=4), batches)
    assert [each.sequence_number for each in batches] == [5, 6]
    assert muse.requests == [4]


@pytest.mark.parametrize(
    ("named", "call"),
    [
        ("a prompt of token ids", lambda client: client.generate([1, 2])),
        ("a prompt of token ids", lambda client: client.embed([1, 2])),
        ("seed", lambda client: client.generate("Roses", seed=0)),
        ("request_fields", lambda client: client.generate("Roses", request_fields={"x": 1})),
        ("abort", lambda client: client.abort("id")),
        ("health", lambda client: client.health()),
        ("model_info", lambda client: client.model_info()),
        ("server_info", lambda client: client.server_info()),
        ("loads", lambda client: client.loads()),
        ("flush_cache", lambda client: client.flush_cache()),
        ("start_profile", lambda client: client.start_profile()),
        ("stop_profile", lambda client: client.stop_profile()),
        ("load_lora", lambda client: client.load_lora("id", "path")),
        ("unload_lora", lambda client: client.unload_lora("id")),
        ("list_loras", lambda client: client.list_loras()),
    ],
)
def test_what_the_protocol_lacks_is_refused_by_name(plug_in, muse, named, call):
    with pytest.raises(UnsupportedError, match=f"the protocol muse cannot honour {named}"):
        call(plug_in())
    assert muse.paths == []
