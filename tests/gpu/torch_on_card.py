"""The fixtures of every test of PyTorch's CUDA tensors."""

import pytest
import torch
from oneshot_calls import empty_caches  # noqa: F401
from torch_fixtures import fresh_torch  # noqa: F401


@pytest.fixture(autouse=True)
def pytorch_on_the_card(card, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
