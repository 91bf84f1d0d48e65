"""`Tensor`: an array with its layout, and `convert`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from convplan import copying, gpu_copying
from convplan.arrays import Array, Memory, Pin, address, allocate, as_array, gpu_of
from convplan.codegen.cuda.gpu import Gpu
from convplan.gpu_arrays import GpuArray, allocate_on
from convplan.layouts.elements import ELEMENTS, Element, element
from convplan.layouts.errors import BindError, DescriptorError
from convplan.layouts.layout import Layout, Placement, arrange, resolve, whole_number

_PLAIN = Layout("channels_first")


class Tensor:
    """Memory in a layout. `Layer.tensor`, `Layer.wrap` and `convert` make them."""

    def __init__(self, data: Any, layout: Layout, shape: Sequence[int]) -> None:
        """A tensor of logical `shape` over `data`, which has the layout's physical shape."""
        self._shape = tuple(whole_number(size, "shape", 0) for size in shape)
        self._layout = resolve(layout if isinstance(layout, Layout) else Layout(layout), self._shape)
        self._arrangement = arrange(self._layout, self._shape)
        array, physical = as_array(data, "data"), self._arrangement.physical_shape
        if array.shape != physical or not array.flags.c_contiguous:
            raise BindError(
                f"a {self._layout!r} tensor of shape {self._shape} needs a C-contiguous array of shape {physical}, "
                f"not shape {array.shape} with strides {array.strides}; to rearrange data, use layer.tensor or convert"
            )
        self._element, self._data, self._gpu = native_element(array, "data"), array, gpu_of(array)
        self._pin, self._address = Pin(array), address(array)

    @property
    def data(self) -> Any:
        """The physical array: NumPy's, or on a GPU CuPy's."""
        return self._memory("this tensor").view()

    @property
    def device(self) -> str:
        return self._gpu.name if self._gpu else "cpu"

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._data.dtype

    def __repr__(self) -> str:
        device = f", device={self.device!r}" if self._gpu else ""
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, layout={self.layout!r}{device})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._gpu:
            form = self._shape, self._element, self._layout
            return new_tensor, (*form, self._gpu, new_tensor(*form, None, self, "tensor"), "tensor")
        return Tensor, (self.data, self._layout, self._shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise BindError("a Tensor becomes a logical array only by copying; its memory is tensor.data")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def numpy(self) -> Array:
        """A copy on the host, in logical order."""
        return np.asarray(new_tensor(self._shape, self._element, _PLAIN, None, self, "tensor").data)

    def copy_from(self, source: Any) -> None:
        """Overwrite this tensor with an array or tensor of the same logical shape, of any layout and type."""
        self._fill(*_readable(source, "source"), "source")

    def _memory(self, name: str) -> Memory:
        self._pin.check(name)
        return self._data

    def _fill(self, array: Memory, side: copying.Side, argument: str) -> None:
        shape = tuple(axis.size for axis in side.axes)
        if shape != self._shape:
            raise BindError(f"{argument} has shape {shape}; give it the logical shape {self._shape}")
        if not self._memory("this tensor").flags.writeable:
            raise BindError("this tensor's memory is read-only; copy into one from layer.tensor instead")
        elsewhere = gpu_of(array) is not self._gpu
        if elsewhere or _may_overlap(array, self._data):
            spare = _empty(self._shape, self._element, self._layout, gpu_of(array))
            spare._fill(array, side, argument)
            if elsewhere:
                return self._receive(spare)
            array, side = _readable(spare, argument)
        sides = side, address(array), copying.Side(self._element, self._arrangement.axes), self._address
        return gpu_copying.copy(self._gpu, *sides) if self._gpu else copying.copy(*sides)

    def _receive(self, twin: Tensor) -> None:
        """Take the bytes of an equal tensor on another device."""
        if self._gpu and twin._gpu:
            twin._gpu.synchronize()
        gpu = self._gpu or twin._gpu
        assert gpu
        gpu.transfer(self._address, twin._address, self._data.nbytes)


def convert(source: Any, layout: Layout | str, dtype: Any = None) -> Tensor:
    """A new tensor with the values of an array or tensor, in `layout` and, if given, of type `dtype`.

    It is on the device of the source.
    """
    array, side = _readable(source, "source")
    layout = layout if isinstance(layout, Layout) else Layout(layout)
    if dtype is None and not isinstance(source, Tensor | list | tuple):
        given = as_array(source, "source").dtype
        if given not in _BY_DTYPE and given.name not in ELEMENTS:
            raise DescriptorError(
                f"source has type {given}, which a Tensor cannot; pass dtype= one of {', '.join(ELEMENTS)}"
            )
    shape = tuple(axis.size for axis in side.axes)
    result = _empty(shape, side.element if dtype is None else element(dtype), layout, gpu_of(array))
    result._fill(array, side, "source")
    return result


def new_tensor(
    shape: tuple[int, ...], kind: Element, layout: Layout, gpu: Gpu | None, data: Any, argument: str
) -> Tensor:
    """Zeros, or `data` converted."""
    result = _empty(shape, kind, layout, gpu, zeroed=data is None)
    if data is not None:
        result._fill(*_readable(data, argument), argument)
    return result


def native_element(array: Memory, argument: str) -> Element:
    """The element type of an array that kernels can use as it is."""
    kind = _BY_DTYPE.get(array.dtype)
    if kind is None or not array.flags.aligned:
        problem = "is not aligned to its elements" if kind else f"has type {array.dtype}"
        raise BindError(f"{argument} {problem}, which kernels cannot use; copy it with layer.tensor(role, array)")
    return kind


_BY_DTYPE = {each.dtype: each for each in ELEMENTS.values()}


def _empty(shape: tuple[int, ...], kind: Element, layout: Layout, gpu: Gpu | None, zeroed: bool = False) -> Tensor:
    arrangement = arrange(layout, shape)
    form = arrangement.physical_shape, kind.dtype, zeroed or any(axis.halo for axis in arrangement.axes)
    return Tensor(allocate_on(gpu, *form) if gpu else allocate(*form), layout, shape)


def _may_overlap(a: Memory, b: Memory) -> bool:
    if not (isinstance(a, GpuArray) and isinstance(b, GpuArray)):
        return bool(np.may_share_memory(a, b))
    (a_start, a_stop), (b_start, b_stop) = a.bounds, b.bounds
    return max(a_start, b_start) < min(a_stop, b_stop)


def _readable(source: Any, argument: str) -> tuple[Memory, copying.Side]:
    """The memory of a tensor or of an array with any strides, and how its elements lie there."""
    if isinstance(source, Tensor):
        return source._memory(argument), copying.Side(source._element, source._arrangement.axes)
    try:
        array: Memory | None = np.array(source) if isinstance(source, list | tuple) else None
    except (TypeError, ValueError) as error:
        raise BindError(f"{argument} is not an array of numbers: {error}") from None
    array = as_array(source, argument) if array is None else array
    if array.dtype not in _BY_DTYPE and array.dtype.kind not in "biuf":
        raise BindError(f"{argument} has type {array.dtype}; pass real numbers")
    if isinstance(array, GpuArray):
        if array.dtype not in _BY_DTYPE or not array.flags.aligned:
            raise BindError(f"{argument} is misaligned or has type {array.dtype}; on a GPU, copy it to float32 first")
    elif array.dtype not in _BY_DTYPE or any(stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.name if array.dtype.name in ELEMENTS else np.float64)
    axes = (Placement.plain(n, stride // array.itemsize) for n, stride in zip(array.shape, array.strides, strict=True))
    return array, copying.Side(_BY_DTYPE[array.dtype], tuple(axes))
