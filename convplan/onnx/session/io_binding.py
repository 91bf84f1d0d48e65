"""`IOBinding`: a session's inputs and outputs bound ahead of a run, as with ONNX Runtime's class of that name."""

from __future__ import annotations

import ctypes
import math
import tempfile
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from convplan.layouts.checks import whole_number
from convplan.layouts.errors import BindError, DescriptorError, UnsupportedError, shown
from convplan.memory.arrays import Array
from convplan.onnx.session.ports import is_ort_value


class _Pointer(NamedTuple):
    """Memory that the caller has named by its address."""

    name: str
    address: int
    shape: tuple[int, ...]
    dtype: Any

    def read(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self._copy(self._bytes(), array.reshape(-1).view(np.uint8))
        return array

    def write(self, array: Array) -> None:
        self._copy(np.ascontiguousarray(array).reshape(-1).view(np.uint8), self._bytes())

    def _bytes(self) -> Any:
        return (ctypes.c_char * (math.prod(self.shape) * self.dtype.itemsize)).from_address(self.address)

    def _copy(self, source: Any, destination: Any) -> None:
        """Copy through a file, so that the system refuses an unmapped address where a plain copy would crash."""
        try:
            with tempfile.TemporaryFile(buffering=0) as file:
                written = file.write(source)
                file.seek(0)
                if written == file.readinto(destination) == len(source):
                    return
        except OSError:
            pass
        raise BindError(
            f"the buffer_ptr of {shown(self.name)} cannot be used for shape {list(self.shape)}; bind it again"
        )


class IOBinding:
    """Made by `Session.io_binding`. Bound memory is read and written when `run_with_iobinding` runs."""

    def __init__(self, inputs: Collection[str], outputs: Collection[str]) -> None:
        self._names = {"input": inputs, "output": outputs}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # None where each run makes a new array
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[self._known(name, "input")] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[self._known(name, "input")] = _on_cpu(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(name, device_type)
        self._inputs[self._known(name, "input")] = _pointer(name, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(name, device_type)
        memory = None if buffer_ptr is None else _pointer(name, element_type, shape, buffer_ptr)
        self._outputs[self._known(name, "output")] = memory

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[self._known(name, "output")] = _on_cpu(name, ortvalue)

    def get_outputs(self) -> list[Any]:
        """The results of the latest run as `OrtValue`s, in the order in which the outputs were bound."""
        return [each if is_ort_value(each) else as_ort_value(each) for each in self._latest()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(each.numpy() if is_ort_value(each) else each) for each in self._latest()]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """A CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """A CPU has nothing to wait for."""

    def _request(self) -> tuple[list[str], dict[str, Any]]:
        if not self._outputs:
            raise BindError("no output is bound; call bind_output")
        feeds = {name: each.read() if isinstance(each, _Pointer) else each for name, each in self._inputs.items()}
        return list(self._outputs), feeds

    def _deliver(self, results: Mapping[str, Any]) -> None:
        bound = {name: each.numpy() if is_ort_value(each) else each for name, each in self._outputs.items()}
        for name, memory in bound.items():
            result = results[name]
            if memory is not None and (memory.shape, memory.dtype) != (result.shape, result.dtype):
                raise BindError(
                    f"the output {shown(name)} is {result.dtype} of shape {list(result.shape)}, but its memory is "
                    f"{memory.dtype} of shape {list(memory.shape)}; bind other memory, or none"
                )
        self._results = dict(results)
        for name, memory in self._outputs.items():
            if isinstance(memory, _Pointer):
                memory.write(results[name])
            elif memory is not None:
                memory.update_inplace(np.ascontiguousarray(results[name]).reshape(results[name].shape))
                self._results[name] = memory

    def _latest(self) -> list[Any]:
        if self._results.keys() != self._outputs.keys():
            raise BindError("the bound outputs have no results yet; call run_with_iobinding first")
        return [self._results[name] for name in self._outputs]

    def _known(self, name: Any, side: str) -> str:
        names = self._names[side]
        if not isinstance(name, str) or name not in names:
            raise BindError(f"the model has no {side} {shown(name)}; its {side}s are {shown(list(names))}")
        return name


def as_ort_value(array: Any) -> Any:
    import onnxruntime

    if not isinstance(array, np.ndarray):
        raise UnsupportedError(f"only a tensor can be an OrtValue here, and this is a {type(array).__name__}; use run")
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _on_cpu(name: str, value: Any) -> Any:
    if not is_ort_value(value):
        raise BindError(f"{shown(name)} is given a {type(value).__name__}; pass an onnxruntime.OrtValue")
    _check_device(name, value.device_name())
    return value


def _check_device(name: str, device: Any) -> None:
    if device != "cpu":
        raise UnsupportedError(f"{shown(name)} is on the device {shown(device)}; a Session runs on 'cpu'")


def _pointer(name: str, element_type: Any, shape: Any, address: Any) -> _Pointer:
    try:
        if isinstance(element_type, int):
            from onnx.helper import tensor_dtype_to_np_dtype

            element_type = tensor_dtype_to_np_dtype(element_type)
        if element_type is None or np.dtype(element_type).hasobject:
            raise TypeError("element_type must be a type of numbers")
        sizes = tuple(whole_number(size, "shape", 0) for size in shape)
        return _Pointer(name, whole_number(address, "buffer_ptr", 0, 2**63), sizes, np.dtype(element_type))
    except (TypeError, KeyError, DescriptorError) as error:
        raise BindError(f"{shown(name)} needs an element_type, a shape and a buffer_ptr ({error})") from None
