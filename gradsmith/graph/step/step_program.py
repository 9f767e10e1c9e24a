"""The module whose call is one training step, as it is traced."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradsmith import internals
from gradsmith.errors import GradsmithError, UnsupportedError
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.traversal import collect_leaves, map_leaves
from gradsmith.graph.passes.inplace_updates import UPDATE_MODULE
from gradsmith.graph.step.optimizer_state import (
    Group,
    State,
    clone_optimizer,
    run_update,
)
from gradsmith.graph.step.tensor_scalars import TensorScalarMode
from gradsmith.graph.tracing.tracer import Tracer

#: The entry of a parameter's state that counts its steps.
STEP_KEY = "step"


class ParameterEntry(NamedTuple):
    group_index: int
    parameter: Tensor
    #: Its step count is a tensor that all parameters with the same count share, so the
    #: graph computes their bias corrections once.
    state: State


type Settings = tuple[Optimizer, list[Group], list[ParameterEntry], float | None]


class Update(nn.Module):
    """Clips the gradients and runs the optimizer. Its buffers are the optimizer's tensors.

    Args:
        optimizer: The user's optimizer, which is only read.
        groups: The hyperparameters of each group. One that may vary is a 0-D tensor.
        entries: The parameters to update.
        max_grad_norm: The limit of the gradients' total 2-norm, or None.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        groups: list[Group],
        entries: list[ParameterEntry],
        max_grad_norm: float | None,
    ) -> None:
        super().__init__()
        states = [entry.state for entry in entries]
        tensors = {
            id(tensor): tensor for tensor in collect_leaves(Tensor, (groups, states))
        }
        for index, tensor in enumerate(tensors.values()):
            self.register_buffer(f"tensor{index}", tensor)
        # A capture would guard the contents of plain attributes, learning rate included.
        self.get_settings: Callable[[], Settings] = lambda: (
            optimizer,
            groups,
            entries,
            max_grad_norm,
        )

    def forward(self, gradients: Sequence[Tensor | None]) -> tuple[int, ...]:
        """Return the indices of the entries that had a gradient."""
        optimizer, groups, entries, max_grad_norm = self.get_settings()
        tracer = internals.dispatch.get_active_mode()
        present = {
            index: grad for index, grad in enumerate(gradients) if grad is not None
        }
        groups = map_leaves(Tensor, tracer.lift_tensor, groups)
        # A learning rate may be 0, and no other tensor is made for that value.
        positive_ids = {
            id(tensor)
            for group in groups
            for tensor in collect_leaves(Tensor, group | {"lr": None})
        }
        groups = [group | {"params": []} for group in groups]
        states = {}
        for index, gradient in present.items():
            parameter = tracer.lift_tensor(entries[index].parameter)
            parameter.grad = gradient.clone()
            groups[entries[index].group_index]["params"].append(parameter)
            states[parameter] = {
                key: (
                    tracer.lift_tensor(tensor).clone()
                    if key == STEP_KEY
                    else tracer.lift_tensor(tensor)
                )
                for key, tensor in entries[index].state.items()
                if tensor is not None
            }
        if max_grad_norm is not None:
            nn.utils.clip_grad_norm_(list(states), max_grad_norm, foreach=False)
        cloned_optimizer = clone_optimizer(optimizer, groups, states)
        settings = _list_settings(cloned_optimizer, tracer)
        with TensorScalarMode(positive_ids):
            run_update(cloned_optimizer)
        if _list_settings(cloned_optimizer, tracer) != settings:
            raise make_python_state_error(
                optimizer, "its attributes or parameter groups"
            )
        new_values: dict[Tensor, Tensor] = {}
        for index, parameter in zip(present, states, strict=True):
            del tracer.assigned_grads[id(parameter)]
            for key, value in cloned_optimizer.state[parameter].items():
                if (tensor := entries[index].state.get(key)) is None:
                    raise make_python_state_error(optimizer, f"the entry {key!r}")
                tensor = tracer.lift_tensor(tensor)
                if key == STEP_KEY and not _depends_only_on(
                    *tracer.read_values([value, tensor])
                ):
                    raise UnsupportedError(
                        f"{type(optimizer).__name__}.step() computes the entry 'step' from "
                        "other tensors, but the graph shares it between parameters as a "
                        "step count. Rename the entry."
                    )
                new_values.setdefault(tensor, value)
        with torch.no_grad():
            for tensor, value in new_values.items():
                if value is not tensor:
                    tensor.copy_(value)
        return tuple(present)


def make_python_state_error(optimizer: Optimizer, location: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(optimizer).__name__}.step() keeps state in {location}, and a graph can "
        "update only the tensors in `optimizer.state`. Use graphs.module() with it."
    )


def _list_settings(optimizer: Optimizer, tracer: Tracer) -> list[Any]:
    """Return the attributes and hyperparameters, with each tensor's current graph value."""
    attributes = internals.optimizers.get_custom_attributes(optimizer)
    groups = [group | {"params": None} for group in optimizer.param_groups]
    return [
        (list(table), tracer.read_values(table.values()))
        for table in (attributes, *groups)
    ]


def _depends_only_on(value: Value, source: Value) -> bool:
    """Return whether `value` is a deterministic function of `source` and constants."""
    if value is source or value.literal is not None:
        return True
    node = value.node
    return (
        node is not None
        and not node.has_effect
        and all(_depends_only_on(operand, source) for operand in node.inputs)
    )


class StepProgram(nn.Module):
    """Called like the model. Returns the loss, and the indices of the updated entries."""

    def __init__(self, model: Callable[..., Any], update: Update) -> None:
        super().__init__()
        self.model = model
        self.add_module(UPDATE_MODULE, update)

        def forward(*args: Any, **kwargs: Any) -> tuple[Tensor, tuple[int, ...]]:
            tracer = internals.dispatch.get_active_mode()
            _, _, entries, _ = update.get_settings()
            parameters = [tracer.lift_tensor(entry.parameter) for entry in entries]
            with torch.enable_grad():
                loss = select_loss(self.model(*args, **kwargs))
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
            # Nothing differentiates the update, so it needs no `detach` nodes.
            with (
                internals.dispatch.disable_autocast(),
                internals.patching.replace_attribute(
                    tracer.tape, "keeps_history", False
                ),
            ):
                return loss.detach(), update(gradients)

        with suppress(ValueError):  # A built-in function has no signature.
            function = model.forward if isinstance(model, nn.Module) else model
            vars(forward)["__signature__"] = inspect.signature(function)
        self.forward = forward


def select_loss(output: Any) -> Tensor:
    """Return `output`, its entry or attribute `loss`, or its first element."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif isinstance(output, (tuple, list)) and output:
        loss = getattr(output, "loss", output[0])
    else:
        loss = getattr(output, "loss", output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        actual = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise GradsmithError(
            "The model must return its loss, a tensor of one element: by itself, as "
            f"`loss`, or as the first of a tuple. It gave {actual}."
        )
    if not loss.requires_grad:
        raise GradsmithError("The loss depends on no parameter that requires grad.")
    return loss
