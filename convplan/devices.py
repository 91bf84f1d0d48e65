"""Where a layer runs."""

from __future__ import annotations

from typing import NamedTuple

from convplan.codegen.target import Target, host_target
from convplan.descriptor import one_of
from convplan.layouts.errors import UnsupportedError


class Device(NamedTuple):
    name: str
    target: Target


def open_device(device: object, isa: str | None = None) -> Device:
    if str(device).partition(":")[0] == "cuda":
        raise UnsupportedError(f"device={device!r}: this build has no CUDA back end; use device='cpu'")
    return Device(one_of(str(device), "device", ("cpu",)), host_target(isa))
