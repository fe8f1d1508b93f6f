"""Odd arguments and odd replies raise the errors that the manual lists, and no others."""

import functools
from pathlib import Path

import pytest
from google.protobuf.struct_pb2 import Value

from sglang_scheduler import AdminClient, ProtocolError, SchedulerClient, SchedulerError
from sglang_scheduler.options import ChatOptions
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.script import Rule
from sglang_scheduler.text import StopMatcher
from tests.support.fake_scheduler import A, complete, input_logprobs, sample

HALF = "\ud800"
HELLO = [{"role": "user", "content": "a"}]


def nested(depth, wrap=lambda value: {"a": value}):
    return functools.reduce(lambda value, _: wrap(value), range(depth), 1)


LOOP = {}
LOOP["a"] = LOOP
ODD = [10**400, HALF, nested(3000), nested(3000, lambda value: [value]), LOOP]
ODD += [wrap(each) for each in ODD for wrap in (lambda v: [v], lambda v: [[v]], lambda v: {"a": v})]


class Frame:
    """A loop over this gives the names of its columns, as one over a pandas DataFrame does."""

    def __init__(self, *columns):
        self.columns = columns

    def __iter__(self):
        return iter(self.columns)


def test_no_argument_raises_an_undocumented_error(server, gpt2):
    server.play(*sample([A]))
    with SchedulerClient(server.address, tokenizer=gpt2) as c, AdminClient(server.address) as admin:
        calls = [c.generate, c.chat, c.embed, c.detokenize, c.abort, admin.pause, admin.script]
        calls += [lambda v: c.flush_cache(wait_s=v), lambda v: c.health(timeout_s=v)]
        calls += [lambda v: Rule(text=v), lambda v: admin.set_state(step_delay_s=v)]
        calls += [
            lambda v: c.generate([A], request_fields={"mm_inputs": {"processed_features": v}})
        ]
        calls += [lambda v: c.chat(HELLO, tools=[{"name": "f", "parameters": v}], tool_choice="f")]
        calls += [lambda v, k=k: c.chat(HELLO, **{k: v}) for k in ChatOptions.__optional_keys__]
        calls += [
            lambda v: c.load_lora("a", "b", pinned=v),
            lambda v: c.start_profile(with_stack=v),
        ]
        calls += [gpt2.encode, gpt2.from_archive, lambda v: StopMatcher([v, 1])]
        for call in calls:
            for value in ODD:
                with pytest.raises((TypeError, ValueError, SchedulerError)):
                    call(value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"custom_params": nested(34)}, "custom_params is nested too deeply"),
        ({"json_schema": nested(30_000)}, "json_schema is nested too deeply"),
        ({"temperature": 10**400}, "temperature must be"),
        ({"input_embeds": [[10**400]]}, "input_embeds holds"),
        ({"stop": HALF}, "stop holds half of a surrogate pair"),
        ({"prompt": HALF}, "prompt holds half of a surrogate pair"),
        ({"n": 65_537}, "n must be from 1 to 65536"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_extreme_value_is_refused_by_name(client, options, message):
    with pytest.raises(ValueError, match=message):
        client.generate(**{"prompt": [A], **options})


def test_the_deepest_custom_params_that_protobuf_reads_arrive(server, client):
    server.play(*sample([A]))
    for params in (nested(33), {"a": nested(48, lambda value: [value])}):
        client.generate([A], custom_params=params)
        assert "a" in server.requests()[-1].sampling_params.custom_params


def test_a_missing_file_is_an_os_error(client, tmp_path):
    with pytest.raises(FileNotFoundError):
        client.generate([A], images=[Path(tmp_path, "absent.png")])


@pytest.mark.parametrize("given", [Frame("prompt"), Frame(0, 1), {"prompt": "a"}, b"ab"])
def test_a_table_or_a_mapping_is_not_taken_for_a_list(server, client, given):
    rerank = functools.partial(client.rerank, "query")
    for call in (client.generate_many, client.generate, client.embed, rerank):
        with pytest.raises(TypeError, match=r"must be a (list|sequence)"):
            call(given)
    assert server.calls == []


def test_one_name_is_not_taken_for_a_list_of_letters(client):
    with pytest.raises(TypeError, match="include must be a list"):
        client.loads(include="core")
    with pytest.raises(TypeError, match="activities must be a list"):
        client.start_profile(activities="CPU")


def test_deep_json_in_a_reply_is_a_protocol_error(server, client):
    server.scripts["GetModelInfo"] = [pb.GetModelInfoResponse(id2label_json="[" * 100_000)]
    with pytest.raises(ProtocolError, match="invalid JSON"):
        client.model_info()


def test_a_setting_without_a_value_reads_as_none(server, client):
    reply = pb.GetServerInfoResponse()
    reply.server_args.fields["unset"].CopyFrom(Value())
    server.scripts["GetServerInfo"] = [reply]
    assert client.server_info().server_args == {"unset": None}


def test_a_score_without_the_likeliest_token_is_a_protocol_error(server, client):
    server.play(complete([], input_logprobs=input_logprobs([A, A], top=[{}, {}])))
    with pytest.raises(ProtocolError, match="likeliest"):
        client.score([A], [A])
