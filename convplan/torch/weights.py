"""The per-channel operands of a fused step: merging them into one scale and bias, and noticing when they change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from convplan.torch.fusion import Fusion
from convplan.torch.ops import TENSORS


class VectorWatch:
    """Notices any change in a few small tensors, by comparing all their bytes with a copy."""

    def __init__(self) -> None:
        self._addresses: list[int] | None = None
        self._views: list[memoryview] = []
        self._seen = b""

    def has_changed(self, vectors: Sequence[Any]) -> bool:
        present = [each for each in vectors if each is not None]
        addresses = [each.data_ptr() for each in present]
        if addresses == self._addresses and b"".join(self._views) == self._seen:
            return False
        self._views = [_memory(each) for each in present]
        self._addresses, self._seen = addresses, b"".join(self._views)
        return True


def _memory(tensor: Any) -> Any:
    """The bytes of all that `tensor` spans. They keep the storage, and so its address, from being used for another."""
    TENSORS.address(tensor, "a per-channel operand")  # raises if there is no memory to read
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return TENSORS.bindable(tensor.detach().as_strided([extent], [1])).view("uint8").data


def scale_and_bias(fusion: Fusion, vectors: Sequence[Any], dtype: Any) -> dict[str, Any]:
    """`scale` and `bias`, each if needed, that do the work of all of `fusion.affine`."""
    total = torch.promote_types(dtype, torch.float32)
    waiting: list[Any] = [None if each is None else each.detach().reshape(-1).to(total) for each in vectors]
    merged: dict[str, Any] = {}

    def add(operand: Any) -> None:
        if operand is not None:
            merged["bias"] = merged["bias"] + operand if "bias" in merged else operand

    def multiply(operand: Any) -> None:
        if operand is not None:
            merged["scale"] = merged["scale"] * operand if "scale" in merged else operand
            if "bias" in merged:
                merged["bias"] = merged["bias"] * operand

    for operation, epsilon in fusion.affine:
        if operation == "add":
            add(waiting.pop(0))
        elif operation == "mul":
            multiply(waiting.pop(0))
        else:
            weight, bias, mean, variance, *waiting = waiting
            add(-mean)
            multiply((variance + epsilon).rsqrt())
            multiply(weight)
            add(bias)
    return merged
