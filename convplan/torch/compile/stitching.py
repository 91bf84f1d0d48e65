"""Cuts an ATen graph into regions, and stitches those and PyTorch's remaining calls into one function."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from convplan.codegen.ir.sizes import Sizes
from convplan.frontend.ranges import GPU_SPEEDUP
from convplan.layouts.memo import cached_property
from convplan.torch import ops
from convplan.torch.compile import freezing
from convplan.torch.compile.partition import has_effects, partition_aten
from convplan.torch.compile.regions import AtenRegion, BoundRegion
from convplan.torch.compile.symbolic import is_number, size_in_run
from convplan.torch.compile.workspaces import workspace_on


class StitchedGraph:
    """One graph for one range of sizes. It serves every model of a class, and `bind` adds a model's weights."""

    def __init__(self, module: Any, weight_places: Collection[int], freeze: bool) -> None:
        """`weight_places` are the positions of the parameters and buffers among the inputs of `module`."""
        graph = module.graph
        _drop_unused(graph)
        inputs = graph.find_nodes(op="placeholder")
        weights = {inputs[place] for place in weight_places}
        frozen = freezing.constant_nodes(graph, weights) if freeze else set()
        order, self._reasons = partition_aten(graph, weights, frozen)
        self._module = module
        self._order = [AtenRegion(each, frozen) if isinstance(each, list) else each for each in order]
        self._regions = [each for each in self._order if isinstance(each, AtenRegion)]
        self.uses_card = any(region.device.type == "cuda" for region in self._regions)
        self.forward, self._kept = self._stitched()
        sized = [node for region in self._regions for node in (*region.operands, *region.nodes)]
        sized += [node for node in graph.nodes if node.target is size_in_run and node.name in self._kept]
        self.size_names = {name for node in sized for name in node.meta.get("symbols", ())}  # whose ranges matter

    @cached_property
    def work(self) -> int:
        """The operations of its average convolution, as a formula of the sizes. A GPU's count for less."""
        convolutions = [node for region in self._regions for node in region.nodes if node.target is ops.conv]
        total = sum(
            2 * node.meta["val"].numel() * math.prod(node.args[1].meta["val"].shape[1:]) for node in convolutions
        )
        return total // (max(len(convolutions), 1) * (GPU_SPEEDUP if self.uses_card else 1))

    def bind(self, inputs: Sequence[Any], region_type: type[BoundRegion]) -> list[BoundRegion]:
        """Bind the regions to the model whose weights are among `inputs`. `forward` takes the result first."""
        workspaces = {device: workspace_on(device) for device in {region.device for region in self._regions}}
        found = []
        values = freezing.evaluate(self._module, [node for each in self._regions for node in each.constants], inputs)
        for region in self._regions:
            # Detached, they do not keep the model's parameters, and so its networks, alive.
            constants = {node: values[node].detach() for node in region.constants}
            found.append(region_type(region, workspaces[region.device], constants))
        return found

    def describe(self, regions: Sequence[BoundRegion]) -> str:
        """Say what ran where in the call that has just used `regions`."""
        lines, waiting, calls = [], list(regions), 0
        for each in self._order:
            if isinstance(each, AtenRegion):
                lines.append(f"network, for {len(each.nodes)} nodes:")
                lines += [f"  {line}" for line in waiting.pop(0).latest.image.explanation.splitlines()]
            elif each.name in self._kept and each.target is not operator.getitem and not is_number(each):
                lines.append(f"PyTorch runs {each.name} ({each.target}): {self._reasons[each]}")
                calls += 1
        heading = f"{len(regions)} network{'s' * (len(regions) != 1)} and {calls} call{'s' * (calls != 1)} of PyTorch's"
        return "\n  ".join([heading, *lines])

    def _stitched(self) -> tuple[Callable[..., Any], set[str]]:
        """Build `forward(regions, sizes, *inputs)`, and return it with the names of the nodes that it calls."""
        old, graph = self._module.graph, torch.fx.Graph()
        regions, sizes = graph.placeholder("regions"), graph.placeholder("sizes")
        copies = {node: graph.placeholder(node.name) for node in old.find_nodes(op="placeholder")}
        copies |= {node: graph.node_copy(node) for node in old.find_nodes(op="get_attr")}
        origins = {}
        for each in self._order:
            if isinstance(each, AtenRegion):
                operands = [copies[node] for node in each.inputs]
                results = graph.call_function(_run_region, (regions, self._regions.index(each), *operands))
                for place, node in enumerate(each.outputs):
                    copies[node] = graph.call_function(operator.getitem, (results, place))
            else:
                copies[each] = graph.node_copy(each, copies.__getitem__)
                if each.target is size_in_run:
                    copies[each].target, copies[each].args = _reader_of(each.meta["val"]), (sizes,)
                origins[copies[each]] = each.name
        graph.output(torch.fx.map_arg(old.output_node().args[0], copies.__getitem__))
        _drop_unused(graph)  # what only frozen constants needed
        return torch.fx.GraphModule(self._module, graph).forward, {origins.get(node, "") for node in graph.nodes}


def _run_region(regions: Sequence[BoundRegion], number: int, *tensors: Any) -> Any:
    return regions[number](*tensors)


def _reader_of(size: int) -> Callable[[Sizes], int]:
    def read_size(sizes: Sizes) -> int:
        return sizes.of(size)

    return read_size


def _drop_unused(graph: Any) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not has_effects(node):
            graph.erase_node(node)
