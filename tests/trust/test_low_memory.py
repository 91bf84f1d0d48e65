"""Compiling, loading and unloading in a process whose memory is nearly gone or far apart."""

import sys

import pytest
from effort import either, in_new_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets Linux's limits")

START = """
    import ctypes, mmap, os, resource, sys, threading
    import numpy as np, convplan

    def make(channels=8, threads=1):
        desc = convplan.ConvDescriptor((2, channels, 20, 20), (16, channels, 3, 3))
        return convplan.create_layer(desc, passes="fwd", threads=threads, algorithm="direct")

    def check(layer):
        desc, y = layer.descriptor, layer.tensor("output")
        layer.bind(input=layer.tensor("input", np.ones(desc.input_shape, "f")), output=y)
        layer.bind(filter=layer.tensor("filter", np.ones(desc.filter_shape, "f")))
        layer.execute("fwd")
        assert (y.numpy() == 9 * desc.input_shape[1]).all()

    def leave(room, limit=resource.RLIMIT_AS):
        field = "VmSize:" if limit == resource.RLIMIT_AS else "VmData:"
        with open("/proc/self/status") as status:
            used = int(status.read().partition(field)[2].split()[0]) << 10
        resource.setrlimit(limit, (used + room, resource.RLIM_INFINITY))

    def lift(limit=resource.RLIMIT_AS):
        resource.setrlimit(limit, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

    def mappings():
        with open("/proc/self/maps") as maps:
            return [line.split() for line in maps]
"""


@pytest.mark.parametrize("limit, on_thread, cached", [("AS", False, False), ("AS", True, True), ("DATA", True, False)])
def test_any_margin_gives_a_result_or_a_memory_error(limit, on_thread, cached):
    kibibytes = either(
        [0, 64, 256, 512, 1024, 2048, 3072, 8192, 66_000, 140_000, 150_000, 170_000, 400_000],
        [*range(0, 8192, 128), *range(8192, 400_000, 4096), 400_000],
    )
    in_new_process(
        START,
        f"""
        import faulthandler
        LIMIT, WORKED, REFUSED = resource.RLIMIT_{limit}, 10, 11
        os.environ["CONVPLAN_CACHE_MB"] = "{256 if cached else 0}"
        make(threads=3).close()

        def attempt(room):
            leave(room, LIMIT)
            try:
                check(make(threads=3))
            except MemoryError:
                lift(LIMIT)
                if room in (0, 66_000 << 10):
                    check(make(threads=3))
                os._exit(REFUSED)
            os._exit(WORKED)

        def in_child(room):
            if (child := os.fork()) == 0:
                faulthandler.dump_traceback_later(100, exit=True)
                if {on_thread}:
                    thread = threading.Thread(target=attempt, args=[room])
                    thread.start()
                    thread.join()
                    os._exit(1)
                attempt(room)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        outcomes = [in_child(size << 10) for size in {kibibytes}]
        assert set(outcomes) == {{WORKED, REFUSED}} and outcomes[-1] == WORKED, outcomes
        """,
    )


def test_a_layer_is_dropped_when_not_a_byte_is_left():
    in_new_process(
        START,
        """
        layers = [make(channels) for channels in (3, 8)]
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.c_void_p
        sizes = [1 << 20, 1 << 16, 4096, *range(1032, 0, -16)]
        sys.unraisablehook = lambda event: None  # Python's own finalisers may run out too
        leave(0)
        for size in sizes:
            while malloc(size):
                pass
        layers.clear()
        lift()
        check(make())
        """,
    )


def test_running_out_of_mappings_is_a_memory_error():
    with open("/proc/sys/vm/max_map_count") as most:
        if int(most.read()) > 2**20:
            pytest.skip("this system allows too many mappings to use them up")
    in_new_process(
        START,
        """
        check(make(3))
        make().close()
        pages, refusals = [], 0
        try:
            while True:
                pages.append(mmap.mmap(-1, mmap.PAGESIZE))
        except (OSError, MemoryError):
            pass
        while True:
            pages.pop()
            try:
                layer = make()
                break
            except MemoryError:
                refusals += 1
        del pages[-1000:]
        check(layer)
        assert refusals > 0
        os._exit(0)
        """,
    )


def test_a_pass_finishes_when_no_thread_can_start():
    in_new_process(
        START,
        """
        desc = convplan.ConvDescriptor((8, 64, 40, 40), (64, 64, 1, 1))
        layer = convplan.create_layer(desc, passes="fwd", threads=4)
        assert layer.plan.knobs("fwd")["threads"] > 1
        tensors = {role: layer.tensor(role) for role in ("input", "filter", "output")}
        for tensor in tensors.values():
            tensor.data[...] = 1
        layer.bind(**tensors)
        convplan.convert([[[1.0]]], "NWC")  # loads the runtime
        before = os.listdir("/proc/self/task")
        leave(64 << 10)  # less than a stack
        layer.execute("fwd")
        lift()
        assert os.listdir("/proc/self/task") == before and (tensors["output"].data == 64).all()
        """,
    )


def test_code_and_its_constants_are_never_mapped_apart():
    in_new_process(
        START,
        '''
        from convplan.codegen.cpu import jit
        from convplan.codegen.targets.cpu import host_target
        target = host_target()
        code = jit.object_code("""
            @table = private constant [2 x i64] [i64 7, i64 11]
            define i64 @look_up(i64 %i) nounwind {
              %place = getelementptr i64, ptr @table, i64 %i
              %value = load i64, ptr %place
              ret i64 %value
            }""", target)

        # Fill every gap among the mappings, put 3 GB beyond them, and open one page on this side of it.
        pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(30000)]
        data_set = mmap.mmap(-1, 3 << 30, prot=0)
        libraries = []
        for page in pages[-200::20]:
            page.close()
            libraries.append(jit.Library(code, target, ["look_up"]))
            assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(libraries[-1].addresses["look_up"])(1) == 11
        ''',
    )


def test_dropping_a_layer_unmaps_its_code():
    in_new_process(
        START,
        """
        def code():
            return [span for span, access, *rest in mappings() if "x" in access and len(rest) == 3]

        make(3).close()
        before, layer = code(), make()
        assert code() != before
        layer.close()
        assert code() == before
        """,
    )
