"""Settles how the kernels of one pass share their scratch and their barriers on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convplan.codegen.cpu.kernel import KernelOutline
from convplan.execution.cpu_bands import BandsImage, thread_bytes_of
from convplan.memory.scratch import private_bytes


def in_one_job(codes: Sequence[Any], may_join: Sequence[bool]) -> list[Any]:
    """Give each thread the same scratch in every step, so that it stays in that core's cache.

    Steps that run side by side can then use it too. But only one of them can have scratch that all threads share.
    """
    buffers = [[] if isinstance(code, BandsImage) else KernelOutline(code.code).buffers for code in codes]
    needs = [thread_bytes_of(code) for code in codes if isinstance(code, BandsImage)]
    thread_bytes = max([*needs, *map(private_bytes, buffers)], default=0)
    found, group_shares = [], False
    for code, own, joins in zip(codes, buffers, may_join, strict=True):
        shares = any(buffer.home == "shared" for buffer in own)
        joins = joins and not (shares and group_shares)
        group_shares = shares or (joins and group_shares)
        found.append(code._replace(thread_bytes=thread_bytes, joins=joins))
    return found
