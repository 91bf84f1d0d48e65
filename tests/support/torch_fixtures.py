import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_torch():
    """Seeded, with nothing compiled, and on one thread: idle OpenMP threads spin against other tests."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    torch.set_num_threads(threads)
