"""`NamedLayer`, and the helpers that all readers of layer files share."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.stored import stored
from convplan.problem.passes import PASSES

_PLACES_NAMED = 5
_SHORT_TYPES = {
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "bf16": "bfloat16",
    "s8": "int8",
    "u8": "uint8",
    "s16": "int16",
    "s32": "int32",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
}


@stored("workbench.NamedLayer")
class NamedLayer(NamedTuple):
    name: str
    descriptor: Any  # a convolution's, or a companion's
    repeats: int = 1  # how often it occurs in its network
    passes: tuple[str, ...] = PASSES


class Remarks:
    """What a reader left out or changed. Each cause becomes one warning, however many layers it touches."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {}

    def add(self, cause: str, place: str) -> None:
        self._counts[cause] += 1
        if self._counts[cause] <= _PLACES_NAMED:
            self._places.setdefault(cause, []).append(place[:200])

    def messages(self) -> Iterator[str]:
        for cause, places in self._places.items():
            others = self._counts[cause] - len(places)
            yield f"{cause}: {', '.join(places)}" + (f" and {others} more" if others else "")


def type_name(name: str) -> str:
    """convplan's name for a type, given either that name or a short one such as oneDNN's."""
    return _SHORT_TYPES.get(name.lower(), name.lower())


def type_keywords(name: str) -> dict[str, Any]:
    """The descriptor's keywords for a layer whose input has this type."""
    dtype = type_name(name)
    if dtype.startswith("float8"):
        return {"dtype": dtype, "output_dtype": "float32"}
    return {"dtype": dtype}


def count(text: str, what: str) -> int:
    if not (text.isdecimal() and len(text) < 16 and int(text)):
        raise DescriptorError(f"{what} is {shown(text)}; use a whole number above 0")
    return int(text)


@contextlib.contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Puts a place, such as "line 3" or a file, before the message of a `DescriptorError`."""
    try:
        yield
    except DescriptorError as error:
        raise DescriptorError(f"{place}: {error}") from None
