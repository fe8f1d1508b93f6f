"""What lets the CUDA path run without CUDA."""

import contextlib
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sglang_ref_server.model import device as devices
from sglang_ref_server.model.llama import cuda_graphs
from sglang_ref_server.model.ops.cuda import TritonOps


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait"
        result = function(*arguments, **(options or {}))

        def repeat():
            again = function(*arguments, **(options or {}))
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.calls.append(repeat)
        return result


def capture_on_cpu(work):
    """As a CUDA graph does, it repeats the same ops and launches, with the same arguments."""
    recorder, launch = _Recorder(), triton.KernelInterface.__getitem__

    def record_launch(kernel, grid):
        def note(*arguments, **options):
            recorder.calls.append(lambda: launch(kernel, grid)(*arguments, **options))

        return note

    with mock.patch.object(triton.KernelInterface, "__getitem__", record_launch), recorder:
        result = work()

    def replay():
        for call in recorder.calls:
            call()
        return result

    return replay


@contextlib.contextmanager
def cuda_path(capture=capture_on_cpu):
    """Servers that start inside get the Triton ops and graphs, whatever their device."""
    with (
        mock.patch.object(devices, "choose_ops", lambda _, device, dtype: TritonOps(device, dtype)),
        mock.patch.object(cuda_graphs, "CudaCapture", lambda _: capture),
    ):
        yield
