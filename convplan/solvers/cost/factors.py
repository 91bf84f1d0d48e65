"""The fitted numbers in the estimates of a CPU's convolutions. `convplan calibrate` fits them to a machine.

What a processor's manual says, such as its ports and caches, is in its `CpuTarget` instead.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TypeAlias

# The units of the factors.
Cycles: TypeAlias = float  # of one core
Times: TypeAlias = float  # multiplies a count of cycles or of bytes
Slowdown: TypeAlias = float  # the share by which a loop takes longer
Share: TypeAlias = float  # from 0 to 1
Pixels: TypeAlias = float  # a delay, given as the number of pixels that could be moved in that time


@dataclass(frozen=True)
class Factors:
    # Threads, and how the terms of an estimate add up.
    exposed: Share = 0.4  # the part of the shorter of arithmetic and traffic that the longer does not hide
    item: Cycles = 120  # to take a work item
    straggling: Share = 0.12  # the part of an item by which two threads end apart, on average
    stage: Cycles = 2000  # lost by each of two threads to one more stage

    # Register tiles.
    products: Times = 1  # the multiply-adds of a tile, over their time at the peak
    loading: Times = 1  # its loads, likewise
    latency: Times = 1.1  # a step of a small tile, over the latency of its instruction
    spilled_row: Slowdown = 0.3  # for each row that does not fit the registers
    load: Cycles = 0.03  # for each load of a step
    vector_load: Cycles = 0.05  # extra for loading a whole vector, which comes from a further cache
    tile: Cycles = 4  # to start a tile
    row: Cycles = 1  # to finish a row of a tile
    row_vector: Cycles = 0.9  # to finish each vector of that row
    call: Cycles = 25  # to start a Contract
    row_table: Cycles = 2.4  # for each row that a Contract looks up in a table
    tall_table: Slowdown = 0.05  # for each such row whose address leaves the loop's counters no register
    one_vector: Slowdown = 0.3  # of a tile one vector wide, which has a load for each product
    slow_l2: Slowdown = 0.13  # for each vector and row, where L2 cannot keep a tile fed

    # Operands that are read where they lie.
    long_stride: Slowdown = 0.15  # steps of several cache lines defeat prefetching
    conflicting_stride: Slowdown = 0.4  # steps that are multiples of 1 KiB use few of L1's sets
    group_conflicts: Slowdown = 0.4  # more across groups, if all pixels fall in one set
    masked: Slowdown = 0.5  # vectors that need a mask
    gathered: Slowdown = 5  # vectors that are loaded lane by lane
    converted_vector: Slowdown = 0.15  # vectors of another type than the instruction's
    converted_element: Slowdown = 1  # single elements of another type than the instruction's

    # Copies and caches.
    straight_copy: Cycles = 3.2  # for each vector
    transposed_copy: Cycles = 0.6  # for each element
    scattered_copy: Cycles = 2  # for each element
    from_l3: Times = 1  # traffic with L3, over its time at the target's bandwidth
    from_memory: Times = 1  # traffic with memory, likewise
    cold_byte: Cycles = 0.25  # for each byte of a filter that a network's other layers have pushed out to memory
    l3_room: Share = 0.5  # the part of L3 that a layer can count on
    overflow_start: Times = 1.5  # a working set begins to leave L2 at this multiple of the room there
    overflow_end: Times = 1  # all of it leaves once it is larger by this further multiple
    part_lines: Times = 1.5  # traffic that takes only part of each cache line
    group_run: Times = 0.3  # further traffic across groups, where only one line of each pixel is taken at a time
    shared_lines: Times = 1.3  # traffic of tiles that end within a line
    written: Times = 1.7  # traffic of a result, whose lines are fetched first
    streamed: Times = 0.55  # traffic of a result that bypasses the caches
    streamed_part_lines: Times = 3  # the same, if its tiles end within a line
    added_part: Times = 2  # traffic of each partial result
    added_total: Times = 1.5  # traffic of their sum
    crowding: Slowdown = 0.005  # for each L2's worth of scratch, which pushes other data out of L3

    # gather
    gather_run: Pixels = 4  # until the hardware starts to prefetch a block of the source
    gather_result_run: Pixels = 4  # the same for the result
    gather_piece: Cycles = 6  # to find what an item has of each piece, even if that is nothing
    gather_packed_per_item: Times = 0.5  # the traffic of a filter that each item waits for
    gather_packed_once: Times = 2.5  # the traffic to pack a filter
    gather_inner_loop: Times = 0.2  # steps, to start the loop over a block of channels
    gather_tap_loop: Cycles = 2  # for each tile and tap, with no loop inside to hide them
    gather_l2_misses: Slowdown = 0.03  # when L2 is just full
    gather_strided: Slowdown = 0.03  # a stride leaves half of L1's sets unused
    gather_irregular_source: Slowdown = 1  # the source's channels lie at uneven strides
    gather_irregular_filter: Slowdown = 0.3  # the filter's do
    gather_guarded_source: Slowdown = 0.7  # the source's padding is neither packed nor skipped
    gather_split_groups: Slowdown = 0.3  # tiles across groups that end within a cache line
    gather_group_streams: Slowdown = 0.03  # for each further block of channels that such a tile reads
    gather_sum_rows: Slowdown = 0.1  # with lanes along the sum, unless the rows lie in one line
    gather_sum_l1_misses: Slowdown = 0.05  # with lanes along the sum, for each L1's worth under a line
    gather_masked_source: Slowdown = 2  # a masked or gathered source, with lanes across groups
    gather_converted_source: Slowdown = 0.2  # a source of another type that is loaded as vectors
    gather_line_products: Times = 1.4  # a tile within an image row, over its time at the peak
    gather_line_terms: Times = 1000  # the terms of a sum at which it loses half of that overlap with the next
    gather_line_backward: Times = 0.05  # traffic that it waits for in bwd, for each further row that it reads in place
    gather_line_ends: Times = 1 / 3  # such a tile's start and finish, which the next may hide
    gather_across_lanes: Cycles = 2  # to add up the lanes of a sum

    # correlate
    correlate_run: Pixels = 56  # until the hardware starts to prefetch a run of an activation
    correlate_strided_run: Pixels = 24  # likewise for a strided depthwise layer
    correlate_strided_wait: Times = 1.2  # that layer's traffic, if a block does not fit L1
    correlate_fetched_ahead: Times = 0.8  # traffic that the kernel prefetches itself
    correlate_refetch: Times = 0.12  # traffic of narrow columns that share cache lines
    correlate_ends: Times = 3  # the start and finish of a tile, which adds to earlier sums
    correlate_group_ends: Times = 1.15  # the same, with lanes across groups
    correlate_piece: Times = 0.28  # another start and finish, for each piece
    correlate_piece_table: Times = 1.4  # a step, if several tiles take their rows piece by piece
    correlate_empty_piece: Cycles = 5  # to find what a block has of each piece, even if that is nothing
    correlate_lone_tap: Times = 1.2  # a step across groups, if the tile does not hold all taps
    correlate_group_table: Slowdown = 0.05  # like `tall_table`, with lanes across groups
    correlate_group_streams: Slowdown = 0.02  # for each further block of channels that such a tile reads
    correlate_one_column: Times = 1.5  # the length of a run across groups, if an item has one column
    correlate_line: Times = 1.3  # steps, to start the loop over an image row
    correlate_l1_misses: Slowdown = 0.05  # if a block does not fit L1
    correlate_wide_tile: Slowdown = 0.03  # extra in that case, for each vector per row
    correlate_strided: Slowdown = 0.05  # the wide tensor is read in place at a stride
    correlate_strided_lanes: Slowdown = 0.05  # more, if the vectors come from the strided tensor
    correlate_reread: Slowdown = 0.07  # for each L1's worth that a depthwise tile reads again
    correlate_reread_parts: Times = 1.25  # a step, if what it reads again is only part of each line

    # Lanes along pixels.
    pixel_line: Cycles = 30  # to pack the two masked ends of an image row
    pixel_product: Cycles = 0.5  # for each product, apart from its load
    pixel_shuffled: Times = 3  # a product whose lanes are shuffled together
    pixel_l1_misses: Slowdown = 0.2  # if a block does not stay in L1
    pixel_finish: Cycles = 4  # for each vector of results
    pixel_masked_finish: Cycles = 3  # more, if the last one is masked
    pixel_scattered_finish: Cycles = 2.5  # for each lane that is stored alone
    pixel_written: Times = 1.5  # traffic of the result
    pixel_filter_product: Cycles = 0.9  # in upd, where each loads a vector
    pixel_filter_finish: Cycles = 20  # to add up the lanes of one tap
    plane_run: Times = 1  # cache lines, until the hardware starts to prefetch a strip
    plane_l1_misses: Slowdown = 0.1  # for each vector and row, if a strip does not fit L1

    # Winograd. A transform takes its cycles for each unit of work on a vector, and more for whole cache lines.
    inputs_transform: Cycles = 1.8
    outputs_transform: Cycles = 2.9
    taps_transform: Cycles = 1.3
    inputs_line_transform: Cycles = 2.4
    outputs_line_transform: Cycles = 3.6
    taps_line_transform: Cycles = 2.6
    transform_start: Cycles = 5
    transform_point: Cycles = 0.45  # to store a point
    transform_l1_misses: Cycles = 0.6  # more, for each L1's worth of points
    transform_l2_misses: Slowdown = 0.05  # for each L2's worth of a work item's buffers
    transform_lane: Cycles = 1  # for each lane that is moved alone; half of that for a tap
    transform_lone_lane: Times = 1.5  # a transform of a single channel
    winograd_store_wait: Cycles = 0.01  # for each sum of a tile, times the sums that are stored in one burst
    winograd_tall_tile: Slowdown = 0.003  # of a step of fwd or bwd, for each row of a tile beyond the first
    winograd_screen: Cycles = 30  # to find that a tile is safe
    winograd_overlap: Times = 1.7  # traffic of the pixels that tiles share
    winograd_activations: Times = 0.9  # traffic that the transforms wait for
    winograd_written: Times = 1.5  # traffic of the result
    winograd_inner_loop: Times = 0.3  # steps, to start the loop over a block of channels
    winograd_l1_misses: Slowdown = 0.02  # for each L1's worth of a panel
    winograd_first_touch: Cycles = 0.2  # for each vector of a panel, which comes from L2
    winograd_sliced: Times = 1.1  # a transform of taps, slice by slice
    winograd_panel_misses: Slowdown = 0.1  # the same, for each L2's worth of it that an item keeps
    winograd_filter_once: Times = 2  # traffic of a transformed filter that one core writes for all
    winograd_cold_scratch: Share = 1  # the part of a filter, transformed in each run, that goes to memory
    winograd_panel_wait: Times = 0.3  # traffic of a shared filter, without prefetching
    winograd_filter_per_item: Times = 1.9  # traffic of a filter that each item transforms
    winograd_shared_read: Times = 2.5  # traffic of inputs that another core has transformed
    winograd_shared_written: Times = 2.3  # traffic of writing those inputs
    winograd_passed: Times = 3  # traffic of the points that pass from one stage to the next
    winograd_overflow: Times = 0.3  # traffic of buffers that do not stay in L2
    winograd_gradient_read: Times = 1.3  # in upd: traffic of the narrow tensor
    winograd_gradient_taps: Times = 1  # a transform of taps, which adds to the gradient
    winograd_gradient_outputs: Times = 1  # a transform of outputs
    winograd_gradient_products: Times = 1  # a step of the sums
    winograd_gradient_row: Cycles = 2  # to start each row of sums
    winograd_gradient_l1_misses: Slowdown = 0.05  # of a transform of taps, for each L1's worth of sums
    winograd_sums_overflow: Times = 1.5  # traffic of sums that do not stay in L2
    winograd_column_overflow: Slowdown = 0.08  # if not even one column stays in L2
    winograd_inputs_overflow: Times = 0.35  # traffic of transformed inputs that do not stay in L2

    # Skipping zeros.
    mark: Cycles = 1.8  # for each vector of the input
    mark_for_upd: Times = 1.3  # marking across pixels, over the time of `mark`
    skip_alone: Times = 1.2  # a step of one row, over its time at the peak
    skip_shared: Times = 1.15  # a step of two rows, likewise
    skip_overlapping: Times = 0.89  # a step, where one of a pair's loops hides the start of the next
    skip_branch: Cycles = 7  # the branch miss at a row's end, less what its last products hide
    skip_branch_on_shared_ports: Cycles = 16
    skip_on_shared_ports: Times = 1.45  # a step, where finding it competes with the products for ports
    skip_l1_misses: Slowdown = 1.5  # for each L1's worth by which a panel is too large
    skip_vector: Cycles = 1.5  # to start and finish one vector of a row
    skip_first_touch: Cycles = 0.75  # for each vector of a panel, which comes from L2
    skip_in_place: Slowdown = 0.04  # of a panel that is not packed
    survivor_sum: Cycles = 4  # to add a vector's lanes and store them, beside the next dot product

    # Scaling float32 to 16-bit integers.
    word_row: Cycles = 12  # to find a row's norm from its lanes
    word_row_vector: Cycles = 2.5  # for each vector of that row
    word_column_vector: Cycles = 2.5  # for each vector, where the sums run down the lanes
    word_filter_traffic: Times = 5.5  # the bytes that scaling a filter moves, over its own
    word_sum: Cycles = 1.5  # to turn a vector of integer sums into floats
    word_stacked_sum: Cycles = 1.5  # more, where several are added up on the stack

    # AMX.
    amx_configure: Cycles = 300  # to shape the tiles and release them, in each work item
    amx_load: Cycles = 20  # for a tile, much of which comes from L2
    amx_row: Cycles = 4  # to finish a row
    amx_row_vector: Cycles = 2  # to finish each vector of that row
    amx_pixel: Cycles = 2  # in upd, to find a pixel along each axis


# Layers are timed alone, so their filters are never cold.
FITTED = tuple(field.name for field in fields(Factors) if field.name != "cold_byte")


def limits(name: str) -> tuple[float, float]:
    """The least and the most that a factor may be."""
    return 1e-4, 1.0 if Factors.__annotations__[name] == "Share" else 1e6
