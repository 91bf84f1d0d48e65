"""Where a layer runs."""

from __future__ import annotations

import re
from typing import NamedTuple

from convplan.codegen.cuda.gpu import Gpu, open_gpu
from convplan.codegen.target import Target, host_target
from convplan.layouts.errors import DescriptorError


class Device(NamedTuple):
    name: str
    target: Target
    gpu: Gpu | None = None


def open_device(device: object, isa: str | None = None) -> Device:
    match = re.fullmatch(r"cpu|(cuda)(?::([0-9]{1,4}))?", str(device))
    if not match:
        raise DescriptorError(f"device={device!r:.100} is not a device; use 'cpu', 'cuda' or, say, 'cuda:1'")
    if not match[1]:
        return Device("cpu", host_target(isa))
    gpu = open_gpu(int(match[2]) if match[2] else None)
    if isa not in (None, gpu.target.isa):
        raise DescriptorError(f"isa={isa!r:.100} is for CPUs, and {gpu.name} is {gpu.target.isa}; leave isa out")
    return Device(gpu.name, gpu.target, gpu)
