"""Passes that are called as native functions, from threads that are not ours."""

import ctypes
import gc
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import system_packages
from harness import assert_exact, small_integers

import convplan

DESC = convplan.ConvDescriptor.parse("mb4ic32ih20oc48kh3ph1", bias=True)
OPENMP = """
#include <omp.h>
#include <stdint.h>
extern "C" void run(void (*function)(void *, int64_t), void *argument, int threads, int times) {
    #pragma omp parallel num_threads(threads)
    for (int i = 0; i < times; i++) function(argument, omp_get_thread_num());
}
"""


def bound(desc, pass_name, threads=3):
    layer = convplan.create_layer(desc, passes=pass_name, threads=threads, algorithm="direct")
    data = small_integers(desc, pass_name)
    tensors = {role: layer.tensor(role, values) for role, values in data.items()}
    layer.bind(**tensors)
    return layer, data, tensors


def caller(entry):
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(entry.function)
    return lambda thread: function(entry.argument, thread)


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
@pytest.mark.parametrize("workers", [1, 3])
def test_calls_at_once_or_in_turn(pass_name, workers):
    layer, data, tensors = bound(DESC, pass_name)
    entry = layer.entry_point(pass_name)
    for _ in range(3):
        for role, values in data.items():
            tensors[role].copy_from(values)
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(caller(entry), range(entry.threads)))
        assert_exact(DESC, pass_name, data, {role: each.numpy() for role, each in tensors.items()}, layer.plan)


def test_openmp_threads_run_it_many_times(tmp_path):
    system_packages.require("g++")
    command = ["g++", "-x", "c++", "-", "-fopenmp", "-shared", "-fPIC", "-o", tmp_path / "run.so"]
    subprocess.run(command, input=OPENMP, text=True, check=True)
    desc = convplan.ConvDescriptor.parse("mb4ic32ih20oc48kh3ph1", accumulate=True)
    layer, data, tensors = bound(desc, "upd")
    layer.execute("upd")
    once = tensors["grad_filter"].numpy() - data["grad_filter"]
    entry = layer.entry_point("upd")
    addresses = map(ctypes.c_void_p, (entry.function, entry.argument))
    ctypes.CDLL(tmp_path / "run.so").run(*addresses, entry.threads, 49)
    np.testing.assert_array_equal(tensors["grad_filter"].numpy(), data["grad_filter"] + 50 * once)


def test_it_outlives_its_layer_and_bindings():
    layer, data, tensors = bound(DESC, "fwd", threads=1)
    entry, output = layer.entry_point("fwd"), tensors["output"]
    layer.bind(input=layer.tensor("input"))
    assert layer.entry_point("fwd") is not entry
    layer.close()
    del layer, tensors
    gc.collect()
    caller(entry)(0)
    assert_exact(DESC, "fwd", data, data | {"output": output.numpy()}, "")


def test_it_is_checked_as_execute_is():
    layer = convplan.create_layer(DESC, passes="fwd")
    with pytest.raises(convplan.BindError, match="input"):
        layer.entry_point("fwd")
    with pytest.raises(convplan.BindError, match="not among"):
        layer.entry_point("bwd")
    with pytest.raises(convplan.UnsupportedError, match="cannot be copied"):
        pickle.dumps(bound(DESC, "fwd")[0].entry_point("fwd"))
