"""A graph's arithmetic written again in PyTorch, in float64. It says what float32 must give on any data."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from awkward import KINDS, awkward

_NOISE = 1e-5  # well above float32's rounding
_LARGEST = 1e17  # whose square float32 still holds


@dataclasses.dataclass(eq=False)
class Term:
    """`operands` are the names of arrays, or other terms."""

    function: Callable
    operands: tuple


class Run:
    """Computes terms once each. With `noise`, it disturbs the weights and every result, as rounding would."""

    def __init__(self, inputs, weights, noise=0.0, seed=0):
        self.noise, self.generator = noise, torch.Generator().manual_seed(seed)
        self.known = {name: torch.tensor(each).double() for name, each in (inputs | weights).items()}
        for name in weights:  # Winograd's errors follow a whole filter, not each weight
            self.known[name] += self._noise_like(self.known[name]) * self.known[name].abs().mean()
        for tensor in self.known.values():
            tensor.requires_grad_()

    def _noise_like(self, tensor):
        return self.noise * torch.randn(tensor.shape, generator=self.generator).double()

    def filter_gradient(self, gradient):
        """Winograd's algorithm finds the taps between two channels together, so their errors follow the largest."""
        largest = gradient.nan_to_num().abs().amax(tuple(range(2, gradient.dim())), keepdim=True)
        return gradient + self._noise_like(gradient) * largest / 10

    def of(self, term):
        if term not in self.known:
            result = term.function(*map(self.of, term.operands))
            self.known[term] = result * (1 + self._noise_like(result))
        return self.known[term]


class Mirror:
    """The base of random graphs. `inputs` and `weights` hold ordinary data, and `outputs` a term for each name."""

    def __init__(self, seed):
        self.numbers = np.random.default_rng(seed)
        self.inputs, self.weights, self.outputs = {}, {}, {}

    def array(self, *shape, scale=1):
        return (scale * self.numbers.standard_normal(shape)).astype("float32")

    def weight(self, array):
        name = f"w{len(self.weights)}"
        self.weights[name] = array
        return name

    def results(self, run):
        return {name: run.of(term) for name, term in self.outputs.items()}

    def wanted(self, inputs, noise=0.0, seed=0):
        found = self.results(Run(inputs, self.weights, noise, seed))
        return {name: each.detach().numpy() for name, each in found.items()}

    def awkward_inputs(self):
        """Each kind, in the first input and in one other. Data that would overflow is left out."""
        names = list(self.inputs)
        for kind in KINDS:
            chosen = dict.fromkeys([names[0], names[self.numbers.integers(len(names))]])
            inputs = self.inputs | {name: awkward(self.inputs[name], kind, self.numbers) for name in chosen}
            results = self.results(run := Run(inputs, self.weights))
            if not any((each.abs() > _LARGEST).any() for each in (*run.known.values(), *results.values())):
                yield kind, inputs

    def assert_gives(self, found, inputs, context):
        """NaN reaches the same results. The others are as exact as on ordinary data, but for what noise explains.

        So an outlier may harm only the results that depend on it. The noise comes with both signs, so that it crosses
        any kink that rounding may cross.
        """
        ordinary = self.wanted(self.inputs)
        noisy = [self.wanted(inputs, sign * _NOISE, seed) for seed in (0, 1) for sign in (1, -1)]
        for name, wanted in self.wanted(inputs).items():
            doubt = np.max([abs(each[name] - wanted) for each in noisy], 0)
            allowed = 1e-4 * max(abs(ordinary[name]).max(), 1) + _NOISE * abs(wanted) + 10 * doubt
            assert found[name].shape == wanted.shape, f"{name}, {context}"
            wrong = self.is_wrongly_nan(name, found[name], wanted) | (abs(found[name] - wanted) > allowed)
            first = f"{found[name][wrong][:3]} for {wanted[wrong][:3]} at {np.argwhere(wrong)[:3].tolist()}"
            assert not wrong.any(), f"{wrong.sum()} of {wrong.size} in {name} differ: {first}, {context}"

    def is_wrongly_nan(self, name, found, wanted):
        return np.isnan(found) != np.isnan(wanted)
