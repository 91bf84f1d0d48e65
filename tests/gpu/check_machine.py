"""The first part of .ci/gpu: tries each thing that the other parts need, and names what is missing or too old."""

import importlib
import shutil
import sys

PACKAGES = ("numpy", "ml_dtypes", "llvmlite", "filelock", "cupy", "torch", "onnx", "pytest", "hypothesis", "matplotlib")


def compiler_for_the_emulation():
    return shutil.which("g++") or sys.exit("the tests of the PTX wrappers need it, and would skip")


def conversion_on_the_host():
    import numpy as np

    import convplan

    try:
        assert convplan.convert(np.ones((2, 3, 4, 5), "f"), "NHWC", "bfloat16").numpy().all()
    except RuntimeError as error:
        sys.exit(f"{str(error).splitlines()[0]}; most tests need it, so install the llvmlite that pyproject.toml names")
    return "works"


def card():
    from convplan.codegen.cuda.gpu import open_gpu

    gpu = open_gpu()
    return f"{gpu.target}; NVRTC {gpu.cupy.cuda.nvrtc.getVersion()}"


def card_in_pytorch():
    import torch

    return torch.cuda.get_device_name()


def benchmarks():
    from convplan.bench.cudnn_cases import cases_for
    from convplan.codegen.cuda.gpu import open_gpu

    return " ".join(f"cudnn:{name}" for name in cases_for(open_gpu().target))


def passes(name, check):
    try:
        print(f"{name}: {check()}")
    except (Exception, SystemExit) as error:
        print(f"NO {name}: {error!r}")
        return False
    return True


if __name__ == "__main__":
    checks = {name: lambda name=name: importlib.import_module(name).__version__ for name in PACKAGES}
    for each in (compiler_for_the_emulation, conversion_on_the_host, card, card_in_pytorch, benchmarks):
        checks[each.__name__.replace("_", " ")] = each
    sys.exit([passes(name, check) for name, check in checks.items()].count(False) > 0)
