"""Real KV, on our own forward pass and through transformers."""

import shutil

import pytest

from sglang_ref_server.worker.generation.params import ImageInput
from tests.support import foreign
from tests.support.checkpoints import edit_json
from tests.support.pictures import picture, png
from tests.support.training import trained
from tests.support.workers import in_event_loop

from .asking import LONG, OTHER, ask, ask_after_flush, with_disk

pytestmark = pytest.mark.thorough

SMALL = {"max_total_tokens": 128, "skip_tokenizer_init": True, "threads": 1}


@pytest.fixture
def llama(tmp_path, checkpoint):
    return shutil.copytree(checkpoint("llama"), tmp_path / "llama")


@pytest.mark.parametrize(
    "path", ["auto", *(pytest.param(each, marks=pytest.mark.interop) for each in ("torch", "gpt2"))]
)
@in_event_loop
async def test_the_disk_gives_the_bits_that_the_pool_gives(tmp_path, llama, path):
    model, ops = llama, path
    if path == "gpt2":
        foreign.write_causal(path, model := tmp_path / path)
        ops = "auto"
    async with with_disk(tmp_path, str(model), ops=ops, **SMALL) as worker:
        await ask(worker)
        answer, found = await ask(worker)
        assert found == (64, 0)
        await ask(worker, OTHER)
        assert await ask(worker) == (answer, (0, 64))
        await worker.pausing.release_memory(weights=True, kv_cache=True)
        await worker.pausing.resume_memory(weights=True, kv_cache=True)
        assert await ask(worker) == (answer, (0, 64))
    async with with_disk(tmp_path, str(model), ops=ops, **SMALL) as worker:
        assert await ask(worker) == (answer, (0, 64))


@pytest.mark.interop
@in_event_loop
async def test_pages_belong_to_the_content_of_the_weights(tmp_path, llama):
    trained(llama, other := tmp_path / "other")

    async def update(folder):
        await worker.weights.from_folder(str(folder), "the same name")
        await ask(worker, OTHER)  # The next flush saves these pages, and so awaits the hash.

    async with with_disk(tmp_path, str(llama), **SMALL) as worker:
        first, _ = await ask(worker)
        await worker.disk.save()
        await update(other)
        second, found = await ask_after_flush(worker)
        assert found == (0, 0) and second != first
        await worker.disk.save()
        await update(llama)
        assert await ask_after_flush(worker) == (first, (0, 64))
        await update(other)
        assert await ask_after_flush(worker) == (second, (0, 64))


@pytest.mark.interop
@in_event_loop
async def test_other_kernels_types_and_settings_share_nothing(tmp_path, llama):
    async def found(model=llama, **flags):
        async with with_disk(tmp_path, str(model), **SMALL | flags) as worker:
            return (await ask(worker))[1]

    assert await found() == await found(ops="torch") == await found(dtype="float16") == (0, 0)
    assert await found(shutil.copytree(llama, tmp_path / "copy")) == (0, 64)
    edit_json(llama / "config.json", {"rms_norm_eps": 0.125})
    assert await found() == (0, 0)


@pytest.mark.interop
@in_event_loop
async def test_an_adapter_counts_by_its_content(tmp_path, llama):
    for seed, expected in ((0, 0), (1, 0), (0, 64)):
        adapter = foreign.write_adapter(llama, tmp_path / "adapter", seed)
        async with with_disk(tmp_path, str(llama), lora_paths=(f"a={adapter}",), **SMALL) as worker:
            assert (await ask(worker, adapter="a"))[1] == (0, expected)


@pytest.mark.interop
@in_event_loop
async def test_an_image_counts_by_its_content(tmp_path):
    (model := tmp_path / "llava").mkdir()
    foreign.write_vision("llava", model)
    async with with_disk(tmp_path, str(model), max_total_tokens=256) as worker:
        prompt = (worker.deployment.capabilities.images.token_id, *LONG)
        for seed, expected in ((0, 0), (1, 0), (0, 80)):
            images = ImageInput(field="images", files=[png(picture(seed))])
            assert (await ask_after_flush(worker, prompt, images=images))[1] == (0, expected)
