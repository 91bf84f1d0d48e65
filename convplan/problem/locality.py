"""Where `algorithm="auto"` gives up speed because exactness is the point of a layer.

Large Winograd tiles mix neighbouring inputs and cancel them again, which leaves rounding noise where there should be
nothing. That lets later samples into a causal layer, and blurs the counts that a mask or a box filter makes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from convplan.codegen.sizes import may_be

Padding = Sequence[int]  # (low, high)


def is_one_sided(padding: Padding) -> bool:
    """Whether an axis is padded as a causal one is: more on one side, and not at all on the other."""
    low, high = padding
    return low != high and (may_be(low <= 0) or may_be(high <= 0))


def algorithm_for_model(
    kernel: Sequence[int], padding: Sequence[Padding], dilation: Sequence[int], weights: Any = None
) -> str:
    """What "auto" means for a layer of a PyTorch or ONNX model. `weights` is its filter, if that is at hand."""
    if max(kernel) == 1:
        return "auto"
    if weights is not None and _needs_plain_products(weights):
        return "direct"
    return "local" if _may_be_causal(kernel, padding, dilation) else "auto"


def _may_be_causal(kernel: Sequence[int], padding: Sequence[Padding], dilation: Sequence[int]) -> bool:
    """Models pad a causal axis before the layer, or pad both ends by the kernel's reach and cut off the last."""
    moving = [axis for axis, taps in enumerate(kernel) if taps > 1]
    unpadded = [axis for axis in moving if all(may_be(pad <= 0) for pad in padding[axis])]
    if len(moving) > 1:
        return 0 < len(unpadded) < len(moving)  # such as the time axis of a video
    (axis,) = moving
    return bool(unpadded) or may_be(padding[axis][0] >= dilation[axis] * (kernel[axis] - 1))


def _needs_plain_products(weights: Any) -> bool:
    """Each test looks at a small part first. That can prove a filter ordinary, and so spares most a full reading."""
    if not weights.size:
        return False
    first_kernel = weights[0, 0].ravel().tolist()
    if not any(tap % 1 for tap in first_kernel) and _is_whole(weights):
        return True
    if len(set(first_kernel)) == 1 and _is_box(weights):
        return True
    return _has_masked_taps(weights) or _has_masked_taps(weights.swapaxes(0, 1))


def _is_whole(weights: Any) -> bool:
    return bool((weights == np.rint(weights)).all())


def _is_box(weights: Any) -> bool:
    """Whether all the taps of each kernel are equal."""
    kernels = weights.reshape(*weights.shape[:2], -1)
    return bool((kernels == kernels[..., :1]).all())


def _has_masked_taps(weights: Any) -> bool:
    """Whether some channel along the first axis uses some of its taps, but not all."""
    first_kernels = weights[:, 0]
    if first_kernels.all():
        return False
    doubtful = weights[~first_kernels.reshape(len(weights), -1).all(axis=1)]
    used = doubtful.any(axis=1).reshape(len(doubtful), -1)
    return bool((used.any(axis=1) != used.all(axis=1)).any())
