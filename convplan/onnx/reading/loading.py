"""Reads a model from a file, bytes or a ModelProto, with the weights that it keeps in other files."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from convplan.layouts.errors import DescriptorError, shown
from convplan.memory.arrays import Array
from convplan.onnx.reading.control_flow import graphs_of, nodes_within
from convplan.onnx.reading.functions import with_functions_inlined
from convplan.onnx.reading.limits import MAX_NESTING, check_limits, check_nesting
from convplan.onnx.reading.source import ExternalData, ModelSource, Stretch, Weights, bytes_of, file_of, is_proto
from convplan.onnx.reading.tensors import INVALID, numbers_of, operator_of

_KEPT = (
    "ir_version",
    "opset_import",
    "functions",
    "producer_name",
    "domain",
    "doc_string",
    "model_version",
    "metadata_props",
)


def read_model(source: Any) -> Any:
    """The model with its functions inlined, and external weights unread. It may be the caller's own object."""
    is_read = isinstance(source, ModelSource)
    file = source.file if is_read else file_of(source)
    data = bytes(source.data) if is_read else b"" if is_proto(source) else bytes_of(source)
    try:
        model = source if is_proto(source) else onnx.load_model_from_string(data)
    except (DecodeError, ValueError) as error:
        if "depth" in str(error).lower():
            check_nesting(MAX_NESTING + 1)
        raise DescriptorError(f"cannot read {file or 'these bytes'} as an ONNX model: {error}") from None
    if not model.HasField("graph"):
        raise DescriptorError(f"{file or 'this'} is not an ONNX model: it has no graph")
    check_limits(model)
    if not model.functions:
        return model
    try:
        return with_functions_inlined(model)
    except INVALID as error:
        raise DescriptorError(f"{file or 'this'} is not a valid ONNX model: {error}") from None


class LoadedModel(NamedTuple):
    proto: Any  # without its top-level constants
    constants: dict[str, Array]
    initializer_names: list[str]
    overridable: list[Any]  # the inputs that have an initializer as their default


def loaded(model: Any, weights: Weights, fed: Collection[str] = ()) -> LoadedModel:
    """Read a model's constants and all its external data. The initializers that are `fed` become plain inputs."""
    graph, external = model.graph, weights.source.external
    _check_names(graph)
    bare = onnx.ModelProto(graph=onnx.GraphProto(name=graph.name, doc_string=graph.doc_string, output=graph.output))
    bare.MergeFrom(onnx.ModelProto(**{field.name: value for field, value in model.ListFields() if field.name in _KEPT}))
    constants = {}
    for node in graph.node:
        if (value := _constant_of(node, weights)) is not None:
            constants[node.output[0]] = value
        else:
            bare.graph.node.append(node)
    initializers = {each.name: _weight(each, weights) for each in graph.initializer if each.name not in fed}
    initializers |= {each.values.name: _dense(each, external) for each in graph.sparse_initializer}
    constants = {name: each for name, each in (initializers | constants).items() if name not in fed}
    bare.graph.input.extend(each for each in graph.input if each.name not in constants)
    for tensor in _tensors_within([bare.graph, *bare.functions]):
        if onnx.external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(_with_own_data(tensor, external))
    can_override = model.ir_version >= 4  # before that, every initializer had to be listed as an input
    overridable = [copy.deepcopy(each) for each in graph.input if can_override and each.name in initializers]
    return LoadedModel(bare, constants, list(initializers), overridable)


def _check_names(graph: Any) -> None:
    """Refuse names that are not UTF-8, which protobuf returns as bytes."""
    names = [each.name for each in (*graph.input, *graph.output, *graph.initializer)]
    names += [axis.dim_param for each in (*graph.input, *graph.output) for axis in each.type.tensor_type.shape.dim]
    names += [entry.value for each in graph.initializer for entry in each.external_data]
    for node in nodes_within(graph):
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
        names += [each.name for each in node.attribute]
    for name in names:
        if isinstance(name, bytes):
            raise DescriptorError(f"the name {shown(name)} in this model is not UTF-8; export or download it again")


def _constant_of(node: Any, weights: Weights) -> Array | None:
    if operator_of(node) != "Constant" or not len(node.attribute) == len(node.output) == 1:
        return None
    (attribute,) = node.attribute
    return _weight(attribute.t, weights, node.output[0]) if attribute.name == "value" else numbers_of(attribute)


def _weight(tensor: Any, weights: Weights, name: str = "") -> Array:
    """A constant's elements. `weights` notes where they lie, unless the file packs them or spells them out."""
    external = weights.source.external
    array = array_of(tensor, external, name)
    if onnx.external_data_helper.uses_external_data(tensor):
        if len(external.read(stretch := _stretch_of(tensor))) == array.nbytes:
            weights.note(array, stretch)
    elif array.nbytes in (4 * len(tensor.float_data), len(tensor.raw_data)):
        weights.note(array, None)
    return array


def _tensors_within(bodies: Iterable[Any]) -> Iterator[Any]:
    """The TensorProtos in these graphs and functions, at any depth."""
    for body in bodies:
        yield from getattr(body, "initializer", ())  # a function has none
        sparse = list(getattr(body, "sparse_initializer", ()))
        for node in body.node:
            yield from (each.t for each in node.attribute if each.HasField("t"))
            sparse += [each.sparse_tensor for each in node.attribute if each.HasField("sparse_tensor")]
            yield from _tensors_within(graphs_of(node))
        yield from (part for each in sparse for part in (each.values, each.indices))


def array_of(tensor: Any, external: ExternalData, name: str = "") -> Array:
    """The elements of a TensorProto."""
    if onnx.external_data_helper.uses_external_data(tensor):
        tensor = _with_own_data(tensor, external)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return np.asarray(onnx.numpy_helper.to_array(tensor))
    except (*INVALID, TypeError, KeyError) as error:
        raise DescriptorError(
            f"the weight {shown(name or tensor.name)} of shape {shown(list(tensor.dims))} is damaged ({error}); "
            "export or download the model again"
        ) from None


def _dense(sparse: Any, external: ExternalData) -> Array:
    values, places = array_of(sparse.values, external), array_of(sparse.indices, external)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
    except (ValueError, IndexError, TypeError, MemoryError) as error:
        raise DescriptorError(f"the sparse weight {shown(sparse.values.name)} is damaged ({error})") from None
    return dense


def _stretch_of(tensor: Any) -> Stretch:
    entries = {each.key: each.value for each in tensor.external_data}
    return Stretch(tensor.name, entries.get("location", ""), entries.get("offset", "0"), entries.get("length", "-1"))


def _with_own_data(tensor: Any, external: ExternalData) -> Any:
    """A copy of a tensor with external data, which holds that data itself."""
    data = external.read(_stretch_of(tensor))
    return onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
