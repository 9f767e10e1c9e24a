"""`build_train_step`, and the `TrainStep` that it returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.optim import Optimizer

from gradsmith import internals
from gradsmith.errors import GradsmithError, UnsupportedError
from gradsmith.graph.api import bind_example_call, build_from_arguments
from gradsmith.graph.capture.arguments import Arguments
from gradsmith.graph.capture.model_capture import capture_model
from gradsmith.graph.export.exported_program import FlatProgram
from gradsmith.graph.export.onnx_model import write_onnx_model
from gradsmith.graph.step.binding import (
    Binding,
    HyperparameterKey,
    find_untraceable_cause,
    iterate_parameters,
    read_hyperparameters,
)
from gradsmith.graph.step.optimizer_state import has_special_first_step
from gradsmith.graph.step.step_export import build_step_program, export_step
from gradsmith.graph.step.step_program import StepProgram, Update, select_loss
from gradsmith.graph.tracing.options import BuildOptions
from gradsmith.graph.tracing.session import acquire_build_lock
from gradsmith.graph.training_graphs import TrainingGraphs, parse_compiler


def build_train_step(
    model: Callable[..., Any],
    optimizer: Optimizer,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    max_grad_norm: float | None = None,
    *,
    primitives: bool = False,
    strict: bool = False,
    dynamic_shapes: Any = None,
    makers: str = "python",
    memory_budget: int | None = None,
    compiler: str | None = None,
) -> TrainStep:
    """Build the forward, backward, clipping and update of a model as one graph.

    Args:
        model: A module or function that returns its loss: by itself, as `loss`, or as
            the first of a tuple.
        optimizer: Its own `step` is traced, and its state stays up to date.
        args, kwargs: An example call of the model.
        max_grad_norm: Scale the gradients down to this total 2-norm.
        compiler: "inductor" compiles the graph with Inductor on its first call.

    The other arguments are those of `build_backward`.
    """
    if not isinstance(optimizer, Optimizer):
        raise GradsmithError(
            f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}."
        )
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise GradsmithError(f"max_grad_norm must be positive, not {max_grad_norm}.")
    uses_inductor = parse_compiler(compiler)
    options = BuildOptions(primitives, strict, makers, memory_budget)
    model, arguments = bind_example_call(model, args, kwargs, dynamic_shapes)
    return TrainStep(model, optimizer, arguments, max_grad_norm, options, uses_inductor)


class TrainStep:
    """Called like the model. It takes one training step, and returns the loss."""

    def __init__(
        self,
        model: Callable[..., Any],
        optimizer: Optimizer,
        arguments: Arguments,
        max_grad_norm: float | None,
        options: BuildOptions,
        uses_inductor: bool,
    ) -> None:
        self.model, self.optimizer, self.max_grad_norm = model, optimizer, max_grad_norm
        self._arguments, self._options = arguments, options
        self._uses_inductor = uses_inductor
        #: The hyperparameters, besides the learning rates, that change between steps.
        self._scheduled_keys: set[HyperparameterKey] = {
            key
            for index, group in enumerate(optimizer.param_groups)
            if "max_momentum" in group  # A cyclic scheduler sets this.
            for key in [(index, "momentum", None), (index, "betas", 0)]
        }
        self._unused_ids: set[int] = set()
        self._is_built = False
        #: The operators and Functions that had no rule, as in `TrainingGraphs`.
        self.fallbacks: list[str]
        if find_untraceable_cause(optimizer):
            self.fallbacks = self._model_graphs.fallbacks
        else:
            self._build_graphs()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        if internals.optimizers.has_step_pre_hooks(self.optimizer):
            raise UnsupportedError(
                "The optimizer has a step pre-hook, which would see no gradients. Use "
                "graphs.module() with it."
            )
        if find_untraceable_cause(self.optimizer):
            return self._run_with_separate_update(args, kwargs)
        self._synchronize()
        if self._special_first_step_ids or self._recomputes:
            return self._run_with_separate_update(args, kwargs)
        with torch.enable_grad():
            loss, updated_indices = self._call(*args, **kwargs)
        self._binding.store_step(updated_indices)
        return loss  # type: ignore[no-any-return]

    def export(self) -> ExportedProgram:
        """Return the step as a functional program, with a copy of the current state.

        It is called like the model. The parameters, the optimizer's state and the
        learning rates are its buffers, and its mutations update them.
        """
        return export_step(
            self._describe_step(self._options.primitives), self._arguments
        )

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the step as ONNX, and its current state beside it with the suffix `.npz`."""
        write_onnx_model(self._describe_step(primitives=True), Path(path))

    def _describe_step(self, primitives: bool) -> FlatProgram:
        if cause := find_untraceable_cause(self.optimizer):
            raise UnsupportedError(f"The step cannot be exported, because {cause}.")
        self._synchronize()
        if self._special_first_step_ids - self._unused_ids:
            raise UnsupportedError(
                "The first step of this optimizer differs from the later ones, so one "
                "graph cannot do both. Take a step, then export."
            )
        options = replace(self._options, primitives=primitives)
        with acquire_build_lock():
            captured = capture_model(self._program, self._arguments, [], options)
            return build_step_program(captured, self._binding)

    def _synchronize(self) -> None:
        """Pass the optimizer's hyperparameters to the graphs, or build others that fit."""
        if not self._is_built:
            self._build_graphs()
        values = read_hyperparameters(self.optimizer)
        binding = self._binding
        if binding.is_current(values) and list(
            binding.variables
        ) == self._select_variables(values):
            binding.load_hyperparameters(values)
            return
        self._scheduled_keys.update(
            key for key, value in binding.constants.items() if values.get(key) != value
        )
        self._build_graphs()

    def _select_variables(
        self, values: dict[HyperparameterKey, Any]
    ) -> list[HyperparameterKey]:
        """An optimizer compares some hyperparameters with 0, so that stays a constant."""
        return [
            key
            for key, value in values.items()
            if (key[1] == "lr" and isinstance(value, (int, float)))
            or (key in self._scheduled_keys and isinstance(value, float) and value > 0)
        ]

    def _build_graphs(self) -> None:
        optimizer = self.optimizer
        variable_keys = self._select_variables(read_hyperparameters(optimizer))
        binding = Binding(optimizer, variable_keys, self._unused_ids)
        if not binding.entries:
            raise GradsmithError("The optimizer has no parameter that requires grad.")
        update = Update(optimizer, binding.groups, binding.entries, self.max_grad_norm)
        program = StepProgram(self.model, update)
        options = replace(
            self._options,
            updates_in_place=True,
            fills_lstm_workspace=True,
            is_compiled=self._uses_inductor,
        )
        with acquire_build_lock():
            captured = capture_model(program, self._arguments, [], options)
            graphs = TrainingGraphs(captured)
        _, updated_indices = captured.output_structure.unflatten(iter([None]))
        parameter_ids = [id(entry.parameter) for entry in binding.entries]
        unused_ids = set(parameter_ids) - {
            parameter_ids[index] for index in updated_indices
        }
        if unused_ids != self._unused_ids:
            # Their step counts will fall behind, so they must not share the others'.
            self._unused_ids = unused_ids
            return self._build_graphs()
        # An unused parameter counts too, since a call with other arguments may use it.
        stateless_groups = {
            id(parameter): group_index
            for group_index, parameter in iterate_parameters(optimizer)
            if not optimizer.state.get(parameter)
        }
        special_groups = {
            index
            for index in set(stateless_groups.values())
            if has_special_first_step(optimizer, optimizer.param_groups[index])
        }
        self._special_first_step_ids = {
            parameter_id
            for parameter_id, index in stateless_groups.items()
            if index in special_groups
        }
        # Recomputation happens between a forward and a backward, which one graph lacks.
        self._recomputes = self._options.memory_budget is not None or bool(
            captured.program.tape.annotations.checkpoints
        )
        if self._recomputes:
            self._model_graphs  # noqa: B018  (an impossible budget raises here)
        self._binding, self._program = binding, program
        self._call = graphs.make_call(True, self._uses_inductor)
        self.fallbacks, self._is_built = graphs.fallbacks, True
        return None

    @cached_property
    def _model_graphs(self) -> TrainingGraphs:
        return build_from_arguments(self.model, self._arguments, None, self._options)

    @cached_property
    def _module(self) -> nn.Module:
        compiler = "inductor" if self._uses_inductor else None
        return self._model_graphs.module(compiler=compiler)

    def _run_with_separate_update(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Tensor:
        """Run the forward and backward graphs, and then the optimizer itself."""
        parameters = [parameter for _, parameter in iterate_parameters(self.optimizer)]
        self.optimizer.zero_grad()
        with torch.enable_grad():
            loss = select_loss(self._module(*args, **kwargs))
        loss.backward(inputs=parameters)
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
