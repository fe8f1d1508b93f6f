"""Tiny checkpoints of Qwen's vision models, and prompts with images for them."""

import base64
import json
from types import SimpleNamespace

import torch
from transformers import Qwen2VLImageProcessorPil

from tests.support import zoo
from tests.support.pictures import picture, png
from tests.support.zoo_checks import Prompt

IMAGE, START, END = 300, 302, 303
MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
PATCH = 4  # So a token covers 8 by 8 pixels.
PROCESSOR = {"patch_size": PATCH, "merge_size": 2, "temporal_patch_size": 2}
PROCESSOR |= {"size": {"shortest_edge": 64, "longest_edge": 1 << 20}}
PROCESSOR |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}

# With a small theta, even the slowest axis turns far enough for a wrong position to show.
_ROPE = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 3, 3]}
_PARTIAL = _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_WINDOWS = {"depth": 2, "fullatt_block_indexes": [1]}
_LEARNT = {"num_position_embeddings": 16}
_DEEPSTACK = _LEARNT | {"depth": 3, "deepstack_visual_indexes": [0, 1]}
# Each model_type has the family that it starts from, and what it adds to the text and the tower.
KINDS = {
    "qwen2_vl": ("qwen2_5_vl", {"rope_parameters": _ROPE}, {"embed_dim": 32, "hidden_size": 64}),
    "qwen2_5_vl": ("qwen2_5_vl", {"rope_parameters": _ROPE}, _WINDOWS),
    "qwen3_vl": ("qwen3_vl", {"rope_parameters": _ROPE}, _DEEPSTACK),
    "qwen3_vl_moe": ("qwen3_vl", {"rope_parameters": _ROPE} | _EXPERTS, _DEEPSTACK),
    "qwen3_5": ("qwen3_5", {"rope_parameters": _PARTIAL}, _LEARNT),
    "qwen3_5_moe": (
        "qwen3_5",
        {"rope_parameters": _PARTIAL, "shared_expert_intermediate_size": 32} | _EXPERTS,
        _LEARNT,
    ),
}


def write(kind, folder, patch=PATCH):
    """Write a checkpoint with its processor's settings, and a tokenizer that has the marks."""
    family, text, tower = KINDS[kind]
    settings = dict(zoo.FAMILIES[family])
    settings["text_config"] = settings["text_config"] | text
    sizes = {"patch_size": patch} | ({"window_size": 4 * patch} if tower is _WINDOWS else {})
    settings["vision_config"] = settings["vision_config"] | tower | sizes
    zoo.write(zoo.build(kind, **settings), folder)
    processor = PROCESSOR | {"patch_size": patch}
    named = {"image_processor_type": "Qwen2VLImageProcessorFast"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | named))
    words = json.loads((folder / "tokenizer.json").read_text())
    last = words["added_tokens"][-1]
    unused = [f"<|unused_{id_}|>" for id_ in range(last["id"] + 1, IMAGE)]
    for id_, content in enumerate(unused + MARKS, last["id"] + 1):
        words["added_tokens"].append(last | {"id": id_, "content": content})
    (folder / "tokenizer.json").write_text(json.dumps(words))
    return folder


def image(seed, rows, columns):
    """An image that becomes a grid of this many tokens, once it is scaled a little."""
    return picture(seed, (rows * 2 * PATCH + 1, columns * 2 * PATCH - 1))


def prompt(*parts, as_files=True):
    """Each part is bytes of text, or an image."""
    ids = [id_ for part in parts for id_ in (part if type(part) is bytes else (START, IMAGE, END))]
    images = [part for part in parts if type(part) is not bytes]
    return expanded(ids, images, as_files=as_files) if images else Prompt(ids)


def expanded(sent, images, *, as_files=True, settings=PROCESSOR):
    """Do what Qwen's processor does, which cannot be made without torchvision."""
    tensors = dict(Qwen2VLImageProcessorPil(**settings)(images=images, return_tensors="pt"))
    counts = iter((tensors["image_grid_thw"].prod(1) // 4).tolist())
    ids = [each for id_ in sent for each in [id_] * (next(counts) if id_ == IMAGE else 1)]
    tensors["mm_token_type_ids"] = torch.tensor([ids]).eq(IMAGE).long()
    if as_files:
        return Prompt(ids, tensors, {"mm_inputs": {"image_data": list(map(png, images))}}, sent)
    return Prompt(ids, tensors, {"mm_inputs": preprocessed(tensors)})


def preprocessed(tensors):
    grids = {"image_grid_thw": tensor_data(tensors["image_grid_thw"])}
    return {"pixel_values": tensor_data(tensors["pixel_values"]), "model_specific_tensors": grids}


def tensor_data(values):
    dtype = str(values.dtype).removeprefix("torch.")
    return {"data": values.numpy().tobytes(), "shape": values.shape, "dtype": dtype}


def data_url(picture):
    return f"data:image/png;base64,{base64.b64encode(png(picture)).decode()}"


def answer(ids, logprobs):
    """What `Reference.check` takes, for an answer that came by another protocol."""
    return SimpleNamespace(ids=list(ids), logprobs=list(logprobs), prompt_logprobs=[])
