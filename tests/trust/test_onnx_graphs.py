"""Random ONNX models against their mirrors, at fixed and open sizes and on awkward data."""

import pytest
from effort import either
from random_onnx import RandomOnnxGraph
from torch_fixtures import fresh_torch  # noqa: F401

from convplan.onnx import Session


def inputs_of_other_lengths(made):
    """Those that the model takes."""
    batch, channels, length, *others = made.inputs["x"].shape
    for extra in (1, 4, 24):
        inputs = {"x": made.array(batch, channels, length + extra, *others)}
        try:
            made.wanted(inputs)
        except RuntimeError:
            continue
        yield f"{extra} more rows", inputs


@pytest.mark.counts_as("random ONNX graphs")
@pytest.mark.parametrize("seed", range(either(4, 1500)))
def test_a_random_model(seed):
    is_open = seed % 3 == 2
    made = RandomOnnxGraph(seed, length=6 + seed % 8, is_open=is_open)
    session = Session(made.proto, threads=(1, 2, 3, 16, 5)[seed % 5], fallback=False)
    cases = [("ordinary data", made.inputs), *made.awkward_inputs()]
    for kind, inputs in [*cases, *(inputs_of_other_lengths(made) if is_open else ())]:
        found = dict(zip(made.outputs, session.run(None, inputs), strict=True))
        made.assert_gives(found, inputs, f"with {kind}\n{session.explain()}")
