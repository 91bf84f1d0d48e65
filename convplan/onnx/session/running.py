"""An arrangement loaded into this process. Any number of threads may run it at once, each in a `Lane` of its own."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import Sizes
from convplan.frontend.ranges import Pattern, with_latest
from convplan.layouts.errors import BindError
from convplan.memory.arrays import Array, address, allocate
from convplan.memory.device import HOST
from convplan.network.running.compiled import CompiledNetwork
from convplan.network.running.workspace import Workspace
from convplan.onnx.session.fallback import RuntimeSession, runtime_options
from convplan.onnx.session.image import (
    ArrangementImage,
    BranchPiece,
    NetworkOutput,
    NetworkPiece,
    RuntimePiece,
    Shapes,
    TensorAxis,
)
from convplan.onnx.session.ports import shapes_in_words
from convplan.onnx.translating.operands import Numbers

NEVER_EMPTY = "convplan runs only tensors that are not empty"
_ON = np.array(True)


class RunSettings(NamedTuple):
    """How pieces run. None of this is compiled in."""

    threads: int
    flushes: bool = False  # whether subnormal numbers count as zero
    has_arena: bool = True  # whether ONNX Runtime keeps its memory between calls
    spins: bool = True  # whether ONNX Runtime's threads may spin between calls
    never_saturates: bool = False  # whether ONNX Runtime must sum products of bytes exactly, as convplan does


class Misfit(Exception):
    """A call lies outside what a piece was compiled for."""


class EmptyTensor(Misfit):
    """A network was given an empty tensor, which no compilation would change."""


class Lane:
    """The memory of one call at a time: the networks' scratch, and their steps at the sizes of the latest calls."""

    def __init__(self) -> None:
        self.workspace = Workspace()
        # Weak, so that an arrangement which the session drops takes its code and its weights with it.
        self.sized = weakref.WeakKeyDictionary[_Network, dict[Any, _SizedNetwork]]()
        self.run_options: Any = None  # of the present call


class Arrangement:
    def __init__(self, image: ArrangementImage, settings: RunSettings, results: Collection[str]) -> None:
        self.example, self.earlier = image.example, image.earlier
        self.held, self.explanation = image.held, image.explanation
        settings = settings._replace(spins=settings.spins and len(image.pieces) == 1)
        sessions = [RuntimeSession(each, _runtime_options(settings)) for each in image.runtime_models]
        self.pieces = [_loaded(each, settings, sessions) for each in image.pieces]
        last_readers = {name: piece for piece in self.pieces for name in piece.inputs if name not in results}
        self._spent = {piece: [name for name, last in last_readers.items() if last is piece] for piece in self.pieces}

    def run(self, feeds: Mapping[str, Any], lane: Lane) -> dict[str, Any]:
        """Return the model's results by name, among other tensors, or raise a `Misfit`."""
        tensors = dict(feeds)
        for piece in self.pieces:
            if lane.run_options is not None and lane.run_options.terminate:
                raise BindError("the run was stopped, because run_options.terminate is set")
            try:
                tensors.update(zip(piece.outputs, piece.run(tensors, lane), strict=True))
            except BindError as error:  # such as a tensor that crosses a cut with another rank than before
                if len(self.pieces) == 1:
                    raise
                raise Misfit(str(error)) from None
            for name in self._spent[piece]:
                tensors.pop(name, None)
        return tensors

    def takes(self, shapes: Shapes) -> bool:
        """Whether its networks are known to take the call that had these shapes."""
        return all(each.takes(shapes) for each in self.pieces)


def distinct_results(tensors: Mapping[str, Any], wanted: Sequence[str]) -> list[Any]:
    """The wanted tensors. One that is wanted twice is copied."""
    results, seen = [], set()
    for name in wanted:
        results.append(copy.deepcopy(tensors[name]) if name in seen else tensors[name])
        seen.add(name)
    return results


def _loaded(piece: Any, settings: RunSettings, sessions: Sequence[RuntimeSession]) -> _Network | _Runtime | _Branches:
    if isinstance(piece, NetworkPiece):
        return _Network(piece, settings.flushes)
    if isinstance(piece, BranchPiece):
        return _Branches(piece, settings._replace(spins=False))
    return _Runtime(piece, sessions[piece.model])


def _runtime_options(settings: RunSettings) -> Any:
    entries = {
        "session.force_spinning_stop": not settings.spins,  # or idle threads hold the cores that convplan needs
        "session.set_denormal_as_zero": settings.flushes,
        "session.x64quantprecision": settings.never_saturates,
    }
    options = runtime_options(settings.threads, {key: "1" for key, is_on in entries.items() if is_on})
    options.enable_cpu_mem_arena = settings.has_arena
    options.enable_mem_pattern = False  # it would keep a pattern for every size that it has met
    return options


class _Runtime:
    def __init__(self, piece: RuntimePiece, session: RuntimeSession) -> None:
        self.inputs, self.outputs = piece.inputs, piece.outputs
        self._session, self._fetched = session, list(piece.fetched)
        self._switches = {piece.switch: _ON} if piece.switch else {}

    def run(self, tensors: Mapping[str, Any], lane: Lane) -> Sequence[Any]:
        feeds = {name: tensors[name] for name in self.inputs if name in tensors}
        return self._session.run(self._fetched, feeds | self._switches, lane.run_options)

    def takes(self, shapes: Shapes) -> bool:
        return True


class _Branches:
    def __init__(self, piece: BranchPiece, settings: RunSettings) -> None:
        self.inputs, self.outputs, self._piece = piece.inputs, piece.outputs, piece
        self._arrangements = {
            holds: Arrangement(each.arrangement, settings, each.results) for holds, each in piece.branches.items()
        }

    def run(self, tensors: Mapping[str, Any], lane: Lane) -> Sequence[Any]:
        condition = tensors[self._piece.condition]
        if condition.size != 1:
            raise BindError(f"the condition of an If has shape {list(condition.shape)}; it must be one boolean")
        holds = bool(condition.item())
        if holds not in self._arrangements:
            raise Misfit("the branch that this call takes was not compiled")
        branch = self._piece.branches[holds]
        results = self._arrangements[holds].run({name: tensors[name] for name in branch.inputs}, lane)
        return distinct_results(results, branch.results)

    def takes(self, shapes: Shapes) -> bool:
        return len(self._arrangements) == 2 and all(each.takes(shapes) for each in self._arrangements.values())


class _Network:
    def __init__(self, piece: NetworkPiece, flushes: bool) -> None:
        self.inputs, self.outputs, self.roles, self.results = piece.inputs, piece.outputs, piece.roles, piece.results
        self.code = piece.network and CompiledNetwork(piece.network, piece.constants, HOST, flushes).passes["fwd"]
        self._assumed = piece.assumed
        self._pattern = Pattern(_by_axis({name: shape for name, (shape, _) in piece.inputs.items()}))

    def run(self, tensors: Mapping[str, Any], lane: Lane) -> Sequence[Any]:
        for name, values in self._assumed.items():
            if not np.array_equal(tensors[name], values, equal_nan=True):
                raise Misfit(f"a network was compiled for other values of {name}")
        key = tuple([(tensors[name].shape, tensors[name].dtype) for name in self.inputs])
        known = lane.sized.get(self, {})
        if (found := known.get(key)) is None:
            found = _SizedNetwork(self, self._sizes_of(tensors))
            lane.sized[self] = with_latest(known, key, found)
        return found.run(tensors, lane.workspace)

    def takes(self, shapes: Shapes) -> bool:
        own = {name: shapes[name] for name in self.inputs if name in shapes}
        return not self._assumed and self._pattern.sizes_for(_by_axis(own)) is not None

    def _sizes_of(self, tensors: Mapping[str, Any]) -> Sizes:
        shapes = {name: tensors[name].shape for name in self.inputs}
        sizes = self._pattern.sizes_for(_by_axis(shapes))
        if sizes is None and any(0 in shapes[name] and 0 not in own for name, (own, _) in self.inputs.items()):
            raise EmptyTensor(NEVER_EMPTY)
        if sizes is None or any(tensors[name].dtype != dtype for name, (_, dtype) in self.inputs.items()):
            raise Misfit(f"no network was compiled for {shapes_in_words(shapes)}")
        return sizes


def _by_axis(shapes: Shapes) -> dict[TensorAxis, int]:
    return {(name, axis): length for name, shape in shapes.items() for axis, length in enumerate(shape)}


class _SizedNetwork:
    """A network at one size, with its memory planned."""

    def __init__(self, network: _Network, sizes: Sizes) -> None:
        self._roles = network.roles
        self._code = network.code and network.code.at(sizes)
        self._results = [_at(each, sizes) for each in network.results]

    def run(self, tensors: Mapping[str, Array], workspace: Workspace) -> list[Array]:
        inputs = {role: np.require(tensors[name], requirements=("C", "A")) for role, name in self._roles.items()}
        addresses = {role: address(array) for role, array in inputs.items()}
        results = []
        for each in self._results:
            if isinstance(each, NetworkOutput):
                results.append(allocate(each.shape, each.dtype, zeroed=False))
                addresses[each.role] = address(results[-1])
            else:
                results.append(each.copy())
        if self._code:
            workspace.run(self._code, addresses)
        return results


def _at(result: Any, sizes: Sizes) -> Any:
    if isinstance(result, Numbers):
        return np.array(sizes.fixed(tuple(result.items.flat)), result.dtype).reshape(result.shape)
    return result._replace(shape=sizes.all_of(result.shape)) if isinstance(result, NetworkOutput) else result
