"""The element types that tensors can have."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.stored import stored


@stored("Tensor element")
class Element(NamedTuple):
    name: str
    size: int  # bytes
    exponent_bits: int = 0  # 0 for integers
    signed: bool = True
    has_infinity: bool = True

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def mantissa_bits(self) -> int:
        return 8 * self.size - 1 - self.exponent_bits

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.name)


FLOAT64 = Element("float64", 8, 11)
FLOAT32 = Element("float32", 4, 8)
BFLOAT16 = Element("bfloat16", 2, 8)
FLOAT16 = Element("float16", 2, 5)
FLOAT8_E4M3FN = Element("float8_e4m3fn", 1, 4, has_infinity=False)
FLOAT8_E5M2 = Element("float8_e5m2", 1, 5)
INT32 = Element("int32", 4)
INT16 = Element("int16", 2)
INT8 = Element("int8", 1)
UINT8 = Element("uint8", 1, signed=False)

ELEMENTS = {
    e.name: e for e in (FLOAT64, FLOAT32, BFLOAT16, FLOAT16, FLOAT8_E4M3FN, FLOAT8_E5M2, INT32, INT16, INT8, UINT8)
}


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """`np.dtype(name)`, also for the narrow types, which NumPy knows only once ml_dtypes is imported."""
    if name.startswith(("bfloat", "float8", "float6_", "float4", "int4", "uint4", "int2", "uint2")):
        import ml_dtypes  # noqa: F401  (put off, because it can take most of a second)
    return np.dtype(name)


def element(dtype: Any, argument: str = "dtype") -> Element:
    """The element type that a name, or a NumPy, ml_dtypes or PyTorch dtype, stands for."""
    name = ""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, np.dtype | type) and dtype is not np.generic:
        with contextlib.suppress(TypeError, ValueError):  # a class that names no one type, such as np.floating
            name = np.dtype(dtype).name
    if name not in ELEMENTS:
        raise DescriptorError(f"{argument}={shown(dtype)} is not an element type; use one of {', '.join(ELEMENTS)}")
    return ELEMENTS[name]
