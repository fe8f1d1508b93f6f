"""Choosing a GGUF file, reading what it says of itself, and refusing one that is unfit."""

import io
import json
import random
import struct

import pytest
import torch

from sglang_ref_server.assemble import Assembler
from sglang_ref_server.checkpoint.gguf import header
from sglang_ref_server.checkpoint.gguf.choice import choose
from sglang_ref_server.checkpoint.gguf.model import GgufModel
from sglang_ref_server.checkpoint.gguf.tokenizer import tokenizer_files
from sglang_ref_server.config import ServerConfig, StartupError
from sglang_scheduler import AdminClient, SchedulerClient
from sglang_scheduler.errors import SchedulerError
from sglang_scheduler.text import Tokenizer
from tests.support.gguf_files import tiny_gguf
from tests.support.servers import serve

NORM = "model.norm.weight"
CHAT = [{"role": "user", "content": "Größe 12"}]
REPOSITORY = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.Q8_0.gguf", "m-BF16.gguf", "mmproj-F16.gguf"]
REPOSITORY += ["F16/m-F16-00002-of-00002.gguf", "F16/m-F16-00001-of-00002.gguf", "README.md"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    others = {"tokenizer.chat_template.tool_use": "for tools", "tokenizer.ggml.eot_token_id": 7}
    return tiny_gguf(tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", metadata=sampling | others)


def load(path, **flags):
    config = ServerConfig(model_path=str(path), device="cpu", **flags)
    return Assembler(config).build(config)[1]


def refusal(path, **flags):
    with pytest.raises(StartupError) as failure:
        load(path, **flags)
    (line,) = str(failure.value).splitlines()
    return line


def test_the_file_alone_gives_clients_a_tokenizer_a_template_and_defaults(file):
    with (
        serve(file, enable_admin=True, allowed_path=(str(file.parent),)) as server,
        SchedulerClient(server.address) as client,
        AdminClient(server.address) as admin,
    ):
        deployment, original = server.deployment, load("tiny").tokenizer
        for tokenizer in (client.tokenizer(), Tokenizer.load(deployment.tokenizer_path)):
            text = tokenizer.render_chat(CHAT)
            assert text == original.render_chat(CHAT)
            assert tokenizer.encode(text) == original.encode(text)
            assert tokenizer.render_chat(CHAT, tools=[{"type": "function"}]) == "for tools"
        assert deployment.metadata.eos_token_ids == (258, 7)
        assert deployment.metadata.default_sampling == {"temperature": 0.6, "top_k": 20}
        assert deployment.backend["dtype"] == "float32"
        for path in (file, file.parent):
            with pytest.raises(SchedulerError, match="weights are not updated from GGUF"):
                admin.update_weights_from_folder(path)


def test_a_folder_with_one_file_will_do_and_flags_still_decide(file):
    assert load(file.parent, dtype="bfloat16").backend["dtype"] == "bfloat16"
    assert load("sim", tokenizer_path=f"{file.parent}:q8_0").tokenizer.encode("a") == [97]
    assert refusal(file.with_name("absent.gguf")).endswith("absent.gguf' is not a file")


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [("q8_0", 2), ("UD-Q4_K_M", 1), ("F16", 6), ("BF16", 3), ("m-Q4_K_M.gguf", 0)],
)
def test_a_file_is_chosen_by_its_name_or_its_type(wanted, chosen):
    assert choose("it", REPOSITORY, wanted) == REPOSITORY[chosen]


@pytest.mark.parametrize(
    ("wanted", "reason"), [("", "has 5 GGUF"), ("Q4_K_M", "has 2 GGUF"), ("K_M", "matches no")]
)
def test_an_unclear_choice_lists_the_files(wanted, reason):
    with pytest.raises(StartupError, match=f"{reason}.* m-Q4_K_M.gguf, m-UD-Q4_K_M.gguf"):
        choose("it", REPOSITORY, wanted)


def test_a_split_model_needs_all_its_parts_under_their_names(tmp_path):
    tiny_gguf(tmp_path / "tiny.gguf", tensors_per_file=12)
    first, second = sorted(tmp_path.iterdir())
    assert len(GgufModel(str(second)).tensors) == 21
    second.unlink()
    assert refusal(first) == f"cannot read {second}: No such file or directory"
    assert "NAME-00001-of-00003.gguf" in refusal(first.rename(tmp_path / "renamed.gguf"))


def test_an_unknown_tokenizer_is_refused_unless_another_is_given(tmp_path):
    path = tiny_gguf(tmp_path / "tiny.gguf", metadata={"tokenizer.ggml.pre": "novel"})
    assert refusal(path).endswith("got 'novel'; --tokenizer-path can name another tokenizer")
    assert load(path, tokenizer_path="tiny").tokenizer.encode("a") == [97]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"metadata": {"general.type": "adapter"}}, "general.type is served only as 'model'"),
        ({"metadata": {"llama.block_count": 2**31}}, "block_count must be from 1 to 1024"),
        ({"metadata": {"llama.block_count": 1}}, "'blk.1.attn_k.weight', which a llama model"),
        ({"metadata": {"llama.feed_forward_length": 2**30}}, "but the metadata implies"),
        ({"metadata": {"llama.context_length": "long"}}, "must be of type int, got 'long'"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "is served only as 16, got 8"),
        ({"metadata": {"tokenizer.ggml.merges": ["a bc"]}}, "'a bc', which joins no two tokens"),
        ({"tensors": {NORM: None}}, "lacks the tensor output_norm.weight"),
        ({"tensors": {"rope_freqs.weight": torch.arange(1, 9)}}, "holds Llama 3's scaling"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, reason, tmp_path):
    assert reason in refusal(tiny_gguf(tmp_path / "tiny.gguf", **options))


def with_type(data, type_id):
    start = data.index(b"token_embd.weight") + len(b"token_embd.weight") + 4 + 2 * 8
    return data[:start] + struct.pack("<I", type_id) + data[start + 4 :]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: b"", "it is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:1000], "damaged or cut short (its header runs past its end)"),
        (lambda data: data[:-100], "damaged or cut short (its tensors need"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data.replace(b"llama", b"rwkv7"), "architecture 'rwkv7' is not served"),
        (lambda data: with_type(data, 999), "the unknown GGML type 999"),
        (lambda data: with_type(data, 26), "GGML type I32, which is not served"),
        (lambda data: with_type(data, 0), "damaged or cut short"),  # It now overlaps the next.
    ],
)
def test_a_damaged_file_gets_one_clear_line(file, damage, reason, tmp_path):
    (path := tmp_path / "damaged.gguf").write_bytes(damage(file.read_bytes()))
    assert (line := refusal(path)).startswith(f"cannot read {path}: ")
    assert reason in line


def test_counts_are_bounded_before_anything_is_allocated(monkeypatch):
    def read(keys, rest):
        return header.read_header(io.BytesIO(b"GGUF" + struct.pack("<IQQ", 3, 0, keys) + rest), "")

    def array(count):
        return struct.pack("<QcIIQ", 1, b"k", 9, 0, count) + bytes(header.MAX_VALUES + 1)

    assert len(read(1, array(header.MAX_VALUES)).metadata["k"]) == header.MAX_VALUES
    monkeypatch.setattr(header, "MAX_HEADER_BYTES", 100)
    for keys, rest, reason in (
        (1, array(header.MAX_VALUES + 1), "more than 4194304 values"),
        (header.MAX_ENTRIES + 1, b"", "more than 65536 keys"),
        (1, struct.pack("<Q", 2**63), "runs past its end"),
        (1, struct.pack("<Q", 100) + bytes(200), "more than 100 bytes"),
    ):
        with pytest.raises(header.Unreadable, match=reason):
            read(keys, rest)


@pytest.mark.thorough
def test_any_damage_to_a_header_is_either_harmless_or_explained(file, tmp_path):
    data, generator, refused = file.read_bytes(), random.Random(0), 0
    end = min(each.info.offset for each in GgufModel(str(file)).tensors.values())
    for _ in range(500):
        damaged = bytearray(data)
        damaged[generator.randrange(end)] = generator.choice((0, 1, 9, 128, 255))
        model = GgufModel("tiny.gguf", lambda _, damaged=damaged: io.BytesIO(damaged))
        try:
            model.write_config(tmp_path)
            model.write_tokenizer(tmp_path)
        except StartupError as error:
            assert len(str(error).splitlines()) == 1
            refused += 1
        else:
            Tokenizer.load(tmp_path)
    assert 50 < refused < 450


def test_sentencepiece_joins_the_best_scored_pair_first(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    values = {"model": "llama", "tokens": ["<unk>", "<s>", "<0x21>", *pieces], "bos_token_id": 1}
    values["token_type"] = [2, 3, 6] + [1] * len(pieces)
    values["scores"] = [0.0] * 3 + [float(score) for score in pieces.values()]
    files = tokenizer_files({f"tokenizer.ggml.{key}": value for key, value in values.items()})
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    tokenizer = Tokenizer.load(tmp_path)
    ids = tokenizer.encode("abc ab!")
    assert [values["tokens"][id_] for id_ in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0x21>"]
    assert tokenizer.decode(ids) == "abc ab!"
