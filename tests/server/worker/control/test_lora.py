import codecs
import shutil

import peft
import pytest

from tests.support import parity
from tests.support.answers import ask, ask_together, request
from tests.support.checkpoints import edit_json, random_prompts
from tests.support.foreign import write_adapter
from tests.support.oracle import Oracle
from tests.support.servers import engine_held, eventually, serve, spawn
from tests.support.upstream import completes, connect, pb, refusal
from tests.support.upstream import request as upstream_request

pytestmark = pytest.mark.thorough

(PROMPT,) = random_prompts(40)
PARTIAL = {
    "target_modules": ["q_proj", "v_proj", "up_proj"],
    "use_rslora": True,
    "rank_pattern": {"v_proj": 3},
    "alpha_pattern": {"layers.1.mlp.up_proj": 2},
}


def oracle_for(base, adapter):
    oracle = Oracle(base)
    if adapter:
        oracle.model = peft.PeftModel.from_pretrained(oracle.model, adapter)
    return oracle


@pytest.mark.shows("GenerateRequest.lora_id")
@pytest.mark.parametrize("path", ["auto", "torch", "gpt2", "gemma2"])
def test_a_mixed_batch_equals_peft_and_each_request_alone(checkpoint, other, tmp_path, path):
    is_own = path in ("auto", "torch")
    base = checkpoint("llama-biases") if is_own else other(path)
    folders = {
        "all": write_adapter(base, tmp_path / "all"),
        "": None,
        "some": write_adapter(base, tmp_path / "some", 1, **({} if path == "gpt2" else PARTIAL)),
    }
    flags = {"lora_paths": tuple(f"{name}={at}" for name, at in folders.items() if name)}
    names = [*folders] * 2
    asked = [request(PROMPT, 6 + i, lora_id=name) for i, name in enumerate(names)]
    with serve(base, ops=path if is_own else "auto", **flags) as server:
        together = ask_together(server, asked)
    with serve(base, ops=path if is_own else "auto", disable_radix_cache=True, **flags) as server:
        alone = [answer for each in asked for answer in ask_together(server, [each])]
    oracles = {name: oracle_for(base, folder) for name, folder in folders.items()}
    for name, mixed, single in zip(names, together, alone, strict=True):
        oracles[name].check(mixed, parity.TIE)
        assert mixed.ids == single.ids
        assert path != "auto" or mixed.logprobs == single.logprobs
    assert len({answer.logprobs[0] for answer in together[:3]}) == 3


@pytest.fixture(scope="module")
def store(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("ab"):
        write_adapter(checkpoint("llama"), folder / name, seed)
    return folder


@pytest.fixture
def server(checkpoint, store):
    with serve(checkpoint("llama"), allowed_path=(str(store),), max_loaded_loras=2) as server:
        yield server


@pytest.fixture
def stub(server):
    with connect(server.address) as stub:
        yield stub


def load(stub, lora_id, path, **fields):
    return stub.LoadLoRAAdapter(
        pb.LoadLoRAAdapterRequest(lora_id=lora_id, lora_path=str(path), **fields)
    )


def unload(stub, **fields):
    return stub.UnloadLoRAAdapter(pb.UnloadLoRAAdapterRequest(**fields))


@pytest.mark.shows("LoadLoRAAdapter", "UnloadLoRAAdapter", "ListLoadedLoRAAdapters", "lora_path")
@pytest.mark.shows("LoadLoRAAdapterRequest.lora_id", "LoadLoRAAdapterRequest.lora_name")
@pytest.mark.shows("UnloadLoRAAdapterRequest.lora_id", "UnloadLoRAAdapterRequest.lora_name")
def test_load_list_use_and_unload(server, stub, store):
    reply = load(stub, "7", store / "a", lora_name="poet")
    assert (reply.success, reply.message, reply.loaded_lora_ids) == (True, "", ["7"])
    (listed,) = stub.ListLoadedLoRAAdapters(pb.ListLoadedLoRAAdaptersRequest()).loaded_adapters
    assert (listed.lora_id, listed.lora_name, listed.lora_path) == ("7", "poet", str(store / "a"))
    slots = stub.GetLoads(pb.GetLoadsRequest()).loads[0].lora
    assert (slots.slots_used, slots.slots_total, slots.utilization) == (1, 2, 0.5)
    by_id, by_name = (ask(server, PROMPT, 4, lora_id=label) for label in ("7", "poet"))
    assert by_id.logprobs == by_name.logprobs and by_name.cached_tokens == 32
    assert "loaded already" in load(stub, "7", store / "b").message
    assert not unload(stub, lora_id="7", lora_name="other").success

    with engine_held(server):
        running = stub.Generate(upstream_request(PROMPT, max_new_tokens=4, lora_id="7"))
        eventually(lambda: server.worker.engine.open_requests)
        assert unload(stub, lora_id="7").success and not unload(stub, lora_id="7").success
    assert completes(running)[0].output_ids == by_id.ids
    assert refusal(stub.Generate(upstream_request(lora_id="7"))).startswith("lora_id: ")

    assert load(stub, "7", store / "b", lora_name="poet").success
    other = ask(server, PROMPT, 4, lora_id="7")
    assert other.cached_tokens == 0 and other.logprobs != by_id.logprobs


@pytest.mark.shows("pinned")
def test_the_least_recently_used_makes_room_unless_it_is_pinned(server, stub, store):
    for name in "12":
        load(stub, name, store / "a")
    ask(server, PROMPT, 1, lora_id="1")
    assert load(stub, "3", store / "a", pinned=True).loaded_lora_ids == ["1", "3"]
    ask(server, PROMPT, 1, lora_id="1")
    assert load(stub, "4", store / "a", pinned=True).loaded_lora_ids == ["3", "4"]
    assert "pinned" in load(stub, "5", store / "a").message


def test_paths_stay_within_the_allowed_folders(stub, store, tmp_path):
    outside = shutil.copytree(store / "a", tmp_path / "outside")
    (store / "link").symlink_to(outside)
    linked = shutil.copytree(store / "a", store / "linked")
    (linked / "adapter_model.safetensors").unlink()
    (linked / "adapter_model.safetensors").symlink_to(outside / "adapter_model.safetensors")
    for path in (outside, store / "link", linked, store / "..", f"{store}-next", tmp_path / "none"):
        assert "--allowed-path" in load(stub, "x", path).message


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"kasa_config": {}}, "kasa_config"),
        ({"target_modules": ["q_proj"]}, "target_modules leaves out"),
        ({"exclude_modules": 3}, "exclude_modules"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
        ({"r": 8}, "LoRA shapes"),
        ({"lora_alpha": "6"}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
    ],
)
def test_a_bad_adapter_is_refused(stub, store, edits, reason):
    folder = shutil.copytree(store / "a", store / "bad", dirs_exist_ok=True)
    edit_json(folder / "adapter_config.json", edits)
    reply = load(stub, "x", folder)
    assert not reply.success and reason in reply.message and not reply.loaded_lora_ids


def test_files_as_people_have_them(stub, store, checkpoint):
    folder = shutil.copytree(store / "a", store / "saved")
    settings, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    settings.write_bytes(codecs.BOM_UTF8 + settings.read_bytes().replace(b"\n", b"\r\n"))
    assert load(stub, "x", folder).success
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "cannot read" in load(stub, "y", folder).message
    weights.rename(folder / "adapter_model.bin")
    assert "pickles are never read" in load(stub, "y", folder).message
    write_adapter(checkpoint("llama"), folder, modules_to_save=["lm_head"])
    assert "lm_head" in load(stub, "y", folder).message


def test_one_flag_takes_several_adapters(checkpoint, store):
    flags = ["--lora-paths", f"a={store / 'a'}", store / "b", "--model-path", checkpoint("llama")]
    with spawn(*flags, "--device", "cpu") as server, connect(server.address) as stub:
        listed = stub.ListLoadedLoRAAdapters(pb.ListLoadedLoRAAdaptersRequest()).loaded_adapters
    assert [(each.lora_id, each.pinned) for each in listed] == [
        ("a", True),
        (str(store / "b"), True),
    ]
