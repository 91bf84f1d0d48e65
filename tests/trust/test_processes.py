"""Threads, forks, signals, exits and memory, each in a process of its own."""

from effort import either, in_new_process

START = f"""
    import gc, itertools, os, resource, signal, threading, time
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np, convplan
    TIMES = {either(1, 10)}

    def make(size=30, threads=3, post_ops=(), **options):
        desc = convplan.ConvDescriptor((4, 32, size, 30), (32, 32, 1, 1), post_ops=post_ops)
        layer = convplan.create_layer(desc, passes="fwd", threads=threads, **options)
        ones = {{"input": np.ones(desc.input_shape), "filter": np.ones(desc.filter_shape), "output": None}}
        layer.bind(**{{role: layer.tensor(role, values) for role, values in ones.items()}})
        return layer

    def check(layer):
        layer.bind(output=(y := layer.tensor("output")))
        layer.execute("fwd")
        assert (y.numpy() == 32).all()

    def forever(action):
        threading.Thread(target=lambda: any(action(i) is ... for i in itertools.count()), daemon=True).start()
"""


def test_many_threads_create_and_execute_on_more_threads_than_cores():
    in_new_process(
        START,
        """
        def use(i):
            check(make(1 + i % 5, (1, 2, 5, 64)[i % 4], constant_filter=i % 3 == 0))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(use, range(24 * TIMES)))
        """,
    )


def test_threads_execute_one_layer_while_another_rebinds_and_closes_it():
    in_new_process(
        START,
        """
        def use(layer):
            try:
                while True:
                    layer.execute("fwd")
            except convplan.BindError as error:
                assert "closed" in str(error)

        keeps_the_code = make()
        with ThreadPoolExecutor(2) as pool:
            for _ in range(10 * TIMES):
                layer = make()
                users = [pool.submit(use, layer) for _ in range(2)]
                for _ in range(5):
                    layer.bind(input=layer.tensor("input", layer.bound("input")), scratch=bytearray(1 << 20))
                    check(layer)
                layer.close()
                [user.result() for user in users]
        """,
    )


def test_fork_from_any_thread_while_others_plan_compile_convert_and_execute():
    in_new_process(
        START,
        """
        layer, x = make(constant_filter=True), np.ones((2, 4, 9), "f")
        convplan.conv(x, x)
        forever(lambda i: layer.execute("fwd"))
        forever(lambda i: layer.bind(filter=layer.bound("filter")))
        forever(lambda i: make(31 + i))
        forever(lambda i: convplan.explain(layer.descriptor))
        forever(lambda i: convplan.conv(x, x))

        def fork(number):
            time.sleep(0.013 * (number % 7))
            if (child := os.fork()) == 0:
                import faulthandler
                faulthandler.dump_traceback_later(100, exit=True)
                check(layer), check(make(1 + number))
                os._exit(int(convplan.conv(x, x).max() != 36))
            assert os.waitpid(child, 0)[1] == 0

        for number in range(5 * TIMES):
            fork(number)
            (thread := threading.Thread(target=fork, args=[number])).start()
            thread.join()
        os._exit(0)
        """,
    )


def test_fork_while_another_thread_holds_a_lock():
    in_new_process(
        START,
        """
        import faulthandler, llvmlite.binding, convplan.execution.create
        from convplan.solvers.direct.gather_operands import GatherOperands
        inside, real = threading.Semaphore(0), GatherOperands.atom.func

        def linger():
            if threading.current_thread() is not threading.main_thread():
                inside.release(), time.sleep(0.5)

        def in_llvm():
            with llvmlite.binding.ffi.lib._lock:
                linger()

        GatherOperands.atom.func = lambda fit: linger() or real(fit)
        for number, hold in enumerate([in_llvm, lambda: make(9)]):
            threading.Thread(target=hold, daemon=True).start()
            inside.acquire()
            if (child := os.fork()) == 0:
                faulthandler.dump_traceback_later(100, exit=True)
                check(make(1 + number))
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        os._exit(0)
        """,
    )


def test_exit_with_layers_alive_and_running():
    for _ in range(either(2, 20)):
        in_new_process(
            START,
            """
            idle, busy = make(), make(200)
            check(idle)
            forever(lambda i: busy.execute("fwd"))
            forever(lambda i: make(31 + i))
            time.sleep(0.3)
            """,
        )


def test_ctrl_c_at_any_moment_leaves_everything_usable():
    in_new_process(
        START,
        """
        import sys
        sys.unraisablehook = lambda event: None  # an interrupt that lands in a finaliser is lost, as Python has it
        layer, rng = make(constant_filter=True), np.random.default_rng(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for i in range(60 * TIMES):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 0.1 if i % 10 == 0 else 0.003))
                make(31 + i) if i % 10 == 0 else None
                for _ in range(100):
                    layer.bind(filter=layer.tensor("filter", layer.bound("filter")), output=layer.tensor("output"))
                    layer.execute("fwd")
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            check(layer)
        with ThreadPoolExecutor(1) as pool:  # no lock was left held
            pool.submit(lambda: check(make(7))).result(100)
        """,
    )


def test_idle_workers_take_under_two_percent():
    in_new_process(
        START,
        """
        check(make(200, threads=16))
        time.sleep(1)
        before = time.process_time()
        time.sleep(1)
        assert time.process_time() - before < 0.02
        """,
    )


def test_memory_and_mappings_level_off():
    in_new_process(
        START,
        """
        os.environ["CONVPLAN_CACHE_MB"] = "256"

        def usage(start, count):
            for i in range(start, start + count):  # every layer loads its code; one in 20 is also compiled
                check(make(3, 2, [("clamp", -i * (i % 20 == 0), 99)]))
            gc.collect()
            with open("/proc/self/statm") as pages, open("/proc/self/maps") as maps:
                return int(pages.read().split()[1]) * resource.getpagesize(), len(maps.readlines())

        count = 500 * TIMES
        before, after = usage(0, count), usage(count, count)
        print(before, after)
        assert after[0] - before[0] < 10 << 20 and after[1] - before[1] < 20, (before, after)
        """,
    )


def test_a_failed_allocation_is_a_memory_error():
    in_new_process(
        START,
        """
        small = make()
        big = convplan.create_layer(convplan.ConvDescriptor((2**16, 64, 256, 256), (64, 64, 1, 1)), passes="fwd")
        wide = convplan.ConvDescriptor((1, 2**17, 4, 4), (2**17, 2**17, 3, 3), filter_layout="channels_first")
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        for attempt in [
            lambda: big.tensor("input"),
            lambda: convplan.convert(np.broadcast_to(np.float32(1), (2**20, 64, 2**20)), "NCWc"),
            lambda: convplan.conv(np.ones((1, 1, 1, 1), "f"), np.ones((1, 1, 1, 1), "f"), padding=10**5),
            lambda: convplan.create_layer(wide, passes="fwd", constant_filter=True),
        ]:
            try:
                attempt()
            except MemoryError:
                check(small)
            else:
                raise AssertionError("it fitted")
        """,
    )
