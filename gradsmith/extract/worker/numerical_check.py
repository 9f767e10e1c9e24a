"""Runs extracted graphs on sampled inputs, and compares them with eager autograd."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, override

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.errors import GradsmithError
from gradsmith.extract.format.jobs import BACKWARD, FORWARD
from gradsmith.extract.format.sample_files import SampleFiles
from gradsmith.extract.format.tensor_meta import TensorMeta
from gradsmith.extract.frontend.flat_model import FlatModel, get_dtype
from gradsmith.extract.frontend.graph_conversion import ConvertedGraph, Slot
from gradsmith.extract.frontend.sample_loader import ParsedSample
from gradsmith.graph import Kind

#: The maximum norm of the error, relative to the norm of the expected value.
_RELATIVE_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_DEFAULT_RELATIVE_TOLERANCE = 1e-4
#: The tolerance also includes this multiple of eager mode's own rounding error.
_ROUNDING_ERROR_FACTOR = 10
_TANGENT_SCALE = 1.3
_MIN_INPUT_PERTURBATION = 1e-6
_RANDOM_OP_PREFIXES = (
    "bernoulli",
    "rand",
    "normal",
    "uniform",
    "native_dropout",
    "multinomial",
)


def sample_tensor(meta: TensorMeta) -> Tensor:
    """Sample a tensor that matches `meta`, as GraphNet's loader does."""
    dtype, low, high = get_dtype(meta), meta.min_val, meta.max_val
    if meta.is_integer and low is not None and high is not None:
        return torch.randint(int(low), int(high) + 1, meta.shape, dtype=dtype)
    if meta.data is not None:
        return torch.tensor(meta.data, dtype=dtype).reshape(meta.shape)
    if dtype == torch.bool:
        return torch.randn(meta.shape) > 0.5
    std = 0.2 * (0.1 if meta.std is None else meta.std)
    tensor = torch.empty(meta.shape).normal_(meta.mean or 0, std)
    return tensor.clamp_(
        -100 if low is None else low, 100 if high is None else high
    ).to(dtype)


class _ReseedingMode(internals.dispatch.DispatchMode):
    """Reseeds before each random op, so eliminating one does not affect the others."""

    @override
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            torch.default_generator.manual_seed(0)
        return func(*args, **(kwargs or {}))


def _make_reseeding_context(graph: ConvertedGraph) -> AbstractContextManager[Any]:
    is_random = any(
        call.op.startswith(_RANDOM_OP_PREFIXES) for call in graph.program.calls
    )
    return _ReseedingMode() if is_random else nullcontext()  # type: ignore[no-untyped-call]


@dataclass
class _Execution:
    """The tensors of one forward and backward pass, keyed by their slot's target."""

    inputs: dict[str, Tensor]
    results: dict[Any, Tensor] = field(default_factory=dict)
    tangents: dict[Any, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    #: The model mutates a tensor that autograd saved, so eager mode must save copies.
    mutates_saved_tensor: bool = False


def check_against_eager(
    flat_model: FlatModel,
    forward: ConvertedGraph,
    backward: ConvertedGraph,
    files_by_role: dict[str, SampleFiles],
    uses_primitives: bool,
) -> None:
    """Raise `GradsmithError` if the extracted graphs differ from eager autograd.

    `uses_primitives` means that the forward rounds differently from the eager kernels.
    """
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        execution = _run_extracted_graphs(forward, backward, files_by_role)
        try:
            results, gradients = _run_eager(flat_model, forward, execution)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            execution.mutates_saved_tensor = True
            results, gradients = _run_eager(flat_model, forward, execution)
        if not any(gradients[name].isfinite().any() for name in execution.gradients):
            raise GradsmithError(
                "cannot verify: no eager gradient is finite for the sampled inputs"
            )
        actual_values = _label_tensors(execution.results, execution.gradients)
        perturbed_values = None
        for label, expected in _label_tensors(results, gradients).items():
            actual = (
                actual_values[label]
                if label in actual_values
                else torch.zeros_like(expected)
            )
            if _describe_mismatch(actual, expected) is None:
                continue
            # Estimate the rounding error with a second, perturbed eager run.
            perturbed_values = perturbed_values or _label_tensors(
                *_run_eager(
                    flat_model, forward, execution, _TANGENT_SCALE, uses_primitives
                )
            )
            rounding_error = _compute_norm(
                (perturbed_values[label] * 1.0 - expected * 1.0).nan_to_num(0, 0, 0)
            )
            if mismatch := _describe_mismatch(
                actual, expected, _ROUNDING_ERROR_FACTOR * rounding_error
            ):
                raise GradsmithError(f"differs from eager autograd: {label} {mismatch}")


def _label_tensors(
    results: dict[Any, Tensor], gradients: dict[str, Tensor]
) -> dict[str, Tensor]:
    return {
        f"output {key}" if isinstance(key, int) else f"the new value of `{key}`": value
        for key, value in results.items()
    } | {f"the gradient of `{name}`": value for name, value in gradients.items()}


def _run_extracted_graphs(
    forward: ConvertedGraph,
    backward: ConvertedGraph,
    files_by_role: dict[str, SampleFiles],
) -> _Execution:
    forward_sample, backward_sample = (
        ParsedSample.parse(files_by_role[role], role) for role in (FORWARD, BACKWARD)
    )
    # The backward must also run standalone, on inputs sampled from its own metadata.
    backward_sample.forward(*map(sample_tensor, backward_sample.metas))
    execution = _Execution(
        dict(
            zip(
                _get_targets(forward.inputs),
                map(sample_tensor, forward_sample.metas),
                strict=True,
            )
        )
    )
    execution.inputs |= {
        name: tensor.detach().clone()
        for name, tensor in forward.captured_tensors.items()
    }
    with _make_reseeding_context(forward):
        forward_outputs = forward_sample.forward(*execution.inputs.values())
    backward_inputs = {}
    for slot, value in zip(forward.outputs, forward_outputs, strict=True):
        if slot["kind"] == Kind.SAVED:
            backward_inputs[slot["name"]] = value
        else:
            execution.results[slot["target"]] = value
    for slot in backward.inputs:
        if slot["kind"] == Kind.TANGENT:
            primal = execution.results[slot["target"]]
            tangent = torch.randn(primal.shape, dtype=primal.dtype)
            execution.tangents[slot["target"]] = backward_inputs[slot["name"]] = tangent
    gradients = backward_sample.forward(**backward_inputs)
    execution.gradients = dict(
        zip(_get_targets(backward.outputs), gradients, strict=True)
    )
    return execution


def _get_targets(slots: list[Slot]) -> list[Any]:
    return [slot["target"] for slot in slots]


def _run_eager(
    flat_model: FlatModel,
    forward: ConvertedGraph,
    execution: _Execution,
    tangent_scale: float = 1,
    perturb_inputs: bool = False,
) -> tuple[dict[Any, Tensor], dict[str, Tensor]]:
    """Return the results and the gradients of `flat_model` under eager autograd.

    The tangents are multiplied by `tangent_scale` and the gradients are divided by it,
    which changes only the rounding.
    """
    inputs = {}
    for name in (meta.name for meta in flat_model.metas):
        tensor = (
            execution.inputs[name].clone()
            if name in execution.results
            else execution.inputs[name]
        )
        if perturb_inputs and tensor.is_floating_point():
            perturbation = max(torch.finfo(tensor.dtype).eps, _MIN_INPUT_PERTURBATION)
            tensor = tensor * torch.empty_like(tensor).uniform_(
                1 - perturbation, 1 + perturbation
            )
        inputs[name] = tensor.detach().requires_grad_(
            name in flat_model.trainable_names
        )
    for name, tensor in forward.captured_tensors.items():
        if name in execution.results:  # Undo the mutation by the previous run.
            tensor.detach().copy_(execution.inputs[name])
    cloning_hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach().clone(), lambda tensor: tensor
    )
    saved_tensor_context = (
        cloning_hooks if execution.mutates_saved_tensor else nullcontext()
    )
    with _make_reseeding_context(forward), torch.enable_grad(), saved_tensor_context:
        outputs = flat_model.run(*inputs.values())
    inputs |= forward.captured_tensors
    results = {
        key: (
            outputs[key].detach()
            if isinstance(key, int)
            else inputs[key].detach().clone()
        )
        for key in execution.results
    }
    differentiable_outputs = {
        index: output for index, output in enumerate(outputs) if output.requires_grad
    }
    trainable_inputs = {
        name: tensor for name, tensor in inputs.items() if tensor.requires_grad
    }
    gradients = torch.autograd.grad(
        list(differentiable_outputs.values()),
        list(trainable_inputs.values()),
        [
            execution.tangents.get(index, torch.ones_like(tensor)) * tangent_scale
            for index, tensor in differentiable_outputs.items()
        ],
        materialize_grads=True,
    )
    return results, {
        name: tensor.detach() / tangent_scale if tangent_scale != 1 else tensor.detach()
        for name, tensor in zip(trainable_inputs, gradients, strict=True)
    }


def _compute_norm(tensor: Tensor) -> float:
    accumulation_dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return float(torch.linalg.vector_norm(tensor, dtype=accumulation_dtype))


def _describe_mismatch(
    actual: Tensor, expected: Tensor, absolute_tolerance: float = 0
) -> str | None:
    """Describe how `actual` differs from `expected`, or return None if it is close.

    Elements where `expected` is not finite are ignored.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"is {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
    if torch.equal(actual, expected):
        return None
    if not (actual.is_floating_point() or actual.is_complex()):
        return "has different values"
    finite_mask = expected.isfinite()
    error, expected_norm = (
        _compute_norm(tensor.where(finite_mask, 0))
        for tensor in (actual - expected, expected)
    )
    if (
        error
        <= _RELATIVE_TOLERANCES.get(actual.dtype, _DEFAULT_RELATIVE_TOLERANCE)
        * expected_norm
        + absolute_tolerance
    ):
        return None
    return f"has an error of norm {error:.3g}; the expected value has norm {expected_norm:.3g}"
