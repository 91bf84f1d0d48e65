"""The weights of a fused step: folding its per-channel operands, and noticing when they or the filter change."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from convplan.torch.fusion import Fusion
from convplan.torch.ops import TENSORS

_SAMPLES = 32


class FilterWatch:
    """Notices another tensor, an operation in place, and a write through `.data` that touches one of a few samples."""

    def __init__(self) -> None:
        self._mark: tuple[Any, ...] = ()
        self._samples = np.empty(0)

    def has_changed(self, w: Any) -> bool:
        mark = id(w), TENSORS.address(w, "filter"), w.stride(), 0 if w.is_inference() else w._version
        if mark == self._mark[:-1] and self._samples.tobytes() == self._mark[-1]:
            return False
        # The view also keeps the storage, and so its address, from being used for another.
        extent = 1 + sum((size - 1) * stride for size, stride in zip(w.shape, w.stride(), strict=True))
        self._samples = TENSORS.bindable(w.detach().as_strided([extent], [1]))[:: extent // _SAMPLES | 1]
        self._mark = *mark, self._samples.tobytes()
        return True


def contents(vector: Any) -> bytes:
    dense = vector.contiguous()
    return ctypes.string_at(TENSORS.address(dense, "a bias or a statistic"), dense.nbytes)


def fold(fusion: Fusion, vectors: Sequence[Any], dtype: Any) -> dict[str, Any]:
    """`scale` and `bias`, if needed, that do the work of all of `fusion.affine`."""
    total = torch.promote_types(dtype, torch.float32)
    waiting: Any = iter([each if each is None else each.detach().reshape(-1).to(total) for each in vectors])
    folded: dict[str, Any] = {}

    def apply(operation: str, operand: Any) -> None:
        if operand is not None and operation == "add":
            folded["bias"] = folded["bias"] + operand if "bias" in folded else operand
        elif operand is not None:
            folded.update({"scale": operand} | {role: values * operand for role, values in folded.items()})

    for operation, epsilon in fusion.affine:
        if operation == "norm":
            weight, bias, mean, variance = itertools.islice(waiting, 4)
            for each in (("add", -mean), ("mul", (variance + epsilon).rsqrt()), ("mul", weight), ("add", bias)):
                apply(*each)
        else:
            apply(operation, next(waiting))
    return folded
