import pytest
import torch


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Skip before any fixture runs, since some of them compile C++."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="package", autouse=True)
def disable_tf32():
    """With TF32, a float32 convolution is accurate to only three digits."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
