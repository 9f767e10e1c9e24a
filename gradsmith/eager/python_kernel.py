"""Wraps the function of `kernel: {python: ...}` as an operator that both backends call."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.eager.operator import Operator
from gradsmith.eager.overload import Overload
from gradsmith.errors import GradsmithError, UnsupportedError


def register_python_kernel(library: torch.library.Library, operator: Operator) -> None:
    """Define the operator that the generated `NAME_kernel` of `operator` calls."""
    namespace, _, op_name = operator.name.partition("::")
    name = f"_{op_name}_python_kernel"
    library.define(name + operator.schema)
    kernel = _PythonKernel(f"{namespace}::{name}", operator)
    library.impl(name, kernel.run_on_device, "CompositeExplicitAutograd")
    internals.library.register_fake(library, f"{namespace}::{name}", kernel.run_fake)


class _PythonKernel(Overload):
    def __init__(self, name: str, operator: Operator) -> None:
        super().__init__(name)
        self.reference = operator.python_kernel
        self.label = f"the kernel `{self.reference}` of {operator.name}"
        self.output_types = [
            "Tensor" if str(output.type) == "Tensor" else "Tensor[]"
            for output in self.schema.returns
        ]

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """The user's function, whose module is imported by the first call."""
        try:
            function: Callable[..., Any] = pkgutil.resolve_name(self.reference)
        except (ImportError, AttributeError) as error:
            raise GradsmithError(f"cannot import {self.label}: {error}") from error
        if not callable(function):
            type_name = type(function).__name__
            raise GradsmithError(f"{self.label} must be callable, got {type_name}")
        return function

    def run_on_device(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function with every argument, and check the types of its results."""
        result = self.call(self.normalize_arguments(args, kwargs), self.function)
        is_sequence = not self.has_one_output and isinstance(result, (tuple, list))
        results = result if is_sequence else (result,)
        actual_types = list(map(_format_result_type, results))
        if actual_types != self.output_types:
            raise GradsmithError(
                f"{self.label} must return ({', '.join(self.output_types)}), "
                f"got ({', '.join(actual_types)})"
            )
        return self.pack_results(results)

    def run_fake(self, *args: Any, **kwargs: Any) -> Any:
        """Raise. This is reached only if the entry has no composite to infer shapes."""
        raise UnsupportedError(
            f"{self.label} cannot run on fake or meta tensors. Add a `composite` to "
            "its entry, from which the shapes of its results are inferred."
        )


def _format_result_type(result: object) -> str:
    if isinstance(result, Tensor):
        return "Tensor"
    if isinstance(result, (tuple, list)) and all(map(torch.is_tensor, result)):
        return "Tensor[]"
    return type(result).__name__
