"""A whole server on the CUDA path. These run under the interpreter, and return what they saw."""

import contextlib
import logging
import logging.handlers
import math
from unittest import mock

from sglang_ref_server.model.ops.cuda import attention, ops
from tests.server.model.cuda_emulated.stand_ins import capture_on_cpu, cuda_path
from tests.support.answers import ask_together, request
from tests.support.servers import serve

# A short context and few buckets keep the interpreter's work small.
FLAGS = {"dtype": "float32", "context_length": 12, "page_size": 3, "max_running_requests": 3}


def _refuse(*_, **__):
    raise RuntimeError("no such\ninstruction")


def _first_replay_only(work):
    replay, results = capture_on_cpu(work), []

    def stale():
        results.append(replay().clone())
        return results[0].roll(1, dims=0)

    return stale


def _spoil(module, name, factor):
    kernel = getattr(module, name)

    def spoilt(queries, pool, out, *others):
        kernel(queries, pool, out, *others)
        out *= factor

    return mock.patch.object(module, name, spoilt)


FAULTS = {
    None: contextlib.nullcontext,
    "a kernel raises": lambda: mock.patch.object(ops, "silu_gate", _refuse),
    "the capture raises": lambda: cuda_path(_refuse),
    "prefill errs": lambda: _spoil(attention, "prefill", 1.1),
    "decode gives NaN": lambda: _spoil(attention, "decode", math.nan),
    "the draw errs": lambda: mock.patch.object(ops, "draw", lambda rows, *_: rows.argmin(dim=1)),
    "a replay errs": lambda: cuda_path(_first_replay_only),
}


def answer(folder, prompts, tokens, fault=None):
    """The ops that the server reports, its warnings, and its answers."""
    warnings = logging.handlers.BufferingHandler(capacity=100)
    warnings.setLevel(logging.WARNING)
    with (
        mock.patch.object(logging.getLogger("sglang_ref_server"), "handlers", [warnings]),
        cuda_path(),
        FAULTS[fault](),
        serve(folder, **FLAGS) as server,
    ):
        requests = [request(*each) for each in zip(prompts, tokens, strict=True)]
        answers = ask_together(server, requests)
        messages = [record.getMessage() for record in warnings.buffer]
        return server.deployment.backend["ops"], messages, answers


def on_cuda_path(check, folder):
    with cuda_path():
        check(folder, "cpu")
