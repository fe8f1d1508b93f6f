"""The engine releases that run here. Each has its pins in requirements/, under its name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from . import sglang, vllm, vllm_kernels
from .launch import Launch, Setting


@dataclass(frozen=True)
class Release:
    """One install, and the ways to serve from it."""

    name: str
    # By the name of the protocol that each speaks. The first is the default.
    services: Mapping[str, Callable[[Setting], Launch]]
    # Compiles what the wheels lack, given the install's folder.
    build: Callable[[Path], None] | None = None

    @property
    def protocol(self) -> str:
        return next(iter(self.services))


RELEASES = {
    release.name: release
    for release in (
        Release("sglang-0.5.3", {"sglang-0.5.3rc2": sglang.grpc_server}),
        Release("sglang-0.5.9", {"sglang-0.5.6": sglang.grpc_mode}),
        Release("sglang-0.5.23", {"sglang-smg": sglang.smg_grpc_mode}),
        Release(
            "sglang-1.0.1", {"sglang-api-v1": sglang.rust_server, "sglang-http": sglang.http_server}
        ),
        Release(
            "vllm-0.35.0", {"vllm": vllm.smg_grpc, "vllm-native": vllm.native}, vllm_kernels.build
        ),
    )
}
