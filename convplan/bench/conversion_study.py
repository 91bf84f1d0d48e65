"""`convplan bench study:conversion`: `convert` on one thread, beside NumPy and beside a plain copy of as many bytes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from convplan.bench.harness import Harness, remarks
from convplan.layouts.elements import numpy_dtype
from convplan.layouts.layout import ACTIVATION, axis_letters
from convplan.memory.arrays import Array
from convplan.memory.tensor import Tensor, convert
from convplan.workbench.report import Column

_SHAPES = [
    *[(1, 1, 1080, 1920), (1, 2, 48_001), (1, 3, 224, 224), (1, 3, 1080, 1920), (32, 3, 224, 224)],
    *[(1, 4, 481, 641), (1, 4, 31, 63, 63), (1, 6, 223, 225), (1, 24, 111, 113), (1, 80, 3001)],
    *[(8, 64, 56, 56), (16, 2048, 7, 7), (1, 32, 16, 32, 32)],
]
_SAME = ("uint8", "int8", "float16", "bfloat16", "float32", "float64")
_TYPES = [*zip(_SAME, _SAME, strict=True), ("uint8", "float32"), ("float32", "bfloat16")]
_PHOTOGRAPHS = [(1, 224, 224, 3), (1, 1080, 1920, 3)]
_COLUMNS = [
    Column("us", "us", 8, ".1f"),
    Column("value", "over NumPy", 10, ".2f"),
    Column("over_memcpy", "over memcpy", 11, ".2f"),
    Column("words", "of what", 0),
]


class _Case(NamedTuple):
    kind: str  # the summary has a line for each
    what: str
    source_bytes: int
    ours: Callable[[], Tensor]
    numpy: Callable[[], Array]


def conversion(harness: Harness) -> None:
    harness.report.begin(_COLUMNS)
    rows = defaultdict(list)
    for case in itertools.chain(_layouts(), _photographs()):
        result = case.ours().data
        is_right = result.tobytes() == case.numpy().tobytes()
        as_many_bytes = np.ones((case.source_bytes + result.nbytes) // 2, np.uint8)
        race = harness.race({"ours": case.ours, "numpy": case.numpy, "memcpy": as_many_bytes.copy}, rest=0)
        ours, numpy, memcpy = race.seconds.values()
        speeds = {"value": numpy / ours, "unit": "x", "us": 1e6 * ours, "over_memcpy": memcpy / ours}
        row = {"study": harness.subject, "what": case.what, "kind": case.kind, **speeds, "disturbed": race.disturbed}
        harness.report.add(row, words="  ".join([case.what, *remarks(is_right, race.disturbed)]))
        harness.has_failed |= not is_right
        rows[case.kind].append((numpy / ours, memcpy / ours))
    for kind, pairs in rows.items():
        ratios, shares = np.array(pairs).T
        harness.report.say(
            f"{kind}: {min(ratios):.2f} to {max(ratios):.1f} times NumPy's speed, median "
            f"{np.median(ratios):.1f}; {sum(ratios < 2)} of {len(pairs)} under 2 and {sum(ratios < 1)} "
            f"under 1; median {np.median(shares):.2f} of memcpy's speed"
        )


def _layouts() -> Iterator[_Case]:
    for shape, (dtype, new_dtype) in itertools.product(_SHAPES, _TYPES):
        pixels = axis_letters(ACTIVATION, len(shape) - 2)[2:]
        values = np.random.default_rng(0).integers(0, 100, shape, np.uint8)
        tensors = [convert(values, tag, dtype) for tag in (f"NC{pixels}", f"N{pixels}C", f"NC{pixels}c")]
        for source, like in itertools.permutations(tensors, 2):
            if source.data.tobytes() == like.data.tobytes():
                kind = "the same order"
            else:
                kind = "2 to 4 channels" if shape[1] <= 4 else "more channels"
            tag, is_blocked = source.layout.tag, source.data.ndim > len(shape)
            given = partial(convert, source) if is_blocked else partial(convert, source.data, source_layout=tag)
            ours = partial(given, like.layout.tag, new_dtype, threads=1)
            what = f"{shape} {tag} {dtype} to {like.layout} {new_dtype}"
            yield _Case(kind, what, source.data.nbytes, ours, _in_numpy(source, like, numpy_dtype(new_dtype)))


def _in_numpy(source: Tensor, like: Tensor, dtype: np.dtype[np.generic]) -> Callable[[], Array]:
    """NumPy's way: one assignment between views, and one more for the channels of a block that is not full."""
    channels, physical = source.shape[1], like.data.shape
    block = next((each.data.shape[-1] for each in (source, like) if each.data.ndim > len(each.shape)), channels)
    full, rest = divmod(channels, block)

    def parts(array: Array, tag: str) -> list[Array]:
        if tag.endswith("c"):
            blocks = np.moveaxis(array, -1, 2)
            return [blocks[:, :full], blocks[:, -1, :rest]]
        logical = np.moveaxis(array, tag.index("C"), 1)
        return [
            logical[:, : full * block].reshape(len(array), full, block, *source.shape[2:]),
            logical[:, full * block :],
        ]

    # The views are made once, so that NumPy is not charged for Python's time in making them.
    model = np.empty(physical, dtype)
    pairs = zip(parts(model, like.layout.tag), parts(source.data, source.layout.tag), strict=True)
    moves = [(part.ctypes.data - model.ctypes.data, part.strides, values) for part, values in pairs if values.size]
    allocate = np.zeros if model.size > np.prod(source.shape) else np.empty

    def run() -> Array:
        result = allocate(physical, dtype)
        for offset, strides, values in moves:
            np.ndarray(values.shape, dtype, result, offset, strides)[...] = values
        return result

    return run


def _photographs() -> Iterator[_Case]:
    scale, offset = np.array([[0.0171, 0.0175, 0.0174], [-2.12, -2.04, -1.80]], np.float32)

    def in_numpy(image: Array) -> Array:
        planes = image.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        planes *= scale[:, None, None]
        planes += offset[:, None, None]
        return planes

    for shape in _PHOTOGRAPHS:
        image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        factors = {"channel_scale": scale, "channel_offset": offset}
        ours = partial(convert, image, "NCHW", "float32", source_layout="NHWC", threads=1, **factors)
        what = f"a photograph of shape {shape} to normalised NCHW float32"
        yield _Case("normalising", what, image.nbytes, ours, partial(in_numpy, image))
