"""The weights of a fused step: folding its per-channel operands, and noticing when they or the filter change."""

from __future__ import annotations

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
        self._samples, self._seen = np.empty(0), b""

    def has_changed(self, w: Any) -> bool:
        mark = (
            () if w.is_inference() else (id(w), w.data_ptr(), w.stride(), w._version)
        )  # inference tensors have no version
        if mark and mark == self._mark and self._samples.tobytes() == self._seen:
            return False
        memory = _memory(w, "filter")
        self._samples = memory[:: memory.size // _SAMPLES | 1]
        self._mark, self._seen = mark, self._samples.tobytes()
        return True


class VectorWatch:
    """Notices any change in a few small tensors."""

    def __init__(self) -> None:
        self._addresses: list[int] | None = None
        self._views: list[memoryview] = []
        self._seen = b""

    def has_changed(self, vectors: Sequence[Any]) -> bool:
        addresses = [each.data_ptr() for each in vectors if each is not None]
        if addresses == self._addresses and b"".join(self._views) == self._seen:
            return False
        self._views = [
            _memory(each, "a per-channel operand").view("uint8").data for each in vectors if each is not None
        ]
        self._addresses, self._seen = addresses, b"".join(self._views)
        return True


def _memory(tensor: Any, name: str) -> Any:
    """A flat view of all that `tensor` spans. It keeps the storage, and so its address, from being used for another."""
    TENSORS.address(tensor, name)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return TENSORS.bindable(tensor.detach().as_strided([extent], [1]))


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
