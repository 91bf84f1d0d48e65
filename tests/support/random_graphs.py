"""Seeded random graphs of layers, for inference and for training."""

import functools
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from mirror import Mirror, Term

import convplan
from convplan import ConvDescriptor, ElementwiseDescriptor, NormDescriptor, PoolDescriptor, ResizeDescriptor, training

CHANNELS = (16, 16, 32, 32, 48, 3, 8, 20)
ACTIVATIONS = [
    ("relu", F.relu),
    ("relu", F.relu),
    ("silu", F.silu),
    ("tanh", torch.tanh),
    ("abs", torch.abs),
    (("clamp", -1, 2), lambda x: x.clamp(-1, 2)),
    (("leaky_relu", 0.25), lambda x: F.leaky_relu(x, 0.25)),
]
BINARY = {"add": torch.add, "mul": torch.mul, "sub": torch.sub, "max": torch.maximum}


def per_channel(vector, x):
    return vector.view(-1, *[1] * (x.dim() - 2))


def normalised(x, kind, epsilon):
    pixels = tuple(range(2, x.dim()))
    axes = {"batch": (0, *pixels), "instance": pixels, "group": (1, *pixels), "layer": (1,)}[kind]
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.square().mean(axes, keepdim=True) + epsilon).sqrt()


def pooled(x, kind, taps, stride, padding):
    """The padding of an average is spelt out, as PyTorch refuses a 3-D image that is smaller than the window."""
    rank = x.dim() - 2
    if kind == "max":
        return getattr(F, f"max_pool{rank}d")(x, taps, stride, padding)
    return getattr(F, f"avg_pool{rank}d")(F.pad(x, [padding] * 2 * rank), taps, stride)


def resized(x, kind, **size):
    return F.interpolate(x, mode=kind if kind == "nearest" else ["", "bi", "tri"][x.dim() - 3] + kind, **size)


class RandomGraph(Mirror):
    """Each step takes and gives pairs: a value of the graph, and the term that it must equal."""

    SIZES = ((300,), (40, 9), (26, 12), (7, 7), (21, 3, 4))
    MOST_ELEMENTS = 100_000

    def __init__(self, seed):
        super().__init__(seed)
        self.rng, self.graph = random.Random(seed), convplan.Graph()
        sizes = self.rng.choice(self.SIZES)
        self.rank = len(sizes)
        self.values = [self.new_input((self.rng.choice([1, 1, 2]), self.rng.choice(CHANNELS), *sizes))]
        steps = [self.convolution] * 6 + [self.activation, self.binary] * 3
        steps += [self.broadcast, self.norm, self.pool, self.resize, self.concat, self.channels, self.pad]
        while len(self.values) < 9:
            source = self.values[-1] if self.rng.random() < 0.8 else self.rng.choice(self.values)
            try:
                value, term = self.rng.choice(steps)(*source)
            except convplan.DescriptorError:  # the image has become too small for the window
                continue
            if math.prod(value.shape) < self.MOST_ELEMENTS:
                self.values.append((value, term))
        for number in {8, *self.rng.sample(range(9), self.rng.choice([0, 0, 1, 2]))}:
            value, self.outputs[f"y{number}"] = self.values[number]
            self.graph.output(f"y{number}", value, layout=self.layout())

    def layout(self):
        tag = "NC" + "DHW"[-self.rank :]
        return self.rng.choice(["channels_first", "channels_last", f"{tag}16c", f"{tag}16c", f"{tag}8c"])

    def new_input(self, shape):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.array(*shape)
        return self.declared(name, shape), name

    def declared(self, name, shape):
        return self.graph.input(name, shape, layout=self.layout())

    def parameter(self, array):
        return array, self.weight(array)

    def layer(self, desc, function, **pairs):
        """`function` takes the roles in the order that they are given in."""
        value = self.graph.add(desc, **{role: value for role, (value, _) in pairs.items()})
        return value, Term(function, tuple(term for _, term in pairs.values()))

    def convolution(self, x, term):
        choose, inputs = self.rng.choice, x.shape[1]
        taps, outputs = choose([1, 1, 1, 3, 3, 2]), choose([*CHANNELS, inputs, inputs, inputs])
        groups = inputs if inputs == outputs and choose([True, False]) else 1
        transposed = self.rng.random() < 0.08
        shape = *((inputs, outputs // groups) if transposed else (outputs, inputs // groups)), *[taps] * self.rank
        weights = self.parameter(self.array(*shape, scale=1 / math.sqrt(inputs // groups * taps**self.rank)))
        vectors = {role: self.parameter(self.array(outputs)) for role in self.epilogue()}
        keywords = {"stride": [choose([1, 1, 1, 2]), *[1] * (self.rank - 1)], "groups": groups}
        keywords["padding"] = choose([taps // 2, taps // 2, 0])
        desc = ConvDescriptor(
            x.shape, shape, transposed=transposed, bias="bias" in vectors, scaled="scale" in vectors, **keywords
        )

        def function(x, weights, *others):
            y = getattr(F, f"conv{'_transpose' * transposed}{self.rank}d")(x, weights, **keywords)
            given = {role: per_channel(each, y) for role, each in zip(vectors, others, strict=True)}
            return y * given.get("scale", 1) + given.get("bias", 0)

        return self.layer(desc, function, input=(x, term), filter=weights, **vectors)

    def epilogue(self):
        return [role for role in ("bias", "scale") if self.rng.random() < 0.3]

    def activation(self, x, term):
        post_op, function = self.rng.choice(ACTIVATIONS)
        return self.layer(ElementwiseDescriptor(x.shape, [post_op]), function, input=(x, term))

    def other_like(self, x, axes=slice(None)):
        alike = [pair for pair in self.values if pair[0] is not x and pair[0].shape[axes] == x.shape[axes]]
        return self.rng.choice(alike) if alike and self.rng.random() < 0.8 else self.new_input(x.shape)

    def binary(self, x, term):
        first, second = self.rng.sample([(x, term), self.other_like(x)], 2)
        name = self.rng.choice(["add", "add", "mul", "sub", "max"])
        return self.layer(ElementwiseDescriptor(x.shape, [name]), BINARY[name], input=first, residual=second)

    def broadcast(self, x, term):
        shape, name = (self.rng.choice([1, x.shape[0]]), x.shape[1], *[1] * self.rank), self.rng.choice(["add", "mul"])
        other = self.new_input(shape) if self.rng.random() < 0.5 else self.parameter(self.array(*shape))
        desc = ElementwiseDescriptor(x.shape, [name], residual_shape=shape)
        return self.layer(desc, BINARY[name], input=(x, term), residual=other)

    def norm(self, x, term):
        vectors = {role: self.parameter(self.array(x.shape[1])) for role in ("scale", "bias")}
        if self.rng.random() < 0.5:
            running = {"running_mean": self.array(x.shape[1]), "running_variance": 1 + self.array(x.shape[1]) ** 2}
            vectors |= {role: (array, self.weight(array)) for role, array in running.items()}
            desc = NormDescriptor(x.shape, statistics="running")
        else:  # a large epsilon, or a constant channel would magnify rounding
            desc = NormDescriptor(x.shape, kind=self.rng.choice(["batch", "instance", "group", "layer"]), epsilon=0.5)

        def function(x, *vectors):
            scale, bias, *running = (per_channel(each, x) for each in vectors)
            if running:
                return (x - running[0]) / (running[1] + desc.epsilon).sqrt() * scale + bias
            return normalised(x, desc.kind, desc.epsilon) * scale + bias

        return self.layer(desc, function, input=(x, term), **vectors)

    def pool(self, x, term):
        choose = self.rng.choice
        window = {"stride": choose([1, 2]), "padding": choose([0, 1]), "kind": choose(["max", "average"])}
        taps = choose([2, 3])
        function = functools.partial(pooled, taps=taps, **window)
        return self.layer(PoolDescriptor(x.shape, taps, **window), function, input=(x, term))

    def resize(self, x, term):
        sizes = [size * self.rng.choice([1, 2, 2, 3]) for size in x.shape[2:]]
        desc = ResizeDescriptor(x.shape, sizes, kind=self.rng.choice(["nearest", "nearest", "linear"]))
        # Positions round as PyTorch's do in float32, which decides whether an outlier has a tiny weight or none.
        interpolates = desc.kind == "linear" and desc.output_shape != x.shape
        dtype = torch.float32 if interpolates else torch.float64
        return self.layer(desc, lambda x: resized(x.to(dtype), desc.kind, size=sizes).double(), input=(x, term))

    def concat(self, x, term):
        values, terms = zip(*self.rng.sample([(x, term), self.other_like(x, slice(2, None))], 2), strict=True)
        return self.graph.concat(values), Term(lambda *parts: torch.cat(parts, 1), terms)

    def channels(self, x, term):
        start, stop = self.rng.choice([(0, 16), (16, 32), (8, 16), (1, 3)])
        return self.graph.channels(x, start, stop), Term(lambda x: x[:, start:stop], (term,))

    def pad(self, x, term):
        padding = [(self.rng.choice([0, 1]), self.rng.choice([0, 1, 2])) for _ in range(self.rank)]
        mode, theirs = self.rng.choice([("zeros", "constant"), ("replicate", "replicate")])
        return self.graph.pad(x, padding, mode=mode), Term(lambda x: F.pad(x, sum(padding[::-1], ()), theirs), (term,))


class RandomTrainingGraph(RandomGraph):
    """`way` is "bwd" for a network with that pass. With "sgd" or "adam", a run takes a whole step."""

    SIZES = ((60,), (12, 9), (7, 7), (5, 3, 4))  # so that few values lie at a kink
    MOST_ELEMENTS = 20_000
    has_winograd_upd = False  # set it if the network has, since an outlier may then harm its neighbouring taps

    def __init__(self, seed, way):
        self.way, self.trained = way, {}
        super().__init__(seed)
        pairs = {name: self.values[int(name[1:])] for name in self.outputs}
        self.targets = {name: self.array(*value.shape) for name, (value, _) in pairs.items()}
        if way == "bwd":
            return
        y = pairs.pop("y8")[0]
        self.labels = self.numbers.integers(-1, y.shape[1], (y.shape[0], *y.shape[2:]), "int32")
        self.labels.flat[0] = 0
        loss = training.cross_entropy(y, self.graph.input("labels", self.labels.shape, "int32"))
        for name, (value, _) in pairs.items():
            loss = loss + training.squared_error(value, self.graph.constant(self.targets[name]))
        self.graph.output("loss", loss)
        # Gradients of a mean are small. These rates make a step about as large as the weights.
        self.rate = math.prod(y.shape) ** 0.5
        if way == "sgd":
            training.sgd(loss, list(self.trained.values()), self.rate, momentum=0.9)
        else:
            training.adam(loss, list(self.trained.values()), self.rate, epsilon=1)

    def declared(self, name, shape):
        self.trained[name] = self.graph.input(name, shape, layout=self.layout(), gradient=self.way == "bwd")
        return self.trained[name]

    def parameter(self, array):
        if self.rng.random() < 0.2:
            return super().parameter(array)
        name = self.weight(array)
        if self.way == "bwd":
            self.trained[name] = self.graph.input(name, array.shape, gradient=True)
        else:
            self.trained[name] = self.graph.state(name, array)
        return self.trained[name], name

    def epilogue(self):
        return ["bias"] if self.rng.random() < 0.5 else []

    def bound(self, inputs):
        """The contents of the roles before a run. The others start as zeros."""
        if self.way == "bwd":
            return inputs | self.weights | {f"grad_{name}": each for name, each in self.targets.items()}
        return inputs | self.weights | {"labels": self.labels}

    def results(self, run):
        found, targets = super().results(run), {name: torch.tensor(each) for name, each in self.targets.items()}
        if self.way == "bwd":
            loss = sum((each * targets[name]).sum() for name, each in found.items())
        else:
            loss = F.cross_entropy(found["y8"], torch.tensor(self.labels).long(), ignore_index=-1)
            loss = loss + sum((each - targets[name]).square().mean() for name, each in found.items() if name != "y8")
            found["loss"] = loss.view(1)
        gradients = torch.autograd.grad(loss, [run.of(name) for name in self.trained], materialize_grads=True)
        for name, gradient in zip(self.trained, gradients, strict=True):
            if self.has_winograd_upd and name in self.weights and gradient.dim() > 2:
                gradient = run.filter_gradient(gradient)
            if self.way == "bwd":
                found[f"grad_{name}"] = gradient
            else:  # each optimiser's first step
                found[name] = run.of(name) - self.rate * gradient / (1 if self.way == "sgd" else gradient.abs() + 1)
        return found

    def is_wrongly_nan(self, name, found, wanted):
        """In a filter's gradient, a NaN may or may not reach the taps at which it meets only padding."""
        if name.removeprefix("grad_") in self.weights and found.ndim > 2:
            taps = tuple(range(2, found.ndim))
            differs = np.isnan(found).any(taps, keepdims=True) != np.isnan(wanted).any(taps, keepdims=True)
            return np.broadcast_to(differs, found.shape)
        return super().is_wrongly_nan(name, found, wanted)
