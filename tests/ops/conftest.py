import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """In this mode torch fills fresh tensors with NaN, which shows any element that a kernel leaves out."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
