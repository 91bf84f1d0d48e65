"""What a C object is written from, whether that began as a layer, a network or an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convplan.codegen.ir.sizes import SizeRange
from convplan.codegen.targets.cpu import CpuTarget
from convplan.network.running.image import PassImage


class CSize(NamedTuple):
    """An entry of `sizes` in C."""

    name: str
    least: int
    most: int
    multiple_of: int
    formula: int  # one `Size` of the kernels, or a formula of those with which it must agree

    @classmethod
    def of(cls, name: str, size: SizeRange) -> CSize:
        return cls(name, size.least, size.most, size.multiple_of, size.size)


class CTensor(NamedTuple):
    name: str
    role: str | None  # None if only its shape is read
    dtype: str
    layout: str
    shape: tuple[int, ...]
    bytes: int


class CStep(NamedTuple):
    code: Any  # a `KernelImage` or a `BandsImage`
    operands: Mapping[str, tuple[str, int]]  # as in `StepImage`


class CPass(NamedTuple):
    inputs: Sequence[CTensor]
    outputs: Sequence[CTensor]
    steps: Sequence[CStep]
    offsets: Sequence[int] = ()  # as in `PassImage`
    arena_size: int = 0

    @classmethod
    def of(cls, inputs: Sequence[CTensor], outputs: Sequence[CTensor], image: PassImage) -> CPass:
        steps = [CStep(step.code, step.operands) for step in image.steps]
        return cls(inputs, outputs, steps, image.offsets, image.arena_size)


class CProgram(NamedTuple):
    target: CpuTarget
    threads: int
    flushes: bool
    sizes: Sequence[CSize]
    passes: Mapping[str, CPass]
    constants: memoryview

    @property
    def tensors(self) -> list[CTensor]:
        """In the order of their numbers in C."""
        return list(dict.fromkeys(tensor for each in self.passes.values() for tensor in (*each.inputs, *each.outputs)))


def function_ending(pass_name: str) -> str:
    return "run" if pass_name == "fwd" else pass_name
