"""The reference agrees with PyTorch, so that agreeing with the reference means something."""

import numpy as np
import pytest
import torch
from reference import contract

from convplan import ConvDescriptor


@pytest.mark.parametrize(
    "keywords",
    [{"padding_mode": mode} for mode in ("zeros", "reflect", "replicate", "circular")]
    + [{"transposed": True, "output_padding": (1, 2)}],
)
def test_reference_matches_pytorch(keywords):
    geometry = {"stride": (2, 3), "dilation": (3, 1), "padding": (2, 1), "groups": 2}
    module = torch.nn.ConvTranspose2d if "transposed" in keywords else torch.nn.Conv2d
    rest = {name: value for name, value in keywords.items() if name != "transposed"}
    torch.manual_seed(0)
    conv = module(4, 6, (3, 2), bias=False, dtype=torch.float64, **geometry, **rest)
    x = torch.randn(2, 4, 9, 7, dtype=torch.float64, requires_grad=True)
    y = conv(x)
    dy = torch.randn_like(y)
    y.backward(dy)
    desc = ConvDescriptor(x.shape, conv.weight.shape, **geometry, **keywords)
    arrays = [each.detach().numpy() for each in (x, conv.weight, dy)]
    for pass_name, want in (("fwd", y), ("bwd", x.grad), ("upd", conv.weight.grad)):
        np.testing.assert_allclose(contract(desc, pass_name, *arrays), want.detach().numpy(), atol=1e-12)
