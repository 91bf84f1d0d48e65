"""The fixtures of every test of PyTorch's CUDA tensors."""

import types

import pytest
import torch
from oneshot_calls import empty_caches  # noqa: F401
from torch_fixtures import fresh_torch  # noqa: F401


@pytest.fixture(autouse=True)
def pytorch_on_the_card(card, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if not hasattr(torch._C._autograd, "_make_saved_tensor"):
        monkeypatch.setattr(torch._C._autograd, "_make_saved_tensor", make_saved_tensor, raising=False)


class _Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, anchor, tensors):
        ctx.save_for_backward(*tensors)
        return anchor.clone()


@torch.enable_grad()
def make_saved_tensor(tensor, is_output):
    """All that training lacks in PyTorch 2.11. With it, a machine that has only that version can test the rest."""
    keeper = _Keeping.apply(torch.empty(0, requires_grad=True), [tensor])
    return types.SimpleNamespace(unpack=lambda: keeper.grad_fn.saved_tensors[0])
