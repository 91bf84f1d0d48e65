"""`ConvDescriptor`: what a layer computes."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

from convplan.codegen.postops import POST_OPS
from convplan.layouts.checks import MAX_EXTENT, flag, is_sequence, one_of, per_axis, some_of, whole_number
from convplan.layouts.elements import ELEMENTS, element
from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.layout import ACTIVATION, FILTER, MAX_RANK, Layout, resolve
from convplan.problem import benchdnn
from convplan.problem.passes import PASSES

MAX_ELEMENTS = 2**48
MAX_TAPS, MAX_STRIDE = 2**20, 2**16  # of one axis: planning takes time in proportion to them
MAX_POST_OPS = 32
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
_FLOATS = tuple(name for name, each in ELEMENTS.items() if each.is_float)
_NARROW_FLOATS = tuple(name for name in _FLOATS if name != "float64")
_QUANTISED = (("int8", "uint8"), ("int32", "float32", "int8", "uint8"))
# input type: (filter types, types that a pass can write)
_COMBINATIONS = {
    "float64": (_FLOATS, _FLOATS),
    **dict.fromkeys(_NARROW_FLOATS, (_NARROW_FLOATS, _NARROW_FLOATS)),
    "int16": (("int16",), ("int32", "float32")),
    "int8": _QUANTISED,
    "uint8": _QUANTISED,
}


@dataclass(frozen=True, init=False)
class ConvDescriptor:
    """A convolution, in logical shapes and PyTorch's conventions. The attributes hold the arguments spelt out."""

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
    relu_mask: bool = False  # also for pickles that were written without it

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
    ) -> None:
        self._set(input_shape=_shape(input_shape, "input_shape", least_first=0))
        self._set(filter_shape=_shape(filter_shape, "filter_shape", least_first=1))
        rank = len(self.input_shape) - 2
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
            zero_points=some_of(zero_points, "zero_points", ("input", "filter", "output")),
            post_ops=_post_ops(post_ops),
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
        self._set(filter_layout=_layout(filter_layout, "filter_layout", self.filter_shape, FILTER))

    @classmethod
    def parse(cls, text: str, **keywords: Any) -> ConvDescriptor:
        """Read benchdnn notation, such as `mb16ic64ih56oc64kh3ph1`. Keywords add to it or override it."""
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
        ones = (1,) * len(self.input_shape)
        plain = ConvDescriptor(ones, ones)
        changed = [f.name for f in fields(self)[2:] if getattr(self, f.name) != getattr(plain, f.name)]
        keywords = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        return f"ConvDescriptor({self.input_shape}, {self.filter_shape}{keywords})"

    @property
    def _reach(self) -> list[int]:
        """How many elements the dilated kernel spans along each axis."""
        return [dilation * (taps - 1) + 1 for taps, dilation in zip(self.filter_shape[2:], self.dilation, strict=True)]

    def _set(self, **values: Any) -> None:
        """Set attributes, which the frozen dataclass would otherwise refuse."""
        vars(self).update(values)

    def _padding(self, padding: Any) -> tuple[tuple[int, ...], ...]:
        rank = len(self.stride)
        if isinstance(padding, str):
            word = one_of(padding, "padding", ("valid", "same", "causal"))
            return tuple(self._named_padding(word, axis) for axis in range(rank))
        entries = padding if is_sequence(padding) else [padding] * rank
        if len(entries) != rank or any(is_sequence(entry) and len(entry) != 2 for entry in entries):
            raise DescriptorError(
                f"padding={shown(padding)} does not fit {rank} spatial axes; give an int, or for each axis an int or "
                f"(low, high), as in {[(0, 1)] * rank}"
            )
        return tuple(per_axis(entry, "padding", 2, -MAX_EXTENT) for entry in entries)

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
            total = max((size - 1) // stride * stride + reach - size, 0)
            low = total // 2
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
        if max(self.filter_shape[2:]) > MAX_TAPS:
            raise DescriptorError(
                f"filter_shape={self.filter_shape} is too large; a kernel axis has at most 2**20 taps"
            )
        if min(self.output_shape[2:]) < 1:
            fix = "use less padding" if self.transposed else "use more padding, or a smaller kernel or dilation"
            raise DescriptorError(
                f"input_shape={self.input_shape} and filter_shape={self.filter_shape} with padding={self.padding} "
                f"and dilation={self.dilation} leave no output; {fix}"
            )
        for name in ("input_shape", "filter_shape", "output_shape"):
            shape = getattr(self, name)
            elements = math.prod(max(size, 1) for size in shape)  # an empty batch counts as one image
            if elements > MAX_ELEMENTS or max(*shape, *self._reach) > MAX_EXTENT:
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
            if max(pads) > most:
                raise DescriptorError(
                    f"padding={self.padding} is too wide for padding_mode={self.padding_mode!r}; an axis of {size} "
                    f"elements takes at most {most} on each side"
                )

    def _set_types(self, dtype: Any, weights: Any, output: Any, grad_input: Any, grad_filter: Any, bias: Any) -> None:
        self._set(dtype=one_of(element(dtype).name, "dtype", _COMBINATIONS))
        filters, outputs = _COMBINATIONS[self.dtype]
        is_float = self.dtype in _FLOATS

        def choose(argument: str, given: Any, default: str, allowed: Sequence[str]) -> None:
            name = default if given is None else element(given, argument).name
            if name not in allowed:
                raise DescriptorError(
                    f"{argument}={shown(name)} does not go with dtype={self.dtype!r}; use one of {', '.join(allowed)}"
                )
            self._set(**{argument: name})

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
        if "output" in self.zero_points and self.output_dtype in _FLOATS:
            raise DescriptorError(
                f"zero_points has 'output', which needs an integer output_dtype, not {self.output_dtype!r}"
            )

    def _set_layout(self, name: str, given: Any, halo: Any, shape: tuple[int, ...]) -> None:
        layout = _layout(given, f"{name}_layout", shape, ACTIVATION)
        halo = per_axis(halo, f"{name}_halo", len(shape) - 2, 0)
        if isinstance(layout, Layout):
            own = per_axis(layout.halo, f"{name}_layout", len(halo), 0)
            if any(own) and any(halo) and own != halo:
                raise DescriptorError(f"{name}_halo={halo} contradicts {name}_layout={layout!r}; give the halo once")
            halo = own if any(own) else halo
            layout = Layout(layout.tag, halo)
        pixels = math.prod(size + 2 * border for size, border in zip(shape[2:], halo, strict=True))
        if shape[0] * shape[1] * pixels > MAX_ELEMENTS:
            raise DescriptorError(f"{name}_halo={halo} is too large; a tensor has at most 2**48 elements")
        self._set(**{f"{name}_layout": layout, f"{name}_halo": halo})


def _shape(shape: Any, argument: str, least_first: int) -> tuple[int, ...]:
    if not is_sequence(shape) or not 3 <= len(shape) <= MAX_RANK + 2:
        raise DescriptorError(f"{argument}={shown(shape)} must be two sizes followed by 1 to {MAX_RANK} spatial sizes")
    label = f"{argument}={shown(tuple(shape))}"
    first, *rest = shape
    return (whole_number(first, label, least_first), *(whole_number(size, label, 1) for size in rest))


def _layout(given: Any, argument: str, shape: tuple[int, ...], family: str) -> Layout | str:
    if isinstance(given, str) and given == "auto":
        return given
    try:
        layout = resolve(given if isinstance(given, Layout) else Layout(given), shape, family)
    except DescriptorError as error:
        raise DescriptorError(f"{argument}: {error}") from None
    if family[0] not in layout.tag:
        fitting = "KCRS, RSCK or KCRSck" if family == FILTER else "NCHW, NHWC or NCHWc"
        raise DescriptorError(f"{argument}={layout.tag!r} is for another kind of tensor; use a tag such as {fitting}")
    return layout


def _is_number(value: Any) -> bool:
    """Whether a float can hold it. Infinities count, and NaN does not."""
    is_real: bool = isinstance(value, numbers.Real)
    return is_real and (abs(value) <= sys.float_info.max or abs(value) == math.inf)


def _post_ops(given: Any) -> tuple[tuple[Any, ...], ...]:
    entries = given if is_sequence(given) else [given]
    if len(entries) > MAX_POST_OPS:
        raise DescriptorError(f"post_ops has {len(entries)} entries; use at most {MAX_POST_OPS}")
    found = []
    for entry in entries:
        is_bare_name = not is_sequence(entry) or len(entry) == 0
        name, *values = [entry] if is_bare_name else entry
        parameters = POST_OPS[one_of(name, "post_ops", POST_OPS)].parameters
        if len(values) != len(parameters) or not all(_is_number(value) for value in values):
            form = f"({', '.join([repr(name), *parameters])}) with numbers" if parameters else repr(name)
            raise DescriptorError(f"post_ops has {shown(entry)}; write it as {form}, inside the list of post-ops")
        if name == "clamp" and values[0] > values[1]:
            raise DescriptorError(f"post_ops has {shown(entry)}; give the lower bound first")
        # Adding 0.0 turns -0.0 into 0.0. The two are equal as cache keys, so they must give the same code.
        found.append((name, *(float(value) + 0.0 for value in values)))
    return tuple(found)
