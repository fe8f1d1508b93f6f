"""A file of many tensors is read in linear time, and its large ones do not stay in memory."""

from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from sglang_ref_server.model.stored import index_tensors, plain


@pytest.mark.parametrize(("count", "size", "openings"), [(200, 16, 1), (3, 1 << 14, 3)])
def test_only_small_tensors_share_an_opening(tmp_path, count, size, openings):
    saved = {f"t{index}": torch.randn(size) for index in range(count)}
    save_file(saved, tmp_path / "model.safetensors")
    with mock.patch.object(plain, "safe_open", wraps=plain.safe_open) as spy:
        found = {name: each.read() for name, each in index_tensors(tmp_path).items()}
    torch.testing.assert_close(found, saved, rtol=0, atol=0)
    assert spy.call_count == openings
