"""The programs that tests need beyond Python, which `tests/run` installs where it can."""

import os
import shutil

import pytest

# Debian's package for each program.
PACKAGES = {
    "g++": "g++",
    "gcc": "g++",
    "aarch64-linux-gnu-gcc": "gcc-aarch64-linux-gnu",
    "qemu-x86_64": "qemu-user",
    "qemu-aarch64": "qemu-user",
    "aarch64-linux-gnu-as": "binutils-aarch64-linux-gnu",
    "aarch64-linux-gnu-ld": "binutils-aarch64-linux-gnu",
    "aarch64-linux-gnu-readelf": "binutils-aarch64-linux-gnu",
}


def missing(programs):
    """The packages of those programs that are not on the PATH."""
    return sorted({PACKAGES[program] for program in programs if not shutil.which(program)})


def require(*programs):
    """Skips the test if one is missing. In CI it fails instead."""
    if packages := missing(programs):
        reason = f"needs a system package: apt-get install {' '.join(packages)}"
        if os.environ.get("CONVPLAN_TEST_REQUIRE_PACKAGES"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
