"""A role is one tensor of a layer, such as its input. Every kind of layer lays out its activations alike."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from convplan.codegen.ir.sizes import Sizes, varies
from convplan.codegen.targets import Target
from convplan.codegen.targets.gpu import GpuTarget, lanes_for
from convplan.layouts.elements import FLOAT32, FLOAT64, INT32, Element
from convplan.layouts.layout import ACTIVATION, Arrangement, Layout, arrange, axis_letters, default_block

PLAIN = Layout("channels_first")


class Role(NamedTuple):
    shape: tuple[int, ...]
    element: Element
    layout: Layout
    read_by: tuple[str, ...] = ()  # passes
    written_by: tuple[str, ...] = ()
    may_replace: tuple[str, ...] = ()  # roles whose very memory this one may be written to

    @property
    def arrangement(self) -> Arrangement:
        return arrange(self.layout, self.shape)

    def lies_as(self, other: Role) -> bool:
        """Whether each element takes the same bytes in both."""
        ours, theirs = ((each.shape, each.element.size, each.arrangement.addressing) for each in (self, other))
        return ours == theirs

    def is_used_by(self, pass_name: str) -> bool:
        return pass_name in self.read_by or pass_name in self.written_by


def roles_at(roles: Mapping[str, Role], sizes: Sizes) -> dict[str, Role]:
    return {
        name: role._replace(shape=sizes.all_of(role.shape)) if varies(*role.shape) else role
        for name, role in roles.items()
    }


def total_element(element: Element) -> Element:
    """The accumulator's type for sums of `element`."""
    if not element.is_float:
        return INT32
    return FLOAT64 if element == FLOAT64 else FLOAT32


def widest(elements: Iterable[Element]) -> Element:
    """A type that holds the values of all these types. Of two narrow floats, neither need hold the other's."""
    found = set(elements)
    if len(found) == 1:
        return found.pop()
    return FLOAT64 if FLOAT64 in found else FLOAT32


def activation_layout(
    given: Layout | str, shape: tuple[int, ...], halo: tuple[int, ...], element: Element, target: Target
) -> Layout:
    """The layout `given`, or the one that "auto" stands for on this target."""
    if isinstance(given, Layout):
        return given
    if isinstance(target, GpuTarget):
        spatial = axis_letters(ACTIVATION, len(shape) - 2)[2:]
        return Layout(f"N{spatial}{gpu_channels('C', shape[1], element)}", halo)
    return blocked_layout(shape, halo)


def blocked_layout(shape: tuple[int, ...], halo: int | tuple[int, ...] = 0) -> Layout:
    """The "auto" layout of an activation on a CPU. A block of float32 fills one cache line, and whole vectors."""
    return Layout(f"{axis_letters(ACTIVATION, len(shape) - 2)}{default_block(shape[1])}c", halo)


def gpu_channels(letter: str, channels: int, element: Element) -> str:
    """The end of a tag that has these channels innermost, padded to whole accesses."""
    block = default_block(channels, lanes_for(element))
    return letter if channels % block == 0 else f"{letter}{block}{letter.lower()}"
