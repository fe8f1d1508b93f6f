"""The families whose images are served, by the model_type of config.json."""

from .family import Family
from .idefics3 import Idefics3
from .llava import Llava
from .qwen import Qwen2Vl, Qwen3Vl

FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "llava": Llava,
    "qwen2_5_vl": Qwen2Vl,
    "qwen2_vl": Qwen2Vl,
    "qwen3_5": Qwen2Vl,
    "qwen3_5_moe": Qwen2Vl,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "smolvlm": Idefics3,
}
