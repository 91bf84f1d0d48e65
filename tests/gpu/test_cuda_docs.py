"""The Python blocks of docs/cuda.md, on a small image."""

import manual
import numpy as np

import convplan


def test_cuda_python_blocks(cupy):
    def channels_last(shape):
        return convplan.convert(cupy.asarray(np.ones(shape, "f")), "channels_last", "bfloat16")

    shape = (1, 64, 3, 3)
    names = {"x": channels_last(shape), "y": channels_last(shape)}
    names["w"] = convplan.convert(cupy.asarray(np.ones((64, 64, 3, 3), "f")), "KRSC", "bfloat16")
    for block in manual.blocks(manual.ROOT / "docs/cuda.md", "python|py"):
        exec(block.replace("(128, 64, 56, 56)", str(shape)), names)
    assert (names["y"].numpy()[0, :, 1, 1] == 64 * 9).all()
