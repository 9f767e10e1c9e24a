"""The implementation of non-reentrant `torch.utils.checkpoint`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch.utils.checkpoint

from gradsmith.internals.compatibility import import_private_name
from gradsmith.internals.patching import replace_attribute


@cache
def get_checkpoint_generator() -> Any:
    """Return the generator function that yields while a checkpointed function runs."""
    return import_private_name(
        "torch.utils.checkpoint._checkpoint_without_reentrant_generator_impl"
    )


def intercept_checkpoints(
    replacement: Callable[..., Any],
) -> AbstractContextManager[None]:
    """Replace the result of `get_checkpoint_generator` for PyTorch's own calls."""
    return replace_attribute(
        torch.utils.checkpoint,
        "_checkpoint_without_reentrant_generator_impl",
        replacement,
    )
