"""`Tensor`: an array with its layout, and `convert`."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from convplan.codegen.runtime.cores import MAX_THREADS
from convplan.layouts.checks import sizes, whole_number
from convplan.layouts.elements import ELEMENTS, FLOAT64, Element, element
from convplan.layouts.errors import BindError, DescriptorError
from convplan.layouts.layout import MAX_RANK, Layout, with_rank
from convplan.layouts.stored import stored
from convplan.memory.arrays import Array, Memory, Pin, address, as_array, may_overlap
from convplan.memory.device import HOST, Device, device_of, open_device, transfer
from convplan.memory.dlpack import capsule_of
from convplan.memory.forms import Form, form_of
from convplan.memory.gpu_arrays import GpuArray, in_turn
from convplan.memory.readable import element_of, in_logical_order, native_element, readable
from convplan.memory.rescaling import Rescaling, checked_rescaling
from convplan.memory.sides import Copy, Side

_PLAIN = Layout("channels_first")
_USE_A_TEMPORARY = "copy by way of temporary memory"  # which would be freed before the graph runs


@stored("Tensor")
class Tensor:
    """Memory in a layout. `Layer.tensor`, `Layer.wrap` and `convert` make them."""

    def __init__(self, data: Any, layout: Layout, shape: Sequence[int]) -> None:
        """A tensor of logical `shape` over `data`, which has the layout's physical shape."""
        array = as_array(data, "data")
        form = form_of(sizes(shape), native_element(array, "data"), _checked(layout))
        if form.layout.within:
            raise BindError(f"{form.layout!r} is that of a slice; wrap the whole tensor, and take its channels()")
        physical = form.arrangement.physical_shape
        if array.shape != physical or not array.flags.c_contiguous:
            raise BindError(
                f"a {form.layout!r} tensor of shape {form.shape} needs a C-contiguous array of shape {physical}, "
                f"not shape {array.shape} with strides {array.strides}; to rearrange data, use layer.tensor or convert"
            )
        self._hold(form, array, None)

    @property
    def data(self) -> Any:
        """The physical array: NumPy's, or on a GPU CuPy's."""
        return self._memory("this tensor").view()

    @data.setter
    def data(self, physical: Any) -> None:
        """Copy into the same memory, so that layers stay bound. `tensor.data -= 1` also ends in this setter."""
        array = as_array(physical, "data")
        if isinstance(array, GpuArray):
            array = array.holding(self.dtype)
        if array.shape != self._data.shape:
            raise BindError(
                f"data has shape {array.shape}, not the physical shape {self._data.shape}; "
                "to assign values in logical order, use copy_from"
            )
        self._check_writeable()
        is_padded = self._data.size != math.prod(self.shape)
        if is_padded:
            self._device.refuse_capture(_USE_A_TEMPORARY)
        memory = Tensor(self._data, _PLAIN, self._data.shape)
        memory._threads = self._threads
        if (address(array), array.strides, array.dtype) != (self._address, self._data.strides, self.dtype):
            memory.copy_from(array)
        if is_padded:
            self._clear_padding()

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def layout(self) -> Layout:
        return self._form.layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self._form.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._data.dtype

    def __repr__(self) -> str:
        device = f", device={self.device!r}" if self._device is not HOST else ""
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, layout={self.layout!r}{device})"

    def _state(self) -> dict[str, Any]:
        on_host = self if self._device is HOST else copied_to("cpu", self)
        return {"data": on_host.data, "layout": self.layout, "shape": self.shape, "device": self.device}

    @classmethod
    def _from_state(cls, device: str, **arguments: Any) -> Tensor:
        return Tensor(**arguments) if device == HOST.name else copied_to(device, Tensor(**arguments))

    def __copy__(self) -> Tensor:
        """A copy that shares the memory on the host only, as a pickle does. It keeps the thread limit."""
        return _over(self._form, self.data, self._threads) if self._device is HOST else self.__deepcopy__({})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self._device is HOST:
            return _over(self._form, self.data.copy(), self._threads)
        return convert(self, self.layout)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise BindError("a Tensor becomes a logical array only by copying; its memory is tensor.data")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device.in_dlpack

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export the logical shape, with the layout's strides. Only `copy=True` copies, into channels-first order."""
        device = HOST if copy and dl_device == HOST.in_dlpack else self._device
        if dl_device not in (None, device.in_dlpack):
            raise BufferError(f"{self!r} is {device.place}, not on DLPack's device {dl_device}; import it there first")
        kind = self._form.side.element
        tensor = new_tensor(self.shape, kind, _PLAIN, device, self, "tensor", self._threads) if copy else self
        strides = tensor._form.strides
        if strides is None:
            raise BufferError(
                f"{self!r} has its channels in several blocks, which DLPack's strides cannot describe; pass copy=True "
                "to from_dlpack, or convert it to channels_first or channels_last"
            )
        if not tensor._memory("this tensor").flags.writeable:  # PyTorch ignores DLPack's flag, and would write to it
            raise BufferError(f"{self!r} is over read-only memory; pass copy=True to from_dlpack")
        if stream != -1:  # DLPack's way to ask for no wait. Any stream may have written the tensor
            device.synchronize()
        start = tensor._address + tensor._form.side.origin
        return capsule_of(start, self.shape, strides, kind, device.in_dlpack, tensor, max_version, bool(copy))

    def numpy(self) -> Array:
        """A copy on the host, in logical order."""
        plain = new_tensor(self.shape, self._form.side.element, _PLAIN, HOST, self, "tensor", self._threads)
        return np.asarray(plain.data)

    def copy_from(
        self,
        source: Any,
        *,
        source_layout: Layout | str | None = None,
        scale: float | None = None,
        zero_point: int | None = None,
        channel_scale: Any = None,
        channel_offset: Any = None,
    ) -> None:
        """Overwrite this tensor with an array or tensor of the same logical shape. The keywords are `convert`'s."""
        array, side = _readable(source, "source", source_layout)
        self._check_shape(side, "source")
        rescaling = checked_rescaling(side, self._form.side, scale, zero_point, channel_scale, channel_offset)
        self._check_writeable()
        threads = self._threads or _threads_of(source)
        if device_of(array) is self._device and may_overlap(array, self._data):
            self._fill_through(array, side, "source", threads, rescaling)
        else:
            self._fill(array, side, "source", threads, rescaling)

    def channels(self, start: int, stop: int) -> Tensor:
        """A view of the channels from `start` up to, but not including, `stop`."""
        if len(self.shape) < 2 or "K" in self.layout.tag:
            raise BindError(f"{self!r} is no activation, so it has no slices of channels")
        return _ChannelSlice(self, *self._checked_slice(start, stop))

    def reshape(self, shape: Sequence[int]) -> Tensor:
        """A view of a tensor of one pixel, with more or fewer spatial axes."""
        shape = sizes(shape)
        pixels = {*shape[2:], *self.shape[2:]}
        is_plain = not (self._form.has_halo or self.layout.within or "K" in self.layout.tag)
        if shape[:2] != self.shape[:2] or not 2 <= len(shape) <= MAX_RANK + 2 or pixels - {1} or not is_plain:
            raise BindError(
                f"{self!r} cannot be given shape {shape}; reshape only adds or drops spatial axes of size 1, in an "
                "activation that has no halo and is no slice"
            )
        form = form_of(shape, self._form.side.element, with_rank(self.layout, len(shape) - 2))
        return _over(form, self._memory("this tensor").reshape(form.arrangement.physical_shape), self._threads)

    def _checked_slice(self, start: int, stop: int) -> tuple[int, int]:
        channels = self._form.arrangement.axes[1]
        start = whole_number(start, "start", 0, channels.size - 1)
        stop = whole_number(stop, "stop", start + 1, channels.size)
        if start % channels.block or (stop % channels.block and stop < channels.size):
            raise BindError(
                f"channels {start} to {stop} would share a block of {self.layout} with their neighbours; cut at "
                f"multiples of {channels.block}, or use a smaller block or channels_last"
            )
        return start, stop

    def _hold(self, form: Form, array: Memory, threads: int | None) -> None:
        self._form = form
        self._data = array
        self._device = device_of(array)
        self._pin = Pin(array)
        self._address = address(array)
        self._threads = threads  # the most threads that its conversions may use; None for all

    def _clear_padding(self) -> None:
        """Zero the halos and the unused lanes, which kernels count on."""
        clean = convert(self, self.layout)
        self._device.assign(self._data, clean._data)

    def _check_writeable(self) -> None:
        if not self._memory("this tensor").flags.writeable:
            raise BindError("this tensor's memory is read-only; copy into one from layer.tensor instead")

    def _memory(self, name: str) -> Memory:
        self._pin.check(name)
        return self._data

    def _check_shape(self, side: Side, argument: str) -> None:
        if side.shape != self.shape:
            raise BindError(f"{argument} has shape {side.shape}; give it the logical shape {self.shape}")

    def _fill(
        self, array: Memory, side: Side, argument: str, threads: int | None, rescaling: Rescaling | None = None
    ) -> Tensor:
        """Copy from memory of this shape that does not overlap this tensor's."""
        home = device_of(array)
        job = Copy(side, self._form.side, rescaling, threads)
        if home is self._device is HOST:
            home.copy(job, address(array), self._address)
        elif home is self._device:
            with in_turn(array), in_turn(self._data):
                home.copy(job, address(array), self._address)
        elif self.layout.within:  # its memory has gaps, which a transfer would overwrite
            self._fill_through(array, side, argument, threads, rescaling)
        else:
            for device in (home, self._device):  # before the twin's own work gets into the graph
                device.refuse_capture("copy between devices")
            twin = _empty(self._form, home, threads)._fill(array, side, argument, threads, rescaling)
            with in_turn(self._data):
                transfer(home, twin._address, self._device, self._address, self._data.nbytes)
        return self

    def _fill_through(
        self, array: Memory, side: Side, argument: str, threads: int | None, rescaling: Rescaling | None
    ) -> None:
        """Copy by way of a temporary tensor on this one's device."""
        self._device.refuse_capture(_USE_A_TEMPORARY)
        apart = _empty(self._form.alone, self._device, threads)._fill(array, side, argument, threads, rescaling)
        self._fill(*_readable(apart, argument), argument, threads)


@stored("Tensor slice")
class _ChannelSlice(Tensor):
    """A view of some channels of another tensor. Its memory has gaps."""

    def __init__(self, whole: Tensor, start: int, stop: int) -> None:
        self._whole, self._start, self._stop = whole, start, stop
        layout = Layout(whole.layout.tag, whole.layout.halo, within=whole.shape[1])
        form = form_of((whole.shape[0], stop - start, *whole.shape[2:]), whole._form.side.element, layout)
        physical, axes, channel_axis = form.arrangement
        first = start // axes[1].block
        self._blocks = (*[slice(None)] * channel_axis, slice(first, first + physical[channel_axis]))
        self._hold(form, whole._memory("this tensor")[self._blocks], whole._threads)

    @property
    def data(self) -> Any:
        return self._whole.data[self._blocks]

    @data.setter
    def data(self, physical: Any) -> None:
        self._check_writeable()
        self._device.refuse_capture(_USE_A_TEMPORARY)
        alone = convert(self, self._form.alone.layout)
        alone.data = physical
        self._device.assign(self._data, alone._data)

    def channels(self, start: int, stop: int) -> Tensor:
        start, stop = self._checked_slice(start, stop)
        return _ChannelSlice(self._whole, self._start + start, self._start + stop)

    def _state(self) -> dict[str, Any]:
        return {"whole": self._whole, "start": self._start, "stop": self._stop}

    @classmethod
    def _from_state(cls, whole: Tensor, start: int, stop: int) -> Tensor:  # type: ignore[override]
        return whole.channels(start, stop)

    def __copy__(self) -> Tensor:
        return _ChannelSlice(copy.copy(self._whole), self._start, self._stop)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _ChannelSlice(copy.deepcopy(self._whole, memo), self._start, self._stop)


def convert(
    source: Any,
    layout: Layout | str | None = None,
    dtype: Any = None,
    *,
    out: Any = None,
    threads: int | None = None,
    source_layout: Layout | str | None = None,
    scale: float | None = None,
    zero_point: int | None = None,
    channel_scale: Any = None,
    channel_offset: Any = None,
) -> Tensor:
    """A tensor with the values of an array or tensor, in `layout` and, if given, of type `dtype`.

    It is on the source's device. It is new, unless `out` gives a tensor, or an array of the physical shape.
    This conversion and a new tensor's later ones use at most `threads`.
    An array's axes are (N, C, *spatial), unless `source_layout`, such as "NHWC", names them.
    Each value is multiplied by its channel's `channel_scale`, and then `channel_offset` is added.
    `scale` and `zero_point` dequantise before that, or quantise after it: they describe the side of 8-bit integers.
    """
    if threads is None:
        threads = _threads_of(out) or _threads_of(source)
    else:
        threads = whole_number(threads, "threads", 1, MAX_THREADS)
    array, side = _readable(source, "source", source_layout)
    if out is not None:
        result = _checked_out(out, layout, dtype, array, side, threads)
    else:
        if dtype is None and side.element is FLOAT64:
            _check_own_type(source)
        result = _empty(_form_like(side, layout, dtype), device_of(array), threads)
    rescaling = checked_rescaling(side, result._form.side, scale, zero_point, channel_scale, channel_offset)
    return result._fill(array, side, "source", threads, rescaling)


def _form_like(side: Side, layout: Any, dtype: Any) -> Form:
    try:
        return _remembered_form_like(side, layout, dtype)
    except TypeError:  # an argument that cannot be hashed is no layout or type either, and gets that message
        return _remembered_form_like.__wrapped__(side, layout, dtype)


@functools.lru_cache(maxsize=1024, typed=True)
def _remembered_form_like(side: Side, layout: Any, dtype: Any) -> Form:
    return form_of(side.shape, side.element if dtype is None else element(dtype), _checked(layout))


def _check_own_type(source: Any) -> None:
    """Raise if the source was read as float64 only because no tensor can have its type."""
    if not isinstance(source, Tensor | list | tuple):
        given = as_array(source, "source").dtype
        if not element_of(given) and given.name not in ELEMENTS:
            raise DescriptorError(
                f"source has type {given}, which a Tensor cannot; pass dtype= one of {', '.join(ELEMENTS)}"
            )


def _checked_out(out: Any, layout: Any, dtype: Any, array: Memory, side: Side, threads: int | None) -> Tensor:
    """`out` as a tensor that the source, which is `array`, can be converted into."""
    if not isinstance(out, Tensor):
        memory = as_array(out, "out")
        form = _form_like(side, layout, native_element(memory, "out").name)
        if form.has_halo or form.layout.within:
            raise BindError(f"{form.layout!r} has memory that a conversion does not write; pass a Tensor as out")
        if memory.shape != form.arrangement.physical_shape or not memory.flags.c_contiguous:
            raise BindError(
                f"out has shape {memory.shape} and strides {memory.strides}; for a source of shape {side.shape} in "
                f"{form.layout!r}, pass a C-contiguous array of shape {form.arrangement.physical_shape}"
            )
        out = _over(form, memory, threads)
    elif out.shape != side.shape:
        raise BindError(f"out has shape {out.shape} and source {side.shape}; give both the same logical shape")
    elif layout is not None and _form_like(out._form.side, layout, None).side != out._form.side:
        raise BindError(f"out has {out.layout!r}, not {layout}; leave layout out, or pass a tensor that has it")
    if dtype is not None and element(dtype) != out._form.side.element:
        raise BindError(f"out has type {out.dtype}, not {element(dtype).name}; leave dtype out, or change out's type")
    if out._device is not device_of(array):
        raise BindError(f"out is {out._device.place} and source {device_of(array).place}; use Tensor.copy_from")
    if not out._memory("out").flags.writeable:
        raise BindError("out is read-only; pass writable memory")
    if may_overlap(array, out._data):
        raise BindError("out overlaps source; pass separate memory, or use Tensor.copy_from, which copies twice")
    return cast(Tensor, out)


def copied_to(device: str, tensor: Tensor) -> Tensor:
    return new_tensor(tensor.shape, tensor._form.side.element, tensor.layout, open_device(device), tensor, "tensor")


def new_tensor(
    shape: tuple[int, ...],
    kind: Element,
    layout: Layout,
    device: Device,
    data: Any,
    argument: str,
    threads: int | None = None,
) -> Tensor:
    """A new tensor that holds `data`, converted, or zeros if that is None."""
    result = _empty(form_of(shape, kind, layout), device, threads, zeroed=data is None)
    if data is None:
        return result
    array, side = _readable(data, argument)
    result._check_shape(side, argument)
    return result._fill(array, side, argument, threads)


def _checked(layout: Any) -> Layout | str:
    return layout if isinstance(layout, Layout | str) else Layout(layout)


def _threads_of(source: Any) -> int | None:
    return source._threads if isinstance(source, Tensor) else None


def _empty(form: Form, device: Device, threads: int | None, zeroed: bool = False) -> Tensor:
    if within := form.layout.within:  # a slice needs a tensor around it, and only the last may end inside a block
        channels = form.shape[1]
        start = within - channels if channels % form.arrangement.axes[1].block else 0
        return _ChannelSlice(_empty(form.whole, device, threads, zeroed=True), start, start + channels)
    memory = device.allocate(form.arrangement.physical_shape, form.side.element.dtype, zeroed or form.has_halo)
    return _over(form, memory, threads)


def _over(form: Form, memory: Memory, threads: int | None) -> Tensor:
    tensor = Tensor.__new__(Tensor)
    tensor._hold(form, memory, threads)
    return tensor


def _readable(source: Any, argument: str, layout: Any = None) -> tuple[Memory, Side]:
    """`layout` names the axes of an array."""
    if isinstance(source, Tensor):
        if layout is not None:
            raise BindError(f"source_layout is for arrays, and {source!r} knows its own; leave it out")
        return source._memory(argument), source._form.side
    array, side = readable(source, argument)
    return array, side if layout is None else in_logical_order(side, _checked(layout))
