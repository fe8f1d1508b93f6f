"""Streams that fall behind a quick engine get the messages that they would get in step with it."""

import grpc
import pytest

from sglang_scheduler import AdminClient
from tests.support.servers import serve
from tests.support.upstream import completes, connect, pb, request

GENERATE = "/sglang.grpc.scheduler.SglangScheduler/Generate"
STREAMS, SAMPLES, TOKENS = 8, 2, 130  # A count above 127 takes a second byte.


@pytest.fixture(scope="module")
def server():
    with serve("sim", enable_admin=True) as served:
        yield served


def test_each_token_has_a_chunk_with_protobufs_own_bytes(server):
    fields = {"stream": True, "ignore_eos": True, "temperature": 1, "n": SAMPLES}
    messages = [request([7, at], max_new_tokens=TOKENS, **fields) for at in range(STREAMS)]
    with grpc.insecure_channel(server.address) as channel, AdminClient(server.address) as admin:
        admin.reset()
        calls = [channel.unary_stream(GENERATE)(each.SerializeToString()) for each in messages]
        streams = [list(call) for call in calls]
        entries = admin.journal.wait_for(STREAMS)
    assert [entry.output_tokens for entry in entries] == [SAMPLES * TOKENS] * STREAMS
    for message, stream in zip(messages, streams, strict=True):
        responses = list(map(pb.GenerateResponse.FromString, stream))
        chunks = [pair for pair in zip(responses, stream, strict=True) if pair[0].HasField("chunk")]
        assert len(completes(responses)) == SAMPLES
        for complete in completes(responses):
            same = {"index": complete.index, "prompt_tokens": 2}
            assert [data for each, data in chunks if each.chunk.index == complete.index] == [
                pb.GenerateResponse(
                    request_id=message.request_id,
                    chunk={"token_ids": [token_id], "completion_tokens": count, **same},
                ).SerializeToString()
                for count, token_id in enumerate(complete.output_ids, 1)
            ]


def test_a_crowd_leaves_room_for_other_calls_and_for_its_own_abort(server):
    fields = {"ignore_eos": True, "stream": True, "stream_interval": 500}
    crowd = [request(max_new_tokens=30_000, **fields) for _ in range(2 * STREAMS)]
    with connect(server.address) as stub:
        calls = [stub.Generate(each) for each in crowd]
        assert all(map(next, calls))
        (other,) = completes(stub.Generate(request(max_new_tokens=3, ignore_eos=True)))
        assert len(other.output_ids) == 3
        for message, call in zip(crowd, calls, strict=True):
            assert stub.Abort(pb.AbortRequest(request_id=message.request_id)).success
            assert [each.finish_reason for each in completes(list(call))] == ["abort"]
