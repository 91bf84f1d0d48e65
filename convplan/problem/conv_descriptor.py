"""`ConvDescriptor`: what a layer computes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

from convplan.codegen.ir.sizes import at_some_sizes, larger, may_be, ranges_in, varies
from convplan.layouts.checks import MAX_EXTENT, flag, one_of, per_axis, some_of, whole_number
from convplan.layouts.elements import element
from convplan.layouts.errors import DescriptorError
from convplan.layouts.layout import FILTER, Layout
from convplan.layouts.stored import stored
from convplan.problem import benchdnn
from convplan.problem.descriptor import (
    FLOATS,
    MAX_STRIDE,
    MAX_TAPS,
    NARROW_FLOATS,
    Descriptor,
    checked_layout,
    checked_padding,
    checked_post_ops,
    checked_shape,
    is_too_large,
    require_residual,
)
from convplan.problem.descriptor_text import is_descriptor, parsed, with_ranges
from convplan.problem.passes import PASSES

LAYOUTS = ("input_layout", "filter_layout", "output_layout")
_GEOMETRY = ("input_shape", "filter_shape", "stride", "dilation", "padding", "groups", "transposed", "output_padding")
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
_TYPES = ("dtype", "filter_dtype", "output_dtype", "grad_input_dtype", "grad_filter_dtype", "bias_dtype")
_QUANTISED = (("int8", "uint8"), ("int32", "float32", "int8", "uint8"))
# input type: (filter types, types that a pass can write)
_COMBINATIONS = {
    "float64": (FLOATS, FLOATS),
    **dict.fromkeys(NARROW_FLOATS, (NARROW_FLOATS, NARROW_FLOATS)),
    "int16": (("int16",), ("int32", "float32")),
    "int8": _QUANTISED,
    "uint8": _QUANTISED,
}


@stored("ConvDescriptor")
@dataclass(frozen=True, init=False)
class ConvDescriptor(Descriptor):
    """A convolution, in logical shapes and PyTorch's conventions. The attributes hold the arguments spelt out.

    With no spatial axes it is a fully connected layer.
    """

    input_shape: tuple[int, ...]
    filter_shape: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    padding_mode: str
    groups: int
    transposed: bool
    output_padding: tuple[int, ...]
    dtype: str
    filter_dtype: str
    output_dtype: str
    grad_input_dtype: str
    grad_filter_dtype: str
    bias_dtype: str
    input_layout: Layout | str
    output_layout: Layout | str
    filter_layout: Layout | str
    input_halo: tuple[int, ...]
    output_halo: tuple[int, ...]
    bias: bool
    scaled: bool
    zero_points: tuple[str, ...]
    post_ops: tuple[tuple[Any, ...], ...]
    accumulate: tuple[str, ...]
    stats: tuple[str, ...]
    tf32: bool
    relu_mask: bool
    tensor_scales: tuple[str, ...]
    residual_dtype: str | None  # None for the output's

    def __init__(
        self,
        input_shape: Sequence[int],
        filter_shape: Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        padding: int | str | Sequence[int | Sequence[int]] = 0,
        padding_mode: str = "zeros",
        groups: int = 1,
        transposed: bool = False,
        output_padding: int | Sequence[int] = 0,
        dtype: Any = "float32",
        filter_dtype: Any = None,
        output_dtype: Any = None,
        grad_input_dtype: Any = None,
        grad_filter_dtype: Any = None,
        bias_dtype: Any = None,
        input_layout: Layout | str = "auto",
        output_layout: Layout | str = "auto",
        filter_layout: Layout | str = "auto",
        input_halo: int | Sequence[int] = 0,
        output_halo: int | Sequence[int] = 0,
        bias: bool = False,
        scaled: bool = False,
        zero_points: Collection[str] = (),
        post_ops: Sequence[str | Sequence[Any]] = (),
        accumulate: bool | Collection[str] = False,
        stats: Collection[str] = (),
        tf32: bool = False,
        relu_mask: bool = False,
        tensor_scales: Collection[str] = (),
        residual_dtype: Any = None,
    ) -> None:
        self._set(input_shape=checked_shape(input_shape, "input_shape", least_first=0))
        self._set(filter_shape=checked_shape(filter_shape, "filter_shape", least_first=1))
        rank = len(self.input_shape) - 2
        if varies(*self.filter_shape):
            raise DescriptorError(f"filter_shape={self.filter_shape} has a Size; only the input's shape can change")
        if len(self.filter_shape) != rank + 2:
            raise DescriptorError(
                f"filter_shape={self.filter_shape} must have {rank + 2} axes, like input_shape={self.input_shape}"
            )
        self._set(
            stride=per_axis(stride, "stride", rank, 1, MAX_STRIDE),
            dilation=per_axis(dilation, "dilation", rank, 1),
            padding_mode=one_of(padding_mode, "padding_mode", _PADDING_MODES),
            groups=whole_number(groups, "groups", 1),
            transposed=flag(transposed, "transposed"),
            output_padding=per_axis(output_padding, "output_padding", rank, 0),
            bias=flag(bias, "bias"),
            scaled=flag(scaled, "scaled"),
            zero_points=some_of(zero_points, "zero_points", ("input", "filter", "residual", "output")),
            tensor_scales=some_of(tensor_scales, "tensor_scales", ("residual", "output")),
            post_ops=checked_post_ops(post_ops),
            stats=some_of(stats, "stats", ("batch", "max")),
            tf32=flag(tf32, "tf32"),
            relu_mask=flag(relu_mask, "relu_mask"),
        )
        if not isinstance(accumulate, Collection):
            accumulate = PASSES if flag(accumulate, "accumulate") else ()
        self._set(accumulate=some_of(accumulate, "accumulate", PASSES))
        self._set(padding=self._padding(padding))
        self._check_channels()
        self._check_extents()
        self._set_types(dtype, filter_dtype, output_dtype, grad_input_dtype, grad_filter_dtype, bias_dtype)
        self._set_layout("input", input_layout, input_halo, self.input_shape)
        self._set_layout("output", output_layout, output_halo, self.output_shape)
        layout = checked_layout(filter_layout, "filter_layout", self.filter_shape, FILTER, self.transposed)
        self._set(filter_layout=layout)
        self._set_residual(residual_dtype)

    @classmethod
    def parse(cls, text: str, **keywords: Any) -> ConvDescriptor:
        """Read a descriptor's `repr`, or benchdnn notation like `mb16ic64ih56oc64kh3ph1`. Keywords override it."""
        if isinstance(text, str) and is_descriptor(text):
            found: ConvDescriptor = parsed(text, [ConvDescriptor], {}, keywords)
            return found
        transposed = flag(keywords.get("transposed", False), "transposed")
        return cls(**(benchdnn.geometry(text, transposed) | keywords))

    @property
    def output_shape(self) -> tuple[int, ...]:
        axes = zip(self.input_shape[2:], self._reach, self.stride, self.padding, self.output_padding, strict=True)
        if self.transposed:
            sizes = [(size - 1) * stride + reach - sum(pads) + extra for size, reach, stride, pads, extra in axes]
            return (self.input_shape[0], self.filter_shape[1] * self.groups, *sizes)
        sizes = [(size + sum(pads) - reach) // stride + 1 for size, reach, stride, pads, _ in axes]
        return (self.input_shape[0], self.filter_shape[0], *sizes)

    @property
    def flops(self) -> int:
        """Operations in one pass of the plain algorithm: two for each multiply-add, padding included."""
        pixels = (self.input_shape if self.transposed else self.output_shape)[2:]
        return 2 * self.input_shape[0] * math.prod(pixels) * math.prod(self.filter_shape)

    def __repr__(self) -> str:
        changed = list(self._keywords())
        if any(name in _TYPES for name in changed):  # their defaults follow one another, so float32 needs saying too
            changed = [f.name for f in fields(self) if f.name in (*changed, *_TYPES)]
        keywords = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        return with_ranges(f"ConvDescriptor({self.input_shape}, {self.filter_shape}{keywords})", self)

    def _keywords(self) -> dict[str, Any]:
        """The attributes after the two shapes that differ from those of a layer without any keyword."""
        ones = (1,) * len(self.input_shape)
        plain = vars(ConvDescriptor(ones, ones))
        values = {field.name: getattr(self, field.name) for field in fields(self)[2:]}
        return {name: value for name, value in values.items() if value != plain.get(name)}

    @property
    def _reach(self) -> list[int]:
        """How many elements the dilated kernel spans along each axis."""
        return [dilation * (taps - 1) + 1 for taps, dilation in zip(self.filter_shape[2:], self.dilation, strict=True)]

    def _padding(self, padding: Any) -> tuple[tuple[int, ...], ...]:
        rank = len(self.stride)
        if isinstance(padding, str):
            word = one_of(padding, "padding", ("valid", "same", "causal"))
            return tuple(self._named_padding(word, axis) for axis in range(rank))
        return checked_padding(padding, rank, -MAX_EXTENT)

    def _named_padding(self, word: str, axis: int) -> tuple[int, int]:
        size = self.input_shape[2 + axis]
        reach = self._reach[axis]
        stride = self.stride[axis]
        if word == "valid":
            return 0, 0
        if self.transposed:
            total = reach - stride + self.output_padding[axis]
            low = max(total, 0) // 2 if word == "same" else 0
        elif word == "same":
            total = reach - 1 - (size - 1) % stride
            total = total if varies(total) else max(total, 0)  # less than none only crops what no window reads
            low = larger(total, 0) // 2
        else:
            total = low = reach - 1
        return low, total - low

    def _check_channels(self) -> None:
        channels = self.input_shape[1]
        groups = self.groups
        first, second = self.filter_shape[:2]
        form = "(C, K/groups, *kernel)" if self.transposed else "(K, C/groups, *kernel)"
        if channels % groups or first % groups:
            raise DescriptorError(
                f"groups={groups} must divide both the input's {channels} channels and filter_shape[0]={first}"
            )
        filter_inputs = first if self.transposed else second * groups
        if filter_inputs != channels:
            fitting = (channels, second) if self.transposed else (first, channels // groups)
            raise DescriptorError(
                f"filter_shape={self.filter_shape} does not fit an input of {channels} channels with groups={groups}; "
                f"a filter is {form}, such as {fitting + self.filter_shape[2:]}"
            )

    def _check_extents(self) -> None:
        if any(self.output_padding) and not self.transposed:
            raise DescriptorError(f"output_padding={self.output_padding} needs transposed=True")
        if max(self.filter_shape[2:], default=1) > MAX_TAPS:
            raise DescriptorError(
                f"filter_shape={self.filter_shape} is too large; a kernel axis has at most 2**20 taps"
            )
        ranges_in((self.input_shape, self.padding))  # raises if two share a name
        if self.transposed and ranges_in(self.padding):
            raise DescriptorError(f"padding={self.padding} has a Size, which a transposed layer cannot; use numbers")
        if any(may_be(size < 1) for size in self.output_shape[2:]):
            fix = "use less padding" if self.transposed else "use more padding, or a smaller kernel or dilation"
            raise DescriptorError(
                f"input_shape={self.input_shape} and filter_shape={self.filter_shape} with padding={self.padding} "
                f"and dilation={self.dilation} leave no output{at_some_sizes(self.input_shape)}; {fix}"
            )
        for name in ("input_shape", "filter_shape", "output_shape"):
            shape = getattr(self, name)
            if is_too_large(shape) or max(self._reach, default=1) > MAX_EXTENT:
                raise DescriptorError(
                    f"{name}={shape} with dilation={self.dilation} is too large; a tensor has at most 2**48 elements, "
                    "and an axis or a dilated kernel at most 2**40"
                )
        if self.transposed and self.padding_mode != "zeros":
            raise DescriptorError(
                f"padding_mode={self.padding_mode!r} cannot be used with transposed=True; use 'zeros'"
            )
        for size, pads in zip(self.input_shape[2:], self.padding, strict=True):
            most = {"reflect": size - 1, "circular": size}.get(self.padding_mode, MAX_EXTENT)
            if any(may_be(pad > most) for pad in pads):
                raise DescriptorError(
                    f"padding={self.padding} is too wide for padding_mode={self.padding_mode!r}; an axis of {size} "
                    f"elements takes at most {most} on each side{at_some_sizes(size)}"
                )

    def _set_types(self, dtype: Any, weights: Any, output: Any, grad_input: Any, grad_filter: Any, bias: Any) -> None:
        self._set(dtype=one_of(element(dtype).name, "dtype", _COMBINATIONS))
        filters, outputs = _COMBINATIONS[self.dtype]
        is_float = self.dtype in FLOATS

        def choose(argument: str, given: Any, default: str, allowed: Sequence[str]) -> None:
            self._set(**{argument: self._type_among(argument, given, default, allowed)})

        choose("filter_dtype", weights, "int8" if self.dtype == "uint8" else self.dtype, filters)
        choose("output_dtype", output, self.dtype if is_float else "int32", outputs)
        choose("grad_input_dtype", grad_input, self.output_dtype, outputs)
        choose("grad_filter_dtype", grad_filter, self.output_dtype, outputs)
        if self.dtype == "float64":
            usual_bias = "float64"
        elif self.output_dtype == "int32" and not self.scaled:
            usual_bias = "int32"
        else:
            usual_bias = "float32"
        choose("bias_dtype", bias, usual_bias, outputs if is_float else ("int32", "float32"))
        if self.zero_points and is_float:
            raise DescriptorError(f"zero_points={self.zero_points} need an integer dtype, not {self.dtype!r}")
        if "output" in self.zero_points and self.output_dtype in FLOATS:
            raise DescriptorError(
                f"zero_points has 'output', which needs an integer output_dtype, not {self.output_dtype!r}"
            )

    def _set_residual(self, given: Any) -> None:
        if given is not None or "residual" in self.zero_points + self.tensor_scales:
            require_residual(self.post_ops, "the residual is given a type, a scale or a zero point")
        _, allowed = _COMBINATIONS[self.dtype]
        name = self.output_dtype if given is None else element(given, "residual_dtype").name
        one_of(name, "residual_dtype", allowed)
        self._set(residual_dtype=None if name == self.output_dtype else name)
        if "residual" in self.zero_points and name in FLOATS:
            raise DescriptorError(f"zero_points has 'residual', which needs an integer residual_dtype, not {name!r}")


def geometry_of(desc: ConvDescriptor) -> dict[str, Any]:
    """The keywords that give another descriptor the same sizes."""
    return {name: getattr(desc, name) for name in _GEOMETRY}
