"""CUDA graphs through updates and releases, for the interpreter and for tests/gpu."""

import contextlib
from unittest import mock

import torch

from sglang_ref_server.engine.request import Logprobs
from sglang_ref_server.engine.runner import Pick, Span, StepPlan
from sglang_ref_server.model.llama import cuda_graphs
from sglang_ref_server.model.llama.architecture import EMBEDDING, HEAD
from sglang_ref_server.model.llama.transformer import Transformer
from sglang_ref_server.model.transfer import as_raw, as_tensor
from tests.support import plans


def check_update_and_release(folder, device):
    model = _load(folder, device)
    weights, first = model.capabilities.weights, _decode(model)
    with _captures() as captures:
        # A tied head stays tied, since it equals the embedding.
        _update(weights)
        updated = _decode(model)
        assert (updated - first).abs().max() > 0.01
        assert not captures.called
        with mock.patch.object(
            Transformer, "logits", side_effect=AssertionError("no graph's head")
        ):
            torch.testing.assert_close(_run(model, [9], 1), updated)

        weights.release_weights()
        weights.release_kv()
        weights.restore_kv()
        assert not captures.called
        weights.restore_weights()
        assert captures.call_count == 1
        torch.testing.assert_close(_decode(model), updated)
        assert captures.call_count == 1


def check_untying_the_head(folder, device):
    model = _load(folder, device)
    weights, first = model.capabilities.weights, _decode(model)
    table = as_tensor(weights.read(EMBEDDING))
    staged = weights.stage({EMBEDDING: as_raw(table), HEAD: as_raw(-table)})
    weights.prepare_swap(staged, with_checksum=False).commit()
    assert (_decode(model) - first).abs().max() > 0.01


def check_failed_capture(folder, device):
    model = _load(folder, device)
    weights, first = model.capabilities.weights, _decode(model)
    weights.release_kv()
    with _captures(side_effect=RuntimeError("out of memory")) as captures:
        weights.restore_kv()
        torch.testing.assert_close(_decode(model), first, atol=1e-4, rtol=0)
    assert captures.call_count == 1


def _load(folder, device):
    model = plans.load_model(folder, device=device, dtype="float32", context_length=4)
    assert model.facts["ops"] == "triton"
    return model


@contextlib.contextmanager
def _captures(side_effect=cuda_graphs.DecodeGraphs.__init__):
    graphs = cuda_graphs.DecodeGraphs
    with mock.patch.object(graphs, "__init__", autospec=True, side_effect=side_effect) as captures:
        yield captures


def _update(weights):
    tensors = {name: as_raw(as_tensor(weights.read(name)).flip(0)) for name in weights.shapes}
    weights.prepare_swap(weights.stage(tensors), with_checksum=False).commit()


def _decode(model):
    """Return a decode step's logprobs, which must be those of a prompt, where no graph runs."""
    prompted, decoded = _run(model, [5, 9], 0), _run(model, [9], 1)
    torch.testing.assert_close(decoded, prompted, atol=1e-4, rtol=0)
    return decoded


def _run(model, token_ids, start):
    pick = Pick(position=1, sampling=plans.GREEDY, logprobs=Logprobs(token_ids=tuple(range(20))))
    (outcome,) = model.runner.run(StepPlan([Span(token_ids, start, [0], [pick])], []))
    return torch.tensor(outcome.tokens[0].requested_logprobs)
