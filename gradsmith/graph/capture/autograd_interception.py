"""Intercepts the calls that a model makes to autograd while it is captured."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from gradsmith import internals
from gradsmith.graph.autodiff import custom_function
from gradsmith.graph.autodiff.checkpoint_regions import trace_checkpoint
from gradsmith.graph.autodiff.reverse_mode import ReversePass
from gradsmith.graph.autodiff.tensor_hooks import insert_hooks, make_hook_steps
from gradsmith.graph.capture.tensor_interception import make_patches
from gradsmith.graph.tracing.options import BuildOptions
from gradsmith.graph.tracing.overwrites import annotate_overwrites
from gradsmith.graph.tracing.session import restrict_to_current_thread
from gradsmith.graph.tracing.tracer import Tracer


class AutogradInterceptor:
    """Records `Function.apply`, `checkpoint` and `torch.autograd.grad`."""

    def __init__(self, tracer: Tracer, options: BuildOptions) -> None:
        self.tracer, self.options, self.tape = tracer, options, tracer.tape
        self.fallbacks: list[str] = []

    def install(self, stack: ExitStack) -> None:
        """Intercept the calls until `stack` is closed."""
        interception = internals.function_interception
        apply = restrict_to_current_thread(
            self._trace_apply, interception.apply_function
        )
        grad = restrict_to_current_thread(
            self._trace_grad, internals.autograd.run_engine
        )
        generator = internals.checkpoint.get_checkpoint_generator()
        checkpoint = restrict_to_current_thread(
            partial(trace_checkpoint, self.tracer, generator), generator
        )
        stack.enter_context(internals.checkpoint.intercept_checkpoints(checkpoint))
        stack.enter_context(interception.intercept_functions(apply))
        stack.enter_context(internals.autograd.intercept_engine(grad))
        stack.enter_context(internals.autograd.disable_saved_tensors_hooks())
        for patch in make_patches(self.tracer):
            stack.enter_context(patch)

    def _trace_apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if internals.autograd.is_in_function_transform():
            return internals.function_interception.apply_function(
                function, *args, **kwargs
            )
        return custom_function.trace_function(self.tracer, function, args, kwargs)

    def _trace_grad(self, *args: Any, **kwargs: Any) -> Any:
        """Record a reverse pass for a call of `torch.autograd.grad` inside the model."""
        outputs, grad_outputs, _, create_graph, inputs, *allow_unused = args
        tracer, tape = self.tracer, self.tape
        if kwargs["accumulate_grad"]:
            tracer.raise_unsupported(
                "backward() cannot be part of a graph; use torch.autograd.grad"
            )
        if internals.autograd.is_in_function_transform():
            if self.options.strict:
                tracer.raise_unsupported(
                    "torch.func uses PyTorch's rules, which strict=True forbids"
                )
            self.fallbacks.append("torch.func")
            with internals.patching.replace_attribute(tracer, "ignores_detach", True):
                return internals.autograd.run_engine(*args, **kwargs)
        wrt, results, cotangents = tracer.read_values([inputs, outputs, grad_outputs])
        if not all(value.active for value in (*wrt, *results)):
            tracer.raise_unsupported(
                "torch.autograd.grad got a tensor that does not require grad"
            )
        wrt = list(map(tape.annotations.get_first_value, wrt))
        for deferred_read in tracer.deferred_reads:
            deferred_read()
        annotate_overwrites(tracer)
        steps = insert_hooks(tape.steps, make_hook_steps(tracer))
        reverse_pass = ReversePass(tracer, self.options)
        keeps_history = tape.keeps_history and create_graph
        with (
            internals.patching.replace_attribute(tracer, "source_locator", None),
            internals.patching.replace_attribute(tape, "keeps_history", keeps_history),
            internals.dispatch.disable_autocast(),
            torch.enable_grad(),
        ):
            grads = reverse_pass.run(steps, zip(results, cotangents, strict=True), wrt)
        self.fallbacks += reverse_pass.fallbacks
        if None in grads and not any(allow_unused):
            tracer.raise_unsupported(
                "an input of torch.autograd.grad is not used; pass allow_unused=True"
            )
        return tuple(
            grad and tracer.wrap_attached(grad if create_graph else tape.detach(grad))
            for grad in grads
        )
