"""Runs a backward with `create_graph=True`, whose gradients can be differentiated.

Such a backward recomputes the forward from the inputs. In eager, its gradients depend on
the outputs themselves, so a second backward must pass through their autograd nodes.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, override

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.errors import GradsmithError, UnsupportedError
from gradsmith.graph.autodiff import callbacks
from gradsmith.graph.autodiff.program import Derivative, Program
from gradsmith.graph.ir.graph import GraphArgument
from gradsmith.graph.ir.node import CustomGradient, Value
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.passes.partition import Partition
from gradsmith.graph.passes.rng_replay import use_rng_states
from gradsmith.graph.runtime.forward_runner import CallState
from gradsmith.graph.runtime.segment_backward import (
    GradientStream,
    Indices,
    SegmentBackward,
    make_dense,
)
from gradsmith.graph.tracing.session import acquire_build_lock

#: Takes a program's inputs, and returns its results, attached to autograd.
type ProgramFunction = Callable[[list[Any]], Sequence[Any]]
type RunnerFactory = Callable[[Partition], ProgramFunction]


class DifferentiableBackward:
    """Computes the gradients of `backward` with a joint program that has its own backward."""

    def __init__(
        self,
        backward: SegmentBackward,
        edge_values: Sequence[Value],
        make_runner: RunnerFactory,
    ) -> None:
        """`edge_values` are the inputs of the segment that other segments compute."""
        self._backward, self._runner = backward, backward.runner
        self._edge_values, self._make_runner = edge_values, make_runner
        self._joints: dict[
            tuple[Indices, ...], tuple[ProgramFunction, Program, Derivative]
        ] = {}

    def run_backward(
        self,
        state: CallState,
        grads: dict[int, Tensor],
        required_edges: Indices,
        edge_targets: Sequence[Tensor],
        outputs: dict[int, Tensor],
    ) -> GradientStream:
        """Return the gradients for `grads`, recomputed with the RNG state of the call.

        They are attached to `edge_targets` and `outputs`, besides the inputs and `grads`.
        """
        program = self._runner.program
        key = tuple(grads), required_edges, tuple(outputs)
        if key not in self._joints:
            self._joints[key] = self._build_joint(*key)
        run_joint, joint, derivative = self._joints[key]
        inputs = [
            *state.inputs,
            *[make_dense(grads[index]) for index in derivative.tangents],
            *edge_targets,
            *outputs.values(),
        ]
        if (sizes := joint.tape.sizes) is not None:
            # Differentiation may have added guards on the sizes.
            sizes.resolve_layouts(program.inputs, state.inputs)
        versions = internals.tensors.get_versions(state.inputs)
        for index in self._runner.read_input_indices:
            if versions[index] != state.versions[index]:
                raise GradsmithError(
                    f"`{program.inputs[index].target}` was modified in place between "
                    "the forward and a backward with create_graph=True."
                )
        with use_rng_states(state.rng_states):
            return self._backward.group_gradients(derivative, run_joint(inputs))

    def _build_joint(
        self, tangent_indices: Indices, required_edges: Indices, output_indices: Indices
    ) -> tuple[ProgramFunction, Program, Derivative]:
        self._check_recomputable()
        segment = self._backward.segment
        with acquire_build_lock():
            joint, derivative = self._runner.program.build_joint(
                tangent_indices, required_edges, segment
            )
            outputs = [segment.outputs[index].value for index in output_indices]
            joint = _redirect_to_new_inputs(joint, [*self._edge_values, *outputs])
            # The budget applies to first-order steps.
            joint.options = replace(joint.options, memory_budget=None)
            return self._make_runner(Partition(joint)), joint, derivative

    def _check_recomputable(self) -> None:
        """Raise `UnsupportedError` if running the forward again could change a result."""
        runner = self._runner
        annotations = runner.program.tape.annotations
        if self._backward.has_callbacks and runner.random_devices:
            cause = "draws random numbers and has a Python backward or hook"
        elif any(node.op is callbacks.CALL for node in runner.partition.forward.nodes):
            cause = "runs a Python backward or hook in its forward"
        elif any(
            annotations.get_first_value(result.value) in annotations.leaves
            for result in runner.program.results
        ):
            cause = "returns a leaf tensor that it made"
        else:
            return
        raise UnsupportedError(
            f"create_graph=True is not supported for a model that {cause}."
        )


def _redirect_to_new_inputs(program: Program, values: Sequence[Value]) -> Program:
    """Return `program` with one more input for each of `values`, which gets its gradient.

    The contents of the new inputs are never read. This modifies the steps of `program`.
    """
    steps, inputs = program.tape.steps, list(program.inputs)
    for value in values:
        target = Value(value.layout.contiguous())
        target.active = True
        inputs.append(GraphArgument(Kind.TANGENT, None, target, True))
        # The last such step may be a hook, which is registered on the real tensor too.
        index = max(index for index, step in enumerate(steps) if value in step.outputs)
        steps.insert(
            index + 1, CustomGradient([target], [value], steps[index].provenance)
        )
    wrt = [*program.wrt, *range(len(program.inputs), len(inputs))]
    return replace(program, inputs=inputs, wrt=wrt)


def expose_output(ctx: Any, index: int, tensor: Tensor) -> None:
    """Record that the caller sees result `index` of the node `ctx` as `tensor`.

    The reference is weak, because `tensor` keeps `ctx` alive. `ctx` may be None.
    """
    if isinstance(ctx, torch.autograd.function.BackwardCFunction):
        (version,) = internals.tensors.get_versions([tensor])
        exposed_outputs = vars(ctx).setdefault("exposed_outputs", {})
        exposed_outputs[index] = weakref.ref(tensor), version


def find_exposed_outputs(ctx: Any) -> dict[int, Tensor]:
    """Return the tensors of `expose_output` that are alive and unmodified, by index."""
    return {
        index: tensor
        for index, (reference, version) in getattr(ctx, "exposed_outputs", {}).items()
        if (tensor := reference()) is not None and tensor.grad_fn is not None
        if internals.tensors.get_versions([tensor])[0] == version
    }


class GradientTarget(torch.autograd.Function):
    """Returns a tensor that passes its gradient to the argument, and holds no memory of it.

    A later in-place write to the argument does not affect the result.
    """

    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_empty_strided(tensor.shape, (0,) * tensor.ndim)

    @staticmethod
    @override
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads
