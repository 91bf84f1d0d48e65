"""A region is some nodes of an ATen graph that run as one network, which takes and returns PyTorch's tensors."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from convplan.codegen.ir.sizes import Sizes
from convplan.frontend import logic
from convplan.frontend.ranges import with_latest
from convplan.layouts.memo import cached_property
from convplan.memory.strides import dense_strides, has_strides, runs_along_channels
from convplan.network.building.graph import Graph, Value
from convplan.network.compiling.cached import compile_network
from convplan.network.running.compiled import CompiledNetwork
from convplan.torch import ops, private
from convplan.torch.compile.partition import is_dense, outermost_first
from convplan.torch.compile.symbolic import at_typical_sizes, devices_of, is_number, numbers_in
from convplan.torch.compile.translation import AtenSite, as_operand, stored_type
from convplan.torch.compile.workspaces import SharedWorkspace
from convplan.torch.formats import result_formats
from convplan.torch.geometry import Geometry, layout_word

_MOST_NETWORKS = 4  # for one region and range. They differ in the gradients that are wanted
_LINEAR_LAYERS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class TensorForm(NamedTuple):
    """The shape, strides, type and device that a network expects of a PyTorch tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any

    @property
    def layout(self) -> str:
        """The name of the layout, for the form of an input or a gradient."""
        return layout_word(self.strides != dense_strides(self.shape, channels_last=False))

    def at(self, sizes: Sizes) -> TensorForm:
        return TensorForm(sizes.all_of(self.shape), sizes.all_of(self.strides), self.dtype, self.device)

    def empty(self) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def fitted(self, tensor: Any) -> Any:
        """Return `tensor`, or a copy of it in this form, so that kernels can read it without a check."""
        form = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        fits = form == self or self._differs_in_unused_strides(tensor)
        is_readable = fits and not tensor.is_neg() and not private.is_zero_tensor(tensor)
        return tensor if is_readable and ops.TENSORS.address(tensor, "a tensor") else self.empty().copy_(tensor)

    def _differs_in_unused_strides(self, tensor: Any) -> bool:
        if (tensor.shape, tensor.dtype, tensor.device) != (self.shape, self.dtype, self.device):
            return False
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, tensor.stride(), strict=True))


class AtenRegion:
    """A region's nodes, inputs and outputs, which all models of one class have in common."""

    def __init__(self, nodes: Sequence[Any], frozen: Collection[Any]) -> None:
        own = set(nodes)
        operands = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in own)
        self.nodes = nodes
        (self.device,) = devices_of(nodes)
        self.operands = list(operands)
        tensors = [node for node in operands if not is_number(node)]
        self.inputs = [node for node in tensors if node not in frozen]
        self.constants = [node for node in tensors if node in frozen]
        self.outputs = [node for node in nodes if not own.issuperset(node.users)]
        self.input_names = [f"x{number}" for number in range(len(self.inputs))]
        self.output_names = [f"y{number}" for number in range(len(self.outputs))]
        self.input_forms = [_input_form(node.meta["val"]) for node in self.inputs]
        self.output_forms = [_output_form(node.meta["val"]) for node in self.outputs]
        ports = zip([*self.input_names, *self.output_names], [*self.inputs, *self.outputs], strict=True)
        self.overwritable = {name for name, node in ports if node.meta.get("overwritable")}  # by a caller, before bwd

    def at(self, sizes: Sizes) -> AtenRegion:
        """Return a copy with the forms of one run."""
        other = copy.copy(self)
        other.input_forms = [form.at(sizes) for form in self.input_forms]
        other.output_forms = [form.at(sizes) for form in self.output_forms]
        return other

    @cached_property
    def gradient_forms(self) -> dict[str, TensorForm]:
        return dict(zip(self.input_names, map(_gradient_form, self.inputs), strict=True))

    def graph(self, constants: Mapping[Any, Any], trained: Sequence[bool], in_tf32: Collection[Any]) -> Graph:
        """`in_tf32` are the operators whose products may be as inexact as TF32."""
        graph, values = Graph(), dict[Any, Any]()
        for node, name, form, is_trained in zip(self.inputs, self.input_names, self.input_forms, trained, strict=True):
            gradient: Any = (
                {"gradient": True, "gradient_layout": self.gradient_forms[name].layout} if is_trained else {}
            )
            value = graph.input(name, form.shape or (1,), stored_type(form), layout=form.layout, **gradient)
            values[node] = as_operand(value, form)
        for node in self.constants:
            tensor = constants[node].detach().resolve_neg()
            ops.TENSORS.address(tensor, node.name)  # raises if there is no memory to read
            stored = (tensor.float() if tensor.dtype == torch.bool else tensor).cpu()
            values[node] = as_operand(
                graph.constant(np.atleast_1d(ops.TENSORS.bindable(stored)), stored_type(stored)), tensor
            )
        for node in self.nodes:
            site = AtenSite(graph, node)
            if node.target in in_tf32 and site.precision == "highest":
                site.precision = "high"
            values[node] = site.translate(values.__getitem__)
        for node, name, form in zip(self.outputs, self.output_names, self.output_forms, strict=True):
            result = logic.as_bytes(AtenSite(graph, node), values[node]) if form.dtype == torch.bool else values[node]
            _name_output(graph, name, result, form)
        return graph


class BoundRegion:
    """A region with one model's constants, and the networks that were compiled from them."""

    def __init__(self, region: AtenRegion, workspace: SharedWorkspace, constants: Mapping[Any, Any]) -> None:
        """`constants` has the values of the region's frozen operands."""
        self.region, self.workspace = region, workspace
        self._networks: dict[Any, CompiledNetwork] = {}
        self._constants = constants
        self._in_tf32 = operators_in_tf32() if region.device.type == "cuda" else ()
        self._nothing_trained = (False,) * len(region.inputs)
        self._general: Any = None  # the bound region of which this is one size, if it is
        self.sizes = Sizes()
        self._sized: dict[tuple[int, ...], Self] = {}

    def at(self, sizes: Sizes) -> Self:
        """Return this region at one size, if its sizes vary. The result shares its machine code."""
        key = tuple(sizes.given.values())
        other = self._sized.get(key)
        if other is None:
            other = copy.copy(self)
            other.region, other.sizes, other._networks, other._sized = self.region.at(sizes), sizes, {}, {}
            other._general = weakref.proxy(self)  # a cycle would keep the weights alive after their model
            self._sized = with_latest(self._sized, key, other)
        return other

    def __call__(self, *given: Any) -> list[Any]:
        inputs = self.fitted(given)
        return self.forward(self.network(self._nothing_trained), inputs)

    def fitted(self, given: Sequence[Any]) -> list[Any]:
        return [form.fitted(tensor) for form, tensor in zip(self.region.input_forms, given, strict=True)]

    def network(self, trained: tuple[bool, ...]) -> CompiledNetwork:
        """Return the network, compiling it on first use. `trained` says which inputs want a gradient."""
        network = self._networks.get(trained)
        if network is None:
            network = self._general.network(trained).at(self.sizes) if self._general else self._compiled(trained)
            self._networks = with_latest(self._networks, trained, network, _MOST_NETWORKS)
        self.latest = network
        return network

    def _compiled(self, trained: tuple[bool, ...]) -> CompiledNetwork:
        return compile_network(
            self.region.graph(self._constants, trained, self._in_tf32),
            device=str(self.region.device),
            threads=torch.get_num_threads(),
            reproducible=is_reproducible(self.region.nodes),
            allocate_constants=self.workspace.allocate_constants,
        )

    def forward(self, network: CompiledNetwork, inputs: Sequence[Any], **more: Any) -> list[Any]:
        region = self.region
        outputs = [form.empty() for form in region.output_forms]
        more.update(zip(region.input_names, inputs, strict=True))
        more.update(zip(region.output_names, outputs, strict=True))
        self.workspace.run(network, "fwd", more)
        return outputs


def _geometry(conv: Any) -> Geometry:
    return Geometry(*numbers_in(conv.args[3:]))


def is_reproducible(nodes: Iterable[Any]) -> bool:
    """A network is reproducible as a whole, if any of its nodes is to be."""
    return any(node.meta.get("reproducible") for node in nodes)


def operators_in_tf32() -> tuple[Any, ...]:
    """The operators that PyTorch would now run in TF32 on a GPU. Convolutions and linear layers each have a flag."""
    found = (ops.conv,) if torch.backends.cudnn.conv.fp32_precision == "tf32" else ()
    return (*found, *_LINEAR_LAYERS) if torch.backends.cuda.matmul.fp32_precision == "tf32" else found


def form_of(traced: Any) -> TensorForm:
    return TensorForm(tuple(traced.shape), tuple(traced.stride()), traced.dtype, traced.device)


def _input_form(traced: Any) -> TensorForm:
    shape = tuple(traced.shape)
    channels_last = len(shape) > 2 and runs_along_channels(*map(Sizes().all_of, (shape, traced.stride())))
    return TensorForm(shape, dense_strides(shape, channels_last), traced.dtype, traced.device)


def _output_form(traced: Any) -> TensorForm:
    """An output keeps its form, unless it is a view with gaps or repeats. Only another network reads such a view."""
    return form_of(traced) if is_dense(traced) else _input_form(traced)


def _gradient_form(node: Any) -> TensorForm:
    """A gradient has its tensor's form, unless only a convolution reads the tensor: then it has eager PyTorch's."""
    form, reader = _input_form(node.meta["val"]), next(iter(node.users))
    if len(node.users) > 1 or reader.target is not ops.conv or node is reader.args[2]:
        return form
    x, w, y = (at_typical_sizes(each.meta["val"]) for each in (*reader.args[:2], reader))
    formats = result_formats(x, w, y.shape, Sizes().fixed(_geometry(reader)))
    channels_last = formats.grad_input if node is reader.args[0] else formats.grad_weight
    return form._replace(strides=dense_strides(form.shape, channels_last))


def _name_output(graph: Graph, name: str, value: Value, form: TensorForm) -> None:
    """Add an output in the memory order that PyTorch would give it, on which a later view may rely."""
    for channels_last in (False, True):
        if has_strides(value.shape, form.strides, channels_last):
            graph.output(name, value, layout=layout_word(channels_last))
            return
    graph.output(name, graph.permute(value, outermost_first(form.strides)))
