"""Reads a `torch.optim` optimizer: its hyperparameters, and its state before any step."""

import copy
import inspect
from collections import OrderedDict, UserDict, defaultdict
from typing import Any, override

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradsmith import internals
from gradsmith.graph.passes.rng_replay import get_rng_state, use_rng_states

type State = dict[str, Any]
type Group = dict[str, Any]

#: These select the plain implementation, whose loop over parameters can be traced.
_IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable", "differentiable")


def clone_optimizer(
    optimizer: Optimizer, groups: list[Group], states: dict[Tensor, State]
) -> Optimizer:
    """Return an optimizer of the same class and settings, for other tensors."""
    cloned_optimizer = object.__new__(type(optimizer))
    vars(cloned_optimizer).update(vars(optimizer))
    # A scheduler's wrapper would call the original optimizer.
    vars(cloned_optimizer).pop("step", None)
    for name in internals.optimizers.STEP_HOOK_TABLES:
        setattr(cloned_optimizer, name, OrderedDict())
    cloned_optimizer.state = defaultdict(dict, states)
    cloned_optimizer.param_groups = [
        group | {key: False for key in _IMPLEMENTATION_KEYS if key in group}
        for group in groups
    ]
    return cloned_optimizer


def run_update(cloned_optimizer: Optimizer) -> None:
    """Run the `step` of `cloned_optimizer`, without PyTorch's outer wrappers, which call hooks."""
    step = inspect.unwrap(type(cloned_optimizer).step, stop=_is_user_function)
    with torch.no_grad():
        step(cloned_optimizer)


def _is_user_function(function: Any) -> bool:
    # `functools.wraps` copies `__module__`, but not the globals.
    return (
        not getattr(function, "__globals__", {})
        .get("__name__", "")
        .startswith("torch.")
    )


class _RecordingState(UserDict[str, Any]):
    """Remembers the first value that each entry gets."""

    def __init__(self) -> None:
        super().__init__()
        self.first_values: State = {}

    @override
    def __setitem__(self, key: str, value: Any) -> None:
        self.first_values.setdefault(key, copy.deepcopy(value))
        super().__setitem__(key, value)


def _run_first_update(
    optimizer: Optimizer, group: Group, value: Tensor, gradient: Tensor, state: Any
) -> Tensor:
    """Return a copy of the parameter `value` after one update, which modifies `state`."""
    parameter = value.detach().clone()
    parameter.grad = gradient.clone()
    groups = [group | {"params": [parameter]}]
    with use_rng_states({value.device: get_rng_state(value.device)}):
        run_update(clone_optimizer(optimizer, groups, {parameter: state}))
    return parameter


def make_initial_state(optimizer: Optimizer, group: Group, parameter: Tensor) -> State:
    """Return the state that `optimizer` creates for `parameter`, before it updates it."""
    state, zeros = _RecordingState(), torch.zeros_like(parameter, requires_grad=False)
    _run_first_update(optimizer, group, zeros, zeros, state)
    return state.first_values


def has_special_first_step(optimizer: Optimizer, group: Group) -> bool:
    """Return whether a step from no state differs from one from the initial state.

    That is so for SGD with dampening, which starts its momentum at the first gradient.
    """
    value = torch.tensor([[0.5, -1.5], [2.0, 0.25]], device=group["params"][0].device)
    states: list[State] = [{}, make_initial_state(optimizer, group, value)]
    results = [
        (_run_first_update(optimizer, group, value, value.cos(), state), state)
        for state in states
    ]
    try:
        torch.testing.assert_close(*results, rtol=1e-6, atol=0)
    except AssertionError:
        return True
    return False
