"""The memory that a model's networks share on one device, and how they are run there. Calls take turns."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from convplan.layouts.errors import UnsupportedError
from convplan.memory.arrays import Memory
from convplan.memory.gpu_arrays import as_gpu_array
from convplan.network.running.compiled import CompiledNetwork
from convplan.network.running.workspace import Workspace
from convplan.torch import ops


class HostWorkspace:
    allocate_constants = None  # a network allocates its own
    is_captured = False

    def __init__(self) -> None:
        self._lock, self._workspace = threading.Lock(), Workspace()

    def run(self, network: CompiledNetwork, pass_name: str, tensors: Mapping[str, Any]) -> None:
        addresses = _addresses(tensors)
        with self._lock, ops.TENSORS.at_work(None):
            self._workspace.run(network.passes[pass_name], addresses)


class CardWorkspace:
    """Enqueues on PyTorch's current stream, and never waits.

    All memory comes from PyTorch's allocator, which knows when streams and CUDA graphs have finished with it.
    """

    def __init__(self, device: Any) -> None:
        self._device, self._lock = device, threading.Lock()
        self._refuse_capture()  # or frozen weights would be only recorded, and not computed
        # The memory of each network's constants, with the streams that the allocator knows to be reading it.
        self._constants: weakref.WeakKeyDictionary[Memory, tuple[Any, set[int]]] = weakref.WeakKeyDictionary()
        self._captured: set[CompiledNetwork] = set()

    @property
    def is_captured(self) -> bool:
        """Whether a CUDA graph of the caller's may still read its networks' constants, so that it must be kept."""
        return bool(self._captured)

    def allocate_constants(self, size: int) -> Memory:
        self._refuse_capture()
        tensor = self._bytes(size)
        torch.cuda.current_stream(self._device).synchronize()  # since CuPy's current stream may be the one to fill it
        memory = as_gpu_array(tensor, "constants")
        assert memory
        self._constants[memory] = tensor, set()
        return memory

    def run(self, network: CompiledNetwork, pass_name: str, tensors: Mapping[str, Any]) -> None:
        code = network.passes[pass_name]
        scratch = self._bytes(code.scratch_size)  # new for each call, since calls on two streams may overlap
        stream, addresses = ops.TENSORS.stream(scratch), _addresses({**tensors, "scratch": scratch})
        with self._lock:
            if network.image.constant_bytes:
                self._keep_constants(network, stream)
            code.run_at(addresses, stream)

    def _keep_constants(self, network: CompiledNetwork, stream: int) -> None:
        """See that the constants outlast the work on `stream`, even if their network does not."""
        tensor, readers = self._constants[network.constants]
        if network.device.is_capturing(stream):
            self._captured.add(network)
        elif stream not in readers:
            tensor.record_stream(torch.cuda.current_stream(self._device))
            readers.add(stream)

    def _bytes(self, size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _refuse_capture(self) -> None:
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                raise UnsupportedError(
                    "the convplan back end cannot compile a network while a CUDA graph is captured; "
                    "first call the model outside the capture, with the same sizes and settings"
                )


SharedWorkspace: TypeAlias = HostWorkspace | CardWorkspace


def workspace_on(device: Any) -> SharedWorkspace:
    return HostWorkspace() if device.type == "cpu" else CardWorkspace(device)


def _addresses(tensors: Mapping[str, Any]) -> dict[str, int]:
    return {name: tensor.data_ptr() for name, tensor in tensors.items()}
