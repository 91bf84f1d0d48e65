"""What happens to a finished sum on its way to memory: scale, bias, post-ops, rounding and statistics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from convplan.codegen.ir.access import Access, Buffer, Guard, Range, Step, Store, doubtful, whole
from convplan.codegen.ir.index import Index, Int, index, ravel
from convplan.codegen.ir.program import FIRST_IMAGE, IMAGES, ITEM, THREAD, Program, Stage
from convplan.codegen.ir.sizes import size_of
from convplan.codegen.ir.statements import Map
from convplan.codegen.ir.views import packed
from convplan.codegen.maths.postops import POST_OPS
from convplan.layouts.elements import FLOAT32, FLOAT64, INT32, Element

_ONE_PART = whole("part", 1)
_PEAK_LANES = 32  # for each thread: enough for the widest vector, and to share no cache line with another thread


@dataclass(frozen=True)
class Epilogue:
    total: Element  # the type of the sums
    accumulates: bool = False
    bias: Buffer | None = None
    scale: Buffer | None = None
    zero_point: Buffer | None = None
    output_scale: Buffer | None = None  # divides the result, after the post-ops
    residual: Buffer | None = None  # laid out as the result
    residual_scale: Buffer | None = None
    residual_zero_point: Buffer | None = None
    relu_input: Buffer | None = None  # laid out as the result, which is zero where this is at most zero
    post_ops: tuple[tuple[Any, ...], ...] = ()
    batch_stats: Buffer | None = None
    max_stats: Access | None = None  # this pass's entry
    shape: tuple[int, ...] = (0, 0)  # images and channels, for the statistics
    threads: int = 1

    @property
    def is_per_channel(self) -> bool:
        return bool(self.bias or self.scale or self.batch_stats)

    @property
    def only_rounds(self) -> bool:
        return self == Epilogue(self.total, shape=self.shape, threads=self.threads)

    def store(self, to: Access, exists: Guard, channel: Int = 0, image: Int = 0, parts: Range = _ONE_PART) -> Store:
        """Finish the sum for `to`. Lanes where `exists` fails are past the last channel.

        Batch statistics are kept by channel, image and part, so work items must differ in one of those.
        """
        written = to.buffer.element
        zero_point, output_scale = _single(self.zero_point), _single(self.output_scale)
        steps = self._linear_steps(to, channel, exists)
        for name, *numbers in self.post_ops:
            if self.residual and POST_OPS[name].uses_residual:
                steps.append(self._residual_step(name, to._replace(buffer=self.residual), written))
            else:
                steps.append(Step(name, numbers=tuple(numbers)))
        if self.relu_input:
            steps.append(Step("mask", to._replace(buffer=self.relu_input)))
        if self.batch_stats:
            for moment, name in enumerate(("sum", "sum_of_squares")):
                steps.append(Step(name, self._moments(parts, moment, FIRST_IMAGE + image, channel).guarded(exists)))
        if output_scale:
            steps.append(Step("div", output_scale))
        if zero_point:
            steps.append(Step("round"))
            if written == INT32:
                steps.append(Step("cast", element=FLOAT64))
            steps.append(Step("add", zero_point))
        if self.max_stats:
            steps.append(Step("cast", element=written))
            steps.append(Step("magnitude", Access(self._peaks, THREAD * _PEAK_LANES)))
        live = () if exists in to.guards else doubtful([exists])
        return Store(to, tuple(steps), live)

    def _residual_step(self, name: str, residual: Access, written: Element) -> Step:
        """A residual of the result's type shares its scale and zero point, unless it has either of its own."""
        zero_point, scale = self.residual_zero_point, self.residual_scale
        if residual.buffer.element == written and not (zero_point or scale):
            zero_point, scale = self.zero_point, self.output_scale
        return Step(name, residual, _single(zero_point), scale=_single(scale))

    def _linear_steps(self, to: Access, channel: Int, exists: Guard) -> list[Step]:
        """The steps before the post-ops: the scale, the bias, and the old result if the pass accumulates."""

        def per_channel(buffer: Buffer) -> Access:
            return Access(buffer, index(channel)).guarded(exists)

        in_integers = to.buffer.element == INT32 and not (self.scale or self.output_scale)
        float_bias = self.bias if self.bias and self.bias.element != INT32 else None
        add_old_result = Step("add", to, _single(self.zero_point), scale=_single(self.output_scale))

        # These are part of the integer sum, so they are exact and wrap as it does.
        steps = []
        if self.bias and not float_bias:
            steps.append(Step("add", per_channel(self.bias)))
        if self.accumulates and in_integers:
            steps.append(add_old_result)

        if not in_integers or self.zero_point or self.post_ops or float_bias:
            # float64 holds every int32, so unscaled results stay exact.
            steps.append(Step("cast", element=FLOAT64 if in_integers or self.total == FLOAT64 else FLOAT32))
        if self.scale:
            steps.append(Step("mul", per_channel(self.scale)))
        if float_bias:
            steps.append(Step("add", per_channel(float_bias)))
        if self.accumulates and not in_integers:
            steps.append(add_old_result)
        return steps

    def around(self, program: Program, parts: int = 1) -> Program:
        """Wrap `program` in the stages that clear the partial statistics and combine them."""
        if self.batch_stats:
            part = whole("part", parts)
            moment = whole("moment", 2)
            channel = whole("channel", self.shape[1])
            slot = self._moments(part, moment.variable, ITEM, channel.variable)
            result = Access(self.batch_stats, ravel([moment.variable, ITEM, channel.variable], [2, *self.shape]))
            program = program.around(
                [Stage("clear_moments", IMAGES, [Map([part, moment, channel], None, Store(slot), FLOAT64)], "start")],
                [Stage("moments", IMAGES, [Map([moment, channel], slot, Store(result), FLOAT64, [part])], "end")],
            )
        if self.max_stats:
            lane = whole("lane", self._peaks.size)
            slot = packed("peaks", FLOAT32, "shared", [lane])
            combine = Map([whole("entry", 1)], slot, Store(self.max_stats), FLOAT32, [lane], "max")
            program = program.around(
                [Stage("clear_peaks", 1, [Map([lane], None, Store(slot), FLOAT32)], "start")],
                [Stage("peak", 1, [combine], "end")],
            )
        return program

    @property
    def _peaks(self) -> Buffer:
        return Buffer("peaks", FLOAT32, "shared", self.threads * _PEAK_LANES)

    def _moments(self, parts: Range, moment: Int, image: Index, channel: Int) -> Access:
        images, channels = self.shape
        buffer = Buffer("moments", FLOAT64, "shared", images * size_of(parts.count) * 2 * channels)
        return Access(buffer, ravel([image, parts.variable, moment, channel], [images, parts.count, 2, channels]))


def _single(buffer: Buffer | None) -> Access | None:
    return Access(buffer, index(0)) if buffer else None
