"""The tensors that a convolution calls for: their shapes, types and layouts, and which passes use them."""

from __future__ import annotations

from convplan.codegen.targets import Target
from convplan.codegen.targets.atoms import atoms_for
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.elements import ELEMENTS, FLOAT32, FLOAT64, INT8, INT32, UINT8
from convplan.layouts.layout import FILTER, Layout, axis_letters, default_block
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import uses_residual
from convplan.problem.passes import PASSES
from convplan.problem.prologue import prologue_of
from convplan.problem.roles import PLAIN, Role, activation_layout, gpu_channels, total_element


def allowed_passes(desc: ConvDescriptor) -> tuple[str, ...]:
    is_fused = desc.post_ops or desc.scaled or prologue_of(desc)
    return ("fwd",) if is_fused or desc.tensor_scales or desc.zero_points else PASSES


def roles(desc: ConvDescriptor, target: Target) -> dict[str, Role]:
    data, weights, written = ELEMENTS[desc.dtype], ELEMENTS[desc.filter_dtype], ELEMENTS[desc.output_dtype]
    x = activation_layout(desc.input_layout, desc.input_shape, desc.input_halo, data, target)
    y = activation_layout(desc.output_layout, desc.output_shape, desc.output_halo, written, target)
    w = _filter_layout(desc, target)
    batch, channels = desc.output_shape[:2]
    found = {
        "input": Role(desc.input_shape, data, x, read_by=PASSES if desc.relu_mask else ("fwd", "upd")),
        "filter": Role(desc.filter_shape, weights, w, read_by=("fwd", "bwd")),
        "output": Role(desc.output_shape, written, y, written_by=("fwd",), may_replace=("residual",)),
        "grad_output": Role(desc.output_shape, data, y, read_by=("bwd", "upd")),
        "grad_input": Role(desc.input_shape, ELEMENTS[desc.grad_input_dtype], x, written_by=("bwd",)),
        "grad_filter": Role(desc.filter_shape, ELEMENTS[desc.grad_filter_dtype], w, written_by=("upd",)),
    }
    if desc.bias:
        found["bias"] = Role((channels,), ELEMENTS[desc.bias_dtype], PLAIN, read_by=("fwd",))
        found["grad_bias"] = Role((channels,), ELEMENTS[desc.bias_dtype], PLAIN, written_by=("upd",))
    real = FLOAT64 if data == FLOAT64 else FLOAT32
    if desc.scaled:
        found["scale"] = Role((channels,), real, PLAIN, read_by=("fwd",))
    if uses_residual(desc.post_ops):
        element = ELEMENTS[desc.residual_dtype or desc.output_dtype]
        found["residual"] = Role(desc.output_shape, element, y, read_by=("fwd",))
    for name in desc.tensor_scales:
        found[f"{name}_scale"] = Role((1,), real, PLAIN, read_by=("fwd",))
    for name in desc.zero_points:
        found[f"{name}_zero_point"] = Role((channels if name == "filter" else 1,), INT32, PLAIN, read_by=("fwd",))
    if prologue := prologue_of(desc):
        found |= prologue.roles(desc.dtype)
    if "batch" in desc.stats:
        found["batch_stats"] = Role((2, batch, channels), FLOAT64, PLAIN, written_by=("fwd",))
    if "max" in desc.stats:
        found["max_stats"] = Role((len(PASSES),), FLOAT32, PLAIN, written_by=PASSES)
    return found


def _filter_layout(desc: ConvDescriptor, target: Target) -> Layout:
    if isinstance(desc.filter_layout, Layout):
        return desc.filter_layout
    return _cpu_filter_layout(desc, target) if isinstance(target, CpuTarget) else _gpu_filter_layout(desc)


def _gpu_filter_layout(desc: ConvDescriptor) -> Layout:
    """PyTorch's channels-last layout, except that a depthwise filter has its groups innermost."""
    first, second, *kernel = desc.filter_shape
    element, taps = ELEMENTS[desc.filter_dtype], axis_letters(FILTER, len(kernel))[2:]
    if second == 1 and desc.groups > 1:
        return Layout(f"{taps}C{gpu_channels('K', first, element)}")
    return Layout(f"K{taps}{gpu_channels('C', second, element)}")


def _cpu_filter_layout(desc: ConvDescriptor, target: CpuTarget) -> Layout:
    """Output channels along the lanes, inside blocks of input channels, with the atom's pairs or quads innermost."""
    first, second = desc.filter_shape[:2]
    if desc.transposed and second > 1:
        inputs, input_letter = first // desc.groups, "k"
        outputs, output_letter = second, "c"
    else:
        inputs, input_letter = second, "c"
        outputs, output_letter = first, "k"
    # Filters of one type share a layout whatever their inputs' type, so take the deepest atom that could read this one.
    weights = ELEMENTS[desc.filter_dtype]
    partner = UINT8 if weights == INT8 else weights
    types = partner, weights, total_element(weights)
    atom = (atoms_for(target, *types, matrix=True) or atoms_for(target, *types))[0]
    depth = atom.depth if inputs > 1 else 1
    input_block = max(default_block(inputs, max(atom.rows * depth, 16)) // depth, 1)

    tag = axis_letters(FILTER, len(desc.filter_shape) - 2)
    tag += f"{input_block}{input_letter}{default_block(outputs)}{output_letter}"
    if depth > 1:
        tag += f"{depth}{input_letter}"
    return Layout(tag)
