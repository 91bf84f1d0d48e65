"""What `algorithm` means for a layer of a PyTorch model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convplan.layouts.errors import shown
from convplan.planning.planner import ALGORITHMS
from convplan.problem.locality import algorithm_for_model
from convplan.torch.geometry import ArgumentError, Geometry


def checked_algorithm(algorithm: Any) -> str:
    if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        raise ArgumentError(f"algorithm={shown(algorithm)} is not known; use one of {', '.join(ALGORITHMS)}")
    return algorithm


def resolve(geometry: Geometry, kernel: Sequence[int]) -> str:
    """The algorithm to ask of `create_layer`."""
    if geometry.algorithm != "auto" or max(kernel) == 1:
        return geometry.algorithm
    return "local" if geometry.may_be_causal else algorithm_for_model(kernel, geometry.pads, geometry.dilation)
