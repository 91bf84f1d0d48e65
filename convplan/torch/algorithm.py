"""What `algorithm`, `precision` and `reproducible` mean for a layer of a PyTorch model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convplan.layouts.errors import shown
from convplan.problem.locality import algorithm_for_model, is_one_sided
from convplan.problem.passes import ALGORITHMS, PRECISIONS
from convplan.torch.geometry import ArgumentError, Geometry


def checked_algorithm(algorithm: Any) -> str:
    return _known(algorithm, "algorithm", ALGORITHMS)


def checked_precision(precision: Any) -> str:
    return _known(precision, "precision", PRECISIONS)


def checked_flag(value: Any, argument: str = "reproducible") -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{argument} must be True or False, not {shown(value)}")
    return value


def _known(value: Any, argument: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{argument}={shown(value)} is not known; use one of {', '.join(choices)}")
    return value


def may_be_one_sided(pads: Sequence[Any]) -> bool:
    """Whether these pads of a traced `F.pad` may make the next layer causal. Any that are computed from sizes may."""
    are_numbers = all(isinstance(each, int) for each in pads)
    return not are_numbers or any(map(is_one_sided, zip(pads[::2], pads[1::2], strict=True)))


def resolve(geometry: Geometry, kernel: Sequence[int]) -> str:
    """The algorithm to ask of `create_layer`. "auto" becomes "local" for a layer that may be causal."""
    if geometry.algorithm != "auto" or max(kernel) == 1:
        return geometry.algorithm
    return "local" if geometry.may_be_causal else algorithm_for_model(kernel, geometry.pads, geometry.dilation)
