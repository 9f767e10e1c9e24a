"""PyTorch's OpInfo database of sample inputs."""

from typing import Any

import torch

from gradsmith.internals.compatibility import import_private_name
from gradsmith.internals.patching import replace_attribute


def load_op_infos() -> list[Any]:
    """Return all OpInfo entries. The import requires numpy and expecttest."""
    return list(
        import_private_name("torch.testing._internal.common_methods_invocations.op_db")
    )


def generate_samples(op_info: Any, dtype: torch.dtype) -> Any:
    """Return the CPU samples of `op_info`, skipping PyTorch's slow search for a test frame."""
    common_utils = import_private_name("torch.testing._internal.common_utils")
    with replace_attribute(common_utils, "extract_test_fn", lambda: None):
        return op_info.sample_inputs("cpu", dtype, requires_grad=True)
