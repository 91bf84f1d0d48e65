"""The part of CuPy 14 that convplan and its tests call, on an emulated machine.

As in the real one, work goes to the current stream of the current card, wherever its arrays are.
"""

import ctypes
import threading
import types
from types import SimpleNamespace

import numpy as np
from cupy.cuda import nvrtc
from emulated_machine import CARDS, LEGACY, PER_THREAD, Pointer


class _Thread(threading.local):
    def __init__(self):
        self.has_bound = set()  # the cards whose context CuPy has bound on this thread. It never looks again
        self.entered = []  # (card, stream) of each open `with`


def module(machine):
    """What `import cupy` should give."""
    thread = _Thread()
    Stream, ndarray = _stream_class(machine, thread), _array_class(machine, thread)
    Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)
    machine.null_stream = Stream.null

    def asarray(values):
        array, staged = ndarray(values.shape, values.dtype), np.array(values)
        host = array._host
        machine.enqueue("copy", machine.stream.ptr, lambda: np.copyto(host, staged))
        return array

    cupy = types.ModuleType("cupy")
    ndarray.__module__, cupy.ndarray, cupy.empty, cupy.asarray = "cupy", ndarray, ndarray, asarray
    cupy.cuda = SimpleNamespace(
        runtime=_runtime(machine),
        driver=_driver(machine),
        nvrtc=nvrtc,
        Device=machine.on_device,
        Stream=Stream,
        Event=lambda disable_timing=False: SimpleNamespace(ptr=machine.new_event()),
        get_current_stream=lambda device_id=-1: machine.stream if device_id == -1 else machine.stream_on(device_id),
        alloc=machine.alloc,
        UnownedMemory=lambda ptr, size, owner, device_id: Pointer(ptr, owner, device_id),
        MemoryPointer=lambda memory, offset: Pointer(memory.ptr + offset, memory, memory.device),
    )
    return cupy


def _runtime(machine):
    return SimpleNamespace(
        getDeviceCount=lambda: CARDS,
        getDevice=lambda: machine.device,
        getDeviceProperties=lambda number: machine.card,
        pointerGetAttributes=machine.attributes,
        setDevice=machine.set_device,
        streamIsCapturing=machine.is_capturing,
        graphLaunch=machine.launch_graph,
        eventRecord=machine.record,
        streamWaitEvent=machine.follow,
        memcpyDefault=4,
        memcpyAsync=lambda to, source, size, kind, stream: machine.enqueue(
            "copy", stream, lambda: ctypes.memmove(to, source, size)
        ),
        memsetAsync=lambda to, byte, size, stream: machine.enqueue(
            "set", stream, lambda: ctypes.memset(to, byte, size)
        ),
        streamSynchronize=machine.wait_for_stream,
        deviceSynchronize=machine.wait_for_card,
    )


def _driver(machine):
    return SimpleNamespace(
        ctxGetCurrent=lambda: machine.thread.context,
        ctxSetCurrent=lambda context: setattr(machine.thread, "context", context),
        moduleLoadData=machine.load,
        moduleGetFunction=machine.function,
        funcSetAttribute=machine.allow_shared,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8,
        launchKernel=machine.launch,
    )


def _stream_class(machine, thread):
    class Stream:
        def __init__(self, null=False, non_blocking=False, ptds=False):
            if null or ptds:
                self.ptr, self.device_id = 0 if null else PER_THREAD, -1
            else:
                self.ptr, self.device_id = machine.new_stream(is_blocking=not non_blocking), machine.device

        @classmethod
        def from_external(cls, other):
            stream = cls(null=True)
            stream.ptr = other.__cuda_stream__()[1]
            return stream

        def __cuda_stream__(self):
            return 0, self.ptr

        def synchronize(self):
            machine.wait_for_stream(self.ptr)

        def begin_capture(self):
            machine.begin_capture(self.ptr)

        def end_capture(self):
            actions = machine.end_capture(self.ptr)
            return SimpleNamespace(graphExec=actions, launch=lambda stream: machine.launch_graph(actions, stream.ptr))

        def use(self):
            if self.device_id not in (-1, machine.device):
                raise RuntimeError("the stream is not of the current card")
            machine.thread.cupy_streams[machine.device] = self
            return self

        def __enter__(self):
            thread.entered.append((machine.device, self.use()))
            return self

        def __exit__(self, *exception):
            """Returns to the stream of the `with` around this one, and so forgets any `use`."""
            card, _ = thread.entered.pop()
            outer = [stream for home, stream in thread.entered if home == card]
            machine.thread.cupy_streams[card] = outer[-1] if outer else None

    return Stream


def _array_class(machine, thread):
    def kernel(call, action, *arrays):
        if any(isinstance(each, ndarray) and each.device.id != machine.device for each in arrays):
            raise ValueError("the array is not on the current card, and peer access is unavailable")
        if machine.device not in thread.has_bound:
            machine.bind_context()
            thread.has_bound.add(machine.device)
        machine.require_context()
        views = [each._host if isinstance(each, ndarray) else each for each in arrays]  # they keep no memory alive
        machine.enqueue(call, machine.stream.ptr, lambda: action(*views))

    class ndarray:
        def __init__(self, shape, dtype=float, memptr=None):
            if np.dtype(dtype).name.startswith("float8"):
                raise ValueError(f"Unsupported dtype {dtype}")
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            self._owner = memptr or machine.alloc(size)
            self._host = np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(self._owner.ptr))

        def _viewing(self, host):
            other = object.__new__(ndarray)
            other._owner, other._host = self._owner, host
            return other

        shape, dtype, ndim, strides, nbytes, itemsize = (
            property(lambda self, name=name: getattr(self._host, name))
            for name in ("shape", "dtype", "ndim", "strides", "nbytes", "itemsize")
        )
        __getitem__, view, reshape, transpose = (
            lambda self, *arguments, name=name: self._viewing(getattr(self._host, name)(*arguments))
            for name in ("__getitem__", "view", "reshape", "transpose")
        )
        data = property(lambda self: SimpleNamespace(ptr=self._host.ctypes.data))
        device = property(lambda self: SimpleNamespace(id=self._owner.device))

        @property
        def __cuda_array_interface__(self):
            data = self._host.ctypes.data if self._host.size else 0, False
            return self._host.__array_interface__ | {"data": data, "stream": machine.stream.ptr or LEGACY}

        def get(self):
            stream = machine.stream
            with machine.on_device(self.device.id):
                machine.wait_for_stream(stream.ptr)
            return self._host.copy()

        def __setitem__(self, where, values):
            values = values if isinstance(values, ndarray) else float(values)
            kernel("copy", lambda ours, theirs: ours.__setitem__(where, theirs), self, values)

        def __isub__(self, number):
            kernel("subtract", lambda ours: np.subtract(ours, number, out=ours), self)
            return self

    return ndarray
