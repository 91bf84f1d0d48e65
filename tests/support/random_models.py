"""Seeded random PyTorch models, with branches, shared and aliased values, in-place operators and unused results."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

ACTIVATIONS = [
    F.relu,
    F.relu,
    F.relu6,
    F.silu,
    F.gelu,
    torch.tanh,
    torch.sigmoid,
    F.hardswish,
    lambda x: F.relu6(x + 3) / 6,
    F.elu,
]
CHANNELS = [16, 16, 32, 32, 48, 1, 3, 8, 20]


class RandomModel(nn.Module):
    """Each call takes some earlier values and gives one more."""

    def __init__(self, seed, length=14, dtype=torch.float64):
        super().__init__()
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.rank, self.dtype = rng.choice([1, 2, 2, 2, 3]), dtype
        shape = rng.choice([1, 2]), rng.choice(CHANNELS), *[rng.choice([4, 5, 6]) for _ in range(self.rank)]
        self.example = torch.randn(shape, dtype=dtype)
        if self.rank > 1 and rng.random() < 0.5:
            self.example = self.example.movedim(1, -1).contiguous().movedim(-1, 1)
        self.parts, self.calls, self.values = nn.ModuleList(), [], [self.example]
        makers = [getattr(self, name) for name in dir(type(self)) if name.startswith("make_")]
        makers += [self.make_convolution] * 6 + [self.make_activation, self.make_binary, self.make_concat] * 3
        makers += self.favourites()
        while len(self.calls) < length:
            source = max(rng.randrange(len(self.values)) for _ in range(3))
            self.append(rng.choice(makers) if self.calls else self.make_convolution, source)
        self.results = [len(self.values) - 1, *rng.sample(range(len(self.values)), rng.randrange(4))]
        self.shapes = [tuple(each.shape) for each in self.values]
        del self.values, self.rng

    def forward(self, x):
        values = [x]
        for function, sources, part in self.calls:
            operands = [values[source] for source in sources]
            values.append(function(*operands) if part is None else function(self.parts[part], *operands))
        return [values[result] for result in self.results]

    def favourites(self):
        return []

    def append(self, maker, source):
        """A call that PyTorch refuses, or whose result is empty or large, is dropped."""
        self.part = None
        try:
            function, *others = maker(self.values[source])
            operands = [self.values[each].clone() for each in (source, *others)]
            with torch.no_grad():
                result = function(*operands) if self.part is None else function(self.parts[self.part], *operands)
        except (RuntimeError, ValueError, IndexError):
            return
        if 0 < result.numel() < 40_000 and result.dim() == self.rank + 2:
            self.calls.append((function, (source, *others), self.part))
            self.values.append(result)

    def module(self, name, *arguments, **keywords):
        module = getattr(nn, name.replace("?", f"{self.rank}d"))(*arguments, **keywords).to(self.dtype)
        if "Norm" in name or "PReLU" in name:
            for tensor in (*module.parameters(), *module.buffers()):
                if tensor.is_floating_point():
                    tensor.data.uniform_(0.5, 1.5)
        self.part = len(self.parts)
        self.parts.append(module)

    def like(self, x, axes=slice(None)):
        """The places of the values whose sizes along these axes are the same."""
        return [place for place, each in enumerate(self.values) if each.shape[axes] == x.shape[axes]]

    def make_convolution(self, x):
        rng, channels = self.rng, x.shape[1]
        outputs, groups = rng.choice([(rng.choice(CHANNELS), 1), (channels, 1), (channels, channels), (channels, 2)])
        taps, stride = rng.choice([1, 3, 3]), rng.choice([1, 1, 1, 1, 2])
        kind = "ConvTranspose?" if rng.random() < 0.12 else "Conv?"
        self.module(kind, channels, outputs, taps, stride, taps // 2, groups=groups, bias=rng.random() < 0.5)
        return [lambda module, x: module(x)]

    def make_block(self, x):
        """The usual chain, in place where models do that."""
        channels = x.shape[1]
        self.module("Conv?", channels, channels, 3, padding=1)
        self.module("BatchNorm?", channels, affine=self.rng.random() < 0.8)
        self.parts[-1] = nn.Sequential(self.parts[-2], self.parts[-1])
        return [lambda module, x, other: module(x).add_(other).relu_(), self.rng.choice(self.like(x))]

    def make_norm(self, x):
        channels = x.shape[1]
        name, *arguments = self.rng.choice(
            [("BatchNorm?", channels), ("GroupNorm", self.rng.choice([1, 2, 4]), channels), ("InstanceNorm?", channels)]
        )
        self.module(name, *arguments, affine=self.rng.random() < 0.7)
        return [lambda module, x: module(x)]

    def make_channels_last_layer(self, x):
        name, *arguments = self.rng.choice(
            [("LayerNorm", x.shape[1]), ("Linear", x.shape[1], self.rng.choice(CHANNELS))]
        )
        self.module(name, *arguments)
        return [lambda module, x: F.gelu(module(x.movedim(1, -1))).movedim(-1, 1)]

    def make_gate(self, x):
        self.module("Linear", x.shape[1], x.shape[1])
        pixels, ones = tuple(range(2, x.dim())), [1] * self.rank
        return [lambda module, x: x * module(x.mean(pixels)).sigmoid().view(*x.shape[:2], *ones).expand_as(x)]

    def make_activation(self, x):
        return [self.rng.choice([*ACTIVATIONS, lambda x: F.leaky_relu(x, 0.1), lambda x: x.softmax(1)])]

    def make_learnt_slope(self, x):
        self.module("PReLU", self.rng.choice([1, x.shape[1]]))
        return [lambda module, x: module(x)]

    def make_binary(self, x):
        function = self.rng.choice([torch.add, torch.add, torch.add, torch.mul, torch.sub, torch.maximum])
        return [function, self.rng.choice(self.like(x))]

    def make_broadcast(self, x):
        self.module("PReLU", x.shape[1])
        shape = -1, *[1] * self.rank
        functions = [
            lambda module, x: x * module.weight.view(shape) - module.weight.view(shape),
            lambda module, x: (1 - x) / 3 + 0.5,
            lambda module, x: (x - x.mean(1, keepdim=True)).pow(2),
        ]
        return [self.rng.choice(functions)]

    def make_concat(self, x):
        others = self.rng.choices(self.like(x, slice(2, None)), k=self.rng.choice([1, 1, 2]))
        return [lambda *parts: torch.cat(parts, 1), *others]

    def make_slice(self, x):
        start = self.rng.choice([0, 16, 16, 3])
        functions = [
            lambda x: x[:, start : start + 16],
            lambda x: x.chunk(2, 1)[1],
            lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
            lambda x: x[..., 1:],
        ]
        return [self.rng.choice(functions)]

    def make_write_through_a_view(self, x):
        def function(x):
            y = x * 2
            y[:, :1].relu_()
            return y

        return [function]

    def make_padded_convolution(self, x):
        mode, pads = self.rng.choice(["constant", "reflect", "replicate"]), self.rng.choices([0, 1, 2], k=2 * self.rank)
        if self.rng.random() < 0.3:
            return [lambda x: F.pad(x, pads, mode)]
        self.module("Conv?", x.shape[1], 16, 3, padding=self.rng.choice([0, 0, 1]))
        return [lambda module, x: module(F.pad(x, pads, mode))]

    def make_pool(self, x):
        function = getattr(F, f"{self.rng.choice(['max', 'avg'])}_pool{self.rank}d")
        numbers = self.rng.choice([(2, 2, 0), (3, 1, 1), (3, 2, 1)])
        return [lambda x: function(x, *numbers)]

    def make_upsampling(self, x):
        if self.rng.random() < 0.5:
            mode = self.rng.choice(["nearest", ["linear", "bilinear", "trilinear"][self.rank - 1]])
            return [lambda x: F.interpolate(x, scale_factor=2.0, mode=mode)]
        self.module("Conv?", x.shape[1], 16, 3, padding=self.rng.choice([0, 1]), groups=self.rng.choice([1, 2]))
        return [lambda module, x: module(F.interpolate(x, scale_factor=2.0))]

    def make_rearrangement(self, x):
        functions = [
            lambda x: x.transpose(1, 2),
            lambda x: x.transpose(-1, -2),
            lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
            lambda x: F.pixel_shuffle(x, 2),
            lambda x: x.reshape(x.shape[0], -1, *x.shape[2:-1], 1),
        ]
        return [self.rng.choice(functions)]

    def make_view_across_a_cut(self, x):
        self.module("Conv?", x.shape[1], x.shape[1], 1)
        view = self.rng.choice([lambda x: x[..., 1:], lambda x: torch.cat([x, x], 1).chunk(2, 1)[1], lambda x: x.mT])
        return [lambda module, x: module((y := view(x)) * module(y).cumsum(-1))]

    def make_foreign(self, x):
        return [self.rng.choice([lambda x: x.cumsum(-1), lambda x: x.flip(1), F.softplus])]


KINKS = [  # all at whole numbers
    F.relu,
    F.relu6,
    F.hardtanh,
    F.hardswish,
    F.leaky_relu,
    torch.abs,
    lambda x: F.hardtanh(x, -2.0, 0.0),
    lambda x: F.elu(x, 0.5),
    lambda x: F.threshold(x, 1.0, -1.0),
    lambda x: x.clamp(-1, 2),
    lambda x: x.clamp_min(0),
    lambda x: x.clamp_max(1),
    lambda x: torch.maximum(x, -x),
    lambda x: torch.minimum(x, x * x),
]


def on_whole_numbers(x):
    """Exactly, and with a slope of 1."""
    return (x.detach() * 2.718).round() + (x - x.detach())


def with_infinite_slope(x):
    return (x - x).sqrt()


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def _writing_through(alias):
    def function(x):
        y = x + 1
        alias(y).mul_(0.5)
        return y

    return function


def _gated_without_gradients(x):
    with torch.no_grad():
        gate = x.sigmoid()
    return x * gate


class RandomAutogradModel(RandomModel):
    """It sits on kinks and hides things from autograd. Its last result poisons any backward pass that visits it."""

    def forward(self, x):
        results = super().forward(x)
        return [*results, with_infinite_slope(results[-1])]

    def favourites(self):
        return [self.make_kink] * 8 + [self.make_detached] * 4

    def make_kink(self, x):
        if self.rng.random() < 0.15:
            self.module("PReLU", x.shape[1])
            return [lambda module, x: module(on_whole_numbers(x))]
        pool = getattr(F, f"max_pool{self.rank}d")
        function = self.rng.choice([*KINKS, lambda x: pool(x, 3, 1, 1)])
        return [lambda x: function(on_whole_numbers(x))]

    def make_detached(self, x):
        functions = [
            lambda x, other: x + other.detach(),
            lambda x, other: x * other[:, :1].detach(),
            lambda x, other: x + with_infinite_slope(other).detach(),
            lambda x, other: x * (with_infinite_slope(other) < 1),
            lambda x, other: x.detach(),
        ]
        return [self.rng.choice(functions), self.rng.choice(self.like(x))]

    def make_hidden_step(self, x):
        functions = [
            _writing_through(lambda y: y.detach()),
            _writing_through(lambda y: y.detach()[:, :1]),
            _writing_through(lambda y: y.mT.detach()),
            _writing_through(lambda y: y.data),
            _gated_without_gradients,
            Reversal.apply,
            lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
        ]
        return [self.rng.choice(functions)]

    def make_cast(self, x):
        return [lambda x: x.float().double()]

    def make_norm(self, x):
        """Eager PyTorch crashes if a channels-last group norm is asked for its parameters' gradients alone."""
        super().make_norm(x)
        return [lambda module, x: module(x.contiguous())]
