"""Connects the tensors of a step's graphs with the live state of an optimizer."""

from collections.abc import Collection, Iterator
from enum import Enum
from types import FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradsmith import internals
from gradsmith.graph.step.optimizer_state import Group, State, make_initial_state
from gradsmith.graph.step.step_program import (
    STEP_KEY,
    ParameterEntry,
    make_python_state_error,
)

#: A group's index, a hyperparameter's name, and its index if it is in a tuple.
type HyperparameterKey = tuple[int, str, int | None]
#: The entries of a group that are not hyperparameters.
_PARAMETER_KEYS = ("params", "param_names")
_CONSTANT_TYPES = (
    NoneType,
    int,
    float,
    str,
    Enum,
    FunctionType,
    torch.dtype,
    torch.device,
)


def read_hyperparameters(optimizer: Optimizer) -> dict[HyperparameterKey, Any]:
    """Return the value of each hyperparameter, with tensors read as numbers."""
    values: dict[HyperparameterKey, Any] = {}
    for group_index, group in enumerate(optimizer.param_groups):
        for name, value in group.items():
            if name in _PARAMETER_KEYS:
                continue
            if isinstance(value, (tuple, list)):
                values |= {
                    (group_index, name, index): x for index, x in enumerate(value)
                }
            else:
                values[group_index, name, None] = value
    return {key: x.item() if isinstance(x, Tensor) else x for key, x in values.items()}


def iterate_parameters(optimizer: Optimizer) -> Iterator[tuple[int, Tensor]]:
    """Yield each parameter that requires grad, after the index of its group."""
    for group_index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if parameter.requires_grad:
                yield group_index, parameter


def find_untraceable_cause(optimizer: Optimizer) -> str | None:
    """Return why a trace of the optimizer's class could miss a part of its update, or None."""
    if internals.optimizers.is_step_replaced(optimizer):
        return "`optimizer.step` was replaced"
    for name, value in internals.optimizers.get_custom_attributes(optimizer).items():
        if not _is_constant(value):
            return f"`optimizer.{name}` is a mutable {type(value).__name__}"
    for group in optimizer.param_groups:
        if any(map(internals.optimizers.has_gradient_hooks, group["params"])):
            return "a parameter has a gradient hook"
    return None


def _is_constant(value: Any) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANT_TYPES)


class Binding:
    """The tensors that one build of a step reads and writes.

    Args:
        optimizer: The user's optimizer.
        variable_keys: The hyperparameters that are inputs of the graph.
        unused_ids: The ids of the parameters that got no gradient in an earlier build.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        variable_keys: Collection[HyperparameterKey],
        unused_ids: Collection[int],
    ) -> None:
        self.optimizer = optimizer
        self._attributes = internals.optimizers.get_custom_attributes(optimizer)
        self.constants = read_hyperparameters(optimizer)
        self.variables = {
            key: torch.tensor(self.constants.pop(key), dtype=torch.float64)
            for key in variable_keys
        }
        self.groups = [
            self._build_group(index) for index in range(len(optimizer.param_groups))
        ]
        #: The state of each entry in the optimizer, or the one that it will get.
        self._states: list[State] = []
        self.entries: list[ParameterEntry] = []
        shared_steps: dict[Any, Tensor] = {}
        for group_index, parameter in iterate_parameters(optimizer):
            group = optimizer.param_groups[group_index]
            state = optimizer.state.get(parameter) or make_initial_state(
                optimizer, group, parameter
            )
            for key, value in state.items():
                if not (value is None or isinstance(value, Tensor)):
                    raise make_python_state_error(
                        optimizer, f"the {type(value).__name__} {key!r}"
                    )
            self._states.append(state)
            state = dict(state)
            if (step := state.get(STEP_KEY)) is not None:
                key = step.item(), step.dtype, id(parameter) in unused_ids
                state[STEP_KEY] = shared_steps.setdefault(key, step.cpu().clone())
            self.entries.append(ParameterEntry(group_index, parameter, state))
        #: The optimizer's step count and the shared one, by the index of the entry.
        self._steps = {
            index: (state[STEP_KEY], entry.state[STEP_KEY])
            for index, (state, entry) in enumerate(
                zip(self._states, self.entries, strict=True)
            )
            if STEP_KEY in state
        }
        self._identities = self._list_identities()

    def _build_group(self, group_index: int) -> Group:
        group = {
            name: value
            for name, value in self.optimizer.param_groups[group_index].items()
            if name not in _PARAMETER_KEYS
        }
        for (key_index, name, index), value in (
            self.constants | self.variables
        ).items():
            if key_index == group_index:
                old = group[name]
                group[name] = (
                    value if index is None else (*old[:index], value, *old[index + 1 :])
                )
        return group

    def _list_identities(self) -> list[int]:
        states = self.optimizer.state
        identities: list[int] = []
        for group_index, parameter in iterate_parameters(self.optimizer):
            identities += group_index, id(parameter)
            if state := states.get(parameter):
                identities += map(id, state.values())
        return identities

    def is_current(self, hyperparameters: dict[HyperparameterKey, Any]) -> bool:
        """Return whether the graphs still describe the optimizer."""
        return (
            hyperparameters.keys() - self.variables.keys() == self.constants.keys()
            and all(
                hyperparameters[key] == value for key, value in self.constants.items()
            )
            and internals.optimizers.get_custom_attributes(self.optimizer)
            == self._attributes
            and self._list_identities() == self._identities
            and all(own.item() == shared.item() for own, shared in self._steps.values())
        )

    def load_hyperparameters(
        self, hyperparameters: dict[HyperparameterKey, Any]
    ) -> None:
        for key, tensor in self.variables.items():
            tensor.fill_(hyperparameters[key])

    def store_step(self, updated_indices: Collection[int]) -> None:
        """Record in the optimizer that the graph has updated these entries."""
        states, has_new_state = self.optimizer.state, False
        written: list[Tensor] = []
        for index in updated_indices:
            parameter, state = self.entries[index].parameter, self._states[index]
            if state and states.get(parameter) is not state:
                states[parameter], has_new_state = state, True
            written.append(parameter)
        if has_new_state:
            self._identities = self._list_identities()
        # The graph writes below autograd, which would not notice it.
        torch.autograd.graph.increment_version(written)
        if pairs := [
            self._steps[index] for index in updated_indices if index in self._steps
        ]:
            internals.dispatch.copy_tensors(*zip(*pairs, strict=True))
        internals.optimizers.report_step(self.optimizer)
