"""`torch.compile(model, backend="convplan")`: checks its options, and has the graph traced to our operators."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from convplan.layouts.errors import UnsupportedError, shown
from convplan.problem.descriptor import MAX_STRIDE, MAX_TAPS
from convplan.torch import devices, ops, private
from convplan.torch.algorithm import checked_algorithm, checked_flag, checked_precision, may_be_one_sided
from convplan.torch.compile.runner import GraphRunner
from convplan.torch.compile.symbolic import devices_of, is_symbolic
from convplan.torch.compile.training import TrainingRunner, UnplannedError, replace_calls
from convplan.torch.compile.unplanned import unplanned
from convplan.torch.formats import looks_channels_last
from convplan.torch.geometry import FLOATS, ArgumentError, Geometry, on_both_sides

aten = torch.ops.aten

_OPTIONS = ("algorithm", "precision", "reproducible", "freeze", "cuda_networks")
_PADS = (
    aten.constant_pad_nd.default,
    aten.reflection_pad2d.default,
    aten.reflection_pad3d.default,
    aten.replication_pad2d.default,
    aten.replication_pad3d.default,
)


def compile_graph(
    graph_module: Any, example_inputs: Sequence[Any], *, mode: str | None = None, options: Any = None
) -> Any:
    """The entry point that PyTorch calls with each graph that Dynamo captures."""
    algorithm, precision, reproducible, freeze, cuda_networks = _checked_options(mode, options or {})
    places = private.parameter_and_buffer_places(graph_module, example_inputs)
    decompositions = {aten.convolution.default: _convolution}
    replacements: dict[Any, Any] = {private.pad_function(): _pad}
    if reproducible:
        replacements[torch.nn.functional.instance_norm] = _instance_norm

    def apply_options(graph: Any) -> None:
        _set_algorithms(algorithm, precision, reproducible, graph)
        for node in graph.nodes:
            if objection := _objection_to_devices(devices_of([node, *node.all_input_nodes]), cuda_networks):
                node.meta["falls_back"] = objection

    if private.records_gradients(graph_module):
        used = [each.device for each in example_inputs if isinstance(each, torch.Tensor)]
        if objection := _objection_to_devices(used, cuda_networks):
            are_usable = not any(map(devices.objection, used))
            return unplanned(graph_module, algorithm, precision, reproducible, objection, are_usable)
        module = torch.fx.GraphModule(graph_module, copy.deepcopy(graph_module.graph))  # since tracing edits it
        replace_calls(module, replacements)
        try:
            return TrainingRunner(module, example_inputs, places, decompositions, apply_options)
        except UnplannedError as error:
            return unplanned(graph_module, algorithm, precision, reproducible, str(error))

    def compile_inference(module: Any) -> GraphRunner:
        apply_options(module.graph)
        module.recompile()
        inputs = enumerate(module.graph.find_nodes(op="placeholder"))
        return GraphRunner(module, [i for i, node in inputs if private.is_parameter_or_buffer(node, places)], freeze)

    replace_calls(graph_module, replacements)
    return private.compile_ahead_of_time(graph_module, example_inputs, decompositions, compile_inference)


def _checked_options(mode: Any, options: Any) -> tuple[str, str, bool, bool, bool]:
    """Return the options' values, in the order of `_OPTIONS`. Dynamo guards on the deterministic mode."""
    valid = f"its options are {', '.join(_OPTIONS)}, as in options={{'freeze': True}}"
    if mode not in (None, "default"):
        raise ArgumentError(f"the convplan back end has no mode={shown(mode)}, only 'default'; {valid}")
    if not isinstance(options, Mapping):
        raise ArgumentError(f"the convplan back end needs a dict, not options={shown(options)}; {valid}")
    for name in options:
        if name not in _OPTIONS:
            raise ArgumentError(f"the convplan back end has no option {shown(name)}; {valid}")
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return (
        checked_algorithm(options.get("algorithm", "auto")),
        checked_precision(options.get("precision", "highest")),
        checked_flag(options.get("reproducible", False), "the option reproducible") or is_deterministic,
        checked_flag(options.get("freeze", private.is_freezing()), "the option freeze"),
        checked_flag(options.get("cuda_networks", False), "the option cuda_networks"),
    )


def _objection_to_devices(used: Sequence[Any], cuda_networks: bool) -> str | None:
    return next(filter(None, (devices.network_objection(device, cuda_networks) for device in used)), None)


def _pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    """`F.pad`, keeping a volume channels-last as eager PyTorch does. Its tracer does not, which a convolution sees."""
    padded = private.pad_function()(input, pad, mode, value)
    if mode in ("reflect", "replicate") and input.dim() == 5 and looks_channels_last(input):
        return padded.clone(memory_format=torch.channels_last_3d)
    return padded


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """`F.instance_norm` as a group norm. PyTorch would fold the batch into the channels, and so change the sums."""
    if running_mean is None and use_input_stats and not guard_or_false(math.prod(input.shape[2:]) <= 1):
        return torch.nn.functional.group_norm(input, input.shape[1], weight, bias, eps).contiguous()
    arguments = running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    return torch.nn.functional.instance_norm(input, *arguments)


def _convolution(x: Any, w: Any, bias: Any, *arguments: Any) -> Any:
    geometry = _geometry(x, w, bias, *arguments)
    return ops.conv(x, w, bias, *geometry) if geometry else NotImplemented


def _traced_convolution(x: Any, w: Any, bias: Any, *arguments: Any) -> Any:
    """A convolution's fake result. PyTorch's own rule asks which kernel would run, and retraces when that changes."""
    geometry = _geometry(x, w, bias, *arguments) if is_symbolic(x) else None
    return ops.fake_conv(x, w, bias, *geometry) if geometry else None


def _geometry(
    x: Any, w: Any, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int
) -> Geometry | None:
    """Read the arguments of `aten.convolution`. None leaves the call to PyTorch, to run or to refuse."""
    if x.dtype not in FLOATS or devices.objection(x.device):
        return None
    if guard_or_false(x.numel() == 0) or guard_or_false(w.numel() == 0):
        return None
    rank = x.dim() - 2

    def per_axis(values: Sequence[Any]) -> list[Any]:
        return list(values) * rank if len(values) == 1 else list(values)

    geometry = Geometry(
        stride=[int(each) for each in per_axis(stride)],
        padding=on_both_sides(per_axis(padding)),
        dilation=[int(each) for each in per_axis(dilation)],
        groups=int(groups),
        transposed=transposed,
        output_padding=per_axis(extra if transposed else [0]),
        padding_mode="zeros",
    )
    if max(geometry.stride) > MAX_STRIDE or any(guard_or_false(taps > MAX_TAPS) for taps in w.shape[2:]):
        return None
    try:
        geometry.output_shape(x, w, bias)
    except ArgumentError:
        return None
    return geometry


def _set_algorithms(algorithm: str, precision: str, reproducible: bool, graph: Any) -> None:
    """Give these options to the operators that have none of their own, and mark those that follow one-sided padding."""
    causal_filters = set()  # a convolution comes before its gradients, which know it by its filter
    for node in graph.nodes:
        node.meta |= {"precision": precision, "reproducible": reproducible}
        if start := ops.GEOMETRY_STARTS.get(node.target):
            geometry = Geometry(*node.args[start:]).with_options(algorithm, precision, reproducible)
            if node.target is ops.conv and _is_padded_on_one_side(node.args[0]):
                causal_filters.add(node.args[1])
            if node.args[1] in causal_filters:
                geometry = geometry._replace(may_be_causal=True)
            node.meta |= {"precision": geometry.precision, "reproducible": geometry.reproducible}
            node.args = (*node.args[:start], *geometry)


def _is_padded_on_one_side(node: Any) -> bool:
    while node.target in private.COPIES_AND_CASTS:
        node = node.args[0]
    return node.target in _PADS and may_be_one_sided(node.args[1])


try:
    private.trace_convolutions_with(_traced_convolution, compile_graph)
except UnsupportedError as _error:  # which costs only more traces
    warnings.warn(str(_error), stacklevel=1)
