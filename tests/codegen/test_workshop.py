"""Helper processes make entries of the cache, and nothing depends on them or outlives them."""

import concurrent.futures
import functools
import os
import signal
import subprocess
import sys
import time

import pytest

from convplan.codegen.compiling import cache, workshop
from convplan.codegen.compiling.workshop import Workshop

SCRIPT = """
import multiprocessing, sys
import numpy as np
import convplan
from convplan.codegen.compiling import workshop

print("the script runs", flush=True)
workshop.JOBS_PER_HELPER = 1

def work():
    graph = convplan.Graph()
    y = graph.input("x", (1, 2, 4, 4))
    for channels in range(3, 9):
        w = np.ones((channels, y.shape[1], 1, 1))
        y = graph.add(convplan.ConvDescriptor(y.shape, w.shape), input=y, filter=w)
    graph.output("y", y)
    network, y = convplan.create_network(graph, threads=2), np.empty(y.shape, "f")
    network.bind(x=np.ones((1, 2, 4, 4), "f"), y=y)
    network.execute("fwd")
    print(y.max(), [name in sys.modules for name in ("convplan.codegen.cpu.emit", "convplan.solvers.registry")])

daemon = multiprocessing.get_context("fork").Process(target=work, daemon=True)
daemon.start()
daemon.join()
"""


@pytest.fixture(autouse=True)
def eager_helpers(no_helper_processes, monkeypatch):
    monkeypatch.setattr(workshop, "JOBS_PER_HELPER", 1)


def process_id(number, fails_outside=None):
    def make():
        print("which must not reach the pipe")
        if fails_outside not in (None, os.getpid()):
            os._exit(1)
        return b"%d" % os.getpid()

    return cache.Entry(["process id", number], make)


def makers(recipes):
    """Who made each, when a helper has had the first turn. Also the helpers."""
    with Workshop(2) as shop:
        shop.order(recipes)
        concurrent.futures.wait(list(shop._ordered.values())[: len(shop._helpers)], timeout=120)
        shop.finish("testing")
        return [int(cache.cached(*recipe())) for recipe in recipes], [process for process, _ in shop._helpers]


@pytest.mark.parametrize("megabytes", ["0", "16"])
def test_a_helper_makes_entries_with_or_without_a_disk(megabytes, monkeypatch):
    monkeypatch.setenv("CONVPLAN_CACHE_MB", megabytes)
    recipes = [functools.partial(process_id, number) for number in range(4)]
    found, (helper,) = makers(recipes)
    assert found[0] == helper.pid and helper.returncode is not None
    if megabytes != "0":
        assert makers(recipes) == (found, [])


def test_what_a_helper_dies_of_is_made_here():
    found, _ = makers([functools.partial(process_id, number, os.getpid()) for number in range(3)])
    assert found == [os.getpid()] * 3


def test_a_killed_helper_raises_no_signal():
    signals, recipes = [], [functools.partial(process_id, number) for number in range(2)]
    before = signal.signal(signal.SIGPIPE, lambda *_: signals.append(1))
    try:
        with Workshop(2) as shop:
            shop.order(recipes[:1])
            concurrent.futures.wait(shop._ordered.values(), timeout=120)
            ((process, thread),) = shop._helpers
            process.kill(), process.wait()
            shop.order(recipes[1:])
            thread.join(timeout=120)
            shop.finish("testing")
            assert [int(cache.cached(*recipe())) for recipe in recipes] == [process.pid, os.getpid()]
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not signals


@pytest.mark.parametrize("executable", ["", "/usr/bin/an-application", "/missing/python3"])
def test_without_an_interpreter_all_is_made_here(executable, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable)
    assert makers([functools.partial(process_id, 0)]) == ([os.getpid()], [])


def test_an_interruption_ends_the_helpers():
    with pytest.raises(KeyboardInterrupt), Workshop(3) as shop:
        shop.order(functools.partial(process_id, number) for number in range(50))
        raise KeyboardInterrupt
    assert [process.returncode is None or thread.is_alive() for process, thread in shop._helpers] == [False, False]


def test_a_helper_ends_when_its_parent_is_gone():
    command = [sys.executable, "-c", workshop._START, "", *sys.path]
    assert subprocess.run(command, input=b"", capture_output=True, timeout=120).stdout == workshop._READY


@pytest.mark.parametrize(("is_terminal", "seconds"), [(True, 9), (False, 9), (True, -9)])
def test_only_a_long_job_shows_progress_and_only_on_a_terminal(is_terminal, seconds, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with Workshop(1) as shop:
        shop._start_time = time.monotonic() - seconds
        shop.order([functools.partial(process_id, 0)])
        shop.finish("testing")
    shown = "\rconvplan: testing, 0 of 1 done\033[K\r\033[K"
    assert capsys.readouterr().err == (shown if is_terminal and seconds > 0 else "")


def test_a_daemon_of_an_unguarded_script_compiles_and_the_next_one_only_loads(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    for imported in (True, False):
        result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=300)
        assert (result.stdout, result.stderr) == (f"the script runs\n5040.0 {[imported] * 2}\n", "")
