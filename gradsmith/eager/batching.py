"""The `vmap` rule of a generated op. Each strategy preserves the op's gradient rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsmith.eager import utils
from gradsmith.eager.operator import OperatorKernels


def run_vmap_rule(
    kernels: OperatorKernels, info: Any, in_dims: Any, *args: Any, **kwargs: Any
) -> tuple[Any, int]:
    """Return the batched result and its batch dimension, for `register_vmap`."""
    arguments = kernels.normalize_arguments(args, kwargs)
    batch_dims = (*in_dims, *[None] * (len(arguments) - len(in_dims)))
    if kernels.operator.batching in ("pointwise", "rows"):
        result = _try_broadcast_call(kernels, arguments, batch_dims)
        if result is not None:
            return result, 0
    return _loop_over_batch(kernels, arguments, batch_dims, info.batch_size), 0


def _try_broadcast_call(
    kernels: OperatorKernels, arguments: Sequence[Any], batch_dims: Any
) -> Any:
    """Call the op once with the batch dimension first.

    Return None if that differs from one call per sample: a 0-d sample promotes dtypes
    differently from its batch, and has no row dimension.
    """
    sample_ranks: list[int] = []
    _map_with_batch_dims(
        lambda tensor, dim: sample_ranks.append(tensor.ndim - (dim is not None)),
        arguments,
        batch_dims,
    )
    is_row_wise = kernels.operator.batching == "rows"
    if min(sample_ranks) == 0 and (is_row_wise or max(sample_ranks) > 0):
        return None

    def align_batch_dim(tensor: Tensor, batch_dim: int | None) -> Tensor:
        if batch_dim is None:
            return tensor
        new_axes = [None] * (max(sample_ranks) + 1 - tensor.ndim)
        return tensor.movedim(batch_dim, 0)[(slice(None), *new_axes)]

    arguments = _map_with_batch_dims(align_batch_dim, arguments, batch_dims)
    result = kernels.call(arguments)
    # An output that does not depend on every input may lack the batch dimension, or
    # retain the inserted axes.
    end = -1 if is_row_wise else None
    expected_shape = torch.broadcast_shapes(
        *(tensor.shape[:end] for tensor in utils.collect_tensors(arguments))
    )
    outputs = utils.collect_tensors([result])
    is_batched = all(output.shape[:end] == expected_shape for output in outputs)
    return result if is_batched else None


def _map_with_batch_dims(
    function: Callable[[Tensor, int | None], Any],
    values: Sequence[Any],
    batch_dims: Any,
) -> list[Any]:
    """Replace each tensor in the nested `values` with `function(tensor, batch_dim)`."""
    mapped_values = list(values)
    for index, value in enumerate(values):
        batch_dim = None if batch_dims is None else batch_dims[index]
        if isinstance(value, Tensor):
            mapped_values[index] = function(value, batch_dim)
        elif isinstance(value, (list, tuple)):
            mapped_values[index] = _map_with_batch_dims(function, value, batch_dim)
    return mapped_values


def _loop_over_batch(
    kernels: OperatorKernels, arguments: Sequence[Any], batch_dims: Any, batch_size: int
) -> Any:
    """Call the op once per sample, and stack the results along dimension 0."""

    def run_sample(index: int) -> Sequence[Any]:
        def select_sample(tensor: Tensor, batch_dim: int | None) -> Tensor:
            if batch_dim is None:
                return tensor
            if not batch_size:  # One call on zeros determines the output shapes.
                return tensor.sum(batch_dim, dtype=tensor.dtype)
            return tensor.select(batch_dim, index)

        sample = _map_with_batch_dims(select_sample, arguments, batch_dims)
        return kernels.unpack_results(kernels.call(sample))

    def stack_samples(*samples: Any) -> Any:
        if isinstance(samples[0], Tensor):
            return torch.stack(samples)[:batch_size]
        return list(map(stack_samples, *samples))

    return kernels.pack_results(stack_samples(*map(run_sample, range(batch_size or 1))))
