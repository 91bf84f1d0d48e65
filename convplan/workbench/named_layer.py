"""A layer of a list, and what the readers of lists share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from convplan.descriptor import PASSES, ConvDescriptor
from convplan.layouts.errors import DescriptorError, shown

LAYOUTS = ("input_layout", "output_layout", "filter_layout")
_GEOMETRY = ("input_shape", "filter_shape", "stride", "dilation", "padding", "groups", "transposed", "output_padding")
_SHORT_TYPES = {
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **{"bf16": "bfloat16", "s8": "int8", "u8": "uint8", "s16": "int16"},
    **{"f8_e4m3": "float8_e4m3fn", "f8_e5m2": "float8_e5m2"},
}


class NamedLayer(NamedTuple):
    name: str
    descriptor: ConvDescriptor
    repeats: int = 1  # how often it occurs in its network
    passes: tuple[str, ...] = PASSES


def geometry_of(desc: ConvDescriptor) -> dict[str, Any]:
    return {name: getattr(desc, name) for name in _GEOMETRY}


def type_keywords(name: str) -> dict[str, Any]:
    """For a layer that reads this type, named in our way or in oneDNN's."""
    dtype = _SHORT_TYPES.get(name.lower(), name.lower())
    return {"dtype": dtype} | ({"output_dtype": "float32"} if dtype.startswith("float8") else {})


def count(text: str, what: str) -> int:
    if not (text.isdecimal() and len(text) < 16 and int(text)):
        raise DescriptorError(f"{what} is {shown(text)}; use a whole number above 0")
    return int(text)


@contextlib.contextmanager
def at_line(number: int) -> Iterator[None]:
    try:
        yield
    except DescriptorError as error:
        raise DescriptorError(f"line {number}: {error}") from None
