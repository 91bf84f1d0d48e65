"""The runtime on more threads than this machine may have cores, and the default number of threads."""

import ctypes
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import threadpoolctl

import convplan
from convplan.codegen.cpu import jit
from convplan.codegen.cpu.builder import LlvmModule
from convplan.codegen.runtime import cores, pool, workers
from convplan.codegen.targets import system, topology
from convplan.codegen.targets.cpu import host_target

DESC = convplan.ConvDescriptor((4, 32, 20, 20), (32, 32, 3, 3))


@pytest.fixture(scope="module")
def stage():
    """A stage whose item adds one to its own word. It also notes its thread, and the sum of the step before."""
    module = LlvmModule()
    fn = module.function("stage", "ptr", "i64", "i64", "i64", "i64")
    arguments, item, thread, before, _ = fn.arguments
    own, earlier = (arguments.at(i, "i64").load("ptr") for i in range(2))
    with fn.loop(before, [fn.constant("i64", 0)]) as each:
        each.values = [each.values[0] + earlier.at(each.index * 3, "i64").load("i64")]
    row = own.at(item * 3, "i64")
    for place, value in enumerate([row.load("i64") + 1, thread, each.values[0]]):
        row.at(place, "i64").store(value)
    library = jit.Library(str(module), host_target("generic"), ["stage"])
    yield library.addresses["stage"]


class Chain:
    """A job with steps of these numbers of items."""

    def __init__(self, stage, counts, threads):
        self.rows = [np.zeros((count, 3), np.int64) for count in counts]
        self._arguments, steps, before = [], [], np.zeros((0, 3), np.int64)
        for rows in self.rows:
            self._arguments.append(np.array([rows.ctypes.data, before.ctypes.data]))
            steps.append(pool.JobStep(stage, self._arguments[-1].ctypes.data, len(rows), len(before), 0))
            before = rows if len(rows) else before
        self.job = pool.Job(steps, threads)

    def check(self, runs):
        before = 0
        for rows in filter(len, self.rows):
            assert (rows[:, 0] == runs).all() and (rows[:, 2] == before * runs).all()
            before = len(rows)


@pytest.mark.parametrize("threads", [1, 2, 5, 7, 32])
def test_each_item_runs_once_and_after_the_step_before(stage, threads):
    counts = [0, *np.random.default_rng(threads).choice([0, 1, 1, 2, 3, 6, 31, 200], 40), 1, 0]
    chain = Chain(stage, counts, threads)
    for run in range(1, 150):
        if run % 50 == 0:
            time.sleep(0.02)  # the workers fall asleep
            chain.job._header[workers.JOB_EPOCH] = workers.LAST_EPOCH - workers.EPOCH_STEP
        chain.job.run()
        chain.check(run)


@pytest.mark.parametrize("threads", [1, 2, 7, 32])
def test_steps_that_share_a_barrier_all_end_before_the_next(stage, threads):
    """Each step adds up the first step of the group before, or the last that has items."""
    rng, rows, steps, kept, before = np.random.default_rng(threads), [], [], [], []
    for _ in range(30):
        group = [np.zeros((count, 3), np.int64) for count in rng.choice([0, 1, 2, 5, 90], rng.integers(1, 4))]
        for number, own in enumerate(group):
            earlier = before[-(number % 2)] if before else own[:0]
            kept.append(np.array([own.ctypes.data, earlier.ctypes.data]))
            steps.append(pool.JobStep(stage, kept[-1].ctypes.data, len(own), len(earlier), 0, int(number > 0)))
            rows.append((own, len(earlier)))
        before = list(filter(len, group)) or before
    job = pool.Job(steps, threads)
    for run in range(1, 100):
        if run % 33:
            job.run()
        else:  # a late thread, alone
            job.begin()
            job.work(threads - 1)
        assert all((own[:, 0] == run).all() and (own[:, 2] == earlier * run).all() for own, earlier in rows)


def written_by_each_thread(desc, threads):
    """For each thread's own share of the last stage, which images and rows of the output it writes."""
    layer = convplan.create_layer(desc, passes="fwd", threads=threads, constant_filter=True)
    tensors = {role: layer.tensor(role, np.ones(layer.shape(role))) for role in layer.roles}
    layer.bind(**tensors)
    found = []

    def by_shares(job):
        step = job.steps[-1]
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(step.function)
        pool.GUEST.stand_in = None
        for thread in range(threads):
            tensors["output"].data[...] = 0
            for item in range(step.items * thread // threads, step.items * (thread + 1) // threads):
                function(step.arguments, item, 0, step.first_image, step.images)
            found.append(tensors["output"].numpy().any(axis=(1, 3)))

    pool.GUEST.stand_in = by_shares
    layer.execute("fwd")
    return np.array(found)


@pytest.mark.parametrize("batch", [1, 16])
def test_neighbouring_layers_give_a_thread_the_same_pixels(batch):
    """At a large batch those are whole images."""
    shape, threads = (batch, 64, 64, 64), 8
    own = np.repeat(np.eye(threads, dtype=bool), batch * 64 // threads, axis=1).reshape(threads, batch, 64)
    for desc in (
        convplan.ConvDescriptor(shape, (64, 64, 1, 1)),
        convplan.ConvDescriptor(shape, (64, 1, 3, 3), padding=1, groups=64),
        convplan.PoolDescriptor(shape, 3, stride=1, padding=1, backward=False),
        convplan.ElementwiseDescriptor(shape, ["silu"]),
    ):
        written = written_by_each_thread(desc, threads)
        assert (written & own).sum() >= (0.8 if batch == 1 else 1) * written.sum(), desc


def test_any_one_thread_finishes_a_job_alone(stage):
    chain = Chain(stage, [1, 9, 2, 0, 40, 1], 16)
    for run, thread in enumerate([15, 3, 0], 1):
        chain.job.begin()
        chain.job.work(thread)
        chain.check(run)


@pytest.mark.parametrize("items_for_each", [0, 1, 3])
def test_a_steps_operations_on_shared_memory_grow_linearly(stage, items_for_each, monkeypatch):
    """The threads come one after another, so that none waits. With 0, the step has one item in all."""
    count = ctypes.c_int64()

    def counting(operation):
        def counted(pointer, *operands):
            total = pointer.fn.emit("ptr", 0, f"inttoptr i64 {ctypes.addressof(count)} to ptr")
            total.store(total.load("i64") + 1)
            return operation(pointer, *operands)

        return counted

    for name in ("peek", "add_to", "raise_to"):
        monkeypatch.setattr(workers, name, counting(getattr(workers, name)))
    target = host_target("generic")
    library = jit.Library(jit.object_code(str(workers.runtime_module(target)), target), target, ["begin", "work"])
    begin, work = (ctypes.CFUNCTYPE(None)(library.addresses[name]) for name in ("begin", "work"))
    for threads in (8, 64, 512):
        chain, count.value = Chain(stage, [max(items_for_each * threads, 1)], threads), 0
        begin(chain.job._header)
        for thread in range(threads):
            work(chain.job._header, ctypes.c_int64(thread))
        chain.check(1)
        assert count.value <= (20 * threads if items_for_each else threads + 6)  # an idle thread only sees the end


def test_threadpoolctl_limits_new_layers_and_running_jobs(stage):
    chain, usual = Chain(stage, [5000] * 4, 4), cores.default_threads()
    with threadpoolctl.threadpool_limits(1):
        assert convplan.create_layer(DESC, passes="fwd").threads == 1
        chain.job.run()
        assert chain.job.threads == (1 if usual > 1 else 4)
    chain.job.run()
    chain.check(2)
    assert (cores.default_threads(), chain.job.threads) == (usual, 4)


@pytest.mark.parametrize("text, wanted", [("3", 3), (" 2,1", 2), ("99", 8), ("", 8), ("0", 8), ("many", 8)])
def test_omp_num_threads_lowers_the_default(text, wanted, monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert (cores.thread_count(None), cores.thread_count(16)) == (wanted, 16)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has an affinity")
def test_the_workers_keep_all_cores_when_openmp_binds_the_caller():
    program = """if True:
        import os
        everything = os.sched_getaffinity(0)
        import torch, convplan
        from convplan.codegen.targets.topology import usable_cpus
        bound, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
        convplan.conv(torch.ones(4, 32, 40, 40).numpy(), torch.ones(32, 32, 3, 3).numpy(), threads=2)
        masks = [os.sched_getaffinity(int(each)) for each in set(os.listdir("/proc/self/task")) - before]
        assert len(bound) == 1 and usable_cpus() == everything in masks and os.sched_getaffinity(0) == bound
    """
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"OMP_PROC_BIND": "true"}, check=True)


def test_a_hybrid_processor_has_the_cores_and_caches_of_the_usable_cpus(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_sysctl", lambda name: 0)
    # Two CPUs on one large core, and four small cores that share an L2.
    for cpu in range(6):
        siblings, sharers = ("03", "03") if cpu < 2 else (f"{1 << cpu:02x}", "3c")
        files = {"topology/thread_siblings": siblings, "cache/index0/shared_cpu_map": sharers}
        files |= {"cache/index0/level": "2", "cache/index0/type": "Unified", "cache/index0/size": "2048K"}
        for name, text in files.items():
            (path := topology.folder_of(cpu, tmp_path) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    assert topology.one_for_each_core(range(6), tmp_path) == [0, 2, 3, 4, 5]
    assert [system.cache_sizes(tmp_path, cpus)["l2"] >> 10 for cpus in ([0, 1], range(6))] == [2048, 512]


def test_threads_share_the_bandwidth_of_memory():
    def cycles(threads, **totals):
        found, target = [], convplan.describe_target("avx512", **totals)
        desc = convplan.ConvDescriptor.parse("g256mb64ic256ih56oc256kh3ph1")
        convplan.make_plan(desc, passes="fwd", target=target, threads=threads, heuristic=found.append)
        return found[0].candidates[0].cycles

    assert cycles(64) < 1.2 * cycles(256) and cycles(64, total_memory_bytes_per_cycle=256) < 0.5 * cycles(64)
