"""Only our own errors come out, under caps on time and memory."""

import pytest
from effort import either, in_new_process

COUNTS = {
    "descriptors": either(1500, 30_000),
    "companions": either(1000, 20_000),
    "options": either(600, 3000),
    "layouts": either(1000, 30_000),
    "plans": either(200, 4000),
    "saved_tuning": either(100, 1000),
    "layer_files": either(600, 20_000),
    "large_geometries": either(25, 800),
    "large_companions": either(12, 400),
}


@pytest.mark.parametrize("target", COUNTS)
def test_fuzz(target):
    in_new_process(f"import fuzzing; fuzzing.fuzz({target!r}, {COUNTS[target]})")
