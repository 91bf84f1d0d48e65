"""A model's outline and its arrangements, as plain values that the disk cache can hold.

An **arrangement** is one division of the model into pieces, each compiled for as wide a range of sizes as it allows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from convplan.memory.arrays import Array
from convplan.onnx.session.ports import ModelMetadata, NodeArg, Port

if TYPE_CHECKING:
    from convplan.codegen.targets.cpu import CpuTarget
    from convplan.network.running.image import NetworkImage

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]  # by the tensors' names
TensorAxis: TypeAlias = tuple[str, int]  # a tensor's name, and the number of an axis


class SessionSettings(NamedTuple):
    """All that decides a model's arrangements, besides the model and the calls."""

    threads: int
    algorithm: str
    can_hand_back: bool  # whether nodes and calls may fall back to ONNX Runtime
    sizes: Mapping[str, tuple[int, int]] | None = None  # the least and the most, if the user has given them
    fed_initializers: frozenset[str] = frozenset()
    precision: str = "highest"
    reproducible: bool = False
    target: CpuTarget | None = None  # to compile ahead of time for another processor than this one


class Outline(NamedTuple):
    """What a session knows of its model before anything is compiled."""

    inputs: Sequence[Port]
    outputs: Sequence[NodeArg]
    overridable: Sequence[Port]  # the initializers that a call may feed
    metadata: ModelMetadata
    results: Mapping[str, str]  # the tensor for each output
    has_unknown_nodes: bool  # which ONNX Runtime may lack too
    has_bytes: bool  # whether the model is quantised
    is_all_handed_back: bool  # then no size gives another arrangement than the stand-in
    stand_in: bytes | None  # the encoded arrangement in which ONNX Runtime runs everything
    departure: str | None  # why that would give other results than convplan does
    canary: bytes  # a model that shows whether options replace its initializers


class RuntimeModel(NamedTuple):
    """A model for ONNX Runtime. It may hold several pieces, which then share a thread pool and an arena."""

    serialised: bytes
    lent: Mapping[str, Array]  # its large initializers


class RuntimePiece(NamedTuple):
    model: int  # its number in the arrangement
    inputs: Sequence[str]
    outputs: Sequence[str]
    fetched: Sequence[str]  # the outputs' names in that model
    switch: str | None  # the input that turns this piece on


class NetworkOutput(NamedTuple):
    role: str
    shape: tuple[int, ...]
    dtype: Any


class NetworkPiece(NamedTuple):
    inputs: Mapping[str, tuple[tuple[int, ...], Any]]  # the shape, which may have `Size`s, and the type
    assumed: Mapping[str, Array]  # the inputs whose values are compiled in
    roles: Mapping[str, str]  # the input that each role of the network takes
    outputs: Sequence[str]
    results: Sequence[Any]  # for each output: a `NetworkOutput`, or an array or `Numbers` that needs no network
    network: NetworkImage | None
    constants: Sequence[Array]


class Branch(NamedTuple):
    arrangement: ArrangementImage
    inputs: Sequence[str]
    results: Sequence[str]  # its tensor for each output of the If


class BranchPiece(NamedTuple):
    """An If whose condition is known only as the model runs."""

    condition: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    branches: Mapping[bool, Branch]  # without one that could not run at the sizes of the example


class ArrangementImage(NamedTuple):
    pieces: Sequence[NetworkPiece | RuntimePiece | BranchPiece]
    runtime_models: Sequence[RuntimeModel]
    example: Shapes  # of the model's inputs and of the tensors that cross cuts, in the call that it was made for
    earlier: Sequence[Shapes]  # the examples of the arrangements before it, which show the axes that change
    held: frozenset[TensorAxis]  # the open axes of the model's inputs that it keeps fixed, for speed
    explanation: str
