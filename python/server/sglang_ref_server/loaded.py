"""What loading a model gives, whichever way it runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from .backend import Features
from .config import ServerConfig, StartupError
from .engine.runner import Runner


@dataclass(frozen=True, slots=True)
class LoadedModel:
    runner: Runner
    features: Features
    context_length: int
    facts: Mapping[str, str]  # The device, the weights' type and the ops.


def choose_context(config: ServerConfig, positions: int) -> int:
    if (wanted := config.context_length or positions) > positions:
        raise StartupError(f"--context-length is {wanted}, but the model has {positions} positions")
    return wanted
