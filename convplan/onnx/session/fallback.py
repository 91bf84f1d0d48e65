"""The pieces that run on ONNX Runtime, which no other module of this package imports."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from convplan.layouts.errors import BindError, ConvPlanError, DescriptorError, UnsupportedError
from convplan.onnx.reading.control_flow import names_read
from convplan.onnx.reading.dataflow import Dataflow, Op
from convplan.onnx.session.pieces import ModelPiece
from convplan.onnx.translating.operands import Given

_LARGEST_SERIALISED = 1 << 20  # bytes. Larger weights are lent in place, since a serialised model is at most 2 GiB
_PLAIN_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"} | {
    f"tensor({name})": name
    for name in ("float16", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
}


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


class Fallback(ModelPiece):
    def __init__(self, model: Dataflow, ops: Sequence[Op], threads: int, is_alone: bool = False) -> None:
        """`is_alone` says that this piece is the whole model. It is then opened at once."""
        super().__init__(model, ops)
        self._threads, self._is_alone = threads, is_alone
        self._crossing = [name for name in self.inputs if name not in model.inputs]
        self._sessions: dict[Any, Any] = {}  # by the types and ranks of the tensors from other pieces
        if is_alone:
            self.open_for({})

    def run(self, tensors: Mapping[str, Any]) -> Sequence[Any]:
        session = self.open_for(tensors)
        with _errors_as(BindError, "cannot run the model on these inputs"):
            results: list[Any] = session.run(None, {name: tensors[name] for name in self.inputs if name in tensors})
        return results

    def open_for(self, tensors: Mapping[str, Any]) -> Any:
        key = tuple([(tensors[name].dtype, tensors[name].ndim) for name in self._crossing])
        if key not in self._sessions:
            inputs = [self.model.inputs[name] for name in self.inputs if name in self.model.inputs]
            for name, (dtype, rank) in zip(self._crossing, key, strict=True):
                inputs.append(
                    onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), [None] * rank)
                )
            options = _options(self._threads)
            if not self._is_alone:  # or its idle threads would spin on the cores that convplan needs next
                options.add_session_config_entry("session.force_spinning_stop", "1")
            nodes = [op.proto for op in self.model.with_free_ops(self.ops)]
            self._sessions[key] = _opened(self.model, nodes, inputs, self.outputs, options)
        return self._sessions[key]


class ShapeProbe:
    """Learns the types and shapes of a model's tensors from ONNX Runtime, which alone knows all of its operators."""

    def __init__(self, model: Dataflow, threads: int) -> None:
        self._model, self._threads = model, threads
        names = [name for op in model.placed for name in op.outputs if name]
        session = self._opened([], names)
        types = {each.name: each.type for each in (*session.get_inputs(), *session.get_outputs())}
        # Only tensors of these types can cross a cut.
        self.dtypes = {name: np.dtype(_PLAIN_TYPES[kind]) for name, kind in types.items() if kind in _PLAIN_TYPES}

    def tensors(self, names: Collection[str], feeds: Mapping[str, Any]) -> dict[str, Given]:
        """Run the model on `feeds`, and return the shapes and types of the tensors in `names`, without their values."""
        names = [name for name in names if name in self.dtypes]
        nodes = [onnx.helper.make_node("Shape", [name], [f"the shape of {name}"]) for name in names]
        session = self._opened(nodes, [node.output[0] for node in nodes])
        with _errors_as(BindError, "cannot run the model on these inputs"):
            shapes = session.run(None, dict(feeds))
        return {
            name: Given(name, tuple(shape.tolist()), self.dtypes[name])
            for name, shape in zip(names, shapes, strict=True)
        }

    def _opened(self, more_nodes: Sequence[Any], outputs: Sequence[str]) -> Any:
        import onnxruntime

        options = _options(self._threads)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        nodes = [*(op.proto for op in self._model.ops), *more_nodes]
        return _opened(self._model, nodes, list(self._model.inputs.values()), outputs, options)


def whole_model(file: str, threads: int) -> Any:
    """Open a model in ONNX Runtime as its own users would, for comparisons."""
    import onnxruntime

    with _errors_as(DescriptorError, "cannot open the model"):
        return onnxruntime.InferenceSession(file, _options(threads), ["CPUExecutionProvider"])


def _options(threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors come as exceptions, and its warnings are about a graph that we made
    return options


def _opened(model: Dataflow, nodes: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[str], options: Any) -> Any:
    import onnxruntime

    whole = model.proto
    proto = onnx.ModelProto(
        ir_version=max(whole.ir_version, 4), opset_import=whole.opset_import, functions=whole.functions
    )
    declared = {each.name: each for each in whole.graph.output}
    proto.graph.name = "piece"
    proto.graph.node.extend(nodes)
    proto.graph.input.extend(inputs)
    proto.graph.output.extend(declared.get(name) or onnx.ValueInfoProto(name=name) for name in outputs)
    lent = {}
    for name in dict.fromkeys(name for node in nodes for name in names_read(node) if name in model.constants):
        array = model.constants[name]
        if array.nbytes <= _LARGEST_SERIALISED or array.dtype.name not in _PLAIN_TYPES.values():
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            continue
        lent[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array)
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = proto.graph.initializer.add(name=name, data_type=kind, dims=array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="lent")
    with _errors_as(DescriptorError, "cannot open the model"):
        if lent:
            options.add_external_initializers(list(lent), list(lent.values()))
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    session.lent_weights = lent  # these must outlive the session
    return session


@contextlib.contextmanager
def _errors_as(kind: type[ConvPlanError], what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no common base
        is_lacking = "NOT_IMPLEMENTED" in str(error) or "is not a registered" in str(error)
        raise (UnsupportedError if is_lacking else kind)(f"ONNX Runtime {what}: {str(error).strip()}") from None
