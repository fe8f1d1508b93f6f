"""However the torch path stores a matrix, it must not round one weight."""

import pytest
import torch

from sglang_ref_server.model.ops.torch_linear import fastest_linear


@pytest.mark.parametrize("size", [0, 1e-30, 1e-6, 1, 1e9])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("outlier", [1, 1e-15])
def test_the_identity_gives_back_every_weight(size, dtype, outlier):
    weight = torch.randn(37, 21, generator=torch.Generator().manual_seed(0)) * size
    weight[0, 0] *= outlier
    weight, bias = weight.to(dtype).float(), torch.arange(37.0) * size
    weight[weight.abs() < 1e-37] = 0  # Libraries may flush subnormals.
    assert torch.equal(fastest_linear(weight, None)[0](torch.eye(21)), weight.T)
    added = fastest_linear(weight, bias)[0](torch.eye(21), add_to=-weight.T.contiguous())
    torch.testing.assert_close(added, bias.expand(21, 37), rtol=1e-5, atol=1e-5 * size)
