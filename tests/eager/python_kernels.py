"""The functions that test_python_kernel.py names under `kernel`. They use NumPy, so
autograd and tracing cannot see through them."""

import numpy as np
import torch

CALLS = []


def scale_sine(x, factor, *, shift):
    CALLS.append("forward")
    return torch.from_numpy(np.sin(x.numpy(force=True) + shift) * factor)


def scale_sine_grad(x, out_grad, factor, shift):
    CALLS.append("backward")
    derivative = np.cos(x.numpy(force=True) + shift) * factor
    return torch.from_numpy(derivative * out_grad.numpy(force=True))


def double_values(x):
    return torch.from_numpy(x.numpy(force=True) * 2)


def split_signs(x):
    return [x.clamp(min=0), (x, -x)]


def return_array(x):
    return x.numpy(force=True)
