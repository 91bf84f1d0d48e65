"""What is known of a tensor from its shape, type and layout."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from convplan.codegen.ir.sizes import may_be
from convplan.layouts.elements import Element
from convplan.layouts.errors import DescriptorError
from convplan.layouts.layout import Arrangement, Layout, arrange, merged, resolve
from convplan.memory.sides import Side


class Form(NamedTuple):
    """Everything about a tensor except its memory."""

    shape: tuple[int, ...]
    layout: Layout
    arrangement: Arrangement
    side: Side
    has_halo: bool

    @property
    def strides(self) -> tuple[int, ...] | None:
        """Each logical axis's stride in elements, or None if one has several, as channels in several blocks do."""
        factors = [merged(axis.factors) or axis.factors[-1:] for axis in self.side.axes]
        return None if any(len(each) > 1 for each in factors) else tuple(stride for ((_, stride),) in factors)

    @property
    def alone(self) -> Form:
        """The form that this tensor would have if it were not a slice of another."""
        return form_of(self.shape, self.side.element, Layout(self.layout.tag, self.layout.halo))

    @property
    def whole(self) -> Form:
        """The form of the tensor that this one is a slice of."""
        batch, channels, *pixels = self.shape
        return form_of((batch, self.layout.within or channels, *pixels), self.side.element, self.alone.layout)


@functools.lru_cache(maxsize=1024)  # without the cache, a small conversion would spend most of its time here
def form_of(shape: tuple[int, ...], kind: Element, layout: Layout | str) -> Form:
    layout = resolve(layout if isinstance(layout, Layout) else Layout(layout), shape)
    arrangement = arrange(layout, shape)
    if may_be(math.prod(size or 1 for size in arrangement.physical_shape) * kind.size > 2**62):
        raise DescriptorError(f"no memory holds shape {shape} in {layout!r}; use a smaller shape or halo")
    has_halo = any(axis.halo for axis in arrangement.axes)
    return Form(shape, layout, arrangement, Side(kind, arrangement.axes), has_halo)
