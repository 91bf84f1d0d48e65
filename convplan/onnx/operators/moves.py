"""Operators that only move elements: reshapes, transposes, splits, slices and padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from convplan.codegen.ir.sizes import may_be
from convplan.frontend import moves
from convplan.frontend.operands import checked_axis, require_fixed
from convplan.network.building.arithmetic import broadcast_shape
from convplan.onnx.reading.evaluation import flat_shape, sliced_places, split_lengths
from convplan.onnx.translating.site import TRANSLATIONS, OnnxSite, translates

_COPYING_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_CHANNELS_OUTERMOST = {"DCR": False, "CRD": True}

TRANSLATIONS |= {
    "Expand": lambda site, x, shape: site.expanded(x, broadcast_shape(x.shape, site.integers(shape))),
    "Flatten": lambda site, x, *, axis=1: site.reshaped(x, flat_shape(x.shape, axis)),
}


@translates("Reshape")
def _reshape(site: OnnxSite, x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    sizes = site.integers(shape)
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        place = sizes.index(-1)
        sizes[place] = math.prod(x.shape) // math.prod(sizes[:place] + sizes[place + 1 :])
    return site.reshaped(x, sizes)


@translates("Squeeze")
def _squeeze(site: OnnxSite, x: Any, axes: Any = None) -> Any:
    given = [] if axes is None else site.integers(axes)
    dropped = {checked_axis(axis, len(x.shape)) for axis in given}
    if not given:
        require_fixed(*(size for size in x.shape if may_be(size <= 1)))
        dropped = {axis for axis, size in enumerate(x.shape) if size == 1}
    return site.reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@translates("Unsqueeze")
def _unsqueeze(site: OnnxSite, x: Any, axes: Any) -> Any:
    given, shape = site.integers(axes), list(x.shape)
    for axis in sorted(checked_axis(axis, len(shape) + len(given)) for axis in given):
        shape.insert(axis, 1)
    return site.reshaped(x, shape)


@translates("Transpose")
def _transpose(site: OnnxSite, x: Any, *, perm: Sequence[int] | None = None) -> Any:
    return site.permuted(x, range(len(x.shape))[::-1] if perm is None else perm)


@translates("DepthToSpace", "SpaceToDepth")
def _shuffle(site: OnnxSite, x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    shuffle = moves.depth_to_space if site.op.kind == "DepthToSpace" else moves.space_to_depth
    return shuffle(site, x, blocksize, _CHANNELS_OUTERMOST[mode])


@translates("Split")
def _split(site: OnnxSite, x: Any, split: Any = None, *, axis: int = 0, num_outputs: int | None = None) -> list[Any]:
    axis, given = checked_axis(axis, len(x.shape)), [] if split is None else site.integers(split)
    return moves.split(site, x, axis, split_lengths(x.shape[axis], given, len(site.op.outputs)))


@translates("Slice")
def _slice(site: OnnxSite, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    starts, ends = site.integers(starts), site.integers(ends)
    axes = range(len(starts)) if axes is None else site.integers(axes)
    steps = [1] * len(starts) if steps is None else site.integers(steps)
    for axis, start, stop, step in zip(axes, starts, ends, steps, strict=True):
        axis = checked_axis(axis, len(x.shape))
        size = x.shape[axis]
        if step < 0 or (step > 1 and axis < 2):
            require_fixed(size, start, stop, step)
            x = moves.gathered(site, x, axis, sliced_places(size, start, stop, step))
        else:
            x = moves.sliced(site, x, axis, moves.clipped_index(start, size), moves.clipped_index(stop, size), step)
    return x


@translates("Gather")
def _gather(site: OnnxSite, x: Any, indices: Any, *, axis: int = 0) -> Any:
    axis, places = checked_axis(axis, len(x.shape)), site.constant(indices)
    size = x.shape[axis]
    require_fixed(size)
    if not ((-size <= places) & (places < size)).all():
        raise ValueError(f"an index lies outside an axis of {size}")
    if places.size == 1:
        picked = moves.sliced(site, x, axis, places.item() % size, places.item() % size + 1)
    else:
        picked = moves.gathered(site, x, axis, places.ravel() % size)
    return site.reshaped(picked, (*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]))


@translates("Pad")
def _pad(site: OnnxSite, x: Any, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Any:
    rank, pads = len(x.shape), site.integers(pads)
    axes = range(rank) if axes is None else [checked_axis(axis, rank) for axis in site.integers(axes)]
    padding = [(0, 0)] * rank
    for axis, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        padding[axis] = low, high
    x, added = moves.cropped_first(site, x, padding)
    if mode != "constant":
        return moves.padded(site, x, added, _COPYING_MODES[mode])
    return moves.filled_around(site, x, added, 0 if value is None else site.number(value))
