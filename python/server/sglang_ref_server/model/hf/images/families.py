"""The families whose images are served, by the model_type of config.json."""

from .family import Family
from .gemma3 import Gemma3
from .gemma4 import Gemma4, Gemma4Unified
from .idefics3 import Idefics3
from .llama4 import Llama4
from .llava import Llava
from .qwen import Qwen2Vl, Qwen3Vl

FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics3": Idefics3,
    "llama4": Llama4,
    "llava": Llava,
    "qwen2_5_vl": Qwen2Vl,
    "qwen2_vl": Qwen2Vl,
    "qwen3_5": Qwen2Vl,
    "qwen3_5_moe": Qwen2Vl,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "smolvlm": Idefics3,
}
