"""Runs the graphs of a model whose modules were passed to FSDP2's `fully_shard`.

The graphs take unsharded parameters. FSDP's hooks communicate around the whole call.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from gradsmith import internals


def find_sharded_units(model: Any) -> list[Any]:
    """Return the sharded modules of `model`, which may be a method of a module."""
    root_module = getattr(model, "__self__", model)
    if not isinstance(root_module, nn.Module):
        return []
    return internals.fsdp.find_units(root_module)


@contextmanager
def expose_unsharded_parameters(units: Sequence[Any]) -> Iterator[None]:
    """Let a trace read the whole parameters of `units`, and record no communication."""
    with ExitStack() as stack:
        for unit in units:
            if not internals.fsdp.is_unsharded(unit):
                unit.unshard()
                stack.callback(unit.reshard)
            stack.enter_context(internals.fsdp.suspend_communication(unit))
        yield


def call_with_hooks(
    model: Any,
    units: Sequence[Any],
    run_graphs: Callable[[Any, Any], Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Return `run_graphs(args, kwargs)`, called between the forward hooks of all `units`."""
    for unit in units:
        if unit is model:
            args, kwargs = internals.fsdp.run_pre_forward(unit, args, kwargs)
        else:
            internals.fsdp.run_pre_forward(unit, (), {})
    output = run_graphs(args, kwargs)
    for unit in reversed(units):  # the graphs already contain the casts of the outputs
        internals.fsdp.run_post_forward(unit, output)
    return output
