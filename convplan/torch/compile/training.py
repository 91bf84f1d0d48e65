"""Runs a graph with gradients. Each network has a backward pass of its own, and the rest is as in eager mode."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from convplan.codegen.ir.sizes import Sizes
from convplan.torch import private
from convplan.torch.compile.partition import returned
from convplan.torch.compile.rehearsal import lacks_derivatives, mark_overwritable, rehearse
from convplan.torch.compile.runner import GraphRunner
from convplan.torch.compile.stitching import StitchedGraph
from convplan.torch.compile.symbolic import has_symbolic_sizes
from convplan.torch.compile.trained_regions import TrainedRegion, release_spare_memory
from convplan.torch.compile.translation import FOR_INFERENCE, TRANSLATIONS

aten = torch.ops.aten


class UnplannedError(Exception):
    """Raised with the reason why a graph cannot be trained as networks."""


class TrainingRunner(GraphRunner):
    region_type = TrainedRegion

    def __init__(
        self,
        module: Any,
        example_inputs: Sequence[Any],
        weight_places: Collection[int],
        decompositions: Mapping[Any, Callable[..., Any]],
        edit: Callable[[Any], None],
    ) -> None:
        """Trace the forward pass of Dynamo's `module`. `edit` may change the resulting graph of ATen operators."""
        if private.needs_autograd_to_trace(module):
            raise UnplannedError("it has hooks, checkpoints, autograd functions, `.data` or blocks without gradients")
        replacements: dict[Any, Any] = {torch.nn.functional.dropout: _dropout}
        if has_symbolic_sizes(module):
            replacements[torch.nn.functional.interpolate] = _interpolate
            example_inputs = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        tensors = [each for each in example_inputs if not isinstance(each, int | torch.SymInt)]  # the others are sizes
        plain = torch.Tensor, torch.nn.Parameter, private.fake_tensor_type()
        if not all(type(each) in plain for each in tensors):
            raise UnplannedError("its inputs are not all plain tensors")
        replace_calls(module, replacements)
        try:
            traced = private.trace(torch.func.functionalize(module), example_inputs, decompositions)
        except RuntimeError as error:  # if the model is at fault, the usual tracer will say so
            raise UnplannedError(f"its forward pass cannot be traced alone ({error})") from None
        _replace_cudnn_norms(traced.graph)
        _check_operators(traced.graph)
        traced.recompile()
        if lacks_derivatives(traced, example_inputs):
            raise UnplannedError(
                "it assigns to part of a tensor, or works in place in another way that has no derivative"
            )
        rehearsal = rehearse(module, example_inputs)
        if rehearsal.hides_from_autograd:
            raise UnplannedError("it writes through `detach`, or calls a function that turns gradients off")
        mark_overwritable(traced.graph, rehearsal.is_saved)
        _cut_at_results(traced.graph, rehearsal.is_trained)
        _count_first(traced.graph)
        _count_together(traced.graph)
        for node in traced.graph.nodes:
            is_logic = node.target in TRANSLATIONS and getattr(node.meta.get("val"), "dtype", None) == torch.bool
            if is_logic or node.target in FOR_INFERENCE:
                node.meta["falls_back"] = "convplan has it only for inference"
        edit(traced.graph)
        traced.recompile()
        super().__init__(traced, weight_places, freeze=False)
        self._latest: StitchedGraph | None = None

    def __call__(self, *values: Any) -> Any:
        with private.without_autocast():  # its casts are already in the graph
            return super().__call__(*values)

    def _run(self, graph: StitchedGraph, sizes: Sizes, values: Sequence[Any]) -> Any:
        if graph is not self._latest:
            self._latest = graph
            release_spare_memory()  # or each range of sizes would hold on to a whole step's activations
        return super()._run(graph, sizes, values)


def replace_calls(module: Any, replacements: Mapping[Any, Any]) -> None:
    for old, new in replacements.items():
        for node in module.graph.find_nodes(op="call_function", target=old):
            node.target = new
    module.recompile()


def _interpolate(*args: Any, **kwargs: Any) -> Any:
    return private.in_python_dispatcher(torch.nn.functional.interpolate, args, kwargs)


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Dropout with eager PyTorch's mask. Traced as it is, it draws in another order unless its input is contiguous."""
    if training and not inplace and 0 < p < 1:
        return torch.native_dropout(input, p, True)[0]
    return torch.nn.functional.dropout(input, p, training, inplace)


def _replace_cudnn_norms(graph: Any) -> None:
    """On a GPU, PyTorch traces cuDNN's batch norm. That differs only by a fourth result, which cuDNN alone reads."""
    for node in graph.find_nodes(op="call_function", target=aten.cudnn_batch_norm.default):
        for reserve in [user for user in node.users if user.args[1] == 3]:
            graph.erase_node(reserve)
        node.target, node.meta["val"] = aten.native_batch_norm.default, node.meta["val"][:3]


def _cut_at_results(graph: Any, is_trained: Sequence[bool]) -> None:
    """Cut networks at returned tensors, so that hooks, `retain_grad` and `grad` see the paths that start there."""
    for node in dict.fromkeys(itertools.compress(private.leaves(graph.output_node().args[0]), is_trained)):
        readers = [user for user in node.users if user.op != "output" and user.target is not aten.detach.default]
        if readers and node.op != "placeholder":
            with graph.inserting_after(node):
                cut = graph.call_function(returned, (node,))
            cut.meta = dict(node.meta)
            node.replace_all_uses_with(cut, lambda user: user.target is not returned)


def _count_first(graph: Any) -> None:
    """Move updates of counters first. Tracing puts them last, where a checkpoint's second call stops too early."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        counter, count = write.args[:2]
        if (
            count.all_input_nodes == [counter]
            and set(counter.users) == {count, write}
            and not private.is_view(count.target)
        ):
            if count is not first:
                first.prepend(count)
            count.append(write)


def _count_together(graph: Any) -> None:
    """Add 1 to all those counters in one call. On a GPU, each batch norm's counter would cost two launches."""
    counters = []
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        counter, count = write.args[:2]
        adds_one = count.target is aten.add.Tensor and count.args == (counter, 1) and not count.kwargs
        if adds_one and set(counter.users) == {count, write} and set(count.users) == {write} and not write.users:
            counters.append(counter)
            graph.erase_node(write)
            graph.erase_node(count)
    if counters:
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            graph.call_function(private.ADD_TO_EACH, (counters, 1)).meta["falls_back"] = "it counts batches"


def _check_operators(graph: Any) -> None:
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target is aten.as_strided_.default and _is_only_use_of_a_result(node):  # which ends an adaptive pool
            node.target = aten.as_strided.default
        if getattr(node.target, "namespace", "aten") not in ("aten", "convplan"):
            raise UnplannedError(f"it calls {node.target}, whose gradient is another library's")
        if private.writes_in_place(node.target) and not _is_counter(node.args[0]):
            raise UnplannedError(f"it changes {node.args[0].name} in place, by {node.target}")


def _is_only_use_of_a_result(node: Any) -> bool:
    return bool(node.args[0].op == "call_function" and len(node.args[0].users) == 1)


def _is_counter(node: Any) -> bool:
    """Whether a node is a counter such as `num_batches_tracked`. No gradient can depend on when it is written."""
    traced = node.meta["val"]
    return bool(traced.dim() == 0 and not traced.is_floating_point())
