"""Reads and writes the problem notation of oneDNN's benchdnn, such as `g1mb16ic64ih56oc64kh3ph1n"name"`."""

from __future__ import annotations

import re
from typing import Any

from convplan.layouts.errors import DescriptorError, shown

_KEYS = (
    *("g", "mb", "ic", "oc"),
    # For each axis: input size, output size, kernel size, stride, dilation and padding.
    *("id", "od", "kd", "sd", "dd", "pd"),
    *("ih", "oh", "kh", "sh", "dh", "ph"),
    *("iw", "ow", "kw", "sw", "dw", "pw"),
)
# An axis that has only these values is not there: a 1-D problem may say "pd0".
_UNSET = {"i": 0, "o": 0, "k": 0, "s": 1, "d": 0, "p": 0}
_ENTRY = r"([a-mo-z]+)(-?[0-9]{1,15})_*"


def geometry(text: str, transposed: bool) -> dict[str, Any]:
    """The `ConvDescriptor` arguments that `text` stands for."""
    match = re.fullmatch(rf"_*((?:{_ENTRY})+)(?:n.*)?", text.strip()) if isinstance(text, str) else None
    if not match:
        raise DescriptorError(f"{shown(text)} is not benchdnn notation; write it like 'mb16ic64ih56oc64kh3ph1'")
    values: dict[str, int] = {}
    for key, number in re.findall(_ENTRY, match[1]):
        if key not in _KEYS or key in values:
            raise DescriptorError(
                f"{shown(text)} has an unknown or repeated {key!r}; use each of {' '.join(_KEYS)} once"
            )
        values[key] = int(number)
    given = [axis for axis in "dhw" if _is_given(values, axis)] or ["w"]
    needed = ["ic", "oc"]
    for axis in given:
        needed += ["i" + axis, "k" + axis]
    if missing := [key for key in needed if key not in values]:
        raise DescriptorError(f"{shown(text)} lacks {' and '.join(missing)}; write it like 'mb16ic64ih56oc64kh3ph1'")
    groups = values.get("g", 1)
    inputs, outputs = values["ic"], values["oc"]
    if groups < 1 or inputs % groups or outputs % groups:
        raise DescriptorError(f"in {shown(text)}, g must be positive and divide both ic and oc")
    # An inner axis that is left out copies the outermost one.
    outermost = given[0]
    letters = "dhw"["dhw".index(outermost) :]
    axes = [_axis(values, letter if letter in given else outermost, transposed) for letter in letters]
    sizes, kernel, stride, dilation, padding, extra = zip(*axes, strict=True)
    return {
        "input_shape": (values.get("mb", 2), inputs, *sizes),
        "filter_shape": (inputs, outputs // groups, *kernel) if transposed else (outputs, inputs // groups, *kernel),
        "stride": stride,
        "dilation": dilation,
        "padding": padding,
        "output_padding": extra,
        "groups": groups,
    }


def notation(desc: Any) -> str | None:
    """The text for a descriptor's shapes, if the notation has their number of axes."""
    batch, inputs, *sizes = desc.input_shape
    _, outputs, *results = desc.output_shape
    if not 1 <= len(sizes) <= 3:
        return None
    text = f"g{desc.groups}" if desc.groups > 1 else ""
    text += f"mb{batch}ic{inputs}oc{outputs}"
    axes = zip(sizes, results, desc.filter_shape[2:], desc.stride, desc.dilation, desc.padding, strict=True)
    for a, (size, result, taps, stride, dilation, (low, _)) in zip("dhw"[-len(sizes) :], axes, strict=True):
        text += f"_i{a}{size}o{a}{result}k{a}{taps}"
        if stride > 1:
            text += f"s{a}{stride}"
        if dilation > 1:
            text += f"d{a}{dilation - 1}"
        text += f"p{a}{low}"
    return text


def _is_given(values: dict[str, int], axis: str) -> bool:
    return any(values.get(kind + axis, unset) != unset for kind, unset in _UNSET.items())


def _axis(values: dict[str, int], axis: str, transposed: bool) -> tuple[int, int, int, int, tuple[int, int], int]:
    """One axis's input size, taps, stride, dilation, padding and output padding."""
    size = values["i" + axis]
    taps = values["k" + axis]
    stride = values.get("s" + axis, 1)
    dilation = values.get("d" + axis, 0) + 1  # benchdnn counts the gaps
    reach = dilation * (taps - 1) + 1
    output = values.get("o" + axis)
    low = high = values.get("p" + axis, 0)
    if output:
        # The output size implies the high padding. Where a stride leaves a choice, stay symmetric.
        narrow, wide = (size, output) if transposed else (output, size)
        total = (narrow - 1) * stride + reach - wide
        low = values.get("p" + axis, int(total / 2))
        may_be_symmetric = not transposed and 0 <= 2 * low - total < stride
        high = low if may_be_symmetric else total - low
    extra = max(-high, 0) if transposed else 0
    return size, taps, stride, dilation, (low, high + extra), extra
