"""Sends each call to an arrangement that fits it, and has more arrangements compiled where none does."""

from __future__ import annotations

import copy
import functools
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from convplan.codegen.compiling.workshop import Helper
from convplan.codegen.ir.sizes import REACH
from convplan.execution.forks import mend_after_fork
from convplan.frontend import ranges
from convplan.layouts.errors import BindError, ConvPlanError, DescriptorError, UnsupportedError
from convplan.layouts.memo import cached_property
from convplan.onnx.session.image import Outline, Shapes, TensorAxis
from convplan.onnx.session.ports import ModelInputs, changed_axes, shapes_in_words, shapes_of
from convplan.onnx.session.reader import MODULES, ModelReader
from convplan.onnx.session.running import NEVER_EMPTY, Arrangement, EmptyTensor, Lane, Misfit, RunSettings
from convplan.onnx.session.saving import SessionCode, SessionModel
from convplan.onnx.session.store import ModelStore, Parts

FAR_SECONDS = 5.0  # of calls far from every arrangement's own sizes, before one is compiled for them
_SMALL_MODEL_BYTES = 1 << 20
_MOST_EXAMPLES = 32  # of earlier calls, from which an arrangement learns which axes change


class _Kept(NamedTuple):
    arrangement: Arrangement
    parts: Parts
    data: bytes  # for `save`. Empty for the stand-in


class Dispatcher:
    _helper: Helper | None  # for the next order

    def __init__(self, model: SessionModel, code: SessionCode | None = None) -> None:
        """With saved `code`, the disk cache is not asked until more must be compiled."""
        self.source, self.settings, self._how = model.source, model.settings, model.how
        # If steady, no call runs on what a later arrangement replaces.
        self._is_steady = model.is_steady or model.settings.reproducible
        self._forget_threads()
        mend_after_fork(self, Dispatcher._forget_threads)
        self._first_reader: ModelReader | None = self.reader()  # until `open` ends
        self._saved = code
        self.outline = code.outline if code else self._store.outline
        self.inputs = ModelInputs(self.outline.inputs)
        self.handed_back = ""  # why ONNX Runtime last took a whole call, since the latest arrangement came
        self._kept: list[_Kept] = []
        self._stand_in: Arrangement | None = None
        self._can_stand_in = self.settings.can_hand_back
        self._lanes: list[Lane] = []  # those that no call is using
        self._orders = 0
        self._far_seconds = 0.0
        self._failure = ""  # why the latest order came to nothing

    @property
    def arrangements(self) -> list[Arrangement]:
        return [each.arrangement for each in self._kept]

    @property
    def code(self) -> SessionCode:
        return SessionCode(self.outline, [each.data for each in self._kept if each.data])

    @cached_property
    def _store(self) -> ModelStore:
        return ModelStore(self.source, self.settings, self._new_outline)

    def reader(self) -> ModelReader:
        return ModelReader(self.source, self.settings)

    def open(self) -> None:
        """Load what the cache has. Failing that, compile now if the sizes are known."""
        reader, self._first_reader = self._first_reader, None
        saved = [(Parts(), data) for data in self._saved.arrangements] if self._saved else []
        self._kept = [_Kept(self._loaded(data), parts, data) for parts, data in saved or self._store.arrangements()]
        self._saved = None
        compiles_now = self.settings.sizes is not None or self.inputs.are_fixed
        if self._kept or compiles_now or self.outline.is_all_handed_back or self.outline.departure:
            self._helper = None
        if self._kept:
            return
        if self.outline.is_all_handed_back:
            self._kept = [_Kept(self._opened_stand_in(), [], b"")]
        elif compiles_now:
            self._compile_here(None, reader)
        if not self._kept and self.outline.has_unknown_nodes:
            self._opened_stand_in()  # raises if ONNX Runtime lacks them too

    def run(self, feeds: Mapping[str, Any], run_options: Any) -> dict[str, Any]:
        """Return the model's results by name, among other tensors."""
        try:
            lane = self._lanes.pop()
        except IndexError:
            lane = Lane()
        try:
            lane.run_options = run_options
            return self._run_in(lane, feeds)
        finally:
            self._lanes.append(lane)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the compilation in the background, if any, and say whether it has ended."""
        return self._is_idle.wait(timeout)

    def _forget_threads(self) -> None:
        self._lock = threading.Lock()  # for the orders. It is never held for long
        self._compiling = threading.Lock()  # for calls that must compile for themselves
        self._opening = threading.Lock()  # for the stand-in
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._ordered_for: Shapes = {}
        self._next_order: Mapping[str, Any] | None = None
        self._helper = None

    def _new_outline(self) -> Outline:
        """A model that is new to the cache will need compiling, so a helper gets ready meanwhile."""
        if not self._first_reader:  # the session came from a file, and is open already
            return self.reader().outline()
        settings = self.settings
        in_background = settings.can_hand_back and settings.sizes is None and not self._is_steady
        if in_background and settings.threads > 1 and len(self.source.data) > _SMALL_MODEL_BYTES:
            self._helper = Helper(MODULES)
        return self._first_reader.outline()

    def _run_in(self, lane: Lane, feeds: Mapping[str, Any]) -> dict[str, Any]:
        while True:
            kept, shapes = self._kept, shapes_of(feeds)
            reason, why_not = "nothing was compiled for it yet", None
            for each in kept if self._is_steady or len(kept) < 2 else sorted(kept, key=_distance_from(shapes)):
                start = time.perf_counter()
                try:
                    results = each.arrangement.run(feeds, lane)
                except Misfit as misfit:
                    reason = str(misfit)
                    why_not = reason if isinstance(misfit, EmptyTensor) else why_not
                    continue
                if self._is_worth_its_own(shapes, time.perf_counter() - start):
                    self._order(feeds)
                return results
            why_not = why_not or self._why_not_compile(shapes)
            if self._may_stand_in(why_not):
                try:
                    return self._hand_back(lane, feeds, why_not or reason, orders=not why_not)
                except (DescriptorError, UnsupportedError):  # ONNX Runtime lacks what we have, such as a new opset
                    self._can_stand_in, self.handed_back = False, ""
                    self.wait()
            if self.settings.sizes is not None:
                raise BindError(f"{reason}, and a session with sizes= compiles no more; see its ranges in explain()")
            with self._compiling:
                if self._kept is kept:  # or another call has just compiled, perhaps what this one needs
                    return self._compile_and_run(lane, feeds)

    def _compile_and_run(self, lane: Lane, feeds: Mapping[str, Any]) -> dict[str, Any]:
        arrangement = self._compile_here(feeds)
        if arrangement is None:
            return self._hand_back(lane, feeds, "a convolution's input was empty", orders=False)
        try:
            return arrangement.run(feeds, lane)
        except Misfit as misfit:  # the model draws its shapes at random, which only ONNX Runtime does
            return self._hand_back(lane, feeds, str(misfit), orders=False)

    # ONNX Runtime as a stand-in

    def _why_not_compile(self, shapes: Shapes) -> str | None:
        if self.settings.sizes is not None:
            return f"{shapes_in_words(shapes)} lies outside the sizes that the session was given"
        if any(0 in shape for shape in shapes.values()) and not self.inputs.are_fixed:
            return NEVER_EMPTY
        if self._orders >= ranges.MOST_RANGES and self._is_idle.is_set() and not self.settings.reproducible:
            return self._failure or f"these sizes lie outside the {ranges.MOST_RANGES} ranges that were compiled"
        return None

    def _may_stand_in(self, why_not_compile: str | None) -> bool:
        if self.settings.reproducible and why_not_compile != NEVER_EMPTY and self.settings.sizes is not None:
            return False
        would_differ = self._is_steady or self.outline.departure
        return self._can_stand_in and bool(why_not_compile or not would_differ)

    def _hand_back(self, lane: Lane, feeds: Mapping[str, Any], reason: str, orders: bool) -> dict[str, Any]:
        if orders and not self._orders:  # opening the stand-in can take a second
            self._order(feeds)
            orders = False
        self.handed_back = self._failure or reason
        results = self._opened_stand_in().run(feeds, lane)
        if orders:  # only now, when the inputs are known to be valid
            self._order(feeds)
        return results

    def _opened_stand_in(self) -> Arrangement:
        assert self.outline.stand_in
        with self._opening:
            is_final = self.outline.is_all_handed_back
            how = self._how._replace(spins=self._how.spins and is_final, never_saturates=not is_final)
            self._stand_in = found = self._stand_in or self._loaded(self.outline.stand_in, how)
        return found

    # Compiling

    def _is_worth_its_own(self, shapes: Shapes, seconds: float) -> bool:
        """Whether to compile an arrangement for a call that ran in one whose plans and cuts suit other sizes."""
        if self._is_steady or self.outline.is_all_handed_back:
            return False
        nearest = min(self._kept, key=_distance_from(shapes))
        if _distance_from(shapes)(nearest) <= REACH or self._why_not_compile(shapes):
            return False
        self._far_seconds += seconds
        usual = {name: nearest.arrangement.example.get(name, ()) for name in shapes}
        was_a_warm_up = _elements(shapes) > REACH**2 * _elements(usual)
        return self._is_idle.is_set() and (was_a_warm_up or self._far_seconds > FAR_SECONDS)

    def _order(self, feeds: Mapping[str, Any]) -> None:
        """Compile for this call in the background. If that is busy, note the call in case it changes a held axis."""
        with self._lock:
            if not self._is_idle.is_set():
                if changed_axes(self._ordered_for, shapes_of(feeds)) - self._changed_next():
                    self._next_order = copy.deepcopy(feeds)
                return
            # It is no daemon: a short program waits for it at exit, so that the next one finds the cache filled.
            thread = threading.Thread(target=self._attend, args=[copy.deepcopy(feeds)], name="convplan", daemon=False)
            self._ordered_for, self._next_order = shapes_of(feeds), None
            self._is_idle.clear()
            try:
                thread.start()
            except RuntimeError:  # no thread can start now, so a later call will ask again
                self._is_idle.set()

    def _changed_next(self) -> set[TensorAxis]:
        return changed_axes(self._ordered_for, shapes_of(self._next_order or {}))

    def _attend(self, feeds: Mapping[str, Any] | None) -> None:
        try:
            while feeds is not None:
                arrangement = self._compile_in_helper(feeds)
                with self._lock:
                    is_outdated = arrangement is None or arrangement.held & self._changed_next()
                    feeds, self._next_order = self._next_order if is_outdated else None, None
                    self._ordered_for = shapes_of(feeds or {})
        finally:
            self._is_idle.set()

    def _compile_in_helper(self, feeds: Mapping[str, Any]) -> Arrangement | None:
        self._orders += 1
        helper, self._helper = self._helper or Helper(MODULES), None
        job = functools.partial(self.reader().arrangements, feeds, self._examples())
        try:
            made = helper.result_of(job)
            if made := job() if made is None else made:
                return self._add(made[0])
            self._orders -= 1  # the call was no use as an example, but a later one may be
        except (ConvPlanError, MemoryError) as error:
            self._failure = self.handed_back = f"compiling failed: {error}"
        return None

    def _compile_here(self, feeds: Mapping[str, Any] | None, reader: ModelReader | None = None) -> Arrangement | None:
        """Compile in the calling thread. That may have to wait for a call that shows all the model's shapes."""
        added = [self._add(data) for data in (reader or self.reader()).arrangements(feeds, self._examples())]
        self._orders += len(added)
        return added[0] if added else None

    def _examples(self) -> list[Shapes]:
        found = [example for each in self.arrangements for example in (*each.earlier, each.example)]
        return list({tuple(each.items()): each for each in found}.values())[-_MOST_EXAMPLES:]

    def _add(self, data: bytes) -> Arrangement:
        new = _Kept(self._loaded(data), self._store.write(data), data)
        distance = _distance_from(
            {name: shape for name, shape in new.arrangement.example.items() if name in self.inputs.ports}
        )
        with self._lock:
            others = [
                old
                for old in self._kept
                if self._is_steady or distance(old) > REACH or not new.arrangement.takes(old.arrangement.example)
            ]
            self._kept = [*others[1 - ranges.MOST_RANGES :], new]
            self._stand_in, self._far_seconds, self._failure, self.handed_back = None, 0.0, "", ""
        self._store.keep_only([each.parts for each in self._kept])
        return new.arrangement

    def _loaded(self, data: bytes, how: RunSettings | None = None) -> Arrangement:
        return Arrangement(self.source.decoded(data), how or self._how, self.outline.results.values())


def _distance_from(shapes: Shapes) -> Callable[[_Kept], float]:
    """A function that says by what factor an arrangement's own sizes differ from these, along the worst axis."""

    def distance(kept: _Kept) -> float:
        example = kept.arrangement.example
        pairs = [pair for name, shape in shapes.items() for pair in zip(shape, example.get(name, ()), strict=False)]
        return ranges.distance(pairs)

    return distance


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
