"""Converts the tensor hooks that a model registers to steps that call them in each backward."""

from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.errors import GradsmithError
from gradsmith.graph.autodiff.callbacks import record_callback
from gradsmith.graph.autodiff.closure import ClosureTemplate
from gradsmith.graph.ir.node import CustomGradient, Gradients, Step, Value
from gradsmith.graph.tracing.hook_handle import TensorHook
from gradsmith.graph.tracing.tracer import Tracer


def _make_hook_step(tracer: Tracer, hook: TensorHook) -> CustomGradient:
    """Return a step that passes the gradient of `hook.value` through the hook."""
    backward = HookBackward(hook.function)
    saved = backward.closure.read_slots(tracer)
    name = getattr(hook.function, "__qualname__", type(hook.function).__name__)
    values = [hook.value]
    return CustomGradient(
        values, values, hook.provenance, backward, saved, f"hook {name}"
    )


class HookBackward:
    """The backward of a hook step. It records a callback that calls the hook."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.closure = ClosureTemplate(function, {})
        #: Two captures can share their graphs only if their states are equal.
        self.state = function

    def __call__(
        self, tracer: Tracer, saved: list[Value], grads: Gradients
    ) -> Gradients:
        (grad,) = grads
        if grad is None:
            record_callback(tracer, self._run_without_result, [None, *saved], [])
            return grads
        return record_callback(tracer, self._run, [grad, *saved], [grad.layout])

    def _run_without_result(self, arguments: list[Any]) -> list[Any]:
        self._run(arguments)
        return []

    def _run(self, arguments: list[Any]) -> list[Any]:
        grad, *slot_values = arguments
        result = self.call_hook(slot_values, grad)
        if grad is None and result is not None:
            raise GradsmithError("A hook cannot replace a None gradient with a tensor.")
        return [grad if result is None else result]

    def call_hook(self, slot_values: list[Any], grad: Any) -> Any:
        """Call the hook on `grad`, with `slot_values` for the traced tensors in its closure."""
        return self.closure.call(slot_values, lambda function, _: function(grad))


def make_hook_steps(tracer: Tracer) -> list[CustomGradient]:
    """Return a step for each hook that the model registered and did not remove."""
    return [
        _make_hook_step(tracer, hook) for hook in tracer.hooks if not hook.is_removed
    ]


def insert_hooks(steps: Sequence[Step], hooks: Sequence[CustomGradient]) -> list[Step]:
    """Return `steps` with each of `hooks` directly after the producer of its value.

    The reverse pass has accumulated the total gradient of the value at that position.
    """
    result = list(steps)
    if not hooks:
        return result
    producers = {
        value: index for index, step in enumerate(result) for value in step.outputs
    }
    for step in sorted(hooks, key=lambda step: -producers.get(step.inputs[0], -1)):
        result.insert(producers.get(step.inputs[0], -1) + 1, step)
    return result


def is_hook_step(step: Step) -> bool:
    return type(step) is CustomGradient and step.inputs == step.outputs


def get_sibling_outputs(steps: Sequence[Step]) -> dict[Value, list[Value]]:
    """Map each value to all outputs of the step that is its autograd node."""
    return {
        value: step.outputs
        for step in steps
        if not is_hook_step(step)
        for value in step.outputs
    }
