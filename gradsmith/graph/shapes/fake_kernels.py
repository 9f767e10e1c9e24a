"""Shape-only kernels for the operators whose fake kernel is missing or incomplete."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: The drivers of `linalg.lstsq` that compute singular values.
SVD_DRIVERS = ("gelsd", "gelss")


def _allocate_ctc_loss(
    log_probs: Tensor, targets: Tensor, _: Any, target_lengths: Any, *rest: Any
) -> Any:
    """If `target_lengths` is a tensor, the size of `log_alpha` is only an upper bound."""
    frame_count, batch, _ = log_probs.shape
    max_target_length = (
        targets.shape[-1] if isinstance(target_lengths, Tensor) else max(target_lengths)
    )
    log_alpha = log_probs.new_empty([batch, frame_count, 2 * max_target_length + 1])
    return log_probs.new_empty([batch]), log_alpha


def _allocate_ctc_loss_grad(grad: Tensor, log_probs: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(log_probs, memory_format=torch.contiguous_format)


def _allocate_gru_cell(gates: Tensor, _: Tensor, hidden: Tensor, *biases: Any) -> Any:
    batch, size = hidden.shape
    return hidden.new_empty([batch, size]), hidden.new_empty([batch, 5 * size])


def _allocate_gru_cell_grads(grad: Tensor, _: Tensor, has_bias: bool) -> Any:
    batch, size = grad.shape
    gates = [grad.new_empty([batch, 3 * size]) for _ in range(2)]
    biases = [grad.new_empty([3 * size]) if has_bias else None for _ in range(2)]
    return *gates, grad.new_empty([batch, size]), *biases


def _allocate_grouped_mm(
    x: Tensor, y: Tensor, offsets: Any, _: Any, dtype: Any
) -> Tensor:
    """PyTorch's fake kernel accepts only bfloat16. Rows are padded to 16 bytes."""
    groups = [] if x.ndim != y.ndim else [len(x if offsets is None else offsets)]
    dtype, columns = dtype or x.dtype, y.shape[-1]
    padded_columns = columns + -columns % (16 // dtype.itemsize)
    return x.new_empty([*groups, x.shape[-2], padded_columns], dtype=dtype)[
        ..., :columns
    ]


def _allocate_cudnn_rnn(
    x: Tensor, weights: list[Tensor], stride: int, flat_weights: Any, *rest: Any
) -> Any:
    """Allocate missing `flat_weights`, as the real kernel does and the fake one does not."""
    if flat_weights is None:
        flat_weights = x.new_empty([sum(weight.numel() for weight in weights)])
    return torch.ops.aten._cudnn_rnn.default(x, weights, stride, flat_weights, *rest)


def _allocate_cudnn_rnn_grads(
    x: Tensor, weights: list[Tensor], _: int, __: Tensor, *rest: Any
) -> Any:
    (hidden, cell), mask = rest[:2], rest[-1]
    grads = [
        tensor.new_empty(tensor.shape) if needs_grad and tensor is not None else None
        for tensor, needs_grad in zip((x, hidden, cell), mask, strict=False)
    ]
    return *grads, [weight.new_empty(weight.shape) for weight in weights if mask[3]]


def _allocate_lstsq_results(
    matrix: Tensor, rhs: Tensor, _: float | None, driver: str | None
) -> tuple[Tensor, ...]:
    """Return the solution, residuals, rank and singular values, with the kernel's strides."""
    driver = (driver or ("gelsy" if matrix.device.type == "cpu" else "gels")).lower()
    *matrix_batch, rows, columns = matrix.shape
    is_vector = rhs.ndim == 1 or rhs.shape == matrix.shape[:-1]
    rhs = rhs.unsqueeze(-1) if is_vector else rhs
    batch = [*torch.broadcast_shapes(matrix_batch, rhs.shape[:-2]), rhs.shape[-1]]
    solution = matrix.new_empty([*batch, max(rows, columns)])[..., :columns]
    real_dtype = matrix.dtype.to_real()
    has_residuals = rows > columns and driver != "gelsy"
    has_singular_values = driver in SVD_DRIVERS
    return (
        solution.squeeze(-2) if is_vector else solution.mT,
        matrix.new_empty(batch if has_residuals else [0], dtype=real_dtype),
        matrix.new_empty([0] if driver == "gels" else matrix_batch, dtype=torch.int64),
        matrix.new_empty(
            [*matrix_batch, min(rows, columns)] if has_singular_values else [0],
            dtype=real_dtype,
        ),
    )


#: Each kernel takes all arguments of its operator, in schema order.
FAKE_KERNELS: dict[str, Callable[..., Any]] = {
    "linalg_lstsq": _allocate_lstsq_results,
    "_grouped_mm": _allocate_grouped_mm,
    "_ctc_loss": _allocate_ctc_loss,
    "_ctc_loss_backward": _allocate_ctc_loss_grad,
    "_cudnn_rnn": _allocate_cudnn_rnn,
    "_cudnn_rnn_backward": _allocate_cudnn_rnn_grads,
    "_thnn_fused_gru_cell": _allocate_gru_cell,
    "_thnn_fused_gru_cell_backward": _allocate_gru_cell_grads,
}
