"""The IR of the pool: how workers start and stop, and how a job is offered to them through their mailboxes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from convplan.codegen.cpu.builder import LlvmFunction, LlvmModule, LlvmValue
from convplan.codegen.runtime.atomics import YIELDS, add_to, peek, spin, swap, word_at
from convplan.codegen.runtime.system_threads import system_threads
from convplan.codegen.targets.cpu import CpuTarget

# A worker's mailbox.
BOX_JOB = 0  # the address of the job on offer, plus one once the worker has taken it; or else _STOP
BOX_ASLEEP = 1
BOX_THREAD = 2
BOX_IS_STARTED, BOX_HANDLE = 3, 4
BOX_NEXT = 16  # the next worker's mailbox
BOX_PARENT, BOX_CHILDREN = 17, 18  # workers wake one another along a binary tree. Thread 0 is its root, with no mailbox
BOX_MUTEX = 32  # this and the condition have room for any platform's
BOX_CONDITION = 48
BOX_WORDS = 64

_STOP = 2


def emit_pool(module: LlvmModule, target: CpuTarget, threads_word: int) -> None:
    """`threads_word` is where a job has its number of threads."""
    _emit_run(module.function("run", "ptr", "ptr"), target, threads_word)
    _emit_worker(module.function("worker", "ptr"), target)
    _emit_start_worker(module.function("start_worker", "ptr", "i64", "ptr"), target)
    if not target.is_windows:  # only C objects stop their workers, and those are for Linux
        _emit_stop_worker(module.function("stop_worker", "ptr"), target)


def _emit_run(fn: LlvmFunction, target: CpuTarget, threads_word: int) -> None:
    """run(job, first mailbox): offer the job to the workers, work on it, and return once none of them is inside."""
    job, boxes = fn.arguments
    threads = word_at(job, threads_word).load("i64")
    fn.call("begin", "void", 0, job)
    offer = fn.emit("i64", 0, f"ptrtoint {job} to i64")
    empty = threads.constant(0)

    @contextmanager
    def each_box() -> Iterator[LlvmValue]:
        with fn.loop(threads - 1, [boxes]) as loop:
            yield loop.values[0]
            loop.values = [word_at(loop.values[0], BOX_NEXT).load("ptr")]

    with each_box() as box, fn.when(swap(word_at(box, BOX_JOB), empty, offer)):
        parent = word_at(box, BOX_PARENT).load("ptr")
        # A parent that has yet to take this offer will wake its children when it does.
        (is_left_to_parent,) = fn.either(
            parent.is_null, lambda: [fn.constant("i1", 0)], lambda: [peek(word_at(parent, BOX_JOB)).eq(offer)]
        )
        with fn.when(is_left_to_parent.eq(0)):
            _wake(box, target)
    fn.call("work", "void", 0, job, empty)
    # Withdraw the offers that no worker took, and wait for the workers that took theirs.
    with each_box() as box:
        swap(word_at(box, BOX_JOB), offer, empty)
        spin(fn, target, lambda: peek(word_at(box, BOX_JOB)).ne(offer + 1))


def _emit_worker(fn: LlvmFunction, target: CpuTarget) -> None:
    """worker(mailbox): the main loop of a pool thread."""
    (box,) = fn.arguments
    slot = word_at(box, BOX_JOB)
    asleep = word_at(box, BOX_ASLEEP)
    zero = fn.constant("i64", 0)
    with fn.loop(1) as forever:
        with fn.when(spin(fn, target, lambda: peek(slot).ne(0), YIELDS).eq(0)), _locked(box, target):
            add_to(asleep, zero.constant(1))
            # One wait, not a loop: a worker that wakes too late for its job should spin for the next one.
            with fn.when(peek(slot).eq(0)):
                system_threads(target).sleep(word_at(box, BOX_MUTEX), word_at(box, BOX_CONDITION))
            add_to(asleep, zero.constant(-1))
        offer = peek(slot)
        forever.step = offer.eq(_STOP).to("i64", signed=False)
        with fn.when(offer.ne(0) & offer.ne(_STOP)), fn.when(swap(slot, offer, offer + 1)):
            job = fn.emit("ptr", 0, f"inttoptr {offer} to ptr")
            for place in (BOX_CHILDREN, BOX_CHILDREN + 1):
                child = fn.emit("ptr", 0, f"inttoptr {peek(word_at(box, place))} to ptr")
                with fn.when(child.is_null.eq(0)), fn.when(peek(word_at(child, BOX_JOB)).eq(offer)):
                    _wake(child, target)
            fn.call("work", "void", 0, job, word_at(box, BOX_THREAD).load("i64"))
            fn.do(f"store atomic {zero}, {slot} seq_cst, align 8")


def _emit_start_worker(fn: LlvmFunction, target: CpuTarget) -> None:
    """start_worker(mailbox, thread, the mailbox of thread // 2, or null for thread 0).

    If the system refuses a thread, its mailbox goes unanswered and the other threads take its share.
    """
    box, thread, parent = fn.arguments
    word_at(box, BOX_THREAD).store(thread)
    system = system_threads(target)
    system.initialise(word_at(box, BOX_MUTEX), word_at(box, BOX_CONDITION))
    is_started = system.start(LlvmValue(fn, "ptr", 0, "@worker"), box, word_at(box, BOX_HANDLE))
    word_at(box, BOX_IS_STARTED).store(is_started.to("i64", signed=False))
    with fn.when(parent.is_null.eq(0)), fn.when(word_at(parent, BOX_IS_STARTED).load("i64").ne(0)):
        word_at(box, BOX_PARENT).store(parent)
        fn.do(f"store atomic {box}, {parent.at((thread & 1) + BOX_CHILDREN, 'i64')} seq_cst, align 8")


def _emit_stop_worker(fn: LlvmFunction, target: CpuTarget) -> None:
    """stop_worker(mailbox): end its thread, and wait for that. No job may be on offer."""
    (box,) = fn.arguments
    with _locked(box, target):
        fn.do(f"store atomic {fn.constant('i64', _STOP)}, {word_at(box, BOX_JOB)} seq_cst, align 8")
        fn.call("pthread_cond_signal", "i32", 0, word_at(box, BOX_CONDITION))
    with fn.when(word_at(box, BOX_IS_STARTED).load("i64").ne(0)):
        fn.call("pthread_join", "i32", 0, word_at(box, BOX_HANDLE).load("i64"), fn.null)
    fn.call("pthread_cond_destroy", "i32", 0, word_at(box, BOX_CONDITION))
    fn.call("pthread_mutex_destroy", "i32", 0, word_at(box, BOX_MUTEX))


def _wake(box: LlvmValue, target: CpuTarget) -> None:
    with box.fn.when(peek(word_at(box, BOX_ASLEEP)).ne(0)), _locked(box, target):
        box.fn.call(system_threads(target).wake, "i32", 0, word_at(box, BOX_CONDITION))


@contextmanager
def _locked(box: LlvmValue, target: CpuTarget) -> Iterator[None]:
    box.fn.call(system_threads(target).lock, "i32", 0, word_at(box, BOX_MUTEX))
    yield
    box.fn.call(system_threads(target).unlock, "i32", 0, word_at(box, BOX_MUTEX))
