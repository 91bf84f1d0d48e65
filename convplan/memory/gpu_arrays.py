"""Views CuPy's, PyTorch's and other libraries' GPU arrays without copying, and allocates new ones."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.cuda.gpu import Gpu, gpu_holding, load_cupy, open_gpu
from convplan.layouts.elements import ELEMENTS, numpy_dtype
from convplan.layouts.errors import BindError
from convplan.memory.dlpack import CUDA, CUDA_MANAGED, export_of
from convplan.memory.strides import dense_strides


class Flags(NamedTuple):
    c_contiguous: bool
    forc: bool
    aligned: bool
    writeable: bool


@dataclass(frozen=True, eq=False)
class GpuArray:
    """An array on a GPU. It has the attributes of a NumPy array that say where the elements are."""

    gpu: Gpu
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: Any
    writeable: bool = True

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def bounds(self) -> tuple[int, int]:
        """The address of the first byte, and the address just past the last."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        before = sum(min(reach, 0) for reach in reaches)
        after = sum(max(reach, 0) for reach in reaches)
        return self.address + before, self.address + after + self.itemsize

    @property
    def flags(self) -> Flags:
        dense_steps = dense_strides(self.shape, channels_last=False, itemsize=self.itemsize)
        steps = zip(self.shape, self.strides, dense_steps, strict=True)
        dense = not self.size or all(size == 1 or stride == wanted for size, stride, wanted in steps)
        aligned = not any(number % self.itemsize for number in (self.address, *self.strides))
        return Flags(dense, dense, aligned, self.writeable)

    def __getitem__(self, slices: tuple[slice, ...]) -> GpuArray:
        """A view of these slices of the first axes. The slices must have no steps."""
        address, shape = self.address, list(self.shape)
        for axis, each in enumerate(slices):
            start, stop, _ = each.indices(shape[axis])
            address += start * self.strides[axis]
            shape[axis] = stop - start
        return replace(self, address=address, shape=tuple(shape))

    def reshape(self, shape: tuple[int, ...]) -> GpuArray:
        """A view with another shape. The array must be contiguous."""
        return replace(self, shape=shape, strides=dense_strides(shape, channels_last=False, itemsize=self.itemsize))

    def view(self) -> Any:
        """The same memory as a CuPy array. CuPy cannot compute with 8-bit floats, so their bits appear as uint8."""
        self.gpu.lead(self.gpu.stream_of_cupy())
        cuda = self.gpu.cupy.cuda
        memory = cuda.MemoryPointer(cuda.UnownedMemory(self.address, self.nbytes, self.owner, self.gpu.number), 0)
        dtype = np.uint8 if self.dtype.name.startswith("float8") else self.dtype
        return self.gpu.cupy.ndarray(self.shape, dtype, memory)

    def owners_stream(self) -> int | None:
        """The stream on which the library that owns this memory works now, if that is known."""
        if isinstance(self.owner, self.gpu.cupy.ndarray):
            return self.gpu.stream_of_cupy()
        if hasattr(self.owner, "is_cuda"):
            return self.gpu.stream_of_pytorch()
        stream: int | None = getattr(self.owner, "__cuda_array_interface__", {}).get("stream")
        return stream

    def holding(self, dtype: np.dtype[Any]) -> GpuArray:
        """The reverse of `view`: if `dtype` is an 8-bit float, an array of uint8 is reinterpreted as that."""
        return replace(self, dtype=dtype) if self.dtype == np.uint8 and dtype.name.startswith("float8") else self


def allocate_on(gpu: Gpu, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool) -> GpuArray:
    memory = gpu.allocate(math.prod(shape) * dtype.itemsize, zeroed)
    strides = dense_strides(shape, channels_last=False, itemsize=dtype.itemsize)
    return GpuArray(gpu, memory.ptr, shape, strides, dtype, memory)


@contextlib.contextmanager
def in_turn(array: object) -> Iterator[None]:
    """Work that is enqueued inside follows the owner's earlier work on a GPU array, and precedes its later work.

    The owner may then also drop the array, although its pool reuses the memory at once on its own stream.
    """
    if not isinstance(array, GpuArray) or (stream := array.owners_stream()) is None:
        yield
        return
    array.gpu.follow(stream)
    yield
    array.gpu.lead(stream)


def as_gpu_array(value: Any, argument: str) -> GpuArray | None:
    """A view of `value` that is ready for work on the current stream, or None if it is not on a GPU."""
    if isinstance(value, GpuArray):
        return value
    array = _view_of(value, argument)
    if array and (stream := array.owners_stream()) is not None:
        array.gpu.follow(stream)
    return array


def _view_of(value: Any, argument: str) -> GpuArray | None:
    try:
        if hasattr(value, "is_cuda"):
            return _from_torch(value) if value.is_cuda else None
        if hasattr(value, "__cuda_array_interface__"):
            return _from_interface(value)
        if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED):
            return _from_dlpack(value)
    except (TypeError, ValueError, KeyError, RuntimeError, BufferError) as error:
        raise BindError(
            f"{argument} is a {type(value).__name__} that cannot be seen as an array in GPU memory ({error}); "
            "pass a convplan Tensor, a CuPy array or a dense CUDA tensor"
        ) from None
    return None


def _from_torch(tensor: Any) -> GpuArray:
    # PyTorch's array interface lacks the narrow floats, and refuses tensors that need gradients.
    if tensor.is_neg():
        raise ValueError("its sign is pending; call resolve_neg()")
    dtype = numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    gpu = open_gpu(tensor.device.index)
    storage = tensor.untyped_storage()
    array = GpuArray(gpu, tensor.data_ptr(), tuple(tensor.shape), strides, dtype, tensor.detach())
    if array.size and not (storage.data_ptr() and array.bounds[1] <= storage.data_ptr() + storage.nbytes()):
        raise ValueError("its storage does not hold its elements")
    return array


def _from_dlpack(value: Any) -> GpuArray:
    gpu = open_gpu(int(value.__dlpack_device__()[1]))
    with gpu.current() as stream:
        address, shape, steps, name, writeable, capsule = export_of(value, stream)
    dtype = numpy_dtype(name)
    strides = tuple(step * dtype.itemsize for step in steps or dense_strides(shape, channels_last=False))
    return GpuArray(gpu, address, shape, strides, dtype, capsule, writeable)


def _from_interface(value: Any) -> GpuArray:
    interface = value.__cuda_array_interface__
    address, read_only = interface["data"]
    shape = tuple(interface["shape"])
    gpu: Gpu | None
    if isinstance(value, load_cupy().ndarray):
        gpu = open_gpu(value.device.id)
    elif math.prod(shape):
        gpu = gpu_holding(address)
    else:  # an array without elements has no address to tell its card by
        gpu = open_gpu()
    if gpu is None:
        raise ValueError("its address is not on a GPU")
    if interface.get("mask") is not None:
        raise ValueError("it is masked")
    name = str(getattr(value, "dtype", ""))  # type strings cannot tell the narrow floats apart
    dtype = numpy_dtype(name if name in ELEMENTS else interface["typestr"])
    strides = tuple(interface.get("strides") or dense_strides(shape, channels_last=False, itemsize=dtype.itemsize))
    return GpuArray(gpu, address, shape, strides, dtype, value, not read_only)
