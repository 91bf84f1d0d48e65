"""The operators that the back end shares with ONNX sessions: each agrees with eager PyTorch, and cuts no network."""

import copy

import pytest
import torch
import torch.nn.functional as F
from effort import either
from torch import nn
from torch.testing import assert_close
from torch_fixtures import fresh_torch  # noqa: F401

from convplan.torch import explain

SHAPES = [(2, 3, 6, 10), (3, 3, 8, 14)]

# Those that share a model take one compilation between them.
OPERATORS = {
    "softmax": lambda y: [y.softmax(axis) for axis in (0, 1, 2, -1)],
    "log_softmax": lambda y: [y.log_softmax(axis) for axis in (0, 2, -1)],
    "cat": lambda y: [torch.cat([y, y.tanh(), y], axis) for axis in (0, 2, -1)],
    "broadcasting": lambda y: [
        operator(y.mean(3, keepdim=True), y.mean(2, keepdim=True).exp())
        for operator in (torch.add, torch.sub, torch.mul, torch.div, torch.maximum)
    ],
    "broadcasting over channels": lambda y: [y.mean(1, keepdim=True) * y.mean((2, 3), keepdim=True)],
    "a small first operand": lambda y: [
        operator(y.mean((2, 3), keepdim=True), y.exp()) for operator in (torch.sub, torch.div, torch.minimum)
    ],
    "erf and softplus": lambda y: [y.erf(), F.softplus(y), F.softplus(y, 2.5), F.softplus(y, -2, 0.5)],
    "activations": lambda y: [F.mish(y), F.selu(y), F.celu(y, 0.5), y.clamp(-0.2, 0.3), y.clamp(max=0.1), y.round()],
    "powers": lambda y: [y**3, y**4, y.exp() ** 0.5, y.exp() ** -0.5, 2 / y.exp(), 1 - y],
    "sums": lambda y: [y * y.sum(1, keepdim=True), y * y.sum((2, 3), keepdim=True)],
    "slices": lambda y: [y[:, :, ::2], y[..., 1::3], y[..., 1:-2:2], *y.chunk(2, -1)],
}
AT_FIXED_SIZES = {
    "layer norm over several axes": lambda y: [F.layer_norm(y, y.shape[2:])],
    "padding with a value": lambda y: [F.pad(y, (1, 2, -1, 1), value=-1.5)],
    "pixel_unshuffle": lambda y: [F.pixel_shuffle(F.pixel_unshuffle(y, 2).tanh(), 2)],
}


class Between(nn.Module):
    """A convolution before the function and one after each of its results, so that a fallback would cut the network."""

    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.last = function, nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        return [self.last(each) for each in self.function(self.first(x))]


def results_and_gradients(run, model, x):
    results = run(x)
    if not torch.is_grad_enabled():
        return results
    return [*results, *torch.autograd.grad(sum(each.sin().sum() for each in results), [x, *model.parameters()])]


def check(model, inputs, dynamic=False, **tolerances):
    twin, fast = copy.deepcopy(model), torch.compile(model, backend="convplan", fullgraph=True, dynamic=dynamic)
    for x in inputs:
        x.requires_grad_(torch.is_grad_enabled())
        assert_close(results_and_gradients(fast, model, x), results_and_gradients(twin, twin, x), **tolerances)
        text = str(explain(fast, x))
        assert "1 network and" in text and "aten." not in text, text


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", [*OPERATORS, *AT_FIXED_SIZES])
def test_at_fixed_sizes(name, is_training):
    with torch.set_grad_enabled(is_training):
        check(Between((OPERATORS | AT_FIXED_SIZES)[name]), [torch.randn(SHAPES[0])], rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(
    "name, is_training",
    [(name, way) for number, name in enumerate(OPERATORS) for way in either([number % 2 == 0], [False, True])],
)
def test_at_symbolic_sizes(name, is_training):
    with torch.set_grad_enabled(is_training):
        inputs = [torch.randn(shape, dtype=torch.float64) for shape in SHAPES]
        check(Between(OPERATORS[name]).double(), inputs, dynamic=True, rtol=1e-9, atol=1e-9)


class OnValues(nn.Module):
    """The function sees the input's own values, since the convolution multiplies them by 1."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("one", torch.ones(1, 1, 1))

    def forward(self, x):
        return self.function(F.conv1d(x, self.one))


@pytest.mark.parametrize(
    "function",
    [
        lambda y: [F.softplus(y, 2, 2), F.softplus(y, 1, -1), F.softplus(y, 1, 0)],
        lambda y: [y.clamp(-1, 1), y.clamp(min=0)],
        lambda y: [y.mean(2, keepdim=True) / (y.abs() + 1), 3 / (y.abs() + 1)],
    ],
    ids=["softplus at its threshold", "clamp at its bounds", "a divisor of exactly 1"],
)
def test_gradients_at_kinks(function):
    check(OnValues(function), [torch.tensor([[[-30, -1.001, -1, -0.999, 0, 1e-6, 0.999, 1, 1.001, 30]]])])


def test_softplus_keeps_infinities_and_nan():
    x = torch.tensor([[[-torch.inf, -1e30, 1e30, torch.inf, torch.nan]]])
    with torch.no_grad():
        check(OnValues(lambda y: [F.softplus(y), F.softplus(y, 2, 1)]), [x], equal_nan=True)


def test_in_bfloat16():
    def function(y):
        gate = y.mean(3, keepdim=True) * y.mean(2, keepdim=True)
        return [F.softplus(y, 2, 1), y.softmax(-1), torch.cat([y, gate], 2), 0.3 - y, F.pad(y, (1, 1), value=2.0)]

    with torch.no_grad():
        check(Between(function).bfloat16(), [torch.randn(SHAPES[0]).bfloat16()], rtol=0.02, atol=0.02)
