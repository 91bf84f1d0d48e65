"""A device owns memory. The host and each GPU implement one small protocol, so tensors and layers know neither."""

from __future__ import annotations

import dataclasses
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from convplan.codegen.cuda.gpu import Gpu, open_gpu
from convplan.codegen.runtime.cores import usable_cores
from convplan.codegen.targets import Target
from convplan.codegen.targets.cpu import CpuTarget, host_target
from convplan.codegen.targets.gpu import GPU_ISAS, GpuTarget
from convplan.layouts.errors import BindError, DescriptorError, shown
from convplan.memory import dlpack
from convplan.memory.arrays import Array, Memory, address, allocate
from convplan.memory.gpu_arrays import GpuArray, allocate_on, in_turn
from convplan.memory.readable import readable
from convplan.memory.sides import Copy

T = TypeVar("T")
Loaded = TypeVar("Loaded")


class Device(ABC):
    """The host or a GPU. There is one object for each device, so devices compare by identity."""

    name: str
    place: str  # for messages: "on the host"
    array_library: str  # for messages: the module that makes arrays here
    runs_later: bool  # whether work is only enqueued, so that its memory must be kept until `synchronize`
    in_dlpack: tuple[int, int]  # its type and number there

    @abstractmethod
    def target(self, isa: str | None = None) -> Target:
        """The device's processor, restricted to `isa` if that is given."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool) -> Memory: ...

    @abstractmethod
    def copy(self, job: Copy, source_at: int, destination_at: int) -> None:
        """Rearrange and convert within this device. Unused lanes get zeros, and halos are not touched."""

    @abstractmethod
    def assign(self, destination: Memory, source: Memory) -> None:
        """`destination[...] = source`, for arrays of one shape and type on this device."""

    @abstractmethod
    def load_each(self, load: Callable[[T], Loaded], items: Sequence[T]) -> list[Loaded]:
        """Call `load` on each item, in as many threads as loading code on this device gains from."""

    @abstractmethod
    def check_stream(self, stream: Any) -> None:
        """Raise unless work can be enqueued on `stream`, which is not None."""

    @abstractmethod
    def is_capturing(self, stream: Any = None) -> bool:
        """Whether work on `stream`, or the current one, goes into a CUDA graph. If so, nothing may wait for it."""

    @abstractmethod
    def refuse_capture(self, action: str) -> None:
        """Raise if the current stream's work goes into a CUDA graph, which cannot do `action`."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all the work that has been enqueued."""


class Host(Device):
    name = "cpu"
    place = "on the host"
    array_library = "numpy"
    runs_later = False
    in_dlpack = dlpack.CPU, 0

    def target(self, isa: str | None = None) -> CpuTarget:
        return host_target(isa)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool) -> Array:
        return allocate(shape, dtype, zeroed)

    def copy(self, job: Copy, source_at: int, destination_at: int) -> None:
        _cpu_copy()(job, source_at, destination_at)

    def assign(self, destination: Memory, source: Memory) -> None:
        np.copyto(np.asarray(destination), np.asarray(source))

    def load_each(self, load: Callable[[T], Loaded], items: Sequence[T]) -> list[Loaded]:
        return [load(item) for item in items]

    def check_stream(self, stream: Any) -> None:
        raise BindError("stream is for layers on a GPU, and this one is on the CPU; leave it out")

    def is_capturing(self, stream: Any = None) -> bool:
        return False

    def refuse_capture(self, action: str) -> None:
        """The host has no graphs."""

    def synchronize(self) -> None:
        """Does nothing, because work on the host is complete when its call returns."""


@functools.cache  # even a repeated import takes a microsecond
def _cpu_copy() -> Callable[[Copy, int, int], None]:
    from convplan.memory import cpu_copy  # a network that is loaded brings its own copies

    return cpu_copy.copy


class Card(Device):
    array_library = "cupy"
    runs_later = True

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.name = gpu.name
        self.place = f"on {gpu.name}"
        self.in_dlpack = dlpack.CUDA, gpu.number

    def target(self, isa: str | None = None) -> GpuTarget:
        target = self.gpu.target
        if isa is None or isa == target.isa:
            return target
        if isa == f"{target.isa}a" and isa in GPU_ISAS:
            return dataclasses.replace(target, isa=isa)
        raise DescriptorError(
            f"isa={shown(isa)} is for other processors, and {self.name} is {target.isa}; leave isa out"
        )

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool) -> GpuArray:
        return allocate_on(self.gpu, shape, dtype, zeroed)

    def copy(self, job: Copy, source_at: int, destination_at: int) -> None:
        from convplan.memory import gpu_copy  # a process without a GPU need not import its emitters

        gpu_copy.copy(self.gpu, job, source_at, destination_at)

    def assign(self, destination: Memory, source: Memory) -> None:
        # CuPy's own assignment would run on its current card and stream.
        job = Copy(readable(source, "data")[1], readable(destination, "data")[1], None, None)
        with in_turn(destination):
            self.copy(job, address(source), address(destination))

    def load_each(self, load: Callable[[T], Loaded], items: Sequence[T]) -> list[Loaded]:
        # Loading compiles, and nearly all of that time is NVRTC's, which lets other threads run.
        with ThreadPoolExecutor(usable_cores(), "convplan") as pool:
            return list(pool.map(load, items))

    def check_stream(self, stream: Any) -> None:
        self.gpu.handle_of(stream)

    def is_capturing(self, stream: Any = None) -> bool:
        return self.gpu.is_capturing(stream)

    def refuse_capture(self, action: str) -> None:
        self.gpu.refuse_capture(action)

    def synchronize(self) -> None:
        self.gpu.synchronize()


HOST = Host()
_card = functools.cache(Card)


def open_device(device: object) -> Device:
    name = str(device) if isinstance(device, str) or type(device).__module__ == "torch" else ""
    if name == "cpu":
        return HOST
    match = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)
    if not match:
        raise DescriptorError(f"device={shown(device)} is not a device; use 'cpu', 'cuda' or, say, 'cuda:1'")
    return _card(open_gpu(int(match[1]) if match[1] else None))


def device_of(array: Memory) -> Device:
    return _card(array.gpu) if isinstance(array, GpuArray) else HOST


def transfer(source: Device, source_at: int, destination: Device, destination_at: int, size: int) -> None:
    """Copy bytes from one device to another, and wait."""
    if isinstance(destination, Card):
        source.synchronize()
        destination.gpu.transfer(destination_at, source_at, size)
    elif isinstance(source, Card):
        source.gpu.transfer(destination_at, source_at, size)
