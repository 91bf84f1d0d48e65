"""The IR of the functions that a C program calls. They fill in a model's tables, and hand those to the runtime."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from convplan.codegen.cpu.builder import LlvmFunction, LlvmModule, LlvmValue
from convplan.codegen.ir.index import Index
from convplan.codegen.runtime import mailboxes, workers
from convplan.codegen.runtime.tables import JobRow, SizedWords, Tables, read_row
from convplan.codegen.runtime.words import WORD_BYTES
from convplan.codegen.standalone import processor, weights
from convplan.codegen.targets.cpu import CpuTarget


class Code(enum.IntEnum):
    """What a function returns. The numbers never change."""

    OK = 0
    BAD_ARGUMENT = 1
    WRONG_PROCESSOR = 2
    UNREADABLE_WEIGHTS = 3
    FOREIGN_WEIGHTS = 4
    DAMAGED_WEIGHTS = 5
    BAD_SIZE = 6
    NO_MEMORY = 7


MESSAGES = {
    Code.OK: "no error",
    Code.BAD_ARGUMENT: "a pointer is null, or a number is negative or out of range; see the header",
    Code.WRONG_PROCESSOR: "this processor lacks instructions that the model uses; compile it with another --target",
    Code.UNREADABLE_WEIGHTS: "the file of weights cannot be opened; check its path and permissions",
    Code.FOREIGN_WEIGHTS: "the file is not the weights of this object; use the one that was written with it",
    Code.DAMAGED_WEIGHTS: "the file of weights is damaged or incomplete; copy it again",
    Code.BAD_SIZE: "a size is outside its range, or does not agree with the others; see the header",
    Code.NO_MEMORY: "there is not enough memory",
}
_UNKNOWN_CODE = "this is no error code of the model's"
_MESSAGE_BYTES = 128

# A handle's words. It is followed by the model's own, and by a mailbox for each worker.
_LOCK = 0  # with room for any platform's
_THREADS, _PROCESS, _SCRATCH_BYTES = range(16, 19)
_JOB = 32  # the header of the job, whose counters and epoch last from run to run
_HANDLE_WORDS = 48
_PAIR_OF_LINES = WORD_BYTES * workers.COUNTER_WORDS
_HUGE_PAGE, _ADVISE_HUGE_PAGES = 2 << 20, 14
_READ_BYTES = 256 << 10  # at a time, so that they are summed from the cache


def exported_names(name: str, tables: Tables) -> list[str]:
    return [f"{name}_{ending}" for ending in ("open", "close", "error", "shape", *tables.passes)]


def driver_ir(name: str, tables: Tables, seal: weights.Seal, target: CpuTarget) -> str:
    """The IR of the driver and the runtime. It suits any processor of the target's architecture."""
    module = workers.runtime_module(target)
    weights.emit_add_up(module.function("add_up", "ptr", "ptr", "i64"))
    _Driver(module, name, tables, target).emit(seal)
    for symbol in tables.for_runs.words.initial:
        if isinstance(symbol, str):
            module.declarations.setdefault(symbol, f"declare hidden void @{symbol}()")
    return str(module)


class _Status:
    """The code that a function will return. Once it is an error, the function's later parts are skipped."""

    def __init__(self, fn: LlvmFunction) -> None:
        self._fn, self._slot = fn, fn.stack(4)
        self._slot.store(fn.constant("i32", Code.OK))

    @property
    def code(self) -> LlvmValue:
        return self._slot.load("i32")

    def take(self, code: LlvmValue) -> None:
        self._slot.store(self.code.eq(Code.OK).select(code, self.code))

    def fail_if(self, condition: LlvmValue, code: Code) -> None:
        self.take(condition.select(self._fn.constant("i32", code), Code.OK))

    def while_ok(self) -> contextlib.AbstractContextManager[None]:
        return self._fn.when(self.code.eq(Code.OK))


class _Driver:
    def __init__(self, module: LlvmModule, name: str, tables: Tables, target: CpuTarget) -> None:
        self._module, self._name, self._tables, self._target = module, name, tables, target
        self._words = tables.for_runs.words
        self._boxes = _HANDLE_WORDS + len(self._words.initial) + -len(self._words.initial) % workers.COUNTER_WORDS

    def emit(self, seal: weights.Seal) -> None:
        with self._function("allocate", "i64", "ptr") as (status, size, result):
            self._allocate(status, size, result)
        with self._function("read_weights", "ptr", "ptr") as (status, file, constants):
            self._read_weights(status, file, constants, seal)
        with self._function("do_job", "ptr", "i64") as (status, handle, place):
            self._do_job(status, handle, place)
        self._close(self._module.function(f"{self._name}_close", "ptr"))
        with self._function(f"{self._name}_open", "ptr", "i32", "ptr") as (status, path, threads, result):
            self._open(status, path, threads.to("i64"), result, seal)
        for ending, place in self._tables.passes.items():
            with self._function(f"{self._name}_{ending}", "ptr", "ptr", "ptr", "ptr") as (status, *arguments):
                self._run(status, place, *arguments)
        with self._function(f"{self._name}_shape", "ptr", "ptr", "ptr", "ptr") as (status, *arguments):
            self._shape(status, *arguments)
        self._error(self._module.function(f"{self._name}_error", "i32"))

    @contextlib.contextmanager
    def _function(self, name: str, *kinds: str) -> Iterator[Sequence[Any]]:
        """A function that returns a code. Gives its `_Status`, and then its arguments."""
        fn = self._module.function(name, *kinds)
        status = _Status(fn)
        yield status, *fn.arguments
        fn.result = status.code

    # Opening and closing

    def _open(
        self, status: _Status, path: LlvmValue, threads: LlvmValue, result: LlvmValue, seal: weights.Seal
    ) -> None:
        fn, tables = path.fn, self._tables
        with fn.when(result.is_null.eq(0)):
            result.store(_number(fn, 0))
        status.fail_if(path.is_null | result.is_null | (threads < 0), Code.BAD_ARGUMENT)
        status.fail_if(processor.can_run(fn, self._target).eq(0), Code.WRONG_PROCESSOR)
        with status.while_ok():
            size = WORD_BYTES * (self._boxes + mailboxes.BOX_WORDS * tables.threads)
            status.take(fn.call("allocate", "i32", 0, _number(fn, size), result))
        with status.while_ok():
            handle = result.load("ptr")
            fn.call("memset", "ptr", 0, handle, fn.constant("i32", 0), _number(fn, size))
            fn.call("pthread_mutex_init", "i32", 0, handle.at(_LOCK, "i64"), fn.null)
            words = handle.at(_HANDLE_WORDS, "i64")
            self._words.emit_start(words)
            self._base(handle, tables.bases.words).store(words)
            for base, length in ((tables.bases.weights, seal.length), (tables.bases.prepared, tables.prepared_bytes)):
                status.take(fn.call("allocate", "i32", 0, _number(fn, length), self._base(handle, base)))
            with status.while_ok():
                file = fn.call("fopen", "ptr", 0, path, _text(fn, b"rbe\0"))
                status.fail_if(file.is_null, Code.UNREADABLE_WEIGHTS)
                with status.while_ok():
                    constants = self._base(handle, tables.bases.weights).load("ptr")
                    status.take(fn.call("read_weights", "i32", 0, file, constants))
                    fn.call("fclose", "i32", 0, file)
            with status.while_ok():
                self._start_workers(
                    handle, threads.eq(0).select(tables.threads, threads).intrinsic("smin", tables.threads)
                )
            for place in tables.preparations:
                with status.while_ok():
                    status.take(fn.call("do_job", "i32", 0, handle, _number(fn, place)))
            with fn.when(status.code.ne(Code.OK)):
                fn.call(f"{self._name}_close", "void", 0, handle)
                result.store(_number(fn, 0))

    def _allocate(self, status: _Status, size: LlvmValue, result: LlvmValue) -> None:
        """Large blocks ask for huge pages, as NumPy's do. On a failure the result is null."""
        fn, is_large = size.fn, size >= 2 * _HUGE_PAGE
        alignment = is_large.select(size.constant(_HUGE_PAGE), _PAIR_OF_LINES)
        status.fail_if(fn.call("posix_memalign", "i32", 0, result, alignment, size + 1).ne(0), Code.NO_MEMORY)
        with fn.when(status.code.ne(Code.OK)):
            result.store(size.constant(0))
        with status.while_ok(), fn.when(is_large):
            fn.call("madvise", "i32", 0, result.load("ptr"), size & -_HUGE_PAGE, fn.constant("i32", _ADVISE_HUGE_PAGES))

    def _read_weights(self, status: _Status, file: LlvmValue, constants: LlvmValue, seal: weights.Seal) -> None:
        fn = file.fn

        def read(into: LlvmValue, length: LlvmValue) -> LlvmValue:
            return fn.call("fread", "i64", 0, into, length.constant(1), length, file).eq(length)

        def differs(found: LlvmValue, wanted: bytes) -> LlvmValue:
            return fn.call("memcmp", "i32", 0, found, _text(fn, wanted), _number(fn, len(wanted))).ne(0)

        header, sums = fn.stack(weights.BLOCK_BYTES), fn.stack(weights.SUMS_BYTES)
        fn.call("memset", "ptr", 0, sums, fn.constant("i32", 0), _number(fn, weights.SUMS_BYTES))
        status.fail_if(read(header, _number(fn, weights.BLOCK_BYTES)).eq(0), Code.DAMAGED_WEIGHTS)
        with status.while_ok():
            status.fail_if(differs(header, seal.header), Code.FOREIGN_WEIGHTS)
        with fn.loop(seal.length) as each:
            each.step, length = _READ_BYTES, (_number(fn, seal.length) - each.index).intrinsic("smin", _READ_BYTES)
            with status.while_ok():
                status.fail_if(read(constants.at(each.index), length).eq(0), Code.DAMAGED_WEIGHTS)
                fn.call("add_up", "void", 0, sums, constants.at(each.index), length)
        with status.while_ok():
            status.fail_if(read(header, _number(fn, 1)) | differs(sums, seal.sums), Code.DAMAGED_WEIGHTS)

    def _start_workers(self, handle: LlvmValue, threads: LlvmValue) -> None:
        fn = handle.fn
        handle.at(_THREADS, "i64").store(threads)
        handle.at(_PROCESS, "i64").store(fn.call("getpid", "i32", 0))
        with fn.loop(threads - 1) as each:
            box = self._box(handle, each.index)
            box.at(mailboxes.BOX_NEXT, "i64").store(self._box(handle, each.index + 1))
            parent = each.index.eq(0).select(fn.null, self._box(handle, (each.index - 1) >> 1))
            fn.call("start_worker", "void", 0, box, each.index + 1, parent)

    def _close(self, fn: LlvmFunction) -> None:
        (handle,) = fn.arguments
        with fn.when(handle.is_null.eq(0)):
            # The child of a fork has no workers.
            has_workers = handle.at(_PROCESS, "i64").load("i32").eq(fn.call("getpid", "i32", 0))
            with fn.when(has_workers), fn.loop(handle.at(_THREADS, "i64").load("i64") - 1) as each:
                fn.call("stop_worker", "void", 0, self._box(handle, each.index))
            bases = self._tables.bases
            for base in (bases.weights, bases.prepared, bases.scratch):
                fn.call("free", "void", 0, self._base(handle, base).load("ptr"))
            fn.call("free", "void", 0, handle.at(_JOB + workers.JOB_COUNTERS, "i64").load("ptr"))
            fn.call("pthread_mutex_destroy", "i32", 0, handle.at(_LOCK, "i64"))
            fn.call("free", "void", 0, handle)

    # Running

    def _run(self, status: _Status, place: int, handle: LlvmValue, sizes: LlvmValue, *lists: LlvmValue) -> None:
        fn, words = handle.fn, handle.at(_HANDLE_WORDS, "i64")
        status.fail_if(handle.is_null, Code.BAD_ARGUMENT)
        with status.while_ok():
            fn.call("pthread_mutex_lock", "i32", 0, handle.at(_LOCK, "i64"))
            self._take_sizes(status, words, sizes)
            job = read_row(JobRow, words.at(place, "i64"))
            counted = (job.first_input, job.inputs), (job.first_output, job.outputs)
            for addresses, (first, count) in zip(lists, counted, strict=True):
                status.fail_if(addresses.is_null & (count > 0), Code.BAD_ARGUMENT)
                with status.while_ok(), fn.loop(count) as each:
                    address = addresses.at(each.index, "i64").load("ptr")
                    status.fail_if(address.is_null, Code.BAD_ARGUMENT)
                    words.at(words.at(first + each.index, "i64").load("i64"), "i64").store(address)
            with status.while_ok():
                status.take(fn.call("do_job", "i32", 0, handle, _number(fn, place)))
            fn.call("pthread_mutex_unlock", "i32", 0, handle.at(_LOCK, "i64"))

    def _take_sizes(self, status: _Status, words: LlvmValue, sizes: LlvmValue) -> None:
        if self._tables.sizes:
            status.fail_if(sizes.is_null, Code.BAD_ARGUMENT)
        for number, (least, most, multiple_of) in enumerate(self._tables.sizes):
            with status.while_ok():
                size = sizes.at(number, "i64").load("i64")
                status.fail_if((size < least) | (size > most) | (size % multiple_of).ne(0), Code.BAD_SIZE)
                words.at(number, "i64").store(size)

    def _evaluate(self, status: _Status, table: SizedWords, words: LlvmValue) -> None:
        table.words.emit_evaluation(words)
        status.fail_if(words.at(table.disagreement, "i64").load("i64").ne(0), Code.BAD_SIZE)

    def _do_job(self, status: _Status, handle: LlvmValue, place: LlvmValue) -> None:
        """Scratch is followed by the job's steps."""
        fn, words, header = handle.fn, handle.at(_HANDLE_WORDS, "i64"), handle.at(_JOB, "i64")
        self._evaluate(status, self._tables.for_runs, words)
        job = read_row(JobRow, words.at(place, "i64"))
        threads = job.threads.intrinsic("smin", handle.at(_THREADS, "i64").load("i64"))
        scratch, counters = self._base(handle, self._tables.bases.scratch), header.at(workers.JOB_COUNTERS, "i64")
        needed = job.scratch_bytes + job.steps * (workers.STEP_WORDS * WORD_BYTES)
        with _growing(status, scratch, handle.at(_SCRATCH_BYTES, "i64"), needed, 1):
            self._words.emit_evaluation(words)
        count = job.steps * (threads + workers.SHARED_COUNTERS)
        with _growing(status, counters, header.at(workers.JOB_COUNTER_COUNT, "i64"), count, _PAIR_OF_LINES):
            fn.call("memset", "ptr", 0, counters.load("ptr"), fn.constant("i32", 0), count * _PAIR_OF_LINES)
        with status.while_ok():
            steps = scratch.load("ptr").at(job.scratch_bytes)
            fields = {
                workers.JOB_STEP_COUNT: job.steps,
                workers.JOB_THREADS: threads,
                workers.JOB_STEPS: steps,
                workers.JOB_FLUSHES: _number(fn, workers.flush_bits(self._target) * self._tables.flushes),
            }
            for position, value in fields.items():
                header.at(position, "i64").store(value)
            fn.call("write_steps", "void", 0, words, place, steps)
            fn.call("run", "void", 0, header, self._box(handle, 0))

    # Describing

    def _shape(self, status: _Status, sizes: LlvmValue, tensor: LlvmValue, shape: LlvmValue, length: LlvmValue) -> None:
        fn, table, places = sizes.fn, self._tables.for_shapes, self._tables.shapes
        words = fn.stack(table.words.bytes)
        table.words.emit_start(words)
        status.fail_if(tensor.is_null, Code.BAD_ARGUMENT)
        self._take_sizes(status, words, sizes)
        with status.while_ok():
            number = tensor.load("i32").to("i64")
            status.fail_if(number.below(len(places)).eq(0), Code.BAD_ARGUMENT)
            self._evaluate(status, table, words)
            with status.while_ok():
                row = words.at(fn.table(tuple(places)).at(number, "i64").load("i64"), "i64")
                with fn.when(length.is_null.eq(0)):
                    length.store(row.load("i64"))
                with fn.when(shape.is_null.eq(0)), fn.loop(row.at(1, "i64").load("i64")) as axes:
                    shape.at(axes.index, "i64").store(row.at(axes.index + 2, "i64").load("i64"))

    def _error(self, fn: LlvmFunction) -> None:
        texts = [each.encode().ljust(_MESSAGE_BYTES, b"\0") for each in (*MESSAGES.values(), _UNKNOWN_CODE)]
        number = fn.arguments[0].to("i64").intrinsic("umin", len(MESSAGES))
        fn.result = _text(fn, b"".join(texts)).at(number * _MESSAGE_BYTES)

    def _base(self, handle: LlvmValue, base: Index) -> LlvmValue:
        return handle.at(_HANDLE_WORDS + self._words.place(base), "i64")

    def _box(self, handle: LlvmValue, number: LlvmValue | int) -> LlvmValue:
        return handle.at(self._boxes, "i64").at(number * mailboxes.BOX_WORDS, "i64")


@contextlib.contextmanager
def _growing(status: _Status, block: LlvmValue, room: LlvmValue, needed: LlvmValue, unit_bytes: int) -> Iterator[None]:
    """Replace a block that has room for too few units. The body runs if there is then a new one."""
    fn = block.fn
    with status.while_ok(), fn.when(needed > room.load("i64")):
        fn.call("free", "void", 0, block.load("ptr"))
        status.take(fn.call("allocate", "i32", 0, needed * unit_bytes, block))
        room.store(status.code.eq(Code.OK).select(needed, 0))
        with status.while_ok():
            yield


def _number(fn: LlvmFunction, value: int) -> LlvmValue:
    return fn.constant("i64", value)


def _text(fn: LlvmFunction, data: bytes) -> LlvmValue:
    return fn.table(tuple(np.frombuffer(data + bytes(-len(data) % WORD_BYTES), "<i8").tolist()))
