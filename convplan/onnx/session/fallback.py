"""Opens and runs models on ONNX Runtime."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from convplan.layouts.errors import BindError, ConvPlanError, DescriptorError, UnsupportedError
from convplan.onnx.session.image import RuntimeModel

PROVIDER = "CPUExecutionProvider"
STREAMS_FIX = "a stream cannot hand them to ONNX Runtime, so stream a part of the model that has none"


class LackingNodes(UnsupportedError):
    """Nodes that need ONNX Runtime, where it is not to be used. Its arguments are the fix and the list."""

    def __str__(self) -> str:
        return "convplan cannot run these nodes; {}:{}".format(*self.args)

    def with_fix(self, fix: str) -> LackingNodes:
        return LackingNodes(fix, self.args[1])


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def runtime_options(threads: int, entries: Mapping[str, str] | None = None) -> Any:
    if not is_installed():  # a saved session may have come from another machine
        raise UnsupportedError("this needs ONNX Runtime, which runs some of the model's nodes; install onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors come as exceptions, and its warnings are about a graph that we made
    for key, value in (entries or {}).items():
        options.add_session_config_entry(key, value)
    return options


class RuntimeSession:
    """An `InferenceSession` that raises convplan's errors. Threads may share it."""

    def __init__(self, model: RuntimeModel, options: Any) -> None:
        import onnxruntime

        arrays = [np.require(each, requirements=("C", "A")) for each in model.lent.values()]
        self._lent = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays))  # these must outlive the session
        with _errors_as(DescriptorError, "cannot open the model"):
            if arrays:
                options.add_external_initializers(list(model.lent), self._lent)
            self.session = _session_class()(model.serialised, options, [PROVIDER])
        _OPEN.add(self)

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        with _errors_as(BindError, "cannot run the model on these inputs"):
            results: list[Any] = self.session.run(names, feeds, run_options)
        return results


def whole_model(model: str | bytes, threads: int) -> Any:
    """Open a model in ONNX Runtime as its own users would, for comparisons."""
    with _errors_as(DescriptorError, "cannot open the model"):
        return _session_class()(model, runtime_options(threads), [PROVIDER])


def _session_class() -> Any:
    """A program may have put our own `Session` in the place of `onnxruntime.InferenceSession`."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    return InferenceSession


@contextlib.contextmanager
def _errors_as(kind: type[ConvPlanError], what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no common base
        is_lacking = "NOT_IMPLEMENTED" in str(error) or "is not a registered" in str(error)
        raise (UnsupportedError if is_lacking else kind)(f"ONNX Runtime {what}: {str(error).strip()}") from None


def _keep_inherited() -> None:
    """Freeing a session joins its threads. A forked child has none of them, and would wait for ever."""
    for each in _OPEN:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))


_OPEN: weakref.WeakSet[RuntimeSession] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited)
