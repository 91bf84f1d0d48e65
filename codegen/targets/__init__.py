"""The two kinds of processor that code is planned and compiled for."""

from typing import TypeAlias

from convplan.codegen.targets.cpu import CpuTarget
from convplan.codegen.targets.gpu import GpuTarget

Target: TypeAlias = CpuTarget | GpuTarget
