"""vLLM's CPU platform on x86, with the model runner that it uses on Arm, which needs no Triton."""

import os
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):  # type: ignore[misc]
    @classmethod
    def import_kernels(cls) -> None:
        torch.ops.load_library(os.environ["CPU_PLATFORM_KERNELS"])  # type: ignore[no-untyped-call]

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: object) -> None:
        # vLLM asks for triton-cpu on x86, which that runner does not use.
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
