"""Cuts chains of layers whose activations would overflow L2 into bands. A thread takes a band through the chain."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import ceil_div, round_up
from convplan.codegen.ir.sizes import varies
from convplan.codegen.maths.postops import POST_OPS
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.layout import Layout, Rows
from convplan.network.building.nodes import Node
from convplan.network.scheduling.places import Block, Place
from convplan.network.scheduling.steps import NetworkStep
from convplan.problem.locality import is_one_sided
from convplan.problem.operation import AxisWindow
from convplan.solvers.cost.cpu import Costs

PRIVATE = "private"  # the memory that each thread has for a band's own activations
# Operations that take as long as it does to write a byte beyond L2 and read it back.
_OPERATIONS_PER_BYTE, _WITH_FAST_L3 = 20, 2
_HEAVY_POST_OP = 80  # operations that take as long as one such as SiLU
_LEAST_GAIN = 0.1  # the share of a chain's time that bands must save
_BANDS_PER_THREAD = 4  # so that the threads end together
_FEWEST_ROWS = 4  # a band is never cut thinner than this to balance the threads
_MOST_STEPS = 8  # of a chain
_MOST_PRODUCTS = 256  # per result, with several taps. Heavier layers gain more from Winograd than from bands


class BandPiece(NamedTuple):
    """One step's part of one band."""

    node: Node
    operands: dict[str, tuple[str, int]]  # by role: the chain's role or PRIVATE, and the offset from it
    is_local: bool  # whether the whole layer's padding made it so
    whole: Any  # that layer's descriptor


def in_bands(
    steps: Sequence[NetworkStep], touches: Counter[Block], target: CpuTarget, threads: int, reproducible: bool
) -> list[NetworkStep]:
    """Replace each chain that gains from bands by one step. `touches` counts each block's uses in all passes."""
    found, start = [], 0
    while start < len(steps):
        stop = start + 1
        while stop < min(len(steps), start + _MOST_STEPS) and _are_linked(steps[stop - 1], steps[stop], touches):
            if steps[stop].reads["input"].data_bytes <= threads * target.l2 // 4:
                break
            if reproducible and not all(map(_sums_alike_in_bands, steps[stop - 1 : stop + 1])):
                break
            stop += 1
        options = [_best_cut(steps[start:end], target, threads) for end in range(start + 2, stop + 1)]
        gain, chain = max(options, key=lambda option: option[0], default=(0, steps[start]))
        found.append(chain if gain > 0 else steps[start])
        start += len(found[-1].chain) or 1
    return found


def pieces(step: NetworkStep) -> tuple[list[list[BandPiece]], int]:
    """The pieces of each band of each image, and the bytes of PRIVATE memory."""
    chain, bands = step.chain, list(_bands(step.chain, step.band_count))
    offsets = [0]  # where each step's results lie in private memory
    for number, each in enumerate(chain[:-1]):
        most_rows = max(len(rows[number + 1]) for rows in bands)
        offsets.append(offsets[-1] + _row_bytes(each.writes["output"]) * most_rows)
        offsets[-1] = round_up(offsets[-1], CACHE_LINE)
    first_image = [[_piece(chain, number, rows, offsets) for number in range(len(chain))] for rows in bands]
    images = range(chain[0].reads["input"].form.shape[0])
    found = [[_of_image(piece, step, image) for piece in band] for image in images for band in first_image]
    return found, offsets[-1]


def _row_window(step: NetworkStep) -> AxisWindow | None:
    """The rows that the step's layer reads, or None if the step cannot be cut into bands."""
    node = step.node
    if node is None or step.writes.keys() != {"output"} or len(node.output.shape) < 3:
        return None
    if varies(*node.input.shape, *node.output.shape):
        return None
    if not all(place.form.side.axes[2].halo == 0 for role, place in step.places.items() if _has_rows(role)):
        return None
    conv = node.convolution
    if conv and math.prod(conv.filter_shape[2:]) > 1 and math.prod(conv.filter_shape[1:]) > _MOST_PRODUCTS:
        return None
    window = node.layer.row_window
    return window if window and max(window.padding) < window.reach else None


def _sums_alike_in_bands(step: NetworkStep) -> bool:
    """Whether a result's sum is the same wherever its band begins. Winograd tiles and running totals begin with it."""
    (node,) = step.nodes
    conv, shape = node.convolution, node.output.shape
    is_depthwise = (
        conv and conv.groups == conv.output_shape[1] == conv.input_shape[1] > 1 and node.algorithm != "winograd"
    )
    has_even_rows = not conv or (len(shape) > 3 and shape[-1] % 2 == 0)  # skipping zeros pairs the pixels
    return bool((node.layer.is_pointwise and has_even_rows) or is_depthwise)


def _are_linked(first: NetworkStep, second: NetworkStep, touches: Counter[Block]) -> bool:
    if not (_row_window(first) and _row_window(second)):
        return False
    place = first.writes["output"]
    # A convolution's residual must lie as its output does. In a private band, that needs the rows outermost.
    shares_layout = "residual" in first.reads and "residual" not in first.nodes[0].layer.layout_roles
    if shares_layout and _stride(place, 2) != _row_bytes(place):
        return False
    is_theirs_alone = place.block.is_temporary and place.is_whole_block and touches[place.block] == 2
    return is_theirs_alone and second.reads["input"] == place


def _best_cut(chain: Sequence[NetworkStep], target: CpuTarget, threads: int) -> tuple[float, NetworkStep]:
    """The time saved, in operations, by the fewest bands that stay in L2, and the step that runs them."""
    images, _, rows, *_ = chain[-1].writes["output"].form.shape
    between = sum(step.writes["output"].data_bytes for step in chain[:-1])
    weights = sum(step.reads["filter"].data_bytes for step in chain if "filter" in step.reads)
    room = Costs(target, threads).l2_room - weights
    if room < target.l2 // 4 or between < threads * target.l2 // 2:
        return 0, chain[0]
    to_share_out = min(ceil_div(_BANDS_PER_THREAD * threads, images), ceil_div(rows, _FEWEST_ROWS))
    count = max(ceil_div(between // images, room), to_share_out)
    count = round_up(count, threads // math.gcd(threads, images))
    if count > rows:
        return 0, chain[0]
    bands, whole, repeated = list(_bands(chain, count)), 0.0, 0.0
    for number, step in enumerate(chain):
        assert step.node
        operations = _operations(step.node)
        whole += operations
        repeated += operations * (sum(len(each[number + 1]) for each in bands) / step.node.output.shape[2] - 1)
    saved = between * _operations_per_byte(between, target, threads)
    reads = {_role(number, role): place for number, step in enumerate(chain) for role, place in step.reads.items()}
    for number in range(1, len(chain)):
        del reads[_role(number, "input")]
    writes = {_role(len(chain) - 1, "output"): chain[-1].writes["output"]}
    gain = saved - repeated - _LEAST_GAIN * (whole + saved)
    return gain, NetworkStep(None, reads, writes, chain=chain, band_count=count)


def _operations_per_byte(size: int, target: CpuTarget, threads: int) -> int:
    if not target.has_fast_l3:
        return _OPERATIONS_PER_BYTE
    sharing_memory = 1 if size <= target.l3 else threads
    return min(_WITH_FAST_L3 * sharing_memory, _OPERATIONS_PER_BYTE)


def _operations(node: Node) -> int:
    heavy = sum(not POST_OPS[name].light for name, *_ in node.post_ops)
    flops = node.convolution.flops if node.convolution else 0
    return flops + heavy * _HEAVY_POST_OP * math.prod(node.output.shape)


def _bands(chain: Sequence[NetworkStep], count: int) -> Iterator[list[range]]:
    """Each band's rows of the chain's input, followed by its rows of each step's output."""
    total = chain[-1].writes["output"].form.shape[2]
    for band in range(count):
        rows = [range(total * band // count, total * (band + 1) // count)]
        for step in reversed(chain):
            window = _row_window(step)
            assert window
            read = window.read_by(rows[0])
            rows.insert(0, range(max(read.start, 0), min(read.stop, step.reads["input"].form.shape[2])))
        yield rows


def _piece(chain: Sequence[NetworkStep], number: int, rows: Sequence[range], offsets: Sequence[int]) -> BandPiece:
    """One step's piece of one band of the first image."""
    step, read, written = chain[number], rows[number], rows[number + 1]
    node, window = step.node, _row_window(step)
    assert node and window
    operands = {role: (_role(number, role), 0) for role in step.places}
    shapes, layouts = {}, {}
    for role, place in step.places.items():
        if _has_rows(role):
            own = read if role == "input" else written
            _, channels, height, *others = place.form.shape
            layout: Layout = Rows(place.form.layout, height)
            operands[role] = _role(number, role), own.start * _stride(place, 2) if height > 1 else 0
            if operands[role][0] in _inner_roles(chain):
                layout, operands[role] = Layout(layout.tag), (PRIVATE, offsets[number - (role == "input")])
            if role in node.layer.layout_roles:
                layouts[f"{role}_layout"] = layout
            shapes[role] = (1, channels, min(height, len(own)), *others)
    reached = window.read_by(written)
    desc = node.layer.on_part(2, shapes, (read.start - reached.start, reached.stop - read.stop), **layouts)
    return BandPiece(replace(node, op=desc), operands, is_one_sided(window.padding), node.op)


def _role(number: int, role: str) -> str:
    """The chain's name for a role of one of its steps."""
    return f"{number} {role}"


def _inner_roles(chain: Sequence[NetworkStep]) -> set[str]:
    return {name for number in range(1, len(chain)) for name in (_role(number - 1, "output"), _role(number, "input"))}


def _of_image(piece: BandPiece, step: NetworkStep, image: int) -> BandPiece:
    operands, places = dict(piece.operands), step.places
    for role, (name, offset) in operands.items():
        if _has_rows(role) and name != PRIVATE and places[name].form.shape[0] > 1:
            operands[role] = name, offset + image * _stride(places[name], 0)
    return piece._replace(operands=operands)


def _has_rows(role: str) -> bool:
    return role in ("input", "output", "residual")


def _stride(place: Place, axis: int) -> int:
    return place.form.side.axes[axis].stride * place.form.side.element.size


def _row_bytes(place: Place) -> int:
    """The bytes in one row of one image."""
    return place.data_bytes // place.form.shape[0] // place.form.shape[2]
