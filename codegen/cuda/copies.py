"""A copy from one arrangement of a tensor to another, as a `Sweep` that reads and writes whole sectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from convplan.codegen.cuda.statements import Sweep
from convplan.codegen.ir.access import Guard, Step, Store, doubtful, whole
from convplan.codegen.ir.index import Index, ceil_div
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.views import View
from convplan.codegen.targets.gpu import lanes_for
from convplan.layouts.elements import Element
from convplan.layouts.layout import default_block

_SECTOR_BYTES = 32  # what memory reads or writes at least


def copy_sweep(
    read: View,
    written: View,
    element: Element,
    steps_at: Callable[[Sequence[Index]], tuple[Step, ...]] = lambda point: (),
    images: Index | None = None,
) -> Sweep:
    """The sweep that copies `read` to `written`. Unused lanes get zeros. `steps_at` gives each point's steps.

    A thread writes one vector, and its neighbours the rest of that sector. The threads after them step along the
    source's innermost axis, so that reads use whole sectors too. `images` takes the place of the size of the first
    axis, which must then be outermost in `written`.
    """
    along = _innermost(written, first=0 if images is None else 1)
    sizes = [written.capacity(i) if axis.block > 1 else axis.size for i, axis in enumerate(written.axes)]
    lane = whole("lane", default_block(typical(sizes[along]), lanes_for(read.element, written.element)))
    sector = default_block(typical(sizes[along]), _SECTOR_BYTES // written.element.size)
    pack = whole("pack", sector // lane.count.constant)
    spans = [whole(f"axis {i}", ceil_div(size, sector if i == along else 1)) for i, size in enumerate(sizes)]
    point = [span.variable for span in spans]
    point[along] = point[along] * sector + pack.variable * lane.count + lane.variable
    exists = [Guard(position, axis.size) for position, axis in zip(point, read.axes, strict=True)]
    if images is not None:
        spans[0] = whole("image", images)
        point[0] = spans[0].variable
        del exists[0]
    value = read.at(*point).guarded(*exists)
    place = written.at(*point).guarded(Guard(point[along], sizes[along]))
    steps = steps_at(point)
    store = Store(place, steps, doubtful(exists) if steps else ())
    spans.append(spans.pop(_innermost(read, first=0 if images is None else 1)))
    return Sweep([*spans, pack], value, store, element, lane=lane)


def _innermost(view: View, first: int) -> int:
    """The axis, from `first` on, that has the smallest stride. An axis of stride zero comes last."""
    strides = [abs(typical(axis.factors[-1][1])) or math.inf for axis in view.axes[first:]]
    return first + strides.index(min(strides))
