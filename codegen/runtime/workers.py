"""The IR of the thread runtime: how threads share a job's items.

A job never waits for a thread, only for items that some thread has begun. Any subset of its threads can therefore
finish it, so a worker that is asleep, busy with another job or lost in a fork costs speed and nothing else.
"""

from __future__ import annotations

from typing import NamedTuple

from convplan.codegen.cpu.builder import LlvmFunction, LlvmModule, LlvmValue
from convplan.codegen.runtime.atomics import YIELDS, add_to, peek, raise_to, spin, word_at
from convplan.codegen.runtime.mailboxes import emit_pool
from convplan.codegen.runtime.tables import emit_lay_out, emit_write_steps
from convplan.codegen.runtime.words import emit_evaluate
from convplan.codegen.targets.cpu import CpuTarget

# Positions of 64-bit words. A job is this header, and a step has the fields of `JobStep`.
JOB_STEP_COUNT, JOB_THREADS, JOB_STEPS, JOB_COUNTERS, JOB_COUNTER_COUNT, JOB_EPOCH = range(6)
JOB_FLUSHES, JOB_FLOAT_MODE, JOB_WHO = range(6, 9)
# For `enter`: where each thread counts its calls, the runs that all threads have left, and how many have left this one.
JOB_CALLS, JOB_RUNS, JOB_LEFT = range(9, 12)
JOB_TABLED_RUN, JOB_WORDS = range(12, 14)  # the address of one, or zero
STEP_WORDS = 6
# Each step has counters of the items finished, of the tickets drawn, and of the items taken from each thread's share.
# Nothing clears them between runs. A run counts from its epoch, which is above whatever an earlier run has left.
_FINISHED, _TICKETS, SHARED_COUNTERS = range(3)
COUNTER_WORDS = 16  # two cache lines, because hardware prefetches them in pairs
EPOCH_STEP, LAST_EPOCH = 1 << 40, 1 << 62
# The arguments of `turns`: each item's first turn, the turns, the slots, and from there on the bases of the slots.
TURNS_STARTS, TURNS_TURNS, TURNS_SLOTS, TURNS_BASES = range(4)
TURN_WORDS = STEP_WORDS + 1  # a step with its first slot in the place of its arguments, then its number of slots
SLOT_WORDS = 3  # the number of its base, its offset, and its stride from thread to thread
MOST_SLOTS = 64
_NEIGHBOURS = 4  # the shares that a thread tries by itself, its own included
_THIEVES = 2  # the tickets for each share


def runtime_module(target: CpuTarget) -> LlvmModule:
    module = LlvmModule()
    _emit_work(module.function("work", "ptr", "i64"), target)
    emit_evaluate(module.function("evaluate", "ptr", "ptr", "i64"))
    emit_write_steps(module.function("write_steps", "ptr", "i64", "ptr"))
    _emit_begin(module.function("begin", "ptr"), target)
    _emit_enter(module.function("enter", "ptr", "i64"), target)
    _emit_turns(module.function("turns", "ptr", "i64", "i64", "i64", "i64"))
    emit_pool(module, target, JOB_THREADS)
    _emit_run_openmp(module.function("run_openmp", "ptr", "ptr", "ptr"), module.function("member", "ptr"))
    return module


def _emit_work(fn: LlvmFunction, target: CpuTarget) -> None:
    """work(job, thread): take part in each step that has a share for this thread, and return when all are done.

    A step and those that join it are a group. Each group waits for the last one that has items. A thread passes over
    the other steps without touching their counters. If it then waits long, it goes back and helps with them, since the
    threads that they were meant for may never come.
    """
    job, thread = fn.arguments
    own_mode, zero = _float_mode(fn, target), thread.constant(0)
    _set_float_mode(fn, target, word_at(job, JOB_FLOAT_MODE).load("i64"))
    count = word_at(job, JOB_STEP_COUNT).load("i64")
    with fn.loop(count + (count > 0).to("i64", signed=False), [zero] * len(_Progress._fields)) as steps:
        number, is_end = steps.index, steps.index.eq(count)  # the last iteration only waits
        step = _Step(job, number.intrinsic("smin", count - 1))
        so_far = _Progress(*steps.values).at(number, is_end | step.joins.eq(0))
        place = step.place_of(thread, so_far.shares)
        passed = so_far._replace(shares=so_far.shares + step.width)

        def pass_over() -> list[LlvmValue]:
            return [*passed, number.constant(1)]

        def take_part() -> list[LlvmValue]:
            with fn.when(is_end.eq(0)):
                step.take_items(place, thread, target)
            return [*passed._replace(awaited=passed.awaited_end, resumes_at=passed.group), number.constant(1)]

        def go_back() -> list[LlvmValue]:
            start = so_far.resumes_at
            return [
                *_Progress(zero, zero, start, zero, start, number.intrinsic("smax", so_far.helps_before)),
                start - number,
            ]

        def are_finished() -> LlvmValue:
            with fn.loop(so_far.awaited_end - so_far.awaited, [zero]) as each:
                is_running = _Step(job, so_far.awaited + each.index).is_running()
                each.values = [each.values[0] + is_running.to("i64", signed=False)]
            return each.values[0].eq(0)

        def wait() -> list[LlvmValue]:
            return fn.either(spin(fn, target, are_finished, YIELDS), take_part, go_back)

        has_share = (place < step.width) | (number < so_far.helps_before)
        *steps.values, steps.step = fn.either(is_end | ((step.items > 0) & has_share), wait, pass_over)
    _set_float_mode(fn, target, own_mode)


class _Progress(NamedTuple):
    """What a thread carries from step to step. All but `shares` are numbers of steps."""

    awaited: LlvmValue  # the steps from here to `awaited_end` must finish before it takes an item
    awaited_end: LlvmValue
    group: LlvmValue  # the first of the present group
    shares: LlvmValue  # in that group so far
    resumes_at: LlvmValue  # the latest group that it took part in
    helps_before: LlvmValue  # the first that it need not help with

    def at(self, number: LlvmValue, starts_group: LlvmValue) -> _Progress:
        follows_items = starts_group & (self.shares > 0)
        return self._replace(
            awaited=follows_items.select(self.group, self.awaited),
            awaited_end=follows_items.select(number, self.awaited_end),
            group=starts_group.select(number, self.group),
            shares=starts_group.select(0, self.shares),
        )


class _Step:
    """A step of a job. Its items are cut into `width` shares, one for each of as many threads."""

    def __init__(self, job: LlvmValue, number: LlvmValue) -> None:
        threads = self._threads = word_at(job, JOB_THREADS).load("i64")
        self._fn, self._epoch = job.fn, word_at(job, JOB_EPOCH).load("i64")
        self._words = word_at(job, JOB_STEPS).load("ptr").at(number * STEP_WORDS, "i64")
        self._counters = (
            word_at(job, JOB_COUNTERS).load("ptr").at(number * (threads + SHARED_COUNTERS) * COUNTER_WORDS, "i64")
        )
        self.items = word_at(self._words, 2).load("i64")
        self.joins = word_at(self._words, 5).load("i64")
        self.width = self.items.intrinsic("smin", threads)

    def is_running(self) -> LlvmValue:
        return (self.items > 0) & (peek(self._counter(_FINISHED)) < self._epoch + self.items)

    def place_of(self, thread: LlvmValue, earlier_shares: LlvmValue) -> LlvmValue:
        """The number of a thread's share. A narrow step goes to the threads after those of its group's earlier steps.

        A wide one always gives a thread the same part, whose data it may still have in cache from the step before.
        """
        first = (self.width < self._threads).select(earlier_shares % self._threads, 0)
        return (thread < first).select(self._threads, 0) + thread - first

    def take_items(self, place: LlvmValue, thread: LlvmValue, target: CpuTarget) -> None:
        """Empty this thread's share and its neighbours', and then those of the tickets that it draws.

        So each share is visited by only a few threads, however many there are.
        """
        fn, zero = self._fn, thread.constant(0)
        with fn.loop(self.width.intrinsic("smin", _NEIGHBOURS), [zero]) as near:
            near.values = [near.values[0] + self._emptied((place + near.index) % self.width, thread)]
        with fn.loop((self.width > _NEIGHBOURS).to("i64", signed=False), near.values) as far:
            ticket = self._counted(_TICKETS, thread.constant(1))
            is_valid = ticket < self.width * _THIEVES
            (more,) = fn.either(is_valid, lambda: [self._emptied(ticket % self.width, thread)], lambda: [zero])
            far.values, far.step = [far.values[0] + more], is_valid.eq(0).to("i64", signed=False)
        with fn.when(far.values[0] > 0):
            if target.is_x86:
                fn.call("llvm.x86.sse.sfence", "void", 0)  # streaming stores are not otherwise ordered
            self._counted(_FINISHED, far.values[0])

    def _emptied(self, owner: LlvmValue, thread: LlvmValue) -> LlvmValue:
        """Run what is left of a share, and give the number of those items."""
        fn, taken = self._fn, self._counter(owner + SHARED_COUNTERS)
        function, arguments = (word_at(self._words, i).load("ptr") for i in (0, 1))
        first, images = (word_at(self._words, i).load("i64") for i in (3, 4))
        start, stop = self.items * owner / self.width, self.items * (owner + 1) / self.width
        so_far = peek(taken) - self._epoch
        with fn.when(so_far < 0):
            raise_to(taken, self._epoch)
        # A while loop: its count is one if any item is left, and its index stays at zero until none is.
        with fn.loop((so_far < stop - start).to("i64", signed=False), [thread.constant(0)]) as taking:
            item = start + add_to(taken, thread.constant(1)) - self._epoch
            with fn.when(item < stop):
                fn.do(f"call void {function.name}({arguments}, {item}, {thread}, {first}, {images})")
            taking.values = [taking.values[0] + (item < stop).to("i64", signed=False)]
            taking.step = (item + 1 >= stop).to("i64", signed=False)
        return taking.values[0]

    def _counted(self, counter: int, amount: LlvmValue) -> LlvmValue:
        """Add to a counter, and give what this run had counted before."""
        raise_to(self._counter(counter), self._epoch)
        return add_to(self._counter(counter), amount) - self._epoch

    def _counter(self, number: LlvmValue | int) -> LlvmValue:
        return self._counters.at(number * COUNTER_WORDS, "i64")


def _emit_turns(fn: LlvmFunction) -> None:
    """turns(arguments, item, thread, ...): a stage, each of whose items runs all the items of some other stages."""
    arguments, item, thread, _, _ = fn.arguments
    starts, turns, slots = (word_at(arguments, i).load("ptr") for i in (TURNS_STARTS, TURNS_TURNS, TURNS_SLOTS))
    own = fn.stack(8 * MOST_SLOTS)
    start = starts.at(item, "i64").load("i64")
    with fn.loop(starts.at(item + 1, "i64").load("i64") - start) as each:
        turn = turns.at((start + each.index) * TURN_WORDS, "i64")
        first_slot, items, first, images, _, slot_count = (word_at(turn, i).load("i64") for i in range(1, TURN_WORDS))
        with fn.loop(slot_count) as filling:
            slot = slots.at((first_slot + filling.index) * SLOT_WORDS, "i64")
            base, offset, stride = (word_at(slot, i).load("i64") for i in range(SLOT_WORDS))
            address = arguments.at(base + TURNS_BASES, "i64").load("i64") + offset + stride * thread
            own.at(filling.index, "i64").store(address)
        with fn.loop(items) as inner:
            fn.do(f"call void {turn.load('ptr').name}({own}, {inner.index}, {thread.constant(0)}, {first}, {images})")


def _emit_begin(fn: LlvmFunction, target: CpuTarget) -> None:
    """begin(job): lay out any tabled steps, start an epoch, and have all threads round as the calling one does."""
    (job,) = fn.arguments
    tabled_run = word_at(job, JOB_TABLED_RUN).load("ptr")
    with fn.when(tabled_run.is_null.eq(0)):
        emit_lay_out(tabled_run, word_at(job, JOB_STEP_COUNT), word_at(job, JOB_STEPS).load("ptr"))
    _next_epoch(job)
    word_at(job, JOB_FLOAT_MODE).store(_float_mode(fn, target) | word_at(job, JOB_FLUSHES).load("i64"))


def _next_epoch(job: LlvmValue) -> None:
    """The counters are cleared only when the epochs run out, once in four million runs."""
    epoch, counters = word_at(job, JOB_EPOCH).load("i64"), word_at(job, JOB_COUNTERS).load("ptr")
    is_last = epoch >= LAST_EPOCH
    with job.fn.when(is_last), job.fn.loop(word_at(job, JOB_COUNTER_COUNT).load("i64")) as each:
        counters.at(each.index * COUNTER_WORDS, "i64").store(epoch.constant(0))
    word_at(job, JOB_EPOCH).store(is_last.select(0, epoch) + EPOCH_STEP)


def _emit_enter(fn: LlvmFunction, target: CpuTarget) -> None:
    """enter(job, thread): `work`, for a job that needs no `begin` between runs. The last thread to leave resets it."""
    job, thread = fn.arguments
    threads = word_at(job, JOB_THREADS).load("i64")
    one = thread.constant(1)
    with fn.when(thread.below(threads)):
        run = add_to(word_at(job, JOB_CALLS).load("ptr").at(thread * COUNTER_WORDS, "i64"), one)
        spin(fn, target, lambda: peek(word_at(job, JOB_RUNS)) >= run)
        fn.call("work", "void", 0, job, thread)
        with fn.when((add_to(word_at(job, JOB_LEFT), one) + 1).eq(threads)):
            _next_epoch(job)
            word_at(job, JOB_LEFT).store(thread.constant(0))
            add_to(word_at(job, JOB_RUNS), one)


def _emit_run_openmp(fn: LlvmFunction, member: LlvmFunction) -> None:
    """run_openmp(job, GOMP_parallel, omp_get_thread_num): have the calling thread's OpenMP team do the job."""
    job, parallel, who = fn.arguments
    fn.call("begin", "void", 0, job)
    word_at(job, JOB_WHO).store(who)
    # Always the whole team: libgomp ends the threads that a smaller one leaves out.
    fn.do(f"call void {parallel.name}(ptr @{member.name}, {job}, i32 0, i32 0)")
    (job,) = member.arguments
    thread = member.emit("i32", 0, f"call i32 {word_at(job, JOB_WHO).load('ptr').name}()").to("i64")
    with member.when(thread < word_at(job, JOB_THREADS).load("i64")):
        member.call("work", "void", 0, job, thread)


def flush_bits(target: CpuTarget) -> int:
    """The bits of the floating-point control register that treat subnormal numbers as zero."""
    if target.is_x86:
        return 0x8040
    return 1 << 24 if target.is_arm else 0


def _float_mode(fn: LlvmFunction, target: CpuTarget) -> LlvmValue:
    if target.is_x86:
        slot = fn.stack(4)
        fn.call("llvm.x86.sse.stmxcsr", "void", 0, slot)
        return slot.load("i32").to("i64", signed=False)
    if target.is_arm:  # the flags have a register of their own
        return fn.call("llvm.aarch64.get.fpsr", "i64", 0) << 32 | fn.call("llvm.aarch64.get.fpcr", "i64", 0)
    return fn.constant("i64", 0)


def _set_float_mode(fn: LlvmFunction, target: CpuTarget, mode: LlvmValue) -> None:
    if target.is_x86:
        slot = fn.stack(4)
        slot.store(mode.to("i32"))
        fn.call("llvm.x86.sse.ldmxcsr", "void", 0, slot)
    elif target.is_arm:
        fn.call("llvm.aarch64.set.fpcr", "void", 0, mode & 0xFFFFFFFF)
        fn.call("llvm.aarch64.set.fpsr", "void", 0, mode >> 32 & 0xFFFFFFFF)
