"""Memory layouts: what a tag means, and where it puts each element."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from convplan.layouts.checks import is_sequence, per_axis, sizes, whole_number
from convplan.layouts.errors import DescriptorError, shown

MAX_RANK = 5
MAX_BLOCK = 4096
# The letters of the logical axes. A tensor with r spatial axes takes the first two and the last r.
ACTIVATION, FILTER = "NCUVDHW", "KCPQTRS"
_WORDS = ("channels_first", "channels_last")
# A capital for each axis, outermost first, then up to four blocks: each a small letter, with or without a size.
_TAG_PATTERN = r"(?P<axes>[A-Z]{3,7})(?P<blocks>(?:(?:[1-9][0-9]{0,5})?[a-z]){0,4})"
_EXAMPLES = "channels_first, channels_last, NCHW, NHWC, NCHW16c, NCHWc, KCRS, KRSC, RSCK, KCRSck or KCRS8c16k2c"


class Placement(NamedTuple):
    """Where one logical axis lies: `index + halo` is split into digits, one per (extent, stride), outermost first."""

    size: int
    halo: int
    factors: tuple[tuple[int, int], ...]

    @classmethod
    def plain(cls, size: int, stride: int) -> Placement:
        return cls(size, 0, ((size, stride),))

    @property
    def stride(self) -> int:
        """Of the outermost factor."""
        return self.factors[0][1]

    def continues(self, inner: Placement) -> bool:
        """Whether one step along this axis goes on where a whole run along `inner` ends."""
        return self.block == inner.block == 1 and self.stride == inner.size * inner.stride

    @property
    def block(self) -> int:
        """How many indices one step of the outermost factor covers."""
        return math.prod(extent for extent, _ in self.factors[1:])


class _Tag(NamedTuple):
    letters: str  # in logical order
    order: tuple[int, ...]  # the logical axes, outermost first
    blocks: tuple[tuple[int, int], ...]  # then (axis, size); size 0 is still to be chosen

    def __str__(self) -> str:
        axes = [self.letters[axis] for axis in self.order]
        blocks = [f"{size or ''}{self.letters[axis].lower()}" for axis, size in self.blocks]
        return "".join(axes + blocks)

    def block_sizes(self, axis: int) -> list[int]:
        return [size for blocked, size in self.blocks if blocked == axis]


def axis_letters(family: str, rank: int) -> str:
    """The letters, in logical order, of an `ACTIVATION` or a `FILTER` with `rank` spatial axes."""
    return family[:2] + family[len(family) - rank :]


def default_block(channels: int, most: int = 16) -> int:
    """`most`, or for fewer channels the power of two that just holds them."""
    return min(most, 1 << max(channels - 1, 0).bit_length())


@functools.lru_cache(maxsize=256)
def _parse(tag: str) -> _Tag:
    match = re.fullmatch(_TAG_PATTERN, tag)
    family = FILTER if "K" in tag else ACTIVATION
    letters = axis_letters(family, len(match["axes"]) - 2) if match else ""
    if not match or sorted(match["axes"]) != sorted(letters):
        raise DescriptorError(f"{shown(tag)} is not a layout; use a tag such as {_EXAMPLES}")
    order = tuple(letters.index(letter) for letter in match["axes"])
    written_blocks = re.findall(r"(\d*)([a-z])", match["blocks"])
    blocks = tuple((letters.find(letter.upper()), int(size or 0)) for size, letter in written_blocks)
    parsed = _Tag(letters, order, blocks)
    for axis in {axis for axis, _ in blocks}:
        sizes = parsed.block_sizes(axis)
        if axis < 0 or letters[axis] not in "CK":
            raise DescriptorError(
                f"layout {shown(tag)} blocks an axis that is not one of its channels; block only c or k"
            )
        if math.prod(sizes) > MAX_BLOCK or (len(sizes) > 1 and 0 in sizes):
            raise DescriptorError(f"layout {shown(tag)} needs explicit blocks of at most {MAX_BLOCK} channels in all")
    return parsed


@dataclass(frozen=True, init=False)
class Layout:
    """How a tensor lies in memory: a tag, and a border of zeros on both sides of each spatial axis."""

    tag: str
    halo: int | tuple[int, ...]  # per axis, unless the tag fits any rank and one number was given

    def __init__(self, tag: str, halo: int | Sequence[int] = 0) -> None:
        if not isinstance(tag, str):
            raise DescriptorError(f"{shown(tag)} is not a layout; use a tag such as {_EXAMPLES}")
        object.__setattr__(self, "tag", tag)
        if tag in _WORDS and not is_sequence(halo):
            object.__setattr__(self, "halo", whole_number(halo, "halo", 0))
        else:
            rank = len(halo) if tag in _WORDS else len(_parse(tag).order) - 2  # type: ignore[arg-type]
            object.__setattr__(self, "halo", per_axis(halo, "halo", rank, 0))
        if "K" in tag and self._has_halo:
            raise DescriptorError(f"the filter layout {tag} was given halo={shown(halo)}; only activations have halos")

    def __str__(self) -> str:
        return self.tag

    def __repr__(self) -> str:
        return f"Layout({self.tag!r}, halo={self.halo})" if self._has_halo else f"Layout({self.tag!r})"

    def physical_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the C-contiguous array that holds a tensor of logical `shape`."""
        return arrange(self, sizes(shape)).physical_shape

    @property
    def _has_halo(self) -> bool:
        return any(self.halo) if isinstance(self.halo, tuple) else self.halo > 0


class Arrangement(NamedTuple):
    """A layout applied to a shape."""

    physical_shape: tuple[int, ...]
    axes: tuple[Placement, ...]

    @property
    def addressing(self) -> tuple[Any, ...]:
        """Equal for two arrangements that put every element in the same place, whatever their tags."""
        return tuple((axis.halo, merged(axis.factors)) for axis in self.axes)


def merged(factors: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """The same addressing in the fewest factors."""
    fewest: list[tuple[int, int]] = []
    for extent, stride in factors:
        if fewest and fewest[-1][1] == extent * stride:
            fewest[-1] = (fewest[-1][0] * extent, stride)
        elif extent != 1:
            fewest.append((extent, stride))
    return tuple(fewest)


def _tag_for(layout: Layout, shape: tuple[int, ...], family: str = ACTIVATION) -> _Tag:
    """The tag of `layout` for this shape, with every block's size chosen."""
    if layout.tag in _WORDS:
        order = tuple(range(len(shape)))
        if layout.tag == "channels_last":
            order = order[:1] + order[2:] + order[1:2]
        return _Tag(axis_letters(family, len(shape) - 2), order, ())
    tag = _parse(layout.tag)
    if len(tag.order) != len(shape):
        raise DescriptorError(
            f"layout {layout} has {len(tag.order)} axes but the shape {shape} has {len(shape)}; "
            "use a tag with one capital letter per axis, or channels_first or channels_last"
        )
    return tag._replace(blocks=tuple((axis, size or default_block(shape[axis])) for axis, size in tag.blocks))


@functools.lru_cache(maxsize=1024)
def resolve(layout: Layout, shape: tuple[int, ...], family: str = ACTIVATION) -> Layout:
    """The same layout with its rank and block sizes spelt out."""
    if not 1 <= len(shape) - 2 <= MAX_RANK:  # no tag has that many letters
        return layout
    return Layout(str(_tag_for(layout, shape, family)), layout.halo)


@functools.lru_cache(maxsize=1024)
def arrange(layout: Layout, shape: tuple[int, ...]) -> Arrangement:
    """Where `layout` puts each axis of a tensor of logical `shape`."""
    tag = _tag_for(layout, shape)
    halos = (0, 0, *per_axis(layout.halo, "halo", max(len(shape) - 2, 0), 0))

    # The axes of the physical array, outermost first, each as (logical axis, extent).
    physical = []
    for axis in tag.order:
        block = math.prod(tag.block_sizes(axis))
        with_halo = shape[axis] + 2 * halos[axis]
        physical.append((axis, (with_halo + block - 1) // block))
    physical += tag.blocks
    extents = tuple(extent for _, extent in physical)

    factors: list[list[tuple[int, int]]] = [[] for _ in shape]
    for i, (axis, extent) in enumerate(physical):
        stride = math.prod(extents[i + 1 :])
        factors[axis].append((extent, stride))
    axes = tuple(Placement(size, halos[axis], tuple(factors[axis])) for axis, size in enumerate(shape))
    return Arrangement(extents, axes)
