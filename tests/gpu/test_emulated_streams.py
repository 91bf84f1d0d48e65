"""The emulation keeps the order that CUDA promises, and no other."""

import ctypes
import sys

import numpy as np
import pytest


@pytest.fixture
def cuda(machine):
    return sys.modules["cupy"].cuda


@pytest.mark.parametrize(
    ("writer", "reader", "is_ordered"),
    [
        ("legacy", "blocking", True),
        ("blocking", "legacy", True),
        ("per thread", "legacy", True),
        ("blocking", "per thread", False),
        ("legacy", "non-blocking", False),
        ("non-blocking", "legacy", False),
        ("non-blocking", "non-blocking", True),
    ],
)
@pytest.mark.parametrize("with_event", [False, True])
def test_a_reader_sees_only_what_is_ordered_before_it(cuda, writer, reader, is_ordered, with_event):
    streams = {"legacy": cuda.Stream.null, "per thread": cuda.Stream.ptds}
    streams |= {"blocking": cuda.Stream(), "non-blocking": cuda.Stream(non_blocking=True)}
    with streams[writer]:
        array = sys.modules["cupy"].asarray(np.ones(1, "uint8"))
    if with_event:
        event = cuda.Event()
        cuda.runtime.eventRecord(event.ptr, streams[writer].ptr)
        cuda.runtime.streamWaitEvent(streams[reader].ptr, event.ptr)
    with streams[reader]:
        assert array.get()[0] == (1 if is_ordered or with_event else 255)


def test_a_later_writer_overtakes_a_reader_on_another_stream(cuda):
    array, seen = sys.modules["cupy"].asarray(np.full(1, 5, "uint8")), ctypes.c_uint8()
    cuda.runtime.deviceSynchronize()
    cuda.runtime.memcpyAsync(ctypes.addressof(seen), array.data.ptr, 1, 4, cuda.Stream(non_blocking=True).ptr)
    array -= 1
    cuda.runtime.deviceSynchronize()
    assert seen.value == 4


@pytest.mark.parametrize("on_its_own_stream", [True, False])
def test_freed_memory_lasts_only_for_the_work_of_its_own_stream(cuda, on_its_own_stream):
    array, seen = sys.modules["cupy"].asarray(np.full(1, 5, "uint8")), ctypes.c_uint8()
    cuda.runtime.deviceSynchronize()
    stream = 0 if on_its_own_stream else cuda.Stream(non_blocking=True).ptr
    cuda.runtime.memcpyAsync(ctypes.addressof(seen), array.data.ptr, 1, 4, stream)
    del array
    cuda.runtime.streamSynchronize(stream)
    assert seen.value == (5 if on_its_own_stream else 255)
