"""The tensors that a descriptor calls for: their shapes, types and layouts, and which passes use them."""

from __future__ import annotations

from typing import NamedTuple

from convplan.codegen.atoms import atoms_for
from convplan.codegen.cpu.target import Target
from convplan.codegen.cuda.statements import lanes_for
from convplan.codegen.cuda.target import GpuTarget
from convplan.codegen.postops import POST_OPS
from convplan.layouts.elements import ELEMENTS, FLOAT32, FLOAT64, INT8, INT32, UINT8, Element
from convplan.layouts.layout import ACTIVATION, FILTER, Arrangement, Layout, arrange, axis_letters, default_block
from convplan.problem.conv_descriptor import PASSES, ConvDescriptor

PLAIN = Layout("channels_first")


class Role(NamedTuple):
    shape: tuple[int, ...]
    element: Element
    layout: Layout
    read_by: tuple[str, ...] = ()
    written_by: tuple[str, ...] = ()

    @property
    def arrangement(self) -> Arrangement:
        return arrange(self.layout, self.shape)


def allowed_passes(desc: ConvDescriptor) -> tuple[str, ...]:
    return ("fwd",) if desc.post_ops or desc.scaled or desc.zero_points else PASSES


def total_element(element: Element) -> Element:
    """The type that sums of `element` are kept in."""
    return FLOAT64 if element == FLOAT64 else FLOAT32 if element.is_float else INT32


def roles(desc: ConvDescriptor, target: Target) -> dict[str, Role]:
    data, weights, written = (ELEMENTS[name] for name in (desc.dtype, desc.filter_dtype, desc.output_dtype))
    x = _chosen(desc.input_layout, _activation_layout(desc.input_shape, desc.input_halo, data, target))
    y = _chosen(desc.output_layout, _activation_layout(desc.output_shape, desc.output_halo, written, target))
    w = _chosen(
        desc.filter_layout, _gpu_filter_layout(desc) if isinstance(target, GpuTarget) else _filter_layout(desc, target)
    )
    batch, channels = desc.output_shape[:2]
    found = {
        "input": Role(desc.input_shape, data, x, ("fwd", "upd")),
        "filter": Role(desc.filter_shape, weights, w, ("fwd", "bwd")),
        "output": Role(desc.output_shape, written, y, written_by=("fwd",)),
        "grad_output": Role(desc.output_shape, data, y, ("bwd", "upd")),
        "grad_input": Role(desc.input_shape, ELEMENTS[desc.grad_input_dtype], x, written_by=("bwd",)),
        "grad_filter": Role(desc.filter_shape, ELEMENTS[desc.grad_filter_dtype], w, written_by=("upd",)),
    }
    if desc.bias:
        found["bias"] = Role((channels,), ELEMENTS[desc.bias_dtype], PLAIN, ("fwd",))
        found["grad_bias"] = Role((channels,), ELEMENTS[desc.bias_dtype], PLAIN, written_by=("upd",))
    if desc.scaled:
        found["scale"] = Role((channels,), FLOAT64 if data == FLOAT64 else FLOAT32, PLAIN, ("fwd",))
    if any(POST_OPS[name].uses_residual for name, *_ in desc.post_ops):
        found["residual"] = Role(desc.output_shape, written, y, ("fwd",))
    for name in desc.zero_points:
        found[f"{name}_zero_point"] = Role((channels if name == "filter" else 1,), INT32, PLAIN, ("fwd",))
    if "batch" in desc.stats:
        found["batch_stats"] = Role((2, batch, channels), FLOAT64, PLAIN, written_by=("fwd",))
    if "max" in desc.stats:
        found["max_stats"] = Role((len(PASSES),), FLOAT32, PLAIN, written_by=PASSES)
    return found


def blocked_layout(shape: tuple[int, ...], halo: int | tuple[int, ...] = 0) -> Layout:
    """What "auto" gives an activation: a block of float32 fills one cache line and whole vectors of any width."""
    return Layout(f"{axis_letters(ACTIVATION, len(shape) - 2)}{default_block(shape[1])}c", halo)


def _activation_layout(shape: tuple[int, ...], halo: tuple[int, ...], kind: Element, target: Target) -> Layout:
    if not isinstance(target, GpuTarget):
        return blocked_layout(shape, halo)
    return Layout(f"N{axis_letters(ACTIVATION, len(shape) - 2)[2:]}{_gpu_channels('C', shape[1], kind)}", halo)


def _gpu_filter_layout(desc: ConvDescriptor) -> Layout:
    """As PyTorch's channels-last, except that a depthwise filter has its groups innermost."""
    (first, second, *kernel), kind = desc.filter_shape, ELEMENTS[desc.filter_dtype]
    taps = axis_letters(FILTER, len(kernel))[2:]
    if second == 1 and desc.groups > 1:
        return Layout(f"{taps}C{_gpu_channels('K', first, kind)}")
    return Layout(f"K{taps}{_gpu_channels('C', second, kind)}")


def _gpu_channels(letter: str, channels: int, kind: Element) -> str:
    """Innermost, and padded to whole accesses."""
    block = default_block(channels, lanes_for(kind))
    return letter + f"{block}{letter.lower()}" * (channels % block > 0)


def _filter_layout(desc: ConvDescriptor, target: Target) -> Layout:
    """Output channels along the lanes, inside blocks of input channels, with the atom's pairs or quads innermost."""
    first, second = desc.filter_shape[:2]
    letters = axis_letters(FILTER, len(desc.filter_shape) - 2)
    if desc.transposed and second > 1:
        summed, along, inputs, outputs = "k", "c", first // desc.groups, second
    else:
        summed, along, inputs, outputs = "c", "k", second, first
    # Filters of one type share a layout whatever their inputs' type, so take the deepest atom that could read this one.
    weights = ELEMENTS[desc.filter_dtype]
    partner = UINT8 if weights == INT8 else weights
    types = partner, weights, total_element(weights)
    atom = (atoms_for(target, *types, matrix=True) or atoms_for(target, *types))[0]
    depth = atom.depth if inputs > 1 else 1
    inner = max(default_block(inputs, max(atom.rows * depth, 16)) // depth, 1)
    return Layout(f"{letters}{inner}{summed}{default_block(outputs)}{along}{f'{depth}{summed}' if depth > 1 else ''}")


def _chosen(given: Layout | str, automatic: Layout) -> Layout:
    return given if isinstance(given, Layout) else automatic
