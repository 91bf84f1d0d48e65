"""CUDA's driver and runtime, over host memory and the emulator in emulation/.

The driver's calls fail on a thread that has no context. The runtime's calls bind one.
"""

import contextlib
import ctypes
import itertools
import threading
import types
import weakref

from emulated_streams import Streams
from harness import fenced

CARDS = 2
LEGACY, PER_THREAD = 1, 2  # the default streams' handles. 0 means the legacy one too


class _Thread(threading.local):
    context = 0  # one more than its card's number, or none
    chosen = 0  # the card of the last cudaSetDevice, which counts while there is no context

    def __init__(self):
        self.default_streams = {}  # by card: the queue of the handle PER_THREAD
        self.cupy_streams = [None] * CARDS  # CuPy's current stream on each card


class Pointer:
    def __init__(self, ptr, owner, device):
        self.ptr, self.owner, self.device = ptr, owner, device


class Machine:
    """Two cards of a few multiprocessors."""

    def __init__(self, compiler, capability=(9, 0), multiprocessors=4):
        self.compiler, self.thread = compiler, _Thread()
        self.contexts = set()  # the cards that have one
        self.card = {"major": capability[0], "minor": capability[1], "multiProcessorCount": multiprocessors}
        self.card |= {"sharedMemPerBlockOptin": 227 << 10, "l2CacheSize": 4 << 20}
        self.log = []  # (call, device, stream) of all that allocates, loads, launches or waits
        self.capturing = {}  # by stream: the actions of a graph
        self.null_stream = None  # CuPy's
        self._ruined = set()  # the streams whose capture has met a call that it forbids
        self._streams, self._queues, self._handles = Streams(CARDS), {}, itertools.count(100)
        self._memory, self._modules, self._events = {}, {}, {}
        self._shared = {}  # by card and function: the most shared memory that a launch may ask for

    # Contexts

    @property
    def device(self):
        return self.thread.context - 1 if self.thread.context else self.thread.chosen

    def set_device(self, number):
        self.contexts.add(number)
        self.thread.context, self.thread.chosen = number + 1, number

    def bind_context(self):
        if not self.thread.context:
            self.set_device(self.device)

    def require_context(self):
        if not self.thread.context:
            raise RuntimeError("CUDA_ERROR_INVALID_CONTEXT: invalid device context")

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

    # Memory

    def alloc(self, size):
        """Memory from CuPy's pool, which belongs to CuPy's current stream."""
        if not size:
            return Pointer(0, None, self.device)
        self.bind_context()
        self.note("alloc", self.stream.ptr)
        memory = fenced(size + -size % 16, at_end=len(self.log) % 2)
        memory[:] = 255
        return self.adopt(memory, self._queue(self.stream.ptr))

    def adopt(self, memory, pool=None):
        """Declare a NumPy array to be memory of the current card."""
        pointer = Pointer(memory.ctypes.data, memory, self.device)
        self._memory[pointer.ptr] = (memory.nbytes, self.device)
        weakref.finalize(pointer, self._free, pointer.ptr, memory, pool).atexit = False
        return pointer

    def _free(self, address, memory, pool):
        self._memory.pop(address, None)
        if pool:  # the next array of that stream may get this memory, and overwrite it
            self._streams.as_soon_as(self._streams.ahead_in(pool), lambda: memory.fill(255))
        # It stays mapped for all that may still touch it.
        self._streams.as_soon_as(self._streams.ahead_on(), lambda: memory)
        for actions in list(self.capturing.values()):
            actions.append(lambda: memory)

    def attributes(self, address):
        held = [device for start, (size, device) in list(self._memory.items()) if start <= address <= start + size]
        return types.SimpleNamespace(type=2 * bool(held), device=held[0] if held else -2)

    # Streams

    @property
    def stream(self):
        """CuPy's current stream."""
        return self.stream_on(self.device)

    def stream_on(self, card):
        return self.thread.cupy_streams[card] or self.null_stream

    def new_stream(self, is_blocking):
        self.bind_context()
        handle = next(self._handles)
        self._queues[handle] = self._streams.new(self.device, is_blocking)
        return handle

    def _queue(self, stream):
        """A handle that is not from `new_stream` stands for one of PyTorch's, which are not blocking."""
        if stream in (0, LEGACY):
            return self._streams.legacy[self.device]
        queues, key = (self.thread.default_streams, self.device) if stream == PER_THREAD else (self._queues, stream)
        if key not in queues:
            queues[key] = self._streams.new(self.device, is_blocking=stream == PER_THREAD)
        return queues[key]

    def _own_queue(self, stream):
        self.bind_context()
        queue = self._queue(stream)
        if queue.card != self.device:
            raise RuntimeError("cudaErrorInvalidResourceHandle: the stream is of another card")
        if stream in (0, LEGACY):
            self._forbid_in_captures([each for each in self._captures_here() if self._queue(each).is_blocking])
        return queue

    def enqueue(self, call, stream, action):
        queue = self._own_queue(stream)
        if self.is_capturing(stream):
            self.capturing[stream].append(action)
        else:
            self.note(call, stream)
            self._streams.add(queue, action)

    def wait(self, stream=None):
        """Wait for one stream, or for all cards."""
        self.note("wait", stream)
        self._streams.finish(
            self._streams.ahead_on() if stream is None else self._streams.ahead_in(self._queue(stream))
        )

    def wait_for_stream(self, stream):
        self.bind_context()
        self._forbid_in_captures({stream} & self.capturing.keys())
        self.wait(stream)

    def wait_for_card(self):
        self.bind_context()
        self._forbid_in_captures(self._captures_here())
        self.note("wait")
        self._streams.finish(self._streams.ahead_on(self.device))

    def new_event(self):
        self.bind_context()
        return next(self._handles)

    def record(self, event, stream):
        assert stream not in self.capturing, "events in a graph are not emulated"
        self._events[event] = self._streams.ahead_in(self._own_queue(stream))

    def follow(self, stream, event):
        self._forbid_in_captures({stream} & self.capturing.keys())  # a graph cannot depend on work outside it
        self.note("follow", stream)
        self._streams.add(self._own_queue(stream), None, self._events.get(event, ()))

    # Graphs

    def begin_capture(self, stream):
        if stream in (0, LEGACY):
            raise RuntimeError("cannot capture on the default stream")
        self.capturing[stream] = []

    def is_capturing(self, stream):
        self.bind_context()
        if stream in self._ruined:
            raise RuntimeError("cudaErrorStreamCaptureInvalidated")
        return stream in self.capturing

    def end_capture(self, stream):
        actions = self.capturing.pop(stream)
        if stream in self._ruined:
            self._ruined.remove(stream)
            raise RuntimeError("cudaErrorStreamCaptureInvalidated")
        return actions

    def launch_graph(self, actions, stream):
        assert stream not in self.capturing, "CUDA cannot capture the launch of a graph"
        self.enqueue("graph", stream, lambda: [each() for each in actions])

    def _captures_here(self):
        return [stream for stream in list(self.capturing) if self._queue(stream).card == self.device]

    def _forbid_in_captures(self, streams):
        if streams:
            self._ruined.update(streams)
            raise RuntimeError("cudaErrorStreamCaptureUnsupported")

    # Kernels

    def load(self, path):
        self.require_context()
        self.note("load")
        library = ctypes.CDLL(path.decode())
        self._modules[id(library)] = library
        return id(library)

    def function(self, module, name):
        self.require_context()
        function = ctypes.cast(getattr(self._modules[module], name), ctypes.c_void_p).value
        self._shared.setdefault((self.device, function), 48 << 10)
        return function

    def allow_shared(self, function, attribute, size):
        self.require_context()
        assert attribute == 8 and size <= self.card["sharedMemPerBlockOptin"]
        self._shared[self.device, function] = size

    def launch(self, function, x, y, z, threads, block_y, block_z, shared, stream, parameters, extra):
        self.require_context()
        assert 0 < x < 2**31 and (y, z, block_y, block_z, extra) == (1, 1, 1, 1, 0) and 0 < threads <= 1024
        assert (self.device, function) in self._shared, "the function was loaded on another card"
        assert shared <= self._shared[self.device, function]
        arguments = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, 8 * 24)

        def run():
            fault = self.compiler.launch(function, x, threads, shared, ctypes.byref(ctypes.c_char_p(arguments)))
            if fault:
                raise RuntimeError(fault.decode())

        self.enqueue("launch", stream, run)
