"""Tiny checkpoints of Gemma 3, Gemma 4 and Llama 4 that see, and prompts with images for them.

transformers' own processors make the prompts, without the parts that would need torchvision.
"""

import json
from types import SimpleNamespace

import torch
import transformers

from sglang_ref_server.model.hf.images.llama4_tiling import Tiling
from tests.support import zoo
from tests.support.pictures import png
from tests.support.zoo_checks import Prompt

IMAGE = 300
NEWLINES = ["\n" * count for count in (2, 3, 4)]  # Gemma's vocabulary has such runs.
_GEMMA3 = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
_GEMMA3 |= {"eoi_token": "<end_of_image>"}
_GEMMA4 = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA4 |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_LLAMA4 = ["patch", "image_start", "image_end", "image", "tile_x_separator", "tile_y_separator"]
MARKERS = {"gemma3": "<start_of_image>", "gemma4": "<|image|>", "llama4": "<|image|>"}

_SIGLIP = zoo.FAMILIES["gemma3"]["vision_config"] | {"image_size": 32, "patch_size": 4}
_GEMMA4_TEXT = zoo.FAMILIES["gemma4_text"]
_GEMMA4_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
_GEMMA4_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "patch_size": 2}
_GEMMA4_TOWER |= {"pooling_kernel_size": 3, "position_embedding_size": 256}
_GEMMA4_IDS = {"image_token_id": 300, "boi_token_id": 301, "eoi_token_id": 302}
_GEMMA4_IDS |= {"audio_token_id": 303, "video_token_id": 306, "vision_config": _GEMMA4_TOWER}
# As in the real ones, the large Gemma 4 attends both ways, and the small one shares KV between
# layers and has embeddings for each.
_LARGE = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_SMALL = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_NO_TOWER = {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 80}
_UNIFIED = {key: each for key, each in (_GEMMA4_TEXT | _LARGE).items() if "per_layer" not in key}
# With a cap on its logits, Gemma 3 runs on eager attention, whose masks have another form.
_CAPPED = zoo.FAMILIES["gemma3"]["text_config"] | {"attn_logit_softcapping": 50.0}
# With a tied head, this tiny Gemma 3 says the same few tokens after any image.
_GEMMA3_PARTS = {"vision_config": _SIGLIP, "mm_tokens_per_image": 16, "tie_word_embeddings": False}
KINDS = {
    "gemma3": ("gemma3", _GEMMA3_PARTS),
    "gemma3_capped": ("gemma3", _GEMMA3_PARTS | {"text_config": _CAPPED}),
    "gemma4_unified": (
        "gemma4",
        _GEMMA4_IDS | {"text_config": _UNIFIED, "vision_config": _NO_TOWER},
    ),
    "gemma4_large": ("gemma4", _GEMMA4_IDS | {"text_config": _GEMMA4_TEXT | _LARGE}),
    "gemma4_small": ("gemma4", _GEMMA4_IDS | {"text_config": _GEMMA4_TEXT | _SMALL}),
    "llama4": (
        "llama4",
        {
            "vision_config": zoo.FAMILIES["llama4"]["vision_config"] | {"patch_size": 7},
            "image_token_index": 300,
            "boi_token_index": 301,
            "eoi_token_index": 302,
        },
    ),
}
# These are the contents of preprocessor_config.json.
PICTURES = {
    "gemma3": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
    "gemma4": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2}
    | {"max_soft_tokens": 70},
    "llama4": {"image_processor_type": "Llama4ImageProcessorFast", "max_patches": 4}
    | {"size": {"height": 28, "width": 28}},
}


class Seer:
    """A checkpoint in a folder, and the prompts that transformers would make for it."""

    def __init__(self, name, folder, template=None, words=()):
        self.kind, settings = KINDS[name]
        self._is_unified = name == "gemma4_unified"
        model = zoo.build(name if self._is_unified else self.kind, **settings)
        self.folder = zoo.write(model, folder)
        self.marker = MARKERS[self.kind]
        self._write_processor(template, words)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def prompt(self, text, *images):
        """Each {} in the text is an image. The request has its files, and a marker for each."""
        text = text.replace("{}", self.marker)
        sent = self.tokenizer.encode(text, add_special_tokens=False)
        if not images:
            return Prompt(sent)
        expanded, tensors = getattr(self, f"_{self.kind}")(text, list(images))
        ids = self.tokenizer.encode(expanded, add_special_tokens=False)
        types = {"gemma3": "token_type_ids", "gemma4": "mm_token_type_ids"}.get(self.kind)
        tensors |= {types: torch.tensor([ids]).eq(IMAGE).long()} if types else {}
        return Prompt(ids, tensors, {"mm_inputs": {"image_data": list(map(png, images))}}, sent)

    def _gemma3(self, text, images):
        processor = transformers.AutoProcessor.from_pretrained(self.folder)
        made = processor(text=text, images=images, add_special_tokens=False, return_tensors="pt")
        return self.tokenizer.decode(made["input_ids"][0]), {"pixel_values": made["pixel_values"]}

    def _gemma4(self, text, images):
        pictures = transformers.Gemma4ImageProcessorPil.from_pretrained(self.folder)
        made = dict(pictures(images, return_tensors="pt"))
        expand, marks = transformers.Gemma4Processor.replace_image_token, SimpleNamespace(**_GEMMA4)
        text = self._fill(text, [expand(marks, made, index) for index in range(len(images))])
        if self._is_unified:
            parts = zip(made["pixel_values"], made["image_position_ids"], strict=True)
            merged = zip(*(_merge_patches(*each) for each in parts), strict=True)
            made["pixel_values"], made["image_position_ids"] = map(torch.stack, merged)
        return text, {name: made[name] for name in ("pixel_values", "image_position_ids")}

    def _llama4(self, text, images):
        """The pixels are our own, which test_llama4_tiling.py compares with transformers'."""
        tiling, expand = Tiling.of(PICTURES["llama4"]), transformers.Llama4Processor
        parts = [expand._prompt_split_image(None, tiling.grid(*each.size), 4) for each in images]
        pixels = torch.cat([tiling.cut(each) for each in images])
        return self._fill(text, parts), {"pixel_values": pixels.float()}

    def _fill(self, text, parts):
        pairs = zip(text.split(self.marker), [*parts, ""], strict=True)
        return "".join(before + part for before, part in pairs)

    def _write_processor(self, template, more_words):
        named = {"gemma3": _GEMMA3, "gemma4": _GEMMA4}.get(self.kind, {})
        marks = list(named.values()) or [f"<|{name}|>" for name in _LLAMA4]
        words = json.loads((self.folder / "tokenizer.json").read_text())
        last = words["added_tokens"][-1]
        before = [*NEWLINES, *more_words]
        before += [f"<unused{id_}>" for id_ in range(last["id"] + 1 + len(before), IMAGE)]
        for id_, content in enumerate(before + marks, last["id"] + 1):
            token = {"id": id_, "content": content, "special": content not in NEWLINES}
            words["added_tokens"].append(last | token)
        settings = json.loads((self.folder / "tokenizer_config.json").read_text())
        settings |= {"extra_special_tokens": named} | (
            {"chat_template": template} if template else {}
        )
        files = {"tokenizer.json": words, "tokenizer_config.json": settings}
        files["preprocessor_config.json"] = PICTURES[self.kind]
        if self._is_unified:
            name = {"image_processor_type": "Gemma4UnifiedImageProcessor"}
            files["processor_config.json"] = {
                "image_processor": files.pop("preprocessor_config.json") | name
            }
        if self.kind == "gemma3":
            files["processor_config.json"] = {"image_seq_length": 16}
        for name, values in files.items():
            (self.folder / name).write_text(json.dumps(values))


def _merge_patches(patches, positions):
    """Make one patch of each 3 by 3, as the processor of gemma4_unified does with torchvision."""
    merged, places = torch.zeros(70, 6, 6, 3), torch.full((70, 2), -1)
    columns = (int(positions[:, 0].max()) + 1) // 3
    for patch, (x, y) in zip(patches, positions.tolist(), strict=True):
        if x >= 0:
            index = y // 3 * columns + x // 3
            merged[index, y % 3 * 2 :, x % 3 * 2 :][:2, :2] = patch.view(2, 2, 3)
            places[index] = torch.tensor([x // 3, y // 3])
    return merged.flatten(1), places
