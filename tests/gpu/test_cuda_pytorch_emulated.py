"""Runs the tests of PyTorch's CUDA tensors on the emulation, in the process of their own that this needs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import system_packages
import torch
from effort import either

HERE = Path(__file__).parent
FILES = ("test_cuda_back_end.py", "test_cuda_fallback.py", "test_cuda_pytorch.py")
# Most of the time goes into compiling kernels, and these tests share few.
QUICK = "classifier or stream_of_forward or outlast or captur or converted_model_falls_back"
ALL = "not reduce_overhead"  # which needs Triton


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a CPU build of PyTorch, to which it adds cards")
def test_pytorchs_tests_of_the_card_pass_on_the_emulation():
    system_packages.require("g++")
    paths = filter(None, [str(HERE / "pytorch_emulation"), os.environ.get("PYTHONPATH")])
    options = ["-p", "emulated_torch", "-p", "no:cacheprovider", "--tb=short", "--show-capture=no"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "-k", either(QUICK, ALL), *(HERE / name for name in FILES)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
