"""Seeded random ONNX models, with branches, shared values, moved axes and operators that exporters spell out."""

import math
import random

import torch
import torch.nn.functional as F
from mirror import Mirror, Run, Term
from onnx_models import Model
from random_graphs import CHANNELS, normalised, per_channel, pooled, resized

ACTIVATIONS = [  # each on a model and a name, and then on a tensor
    *[(lambda m, x: m.Relu(x), F.relu)] * 4,
    (lambda m, x: m.Tanh(x), torch.tanh),
    (lambda m, x: m.Elu(x), F.elu),
    (lambda m, x: m.Gelu(x), F.gelu),
    (lambda m, x: m.Softplus(x), F.softplus),
    (lambda m, x: m.LeakyRelu(x, alpha=0.25), lambda x: F.leaky_relu(x, 0.25)),
    (lambda m, x: m.Clip(x, 0.0, 6.0), F.relu6),
    (lambda m, x: m.Mul(x, m.Sigmoid(x)), F.silu),
    (lambda m, x: m.Div(m.Mul(x, m.Clip(m.Add(x, 3.0), 0.0, 6.0)), 6.0), F.hardswish),
    (lambda m, x: m.Mul(m.Mul(x, m.Add(m.Erf(m.Div(x, 2**0.5)), 1.0)), 0.5), F.gelu),
    (lambda m, x: m.Where(m.Greater(x, 0.0), x, m.Neg(x)), torch.abs),
    (lambda m, x: m.Where(m.IsNaN(x), 0.0, x), torch.nan_to_num),
    (lambda m, x: m.Softmax(x, axis=1), lambda x: x.softmax(1)),
    (lambda m, x: m.Sub(1.0, x), lambda x: 1 - x),
]
BINARY = [*[("Add", torch.add)] * 3, ("Mul", torch.mul), ("Sub", torch.sub), ("Max", torch.maximum)]


class RandomOnnxGraph(Mirror):
    """Each step takes a name, its term and its shape. It adds nodes, and gives their result's name and term."""

    def __init__(self, seed, length, is_open):
        super().__init__(seed)
        self.rng = rng = random.Random(seed)
        shape = rng.choice([1, 1, 2]), rng.choice(CHANNELS), *rng.choice([(70,), (20, 9), (12, 14), (7, 7), (9, 3, 4)])
        self.rank, self.inputs["x"] = len(shape) - 2, self.array(*shape)
        self.m = Model(x=(*shape[:2], "length", *shape[3:]) if is_open else shape)
        self.values = [("x", "x", shape)]
        steps = [self.convolution] * 6 + [self.activation] * 4 + [self.binary] * 3 + [self.concat, self.norm] * 2
        steps += [self.broadcast, self.linear, self.gate, self.pool, self.resize, self.pad, self.slice, self.shuffle]
        while len(self.values) <= length:
            source = self.values[-1] if rng.random() < 0.8 else rng.choice(self.values)
            self.append(rng.choice(steps) if len(self.values) > 1 else self.convolution, source)
        for name, term, _ in [self.values[-1], *rng.sample(self.values[1:], rng.choice([0, 0, 1, 2]))]:
            self.outputs[name] = term
        self.proto = self.m.proto(*self.outputs)

    def append(self, step, source):
        """A step that PyTorch refuses, or whose result is tiny or large, is dropped."""
        nodes = len(self.m.nodes)
        name, term = step(*source)
        try:
            shape = tuple(Run(self.inputs, self.weights).of(term).shape)
        except RuntimeError:
            shape = (0, 0)
        if min(shape[1:]) > 1 and math.prod(shape) < 40_000:
            self.values.append((name, term, shape))
        else:
            del self.m.nodes[nodes:]

    def term(self, function, term, *arrays):
        return Term(function, (term, *map(self.weight, arrays)))

    def convolution(self, x, term, shape):
        choose, inputs, rank = self.rng.choice, shape[1], self.rank
        taps, outputs = choose([1, 1, 3, 3, 3, 2]), choose([*CHANNELS, inputs, inputs, inputs])
        groups, transposed = choose([1, inputs]) if inputs == outputs else 1, self.rng.random() < 0.1
        stride, padding, dilation = choose([1, 1, 1, 2]), choose([taps // 2, taps // 2, 0]), choose([1] * 7 + [2])
        channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
        arrays = [self.array(*channels, *[taps] * rank, scale=(inputs // groups * taps**rank) ** -0.5)]
        arrays += choose([[], [self.array(outputs)]])
        name = (self.m.ConvTranspose if transposed else self.m.Conv)(
            x, *arrays, strides=[stride] * rank, pads=[padding] * 2 * rank, dilations=[dilation] * rank, group=groups
        )
        function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        keywords = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return name, self.term(lambda *operands: function(*operands, **keywords), term, *arrays)

    def activation(self, x, term, shape):
        nodes, function = self.rng.choice(ACTIVATIONS)
        return nodes(self.m, x), self.term(function, term)

    def beside(self, x, term, shape, axes):
        """The names and the terms of this value and of one that is as large along `axes`, in either order."""
        other = self.rng.choice([each[:2] for each in self.values if each[2][axes] == shape[axes]])
        return zip(*self.rng.sample([(x, term), other], 2), strict=True)

    def binary(self, *source):
        (names, terms), (kind, function) = self.beside(*source, slice(None)), self.rng.choice(BINARY)
        return getattr(self.m, kind)(*names), Term(function, terms)

    def concat(self, *source):
        names, terms = self.beside(*source, slice(2, None))
        return self.m.Concat(*names, axis=1), Term(lambda *parts: torch.cat(parts, 1), terms)

    def broadcast(self, x, term, shape):
        kind, function = self.rng.choice([*BINARY, ("PRelu", lambda x, slope: torch.where(x < 0, x * slope, x))])
        array = self.array(*self.rng.choice([(shape[1], *[1] * self.rank), (1,)]))
        return getattr(self.m, kind)(x, array), self.term(function, term, array)

    def norm(self, x, term, shape):
        """With a large epsilon, or a constant channel would magnify rounding."""
        m, kind = self.m, self.rng.choice(["running", "running", "instance", "layer"])
        scale, bias, mean, variance = (self.array(shape[1]) for _ in range(4))
        if kind == "running":
            name = m.BatchNormalization(x, scale, bias, mean, variance**2, epsilon=0.5)
            function = lambda x, *vectors: F.batch_norm(x, *(each.detach() for each in vectors), eps=0.5)  # noqa: E731
            return name, self.term(function, term, mean, variance**2, scale, bias)
        if kind == "instance":
            name = m.InstanceNormalization(x, scale, bias, epsilon=0.5)
        else:
            centred = m.Sub(x, m.ReduceMean(x, [1]))
            name = m.Div(centred, m.Sqrt(m.Add(m.ReduceMean(m.Pow(centred, 2.0), [1]), 0.5)))
            name = m.Add(m.Mul(name, scale.reshape(-1, *[1] * self.rank)), bias.reshape(-1, *[1] * self.rank))
        return name, self.term(
            lambda x, scale, bias: normalised(x, kind, 0.5) * per_channel(scale, x) + per_channel(bias, x),
            term,
            scale,
            bias,
        )

    def linear(self, x, term, shape):
        m, last = self.m, self.rank + 1
        array = self.array(shape[1], self.rng.choice(CHANNELS), scale=shape[1] ** -0.5)
        name = m.MatMul(m.Transpose(x, perm=[0, *range(2, last + 1), 1]), array)
        name = m.Transpose(name, perm=[0, last, *range(1, last)])
        return name, self.term(lambda x, weights: (x.movedim(1, -1) @ weights).movedim(-1, 1), term, array)

    def gate(self, x, term, shape):
        name, pixels = self.m.Mul(x, self.m.Sigmoid(self.m.GlobalAveragePool(x))), tuple(range(2, len(shape)))
        return name, self.term(lambda x: x * x.mean(pixels, keepdim=True).sigmoid(), term)

    def pool(self, x, term, shape):
        kind, (taps, stride, padding) = self.rng.choice(["max", "average"]), self.rng.choice([(2, 2, 0), (3, 1, 1)])
        window = {"kernel_shape": [taps], "strides": [stride], "pads": [padding] * 2}
        window = {name: numbers * self.rank for name, numbers in window.items()}
        name = self.m.MaxPool(x, **window) if kind == "max" else self.m.AveragePool(x, count_include_pad=1, **window)
        return name, self.term(lambda x: pooled(x, kind, taps, stride, padding), term)

    def resize(self, x, term, shape):
        kind = self.rng.choice(["nearest", "linear"])
        name = self.m.Resize(x, "", [1.0, 1.0, *[2.0] * self.rank], mode=kind)
        return name, self.term(lambda x: resized(x, kind, scale_factor=2), term)

    def pad(self, x, term, shape):
        low, high = (self.rng.choices([0, 1, 2], k=self.rank) for _ in range(2))
        mode, theirs = self.rng.choice([("constant", "constant"), ("edge", "replicate"), ("reflect", "reflect")])
        pads = [each for pair in zip(low[::-1], high[::-1], strict=True) for each in pair]
        return self.m.Pad(x, [0, 0, *low, 0, 0, *high], mode=mode), self.term(lambda x: F.pad(x, pads, theirs), term)

    def slice(self, x, term, shape):
        axis, *limits = self.rng.choice([(1, 0, 16, 1), (1, 16, 32, 1), (1, 3, 9, 1), (2, 1, -1, 1), (2, 1, 10**6, 2)])
        start, stop, step = ([each] for each in limits)
        name = self.m.Slice(x, start, stop, [axis], step)
        return name, self.term(lambda x: x[(*[slice(None)] * axis, slice(*limits))], term)

    def shuffle(self, x, term, shape):
        """Of the channels, with shapes that are computed as the model runs."""
        m, whole = self.m, self.m.Shape(x)
        halves = m.Reshape(x, m.Concat([0, 2, -1], m.Slice(whole, [2], [9]), axis=0))
        name = m.Reshape(m.Transpose(halves, perm=[0, 2, 1, *range(3, self.rank + 3)]), whole)
        return name, self.term(lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2), term)
