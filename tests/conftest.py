import pytest
import torch

import lowerkit

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    lowerkit.unpatch()
    lowerkit.set_num_threads(None)
    lowerkit.set_progress(None)
