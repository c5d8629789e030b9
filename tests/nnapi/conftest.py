import random

import pytest
import torch

DEFAULT_ENGINE = torch.backends.quantized.engine


@pytest.fixture(autouse=True)
def phone_engine():
    """The engine of Android. The x86 ones can saturate, so they are no oracle for quint8."""
    torch.backends.quantized.engine = "qnnpack"
    yield
    torch.backends.quantized.engine = DEFAULT_ENGINE


@pytest.fixture
def desktop_engine(phone_engine):
    """For the options that QNNPACK lacks or treats in its own way, such as ceil_mode."""
    torch.backends.quantized.engine = DEFAULT_ENGINE


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)


@pytest.fixture(params=[False, True], ids=["nchw", "nhwc"])
def nhwc(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["float", "quint8"])
def quantized(request):
    return request.param
