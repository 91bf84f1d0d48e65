"""One card, through CuPy: its streams, its memory and the code loaded on it."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from convplan.codegen.cuda.target import INSTALL, OLDEST_CAPABILITY, gpu_target
from convplan.layouts.errors import BindError, UnsupportedError

_DEVICE_MEMORY = (2, 3)  # cudaMemoryTypeDevice, cudaMemoryTypeManaged


def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise UnsupportedError(f"GPUs need CuPy, which cannot be imported ({error}); {INSTALL}") from None
    return cupy


def open_gpu(number: int | None = None) -> Gpu:
    """The card with this number, or the current one."""
    runtime = load_cupy().cuda.runtime
    try:
        count, number = runtime.getDeviceCount(), runtime.getDevice() if number is None else number
    except RuntimeError as error:
        raise UnsupportedError(
            f"CUDA finds no GPU ({error}); install an NVIDIA driver as new as CuPy's CUDA, or use device='cpu'"
        ) from None
    if number >= count:
        raise UnsupportedError(f"there is no cuda:{number}; this process sees {count} GPUs, numbered from 0")
    return _opened(number)


def gpu_holding(address: int) -> Gpu | None:
    current, runtime = open_gpu(), load_cupy().cuda.runtime
    if not address:  # an array without elements
        return current
    with suppress(RuntimeError):
        if (found := runtime.pointerGetAttributes(address)).type in _DEVICE_MEMORY:
            return open_gpu(found.device)
    return None


class Gpu:
    def __init__(self, number: int) -> None:
        self.number, self.name, self.cupy = number, f"cuda:{number}", load_cupy()
        self.runtime, self.driver = self.cupy.cuda.runtime, self.cupy.cuda.driver
        card = self.runtime.getDeviceProperties(number)
        capability = 10 * card["major"] + card["minor"]
        if capability < OLDEST_CAPABILITY:
            raise UnsupportedError(
                f"{self.name} has compute capability {capability / 10}; use a card of {OLDEST_CAPABILITY / 10} "
                "(Ampere) or later, or device='cpu'"
            )
        sizes = card["multiProcessorCount"], card["sharedMemPerBlockOptin"], card["l2CacheSize"]
        self.target = gpu_target(capability, *sizes)
        with self.cupy.cuda.Device(number):
            self.runtime.free(0)  # creates the context
            self._context = self.driver.ctxGetCurrent()

    def __reduce__(self) -> tuple[Any, ...]:
        return open_gpu, (self.number,)

    @contextmanager
    def current(self, stream: Any = None) -> Iterator[int]:
        """Work on this card. Yields the handle of `stream`, or else of CuPy's current one, or else of PyTorch's."""
        with self.cupy.cuda.Device(self.number):
            if not self.driver.ctxGetCurrent():  # a thread that has not used CUDA yet
                self.driver.ctxSetCurrent(self._context)
            if stream is None:
                stream, torch = self.cupy.cuda.get_current_stream(), sys.modules.get("torch")
                if not stream.ptr and torch and torch.cuda.is_initialized():
                    stream = torch.cuda.current_stream(self.number)
            yield _handle(stream)

    def allocate(self, size: int, zeroed: bool) -> Any:
        """A pointer into CuPy's pool, for use on the current stream."""
        with self.current() as stream:
            owner = self.cupy.cuda.get_current_stream()
            if owner.ptr != stream:
                owner = self.cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
            with owner:
                memory = self.cupy.cuda.alloc(size)
            if zeroed and size:
                self.runtime.memsetAsync(memory.ptr, 0, size, stream)
        return memory

    def transfer(self, destination: int, source: int, size: int) -> None:
        """Copy to or from other memory, in the order of the current stream, and wait."""
        with self.current() as stream:
            if size:
                self.runtime.memcpyAsync(destination, source, size, self.runtime.memcpyDefault, stream)
            self.runtime.streamSynchronize(stream)

    def synchronize(self) -> None:
        with self.current():
            self.runtime.deviceSynchronize()


class Module:
    """Loaded code. It is unloaded when the last reference to this object goes."""

    def __init__(self, gpu: Gpu, cubin: bytes, shared_bytes: dict[str, int]) -> None:
        """`shared_bytes` is by kernel."""
        driver = gpu.driver
        with gpu.current():
            handle = driver.moduleLoadData(cubin)
            weakref.finalize(self, _unload, gpu, handle).atexit = False
            self.functions: list[int] = [driver.moduleGetFunction(handle, name) for name in shared_bytes]
            for function, size in zip(self.functions, shared_bytes.values(), strict=True):
                driver.funcSetAttribute(function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, size)


_opened = functools.cache(Gpu)


def _unload(gpu: Gpu, handle: int) -> None:
    with suppress(RuntimeError), gpu.current():  # the context may be lost, as in a forked child
        gpu.driver.moduleUnload(handle)


def _handle(stream: Any) -> int:
    # A bare number is refused, because the driver would crash on a wrong one.
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    raise BindError(f"stream is a {type(stream).__name__}; pass a CuPy or PyTorch stream, or None for the current one")
