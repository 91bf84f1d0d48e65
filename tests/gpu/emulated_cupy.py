"""The part of CuPy that convplan calls, over host memory and the emulator in emulation/.

Like the real one, it is asynchronous: nothing that is enqueued runs until something waits for it.
"""

import contextlib
import ctypes
import functools
import itertools
import shutil
import subprocess
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import system_packages
from cupy.cuda import nvrtc
from harness import fenced

import convplan.codegen.cuda

EMULATION = Path(__file__).parent / "emulation"
_FLAGS = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
# Undefined behaviour that NVRTC may exploit where g++ does not. Like a stray access, it ends the process.
_TRAPS = ["-fsanitize=signed-integer-overflow,integer-divide-by-zero,bounds", "-fsanitize-undefined-trap-on-error"]


class Compiler:
    """Builds generated sources, with convplan's own headers, as host libraries."""

    def __init__(self, folder):
        system_packages.require("g++")
        self.folder, self._numbers, self.runtime = folder, itertools.count(), folder / "blocks.so"
        for header in [*Path(convplan.codegen.cuda.__file__).parent.glob("*.cuh"), *EMULATION.iterdir()]:
            shutil.copy(header, folder)
        subprocess.run([*_FLAGS, "-O2", folder / "blocks.cpp", "-o", self.runtime], check=True)
        self.launch = ctypes.CDLL(str(self.runtime)).launch
        self.launch.restype = ctypes.c_char_p
        self.launch.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p]

    @functools.cache  # noqa: B019  (there is one compiler)
    def build(self, source):
        """In place of a cubin, the path of the library."""
        path = self.folder / f"kernel{next(self._numbers)}.so"
        command = [*_FLAGS, *_TRAPS, "-I", self.folder, "-x", "c++", "-", "-x", "none", self.runtime, "-o", path]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        assert result.returncode == 0, result.stderr + source
        return bytes(path)


class _Thread(threading.local):
    context = 0  # one more than its card's number, or none


class Machine:
    """Two cards of a few multiprocessors."""

    def __init__(self, compiler, capability=(9, 0), multiprocessors=4):
        self.compiler, self.stream, self.thread = compiler, None, _Thread()
        self.contexts = set()  # the cards that have one
        self.card = {"major": capability[0], "minor": capability[1], "multiProcessorCount": multiprocessors}
        self.card |= {"sharedMemPerBlockOptin": 99 << 10, "l2CacheSize": 4 << 20}
        self.log = []  # (call, device, stream) of all that allocates, loads, launches or waits
        self.capturing = {}  # by stream: the actions of a graph
        self._queue, self._memory, self._modules, self._shared = [], {}, {}, {}

    @property
    def device(self):
        return max(self.thread.context - 1, 0)

    def set_device(self, number):
        self.contexts.add(number)
        self.thread.context = number + 1

    @contextlib.contextmanager
    def on_device(self, number):
        before = self.device
        self.set_device(number)
        try:
            yield
        finally:
            self.set_device(before)

    def note(self, call, stream=None):
        self.log.append((call, self.device, stream))

    def alloc(self, size):
        if not size:
            return Pointer(0, None, self.device)
        self.note("alloc", self.stream.ptr)
        memory = fenced(size + -size % 16, at_end=len(self.log) % 2)
        memory[:] = 255
        return self.adopt(memory)

    def adopt(self, memory):
        """Declare a NumPy array to be memory of the current card."""
        pointer = Pointer(memory.ctypes.data, memory, self.device)
        self._memory[pointer.ptr] = (memory.nbytes, self.device)
        weakref.finalize(pointer, self._free, pointer.ptr, memory)
        return pointer

    def _free(self, address, memory):
        del self._memory[address]
        self._queue.append(lambda: memory)  # a pool hands memory out again only in the order of the stream

    def attributes(self, address):
        held = [device for start, (size, device) in list(self._memory.items()) if start <= address <= start + size]
        return types.SimpleNamespace(type=2 * bool(held), device=held[0] if held else -2)

    def enqueue(self, call, stream, action):
        if stream in self.capturing:
            self.capturing[stream].append(action)
        else:
            self.note(call, stream)
            self._queue.append(action)

    def wait(self, stream=None):
        self.note("wait", stream)
        queue, self._queue = self._queue, []
        for action in queue:
            action()

    def load(self, path):
        self.note("load")
        library = ctypes.CDLL(path.decode())
        self._modules[id(library)] = library
        return id(library)

    def function(self, module, name):
        return ctypes.cast(getattr(self._modules[module], name), ctypes.c_void_p).value

    def allow_shared(self, function, attribute, size):
        assert attribute == 8 and size <= self.card["sharedMemPerBlockOptin"]
        self._shared[function] = size

    def launch(self, function, x, y, z, threads, block_y, block_z, shared, stream, parameters, extra):
        assert 0 < x < 2**31 and (y, z, block_y, block_z, extra) == (1, 1, 1, 1, 0) and 0 < threads <= 1024
        assert shared <= max(self._shared.get(function, 0), 48 << 10)
        arguments = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, 8 * 24)

        def run():
            fault = self.compiler.launch(function, x, threads, shared, ctypes.byref(ctypes.c_char_p(arguments)))
            if fault:
                raise RuntimeError(fault.decode())

        self.enqueue("launch", stream, run)


class Pointer:
    def __init__(self, ptr, owner, device):
        self.ptr, self.owner, self.device = ptr, owner, device


def module(machine):
    """What `import cupy` should give."""
    space, handles = types.SimpleNamespace, itertools.count(100)

    class Stream:
        def __init__(self, ptr=None, non_blocking=False):
            self.ptr, self.device_id = (next(handles), machine.device) if ptr is None else (ptr, -1)

        @classmethod
        def from_external(cls, other):
            return cls(other.__cuda_stream__()[1])

        def __cuda_stream__(self):
            return 0, self.ptr

        def begin_capture(self):
            machine.capturing[self.ptr] = []

        def end_capture(self):
            return space(graphExec=machine.capturing.pop(self.ptr))

        def __enter__(self):
            self._before, machine.stream = machine.stream, self
            return self

        def __exit__(self, *exception):
            machine.stream = self._before

    class ndarray:
        def __init__(self, shape, dtype=float, memptr=None):
            assert not np.dtype(dtype).name.startswith("float8")
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            self._owner = memptr or machine.alloc(size)
            self._host = np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(self._owner.ptr))

        def _viewing(self, host):
            other = object.__new__(ndarray)
            other._owner, other._host = self._owner, host
            return other

        shape, dtype, ndim, strides, nbytes = (
            property(lambda self, name=name: getattr(self._host, name))
            for name in ("shape", "dtype", "ndim", "strides", "nbytes")
        )
        __getitem__, view, reshape, transpose = (
            lambda self, *arguments, name=name: self._viewing(getattr(self._host, name)(*arguments))
            for name in ("__getitem__", "view", "reshape", "transpose")
        )

        @property
        def __cuda_array_interface__(self):
            data = self._host.ctypes.data if self._host.size else 0, False
            return self._host.__array_interface__ | {"data": data, "stream": machine.stream.ptr or 1}

        def get(self):
            machine.wait()
            return self._host.copy()

        itemsize = property(lambda self: self._host.itemsize)
        data = property(lambda self: space(ptr=self._host.ctypes.data))
        device = property(lambda self: space(id=self._owner.device))

        def __setitem__(self, where, values):
            source = values._host if isinstance(values, ndarray) else float(values)
            machine.enqueue("copy", machine.stream.ptr, lambda: (self, values, self._host.__setitem__(where, source)))

    def asarray(values):
        array = ndarray(values.shape, values.dtype)
        array._host[...] = values
        return array

    machine.stream = Stream(0)
    runtime = space(
        getDeviceCount=lambda: 2,
        getDevice=lambda: machine.device,
        getDeviceProperties=lambda number: machine.card,
        pointerGetAttributes=machine.attributes,
        setDevice=machine.set_device,
        streamIsCapturing=lambda stream: stream in machine.capturing,
        graphLaunch=lambda actions, stream: machine.enqueue("graph", stream, lambda: [each() for each in actions]),
        memcpyDefault=4,
        memcpyAsync=lambda to, source, size, kind, stream: machine.enqueue(
            "copy", stream, lambda: ctypes.memmove(to, source, size)
        ),
        memsetAsync=lambda to, byte, size, stream: machine.enqueue(
            "set", stream, lambda: ctypes.memset(to, byte, size)
        ),
        streamSynchronize=lambda stream: machine.wait(stream),
        deviceSynchronize=lambda: machine.wait(),
    )
    driver = space(
        ctxGetCurrent=lambda: machine.thread.context,
        ctxSetCurrent=lambda context: setattr(machine.thread, "context", context),
        moduleLoadData=machine.load,
        moduleGetFunction=machine.function,
        funcSetAttribute=machine.allow_shared,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8,
        launchKernel=machine.launch,
    )
    cupy = types.ModuleType("cupy")
    ndarray.__module__, cupy.ndarray, cupy.asarray = "cupy", ndarray, asarray
    cupy.empty = ndarray
    cupy.cuda = space(
        runtime=runtime,
        driver=driver,
        Device=machine.on_device,
        nvrtc=nvrtc,
        Stream=Stream,
        get_current_stream=lambda device_id=-1: machine.stream,
        alloc=machine.alloc,
        UnownedMemory=lambda ptr, size, owner, device_id: Pointer(ptr, owner, device_id),
        MemoryPointer=lambda memory, offset: Pointer(memory.ptr + offset, memory, memory.device),
    )
    return cupy
