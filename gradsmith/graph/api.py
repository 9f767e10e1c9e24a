"""The entry point of graph building."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

import gradsmith.generated.aten  # noqa: F401  (registers the built-in rules)
from gradsmith import internals
from gradsmith.errors import GradsmithError
from gradsmith.graph.capture.arguments import Arguments
from gradsmith.graph.capture.model_capture import capture_model
from gradsmith.graph.runtime.sharding import (
    expose_unsharded_parameters,
    find_sharded_units,
)
from gradsmith.graph.tracing.options import BuildOptions
from gradsmith.graph.tracing.session import acquire_build_lock
from gradsmith.graph.training_graphs import TrainingGraphs


def build_backward(
    model: Any,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    wrt: Iterable[Tensor | str] | Tensor | str | None = None,
    primitives: bool = False,
    strict: bool = False,
    dynamic_shapes: Any = None,
    makers: str = "python",
    memory_budget: int | None = None,
) -> TrainingGraphs:
    """Build the forward and backward graphs of a model from the generated grad makers.

    Args:
        model: An `nn.Module`, a function, an `fx.GraphModule` or an `ExportedProgram`.
        args, kwargs: An example call. Only the layouts of its tensors are read, so they
            may be meta or fake tensors. An ExportedProgram brings its own example.
        wrt: The tensors, or their names, that get a gradient. Defaults to the
            parameters and inputs that require grad.
        primitives: Lower both graphs to the published primitive set.
        strict: Raise for an operator that has no rule, instead of falling back.
        dynamic_shapes: The sizes that may vary, as in `torch.export.export`.
        makers: "python" or "cpp".
        memory_budget: The most bytes that a step may use above the parameters and their
            gradients. Raises `MemoryBudgetError` if no recomputation achieves that.
    """
    options = BuildOptions(primitives, strict, makers, memory_budget)
    if isinstance(wrt, (Tensor, str)):
        wrt = [wrt]
    model, arguments = bind_example_call(model, args, kwargs, dynamic_shapes)
    return build_from_arguments(
        model, arguments, None if wrt is None else list(wrt), options
    )


def bind_example_call(
    model: Any,
    args: Sequence[Any] | Tensor,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
) -> tuple[Any, Arguments]:
    """Validate these arguments of `build_backward`. Return a callable and its example."""
    args = (args,) if isinstance(args, Tensor) else args
    if not isinstance(args, (tuple, list)):
        raise GradsmithError(
            f"args must be a tuple of arguments, not a {type(args).__name__}. "
            "Keyword arguments go in kwargs."
        )
    exported_program = None
    if isinstance(model, ExportedProgram):
        exported_program, model = model, model.module()
        if not args and not kwargs and exported_program.example_inputs is not None:
            args, kwargs = exported_program.example_inputs
    if not callable(model):
        raise GradsmithError(
            "model must be a module, a function or an ExportedProgram, "
            f"not a {type(model).__name__}."
        )
    arguments = Arguments(model, tuple(args), kwargs or {})
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # such as a ShapesCollection
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, tuple(args), kwargs)
    if dynamic_shapes is not None:
        arguments.apply_dynamic_shapes(dynamic_shapes)
    elif exported_program is not None:
        example_args, example_kwargs = internals.fake_tensors.get_exported_inputs(
            exported_program
        )
        arguments.copy_dynamic_dims(
            example_args, example_kwargs, exported_program.range_constraints
        )
    return model, arguments


def build_from_arguments(
    model: Any,
    arguments: Arguments,
    wrt: list[Tensor | str] | None,
    options: BuildOptions,
) -> TrainingGraphs:
    """Capture `model` on `arguments` under the build lock, and return its graphs."""
    with expose_unsharded_parameters(find_sharded_units(model)), acquire_build_lock():
        return TrainingGraphs(capture_model(model, arguments, wrt, options))
