"""What `algorithm` means for a layer of a PyTorch model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convplan.layouts.errors import shown
from convplan.oneshot.libraries import library_of
from convplan.planning.planner import ALGORITHMS
from convplan.problem.locality import algorithm_for_model
from convplan.torch.geometry import ArgumentError, Geometry


def checked_algorithm(algorithm: Any) -> str:
    if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        raise ArgumentError(f"algorithm={shown(algorithm)} is not known; use one of {', '.join(ALGORITHMS)}")
    return algorithm


def resolve(geometry: Geometry, kernel: Sequence[int], w: Any = None) -> str:
    """The algorithm to ask of `create_layer` for the current values of `w`, if the pass reads a filter."""
    if geometry.algorithm != "auto" or max(kernel) == 1:
        return geometry.algorithm
    return resolve_for(geometry, kernel, _host_view(w))


def resolve_for(geometry: Geometry, kernel: Sequence[int], values: Any) -> str:
    """What "auto" stands for, given a filter's values as a NumPy array."""
    found = algorithm_for_model(kernel, geometry.pads, geometry.dilation, values)
    return "local" if found == "auto" and geometry.may_be_causal else found


def _host_view(w: Any) -> Any:
    """None for a filter on a GPU, where a look at it would wait for the stream."""
    if w is None or not w.is_cpu:
        return None
    tensors: Any = library_of(type(w))  # type: ignore[arg-type]
    tensors.address(w, "weight")  # raises if there is no memory to read
    return tensors.bindable(w.resolve_neg())
