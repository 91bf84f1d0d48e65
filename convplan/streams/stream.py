"""The `Stream` handle, and `create_stream`."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import Sizes
from convplan.execution.forks import mend_after_fork
from convplan.layouts.checks import whole_number
from convplan.layouts.elements import UINT8
from convplan.layouts.errors import BindError, DescriptorError, UnsupportedError, shown
from convplan.memory.arrays import Array, address, allocate
from convplan.network.building.graph import SAVED, Graph
from convplan.network.compiling.cached import checked_graph, checked_request
from convplan.network.running.saving import plain_options
from convplan.network.running.stream_image import LONGEST_CHUNK, sizes_at
from convplan.planning.decisions import Heuristic
from convplan.streams import chunks
from convplan.streams.compiled import CompiledStream, StreamModel, shared_model


class Stream:
    """One signal on its way through a network. It holds only its history; the code and constants are shared."""

    _held: dict[str, Array]  # the latest of each input that has no axis of time

    def __init__(self, model: StreamModel) -> None:
        self._model = model
        self._new_lock()
        mend_after_fork(self, Stream._new_lock)
        self._take(model.first)
        self._start_signal()

    def push(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Take the next chunk of each input. Returns, in new arrays, the results that it decides."""
        with self._lock:
            self._check_unbroken()
            model, code = self._model, self._code
            arrays = chunks.arrays_by_role(model, inputs, self._held)
            if model.ranges and not self._time:
                code = model.for_sizes(chunks.other_sizes(model, arrays))
            length = chunks.chunk_length(model, code, arrays)
            if code is not self._code:
                self._take(code)
            return self._run(arrays, length) if length <= LONGEST_CHUNK else self._in_pieces(arrays, length)

    def finish(self) -> dict[str, Array]:
        """End the signal, and return the rest of its results. The next push begins a new one."""
        with self._lock:
            self._check_unbroken()
            self._check_ending()
            results = self._run(self._held, 0, ends=self._time > 0)
            self._start_signal()
            return results

    def reset(self) -> None:
        """Drop the signal so far, without its remaining results."""
        with self._lock:
            self._start_signal()

    def copy(self) -> Stream:
        """Another stream at the same point of the signal. It shares the compiled network, and goes on by itself."""
        with self._lock:
            other = Stream(self._model)
            other._take(self._code)
            if self._time:
                other._state[...] = self._state
            other._time, other._counts, other._held = self._time, self._counts, self._held
            other._is_broken = self._is_broken
            return other

    @property
    def state_size(self) -> int:
        """The bytes of history that this stream holds, however long its signal is."""
        return self._state.size

    def explain(self) -> str:
        """Describe the steps of a push, the state, and how much of the signal each output waits for."""
        return self._code.image.explanation

    def save(self, path: Any) -> None:
        """Write the graph and its machine code to one file. `convplan.load` gives a stream at the start of a signal."""
        code, model = self._code, self._model.model
        model._replace(options={**model.options, "sizes": code.others}).save(path, code.image)

    def __copy__(self) -> Stream:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Stream:
        return self.copy()

    def __reduce__(self) -> Any:
        raise UnsupportedError("a Stream holds machine code and cannot be pickled; save it")

    def __repr__(self) -> str:
        return f"<Stream from {list(self._model.inputs)} to {list(self._model.outputs)} at {self._time}>"

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    def _take(self, code: CompiledStream) -> None:
        state = allocate(code.image.roles[SAVED].shape, UINT8.dtype, zeroed=False)
        self._code, self._state, self._state_at = code, state, address(state)

    def _start_signal(self) -> None:
        self._time, self._counts = 0, [0] * len(self._code.stream.outputs)  # the columns of each output so far
        self._held = {}
        self._is_broken = False

    def _run(self, arrays: Mapping[str, Array], length: int, ends: bool = False) -> dict[str, Array]:
        code, time = self._code, self._time + length
        sizes = sizes_at(code.stream.definitions, time)
        counts = [sizes.of(each.total) if ends else each.count_at(sizes) for each in code.output_clocks]
        results = [
            np.empty((*before, count - earlier, *after), dtype)
            for (before, after, dtype), count, earlier in zip(code.output_shapes, counts, self._counts, strict=True)
        ]
        self._is_broken = True  # until the results are whole, and all that is kept agrees with the history again
        if length or ends:
            inputs = [address(arrays[role]) if role in arrays else 0 for role in code.stream.inputs]
            try:
                code.program.run([self._time, length, ends, *inputs, *map(address, results), self._state_at])
            except MemoryError:
                self._is_broken = False
                raise
        by_name = self._model.by_name(results)
        self._held = {role: arrays[role] for role in code.held_roles if role in arrays}
        self._time, self._counts = time, counts
        self._is_broken = ends  # an ended signal can only be followed by a new one
        return by_name

    def _in_pieces(self, arrays: Mapping[str, Array], length: int) -> dict[str, Array]:
        parts, code = [], self._code
        for start in range(0, length, LONGEST_CHUNK):
            stop, piece = min(start + LONGEST_CHUNK, length), dict(arrays)
            for role, (before, rate, _) in code.input_shapes.items():
                if rate:
                    piece[role] = arrays[role][*[slice(None)] * len(before), start * rate : stop * rate].copy()
            try:
                parts.append(self._run(piece, stop - start))
            except BaseException:
                self._is_broken |= bool(start)
                raise
        axes = {name: code.stream.outputs[role].axis for name, (role, _) in self._model.outputs.items()}
        return {name: np.concatenate([part[name] for part in parts], axis) for name, axis in axes.items()}

    def _check_ending(self) -> None:
        """Raise if the model would refuse a signal of this length."""
        stream, time, label = self._code.stream, self._time, self._model.options["label"]
        if time % stream.multiple_of:
            raise BindError(
                f"this signal has {label}={time}, and the model takes only multiples of {stream.multiple_of}; push "
                f"{-time % stream.multiple_of} more, or call reset"
            )
        if time and sizes_at(stream.definitions, time).of(stream.margin) < 0:
            raise BindError(
                f"this signal has {label}={time}, which is too short for the model; push more, or call reset"
            )

    def _check_unbroken(self) -> None:
        if self._is_broken:
            raise BindError("a push was interrupted, so some results of this signal are lost; call reset")


def create_stream(
    graph: Graph,
    axis: str,
    *,
    chunk: int | None = None,
    sizes: Mapping[str, int] | None = None,
    heuristic: Heuristic | None = None,
    **keywords: Any,
) -> Stream:
    """A stream along the `Size` that is called `axis`. Its plans suit chunks of length `chunk`, and any length works.

    `sizes` gives the other sizes that are compiled for now. The other keywords are `create_network`'s.
    """
    if (device := keywords.pop("device", "cpu")) != "cpu":
        raise UnsupportedError(f"device={shown(device)}; a stream runs on the CPU, so leave it out")
    if not isinstance(axis, str):
        raise DescriptorError(f"axis is a {type(axis).__name__}; pass the name of a Size, such as 'time'")
    inputs, outputs = ({name: name for name in side} for side in (checked_graph(graph)._inputs, graph._outputs))
    return open_stream(graph, Naming(axis, axis, inputs, outputs), chunk, sizes, keywords, heuristic)


class Naming(NamedTuple):
    """How a graph stands for the user's model."""

    axis: str  # the name of the `Size`
    label: str  # the user's name for it
    inputs: Mapping[str, str | None]  # the role of each name. An input that nothing reads has none
    outputs: Mapping[str, str]
    booleans: Sequence[str] = ()  # the names of those that the graph has as uint8
    shortest: int = 1  # a model may do something else with shorter signals than its graph does


def open_stream(
    graph: Graph,
    naming: Naming,
    chunk: Any,
    sizes: Any,
    keywords: Mapping[str, Any],
    heuristic: Heuristic | None = None,
) -> Stream:
    others = [each for each in graph._ranges if each.name != naming.axis]
    if len(others) == len(graph._ranges):
        known = (
            f"use {' or '.join(repr(each.name) for each in others)}" if others else "put a convplan.Size in its inputs"
        )
        raise DescriptorError(f"this graph has no Size called {shown(naming.axis)}; {known}")
    if not isinstance(sizes, Mapping | None):
        raise DescriptorError(f"sizes={shown(sizes)} must be a dict such as {{'batch': 4}}")
    given = Sizes.checked(others, {each.name: each.typical for each in others} | dict(sizes or {})).given
    options = {
        **plain_options(checked_request(**keywords), keywords),
        "sizes": given,
        "chunk": None if chunk is None else whole_number(chunk, "chunk", 1),
        **naming._asdict(),
    }
    return Stream(shared_model(graph, options, heuristic))
