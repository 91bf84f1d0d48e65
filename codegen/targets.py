"""The two kinds of processor that code is planned and compiled for."""

from typing import TypeAlias

from convplan.codegen.cpu.target import CpuTarget
from convplan.codegen.cuda.target import GpuTarget

Target: TypeAlias = CpuTarget | GpuTarget
