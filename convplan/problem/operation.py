"""What every kind of layer offers to planning, binding, saved tuning and the kernel cache."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from convplan.codegen.ir.sizes import SizeRange, ranges_in
from convplan.codegen.targets import Target
from convplan.layouts.elements import FLOAT64, Element
from convplan.layouts.layout import Layout
from convplan.layouts.memo import cached_property
from convplan.problem.descriptor import PostOps
from convplan.problem.roles import Role


class PlanOptions(NamedTuple):
    """All that shapes a plan, beside the layer itself."""

    target: Target
    threads: int
    algorithm: str = "auto"
    constant_filter: bool = False
    input_density: float | None = None  # the share of the input that is expected not to be zero
    precision: str = "highest"
    reproducible: bool = False
    cut_from: Any = None  # for a reproducible band, the descriptor of the whole layer, whose bits it must give


class AxisWindow(NamedTuple):
    """How a layer slides along one axis. Window `w` reads `reach` inputs from `w * stride - padding[0]` on."""

    reach: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    mode: str = "zeros"  # a convolution's padding mode, or "lowest"
    outputs: int = 1  # of each window
    skipped: int = 0  # the outputs of the first windows that are cropped away

    def read_by(self, rows: range) -> range:
        start, last = (row * self.stride - self.padding[0] for row in (rows.start, rows.stop - 1))
        return range(start, last + self.reach)


class Operation(ABC):
    """The meaning of a descriptor. The descriptor itself is only the user's value: a frozen dataclass."""

    main_roles: ClassVar[tuple[str, ...]]  # the roles whose layouts `explain` shows
    why_fewer_passes: ClassVar[str]  # for the user who asks for a pass that is not in `passes`
    joins_gradients: ClassVar[bool] = False  # whether "bwdupd" is a problem of its own, which takes bwd's knobs
    layout_roles: ClassVar[tuple[str, ...]] = ("input", "output")  # the descriptor has a `<role>_layout` for each
    is_elementwise: ClassVar[bool] = False  # whether each result depends only on the elements at its own index
    prefers_planes: ClassVar[bool] = False  # whether a network should keep its operands channels-first

    def __init__(self, descriptor: Any) -> None:
        self.descriptor = descriptor
        self._roles: dict[Target, dict[str, Role]] = {}

    @property
    def batch(self) -> int:
        """The number of images that the layer's programs run on."""
        return self.descriptor.input_shape[0]  # type: ignore[no-any-return]

    @cached_property
    def ranges(self) -> list[SizeRange]:
        """The ranges of the sizes that are given at run time."""
        return ranges_in(self.descriptor)

    @property
    @abstractmethod
    def passes(self) -> tuple[str, ...]:
        """The passes that this layer can have."""

    def roles(self, target: Target) -> dict[str, Role]:
        """Every tensor that a pass reads or writes, by name."""
        if target not in self._roles:
            self._roles[target] = self.new_roles(target)
        return self._roles[target]

    @abstractmethod
    def new_roles(self, target: Target) -> dict[str, Role]: ...

    @abstractmethod
    def key(self) -> dict[str, Any]:
        """The layer's key in saved tuning. It is stored, so it must stay the same in every release."""

    @abstractmethod
    def problem(self, pass_name: str, options: PlanOptions) -> Any:
        """One pass, as a value that solvers take."""

    @property
    def has_float32_products(self) -> bool:
        """Whether a lower `precision` can change its plans."""
        return False

    def standard(self, pass_name: str, constant_filter: bool) -> Any:
        """The descriptor whose plan fixes this pass's sums, if they are to be reproducible.

        It is the same for any batch, unless the pass sums over images or its plans cannot differ in their sums.
        """
        return self.descriptor

    def cuts_sums_for_threads(self, pass_name: str) -> bool:
        """Whether the pass may need its sums in parts to keep many threads busy."""
        return True

    def local_axes(self, algorithm: str) -> list[int]:
        """The spatial axes along which a result must depend only on what it reads by definition."""
        return []

    # The rest answers the questions of a network, which fuses, differentiates, places and cuts layers of any kind.

    @property
    def post_ops(self) -> PostOps:
        return ()

    @property
    def tensor_scales(self) -> tuple[str, ...]:
        return ()

    @property
    def zero_points(self) -> tuple[str, ...]:
        return ()

    @property
    def updated_roles(self) -> tuple[str, ...]:
        """The roles that fwd both reads and overwrites."""
        return ()

    @property
    def standalone_options(self) -> list[str]:
        """The descriptor's options in use that a network decides for itself."""
        return []

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel depends only on the same input pixel."""
        return self.is_elementwise

    @property
    def pixel_roles(self) -> tuple[str, ...]:
        """The operands that have an element for each pixel, unless they are broadcast."""
        return ("input", "residual")

    def window(self, axis: int) -> AxisWindow | None:
        """What the outputs read along an axis. None if no one window describes all of them."""
        return AxisWindow() if self.is_elementwise or (self.is_pointwise and axis != 1) else None

    @property
    def row_window(self) -> AxisWindow | None:
        """The window along the first spatial axis, or None if the layer is never cut into bands of rows."""
        return None

    @abstractmethod
    def in_words(self) -> str:
        """A short description, such as "conv 3x3 64>128"."""

    def changed(self, **changes: Any) -> Any:
        """The descriptor with some other arguments. Each method below returns such a descriptor."""
        return dataclasses.replace(self.descriptor, **changes)

    def for_training(self, is_trained: bool) -> Any:
        """The same layer, which saves what bwd needs only if it is trained."""
        return self.descriptor

    def with_post_ops(self, post_ops: PostOps, residual_shape: tuple[int, ...] | None) -> Any:
        """The same layer with a longer chain of post-ops, which read a residual of this shape. None if it cannot be."""
        return None

    @abstractmethod
    def with_gradient_types(self, wanted: Mapping[str, Element], given: Element) -> Any:
        """The same layer, writing these roles' gradients in these types. `given` is the type of the output's."""

    def on_pixels(self, input_shape: tuple[int, ...], residual_shape: tuple[int, ...] | None) -> Any:
        """The same pointwise layer on another arrangement of pixels."""
        return self.changed(input_shape=input_shape, input_halo=0, output_halo=0)

    def on_row(self, shapes: Mapping[str, tuple[int, ...]]) -> Any:
        """The same elementwise layer on operands of these shapes, which have two axes."""
        return self.on_pixels(shapes["input"], shapes.get("residual"))

    def on_part(
        self, axis: int, shapes: Mapping[str, tuple[int, ...]], padding: tuple[int, int], **layouts: Layout
    ) -> Any:
        """The same layer on some of its windows along an axis. Its roles then have these shapes, and that padding."""
        return self.changed(input_shape=shapes["input"], **layouts)

    def _writable(self, element: Element) -> str:
        """The name of the nearest type that the layer can write. Only a float64 layer writes float64."""
        return "float32" if element == FLOAT64 and self.descriptor.dtype != "float64" else element.name


def with_entry(per_axis: tuple[Any, ...], axis: int, entry: Any) -> tuple[Any, ...]:
    """An argument that has an entry for each spatial axis, with that of `axis` changed. `axis` counts all axes."""
    return tuple(entry if each == axis else old for each, old in enumerate(per_axis, 2))


def extents_in_words(sizes: Sequence[int]) -> str:
    """Sizes joined as in "3x3"."""
    return "x".join(f"({size})" if " " in str(size) else str(size) for size in sizes)
