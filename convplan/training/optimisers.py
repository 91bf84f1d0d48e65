"""Optimisers, as updates of state. They follow PyTorch's definitions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import varies
from convplan.layouts.checks import flag, is_sequence
from convplan.layouts.errors import DescriptorError, shown
from convplan.network.building.arithmetic import working_type
from convplan.network.building.graph import Graph, Value
from convplan.network.building.states import free_name, names_of_trainable
from convplan.training.arguments import counter, graph_of_float, number_below


def sgd(
    loss: Value,
    weights: Sequence[Value],
    learning_rate: float | Value,
    *,
    momentum: float = 0,
    nesterov: bool = False,
    weight_decay: float = 0,
) -> None:
    """Have each run take one step of stochastic gradient descent on `weights`, which are states or inputs."""
    momentum, decay = number_below(momentum, "momentum", 1), number_below(weight_decay, "weight_decay")
    if flag(nesterov, "nesterov") and not momentum:
        raise DescriptorError("nesterov=True needs a momentum; give one, such as 0.9")
    graph, names, rate = _checked(loss, weights, learning_rate)
    for name, weight, gradient in zip(names, weights, graph.gradients(loss, weights), strict=True):
        step = gradient + weight * decay if decay else gradient
        if momentum:
            velocity = _average(graph, f"{name}.momentum", step, momentum, 1)
            step = step + velocity * momentum if nesterov else velocity
        graph.update(weight, weight - step * _as(rate, step))


def adam(
    loss: Value,
    weights: Sequence[Value],
    learning_rate: float | Value = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 0,
) -> None:
    """Have each run take one step of Adam on `weights`. `weight_decay` is decoupled from the gradient, as in AdamW."""
    if not is_sequence(betas) or len(betas) != 2:
        raise DescriptorError(f"betas={shown(betas)}; give two numbers, such as (0.9, 0.999)")
    first, second = (number_below(each, "betas", 1) for each in betas)
    epsilon, decay = number_below(epsilon, "epsilon"), number_below(weight_decay, "weight_decay")
    graph, names, rate = _checked(loss, weights, learning_rate)
    steps = counter(graph, "adam.runs") + 1
    step_size = _as(rate, steps) / _bias_correction(first, steps)
    root_correction = _bias_correction(second, steps).apply("rsqrt")
    shrinking = 1 - _as(rate, steps) * decay
    for name, weight, gradient in zip(names, weights, graph.gradients(loss, weights), strict=True):
        mean = _average(graph, f"{name}.mean", gradient, first, 1 - first)
        square = _average(graph, f"{name}.square", gradient.apply("square"), second, 1 - second)
        step = mean / (square.apply("sqrt") * _as(root_correction, mean) + epsilon) * _as(step_size, mean)
        graph.update(weight, (weight * _as(shrinking, weight) if decay else weight) - step)


def _checked(loss: Any, weights: Any, rate: Any) -> tuple[Graph, list[str], float | Value]:
    """The graph, the weights' names and the learning rate."""
    graph = graph_of_float(loss, "loss")
    names = names_of_trainable(graph, loss, weights)
    for each in weights:
        if each.dtype != working_type(each):
            raise DescriptorError(
                f"small steps would be rounded away in {each!r}; keep it in float32, and read it with astype"
            )
        if varies(*each.shape):
            raise DescriptorError(f"{each!r} has a Size, which a weight cannot; update it with graph.gradients")
    if not isinstance(rate, Value):
        return graph, names, number_below(rate, "learning_rate")
    graph_of_float(loss, "loss", learning_rate=rate)
    if rate.shape != (1,):
        raise DescriptorError(f"learning_rate is {rate!r}; give a number, or a value of shape (1,)")
    return graph, names, rate


def _average(graph: Graph, name: str, term: Value, decay: float, share: float) -> Value:
    """The next value of a new state that starts at zero, decays, and takes a share of `term` in each run."""
    old = graph.state(free_name(graph, name), np.broadcast_to(np.float32(0), term.shape), term.dtype)
    new = old * decay + (term if share == 1 else term * share)
    graph.update(old, new)
    return new


def _bias_correction(beta: float, steps: Value) -> Value:
    return 1 - (steps * (math.log(beta) if beta else -math.inf)).apply("exp")


def _as(factor: float | Value, other: Value) -> Any:
    """A number, or a value in the type of `other`."""
    return factor.astype(other.dtype) if isinstance(factor, Value) else factor
