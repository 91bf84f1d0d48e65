"""Comparisons, logic and selection through the compile back end."""

import operator

import pytest
import torch

import convplan.torch

ODD = torch.tensor([-torch.inf, -1, -0.0, 0, 0.1, 1, torch.inf, torch.nan])


class AfterConvolution(torch.nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.conv, self.rest = torch.nn.Conv1d(1, 1, 1, bias=False), rest
        torch.nn.init.ones_(self.conv.weight)
        self.register_buffer("is_even", torch.arange(8) % 2 == 0)

    def forward(self, x, *others):
        return self.rest(self, self.conv(x), *others)


def compiled(rest, **keywords):
    torch.compiler.reset()
    model = AfterConvolution(rest)
    return model, torch.compile(model, backend="convplan", **keywords)


def networks_alone(fast, *inputs):
    lines = convplan.torch.explain(fast, *inputs).splitlines()
    return "1 network " in "".join(lines) and not [
        each for each in lines if "PyTorch runs" in each and "view" not in each
    ]


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
@torch.no_grad()
def test_every_pair_of_odd_numbers(name):
    def rest(model, x, y):
        holds = getattr(operator, name)(x, y)
        either = (~holds | x.isnan()) ^ (getattr(operator, name)(x, 0.1) & model.is_even)
        return holds, either.float(), torch.where(holds, x, y), x.masked_fill(either, -torch.inf), x * holds, x.bool()

    (model, fast), inputs = compiled(rest), (ODD.reshape(8, 1, 1).repeat(1, 1, 8), ODD)
    torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=0, atol=0, equal_nan=True)
    assert networks_alone(fast, *inputs)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_mask_of_padding_comes_in_as_booleans(dynamic, dtype):
    model, fast = compiled(lambda _, x, mask: x.masked_fill(~mask.unsqueeze(1).expand_as(x), 0.3), dynamic=dynamic)
    model.to(dtype)
    for length in (9, 14)[: 1 + dynamic]:
        x, mask = torch.randn(3, 1, length, dtype=dtype), torch.randn(3, length) > 0
        torch.testing.assert_close(fast(x, mask), model(x, mask), rtol=0, atol=0)
    assert networks_alone(fast, x, mask)


def test_training_selects_in_the_network_and_compares_outside_it():
    def rest(model, x, mask, y):
        return torch.where(y > 0, x, 2 * x).masked_fill(mask, 5)

    model, fast = compiled(rest)
    inputs = torch.randn(3, 1, 8), torch.randn(3, 1, 8) > 0, torch.randn(8, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(each(*inputs).square().sum(), [model.conv.weight, inputs[2]], allow_unused=True)
        for each in (fast, model)
    )
    torch.testing.assert_close(ours, theirs)
    text = convplan.torch.explain(fast, *inputs)
    assert "1 network " in text and "only for inference" in text


@torch.no_grad()
def test_arithmetic_on_booleans_alone_stays_with_pytorch():
    model, fast = compiled(lambda _, x: ((x > 0) + (x > 1), (x > 0) * 3, torch.cat([x > 0, x < 0]), (x > 0).sum(2)))
    x = torch.randn(3, 1, 8)
    torch.testing.assert_close(fast(x), model(x))
