"""Private tensors on which any number of plans for one pass are run and compared."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import Sizes
from convplan.execution.layer import Layer
from convplan.layouts.elements import ELEMENTS
from convplan.memory.arrays import Array
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.roles import Role, roles_at
from convplan.tuning.timing import Contender

_PERIOD = 65521  # the period of the random data: a prime, so that no stride repeats it
# By precision: how far apart the worst of millions of float32 results may be, as a share of a typical one.
_MOST_APART = {"highest": 3e-4, "high": 2e-2, "medium": 5e-2}
_STEEP_POST_OPS = ("log", "sqrt", "rsqrt", "div")  # these magnify rounding without bound near zero


class TrialTensors:
    def __init__(self, layer: Layer, pass_name: str, roles: Mapping[str, Role], input_density: float | None) -> None:
        self._desc, self._pass_name = layer.descriptor, pass_name
        self._input_density = input_density
        self._roles = {name: role for name, role in roles_at(roles, Sizes()).items() if role.is_used_by(pass_name)}
        self._written = [name for name, role in self._roles.items() if pass_name in role.written_by]
        self.tensors = {
            name: layer.tensor(name, self._data(name) if pass_name in role.read_by else None)
            for name, role in self._roles.items()
        }

    def contender(self, layer: Layer) -> Contender:
        layer.bind(**self.tensors)
        return Contender(lambda: layer.execute(self._pass_name), layer.synchronize)

    def results(self, layer: Layer) -> dict[str, Array]:
        """Run a contender's layer and return its results. They start as random data, which shows any that it skips."""
        for name in self._written:
            self.tensors[name].copy_from(self._data(name))
        layer.execute(self._pass_name)
        return {name: self.tensors[name].numpy() for name in self._written}

    def agree(self, results: Mapping[str, Array], expected: Mapping[str, Array], precision: str = "highest") -> bool:
        """Whether two plans' results differ by no more than rounding."""
        is_steep = any(name in _STEEP_POST_OPS for name, *_ in getattr(self._desc, "post_ops", ()))
        strays = 0.02 if is_steep else 0
        return all(
            _share_apart(self._desc, results[name], want, precision) <= strays for name, want in expected.items()
        )

    def _data(self, name: str) -> Array:
        desc, role = self._desc, self._roles[name]
        rng, size = np.random.default_rng(list(name.encode())), math.prod(role.shape)
        spread = 1.0  # the standard deviation of a forward sum of unit products
        if isinstance(desc, ConvDescriptor):
            spread = math.sqrt(math.prod(desc.filter_shape) / desc.output_shape[1])
        values: Array = rng.standard_normal(min(size, _PERIOD), np.float32)
        if not role.element.is_float:
            may_be_negative = role.element.signed and not name.endswith("zero_point")  # its tensor may be unsigned
            values = np.rint(4 * (values if may_be_negative else np.abs(values)))
        elif name == "filter":
            values /= min(spread, 16)  # keeps sums, and the weights too, in the range of the narrowest types
        elif name == "scale" and "int" in desc.dtype:
            values /= spread
        elif name.endswith(("_scale", "_variance")):  # these are divisors
            values = np.abs(values) + 0.5
        if name == "input" and self._input_density:  # as a ReLU leaves it
            values = np.abs(values) * (rng.random(values.size) < self._input_density)
        return np.resize(values, role.shape)


def _share_apart(desc: Any, got: Array, want: Array, precision: str) -> float:
    if want.dtype.kind in "iu":
        rounds = not isinstance(desc, ConvDescriptor) or bool(desc.scaled or desc.tensor_scales or desc.post_ops)
        return float(np.mean(np.abs(got.astype(np.int64) - want) > rounds))
    summing = 1e-10 if desc.dtype == "float64" else _MOST_APART[precision]
    if getattr(desc, "tf32", False):
        summing = max(summing, 5e-3)
    tolerance = max(2.0 ** (1 - ELEMENTS[want.dtype.name].mantissa_bits), summing)
    got, want = (array.astype(f"f{max(array.itemsize, 4)}", copy=False) for array in (got, want))
    with np.errstate(all="ignore"):
        typical = np.abs(np.nan_to_num(want.ravel()[:: want.size // _PERIOD + 1], posinf=0, neginf=0)).mean()
        return float(np.mean(~np.isclose(got, want, tolerance, tolerance * typical, equal_nan=True)))
