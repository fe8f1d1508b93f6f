"""The families whose images are served, by the model_type of config.json."""

from .family import Family
from .idefics3 import Idefics3
from .llava import Llava

FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "llava": Llava,
    "smolvlm": Idefics3,
}
