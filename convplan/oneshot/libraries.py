"""What differs between NumPy, CuPy and PyTorch arrays. Slicing and assignment are the same in all three."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.cuda.gpu import StreamHandle, open_gpu, pytorchs_stream
from convplan.codegen.runtime.pool import GUEST
from convplan.layouts.elements import element
from convplan.layouts.errors import BindError
from convplan.memory.arrays import allocate
from convplan.memory.strides import dense_strides, memory_order

_FEW = 32  # numbers, which Python looks through faster than NumPy


class LibrarySettings(NamedTuple):
    """The array library's global settings that affect a call."""

    threads: int | None = None
    repeatable: bool = False  # calls are to be reproducible
    tf32: bool = False


class NumPy:
    """How to inspect and allocate NumPy's arrays. The other libraries override what differs."""

    name = "NumPy array"
    module: Any = np

    def plain(self, array: Any) -> Any:
        """Return a view of the same memory, without subclass or gradient."""
        return np.asarray(array)

    def from_host(self, array: Any, like: Any) -> Any:
        return array

    def form(self, array: Any) -> tuple[Any, ...]:
        """A key that is equal for arrays which differ only in their address."""
        return array.shape, array.strides, array.dtype

    def device(self, array: Any) -> str:
        return "cpu"

    def dtype(self, array: Any) -> str:
        return str(array.dtype.name)

    def strides(self, array: Any) -> Sequence[float]:
        """The strides in elements. The other byte order gives NaN, which matches no layout and so forces a copy."""
        return [stride / array.itemsize if array.dtype.isnative else math.nan for stride in array.strides]

    def address(self, array: Any, role: str) -> int:
        return int(array.__array_interface__["data"][0])

    def bindable(self, array: Any) -> Any:
        return array

    def extremes(self, array: Any) -> Sequence[int]:
        """Some values that include the array's least and greatest. On a GPU this waits for the stream."""
        values: list[int] = array.ravel().tolist() if array.size <= _FEW else [int(array.min()), int(array.max())]
        return values

    def empty(self, shape: tuple[int, ...], dtype: str, channels_last: bool, like: Any) -> Any:
        if not channels_last:
            return self._allocate(shape, element(dtype).dtype)
        order = memory_order(len(shape), channels_last)
        memory = self._allocate(tuple(shape[axis] for axis in order), element(dtype).dtype)
        return memory.transpose([order.index(axis) for axis in range(len(shape))])

    def settings(self, like: Any) -> LibrarySettings:
        return LibrarySettings()

    def stream(self, like: Any) -> Any:
        """The GPU stream that this library allocates and copies on."""

    def at_work(self, like: Any) -> AbstractContextManager[Any]:
        """The context in which to allocate and run kernels."""
        return contextlib.nullcontext()

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return allocate(shape, dtype, zeroed=False)


class CuPy(NumPy):
    name = "CuPy array"

    def __init__(self, module: Any) -> None:
        self.module = module

    def plain(self, array: Any) -> Any:
        return array

    def from_host(self, array: Any, like: Any) -> Any:
        with self.at_work(like):
            return self.module.asarray(array)

    def form(self, array: Any) -> tuple[Any, ...]:
        return *super().form(array), array.device.id

    def device(self, array: Any) -> str:
        return f"cuda:{array.device.id}"

    def address(self, array: Any, role: str) -> int:
        return int(array.data.ptr)

    def extremes(self, array: Any) -> Sequence[int]:
        return super().extremes(array.get())

    def stream(self, like: Any) -> Any:
        return StreamHandle(self.module.cuda.get_current_stream().ptr)  # a layer's default may be PyTorch's

    def at_work(self, like: Any) -> Any:
        # `with like.device` would leave a context on the card that was current before, used or not.
        return open_gpu(like.device.id).current()

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        if dtype.name.startswith("float8"):
            raise BindError(f"CuPy has no arrays of {dtype}; use a wider type, PyTorch's tensors, or create_layer")
        return self.module.empty(shape, dtype)


class PyTorch(NumPy):
    name = "PyTorch tensor"

    def __init__(self, module: Any) -> None:
        self.module = module
        self._openmp = None
        with contextlib.suppress(OSError, AttributeError):
            runtime = ctypes.CDLL(module._C.__file__)  # finds the symbols of whichever OpenMP it was linked with
            self._openmp = runtime.GOMP_parallel, runtime.omp_get_thread_num
            # A forked child would wait for ever on its parent's OpenMP team.
            os.register_at_fork(after_in_child=lambda: setattr(self, "_openmp", None))

    def plain(self, array: Any) -> Any:
        if array.layout != self.module.strided or array.is_nested or array.is_quantized:
            raise BindError("sparse, nested and quantized tensors cannot be convolved; pass a dense tensor")
        array = array.detach() if array.requires_grad else array
        return array.resolve_neg() if array.is_neg() else array

    def from_host(self, array: Any, like: Any) -> Any:
        return self.module.tensor(array, device=like.device)

    def form(self, array: Any) -> tuple[Any, ...]:
        return array.shape, array.stride(), array.dtype, array.device

    def device(self, array: Any) -> str:
        return str(array.device)

    def dtype(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def strides(self, array: Any) -> Sequence[float]:
        return tuple(array.stride())

    def address(self, array: Any, role: str) -> int:
        try:
            address: int = array.data_ptr()
        except RuntimeError:
            address = 0
        if not address and array.numel():
            raise BindError(f"{role} has no memory behind it; pass a real, dense tensor")
        return address

    def bindable(self, array: Any) -> Any:
        # `bind` itself would stop the storage from ever being resized, which sharded training relies on.
        if not array.is_cpu:
            return array
        bits = getattr(self.module, f"int{8 * array.itemsize}")
        return np.from_dlpack(array.detach().view(bits)).view(element(self.dtype(array)).dtype)

    def extremes(self, array: Any) -> Sequence[int]:
        return super().extremes(np.from_dlpack(array.cpu()))  # `numpy()` would stop the storage from being resized

    def empty(self, shape: tuple[int, ...], dtype: str, channels_last: bool, like: Any) -> Any:
        strides = dense_strides(shape, channels_last)
        return self.module.empty_strided(shape, strides, dtype=getattr(self.module, dtype), device=like.device)

    def settings(self, like: Any) -> LibrarySettings:
        torch = self.module
        repeatable = torch.are_deterministic_algorithms_enabled()
        if like.is_cpu:
            return LibrarySettings(torch.get_num_threads(), repeatable)
        return LibrarySettings(None, repeatable, torch.backends.cudnn.conv.fp32_precision == "tf32")

    def stream(self, like: Any) -> Any:
        return pytorchs_stream(self.module, like.get_device()) if like.is_cuda else None

    def at_work(self, like: Any) -> AbstractContextManager[Any]:
        return _OnTeam(self._openmp)


class _OnTeam:
    """Runs kernels on PyTorch's OpenMP threads, which spin while idle and would else compete with ours for cores."""

    def __init__(self, openmp: tuple[object, object] | None) -> None:
        self._openmp = openmp

    def __enter__(self) -> None:
        self._before = GUEST.openmp
        GUEST.openmp = self._openmp

    def __exit__(self, *exception: object) -> None:
        GUEST.openmp = self._before


NUMPY = NumPy()


@functools.lru_cache(maxsize=64)
def library_of(kind: type) -> NumPy | None:
    """The library that arrays of this type belong to, or None for a type that is no array, such as a list."""
    for module, name, library in (("torch", "Tensor", PyTorch), ("cupy", "ndarray", CuPy)):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return _opened(library, sys.modules[module])
    return NUMPY if issubclass(kind, np.ndarray) else None


@functools.cache
def _opened(library: Callable[[Any], NumPy], module: Any) -> NumPy:
    return library(module)
