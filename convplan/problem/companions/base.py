"""What the companions share: their types and layouts, their activations' roles, and the form of their passes."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from convplan.codegen.ir.access import Buffer
from convplan.codegen.ir.views import View
from convplan.codegen.targets import Target
from convplan.layouts.checks import one_of, some_of
from convplan.layouts.elements import ELEMENTS, FLOAT32, FLOAT64, INT32, Element, element
from convplan.layouts.errors import DescriptorError
from convplan.layouts.layout import Layout
from convplan.problem.descriptor import BYTES, FLOATS, NARROW_FLOATS, Descriptor, require_small
from convplan.problem.descriptor_text import with_ranges
from convplan.problem.operation import Operation, PlanOptions
from convplan.problem.passes import PARTS
from convplan.problem.roles import PLAIN, Role, activation_layout, widest


@dataclass(frozen=True, init=False, repr=False)
class CompanionDescriptor(Descriptor):
    """The base of the companions' descriptors. The attributes hold the arguments in full, axis by axis."""

    input_shape: tuple[int, ...]
    dtype: str
    output_dtype: str
    input_layout: Layout | str
    output_layout: Layout | str
    input_halo: tuple[int, ...]
    output_halo: tuple[int, ...]

    _takes_bytes = False

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.input_shape

    def __repr__(self) -> str:
        parameters = inspect.signature(type(self)).parameters
        arguments = [
            f"{name}={value!r}" if parameters[name].kind is inspect.Parameter.KEYWORD_ONLY else repr(value)
            for name, value in self._arguments().items()
        ]
        return with_ranges(f"{type(self).__name__}({', '.join(arguments)})", self)

    def _arguments(self) -> dict[str, Any]:
        """The arguments that make this descriptor, without those at their defaults."""
        found = {}
        for name, parameter in inspect.signature(type(self)).parameters.items():
            default = self._implied().get(name, parameter.default)
            if not _spells(getattr(self, name), default):
                found[name] = getattr(self, name)
        return found

    def _implied(self) -> dict[str, Any]:
        """The values that arguments left at None stand for."""
        return {"output_dtype": self.dtype}

    def _set_tensors(
        self, dtype: Any, output_dtype: Any, input_layout: Any, output_layout: Any, input_halo: Any, output_halo: Any
    ) -> None:
        """Check and set the types, layouts and halos. Call it once the shapes are known."""
        require_small("input_shape", self.input_shape)
        require_small("output_shape", self.output_shape)
        self._set(dtype=one_of(element(dtype).name, "dtype", FLOATS + BYTES * self._takes_bytes))
        self._set(output_dtype=self._other_type("output_dtype", output_dtype, self.dtype))
        self._set_layout("input", input_layout, input_halo, self.input_shape)
        self._set_layout("output", output_layout, output_halo, self.output_shape)

    def _other_type(self, argument: str, given: Any, default: str) -> str:
        allowed = FLOATS if self.dtype == "float64" else NARROW_FLOATS
        if self._takes_bytes:
            allowed += BYTES
        return self._type_among(argument, given, default, allowed)


@dataclass(frozen=True, init=False, repr=False)
class QuantisableDescriptor(CompanionDescriptor):
    """A descriptor that also takes 8-bit tensors, whose real values are `(stored - zero point) * scale`."""

    tensor_scales: tuple[str, ...]
    zero_points: tuple[str, ...]

    _takes_bytes = True

    def _set_quantisation(self, tensor_scales: Any, zero_points: Any, types: Mapping[str, str] | None = None) -> None:
        types = {"input": self.dtype, **(types or {}), "output": self.output_dtype}
        self._set(tensor_scales=some_of(tensor_scales, "tensor_scales", tuple(types)))
        self._set(zero_points=some_of(zero_points, "zero_points", tuple(types)))
        for name in self.zero_points:
            if types[name] not in BYTES:
                raise DescriptorError(f"zero_points has {name!r}, whose type is {types[name]}; it needs int8 or uint8")


def _spells(value: Any, default: Any) -> bool:
    """Whether `value` is `default`, perhaps repeated for each axis."""
    if isinstance(value, tuple) and isinstance(default, int):
        return all(_spells(each, default) for each in value)
    return bool(value == default)


@dataclass(frozen=True)
class CompanionPass:
    """The problem that the companions' solvers take."""

    descriptor: CompanionDescriptor
    passes: tuple[str, ...]  # one, or bwd and upd together
    views: Mapping[str, View]  # by role
    working: Element  # the type that it computes in
    precision: str = "highest"
    reproducible: bool = False


class Companion(Operation):
    descriptor: CompanionDescriptor
    name: ClassVar[str]  # as saved tuning stores it
    main_roles: ClassVar[tuple[str, ...]] = ("input", "output")
    why_fewer_passes = "only a norm has upd, and a layer with 8-bit tensors or tensor_scales has a forward pass only"

    @property
    def passes(self) -> tuple[str, ...]:
        desc = self.descriptor
        return ("fwd",) if self.tensor_scales or desc.dtype in BYTES or desc.output_dtype in BYTES else ("fwd", "bwd")

    @property
    def tensor_scales(self) -> tuple[str, ...]:
        return self.descriptor.tensor_scales if isinstance(self.descriptor, QuantisableDescriptor) else ()

    @property
    def zero_points(self) -> tuple[str, ...]:
        return self.descriptor.zero_points if isinstance(self.descriptor, QuantisableDescriptor) else ()

    @property
    def working(self) -> Element:
        return FLOAT64 if self.descriptor.dtype == "float64" else FLOAT32

    def key(self) -> dict[str, Any]:
        """Defaults are left out, so that a later keyword changes no key."""
        return {"layer": self.name, **self.descriptor._arguments()}

    def problem(self, pass_name: str, options: PlanOptions) -> CompanionPass:
        passes = PARTS[pass_name]
        views = {}
        for name, role in self.roles(options.target).items():
            if any(role.is_used_by(each) for each in passes):
                views[name] = View(Buffer(name, role.element), role.arrangement.axes)
        return CompanionPass(self.descriptor, passes, views, self.working, options.precision, options.reproducible)

    def with_images(self, count: int) -> Any:
        return self.changed(input_shape=(count, *self.descriptor.input_shape[1:]))

    def in_words(self) -> str:
        words = [vars(self.descriptor).get("kind"), self.name, str(self.descriptor.input_shape[1])]
        return " ".join(filter(None, words))

    def with_gradient_types(self, wanted: Mapping[str, Element], given: Element) -> Any:
        """A companion reads a gradient in its `dtype`, and writes its activations' in its `output_dtype`."""
        desc = self.descriptor
        written = [element for role, element in wanted.items() if role not in ("scale", "bias")]
        return self.changed(
            dtype=self._writable(widest([ELEMENTS[desc.dtype], given])),
            output_dtype=self._writable(widest([ELEMENTS[desc.output_dtype], *written])),
        )

    def usual_roles(
        self, target: Target, input_read_by: tuple[str, ...] = ("fwd",), may_replace: Collection[str] = ()
    ) -> dict[str, Role]:
        """The two activations and their gradients, and any scales and zero points."""
        desc = self.descriptor
        read, written = ELEMENTS[desc.dtype], ELEMENTS[desc.output_dtype]
        x = activation_layout(desc.input_layout, desc.input_shape, desc.input_halo, read, target)
        y = activation_layout(desc.output_layout, desc.output_shape, desc.output_halo, written, target)
        found = {
            "input": Role(desc.input_shape, read, x, read_by=input_read_by),
            "output": Role(desc.output_shape, written, y, written_by=("fwd",), may_replace=tuple(may_replace)),
            "grad_output": Role(desc.output_shape, read, y, read_by=("bwd", "upd")),
            "grad_input": Role(desc.input_shape, written, x, written_by=("bwd",)),
        }
        for name in self.tensor_scales:
            found[f"{name}_scale"] = Role((1,), self.working, PLAIN, read_by=("fwd",))
        for name in self.zero_points:
            found[f"{name}_zero_point"] = Role((1,), INT32, PLAIN, read_by=("fwd",))
        return found
