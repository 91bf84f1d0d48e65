"""What all descriptors share: the checks of shapes, layouts, halos and post-ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from convplan.codegen.ir.sizes import Size, at_some_sizes, may_be, ranges_in
from convplan.codegen.maths.postops import POST_OPS
from convplan.layouts.checks import MAX_EXTENT, is_number, is_sequence, one_of, per_axis, whole_number
from convplan.layouts.elements import ELEMENTS, element
from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.layout import ACTIVATION, FILTER, MAX_RANK, Layout, our_tag, spelt_out

MAX_ELEMENTS = 2**48
MAX_TAPS, MAX_STRIDE = 2**20, 2**16  # of one axis: planning takes time in proportion to them
MAX_POST_OPS = 32
FLOATS = tuple(name for name, each in ELEMENTS.items() if each.is_float)
NARROW_FLOATS = tuple(name for name in FLOATS if name != "float64")
BYTES = ("int8", "uint8")

PostOps = tuple[tuple[Any, ...], ...]


class Descriptor:
    """The base of the frozen dataclasses that describe layers."""

    input_shape: tuple[int, ...]
    dtype: str
    output_dtype: str
    input_layout: Layout | str
    output_layout: Layout | str
    input_halo: tuple[int, ...]
    output_halo: tuple[int, ...]

    def _set(self, **values: Any) -> None:
        """Set attributes, which a frozen dataclass would otherwise refuse."""
        vars(self).update(values)

    def _type_among(self, argument: str, given: Any, default: str, allowed: Sequence[str]) -> str:
        """The checked name of a type. `allowed` are the types that go with `dtype`."""
        name = default if given is None else element(given, argument).name
        if name not in allowed:
            raise DescriptorError(
                f"{argument}={shown(name)} does not go with dtype={self.dtype!r}; use one of {', '.join(allowed)}"
            )
        return name

    def _set_layout(self, name: str, given: Any, halo: Any, shape: tuple[int, ...]) -> None:
        layout = checked_layout(given, f"{name}_layout", shape, ACTIVATION)
        halo = per_axis(halo, f"{name}_halo", len(shape) - 2, 0)
        channels = shape[1]
        if isinstance(layout, Layout):
            own = per_axis(layout.halo, f"{name}_layout", len(halo), 0)
            if any(own) and any(halo) and own != halo:
                raise DescriptorError(f"{name}_halo={halo} contradicts {name}_layout={layout!r}; give the halo once")
            halo = own if any(own) else halo
            channels = layout.within or channels
            layout = layout._respelt(layout.tag, halo)
        pixels = math.prod(size + 2 * border for size, border in zip(shape[2:], halo, strict=True))
        if may_be(shape[0] * channels * pixels > MAX_ELEMENTS):
            cause = f"{name}_halo={halo}" if channels == shape[1] else f"{name}_layout={layout!r}"
            raise DescriptorError(f"{cause} is too large; a tensor has at most 2**48 elements")
        self._set(**{f"{name}_layout": layout, f"{name}_halo": halo})


def checked_shape(
    shape: Any, argument: str, least_first: int, least_rank: int = 0, channels_may_vary: bool = False
) -> tuple[int, ...]:
    if not is_sequence(shape) or not least_rank <= len(shape) - 2 <= MAX_RANK:
        raise DescriptorError(
            f"{argument}={shown(shape)} must be two sizes followed by {least_rank} to {MAX_RANK} spatial sizes"
        )
    label = f"{argument}={shown(tuple(shape))}"
    first, second, *spatial = shape
    if isinstance(second, Size) and not channels_may_vary:
        raise DescriptorError(f"{label} has a Size for its channels; only the batch and the spatial axes can change")
    least_first = 1 if isinstance(first, Size) else least_first
    found = checked_size(first, label, least_first), *(checked_size(size, label, 1) for size in (second, *spatial))
    ranges_in(found)  # raises if two share a name
    return found


def checked_size(value: Any, argument: str, least: int) -> int:
    """A whole number, or a `Size` that always is one."""
    if not isinstance(value, Size):
        return whole_number(value, argument, least)
    if may_be(value < least) or may_be(value > MAX_EXTENT):
        raise DescriptorError(f"{argument} has {value}{at_some_sizes(value)}; keep it from {least} to {MAX_EXTENT}")
    return value


def sizes_per_axis(value: Any, argument: str, rank: int, least: int, most: int = MAX_EXTENT) -> tuple[int, ...]:
    """Like `per_axis`, but also accepts a `Size`."""
    given = value if is_sequence(value) else [value] * rank
    numbers = per_axis([least if isinstance(each, Size) else each for each in given], argument, rank, least, most)
    pairs = zip(given, numbers, strict=True)
    return tuple(checked_size(each, argument, least) if isinstance(each, Size) else number for each, number in pairs)


def is_too_large(shape: tuple[int, ...]) -> bool:
    elements = math.prod(size or 1 for size in shape)  # an empty batch counts as one image
    return may_be(elements > MAX_ELEMENTS) or any(may_be(size > MAX_EXTENT) for size in shape)


def require_small(argument: str, shape: tuple[int, ...]) -> None:
    if is_too_large(shape):
        raise DescriptorError(
            f"{argument}={shape} is too large; a tensor has at most 2**48 elements, and an axis at most 2**40"
        )


def checked_layout(
    given: Any, argument: str, shape: tuple[int, ...], family: str, transposed: bool = False
) -> Layout | str:
    if isinstance(given, str) and given == "auto":
        return given
    try:
        if isinstance(given, str):
            given = our_tag(given, family, transposed)
        layout = spelt_out(given if isinstance(given, Layout) else Layout(given), shape, family)
    except DescriptorError as error:
        raise DescriptorError(f"{argument}: {error}") from None
    if family[0] not in layout.tag:
        fitting = "KCRS, RSCK or KCRSck" if family == FILTER else "NCHW, NHWC or NCHWc"
        raise DescriptorError(f"{argument}={layout.tag!r} is for another kind of tensor; use a tag such as {fitting}")
    return layout


def checked_padding(padding: Any, rank: int, least: int) -> tuple[tuple[int, ...], ...]:
    """A (low, high) pair for each axis, from one int, or from an int or a pair for each axis."""
    entries = padding if is_sequence(padding) else [padding] * rank
    if len(entries) != rank or any(is_sequence(entry) and len(entry) != 2 for entry in entries):
        raise DescriptorError(
            f"padding={shown(padding)} does not fit {rank} spatial axes; give an int, or for each axis an int or "
            f"(low, high), as in {[(0, 1)] * rank}"
        )
    return tuple(sizes_per_axis(entry, "padding", 2, least) for entry in entries)


def checked_post_ops(given: Any) -> PostOps:
    entries = given if is_sequence(given) else [given]
    if len(entries) > MAX_POST_OPS:
        raise DescriptorError(f"post_ops has {len(entries)} entries; use at most {MAX_POST_OPS}")
    found = []
    for entry in entries:
        is_bare_name = not is_sequence(entry) or len(entry) == 0
        name, *values = [entry] if is_bare_name else entry
        parameters = POST_OPS[one_of(name, "post_ops", POST_OPS)].parameters
        if len(values) != len(parameters) or not all(is_number(value) for value in values):
            form = f"({', '.join([repr(name), *parameters])}) with numbers" if parameters else repr(name)
            raise DescriptorError(f"post_ops has {shown(entry)}; write it as {form}, inside the list of post-ops")
        if POST_OPS[name].is_clamp and values[0] > values[1]:
            raise DescriptorError(f"post_ops has {shown(entry)}; give the lower bound first")
        if POST_OPS[name].uses_kept and ("keep",) not in found:
            raise DescriptorError(f"post_ops has {name!r}, but nothing is kept; put 'keep' before it")
        # Adding 0.0 turns -0.0 into 0.0. The two are equal as cache keys, so they must give the same code.
        found.append((name, *(float(value) + 0.0 for value in values)))
    return tuple(found)


def uses_residual(post_ops: PostOps) -> bool:
    return any(POST_OPS[name].uses_residual for name, *_ in post_ops)


def require_residual(post_ops: PostOps, what: str) -> None:
    if not uses_residual(post_ops):
        binary = ", ".join(name for name, post_op in POST_OPS.items() if post_op.uses_residual)
        raise DescriptorError(f"{what}, but no post-op reads a residual; add one of {binary}, or leave that out")
