"""The dispatcher kernels that run an op's generated Triton code."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, override

import torch

from gradsmith import internals
from gradsmith.eager import utils
from gradsmith.eager.controller import should_use_composite
from gradsmith.eager.grad_node import GradNode
from gradsmith.eager.operator import Operator, OperatorKernels
from gradsmith.eager.repeated_call import RepeatedCall, RepeatedNode, is_tracing
from gradsmith.gpu.counters import KernelPreconditionError
from gradsmith.gpu.fused_function import FusedFunction, Replay
from gradsmith.gpu.program import (
    BaseProgram,
    PlanCache,
    get_executor_override,
    make_cache_key,
)
from gradsmith.makers import GradMaker, find_rule


class TritonKernels(OperatorKernels):
    """Runs the fused code of the module `module_name`, or else the op's composites.

    The module imports Triton, so it is imported by the first call. Only the kernels in
    `enabled_names` run, unless it is None.
    """

    def __init__(
        self,
        operator: Operator,
        module_name: str,
        enabled_names: Collection[str] | None,
    ) -> None:
        self.module_name, self.enabled_names = module_name, enabled_names
        if operator.node:
            operator = replace(operator, node=self._create_node(operator.node))
        super().__init__(operator)
        node_name = operator.node.__name__ if operator.node else ""
        self._repeated_node: Any = type(node_name, (RepeatedNode,), {})
        self._repeated_calls = PlanCache[RepeatedCall]()

    @functools.cached_property
    def module(self) -> ModuleType:
        module, names = importlib.import_module(self.module_name), self.enabled_names
        for program in list_programs(module):
            program.is_enabled = names is None or program.name in names
        return module

    @functools.cached_property
    def fused_forward(self) -> FusedFunction | None:
        return self._create_fused_function("forward")

    @functools.cached_property
    def fused_backward(self) -> FusedFunction | None:
        return self._create_fused_function("backward")

    def register(self, library: torch.library.Library, device_key: str) -> None:
        """Override the op's kernels for the dispatch key `device_key`, such as "CUDA"."""
        name = self.operator.name.split("::")[1]
        library.impl(name, self.run_on_device, device_key)
        library.impl(name, self.run_autograd, f"Autograd{device_key}", with_keyset=True)

    @override
    def run_autograd(self, keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            self.has_lists
            or internals.autograd.is_in_forward_mode()
            or internals.autograd.is_in_function_transform()
            or not internals.dispatch.is_device_kernel_next(keyset)
            or should_use_composite(self.operator.name)
            or get_executor_override()
        ):
            return super().run_autograd(keyset, *args, **kwargs)
        arguments = self.normalize_arguments(args, kwargs)
        try:
            key = make_cache_key(arguments)
        except (KernelPreconditionError, RuntimeError):
            return super().run_autograd(keyset, *args, **kwargs)
        flags = tuple([getattr(value, "requires_grad", None) for value in arguments])
        needs_grad = torch.is_grad_enabled() and True in flags
        if needs_grad and (call := self._repeated_calls.get((key, flags))):
            return self.pack_results(self._repeated_node.apply(call, *arguments))
        fused = self.fused_forward
        if not needs_grad and fused and (replay := fused.find_replay(key)):
            return self.pack_results(replay.run(arguments))
        result = super().run_autograd(keyset, *args, **kwargs)
        if needs_grad and fused and (replay := fused.find_replay(key)):
            self._record_call((key, flags), replay, self.unpack_results(result))
        return result

    def _record_call(
        self, key: Hashable, replay: Replay, outputs: Sequence[Any]
    ) -> None:
        node = next((output.grad_fn for output in outputs if output.grad_fn), None)
        backward = self._create_fused_function("backward")
        if backward and hasattr(node, "backward_state"):
            call = RepeatedCall(node, replay, backward, self._run_backward)
            self._repeated_calls.insert(key, call)

    @override
    def compute_results(
        self, arguments: Sequence[Any], function: Callable[..., Any] | None = None
    ) -> Sequence[Any]:
        fused, results = self.fused_forward, None
        if fused and not function and not should_use_composite(self.operator.name):
            is_random = self.module.DRAWS_RANDOM_NUMBERS
            generator = _find_generator(arguments) if is_random else None
            state = generator and generator.get_state()
            results = fused.try_call(self._run_forward, arguments, arguments)
            if generator and not results:  # The composite must draw the same numbers.
                generator.set_state(state)
        return results or super().compute_results(arguments, function)

    def _run_forward(self, arguments: Sequence[Any]) -> Sequence[Any]:
        result = utils.call_without_autocast(self.module.run_forward, arguments)
        return self.unpack_results(result)

    def _unalias_results(
        self, results: Sequence[Any], arguments: Sequence[Any]
    ) -> Sequence[Any]:
        return super().compute_results(arguments, lambda *_: self.pack_results(results))

    def _run_backward(self, maker: GradMaker) -> Sequence[Any]:
        # A new maker, so that a declined call leaves no gradients behind.
        fused_maker: GradMaker = self._fused_maker(
            maker.arguments, maker.results, maker.result_grads, maker.needs_input_grad
        )
        return fused_maker.run()

    @functools.cached_property
    def _fused_maker(self) -> Any:
        assert self.rule.maker is not None
        members = {"kernel": self.module.run_backward}
        return type(self.rule.maker.__name__, (self.rule.maker,), members)

    def _create_fused_function(self, phase: str) -> FusedFunction | None:
        if not hasattr(self.module, f"run_{phase}"):
            return None
        unalias_results = self._unalias_results if phase == "forward" else None
        return FusedFunction(phase in self.module.REPLAYABLE, unalias_results)

    def _create_node(self, node: type[GradNode]) -> type[GradNode]:
        """Return a subclass of `node` whose maker tries the fused backward first."""

        def run(maker: GradMaker, composite: bool = False) -> Sequence[Any]:
            if composite or is_tracing() or not (fused := self.fused_backward):
                return node.maker.run(maker, composite)
            values = [*maker.arguments, *maker.results, *maker.result_grads]
            return fused.try_call(
                self._run_backward, maker, values, maker.needs_input_grad
            ) or node.maker.run(maker)

        members = {"run": run, "run_unfused": node.maker.run}
        maker_class = type(node.maker.__name__, (node.maker,), members)
        return type(node.__name__, (node,), {"maker": maker_class})


def list_programs(module: ModuleType) -> list[BaseProgram]:
    return [value for value in vars(module).values() if isinstance(value, BaseProgram)]


def find_triton_kernels(
    operator: Operator, enabled_names: Collection[str] | None = None
) -> TritonKernels | None:
    """Return the kernels of `operator`, or None if it has no Triton code."""
    rule = find_rule(operator.name)
    assert rule is not None
    # This import must precede the package's functions, of which one may be `triton`.
    package = f"{rule.package.rpartition('.python.')[0]}.triton"
    if importlib.util.find_spec(package) is None:
        return None
    module = importlib.import_module(package).MODULES.get(operator.name.split("::")[1])
    if module is None:
        return None
    return TritonKernels(operator, f"{package}.{module}", enabled_names)


def _find_generator(arguments: Sequence[Any]) -> Any:
    """Return the default generator of the arguments' device, unless a graph captures it."""
    devices = [
        tensor.device for tensor in utils.collect_tensors(arguments) if tensor.is_cuda
    ]
    if not devices:
        return torch.default_generator
    is_capturing = torch.cuda.is_current_stream_capturing()
    return None if is_capturing else torch.cuda.default_generators[devices[0].index]
