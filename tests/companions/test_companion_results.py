"""Random layers, layouts and plans against the reference, with every tensor against an unreadable page."""

import os

import numpy as np
import pytest
from companion_harness import KINDS, check, descriptors, some_plan
from hypothesis import given, settings
from hypothesis import strategies as st

from convplan.codegen.cpu.target import host_target, host_targets

EXAMPLES = int(os.environ.get("N", 12))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=EXAMPLES)
@given(data=st.data(), seed=st.integers(0, 2**16))
def test_any_layer_with_any_plan(kind, data, seed):
    desc, rng = data.draw(descriptors(kind)), np.random.default_rng(seed)
    isa = str(rng.choice(list(host_targets())))
    check(desc, seed, apart=seed % 3 == 0, plan=some_plan(desc, rng, host_target(isa)), isa=isa, threads=3)
