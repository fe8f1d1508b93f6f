"""Uploads and weight versions on the wire."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from sglang_scheduler import AdminClient
from sglang_scheduler.proto.admin import admin_pb2 as pb
from tests.support.fake_scheduler import WAIT_S, A, sample

MIB = 1 << 20


@pytest.mark.parametrize("joined", [None, "", "7", "default,step 1"])
def test_weight_versions_come_from_the_trailer(server, client, joined):
    trailers = [("other", "x")] + [("weight-versions", joined)] * (joined is not None)
    server.play(*sample([A]), lambda context: context.set_trailing_metadata(trailers))
    expected = joined.split(",") if joined else []
    assert client.generate([A]).weight_versions == expected
    with client.stream([A]) as events:
        assert events.result().weight_versions == expected


@pytest.fixture
def admin_and_messages():
    messages = []

    def update(pieces, _):
        messages.extend(map(pb.UpdateWeightsRequest.FromString, pieces))
        return b""

    def get(*_):
        yield pb.GetWeightResponse(spec={"name": "w"}).SerializeToString()
        yield from [pb.GetWeightResponse(data=bytes(MIB)).SerializeToString()] * 257

    def from_group(_, context):
        ended = threading.Event()
        if context.add_callback(ended.set):
            ended.wait(WAIT_S)

    methods = {
        "UpdateWeightsFromGroup": grpc.unary_unary_rpc_method_handler(from_group),
        "UpdateWeights": grpc.stream_unary_rpc_method_handler(update),
        "GetWeight": grpc.unary_stream_rpc_method_handler(get),
    }
    handler = grpc.method_handlers_generic_handler("sglang_ref_server.admin.v1.Admin", methods)
    server = grpc.server(ThreadPoolExecutor(1), handlers=[handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with AdminClient(f"127.0.0.1:{port}") as admin:
        yield admin, messages
    server.stop(None).wait()


def test_an_upload_is_safetensors_in_pieces_of_a_megabyte(admin_and_messages):
    np = pytest.importorskip("numpy")
    admin, messages = admin_and_messages
    large, small = np.arange(600_000, dtype="float32"), np.ones((2, 3), "float16")
    admin.update_weights({"large": large, "small": small})
    assert max(len(each.data) for each in messages) == MIB
    assert [each.is_last for each in messages] == [False] * (len(messages) - 1) + [True]
    data = b"".join(each.data for each in messages)
    end = 8 + int.from_bytes(data[:8], "little")
    assert json.loads(data[8:end]) == {
        "large": {"dtype": "F32", "shape": [600_000], "data_offsets": [0, 2_400_000]},
        "small": {"dtype": "F16", "shape": [2, 3], "data_offsets": [2_400_000, 2_400_012]},
    }
    assert data[end:] == large.tobytes() + small.tobytes()


def test_a_failed_broadcast_is_raised_as_itself_and_cancels_the_call(admin_and_messages):
    np = pytest.importorskip("numpy")
    admin, _ = admin_and_messages
    with pytest.raises(ZeroDivisionError):
        admin.update_weights_from_group({"w": np.ones(2)}, broadcast=lambda _: 1 / 0)
    admin.update_weights(b"", timeout_s=WAIT_S / 2)  # The server's one thread is free again.


def test_a_weight_may_be_larger_than_any_message(admin_and_messages):
    admin, _ = admin_and_messages
    assert len(admin.get_weight("w").data) == 257 * MIB
