"""Telling a busy machine from an idle one, on made-up counts."""

import io
import os
import sys
import types

import pytest

from convplan.tuning import other_programs

READING = other_programs._reading  # which conftest.py replaces


@pytest.fixture
def is_disturbed(monkeypatch):
    """`work` has the seconds that each core worked, of which `own` were this process's."""

    def judge(threads, seconds, work, own, allowed=None, stolen=0, rest=None):
        def counts(work, rest, stolen):
            rows = [
                f"cpu{i} {round(100 * w)} 0 0 {round(100 * rest(w))} 0 0 0 {stolen} 0 0\n" for i, w in enumerate(work)
            ]
            return io.StringIO("".join(["cpu  9 9 9 9 9 9 9 9 0 0\n", *rows, "intr 5\n"]))

        files = [
            counts([0] * len(work), lambda w: 0, 0),
            counts(work, rest or (lambda w: seconds - w - stolen), round(100 * stolen)),
        ]
        clock = types.SimpleNamespace(perf_counter=iter([0, seconds]).__next__, process_time=iter([0, own]).__next__)
        system = types.SimpleNamespace(sched_getaffinity=lambda _: allowed or range(len(work)), sysconf=lambda _: 100)
        monkeypatch.setattr(other_programs, "open", lambda _: files.pop(0), raising=False)
        for name, value in (("time", clock), ("os", system), ("_reading", READING)):
            monkeypatch.setattr(other_programs, name, value)
        return other_programs.LoadWatch(threads).is_disturbed()

    return judge


def test_only_the_work_of_others_counts(is_disturbed):
    assert is_disturbed(2, 1, [1, 1], own=1) and is_disturbed(2, 1, [1, 1], own=1.8)
    assert not is_disturbed(2, 1, [1, 1], own=1.95) and not is_disturbed(2, 1, [0.5, 0.1], own=0.6)
    assert not is_disturbed(2, 1, [0.7, 0.7], own=1.4, stolen=0.3)


def test_others_may_use_cores_that_are_spare_or_not_ours(is_disturbed):
    assert not is_disturbed(2, 1, [1] * 4 + [0] * 12, own=2) and is_disturbed(2, 1, [1] * 16, own=2)
    assert not is_disturbed(2, 1, [1] * 4, own=2, allowed={0, 1})
    assert is_disturbed(1, 1, [1, 1], own=1) and is_disturbed(64, 1, [1] * 64, own=63)


def test_neither_rounding_nor_a_sandbox_without_counts_looks_busy(is_disturbed):
    assert not is_disturbed(2, 0.01, [0.01, 0.01], own=0.001)
    assert not is_disturbed(2, 1, [0, 0], own=1, rest=lambda _: 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_this_system_is_read():
    assert 1 <= READING().cores <= len(os.sched_getaffinity(0))
