"""A GPU, through CuPy: its streams, its memory and the code loaded on it."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from convplan.codegen.targets.gpu import INSTALL, OLDEST_CAPABILITY, GpuTarget
from convplan.layouts.errors import BindError, UnsupportedError

_DEVICE_MEMORY = (2, 3)  # cudaMemoryTypeDevice, cudaMemoryTypeManaged
LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2  # the default streams. CUDA also takes 0 for the legacy one
_opening = threading.Lock()  # cards are compared by identity, and opening one lets other threads run


class StreamHandle(int):
    """A stream's handle that came from an array library, and is therefore valid."""


def pytorchs_stream(torch: Any, card: int) -> StreamHandle:
    # Triton and Inductor use this private name too. The public `current_stream` takes longer than a launch.
    return StreamHandle(torch._C._cuda_getCurrentRawStream(card))


def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise UnsupportedError(f"GPUs need CuPy, which cannot be imported ({error}); {INSTALL}") from None
    if not hasattr(cupy.cuda.Stream, "from_external"):
        raise UnsupportedError(f"GPUs need CuPy 14 or later; {INSTALL}")
    return cupy


def open_gpu(number: int | None = None) -> Gpu:
    """The card with this number, or the current one."""
    if number is None:
        number = _ask(load_cupy().cuda.runtime.getDevice)
    with _opening:
        return _opened(number)


@functools.cache
def _opened(number: int) -> Gpu:
    count = _ask(load_cupy().cuda.runtime.getDeviceCount)
    if number >= count:
        raise UnsupportedError(f"there is no cuda:{number}; this process sees {count} GPUs, numbered from 0")
    return Gpu(number)


def _ask(question: Callable[[], int]) -> int:
    try:
        return question()
    except RuntimeError as error:
        raise UnsupportedError(
            f"CUDA finds no GPU ({error}); install an NVIDIA driver as new as CuPy's CUDA, or use device='cpu'"
        ) from None


def gpu_holding(address: int) -> Gpu | None:
    try:
        found = load_cupy().cuda.runtime.pointerGetAttributes(address)
    except RuntimeError:
        open_gpu()  # raises a clearer error if the cause is a missing driver
        return None
    return open_gpu(found.device) if found.type in _DEVICE_MEMORY else None


class Gpu:
    def __init__(self, number: int) -> None:
        self.number = number
        self.name = f"cuda:{number}"
        self.cupy = load_cupy()
        self.runtime, self.driver = self.cupy.cuda.runtime, self.cupy.cuda.driver
        card = self.runtime.getDeviceProperties(number)
        capability = 10 * card["major"] + card["minor"]
        if capability < OLDEST_CAPABILITY:
            raise UnsupportedError(
                f"{self.name} has compute capability {capability / 10}; use a card of {OLDEST_CAPABILITY / 10} "
                "(Ampere) or later, or device='cpu'"
            )
        sizes = card["multiProcessorCount"], card["sharedMemPerBlockOptin"], card["l2CacheSize"]
        self.target = GpuTarget(f"sm_{capability}", *sizes)
        self._modules: dict[bytes, int] = {}
        self._waiting_or_capturing = threading.Lock()  # CUDA forbids a wait for the card during any capture
        # Use another thread: this one would have to switch back to its own card, which creates a context there too.
        with ThreadPoolExecutor(1) as pool:
            self.context: int = pool.submit(self._new_context).result()

    def _new_context(self) -> int:
        self.runtime.setDevice(self.number)
        return int(self.driver.ctxGetCurrent())

    def __reduce__(self) -> tuple[Any, ...]:
        return open_gpu, (self.number,)

    def current(self, stream: Any = None) -> _Working:
        """A context for work on this card. Gives the handle of `stream`, else CuPy's current one, else PyTorch's."""
        return _Working(self, stream)

    def current_stream(self) -> int:
        handle = self.stream_of_cupy()
        if handle in (0, _PER_THREAD_STREAM):
            return self.stream_of_pytorch() or handle
        return handle

    def stream_of_cupy(self) -> int:
        handle: int = self.cupy.cuda.get_current_stream(self.number).ptr
        return handle

    def stream_of_pytorch(self) -> int:
        torch = sys.modules.get("torch")
        return pytorchs_stream(torch, self.number) if torch and torch.cuda.is_initialized() else 0

    def follow(self, other: int) -> None:
        """Make the current stream's later work wait for what is on `other` now. The host does not wait."""
        self._join(other, leads=False)

    def lead(self, other: int) -> None:
        """Make the later work on `other` wait for what is on the current stream now."""
        self._join(other, leads=True)

    def _join(self, other: int, leads: bool) -> None:
        if (other or LEGACY_STREAM) == (self.current_stream() or LEGACY_STREAM):
            return
        with self.current() as stream:
            # A graph cannot depend on work outside it. Whoever launches it gives it its place.
            if not (self.runtime.streamIsCapturing(stream) or self.runtime.streamIsCapturing(other)):
                first, second = (stream, other) if leads else (other, stream)
                event = self.cupy.cuda.Event(disable_timing=True)
                self.runtime.eventRecord(event.ptr, first)
                self.runtime.streamWaitEvent(second, event.ptr)
                del event  # while its card is current, or the runtime would make a context on another

    def is_capturing(self, stream: Any = None) -> bool:
        with self.current(stream) as handle:
            return bool(self.runtime.streamIsCapturing(handle))

    def refuse_capture(self, action: str) -> None:
        if self.is_capturing():
            raise BindError(f"a CUDA graph is being captured, and cannot {action}; do that before or after the capture")

    def load(self, cubin: bytes, shared_bytes: dict[str, int]) -> list[int]:
        """Load the kernels that `shared_bytes` names. Code is never unloaded, as a stream or graph may still run it."""
        driver = self.driver
        with self.current():
            if cubin not in self._modules:
                try:
                    self._modules[cubin] = driver.moduleLoadData(cubin)
                except RuntimeError as error:
                    raise UnsupportedError(
                        f"the driver refuses code for {self.name} ({error}); if NVRTC is newer than it, {INSTALL}"
                    ) from None
            functions = [driver.moduleGetFunction(self._modules[cubin], name) for name in shared_bytes]
            for function, size in zip(functions, shared_bytes.values(), strict=True):
                driver.funcSetAttribute(function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, size)
        return functions

    def allocate(self, size: int, zeroed: bool) -> Any:
        """A pointer into CuPy's pool, for use on the current stream."""
        with self.current() as stream:
            cuda = self.cupy.cuda
            before = cuda.get_current_stream()
            try:  # leaving a `with` on the stream would undo the caller's own `use`
                if before.ptr != stream:
                    cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream))).use()
                memory = cuda.alloc(size)
            finally:
                before.use()
            if zeroed and size:
                self.runtime.memsetAsync(memory.ptr, 0, size, stream)
        return memory

    def transfer(self, destination: int, source: int, size: int) -> None:
        """Copy to or from other memory, in the order of the current stream, and wait."""
        self.refuse_capture("copy to or from the host")
        with self.current() as stream:
            if size:
                self.runtime.memcpyAsync(destination, source, size, self.runtime.memcpyDefault, stream)
            self.runtime.streamSynchronize(stream)

    def synchronize(self) -> None:
        self.refuse_capture("wait for the card")
        with self._waiting_or_capturing, self.current():
            self.runtime.deviceSynchronize()

    def captured(self, enqueue: Callable[[int], None]) -> Any:
        """A CUDA graph of what `enqueue` puts on the stream that it is given. The card must be current.

        It is None if another thread waits for the card meanwhile. Nothing has run then.
        """
        if not self._waiting_or_capturing.acquire(blocking=False):
            return None
        try:
            stream = self.cupy.cuda.Stream(non_blocking=True)
            stream.begin_capture()
            try:
                enqueue(stream.ptr)
            finally:
                graph = stream.end_capture()
            return graph
        except RuntimeError:  # if a launch itself is at fault, it raises again outside the capture
            return None
        finally:
            self._waiting_or_capturing.release()

    def handle_of(self, stream: Any) -> int:
        if type(stream) is StreamHandle:
            return stream
        # A bare number is refused, because the driver would crash on a wrong one.
        if isinstance(stream, type) or not (hasattr(stream, "__cuda_stream__") or hasattr(stream, "cuda_stream")):
            raise BindError(
                f"stream is a {type(stream).__name__}; pass a CuPy or PyTorch stream, or None for the current one"
            )
        home = getattr(stream, "device_id", getattr(stream, "device_index", -1))  # CuPy's, PyTorch's
        if home not in (-1, self.number):
            raise BindError(f"stream is on cuda:{home} and this layer runs on {self.name}; pass a stream of that card")
        return int(stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.__cuda_stream__()[1])


class _Working:
    """The context of `Gpu.current`. It is a class because a generator would add microseconds to each launch."""

    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self._gpu = gpu
        self._stream = gpu.current_stream() if stream is None else gpu.handle_of(stream)

    def __enter__(self) -> int:
        gpu = self._gpu
        self._before = gpu.driver.ctxGetCurrent()
        if self._before != gpu.context:
            self._card_before = gpu.runtime.getDevice()
            gpu.driver.ctxSetCurrent(gpu.context)
        return self._stream

    def __exit__(self, *exception: object) -> None:
        gpu = self._gpu
        if self._before == gpu.context:
            return
        # CuPy binds a card's context once for each thread. So a thread that had none keeps that of its own card.
        if self._before or self._card_before != gpu.number:
            gpu.driver.ctxSetCurrent(self._before)
            if gpu.runtime.getDevice() != self._card_before:  # with no context it is the last that CuPy chose
                gpu.runtime.setDevice(self._card_before)
