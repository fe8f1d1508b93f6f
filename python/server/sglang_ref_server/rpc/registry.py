"""The protocols that `--protocol` can name. A new one is also listed in `config.PROTOCOLS`."""

import importlib
from dataclasses import dataclass

from ..worker.worker import Worker
from .service import Ports, Service


@dataclass(frozen=True, slots=True)
class Protocol:
    # This package has a function `services(worker, ports)`. Only the chosen one is imported.
    package: str
    has_in_band_errors: bool  # Its replies can carry an error, so a rule may ask for one.

    def services(self, worker: Worker, ports: Ports) -> list[Service]:
        """Return the protocol's services, and the admin service if that is enabled."""
        packages = [self.package, *[".admin"] * worker.deployment.config.enable_admin]
        modules = (importlib.import_module(package, __package__) for package in packages)
        return [service for module in modules for service in module.services(worker, ports)]


PROTOCOLS = {
    "sglang": Protocol(".smg.sglang", has_in_band_errors=True),
    "sglang-smg": Protocol(".smg.sglang", has_in_band_errors=False),
    "sglang-0.5.6": Protocol(".smg.sglang", has_in_band_errors=True),
    "sglang-0.5.3rc2": Protocol(".smg.sglang", has_in_band_errors=True),
    "sglang-0.5.3rc0": Protocol(".smg.sglang.rc0", has_in_band_errors=True),
    "sglang-api-v1": Protocol(".sglang_api", has_in_band_errors=True),
    "vllm": Protocol(".smg.vllm", has_in_band_errors=False),
    "vllm-native": Protocol(".vllm_native", has_in_band_errors=False),
}
