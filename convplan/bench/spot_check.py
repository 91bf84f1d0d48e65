"""Checks a sample of a pass's results against the definition of a zero-padded convolution."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from convplan.memory.arrays import Array
from convplan.problem.conv_descriptor import ConvDescriptor

_SAMPLES = 24
# The error allowed, relative to the largest sample, by the type written.
_TOLERANCE = {"float64": 1e-12, "float32": 5e-5, "float16": 2e-3, "bfloat16": 2e-2, "int32": 0.0}
_AS_EXACT_AS = {"high": "float16", "medium": "bfloat16"}


def is_right(desc: ConvDescriptor, written: str, arrays: Mapping[str, Array], precision: str = "highest") -> bool:
    """Check the role `written`. `arrays` has the logical contents of the pass's three roles, including that one."""
    named = {role.removeprefix("grad_"): array for role, array in arrays.items()}
    sides = {"wide": named["input"], "narrow": named["output"], "filter": named["filter"]}
    if desc.transposed:
        sides["wide"], sides["narrow"] = sides["narrow"], sides["wide"]
    result = next(side for side, array in sides.items() if array is arrays[written])
    rng = np.random.default_rng(0)
    places = []
    for _ in range(_SAMPLES):
        places.append(tuple(int(rng.integers(size)) for size in sides[result].shape))
    want = np.array([_element(desc, sides, result, place) for place in places])
    got = np.array([float(sides[result][place]) for place in places])
    tolerance = _TOLERANCE[arrays[written].dtype.name]
    if precision != "highest" and desc.filter_dtype == "float32":
        tolerance = max(tolerance, _TOLERANCE[_AS_EXACT_AS[precision]])
    return bool(np.abs(got - want).max() <= tolerance * np.abs(want).max())


def _element(desc: ConvDescriptor, sides: Mapping[str, Array], result: str, place: tuple[int, ...]) -> float:
    """List every (image, k, c, narrow pixel, tap) that meets at `place`, and sum the products there."""
    wide, narrow, weights = sides["wide"], sides["narrow"], sides["filter"]
    per_group, wide_per_group = weights.shape[0] // desc.groups, weights.shape[1]
    # The images, the narrow channels, and the wide channels within a group.
    if result == "filter":
        choices = [np.arange(len(wide)), [place[0]], [place[1]]]
    elif result == "narrow":
        choices = [[place[0]], [place[1]], np.arange(wide_per_group)]
    else:
        group, within = divmod(place[1], wide_per_group)
        choices = [[place[0]], np.arange(group * per_group, (group + 1) * per_group), [within]]
    meetings = []  # for each axis, a column of (wide position, narrow pixel, tap) for every product
    for axis, (stride, dilation, (low, _)) in enumerate(zip(desc.stride, desc.dilation, desc.padding, strict=True), 2):
        pixel, tap = np.indices((narrow.shape[axis], weights.shape[axis])).reshape(2, -1)
        position = pixel * stride + tap * dilation - low
        keep = {"wide": position, "narrow": pixel, "filter": tap}[result] == place[axis]
        keep &= (position >= 0) & (position < wide.shape[axis])
        meetings.append(np.stack([position, pixel, tap])[:, keep])
    image, k, c, *picks = np.ix_(*map(np.asarray, choices), *(np.arange(each.shape[1]) for each in meetings))
    positions, pixels, taps = [], [], []
    for (position, pixel, tap), pick in zip(meetings, picks, strict=True):
        positions.append(position[pick])
        pixels.append(pixel[pick])
        taps.append(tap[pick])
    indices = {
        "wide": (image, k // per_group * wide_per_group + c, *positions),
        "narrow": (image, k, *pixels),
        "filter": (k, c, *taps),
    }
    a, b = (sides[side][indices[side]].astype(np.float64) for side in sides if side != result)
    return float((a * b).sum())
