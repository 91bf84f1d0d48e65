import copy
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import run, small_integers
from reference import expected

import convplan
from convplan import ConvDescriptor
from convplan.codegen.runtime.cores import MAX_THREADS, cgroup_quota

DESC = ConvDescriptor((4, 48, 20, 20), (48, 48, 3, 3), padding=1, bias=True)


def ready(pass_name, **options):
    layer, data = (
        convplan.create_layer(DESC, passes=pass_name, algorithm="direct", **options),
        small_integers(DESC, pass_name),
    )
    layer.bind(**{role: layer.tensor(role, values) for role, values in data.items()})
    return layer, expected(DESC, pass_name, data)


@pytest.mark.parametrize("pass_name, role", [("fwd", "output"), ("bwd", "grad_input"), ("upd", "grad_filter")])
def test_every_caller_returns_to_a_complete_result(pass_name, role):
    layer, want = ready(pass_name, threads=3)

    def call(thread):
        layer.execute(pass_name, thread=thread)
        return layer.bound(role).numpy()

    with ThreadPoolExecutor(3) as callers:
        for _ in range(10):
            layer.bound(role).copy_from(np.full(want[role].shape, np.nan))
            for seen in list(callers.map(call, range(3))):
                np.testing.assert_array_equal(seen, want[role])


def test_each_round_of_calls_does_the_pass_once():
    desc = ConvDescriptor((2, 16, 30, 30), (16, 16, 1, 1), accumulate=True)
    layer = convplan.create_layer(desc, passes="fwd", threads=3)
    ones = {
        role: layer.tensor(role, np.ones(shape))
        for role, shape in (("input", desc.input_shape), ("filter", desc.filter_shape))
    }
    layer.bind(**ones, output=layer.tensor("output"))
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(lambda thread: [layer.execute("fwd", thread=thread) for _ in range(200)], range(3)))
    assert set(layer.bound("output").numpy().ravel()) == {16 * 200}
    with pytest.raises(convplan.DescriptorError, match="thread has 3"):
        layer.execute("fwd", thread=3)


@pytest.mark.parametrize("calls", [[("fwd", 0), ("bwd", 1)], [("fwd", 0), ("fwd", 0)], [("fwd", 1)]])
def test_callers_out_of_step_are_all_told_and_can_start_again(calls, monkeypatch):
    monkeypatch.setattr("convplan.execution.caller_threads._PATIENCE_SECONDS", 30 if len(calls) > 1 else 0.1)
    layer, data = convplan.create_layer(DESC, threads=2, algorithm="direct"), small_integers(DESC, "fwd")
    layer.bind(**{role: layer.tensor(role, v) for role, v in (small_integers(DESC, "bwd") | data).items()})
    with ThreadPoolExecutor(2) as callers:
        for call in [callers.submit(layer.execute, name, thread=thread) for name, thread in calls]:
            assert isinstance(call.exception(), convplan.BindError)
        monkeypatch.undo()
        layer.bind(output=layer.tensor("output"))
        list(callers.map(lambda thread: layer.execute("fwd", thread=thread), range(2)))
    np.testing.assert_array_equal(layer.bound("output").numpy(), expected(DESC, "fwd", data)["output"])


def test_python_threads_share_the_pool_and_a_layer():
    layers = [ready("fwd", threads=threads) for threads in (2, 5)]
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda i: [layers[i % 2][0].execute("fwd") for _ in range(20)], range(4)))
    for layer, want in layers:
        np.testing.assert_array_equal(layer.bound("output").numpy(), want["output"])


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_a_plan_gives_the_same_bits_on_any_number_of_threads(algorithm):
    rng = np.random.default_rng(0)
    data = {role: rng.standard_normal(values.shape, "f") for role, values in small_integers(DESC, "upd").items()}
    plan = convplan.create_layer(DESC, passes="upd", threads=4, algorithm=algorithm).plan
    results = [run(convplan.create_layer(DESC, passes="upd", threads=n, plan=plan), "upd", data) for n in (1, 4, 4, 7)]
    assert len({each["grad_filter"].tobytes() + each["grad_bias"].tobytes() for each in results}) == 1


def in_new_process(body):
    start = """
        import os, time, numpy, convplan
        layer = convplan.create_layer(convplan.ConvDescriptor((4, 32, 30, 30), (32, 32, 1, 1)), passes="fwd", threads=3)
        y = layer.tensor("output")
        layer.bind(input=layer.tensor("input", numpy.ones(y.shape)), output=y)
        layer.bind(filter=layer.tensor("filter", numpy.ones((32, 32, 1, 1))))
        layer.execute("fwd")
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(start) + textwrap.dedent(body)], check=True, timeout=120)


ONE_THREAD = """
import copy, os, numpy as np, convplan
x, w = np.arange(2**21, dtype="f").reshape(8, 64, 64, 64) % 7, np.ones((64, 64, 1, 1), "f")
threads_before = os.listdir("/proc/self/task")

layer = convplan.create_layer(convplan.ConvDescriptor(x.shape, w.shape), passes="fwd", threads=1)
made = layer.tensor("input", x)
wrapped = layer.wrap("input", np.zeros_like(made.data))
wrapped.copy_from(x)
wrapped.copy_from(wrapped)
plain = convplan.Tensor(np.empty_like(x), convplan.Layout("NCHW"), x.shape)
plain.copy_from(made)
assert (plain.data == x).all()
converted = [convplan.convert(made, "NHWC"), convplan.convert(x, "NHWC", threads=1)]
for tensor in (made, wrapped, copy.copy(made), copy.deepcopy(made), *converted):
    assert (tensor.numpy() == x).all() and (np.asarray(tensor) == x).all()
assert (convplan.conv(x[..., ::-1], w, threads=1) == x[..., ::-1].sum(1, keepdims=True)).all()
assert os.listdir("/proc/self/task") == threads_before

convplan.convert(x, "NHWC")
assert os.listdir("/proc/self/task") != threads_before or len(os.sched_getaffinity(0)) == 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_program_on_one_thread_starts_none_to_convert():
    subprocess.run([sys.executable, "-c", ONE_THREAD], check=True, timeout=120)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", MAX_THREADS + 1])
def test_convert_refuses_a_bad_thread_count(threads):
    with pytest.raises(convplan.DescriptorError, match="threads"):
        convplan.convert(np.ones((1, 1, 1), "f"), "NWC", threads=threads)


def test_a_pickle_holds_no_thread_count():
    x = np.ones((1, 2, 3), "f")
    assert pickle.dumps(convplan.convert(x, "NWC", threads=1)) == pickle.dumps(convplan.convert(x, "NWC"))


def test_only_a_shallow_copy_shares_memory():
    tensor = convplan.convert(np.ones((1, 2, 3), "f"), "NWC", threads=1)
    shallow, deep = copy.copy(tensor), copy.deepcopy(tensor)
    tensor.data[...] = 2
    assert (shallow.numpy() == 2).all() and (deep.numpy() == 1).all()


def test_idle_workers_sleep():
    in_new_process("""
        time.sleep(0.5)
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.05
    """)


def test_a_forked_child_starts_its_own_workers():
    in_new_process("""
        if os.fork() == 0:
            y.data[...] = 0
            layer.execute("fwd")
            os._exit(0 if (y.numpy() == 32).all() else 1)
        assert os.wait()[1] == 0
    """)


def test_the_default_follows_affinity():
    in_new_process("""
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            assert convplan.create_layer(layer.descriptor, passes="fwd").threads == 1
    """)


@pytest.mark.parametrize(
    "groups, files, cores",
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (
            "3:memory:/m\n2:cpu,cpuacct:/gone",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, MAX_THREADS),
        ("", {}, MAX_THREADS),
    ],
)
def test_cgroup_quota(tmp_path, groups, files, cores):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_quota(tmp_path) == cores
