"""`convplan bench study:cuts`: the numbers by which a session chooses its cuts, in `onnx/arranging/costs.py`."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import onnx

from convplan.bench.harness import Harness
from convplan.onnx import Session
from convplan.onnx.arranging import costs
from convplan.onnx.session.fallback import whole_model
from convplan.tuning import timing

_LAYERS = 8  # in a row, so that the model's own edges weigh little
_CUT_SHAPES = [(1, 16, 4, 4), (1, 32, 192, 192)]


class _Chain:
    """A model that repeats one block of nodes on a tensor of one shape."""

    def __init__(self, block: Callable[[_Chain, str], str], shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.operations = 0
        self._nodes: list[Any] = []
        self._weights: list[Any] = []
        self._random = np.random.default_rng(0)
        self.feeds = {"x": self._random.standard_normal(shape, np.float32)}
        result = functools.reduce(lambda x, _: block(self, x), range(_LAYERS), "x")
        x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
        graph = onnx.helper.make_graph(self._nodes, "chain", [x], [onnx.ValueInfoProto(name=result)], self._weights)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=9)
        self.model = model.SerializeToString()

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input that is not a tensor's name becomes a constant."""
        result = f"y{len(self._nodes)}"
        names = [each if isinstance(each, str) else f"{result} {place}" for place, each in enumerate(inputs)]
        for name, each in zip(names, inputs, strict=True):
            if not isinstance(each, str):
                self._weights.append(onnx.numpy_helper.from_array(np.asarray(each, np.float32), name))
        self._nodes.append(onnx.helper.make_node(operator, names, [result], **attributes))
        return result

    def convolution(self, x: str, inputs: int, outputs: int, taps: int = 1, groups: int = 1) -> str:
        weights = self._random.standard_normal((outputs, inputs // groups, taps, taps))
        self.operations += 2 * weights.size * math.prod(self.shape[2:])
        return self.add("Conv", x, weights / weights[0].size ** 0.5, pads=[taps // 2] * 4, group=groups)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        self.operations += 2 * inputs * outputs * self.shape[1]
        weights = self._random.standard_normal((inputs, outputs)) / inputs**0.5
        return self.add("Add", self.add("MatMul", x, weights), self._random.standard_normal(outputs))


def _dense_layer(chain: _Chain, x: str) -> str:
    return chain.add("Relu", chain.convolution(x, chain.shape[1], chain.shape[1], taps=3))


def _inverted_residual(chain: _Chain, x: str) -> str:
    narrow, wide = chain.shape[1], 4 * chain.shape[1]
    y = chain.add("Clip", chain.convolution(x, narrow, wide), 0, 6)
    y = chain.add("Clip", chain.convolution(y, wide, wide, taps=3, groups=wide), 0, 6)
    return chain.add("Add", x, chain.convolution(y, wide, narrow))


def _perceptron(chain: _Chain, x: str) -> str:
    narrow, wide = chain.shape[2], 4 * chain.shape[2]
    y = chain.linear(chain.add("LayerNormalization", x, np.ones(narrow)), narrow, wide)
    return chain.add("Add", x, chain.linear(chain.add("Gelu", y), wide, narrow))


def _attention(chain: _Chain, x: str) -> str:
    chain.operations += 4 * math.prod(chain.shape) * chain.shape[2]
    scores = chain.add("Mul", chain.add("MatMul", x, chain.add("Transpose", x, perm=[0, 1, 3, 2])), 0.125)
    return chain.add("MatMul", chain.add("Softmax", scores), x)


# Each kind of layer, in the block in which models have it, and at several shapes.
_KINDS: dict[str, tuple[Callable[[_Chain, str], str], list[tuple[int, ...]]]] = {
    "dense": (_dense_layer, [(1, 32, 96, 96), (1, 64, 56, 56), (1, 128, 28, 28), (1, 256, 14, 14), (1, 512, 7, 7)]),
    "separable": (_inverted_residual, [(1, 32, 56, 56), (1, 64, 28, 28), (1, 128, 14, 14)]),
    "linear": (_perceptron, [(1, 49, 512), (1, 200, 256), (1, 3000, 64)]),
    "attention": (_attention, [(1, 8, 49, 32), (1, 6, 200, 64), (1, 2, 800, 32)]),
}


def cuts(harness: Harness) -> None:
    unit = 0.0  # the seconds of one operation
    for kind, (block, shapes) in _KINDS.items():
        chains = [_Chain(block, shape) for shape in shapes]
        times = [_seconds(harness, [chain]) for chain in chains]
        unit = unit or statistics.median(
            theirs / each.operations for each, (_, theirs) in zip(chains, times, strict=True)
        )
        saved = [(theirs - ours) / each.operations / unit for each, (ours, theirs) in zip(chains, times, strict=True)]
        harness.figure(f"saved for each operation, {kind}", statistics.median(saved), "op")
    (few, small), (many, large) = (_cost_of_cuts(harness, shape) for shape in _CUT_SHAPES)
    harness.figure("two cuts", small / unit, "op")
    harness.figure("each byte that crosses one", (large - small) / (many - few) / unit, "op")
    harness.figure("a million operations", 1e12 * unit, "us")


def _cost_of_cuts(harness: Harness, shape: tuple[int, ...]) -> tuple[int, float]:
    """The bytes that cross a network's two cuts, and the time that those add to that of the nodes."""

    def bare(chain: _Chain, x: str) -> str:
        return chain.convolution(x, shape[1], shape[1])

    chains = [_Chain(bare, shape), _Chain(lambda chain, x: chain.add("Floor", bare(chain, x)), shape)]
    ours, theirs, ours_with_cuts, theirs_with_floor = _seconds(harness, chains)
    return 2 * chains[0].feeds["x"].nbytes, (ours_with_cuts - ours - (theirs_with_floor - theirs)) / _LAYERS


def _seconds(harness: Harness, chains: Sequence[_Chain]) -> list[float]:
    """The time of each model as a session, and then on ONNX Runtime."""
    runs = []
    for chain in chains:
        with mock.patch.object(costs, "cost_of_cuts", lambda _: -1):  # so that nothing is handed back for being small
            sessions = [Session(chain.model, threads=harness.threads), whole_model(chain.model, harness.threads)]
        runs += [functools.partial(session.run, None, chain.feeds) for session in sessions]
    race = harness.race(dict(enumerate(runs)), rest=timing.LONG_REST_SECONDS)
    return [race.seconds[number] for number in range(len(runs))]
