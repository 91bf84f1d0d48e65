"""Views other libraries' arrays without copying, as NumPy arrays if they are on the host. Allocates aligned arrays."""

from __future__ import annotations

import ctypes
import math
import weakref
from typing import Any, TypeAlias

import numpy as np

from convplan.codegen.ir.access import CACHE_LINE
from convplan.layouts.elements import ELEMENTS
from convplan.layouts.errors import BindError
from convplan.memory.dlpack import host_array
from convplan.memory.gpu_arrays import GpuArray, as_gpu_array

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Memory: TypeAlias = Array | GpuArray

_DATA_POINTER = object.__basicsize__  # where NumPy's C interface has it in an array: right after the object's header
_pointer_at = ctypes.c_size_t.from_address
_OVERLAP_WORK = 1000  # the steps that NumPy may take to tell interleaved arrays apart


def as_array(value: Any, argument: str) -> Memory:
    """A view of `value` that no one else can reshape."""
    if isinstance(value, np.ndarray):
        return np.ndarray.view(value, np.ndarray)
    if on_gpu := as_gpu_array(value, argument):
        return on_gpu
    try:
        if any(kind.__module__ == "torch" for kind in type(value).__mro__):
            return _from_torch(value)
        if hasattr(value, "__dlpack__"):
            return host_array(value)
        return np.asarray(memoryview(value))
    except (TypeError, ValueError, RuntimeError, BufferError, NotImplementedError) as error:
        raise BindError(
            f"{argument} is a {type(value).__name__} that cannot be seen as an array in host memory ({error}); "
            "pass a convplan Tensor, a NumPy array or a dense CPU tensor"
        ) from None


def _from_torch(tensor: Any) -> Array:
    # Unlike DLPack, numpy() also stops PyTorch from resizing the storage.
    import torch

    name = str(tensor.dtype).removeprefix("torch.")
    if name in ELEMENTS and ELEMENTS[name].is_float and ELEMENTS[name].size < 4:
        # numpy() refuses bfloat16 and the 8-bit floats, so narrow floats cross as integers.
        bits: Array = tensor.detach().view(torch.int16 if ELEMENTS[name].size == 2 else torch.uint8).numpy()
        return bits.view(ELEMENTS[name].dtype)
    return np.asarray(tensor.detach().numpy())


class Pin:
    """Keeps an array's memory in place, by a weak reference: NumPy will not resize an array that has one.

    PyTorch can move a tensor's storage regardless, as `share_memory_` does. A pin can only detect that.
    """

    def __init__(self, array: Memory) -> None:
        owner, base = array, _base(array)
        while isinstance(base, np.ndarray):
            owner, base = base, _base(base)
        self._held = array, weakref.ref(owner)
        tensor = array.owner if isinstance(array, GpuArray) else base
        self.storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else None
        self._start = None if self.storage is None else self.storage.data_ptr()

    def has_moved(self) -> bool:
        return self.storage is not None and bool(self.storage.data_ptr() != self._start)

    def check(self, name: str) -> None:
        if self.has_moved():
            raise BindError(f"PyTorch has moved the memory of {name}; bind or wrap the tensor again")


def _base(array: Any) -> Any:
    """The object that an array is a view of, looking through a memoryview."""
    base = getattr(array, "base", None)
    return getattr(base, "obj", base)


def address(array: Memory) -> int:
    # `__array_interface__` and `ctypes.data` take as long as it does to convert 50 kB.
    return _pointer_at(id(array) + _DATA_POINTER).value if isinstance(array, np.ndarray) else array.address


def may_overlap(a: Memory, b: Memory) -> bool:
    """Whether two arrays on the same device may share memory."""
    if not (isinstance(a, GpuArray) and isinstance(b, GpuArray)):
        return bool(np.may_share_memory(a, b, _OVERLAP_WORK))  # type: ignore[arg-type]
    (a_start, a_stop), (b_start, b_stop) = a.bounds, b.bounds
    return max(a_start, b_start) < min(a_stop, b_stop)


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool) -> Array:
    """An array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    raw = (np.zeros if zeroed else np.empty)(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address(raw) % CACHE_LINE)
