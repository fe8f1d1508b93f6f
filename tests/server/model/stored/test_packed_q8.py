"""A model with packed Q8_0 weights is the same model as its float32 copy, in less memory."""

import contextlib

import pytest
import torch

from sglang_scheduler.proto.admin import admin_pb2 as pb
from tests.support import zoo
from tests.support.gguf_files import to_gguf
from tests.support.training import worker

pytestmark = pytest.mark.thorough
KEYS, EMBEDDING = "model.layers.0.self_attn.k_proj.weight", "model.embed_tokens.weight"
SETTINGS = {
    "gemma3_text": {"query_pre_attn_scalar": 16},
    "qwen3_moe": {"moe_intermediate_size": 64},
}


@pytest.fixture(scope="module", params=["llama", "gemma3_text", "qwen3_moe"])
def file(request, tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("q8"), SETTINGS.get(request.param, {})
    model = zoo.build(request.param, **zoo.HEADS | sizes)
    return to_gguf(zoo.write(model, folder / "source"), folder / "model.gguf")


@pytest.fixture
def pair(file):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(worker(file, dtype=dtype)) for dtype in ("auto", "float32")]


def weights(each):
    return each.server.deployment.capabilities.weights


def packed_names(each):
    store = weights(each)._store
    return {name for name in store.names() if store.read_as_held(name).dtype is torch.uint8}


def assert_same(packed, plain):
    ours, theirs = packed.answer(), plain.answer()
    assert ours.output_logprobs.token_logprobs and ours.output_logprobs == theirs.output_logprobs
    assert weights(packed).checksum() == weights(plain).checksum()
    for name in (KEYS, EMBEDDING):
        assert weights(packed).read(name) == weights(plain).read(name)


def release_and_resume(each):
    each.admin.Pause(pb.PauseRequest(mode="abort"))
    each.admin.ReleaseMemory(pb.MemoryRequest(weights=True, kv_cache=True))
    each.admin.ResumeMemory(pb.MemoryRequest(weights=True, kv_cache=True))
    each.resume()


def test_every_matrix_stays_packed_also_through_a_release(pair):
    packed, plain = pair
    shapes = weights(packed).shapes
    matrices = {name for name in weights(packed)._store.names() if len(shapes[name]) > 1}
    matrices = {name for name in matrices if not name.endswith(".gate.weight")}  # It is float32.
    sizes = [each.server.deployment.capacity.weight_bytes for each in pair]
    assert sizes[0] < 0.3 * sizes[1] and not packed_names(plain)
    assert_same(*pair)
    release_and_resume(packed)
    assert packed_names(packed) == matrices
    assert_same(*pair)


@pytest.mark.parametrize("name, unpacked", [(KEYS, 3), (EMBEDDING, 1)])
def test_an_update_unpacks_only_the_product_that_it_touches(pair, name, unpacked):
    packed = pair[0]
    before, answer = packed_names(packed), packed.answer()
    torch.manual_seed(0)
    update = {name: torch.randn(weights(packed).shapes[name]).bfloat16()}
    for each in pair:
        each.update(update)
    assert packed.answer().output_logprobs != answer.output_logprobs
    assert_same(*pair)
    release_and_resume(packed)
    assert len(before - packed_names(packed)) == unpacked
    assert_same(*pair)


def test_torch_s_ops_dequantise(file):
    with worker(file, ops="torch") as ours, worker(file, ops="torch", dtype="float32") as plain:
        assert not packed_names(ours)
        assert_same(ours, plain)
