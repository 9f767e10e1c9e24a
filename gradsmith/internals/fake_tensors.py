"""Fake tensors, symbolic sizes and the compiler's session state."""

import logging
import traceback
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils import _pytree

from gradsmith.internals.compatibility import import_private_name
from gradsmith.internals.patching import replace_attribute


def enter_compile_session() -> AbstractContextManager[None]:
    """Make `is_compiling()` true, so that libraries skip their checks of tensor values."""
    context: AbstractContextManager[None] = torch.compiler._compile_session_context()
    return context


def make_fake_mode(shape_env: Any = None) -> Any:
    if shape_env is not None:  # gradsmith's subclass overrides this method
        import_private_name(
            "torch.fx.experimental.symbolic_shapes.ShapeEnv.evaluate_sym_node"
        )
    mode = FakeTensorMode(shape_env=shape_env)
    mode.cache_enabled = False
    return mode


def make_fake_tensor(
    mode: Any, meta: torch.Tensor, device: torch.device
) -> torch.Tensor:
    return FakeTensor(mode, meta, device)


def disable_fake_logging() -> AbstractContextManager[None]:
    """Disable the logger to which fake tensors write each error before raising it."""
    return replace_attribute(
        logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True
    )


def get_data_dependent_errors() -> tuple[type[Exception], ...]:
    """Return the exception types of a fake kernel whose result depends on tensor values."""
    return (
        DataDependentOutputException,
        DynamicOutputShapeException,
    )


def is_fake(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "fake_mode")


def choose_valid_size(size: Any) -> int:
    """Return a value in the range of `size`. A symbol gets the same value in every call."""
    if isinstance(size, int):
        return size
    expression, ranges = size.node.expr, size.node.shape_env.var_to_range
    symbol_values = {
        symbol: bounds.upper if bounds.upper < 2**31 else max(bounds.lower, 2)
        for symbol in expression.free_symbols
        for bounds in [ranges[symbol]]
    }
    value = expression.xreplace(symbol_values)
    return int(bool(value) if isinstance(size, torch.SymBool) else value)


def get_size_hint(size: Any, default: int = 1 << 40) -> int:
    """Return the example value of `size`, or `default` if it is data-dependent.

    No guard is added.
    """
    if isinstance(size, int):
        return size
    hint = size.node.hint
    return default if hint is None else int(hint)


def make_size_source(name: str) -> Any:
    return import_private_name("torch._dynamo.source.ConstantSource")(name)


def assume_true(condition: Any) -> None:
    """Assume a condition on symbolic sizes. It becomes a runtime assertion of the graph."""
    torch._check(condition)


def is_data_dependent_guard_error(error: BaseException | None) -> bool:
    """Return whether `error` was raised by a branch on a data-dependent size."""
    is_read_in_cpp = "its data is not allocated yet" in str(error)
    return is_read_in_cpp or type(error).__name__ == "GuardOnDataDependentSymNode"


def get_exported_inputs(program: Any) -> Any:
    """Return the (args, kwargs) that an ExportedProgram was traced with, as fake tensors."""
    nodes = program.graph.find_nodes(op="placeholder")
    examples = [
        node.meta.get("val")
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        if spec.kind.name == "USER_INPUT"
    ]
    return _pytree.tree_unflatten(examples, program.call_spec.in_spec)


def is_control_flow_error(error: Exception) -> bool:
    """Return whether a higher-order operator, such as `torch.cond`, raised `error`."""
    frames = traceback.walk_tb(error.__traceback__)
    is_dynamo_error = type(error).__module__.startswith("torch._dynamo")
    return is_dynamo_error and any(
        "_higher_order_ops" in frame.f_code.co_filename for frame, _ in frames
    )


def is_distribution_check(code: CodeType) -> bool:
    """Return whether `code` validates a distribution argument. Callers raise on False."""
    return code is torch.distributions.distribution._all_true_or_runtime_assert.__code__
