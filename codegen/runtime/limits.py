"""The limits that a program sets on the threads of its libraries: OMP_NUM_THREADS, and that of threadpoolctl."""

from __future__ import annotations

import importlib.util
import os
import sys

NO_LIMIT = sys.maxsize
at_run_time = NO_LIMIT  # threadpoolctl's. It also holds for layers that were made before it was set


def from_environment() -> int:
    """The first number of OMP_NUM_THREADS. As in OpenMP, a value that is no positive number is ignored."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(first) if first.isdecimal() and len(first) < 10 else 0) or NO_LIMIT


def register_with_threadpoolctl() -> None:
    """A limit reaches only the libraries that are registered when it is set, so this comes with `import convplan`."""
    if importlib.util.find_spec("threadpoolctl") is None:
        return
    import threadpoolctl

    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "convplan"
        # It needs a shared library to stand for convplan, and this is NumPy's.
        filename_prefixes = ("_multiarray_umath",)

        def get_num_threads(self) -> int:
            return min(at_run_time, _unlimited())

        def set_num_threads(self, threads: int) -> None:
            global at_run_time
            at_run_time = threads if 0 < threads < _unlimited() else NO_LIMIT

        def get_version(self) -> None:
            return None

    threadpoolctl.register(Controller)


def _unlimited() -> int:
    from convplan.codegen.runtime.cores import usable_cores

    return usable_cores()
