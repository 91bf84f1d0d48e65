"""`Graph`: how a user or a front end says what a network computes. Each call checks its arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import Size, SizeRange, ranges_in, varies
from convplan.layouts.checks import flag, is_number, is_sequence, one_of, whole_number
from convplan.layouts.elements import Element, element
from convplan.layouts.errors import DescriptorError, UnsupportedError, shown
from convplan.layouts.layout import MAX_RANK, Layout
from convplan.layouts.stored import stored
from convplan.memory.arrays import Array
from convplan.memory.forms import form_of
from convplan.memory.readable import readable
from convplan.memory.tensor import Tensor
from convplan.network.building import pointwise, states
from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Variable, constant, roles_of
from convplan.network.building.rearrangements import Pad, StopGradient
from convplan.network.building.renaming import Renamed
from convplan.network.building.value import Value
from convplan.problem.companions.elementwise import ElementwiseDescriptor
from convplan.problem.descriptor import BYTES, Descriptor, checked_size, is_too_large
from convplan.problem.kinds import operation_of
from convplan.problem.operation import Operation
from convplan.problem.passes import ALGORITHMS, PRECISIONS
from convplan.problem.roles import Role

__all__ = ["Graph", "Port", "Value"]

MAX_NODES = 50_000
MAX_AXES = MAX_RANK + 2
SAVED = "saved"  # the role in which fwd leaves what bwd needs


@stored("Graph port")
class Port(NamedTuple):
    """An input or an output, which the caller binds."""

    variable: Variable
    layout: Layout | str  # a string is "auto"


@stored("Graph")
class Graph:
    """Layers and the values between them, in logical shapes. `create_network` compiles it."""

    def __init__(self) -> None:
        self._builder = Builder()
        self._inputs: dict[str, Port] = {}
        self._outputs: dict[str, Port] = {}
        self._gradients: dict[str, Layout | str] = {}  # the layout of each wanted gradient, by its input's name
        self._input_variables: set[Variable] = set()
        self._initial: dict[str, Array] = {}  # the first value of each state, by its name
        self._updates: dict[Variable, Variable] = {}  # what replaces each input at the end of a run
        self._ranges: list[SizeRange] = []  # of every `Size` so far

    def input(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any = "float32",
        *,
        layout: Layout | str = "channels_first",
        gradient: bool = False,
        gradient_layout: Layout | str | None = None,
    ) -> Value:
        """A value that is bound by this name, and read on every run. With `gradient`, bwd writes `grad_<name>`."""
        variable = Variable(_checked_shape(shape), element(dtype))
        port, ranges = self._port(name, variable, layout), self._ranges_with(variable.shape)
        if flag(gradient, "gradient"):
            if not variable.element.is_float:
                raise DescriptorError(f"{name} has type {variable.element.name}, which has no gradient; use a float")
            of_gradient = port if gradient_layout is None else self._port(name, variable, gradient_layout)
            self._gradients[name] = of_gradient.layout
        elif gradient_layout is not None:
            raise DescriptorError(f"{name} has a gradient_layout but no gradient; pass gradient=True")
        self._inputs[name] = port
        self._input_variables.add(variable)
        self._ranges = ranges
        return self._value(variable)

    def state(
        self, name: str, initial: Any, dtype: Any = "float32", *, layout: Layout | str = "channels_first"
    ) -> Value:
        """An input whose memory the network provides, starting as `initial`. It lasts from run to run."""
        first = np.asarray(_constant([initial] if is_number(initial) else initial, element(dtype), "initial").data)
        value = self.input(name, first.shape, dtype, layout=layout)
        # A copy, which for one number that is broadcast takes no memory.
        self._initial[name] = first.copy() if any(first.strides) else np.broadcast_to(first.flat[:1], first.shape)
        return value

    def update(self, state: Value, value: Value) -> None:
        """Replace a state or an input with `value` at the end of each run. Until then, its readers see the old one."""
        (old,) = states.updatable(self, {"state": self._own(state, "state")})
        self._own(value, "value")
        if (value.shape, value.dtype) != (state.shape, state.dtype):
            raise DescriptorError(f"{value!r} cannot replace {state!r}; reshape it, or convert it with astype")
        self._updates[old] = self._realised(value, "value")

    def gradients(self, loss: Value, weights: Sequence[Value]) -> list[Value]:
        """The gradient of `loss` for each of `weights`, which are inputs or states. The same run computes them."""
        wanted = states.checked_weights(self, loss, weights)
        return [self._value(each) for each in self._builder.gradients(self._realised(loss, "loss"), wanted)]

    def stop_gradient(self, value: Value) -> Value:
        """The same value, which counts as a constant when gradients are computed."""
        renamed = self._own(value, "value")
        if renamed.variable.is_constant:
            return value
        stopped = self._builder.rearranged(StopGradient(), renamed.variable, renamed.variable.shape)
        return Value(self, renamed._replace(variable=stopped))

    def constant(self, array: Any, dtype: Any = "float32") -> Value:
        """A value that `create_network` reads from `array`, once."""
        return self._value(_constant(array, element(dtype), "array"))

    def output(self, name: str, value: Value, *, layout: Layout | str = "channels_first") -> None:
        """Have each run write `value` to the memory that is bound by this name."""
        self._outputs[name] = self._port(name, self._realised(value, "value"), layout)

    def add(
        self,
        desc: Descriptor,
        *,
        name: str | None = None,
        algorithm: str = "auto",
        precision: str | None = None,
        **operands: Any,
    ) -> Value:
        """Add a layer, and return its output. Give each role that fwd reads a value, an array or a number."""
        if isinstance(desc, ElementwiseDescriptor) and desc.residual_shape and is_number(operands.get("residual")):
            desc = operation_of(desc).changed(residual_shape=(1,) * len(desc.input_shape))
        layer = operation_of(desc)
        roles = {role: spec for role, spec in roles_of(layer).items() if "fwd" in spec.read_by}
        _check_layer(layer)
        names, algorithm = self._names(name), one_of(algorithm, "algorithm", ALGORITHMS)
        if precision is not None:
            one_of(precision, "precision", PRECISIONS)
        if operands.keys() != roles.keys():
            raise DescriptorError(f"this layer reads {', '.join(roles)}, but was given {', '.join(operands) or 'none'}")
        given = {role: self._operand(operands[role], role, spec) for role, spec in roles.items()}
        updated = states.updatable(self, {role: given[role] for role in layer.updated_roles})
        self._ranges = self._ranges_with(desc)
        if pointwise.can_run_as_it_lies(layer, given["input"]):
            result = self._builder.layer(
                *pointwise.as_it_lies(layer, given, self._builder), names, algorithm, precision
            )
            return Value(self, given["input"].carried_to(result))
        reads = {role: operand.realised(self._builder) for role, operand in given.items()}
        result = self._builder.layer(desc, reads, names, algorithm, precision)
        writes = self._builder.nodes[-1].writes
        self._updates.update({old: writes[role] for role, old in zip(layer.updated_roles, updated, strict=True)})
        return self._value(result)

    def concat(self, values: Sequence[Value], *, name: str | None = None) -> Value:
        """Join along the channels."""
        if not is_sequence(values) or not len(values):
            raise DescriptorError(f"values={shown(values)}; give a list of at least one value")
        members = [self._with_channels(value, "values") for value in values]
        if len({(each.shape[0], each.shape[2:], each.element) for each in members}) > 1:
            raise DescriptorError(
                f"{shown(list(values))} cannot be joined; they may differ only in their channels"
                f"{_about_sizes(members[0].shape)}"
            )
        _checked_shape((members[0].shape[0], sum(each.shape[1] for each in members), *members[0].shape[2:]))
        return self._value(self._builder.concat(members, self._names(name)))

    def channels(self, value: Value, start: int, stop: int) -> Value:
        """The channels from `start` to before `stop`."""
        renamed = self._own(value, "value")
        _check_channels(value)
        start = whole_number(start, "start", 0, value.shape[1] - 1)
        stop = whole_number(stop, "stop", start + 1, value.shape[1])
        return self._heads(value, start, stop) or self._value(
            self._builder.channels(renamed.realised(self._builder), start, stop)
        )

    def pad(
        self, value: Value, padding: Any, *, mode: str = "zeros", name: str | None = None, zero_point: int | None = None
    ) -> Value:
        """Pad or crop the spatial axes, as a `ConvDescriptor` does. An 8-bit value needs its `zero_point`."""
        variable = self._with_channels(value, "value")
        if variable.element.name in BYTES and zero_point is not None:
            limits = np.iinfo(variable.element.name)
            zero_point = whole_number(zero_point, "zero_point", limits.min, limits.max)
        elif not variable.element.is_float:
            raise UnsupportedError(f"{value!r} cannot be padded alone, unless it has 8 bits; then give its zero_point")
        elif zero_point is not None:
            raise DescriptorError(f"{value!r} has no zero_point, which only int8 and uint8 do; leave it out")
        desc, names = Pad(padding, mode).as_convolution(variable), self._names(name)
        if not any(map(any, desc.padding)):
            return value
        self._ranges = self._ranges_with(desc.padding)
        pad = Pad(desc.padding, mode, zero_point or 0)
        return self._value(self._builder.rearranged(pad, variable, desc.output_shape, names))

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        """Axis `i` of the result is axis `order[i]` of `value`."""
        renamed = self._own(value, "value")
        axes = [whole_number(axis, "order") for axis in order] if is_sequence(order) else []
        if sorted(axes) != list(range(len(value.shape))):
            raise DescriptorError(f"order={shown(order)} must list each axis of {value!r} once, counting from 0")
        return Value(self, renamed.permuted(axes))

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        """The same elements, in logical order, in another shape."""
        renamed, shape = self._own(value, "value"), _checked_shape(shape)
        self._ranges_with(shape)
        if math.prod(shape) != math.prod(value.shape):
            raise DescriptorError(
                f"{value!r} cannot be given shape {shape}; keep the number of elements{_about_sizes(shape)}"
            )
        return Value(self, renamed.reshaped(shape, self._builder))

    def _heads(self, value: Value, start: int, stop: int) -> Value | None:
        """As `channels`, if they are a part of some layer's channels, and else None."""
        found = value._renamed.heads(start, stop, self._builder)
        return Value(self, found) if found else None

    def _ranges_with(self, sizes: object) -> list[SizeRange]:
        """The graph's ranges and those in `sizes`. Raises if two different sizes have one name."""
        return ranges_in((*self._ranges, sizes))

    def _value(self, variable: Variable) -> Value:
        return Value(self, Renamed.of(variable))

    def _own(self, value: Any, argument: str) -> Renamed:
        if not isinstance(value, Value):
            raise DescriptorError(f"{argument} has a {type(value).__name__}; pass what a method of the graph returned")
        if value._graph is not self:
            raise DescriptorError(f"{argument} has a value of another graph; pass one of this graph's")
        if len(self._builder.nodes) >= MAX_NODES:
            raise DescriptorError(f"a graph has at most {MAX_NODES} nodes; split the network")
        return value._renamed

    def _realised(self, value: Any, argument: str) -> Variable:
        return self._own(value, argument).realised(self._builder)

    def _with_channels(self, value: Any, argument: str) -> Variable:
        renamed = self._own(value, argument)
        _check_channels(value)
        return renamed.realised(self._builder)

    def _operand(self, given: Any, role: str, spec: Role) -> Renamed:
        if is_number(given) and not varies(*spec.shape):
            given = np.broadcast_to(np.float64(given), spec.shape)
        found = self._own(given, role) if isinstance(given, Value) else Renamed.of(_constant(given, spec.element, role))
        if len(found.shape) == 1 and found.shape[0] == math.prod(spec.shape) and found.shape[0] in spec.shape:
            found = found.reshaped(spec.shape, self._builder)
        if found.shape != spec.shape:
            raise DescriptorError(
                f"{role} has shape {found.shape}; this layer needs {spec.shape}, in logical order"
                f"{_about_sizes(found.shape)}"
            )
        if found.variable.element != spec.element:
            raise DescriptorError(
                f"{role} has type {found.variable.element.name} and this layer needs {spec.element.name}; change the "
                "descriptor's, or cast it with astype"
            )
        return found

    def _port(self, name: Any, variable: Variable, layout: Any) -> Port:
        if not isinstance(name, str) or name in ("", "scratch", SAVED) or name.startswith("grad_"):
            raise DescriptorError(
                f"name={shown(name)} cannot be bound; use a string other than 'scratch', {SAVED!r} and 'grad_...'"
            )
        if name in self._inputs or name in self._outputs:
            raise DescriptorError(f"this graph already has an input or output {shown(name)}; use another name")
        if isinstance(layout, str) and layout == "auto":
            return Port(variable, layout)
        given = layout if isinstance(layout, Layout) else Layout(layout)
        return Port(variable, form_of(variable.shape, variable.element, given).layout)

    def _names(self, name: Any) -> tuple[str, ...]:
        if not isinstance(name, str | None):
            raise DescriptorError(f"name={shown(name)} is not a string; give one, or leave it out")
        return (name,) if name else ()


def _check_channels(value: Value) -> None:
    if len(value.shape) < 2:
        raise DescriptorError(f"{value!r} has no channels; reshape it to (N, C, *spatial)")
    if varies(value.shape[1]):
        raise UnsupportedError(f"{value!r} has a Size for its channels; permute it so that axis 1 is fixed")


def _checked_shape(shape: Any) -> tuple[int, ...]:
    if not is_sequence(shape):
        raise DescriptorError(f"shape={shown(shape)} must be a sequence of sizes")
    found = tuple(checked_size(size, "shape", least=int(isinstance(size, Size))) for size in shape)
    if not 1 <= len(found) <= MAX_AXES or 0 in found or is_too_large(found):
        raise DescriptorError(f"shape={shown(shape)}; a value has 1 to {MAX_AXES} axes and 1 to 2**48 elements")
    return found


def _about_sizes(shape: tuple[int, ...]) -> str:
    return ". Sizes must agree throughout their ranges, for which multiple_of may help" if varies(*shape) else ""


def _constant(array: Any, kind: Element, argument: str) -> Variable:
    data, _ = readable(array.numpy() if isinstance(array, Tensor) else array, argument)
    if not isinstance(data, np.ndarray):
        raise DescriptorError(f"{argument} is on a GPU; give a constant from the host, or make it a graph.input")
    _checked_shape(data.shape)
    return constant(data, kind)


def _check_layer(layer: Operation) -> None:
    desc = layer.descriptor
    layouts = [getattr(desc, f"{role}_layout") for role in layer.layout_roles]
    if any(isinstance(each, Layout) for each in layouts) or any(desc.input_halo + desc.output_halo):
        raise DescriptorError(
            "a network chooses its layers' layouts; leave layouts and halos out of the descriptor, and give them to "
            "graph.input and graph.output"
        )
    if options := layer.standalone_options:
        raise UnsupportedError(f"{options[0]} is for a layer alone; a network decides that itself, so leave it out")
