"""The version of the installed PyTorch."""

import torch

_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))


def torch_at_least(major: int, minor: int) -> bool:
    """Return whether torch is at least `major.minor`. Generated packages import this name."""
    return (major, minor) <= _VERSION
