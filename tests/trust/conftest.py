"""The kinds of fault that recur in convolution libraries."""

import pytest
from effort import LONG


@pytest.fixture(autouse=True)
def no_kernel_cache_in_the_long_form(monkeypatch):
    if LONG:
        monkeypatch.setenv("CONVPLAN_CACHE_MB", "0")
