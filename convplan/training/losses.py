"""Losses. Each is a mean, with shape (1,), in float32 or float64."""

from __future__ import annotations

import math

import numpy as np

from convplan.codegen.ir.sizes import varies
from convplan.layouts.elements import element
from convplan.layouts.errors import DescriptorError
from convplan.network.building.arithmetic import Arithmetic, working_type
from convplan.network.building.graph import Graph, Value
from convplan.problem.companions.softmax import SoftmaxDescriptor
from convplan.training.arguments import graph_of_float


def squared_error(result: Value, target: Value) -> Value:
    """The mean of the squared differences."""
    graph_of_float(result, "result", target=target)
    if result.shape != target.shape:
        raise DescriptorError(f"result is {result!r} and target is {target!r}; give them one shape")
    dtype = working_type(result)
    return (result.astype(dtype) - target.astype(dtype)).apply("square").mean()


def cross_entropy(scores: Value, target: Value) -> Value:
    """The cross-entropy of a softmax over axis 1. `target` has integer labels without that axis, or probabilities."""
    graph = graph_of_float(scores, "scores", target=target)
    if len(scores.shape) < 2 or varies(scores.shape[1]):
        raise DescriptorError(f"scores is {scores!r}; give it the shape (N, classes, *spatial), with fixed classes")
    images, classes, *pixels = scores.shape
    has_labels = not element(target.dtype).is_float
    if target.shape != ((images, *pixels) if has_labels else scores.shape):
        raise DescriptorError(
            f"target is {target!r}; give integer labels of shape {(images, *pixels)}, or probabilities of shape "
            f"{scores.shape} as floats"
        )
    dtype = working_type(scores)
    softmax = SoftmaxDescriptor(scores.shape, log=True, dtype=dtype)
    logarithms = graph.add(softmax, input=scores.astype(dtype), name="cross-entropy")
    if has_labels:
        return _at_labels(graph, logarithms, graph.reshape(target.astype(dtype), (images, 1, *pixels)))
    return (logarithms * target.astype(dtype)).mean() * -classes


def _at_labels(graph: Graph, logarithms: Value, labels: Value) -> Value:
    """Negative labels are left out of the mean. One past the classes makes the loss NaN, but not the gradients."""
    binary, classes = Arithmetic(graph).binary, logarithms.shape[1]
    numbers = np.arange(classes).reshape(1, classes, *[1] * (len(labels.shape) - 2))
    zeros = binary("greater_than", graph.stop_gradient(logarithms), math.inf)
    is_label = binary("equal_to", zeros + numbers, labels)
    total = binary("selects", is_label, logarithms).sum()  # a product would be NaN where a score is -inf
    count = binary("greater_than", labels, -1).sum()
    strays = binary("greater_than", labels, classes - 1).sum()
    return -total / binary("max", count, 1) + (-strays).apply("sqrt")
