"""Where a layer runs."""

from __future__ import annotations

import re
from typing import NamedTuple

from convplan.codegen.cpu.target import Target, host_target
from convplan.codegen.cuda.gpu import Gpu, open_gpu
from convplan.layouts.errors import DescriptorError, shown


class Device(NamedTuple):
    name: str
    target: Target
    gpu: Gpu | None = None


def open_device(device: object, isa: str | None = None) -> Device:
    name = str(device) if isinstance(device, str) or type(device).__module__ == "torch" else ""
    match = re.fullmatch(r"cpu|(cuda)(?::([0-9]{1,4}))?", name)
    if not match:
        raise DescriptorError(f"device={shown(device)} is not a device; use 'cpu', 'cuda' or, say, 'cuda:1'")
    if not (isa is None or isinstance(isa, str)):
        raise DescriptorError(
            f"isa={shown(isa)} is not the name of an instruction set; use one such as 'avx2', or None"
        )
    if not match[1]:
        return Device("cpu", host_target(isa))
    gpu = open_gpu(int(match[2]) if match[2] else None)
    if isa not in (None, gpu.target.isa):
        raise DescriptorError(f"isa={shown(isa)} is for CPUs, and {gpu.name} is {gpu.target.isa}; leave isa out")
    return Device(gpu.name, gpu.target, gpu)
