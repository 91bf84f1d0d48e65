"""Random 1-D graphs that can be streamed, and ways to feed a stream."""

import numpy as np

from convplan import (
    ConvDescriptor,
    ConvPlanError,
    Graph,
    NormDescriptor,
    PoolDescriptor,
    ResizeDescriptor,
    Size,
    SoftmaxDescriptor,
)

SHORTEST, LONGEST = 120, 600


def streamed(stream, feeds, cuts, axes=None):
    """The joined results of one signal. `axes` has the axis of time of each name for which it is not the last."""
    axes, parts = axes or {}, []
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        poison_scratch(stream)
        chunks = {name: np.moveaxis(each, axes.get(name, -1), 0)[start:stop] for name, each in feeds.items()}
        parts.append(stream.push({name: np.moveaxis(each, 0, axes.get(name, -1)) for name, each in chunks.items()}))
    poison_scratch(stream)
    parts.append(stream.finish())
    stream._state[...] = 255
    return {name: np.concatenate([part[name] for part in parts], axes.get(name, -1)) for name in parts[0]}


def poison_scratch(stream):
    for lane in stream._code.program._lanes:
        lane._scratch[...] = 255  # which is NaN


def random_cuts(rng, length):
    """Chunks that are tiny, long, or some of each. Some are empty."""
    scales = [[2], [60], [1, 3, 40]][rng.integers(3)]
    cuts = np.cumsum([rng.integers(rng.choice(scales) + 1) for _ in range(4 * length)])
    return cuts[cuts <= length].tolist()


class RandomGraph:
    def __init__(self, seed, layers):
        self.rng = rng = np.random.default_rng(seed)
        self.graph, self.step = Graph(), int(rng.choice([1, 1, 12]))
        self.batch, self.channels = int(rng.choice([1, 1, 3])), self.some_channels()
        time = Size("time", SHORTEST, LONGEST, multiple_of=self.step)
        values = [self.graph.input("x", (self.batch, self.channels, time))]
        kinds = [self.conv] * 3 + [self.transposed, self.pool, self.pad, self.pointwise, self.resize, self.fold]
        kinds += [lambda x: self.branches(x, values)] * 3
        while len(values) <= layers:
            try:
                values.append(kinds[rng.integers(len(kinds))](values[-1]))
            except ConvPlanError:  # such as a window that is too long for the shortest signal
                continue
        self.graph.output("y", values[-1])
        self.graph.output("z", values[rng.integers(len(values))])

    def signal(self):
        length = self.number(SHORTEST, LONGEST) // self.step * self.step
        return self.rng.standard_normal((self.batch, self.channels, length), "float32")

    def number(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def some_channels(self):
        return self.one_of(1, 3, 16, 20, 32)

    def weighted(self, x, shape, **keywords):
        desc = ConvDescriptor(x.shape, shape, bias=True, **keywords)
        weights = self.rng.normal(0, (shape[2] * x.shape[1] / desc.groups) ** -0.5, shape)
        return self.graph.add(desc, input=x, filter=weights, bias=self.rng.normal(size=desc.output_shape[1]))

    def conv(self, x):
        shape, groups = self.one_of(((self.some_channels(), x.shape[1]), 1), ((x.shape[1], 1), x.shape[1]))
        stride, padding = self.one_of(1, 1, 2, 3), [(self.number(-2, 9), self.number(-2, 9))]
        return self.weighted(
            x,
            (*shape, self.number(1, 5)),
            groups=groups,
            stride=stride,
            dilation=self.one_of(1, 1, 2, 7),
            padding=self.one_of(padding, padding, "causal", "same" if stride == 1 else "valid"),
            padding_mode=self.one_of("zeros", "zeros", "reflect", "replicate"),
        )

    def transposed(self, x):
        return self.weighted(
            x,
            (x.shape[1], self.some_channels(), self.number(1, 7)),
            transposed=True,
            stride=self.number(1, 3),
            dilation=self.one_of(1, 1, 2),
            padding=[(self.number(-3, 5), self.number(-3, 5))],
            output_padding=self.number(0, 1),
        )

    def pool(self, x):
        taps = self.number(1, 5)
        desc = PoolDescriptor(
            x.shape,
            taps,
            kind=self.one_of("max", "average", "average", "sum"),
            stride=self.number(1, 3),
            padding=[(self.number(0, taps // 2), self.number(0, taps // 2))],
            ceil_mode=self.one_of(False, True),
            count_padding=self.one_of(False, True),
        )
        return self.graph.add(desc, input=x)

    def pad(self, x):
        padding = [(self.number(-4, 6), self.number(-4, 6))]
        return self.graph.pad(x, padding, mode=self.one_of("zeros", "reflect", "replicate"))

    def pointwise(self, x):
        kind, graph = self.one_of("tanh", "layer", "batch", "softmax", "slice", "linear"), self.graph
        vectors = {role: self.rng.uniform(0.5, 1, x.shape[1]) for role in ("scale", "bias")}
        if kind == "layer" and x.shape[1] > 3:
            return graph.add(NormDescriptor(x.shape, kind="layer"), input=x, **vectors)
        if kind == "batch":
            desc = NormDescriptor(x.shape, statistics="running")
            return graph.add(desc, input=x, running_mean=0.5, running_variance=2, **vectors).apply("relu")
        if kind == "softmax":
            return graph.add(SoftmaxDescriptor(x.shape), input=x)
        if kind == "slice":
            return graph.channels(x, x.shape[1] // 2, x.shape[1])
        if kind == "linear":
            images, channels, length = x.shape
            rows = graph.reshape(graph.permute(x, (0, 2, 1)), (images * length, channels))
            rows = graph.add(
                ConvDescriptor(rows.shape, (5, channels)), input=rows, filter=self.rng.normal(size=(5, channels))
            )
            return graph.permute(graph.reshape(rows, (images, length, 5)), (0, 2, 1))
        return x.apply("tanh")

    def resize(self, x):
        kind, factor = self.one_of(("nearest", 2), ("nearest", 3), ("linear", 2), ("linear", 4))
        return self.graph.add(ResizeDescriptor(x.shape, x.shape[2] * factor, kind=kind), input=x)

    def fold(self, x):
        """Trades channels for time, or time for channels."""
        (images, channels, length), graph = x.shape, self.graph
        if channels % 2:
            pairs = graph.permute(graph.reshape(x, (images, channels, length // 2, 2)), (0, 1, 3, 2))
            return graph.reshape(pairs, (images, channels * 2, length // 2))
        pairs = graph.permute(graph.reshape(x, (images, channels // 2, 2, length)), (0, 1, 3, 2))
        return graph.reshape(pairs, (images, channels // 2, length * 2))

    def branches(self, x, earlier):
        """Joins two paths of different delay."""
        channels, taps = x.shape[1], self.number(1, 6)
        if self.number(0, 2):
            dilation = self.one_of(1, 3, 9)
            low = self.number(0, dilation * (taps - 1))
            padding = [(low, dilation * (taps - 1) - low)]
            y = self.weighted(x.apply("tanh"), (channels, channels, taps), dilation=dilation, padding=padding)
        else:
            coarse = self.weighted(x, (4, channels, taps), stride=2, padding="causal")
            y = self.weighted(coarse, (4, channels, 4), transposed=True, stride=2, padding=1)
            y = self.graph.pad(y, [(0, x.shape[2] - y.shape[2])])
        other = self.one_of(*(each for each in earlier if each.shape[2] == y.shape[2]))
        if other.shape == y.shape and self.number(0, 2):
            return self.one_of(lambda: y + other, lambda: other * y.apply("sigmoid"))()
        return self.graph.concat([other, y])
