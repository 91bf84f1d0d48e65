"""Memory layouts: what a tag means, and where it puts each element."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from convplan.layouts.checks import MAX_EXTENT, is_sequence, per_axis, sizes, whole_number
from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.onednn_names import respelt
from convplan.layouts.stored import stored

MAX_RANK = 5
CHANNEL_BLOCK = 16  # the channels in a block of the usual layouts
MAX_BLOCK = 4096
# The letters of the logical axes. A tensor with r spatial axes takes the first two and the last r.
ACTIVATION, FILTER = "NCUVDHW", "KCPQTRS"
_WORDS = ("channels_first", "channels_last")
# A capital for each axis, outermost first, then up to four blocks: each a small letter, with or without a size.
_TAG_PATTERN = r"(?P<axes>[A-Z]{2,7})(?P<blocks>(?:(?:[1-9][0-9]{0,5})?[a-z]){0,4})"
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
        """The stride of the outermost factor."""
        return self.factors[0][1]

    def continues(self, inner: Placement) -> bool:
        """Whether this axis and `inner` are contiguous, so that they can be merged into one."""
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


def default_block(channels: int, most: int = CHANNEL_BLOCK) -> int:
    """`most`, or for fewer channels the power of two that just holds them."""
    if not isinstance(channels, int):  # a size that is given at run time
        return most
    return min(most, 1 << max(channels - 1, 0).bit_length())


def our_tag(name: str, family: str = ACTIVATION, transposed: bool = False) -> str:
    """`name` in our spelling, if it is one of oneDNN's. `family` and `transposed` settle an ambiguous name."""
    rank = min(max(len(re.split("[0-9]", name)[0]) - 2, 0), MAX_RANK)
    return respelt(name, axis_letters(ACTIVATION, rank), axis_letters(FILTER, rank), family == FILTER, transposed)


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


@stored("Layout")
@dataclass(frozen=True, init=False)
class Layout:
    """How a tensor lies in memory: a tag, and a border of zeros on both sides of each spatial axis.

    With `within`, it describes a slice of the channels of a larger tensor, which has `within` channels.
    """

    tag: str
    halo: int | tuple[int, ...]  # per axis, unless the tag fits any rank and one number was given
    within: int | None

    def __init__(self, tag: str, halo: int | Sequence[int] = 0, *, within: int | None = None) -> None:
        if not isinstance(tag, str):
            raise DescriptorError(f"{shown(tag)} is not a layout; use a tag such as {_EXAMPLES}")
        tag = our_tag(tag)
        object.__setattr__(self, "tag", tag)
        object.__setattr__(self, "within", None if within is None else whole_number(within, "within", 1, MAX_EXTENT))
        if tag in _WORDS and not is_sequence(halo):
            object.__setattr__(self, "halo", whole_number(halo, "halo", 0))
        else:
            rank = len(halo) if tag in _WORDS else len(_parse(tag).order) - 2  # type: ignore[arg-type]
            object.__setattr__(self, "halo", per_axis(halo, "halo", rank, 0))
        if "K" in tag and self._has_halo:
            raise DescriptorError(f"the filter layout {tag} was given halo={shown(halo)}; only activations have halos")
        if "K" in tag and self.within:
            raise DescriptorError(f"the filter layout {tag} was given within={within}; only activations have slices")

    def __str__(self) -> str:
        return f"{self.tag} within {self.within}" if self.within else self.tag

    def __repr__(self) -> str:
        halo = f", halo={self.halo}" if self._has_halo else ""
        within = f", within={self.within}" if self.within else ""
        return f"Layout({self.tag!r}{halo}{within})"

    def physical_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the array that holds a tensor of logical `shape`. It is C-contiguous, unless it is a slice."""
        return arrange(self, sizes(shape)).physical_shape

    def _respelt(self, tag: str, halo: int | Sequence[int]) -> Layout:
        return Layout(tag, halo, within=self.within)

    @property
    def _has_halo(self) -> bool:
        return any(self.halo) if isinstance(self.halo, tuple) else self.halo > 0


@stored("Layout rows")
@dataclass(frozen=True, init=False)
class Rows(Layout):
    """The layout of some rows of a tensor whose first spatial axis has `rows`. Only a network's bands have it."""

    rows: int = 0

    def __init__(self, whole: Layout, rows: int) -> None:
        super().__init__(whole.tag, whole.halo, within=whole.within)
        object.__setattr__(self, "rows", rows)

    def _respelt(self, tag: str, halo: int | Sequence[int]) -> Layout:
        return Rows(super()._respelt(tag, halo), self.rows)


class Arrangement(NamedTuple):
    """A layout applied to a shape."""

    physical_shape: tuple[int, ...]
    axes: tuple[Placement, ...]
    channel_axis: int  # the axis of the physical array that counts the channels, or their blocks

    @property
    def addressing(self) -> tuple[Any, ...]:
        """A value that is equal for arrangements that put every element in the same place, whatever their tags."""
        return tuple((axis.halo, merged(axis.factors)) for axis in self.axes)


def merged(factors: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """`factors` with contiguous ones merged and those of extent 1 dropped. The addressing stays the same."""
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
    whole = _whole_shape(layout, shape)
    return tag._replace(blocks=tuple((axis, size or default_block(whole[axis])) for axis, size in tag.blocks))


def _whole_shape(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the tensor that holds this slice or these rows."""
    if isinstance(layout, Rows):
        shape = (*shape[:2], layout.rows, *shape[3:])
    return (shape[0], layout.within, *shape[2:]) if layout.within and len(shape) > 1 else shape


def _check_slice(layout: Layout, shape: tuple[int, ...], tag: _Tag) -> None:
    """Raise if a slice shares a block with its neighbour. Kernels write whole blocks, and would overwrite it."""
    if not layout.within:
        return
    if len(shape) < 2 or shape[1] > layout.within:
        raise DescriptorError(f"a tensor of shape {shape} is no slice of {layout.within} channels; raise within")
    block = math.prod(tag.block_sizes(1))
    if shape[1] % block and (layout.within - shape[1]) % block:
        raise DescriptorError(
            f"a slice of {shape[1]} of {layout.within} channels would share a block of {block} with its neighbour; "
            "use a block that divides it, or channels_last"
        )


@functools.lru_cache(maxsize=1024)
def resolve(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """Like `spelt_out`, but "channels_first" and "channels_last" stay words where no tag has the shape's rank."""
    if layout.tag in _WORDS and not 1 <= len(shape) - 2 <= MAX_RANK:
        return layout
    return spelt_out(layout, shape, ACTIVATION)


def with_rank(layout: Layout, rank: int) -> Layout:
    """The layout that keeps an activation of one pixel in the same memory, but with `rank` spatial axes."""
    if layout.tag in _WORDS:
        return Layout(layout.tag)
    tag = _parse(layout.tag)
    order = (*(axis for axis in tag.order if axis < 2), *range(2, rank + 2))
    return Layout(str(_Tag(axis_letters(ACTIVATION, rank), order, tag.blocks)))


def spelt_out(layout: Layout, shape: tuple[int, ...], family: str) -> Layout:
    """`layout` with the shape's rank and the block sizes written into its tag."""
    tag = _tag_for(layout, shape, family)
    _check_slice(layout, shape, tag)
    return layout._respelt(str(tag), layout.halo)


@functools.lru_cache(maxsize=1024)
def arrange(layout: Layout, shape: tuple[int, ...]) -> Arrangement:
    """Where `layout` puts each axis of a tensor of logical `shape`."""
    tag = _tag_for(layout, shape)
    _check_slice(layout, shape, tag)
    halos = (0, 0, *per_axis(layout.halo, "halo", max(len(shape) - 2, 0), 0))

    def extents_for(shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the physical array."""
        outer = []
        for axis in tag.order:
            block = math.prod(tag.block_sizes(axis))
            outer.append((shape[axis] + 2 * halos[axis] + block - 1) // block)
        return (*outer, *(size for _, size in tag.blocks))

    extents, of_whole = extents_for(shape), extents_for(_whole_shape(layout, shape))
    factors: list[list[tuple[int, int]]] = [[] for _ in shape]
    for i, axis in enumerate([*tag.order, *(axis for axis, _ in tag.blocks)]):
        factors[axis].append((extents[i], math.prod(of_whole[i + 1 :])))
    axes = tuple(Placement(size, halos[axis], tuple(factors[axis])) for axis, size in enumerate(shape))
    return Arrangement(extents, axes, tag.order.index(1) if len(shape) > 1 else 0)
