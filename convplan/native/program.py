"""What tables are written from, whether that began as a layer, a network, a stream or an ONNX model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convplan.codegen.ir.index import Index, Int, index
from convplan.codegen.ir.sizes import SizeRange, renamed
from convplan.codegen.targets.cpu import CpuTarget
from convplan.network.building.graph import SAVED
from convplan.network.running.image import Choice, NetworkImage, PassImage
from convplan.network.running.stream_image import COLUMNS, StreamImage


class NativeSize(NamedTuple):
    """An entry of `sizes` in C."""

    name: str
    least: int
    most: int
    multiple_of: int
    formula: int  # one `Size` of the kernels, or a formula of those with which it must agree

    @classmethod
    def of(cls, name: str, size: SizeRange) -> NativeSize:
        return cls(name, size.least, size.most, size.multiple_of, size.size)


class NativeTensor(NamedTuple):
    name: str
    role: str | None  # None if only its shape is read
    dtype: str
    layout: str
    shape: tuple[int, ...]
    bytes: int

    @classmethod
    def dense(cls, name: str, role: str | None, shape: tuple[int, ...], dtype: Any) -> NativeTensor:
        return cls(name, role, dtype.name, "dense", shape, math.prod(shape) * dtype.itemsize)


class NativeStep(NamedTuple):
    code: Any  # a `KernelImage` or a `BandsImage`
    operands: Mapping[str, tuple[str, int]]  # these three as in `StepImage`
    runs_if: int = 1
    columns: str = ""

    def outside(self, formula: Int) -> Index:
        """A formula of the kernel's sizes, in the program's."""
        return renamed(index(formula), COLUMNS, self.columns) if self.columns else index(formula)


class NativePass(NamedTuple):
    inputs: Sequence[NativeTensor]
    outputs: Sequence[NativeTensor]
    steps: Sequence[NativeStep]
    offsets: Sequence[int] = ()  # these three as in `PassImage`
    arena_size: int = 0
    choices: Mapping[str, Choice] = {}

    @classmethod
    def of(cls, inputs: Sequence[NativeTensor], outputs: Sequence[NativeTensor], image: PassImage) -> NativePass:
        steps = [NativeStep(step.code, step.operands, step.runs_if, step.columns) for step in image.steps]
        return cls(inputs, outputs, steps, image.offsets, image.arena_size, image.choices)


class NativeProgram(NamedTuple):
    target: CpuTarget
    threads: int
    flushes: bool
    sizes: Sequence[NativeSize]
    passes: Mapping[str, NativePass]
    constants: memoryview
    stream: StreamImage | None = None

    @classmethod
    def of_stream(
        cls, image: NetworkImage, names: Sequence[tuple[str, str]], flushes: bool, constants: Any
    ) -> NativeProgram:
        """`names` pairs each of the user's names with its role. The stream's state is the last output."""
        stream, target = image.stream, image.target
        assert stream and isinstance(target, CpuTarget)

        def tensor(name: str, role: str, shape: tuple[int, ...]) -> NativeTensor:
            return NativeTensor.dense(name, role, shape, image.roles[role].element.dtype)

        inputs, outputs = (
            [tensor(name, role, side[role].shape) for name, role in names if role in side]
            for side in (stream.inputs, stream.outputs)
        )
        whole = NativePass.of(inputs, [*outputs, tensor(SAVED, SAVED, image.roles[SAVED].shape)], image.passes["fwd"])
        sizes = [NativeSize.of(each.name, each) for each in image.ranges]
        return cls(target, image.threads, flushes, sizes, {"fwd": whole}, constants.data, stream)

    @property
    def tensors(self) -> list[NativeTensor]:
        """In the order of their numbers in C."""
        return list(dict.fromkeys(tensor for each in self.passes.values() for tensor in (*each.inputs, *each.outputs)))


def function_ending(pass_name: str) -> str:
    return "run" if pass_name == "fwd" else pass_name
