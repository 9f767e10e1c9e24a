"""The private names of PyTorch that gradsmith relies on, all in one package."""

# Importing `compatibility` checks the names that the other modules use, so it is first.
from gradsmith.internals import compatibility  # isort: skip
from gradsmith.internals import (
    autograd,
    checkpoint,
    control_flow,
    dispatch,
    dtensor,
    fake_tensors,
    fsdp,
    function_interception,
    fx_graphs,
    guards,
    library,
    modules,
    opinfo,
    optimizers,
    patching,
    tensor_attributes,
    tensors,
    version,
)

__all__ = [
    "autograd",
    "checkpoint",
    "compatibility",
    "control_flow",
    "dispatch",
    "dtensor",
    "fake_tensors",
    "fsdp",
    "function_interception",
    "fx_graphs",
    "guards",
    "library",
    "modules",
    "opinfo",
    "optimizers",
    "patching",
    "tensor_attributes",
    "tensors",
    "version",
]
