"""A pytest plugin that gives a CPU build of PyTorch the emulated machine's cards, so that tests of the card run here.

Tensors are plain CUDA tensors, so Dynamo, autocast and autograd treat them as on a card. Their memory is the emulated
machine's, and each of PyTorch's operators finishes the current stream and then runs its CPU kernel on that memory.
This cannot be undone, and must happen before PyTorch is imported. `test_cuda_pytorch_emulated.py` starts the process.
"""

import contextlib
import ctypes
import functools
import importlib.util
import subprocess
import sys
import tempfile
import weakref
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest


def _load_device():
    assert "torch" not in sys.modules
    root = Path(importlib.util.find_spec("torch").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder) / "device.so", Path(__file__).with_name("device.cpp")
        libraries = [f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}", "-ltorch_cpu", "-lc10"]
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{root / 'include'}", source, "-o", built, *libraries]
        subprocess.run(command, check=True)
        return ctypes.CDLL(str(built))


_device = _load_device()

import torch  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Cards:
    """The emulated machine as PyTorch sees it."""

    def __init__(self, machine, cupy):
        self.machine, self.cupy = machine, cupy
        self.waits_are_errors = False
        self.graph = None  # that is being captured
        self._free = defaultdict(list)  # blocks, by card, stream, graph and size
        self._recorded = set()  # the addresses of blocks that other streams use

    def finish(self, card, stream):
        assert not self.cupy.cuda.runtime.streamIsCapturing(stream), "nothing may wait during a capture"
        with self.cupy.cuda.Device(card):
            self.machine.wait(stream)

    def host_waits(self):
        if self.waits_are_errors:
            raise RuntimeError("called a synchronizing CUDA operation")

    def allocate(self, size, card):
        """Like the caching allocator, hands a dead tensor's block out again at once, but only for the same stream."""
        stream = current_stream(card).cuda_stream
        free = self._free[card, stream, self.graph, size]
        free.sort(key=lambda block: -block.ptr)
        with self.cupy.cuda.Device(card):
            block = free.pop() if free else self.cupy.cuda.alloc(max(size, 1))
            self.cupy.cuda.runtime.memsetAsync(block.ptr, 255, size, stream)
        memory = np.frombuffer((ctypes.c_char * size).from_address(block.ptr), np.uint8)
        weakref.finalize(memory, self._release, block, free).atexit = False
        capsule = memory.__dlpack__()
        place = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
        place[:] = _DLPACK_CUDA, card
        return torch._C._from_dlpack(capsule)

    def record_stream(self, tensor):
        self._recorded.add(tensor.untyped_storage().data_ptr())

    def _release(self, block, free):
        (self._free["never again"] if block.ptr in self._recorded else free).append(block)


cards = None


@pytest.fixture(autouse=True)
def emulated_cards(machine):
    global cards
    cards = Cards(machine, sys.modules["cupy"])


# Operators


def _card_of(device):
    return torch.accelerator.current_device_index() if device.index is None else device.index


def _empty_strided(size, stride, dtype=None, device=None, **_):
    like = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    memory = cards.allocate(like.untyped_storage().nbytes(), _card_of(device))
    return aten.as_strided.default.redispatch(_CPU, memory.view(like.dtype), size, stride, 0).data


def _empty(size, dtype=None, device=None, memory_format=None, **_):
    return _empty_strided(size, torch.empty(size, device="meta", memory_format=memory_format).stride(), dtype, device)


def _on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():  # an operator may resize it, as its `out`
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _through_cpu(operator, *args, **kwargs):
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return operator.redispatch(_CPU, *args, **kwargs)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    used = {_card_of(each.device) for each in tensors if each.is_cuda} or {_card_of(kwargs["device"])}
    is_mixed = any(each.is_cpu and each.dim() for each in tensors)
    if (operator is aten.copy_.default and is_mixed) or operator is aten._local_scalar_dense.default:
        cards.host_waits()
    elif operator is not aten.copy_.default and (is_mixed or len(used) > 1):
        raise RuntimeError("Expected all tensors to be on the same device")
    hosts = {id(each): _on_host(each) for each in tensors}
    given = {id(hosts[id(each)]): each for each in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda each: hosts[id(each)], (args, kwargs))
    run = functools.partial(operator, *args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    if cards.graph:
        assert operator.overloadpacket.__name__.endswith("_"), "only operators that work in place can be captured here"
        cards.machine.enqueue("operator", current_stream().cuda_stream, run)
        return tensors[0]
    for card in used:
        cards.finish(card, current_stream(card).cuda_stream)
    return tree_map_only(torch.Tensor, lambda found: _on_card(found, given.get(id(found)), min(used)), run())


def _on_card(found, operand, card):
    """The CUDA tensor for a result of the CPU's kernel. If that is an `operand`, the kernel may have resized it."""
    if operand is not None and operand.numel() == found.numel():
        return operand
    new = _empty_strided(found.shape, found.stride(), found.dtype, torch.device("cuda", card))
    cards.finish(card, current_stream(card).cuda_stream)
    _on_host(new).copy_(found)
    if operand is None:
        return new
    operand.data = new
    return operand


def _cudnn_batch_norm(x, *arguments):
    return *aten.native_batch_norm(x, *arguments), x.new_empty(0, dtype=torch.uint8)


def _cudnn_batch_norm_backward(x, dy, weight, mean, variance, saved_mean, saved_scale, epsilon, reserve):
    statistics = mean, variance, saved_mean, saved_scale
    return aten.native_batch_norm_backward(dy, x, weight, *statistics, True, epsilon, [True] * 3)


def _by_name(name, *args, **kwargs):
    packet, _, overload = name.partition(".")
    return _through_cpu(getattr(getattr(aten, packet), overload or "default"), *args, **kwargs)


# PyTorch's tracer splits up the operators for which a device has no kernel of its own, so one fallback would not do.
_of_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
_names = [name.removeprefix("aten::") for name in _of_cpu if name.startswith("aten::")]
_KERNELS = {
    name: functools.partial(_by_name, name) for name in (*_names, "copy_", "convolution", "convolution_backward")
}
_KERNELS |= {
    "cudnn_batch_norm": _cudnn_batch_norm,
    "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "record_stream": lambda tensor, stream: cards.record_stream(tensor),
}
_library = torch.library.Library("aten", "IMPL", "CUDA")
for _name, _kernel in _KERNELS.items():
    _library.impl(_name, _kernel)


# torch.cuda


class Stream(torch.Stream):
    def __new__(cls, device=None, handle=None):
        card = torch.cuda._get_device_index(device, optional=True)
        with cards.cupy.cuda.Device(card):
            handle = cards.cupy.cuda.Stream(non_blocking=True).ptr if handle is None else handle
        return super().__new__(cls, stream_id=handle, device_index=card, device_type=1)

    cuda_stream = torch.Stream.stream_id

    def __cuda_stream__(self):
        return 0, self.cuda_stream

    def wait_stream(self, other):
        cards.finish(other.device_index, other.cuda_stream)

    def synchronize(self):
        cards.host_waits()
        super().synchronize()


def current_stream(device=None):
    card = torch.cuda._get_device_index(device, optional=True)
    return Stream(card, torch.accelerator.current_stream(card).stream_id)


def synchronize(device=None):
    cards.host_waits()
    with cards.cupy.cuda.Device(torch.cuda._get_device_index(device, optional=True)):
        cards.cupy.cuda.runtime.deviceSynchronize()


class CUDAGraph:
    def replay(self):
        cards.cupy.cuda.runtime.graphLaunch(self.captured.graphExec, current_stream().cuda_stream)


@contextlib.contextmanager
def graph(cuda_graph, stream=None):
    synchronize()
    with stream or Stream() as stream:
        cupy_stream = cards.cupy.cuda.Stream.from_external(stream)
        cupy_stream.begin_capture()
        cards.graph = cuda_graph
        try:
            yield
        finally:
            cards.graph, cuda_graph.captured = None, cupy_stream.end_capture()


_finish = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int64)(lambda *stream: cards.finish(*stream))
ctypes.c_void_p.in_dll(_device, "finish_stream").value = ctypes.cast(_finish, ctypes.c_void_p).value
torch._C._cuda_getCurrentRawStream = lambda card: current_stream(card).cuda_stream
torch.backends.cudnn.is_available = lambda: True
vars(torch.cuda).update(
    _initialized=True,
    _exchange_device=torch._C._accelerator_exchangeDevice,
    _maybe_exchange_device=torch._C._accelerator_maybeExchangeDevice,
    _sleep=lambda cycles: None,  # nothing runs here until it must
    CUDAGraph=CUDAGraph,
    Stream=Stream,
    current_device=torch.accelerator.current_device_index,
    current_stream=current_stream,
    default_stream=lambda device=None: Stream(device, 0),
    device_count=lambda: 2,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    manual_seed_all=lambda seed: None,
    graph=graph,
    is_available=lambda: True,
    is_bf16_supported=lambda: True,
    is_current_stream_capturing=lambda: cards.cupy.cuda.runtime.streamIsCapturing(current_stream().cuda_stream),
    set_sync_debug_mode=lambda mode: setattr(cards, "waits_are_errors", mode == "error"),
    stream=lambda stream: stream,
    synchronize=synchronize,
)
