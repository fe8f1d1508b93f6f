"""The rows of the limits page on updates, adapters and groups, at each limit and just past it."""

import contextlib
import http.server
import json
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from grpc import StatusCode

from sglang_ref_server.model import lora_patterns
from sglang_ref_server.model.updates.hot_swap import HotSwapper
from sglang_ref_server.worker import limits
from tests.support.training import as_bytes, pb, pieces, worker

NORM, UP = "model.norm.weight", "model.layers.0.mlp.up_proj"
MIB = 1 << 20


@pytest.fixture(scope="module")
def own():
    with worker(allow_remote_weights=True) as own:
        own.shapes = own.server.deployment.capabilities.weights.shapes
        own.norm = as_bytes({NORM: torch.ones(own.shapes[NORM])})
        yield own


def problem(method, message):
    call = method.future(message)
    return "" if call.code() is StatusCode.OK else call.details()


def safetensors(header, data=b"", size=0):
    text = json.dumps(header).encode().ljust(size)
    return len(text).to_bytes(8, "little") + text + data


def header_of(sizes):
    header, end = {}, 0
    for number, size in enumerate(sizes):
        shape = [size // MIB, MIB] if size >= MIB else [size]
        header[str(number)] = {
            "dtype": "F8_E5M2",
            "shape": shape,
            "data_offsets": [end, end + size],
        }
        end += size
    return header


def load_adapter(own, data, **fields):
    fields = {"name": "a", "config_json": '{"peft_type": "LORA", "r": 1}'} | fields
    message = pb.LoadAdapterRequest(data=data, is_last=True, **fields)
    return problem(own.admin.LoadAdapter, iter([message]))


def adapter_of(own):
    outputs, inputs = own.shapes[f"{UP}.weight"]
    halves = {"A": torch.ones(1, inputs), "B": torch.ones(outputs, 1)}
    return as_bytes({f"{UP}.lora_{half}.weight": tensor for half, tensor in halves.items()})


def test_a_version(own):
    for size, expected in [(128, ""), (129, "version")]:
        renaming = pb.SetWeightVersionRequest(version="v" * size)
        assert problem(own.admin.SetWeightVersion, renaming).partition(":")[0] == expected
        upload = pieces(own.norm, "v" * size)
        assert problem(own.admin.UpdateWeights, upload).partition(":")[0] == expected


def test_a_header(own):
    (size,) = own.shapes[NORM]
    header = {NORM: {"dtype": "F32", "shape": [size], "data_offsets": [0, 4 * size]}}
    at, past = (safetensors(header, bytes(4 * size), 16 * MIB + extra) for extra in (0, 1))
    assert problem(own.admin.UpdateWeights, pieces(at, size=MIB)) == ""
    assert "header is over" in problem(own.admin.UpdateWeights, pieces(past[:99]))


def test_an_adapters_name_and_settings(own):
    data, settings = adapter_of(own), '{"peft_type": "LORA", "r": 1}'
    assert load_adapter(own, data, name="a" * 1024, config_json=settings.ljust(4 * MIB)) == ""
    assert load_adapter(own, data, name="a" * 1025).startswith("name: ")
    assert load_adapter(own, data, config_json=settings.ljust(4 * MIB + 1)).startswith("config_j")


def test_an_adapters_patterns(own, monkeypatch):
    def load(**patterns):
        settings = json.dumps({"peft_type": "LORA", "r": 1, **patterns})
        return load_adapter(own, adapter_of(own), config_json=settings)

    assert load(rank_pattern={r"(\w+\.)*up_proj": 1}, target_modules=".*proj") == ""
    assert "must map patterns" in load(rank_pattern={"(": 1})
    monkeypatch.setattr(lora_patterns, "_MOST_SECONDS", 0.05)
    slow = "((.*)*)*!"
    assert "rank_pattern has a pattern that takes over" in load(rank_pattern={slow: 1})
    assert "target_modules has a pattern that takes over" in load(target_modules=slow)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[4096 * MIB], [1] * 32_768], ids=["bytes", "tensors"])
def test_an_adapters_size_is_judged_by_its_header(own, sizes, monkeypatch):
    monkeypatch.setattr("sglang_ref_server.checkpoint.safetensors_stream.require_room", int)
    assert "cut short" in load_adapter(own, safetensors(header_of(sizes)))
    assert "at most" in load_adapter(own, safetensors(header_of([*sizes, 1])))


@contextlib.contextmanager
def host(reply):
    """Serves each request with `reply(path, write)`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(OSError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                reply(self.path, self.wfile.write)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def fetch(own, urls):
    return problem(own.admin.UpdateWeightsFromUrls, pb.UpdateWeightsFromUrlsRequest(urls=urls))


def test_the_number_of_urls(own):
    with host(lambda _, write: write(own.norm)) as url:
        assert "sent twice" in fetch(own, [url] * 32_768)
        assert "32768" in fetch(own, [url] * 32_769)


def test_the_time_of_a_url(own, monkeypatch):
    def trickle(path, write):
        write(own.norm)
        while path == "/endless":
            write(safetensors({}))
            time.sleep(0.01)

    with host(trickle) as url:
        assert fetch(own, [url]) == ""
        monkeypatch.setattr(limits, "WEIGHTS_FETCH_SECONDS", 0.05)
        assert "took over" in fetch(own, [f"{url}/endless"])


@pytest.mark.slow
def test_groups_and_their_tensors(own, monkeypatch):
    def nothing(*_):
        pass

    group = SimpleNamespace(expect=nothing, receive=nothing, close=nothing)
    monkeypatch.setattr(HotSwapper, "join", lambda *_: group)
    place = {"master_address": "127.0.0.1", "master_port": 1, "rank": 1, "world_size": 2}
    requests = [pb.InitWeightsGroupRequest(group_name=str(name), **place) for name in range(17)]
    *joined, last = (problem(own.admin.InitWeightsGroup, each) for each in requests)
    assert joined == [""] * 16 and last.startswith("group_name: ")
    for count, expected in [(32_768, "no weight '0'"), (32_769, "too many")]:
        specs = [{"name": str(name), "dtype": "float16", "shape": [1]} for name in range(count)]
        message = pb.UpdateWeightsFromGroupRequest(group_name="0", tensors=specs)
        assert expected in problem(own.admin.UpdateWeightsFromGroup, message)
