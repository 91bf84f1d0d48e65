"""The IR of the thread runtime: how threads share a job's items, and how idle workers wait.

A job never waits for a thread, only for items that some thread has begun. Any subset of its threads can therefore
finish it, so a worker that is asleep, busy with another job or lost in a fork costs speed and nothing else.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from convplan.codegen.cpu.builder import LlvmFunction, LlvmModule, LlvmValue
from convplan.codegen.targets.cpu import CpuTarget

# Positions of 64-bit words. A job is this header; a step is (function, arguments, items, first image, images).
JOB_STEP_COUNT, JOB_THREADS, JOB_STEPS, JOB_COUNTERS, JOB_COUNTER_COUNT, JOB_EPOCH = range(6)
JOB_FLUSHES, JOB_FLOAT_MODE, JOB_WHO = range(6, 9)
# For `enter`: where each thread counts its calls, the runs that all threads have left, and how many have left this one.
JOB_CALLS, JOB_RUNS, JOB_LEFT, JOB_WORDS = range(9, 13)
STEP_WORDS = 5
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
# A worker's mailbox.
BOX_JOB = 0  # the address of the job on offer, plus one once the worker has taken it; or else _STOP
BOX_ASLEEP = 1
BOX_THREAD = 2
BOX_IS_STARTED, BOX_POSIX_THREAD = 3, 4
BOX_NEXT = 16  # the next worker's mailbox
BOX_PARENT, BOX_CHILDREN = 17, 18  # workers wake one another along a binary tree. Thread 0 is its root, with no mailbox
BOX_MUTEX = 32  # this and the condition have room for any platform's
BOX_CONDITION = 48
BOX_WORDS = 64

_STOP = 2
_SIGNAL_SET_BYTES = 256  # room for any platform's
_NEIGHBOURS = 4  # the shares that a thread tries by itself, its own included
_THIEVES = 2  # the tickets for each share
_PAUSES = 48  # between two yields of the processor
_YIELDS = 256  # before a worker sleeps: a few hundred microseconds


def runtime_module(target: CpuTarget, posix: bool = True) -> LlvmModule:
    """The runtime's IR. Without `posix` it has no `run` and no workers, and so never calls POSIX threads."""
    module = LlvmModule()
    give_way = None
    if posix:
        give_way = "sched_yield"
    elif "windows" in target.triple:
        give_way = "SwitchToThread"
    _emit_work(module.function("work", "ptr", "i64"), target, give_way)
    _emit_begin(module.function("begin", "ptr"), target)
    _emit_enter(module.function("enter", "ptr", "i64"), target, give_way)
    _emit_turns(module.function("turns", "ptr", "i64", "i64", "i64", "i64"))
    if posix:
        _emit_run(module.function("run", "ptr", "ptr"), target)
        _emit_worker(module.function("worker", "ptr"), target)
        _emit_start_worker(module.function("start_worker", "ptr", "i64", "ptr"), target)
        _emit_stop_worker(module.function("stop_worker", "ptr"))
    _emit_run_openmp(module.function("run_openmp", "ptr", "ptr", "ptr"), module.function("member", "ptr"))
    return module


def _emit_work(fn: LlvmFunction, target: CpuTarget, give_way: str | None) -> None:
    """work(job, thread): take part in each step that has a share for this thread, and return when all are done.

    A thread passes over the other steps without touching their counters. If it then waits long, it goes back and helps
    with them, since the threads that they were meant for may never come.
    """
    job, thread = fn.arguments
    own_mode, none = _float_mode(fn, target), thread.constant(-1)
    _set_float_mode(fn, target, _word(job, JOB_FLOAT_MODE).load("i64"))
    count = _word(job, JOB_STEP_COUNT).load("i64")
    # It carries the latest step that has items, the latest that it took part in, and the first that it need not help
    # with. The last iteration only waits.
    with fn.loop(count + (count > 0).to("i64", signed=False), [none, thread.constant(0), none]) as steps:
        awaited, joined, helps_before = steps.values
        number, is_end = steps.index, steps.index.eq(count)
        step = _Step(job, number.intrinsic("smin", count - 1))
        has_items = step.items > 0

        def pass_over() -> list[LlvmValue]:
            return [has_items.select(number, awaited), joined, helps_before, number.constant(1)]

        def take_part() -> list[LlvmValue]:
            with fn.when(is_end.eq(0)):
                step.take_items(thread, target)
            return [number, number, helps_before, number.constant(1)]

        def go_back() -> list[LlvmValue]:
            return [none, joined, helps_before.intrinsic("smax", number), joined - number]

        def wait() -> list[LlvmValue]:
            earlier = _Step(job, awaited.intrinsic("smax", 0))
            is_done = _spin(fn, target, lambda: (awaited < 0) | earlier.is_finished(), _YIELDS, give_way)
            return fn.either(is_done, take_part, go_back)

        has_share = (thread < step.width) | (number < helps_before)
        *steps.values, steps.step = fn.either(is_end | (has_items & has_share), wait, pass_over)
    _set_float_mode(fn, target, own_mode)


class _Step:
    """A step of a job. Its items are cut into `width` shares, one for each of the first threads."""

    def __init__(self, job: LlvmValue, number: LlvmValue) -> None:
        threads = _word(job, JOB_THREADS).load("i64")
        self._fn, self._epoch = job.fn, _word(job, JOB_EPOCH).load("i64")
        self._words = _word(job, JOB_STEPS).load("ptr").at(number * STEP_WORDS, "i64")
        self._counters = (
            _word(job, JOB_COUNTERS).load("ptr").at(number * (threads + SHARED_COUNTERS) * COUNTER_WORDS, "i64")
        )
        self.items = _word(self._words, 2).load("i64")
        self.width = self.items.intrinsic("smin", threads)

    def is_finished(self) -> LlvmValue:
        return _peek(self._counter(_FINISHED)) >= self._epoch + self.items

    def take_items(self, thread: LlvmValue, target: CpuTarget) -> None:
        """Empty this thread's share and its neighbours', and then those of the tickets that it draws.

        So each share is visited by only a few threads, however many there are.
        """
        fn, zero = self._fn, thread.constant(0)
        with fn.loop(self.width.intrinsic("smin", _NEIGHBOURS), [zero]) as near:
            near.values = [near.values[0] + self._emptied((thread + near.index) % self.width, thread)]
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
        function, arguments = (_word(self._words, i).load("ptr") for i in (0, 1))
        first, images = (_word(self._words, i).load("i64") for i in (3, 4))
        start, stop = self.items * owner / self.width, self.items * (owner + 1) / self.width
        so_far = _peek(taken) - self._epoch
        with fn.when(so_far < 0):
            _raise(taken, self._epoch)
        # A while loop: its count is one if any item is left, and its index stays at zero until none is.
        with fn.loop((so_far < stop - start).to("i64", signed=False), [thread.constant(0)]) as taking:
            item = start + _add(taken, thread.constant(1)) - self._epoch
            with fn.when(item < stop):
                fn.do(f"call void {function.name}({arguments}, {item}, {thread}, {first}, {images})")
            taking.values = [taking.values[0] + (item < stop).to("i64", signed=False)]
            taking.step = (item + 1 >= stop).to("i64", signed=False)
        return taking.values[0]

    def _counted(self, counter: int, amount: LlvmValue) -> LlvmValue:
        """Add to a counter, and give what this run had counted before."""
        _raise(self._counter(counter), self._epoch)
        return _add(self._counter(counter), amount) - self._epoch

    def _counter(self, number: LlvmValue | int) -> LlvmValue:
        return self._counters.at(number * COUNTER_WORDS, "i64")


def _emit_turns(fn: LlvmFunction) -> None:
    """turns(arguments, item, thread, ...): a stage, each of whose items runs all the items of some other stages."""
    arguments, item, thread, _, _ = fn.arguments
    starts, turns, slots = (_word(arguments, i).load("ptr") for i in (TURNS_STARTS, TURNS_TURNS, TURNS_SLOTS))
    own = fn.stack(8 * MOST_SLOTS)
    start = starts.at(item, "i64").load("i64")
    with fn.loop(starts.at(item + 1, "i64").load("i64") - start) as each:
        turn = turns.at((start + each.index) * TURN_WORDS, "i64")
        first_slot, items, first, images, slot_count = (_word(turn, i).load("i64") for i in range(1, TURN_WORDS))
        with fn.loop(slot_count) as filling:
            slot = slots.at((first_slot + filling.index) * SLOT_WORDS, "i64")
            base, offset, stride = (_word(slot, i).load("i64") for i in range(SLOT_WORDS))
            address = arguments.at(base + TURNS_BASES, "i64").load("i64") + offset + stride * thread
            own.at(filling.index, "i64").store(address)
        with fn.loop(items) as inner:
            fn.do(f"call void {turn.load('ptr').name}({own}, {inner.index}, {thread.constant(0)}, {first}, {images})")


def _emit_begin(fn: LlvmFunction, target: CpuTarget) -> None:
    """begin(job): start an epoch, and have all its threads round as the calling one does."""
    (job,) = fn.arguments
    _next_epoch(job)
    _word(job, JOB_FLOAT_MODE).store(_float_mode(fn, target) | _word(job, JOB_FLUSHES).load("i64"))


def _next_epoch(job: LlvmValue) -> None:
    """The counters are cleared only when the epochs run out, once in four million runs."""
    epoch, counters = _word(job, JOB_EPOCH).load("i64"), _word(job, JOB_COUNTERS).load("ptr")
    is_last = epoch >= LAST_EPOCH
    with job.fn.when(is_last), job.fn.loop(_word(job, JOB_COUNTER_COUNT).load("i64")) as each:
        counters.at(each.index * COUNTER_WORDS, "i64").store(epoch.constant(0))
    _word(job, JOB_EPOCH).store(is_last.select(0, epoch) + EPOCH_STEP)


def _emit_enter(fn: LlvmFunction, target: CpuTarget, give_way: str | None) -> None:
    """enter(job, thread): `work`, for a job that needs no `begin` between runs. The last thread to leave resets it."""
    job, thread = fn.arguments
    threads = _word(job, JOB_THREADS).load("i64")
    one = thread.constant(1)
    with fn.when(thread.below(threads)):
        run = _add(_word(job, JOB_CALLS).load("ptr").at(thread * COUNTER_WORDS, "i64"), one)
        _spin(fn, target, lambda: _peek(_word(job, JOB_RUNS)) >= run, give_way=give_way)
        fn.call("work", "void", 0, job, thread)
        with fn.when((_add(_word(job, JOB_LEFT), one) + 1).eq(threads)):
            _next_epoch(job)
            _word(job, JOB_LEFT).store(thread.constant(0))
            _add(_word(job, JOB_RUNS), one)


def _emit_run(fn: LlvmFunction, target: CpuTarget) -> None:
    """run(job, first mailbox): offer the job to the workers, work on it, and return once none of them is inside."""
    job, boxes = fn.arguments
    threads = _word(job, JOB_THREADS).load("i64")
    fn.call("begin", "void", 0, job)
    offer = fn.emit("i64", 0, f"ptrtoint {job} to i64")
    empty = threads.constant(0)

    @contextmanager
    def each_box() -> Iterator[LlvmValue]:
        with fn.loop(threads - 1, [boxes]) as loop:
            yield loop.values[0]
            loop.values = [_word(loop.values[0], BOX_NEXT).load("ptr")]

    with each_box() as box, fn.when(_swap(_word(box, BOX_JOB), empty, offer)):
        parent = _word(box, BOX_PARENT).load("ptr")
        # A parent that has yet to take this offer will wake its children when it does.
        (is_left_to_parent,) = fn.either(
            parent.is_null, lambda: [fn.constant("i1", 0)], lambda: [_peek(_word(parent, BOX_JOB)).eq(offer)]
        )
        with fn.when(is_left_to_parent.eq(0)):
            _wake(box)
    fn.call("work", "void", 0, job, empty)
    # Withdraw the offers that no worker took, and wait for the workers that took theirs.
    with each_box() as box:
        _swap(_word(box, BOX_JOB), offer, empty)
        _spin(fn, target, lambda: _peek(_word(box, BOX_JOB)).ne(offer + 1))


def _emit_run_openmp(fn: LlvmFunction, member: LlvmFunction) -> None:
    """run_openmp(job, GOMP_parallel, omp_get_thread_num): have the calling thread's OpenMP team do the job."""
    job, parallel, who = fn.arguments
    fn.call("begin", "void", 0, job)
    _word(job, JOB_WHO).store(who)
    # Always the whole team: libgomp ends the threads that a smaller one leaves out.
    fn.do(f"call void {parallel.name}(ptr @{member.name}, {job}, i32 0, i32 0)")
    (job,) = member.arguments
    thread = member.emit("i32", 0, f"call i32 {_word(job, JOB_WHO).load('ptr').name}()").to("i64")
    with member.when(thread < _word(job, JOB_THREADS).load("i64")):
        member.call("work", "void", 0, job, thread)


def _emit_worker(fn: LlvmFunction, target: CpuTarget) -> None:
    """worker(mailbox): the main loop of a pool thread."""
    (box,) = fn.arguments
    slot = _word(box, BOX_JOB)
    asleep = _word(box, BOX_ASLEEP)
    zero = fn.constant("i64", 0)
    with fn.loop(1) as forever:
        with fn.when(_spin(fn, target, lambda: _peek(slot).ne(0), _YIELDS).eq(0)), _locked(box):
            _add(asleep, zero.constant(1))
            # One wait, not a loop: a worker that wakes too late for its job should spin for the next one.
            with fn.when(_peek(slot).eq(0)):
                fn.call("pthread_cond_wait", "i32", 0, _word(box, BOX_CONDITION), _word(box, BOX_MUTEX))
            _add(asleep, zero.constant(-1))
        offer = _peek(slot)
        forever.step = offer.eq(_STOP).to("i64", signed=False)
        with fn.when(offer.ne(0) & offer.ne(_STOP)), fn.when(_swap(slot, offer, offer + 1)):
            job = fn.emit("ptr", 0, f"inttoptr {offer} to ptr")
            for place in (BOX_CHILDREN, BOX_CHILDREN + 1):
                child = fn.emit("ptr", 0, f"inttoptr {_peek(_word(box, place))} to ptr")
                with fn.when(child.is_null.eq(0)), fn.when(_peek(_word(child, BOX_JOB)).eq(offer)):
                    _wake(child)
            fn.call("work", "void", 0, job, _word(box, BOX_THREAD).load("i64"))
            fn.do(f"store atomic {zero}, {slot} seq_cst, align 8")


def _emit_start_worker(fn: LlvmFunction, target: CpuTarget) -> None:
    """start_worker(mailbox, thread, the mailbox of thread // 2, or null for thread 0).

    If the system refuses a thread, its mailbox goes unanswered and the other threads take its share.
    """
    box, thread, parent = fn.arguments
    _word(box, BOX_THREAD).store(thread)
    fn.call("pthread_mutex_init", "i32", 0, _word(box, BOX_MUTEX), fn.null)
    fn.call("pthread_cond_init", "i32", 0, _word(box, BOX_CONDITION), fn.null)
    # A worker takes no signal but its own faults: the others are for the program's threads.
    set_mask, faults = _signal_numbers(target)
    blocked, before = fn.stack(_SIGNAL_SET_BYTES), fn.stack(_SIGNAL_SET_BYTES)
    fn.call("sigfillset", "i32", 0, blocked)
    for fault in faults:
        fn.call("sigdelset", "i32", 0, blocked, fn.constant("i32", fault))
    fn.call("pthread_sigmask", "i32", 0, fn.constant("i32", set_mask), blocked, before)
    worker = LlvmValue(fn, "ptr", 0, "@worker")
    failure = fn.call("pthread_create", "i32", 0, _word(box, BOX_POSIX_THREAD), fn.null, worker, box)
    fn.call("pthread_sigmask", "i32", 0, fn.constant("i32", set_mask), before, fn.null)
    _word(box, BOX_IS_STARTED).store(failure.eq(0).to("i64", signed=False))
    with fn.when(parent.is_null.eq(0)), fn.when(_word(parent, BOX_IS_STARTED).load("i64").ne(0)):
        _word(box, BOX_PARENT).store(parent)
        fn.do(f"store atomic {box}, {parent.at((thread & 1) + BOX_CHILDREN, 'i64')} seq_cst, align 8")


def _signal_numbers(target: CpuTarget) -> tuple[int, list[int]]:
    """SIG_SETMASK; and SIGILL, SIGBUS, SIGFPE and SIGSEGV. Only for Linux is code compiled on another system."""
    if "linux" in target.triple:
        return 2, [4, 7, 8, 11]
    return signal.SIG_SETMASK, [signal.SIGILL, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV]


def _emit_stop_worker(fn: LlvmFunction) -> None:
    """stop_worker(mailbox): end its thread, and wait for that. No job may be on offer."""
    (box,) = fn.arguments
    with _locked(box):
        fn.do(f"store atomic {fn.constant('i64', _STOP)}, {_word(box, BOX_JOB)} seq_cst, align 8")
        fn.call("pthread_cond_signal", "i32", 0, _word(box, BOX_CONDITION))
    with fn.when(_word(box, BOX_IS_STARTED).load("i64").ne(0)):
        fn.call("pthread_join", "i32", 0, _word(box, BOX_POSIX_THREAD).load("i64"), fn.null)
    fn.call("pthread_cond_destroy", "i32", 0, _word(box, BOX_CONDITION))
    fn.call("pthread_mutex_destroy", "i32", 0, _word(box, BOX_MUTEX))


def _spin(
    fn: LlvmFunction,
    target: CpuTarget,
    ready: Callable[[], LlvmValue],
    yields: int = 2**50,
    give_way: str | None = "sched_yield",
) -> LlvmValue:
    """Wait until `ready`, giving way to other threads now and then. Returns whether it came true in time."""
    with fn.loop(yields * _PAUSES, [fn.constant("i1", 0)], runs=True) as loop:
        done = ready()
        with fn.when(done.eq(0)):
            if target.is_x86:
                fn.call("llvm.x86.sse2.pause", "void", 0)
            elif target.is_arm:
                fn.call("llvm.aarch64.isb", "void", 0, fn.constant("i32", 15))
            if give_way:
                with fn.when((loop.index % _PAUSES).eq(_PAUSES - 1)):
                    fn.call(give_way, "i32", 0)
        loop.values = [done]
        loop.step = done.select(loop.index.constant(yields * _PAUSES), 1)  # a step past the end leaves the loop
    return loop.values[0]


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


def _wake(box: LlvmValue) -> None:
    with box.fn.when(_peek(_word(box, BOX_ASLEEP)).ne(0)), _locked(box):
        box.fn.call("pthread_cond_signal", "i32", 0, _word(box, BOX_CONDITION))


@contextmanager
def _locked(box: LlvmValue) -> Iterator[None]:
    box.fn.call("pthread_mutex_lock", "i32", 0, _word(box, BOX_MUTEX))
    yield
    box.fn.call("pthread_mutex_unlock", "i32", 0, _word(box, BOX_MUTEX))


def _word(pointer: LlvmValue, position: int) -> LlvmValue:
    return pointer.at(position, "i64")


def _peek(pointer: LlvmValue) -> LlvmValue:
    return pointer.fn.emit("i64", 0, f"load atomic i64, {pointer} seq_cst, align 8")


def _add(pointer: LlvmValue, amount: LlvmValue) -> LlvmValue:
    return pointer.fn.emit("i64", 0, f"atomicrmw add {pointer}, {amount} seq_cst")


def _raise(pointer: LlvmValue, least: LlvmValue) -> None:
    pointer.fn.emit("i64", 0, f"atomicrmw max {pointer}, {least} seq_cst")


def _swap(pointer: LlvmValue, expected: LlvmValue, new: LlvmValue) -> LlvmValue:
    """Store `new` if `expected` is there, and say whether it was."""
    pair = pointer.fn.emit("i64", 0, f"cmpxchg {pointer}, {expected}, {new} seq_cst seq_cst")
    return pointer.fn.emit("i1", 0, f"extractvalue {{i64, i1}} {pair.name}, 1")
