"""What every solver provides."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from convplan.codegen.cpu.cores import MAX_THREADS
from convplan.codegen.cpu.target import Target
from convplan.codegen.program import Program
from convplan.layouts.errors import DescriptorError, shown
from convplan.problem.contraction import Contraction
from convplan.solvers.cost.cpu import Costs, Estimate

Knobs = TypeVar("Knobs")


class Solver(ABC, Generic[Knobs]):
    """One way to compute a contraction. Its methods are pure and compile nothing."""

    name: ClassVar[str]
    algorithm: ClassVar[str]
    knob_type: type[Knobs]  # a frozen dataclass

    def __init__(self, problem: Contraction, target: Target, threads: int) -> None:
        self.problem, self.target, self.threads = problem, target, threads
        self.costs = Costs(target, threads)

    @abstractmethod
    def declines(self) -> str | None:
        """Why this solver cannot take the problem, if it cannot."""

    @abstractmethod
    def candidates(self) -> Iterator[Knobs]:
        """Valid and local knobs that are worth estimating."""

    @abstractmethod
    def check(self, knobs: Knobs) -> None:
        """Raise unless `lower` can take these knobs."""

    @abstractmethod
    def estimate(self, knobs: Knobs) -> Estimate: ...

    @abstractmethod
    def lower(self, knobs: Knobs) -> Program: ...

    @abstractmethod
    def reasons(self, knobs: Knobs) -> list[str]:
        """The choices in words."""

    def is_local(self, knobs: Knobs) -> bool:
        """Whether each result depends only on what it reads by definition, along the axes that ask for that."""
        return True

    def knobs_from(self, values: Mapping[str, Any]) -> Knobs:
        names = [field.name for field in dataclasses.fields(self.knob_type)]  # type: ignore[arg-type]
        require(sorted(values) == sorted(names), f"the {self.name} solver's knobs are {', '.join(names)}")
        require_count("threads", values.get("threads", 1), MAX_THREADS)  # a GPU solver has no such knob
        knobs = self.knob_type(**values)
        self.check(knobs)
        return knobs


def require(condition: object, reason: str) -> None:
    if not condition:
        raise DescriptorError(f"plan is not valid for this layer: {reason}")


def require_count(name: str, value: Any, most: int, least: int = 1) -> None:
    require(type(value) is int and least <= value <= most, f"{name} is {shown(value)}; use {least} to {most}")


def require_choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    fits = any(type(value) is type(option) and value == option for option in allowed)
    require(fits, f"{name} is {shown(value)}; use {' or '.join(map(repr, allowed))}")


def require_tile(knobs: Any, vectors: int) -> None:
    require_count("tile_height", knobs.tile_height, 32)
    require_count("tile_width", knobs.tile_width, min(vectors, 8))


def require_block(value: Any, sizes: Collection[int], points: int) -> None:
    require(isinstance(value, tuple) and len(value) == len(sizes), f"block is {shown(value)}; give {len(sizes)} sizes")
    for size, most in zip(value, sizes, strict=True):
        require_count("a size in block", size, most)
    require(math.prod(value) <= points, f"block is {shown(value)}; use at most {points} points in all")
