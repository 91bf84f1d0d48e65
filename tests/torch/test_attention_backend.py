"""Attention and products of activations through the compile back end."""

import pytest
import torch
from torch.nn import functional

import convplan.torch


class Block(torch.nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.conv, self.qkv, self.mix = torch.nn.Conv2d(3, 32, 3), torch.nn.Linear(32, 96), mix

    def forward(self, x):
        tokens = self.conv(x).flatten(2).mT
        q, k, v = self.qkv(tokens).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()
        return tokens + self.mix(q, k, v).transpose(1, 2).flatten(2)


MIXES = {
    "plain": functional.scaled_dot_product_attention,
    "causal": lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.3),
    "biased": lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, k.mT[:, :, :1].tanh()),
    "spelt out": lambda q, k, v: (q @ k.mT / 4 + k.mT[:, :, :1]).softmax(-1) @ v,
    "filled": lambda q, k, v: (q @ k.mT / 4).masked_fill(k.mT[:, :, :1] > 0, -1e9).softmax(-1) @ v,
    "selected": lambda q, k, v: torch.where(k.mT[:, :1, :1] < 0.5, q @ k.mT, -torch.inf).softmax(-1) @ v,
    "booleans": lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, k.mT[:, :, :1] < 0.5),
}


def both(mix, **keywords):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = Block(MIXES[mix])
    return model, torch.compile(model, backend="convplan", **keywords)


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_inference_is_one_network_with_one_layer_of_attention(mix, dynamic):
    model, fast = both(mix, dynamic=dynamic)
    for x in [torch.randn(2, 3, 9, 11), *[torch.randn(3, 3, 14, 12)] * dynamic]:
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
    text = convplan.torch.explain(fast, x)
    assert "1 network " in text and text.count("attention 2x16") == 1 and "product of" not in text


@pytest.mark.parametrize("mix, words", [("spelt out", "upd of product of"), ("plain", "only for inference")])
def test_training_gives_pytorchs_gradients(mix, words):
    (model, fast), x = both(mix), torch.randn(2, 3, 9, 11)
    ours, theirs = (torch.autograd.grad(each(x).square().mean(), list(model.parameters())) for each in (fast, model))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert words in convplan.torch.explain(fast, x)
