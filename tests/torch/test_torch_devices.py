"""Devices that convplan has no kernels for, with "meta" for MPS and the like. tests/gpu/ has the unusable cards."""

import pytest
import torch
from torch_fixtures import fresh_torch  # noqa: F401

import convplan.torch

REASON = "convplan has no kernels for the device meta"


def test_explain_says_why_pytorch_runs_the_convolutions():
    model, x = convplan.torch.Conv2d(2, 3, 1, device="meta"), torch.ones(1, 2, 4, 4, device="meta")
    assert convplan.torch.explain(model, x) == f"PyTorch runs 1 convolution itself, because {REASON}"
    fast = torch.compile(model, backend="convplan", fullgraph=True)
    assert convplan.torch.explain(fast, x).startswith(f"graph 1: it has no network, because {REASON}")
    with torch.no_grad():
        assert f"(aten.convolution.default): {REASON}" in convplan.torch.explain(fast, x)


def test_the_option_for_cuda_is_checked_on_any_device():
    with pytest.raises(RuntimeError, match="the option cuda_networks must be True or False"):
        torch.compile(torch.nn.Conv1d(1, 1, 1), backend="convplan", options={"cuda_networks": 1})(torch.ones(1, 1, 1))
