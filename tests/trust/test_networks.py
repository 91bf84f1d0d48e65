"""Random graphs against the definitions of their layers: in any layout, fused, in bands, and in a poisoned arena."""

import math
import random

import companion_reference
import numpy as np
import pytest
import reference
from effort import either
from graphs import run
from poisoning import poisoned_arena  # noqa: F401

import convplan
from convplan import ConvDescriptor, ElementwiseDescriptor, NormDescriptor, PoolDescriptor, ResizeDescriptor

CHANNELS = (16, 16, 32, 32, 48, 3, 8, 20)
SIZES = ((300,), (40, 9), (26, 12), (7, 7), (21, 3, 4))
ACTIVATIONS = ("relu", "relu", "silu", "tanh", "abs", ("clamp", -1, 2), ("leaky_relu", 0.25))


class RandomGraph:
    """Each step gives a value of the graph and, from the definition, the array that it must hold."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.inputs, self.wanted = convplan.Graph(), {}, {}
        sizes = self.rng.choice(SIZES)
        self.rank = len(sizes)
        self.values = [self.new_input((self.rng.choice([1, 1, 2]), self.rng.choice(CHANNELS), *sizes))]
        steps = [self.convolution] * 6 + [self.activation, self.binary] * 3
        steps += [self.per_channel, self.norm, self.pool, self.resize, self.concat, self.channels, self.pad]
        while len(self.values) < 9:
            source = self.values[-1] if self.rng.random() < 0.8 else self.rng.choice(self.values)
            try:
                value, array = self.rng.choice(steps)(*source)
            except convplan.DescriptorError:  # the image has become too small for the window
                continue
            if array.size < 100_000:
                self.values.append((value, array))
        for number in {8, *self.rng.sample(range(9), self.rng.choice([0, 0, 1, 2]))}:
            value, self.wanted[f"y{number}"] = self.values[number]
            self.graph.output(f"y{number}", value, layout=self.layout())

    def layout(self):
        tag = "NC" + "DHW"[-self.rank :]
        return self.rng.choice(["channels_first", "channels_last", f"{tag}16c", f"{tag}16c", f"{tag}8c"])

    def array(self, *shape, scale=1):
        return (scale * self.numbers.standard_normal(shape)).astype("float32")

    def new_input(self, shape):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.array(*shape)
        return self.graph.input(name, shape, layout=self.layout()), self.inputs[name]

    def layer(self, desc, pairs, **constants):
        value = self.graph.add(desc, **{role: value for role, (value, _) in pairs.items()}, **constants)
        data = {role: array for role, (_, array) in pairs.items()} | constants
        if isinstance(desc, ConvDescriptor):
            return value, reference.expected(desc, "fwd", data | {"output": np.empty(0)})["output"]
        if isinstance(desc, NormDescriptor):  # whose definition always goes back too
            data["grad_output"] = np.zeros(value.shape)
        return value, companion_reference.expected(desc, data)["output"]

    def convolution(self, x, array):
        choose, inputs = self.rng.choice, x.shape[1]
        taps, outputs = choose([1, 1, 1, 3, 3, 2]), choose([*CHANNELS, inputs, inputs, inputs])
        groups = inputs if inputs == outputs and choose([True, False]) else 1
        transposed = self.rng.random() < 0.08
        channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
        fan_in = inputs // groups * taps**self.rank
        constants = {"filter": self.array(*channels, *[taps] * self.rank, scale=1 / math.sqrt(fan_in))}
        constants |= {role: self.array(outputs) for role in ("bias", "scale") if self.rng.random() < 0.3}
        desc = ConvDescriptor(
            x.shape,
            constants["filter"].shape,
            stride=[choose([1, 1, 1, 2]), *[1] * (self.rank - 1)],
            padding=choose([taps // 2, taps // 2, 0]),
            groups=groups,
            transposed=transposed,
            bias="bias" in constants,
            scaled="scale" in constants,
        )
        return self.layer(desc, {"input": (x, array)}, **constants)

    def activation(self, x, array):
        return self.layer(ElementwiseDescriptor(x.shape, [self.rng.choice(ACTIVATIONS)]), {"input": (x, array)})

    def other_like(self, x, axes=slice(None)):
        alike = [pair for pair in self.values if pair[0] is not x and pair[0].shape[axes] == x.shape[axes]]
        return self.rng.choice(alike) if alike and self.rng.random() < 0.8 else self.new_input(x.shape)

    def binary(self, x, array):
        pairs = self.rng.sample([(x, array), self.other_like(x)], 2)
        desc = ElementwiseDescriptor(x.shape, [self.rng.choice(["add", "add", "mul", "sub", "max"])])
        return self.layer(desc, dict(zip(("input", "residual"), pairs, strict=True)))

    def per_channel(self, x, array):
        shape = (self.rng.choice([1, x.shape[0]]), x.shape[1], *[1] * self.rank)
        desc = ElementwiseDescriptor(x.shape, [self.rng.choice(["add", "mul"])], residual_shape=shape)
        if self.rng.random() < 0.5:
            return self.layer(desc, {"input": (x, array), "residual": self.new_input(shape)})
        return self.layer(desc, {"input": (x, array)}, residual=self.array(*shape))

    def norm(self, x, array):
        constants = {role: self.array(x.shape[1]) for role in ("scale", "bias")}
        if self.rng.random() < 0.5:
            constants |= {"running_mean": self.array(x.shape[1]), "running_variance": 1 + self.array(x.shape[1]) ** 2}
            desc = NormDescriptor(x.shape, statistics="running")
        else:  # a large epsilon, or a constant channel would magnify rounding
            desc = NormDescriptor(x.shape, kind=self.rng.choice(["batch", "instance", "group", "layer"]), epsilon=0.5)
        return self.layer(desc, {"input": (x, array)}, **constants)

    def pool(self, x, array):
        choose = self.rng.choice
        window = {"stride": choose([1, 2]), "padding": choose([0, 1]), "kind": choose(["max", "average"])}
        return self.layer(PoolDescriptor(x.shape, choose([2, 3]), **window), {"input": (x, array)})

    def resize(self, x, array):
        sizes = [size * self.rng.choice([1, 2, 2, 3]) for size in x.shape[2:]]
        desc = ResizeDescriptor(x.shape, sizes, kind=self.rng.choice(["nearest", "nearest", "linear"]))
        return self.layer(desc, {"input": (x, array)})

    def concat(self, x, array):
        values, arrays = zip(*self.rng.sample([(x, array), self.other_like(x, slice(2, None))], 2), strict=True)
        return self.graph.concat(values), np.concatenate(arrays, 1)

    def channels(self, x, array):
        start, stop = self.rng.choice([(0, 16), (16, 32), (8, 16), (1, 3)])
        return self.graph.channels(x, start, stop), array[:, start:stop]

    def pad(self, x, array):
        padding = [(self.rng.choice([0, 1]), self.rng.choice([0, 1, 2])) for _ in range(self.rank)]
        mode, in_numpy = self.rng.choice([("zeros", "constant"), ("replicate", "edge")])
        return self.graph.pad(x, padding, mode=mode), np.pad(array, [(0, 0), (0, 0), *padding], in_numpy)


@pytest.mark.usefixtures("poisoned_arena")
@pytest.mark.parametrize("seed", range(either(8, 2000)))
def test_a_random_graph(seed, banding):
    made = RandomGraph(seed)
    if seed % 4:
        banding(16 << 10 << seed % 4 // 2)
    network = convplan.create_network(made.graph, threads=(1, 2, 3, 16, 5)[seed % 5])
    found = run(network, made.inputs)
    for name, wanted in made.wanted.items():
        error = np.abs(found[name] - wanted).max() / max(np.abs(wanted).max(), 1)
        assert error < 1e-4, f"{name}\n{network.explain()}"


@pytest.mark.usefixtures("poisoned_arena")
@pytest.mark.parametrize("seed", either([*range(6), 45, 174], range(1000)))  # those two have prologues
def test_a_random_graph_at_medium_precision(seed, banding):
    made = RandomGraph(seed)
    if seed % 2:
        banding(16 << 10)
    network = convplan.create_network(made.graph, threads=2, precision="medium")
    found = run(network, made.inputs)
    for name, wanted in made.wanted.items():
        assert np.linalg.norm(found[name] - wanted) <= 2e-2 * np.linalg.norm(wanted), f"{name}\n{network.explain()}"
