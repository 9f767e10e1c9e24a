"""The dispatcher kernels of a generated op. eager/kernels.h is the C++ counterpart."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.eager import utils
from gradsmith.eager.grad_node import CallState, GradNode, TensorSignature
from gradsmith.eager.overload import Overload
from gradsmith.eager.sharding import LazySharding
from gradsmith.eager.sharding_rule import ShardingRule
from gradsmith.makers import find_rule

_TENSOR_LIST_PATTERN = r"List\[.*Tensor"


@dataclass(frozen=True)
class Operator:
    """The declaration of a new op, as generated code passes it to `declare`."""

    name: str
    schema: str
    #: The existing kernel that the op wraps. If None, the op runs its composite.
    kernel: Callable[..., Any] | None = None
    node: type[GradNode] | None = None
    autocast: Literal["keep", "lower", "float32"] = "keep"
    #: The `vmap` strategy: one call on broadcast arguments, the composite, or a loop.
    batching: Literal["pointwise", "rows", "composite", "loop"] = "loop"
    #: None for a random op, whose replicas would differ. It does not accept DTensors.
    sharding: ShardingRule | None = ShardingRule()
    #: `package.module:function`, if `kernel` calls a Python function.
    python_kernel: str = ""


class OperatorKernels(Overload):
    """One kernel for each dispatch key, for an operator whose schema is defined."""

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator.name)
        rule = find_rule(operator.name)
        assert rule is not None
        self.operator, self.rule = operator, rule
        self.implementation: Any = operator.kernel or rule.composite
        self.signature = TensorSignature(
            operator.name,
            tensor_inputs=_find_type_indices(self.schema.arguments, "Tensor"),
            list_inputs=_find_type_indices(self.schema.arguments, _TENSOR_LIST_PATTERN),
            list_outputs=_find_type_indices(self.schema.returns, _TENSOR_LIST_PATTERN),
        )
        self.has_lists = bool(self.signature.list_inputs or self.signature.list_outputs)
        self.sharding = LazySharding(self, operator.sharding, operator.node)

    def compute_results(
        self, arguments: Sequence[Any], function: Callable[..., Any] | None = None
    ) -> Sequence[Any]:
        """Run `function`, by default the op's implementation, and return each output.

        The outputs are contiguous and alias neither an input nor each other, as the
        schema declares.
        """
        result = utils.call_without_autocast(function or self.implementation, arguments)
        if self.has_one_output and not self.has_lists:
            return (_ensure_unaliased(result, arguments),)
        other_tensors = utils.collect_tensors(arguments)

        def finalize_output(output: Tensor) -> Any:
            output = _ensure_unaliased(output, other_tensors)
            other_tensors.append(output)
            return output

        return list(utils.map_tensors(finalize_output, self.unpack_results(result)))

    def run_on_device(self, *args: Any, **kwargs: Any) -> Any:
        """The CompositeExplicitAutograd kernel."""
        arguments = self.normalize_arguments(args, kwargs)
        return self.pack_results(self.compute_results(arguments))

    def run_fake(self, *args: Any, **kwargs: Any) -> Any:
        """The fake kernel. It prefers the composite: a wrapped kernel may need data."""
        self.sharding.register_if_distributed()
        arguments = self.normalize_arguments(args, kwargs)
        return self.pack_results(self.compute_results(arguments, self.rule.composite))

    def run_batched(self, *args: Any, **kwargs: Any) -> Any:
        """The FuncTorchBatched kernel, which runs the composite on batched tensors."""
        arguments = self.normalize_arguments(args, kwargs)
        result = utils.call_without_autocast(self.implementation, arguments)
        outputs = utils.map_tensors(torch.clone, self.unpack_results(result))
        return self.pack_results(outputs)

    def run_autograd(self, keyset: Any, *args: Any, **kwargs: Any) -> Any:
        """The Autograd kernel. It skips the redispatch if only a device kernel remains."""
        arguments = self.normalize_arguments(args, kwargs)
        signature, node = self.signature, self.operator.node
        compute_results: Callable[[Sequence[Any]], Sequence[Any]] = self.compute_results
        if node is None or not internals.dispatch.is_device_kernel_next(keyset):
            if results := self.sharding.try_run_on_shards(arguments):
                return self.pack_results(results)
            compute_results = functools.partial(
                self._redispatch, keyset, internals.autograd.get_grad_modes()
            )
        if node is None:
            return self.pack_results(compute_results(arguments))
        # Only the node receives tangents, so it is applied even if nothing requires grad.
        call = CallState(
            node, signature, compute_results, torch.is_grad_enabled(), arguments
        )
        try:
            if not self.has_lists:
                outputs = internals.autograd.apply_node(node, call, *arguments)
                return outputs[0] if self.has_one_output else outputs
            inputs = utils.flatten_lists(arguments, arguments, signature.list_inputs)
            outputs = internals.autograd.apply_node(node, call, *inputs)
            return self.pack_results(
                utils.unflatten_lists(outputs, call.results, signature.list_outputs)
            )
        finally:
            call.arguments = call.results = ()

    def run_autocast(self, device_type: str, *args: Any, **kwargs: Any) -> Any:
        """The autocast kernel, which casts the inputs as `operator.autocast` specifies."""
        is_lower = self.operator.autocast == "lower"
        dtype = torch.get_autocast_dtype(device_type) if is_lower else torch.float32

        def cast_input(tensor: Tensor) -> Tensor:
            is_eligible = (
                tensor.is_floating_point()
                and tensor.dtype != torch.float64
                and tensor.device.type == device_type
            )
            return tensor.to(dtype) if is_eligible else tensor

        arguments = self.normalize_arguments(args, kwargs)
        cast_arguments = utils.map_tensors(cast_input, arguments)
        return utils.call_without_autocast(self.call, (cast_arguments,))

    def _redispatch(
        self, keyset: Any, grad_modes: tuple[bool, bool], arguments: Sequence[Any]
    ) -> Sequence[Any]:
        redispatch = functools.partial(
            self.target.redispatch, keyset & internals.dispatch.AFTER_AUTOGRAD
        )
        # A node's forward disables both grad modes, which an outer transform may need.
        with (
            internals.dispatch.dispatch_below_autograd(),
            internals.autograd.set_grad_modes(*grad_modes),
        ):
            return self.unpack_results(self.call(arguments, redispatch))


def _find_type_indices(parameters: Sequence[Any], type_pattern: str) -> list[int]:
    """Return the indices of the schema `parameters` whose type matches `type_pattern`."""
    return [
        index
        for index, parameter in enumerate(parameters)
        if re.search(type_pattern, str(parameter.type))
    ]


def _ensure_unaliased(output: Any, other_values: Sequence[Any]) -> Any:
    """Clone `output` if it is a view, is not contiguous, or aliases `other_values`."""
    if not isinstance(output, Tensor):
        return output
    for other in other_values:
        if isinstance(other, Tensor) and internals.tensors.is_alias_of(output, other):
            break
    else:
        is_view = internals.tensors.is_view(output)
        if not is_view and output.is_contiguous() and not output.storage_offset():
            return output
    return output.clone(memory_format=torch.contiguous_format)
