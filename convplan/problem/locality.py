"""Tells which layers may be causal, and so need local plans.

Large Winograd tiles mix neighbouring inputs and cancel them again. The rounding noise that remains is tiny, but it lets
a later sample change an earlier result.
"""

from __future__ import annotations

from collections.abc import Sequence

from convplan.codegen.ir.sizes import may_be

Padding = Sequence[int]  # (low, high)


def is_one_sided(padding: Padding) -> bool:
    """Whether an axis is padded as a causal one is: more on one side, and not at all on the other."""
    low, high = padding
    return low != high and (may_be(low <= 0) or may_be(high <= 0))


def algorithm_for_model(kernel: Sequence[int], padding: Sequence[Padding], dilation: Sequence[int]) -> str:
    """What "auto" means for a layer of a PyTorch or ONNX model."""
    return "local" if max(kernel, default=1) > 1 and _may_be_causal(kernel, padding, dilation) else "auto"


def _may_be_causal(kernel: Sequence[int], padding: Sequence[Padding], dilation: Sequence[int]) -> bool:
    """Whether a layer may be causal. Models pad such an axis beforehand, or pad both ends and crop the output."""
    moving = [axis for axis, taps in enumerate(kernel) if taps > 1]
    unpadded = [axis for axis in moving if all(may_be(pad <= 0) for pad in padding[axis])]
    if len(moving) > 1:
        return 0 < len(unpadded) < len(moving)  # such as the time axis of a video
    (axis,) = moving
    return bool(unpadded) or may_be(padding[axis][0] >= dilation[axis] * (kernel[axis] - 1))
