"""The hooks that `fully_shard` installs on a module, which is then called a unit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from gradsmith.internals.compatibility import import_private_name
from gradsmith.internals.patching import replace_attribute


def find_units(model: nn.Module) -> list[Any]:
    """Return one module for each call of `fully_shard` in `model`, parents first."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # importing it is slow
    if fsdp is None:
        return []
    units: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            units.setdefault(id(module._get_fsdp_state()), module)
    return list(units.values())


def is_unsharded(unit: Any) -> bool:
    return all(
        group.is_unsharded for group in unit._get_fsdp_state()._fsdp_param_groups
    )


def run_pre_forward(unit: Any, args: Any, kwargs: Any) -> Any:
    """Gather the parameters of `unit`, and return the `args` and `kwargs` of its forward."""
    return unit._get_fsdp_state()._pre_forward(unit, args, kwargs)


def run_post_forward(unit: Any, output: Any) -> Any:
    """Reshard `unit`, and make the backward of `output` gather its parameters again."""
    return unit._get_fsdp_state()._post_forward(unit, (), output)


@contextmanager
def suspend_communication(unit: Any) -> Iterator[None]:
    """Make the hooks of `unit` only cast dtypes, as they do when a checkpoint recomputes."""
    states = import_private_name(
        "torch.distributed.fsdp._fully_shard._fsdp_common.TrainingState"
    )
    with replace_attribute(
        unit._get_fsdp_state(), "_training_state", states.PRE_BACKWARD
    ):
        yield
