"""Compares two lists of tensors elementwise."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsmith.verify.op_call import OptionalTensors, get_max_epsilon, is_inexact
from gradsmith.verify.report import MismatchError, format_element


class LabeledResults(NamedTuple):
    #: The name of the method that computed `values`.
    source: str
    values: OptionalTensors


def get_tolerance(epsilon: float) -> float:
    """Return the tolerance for a machine `epsilon`, relative to max(magnitude, 1)."""
    return 1e-6 if epsilon < 1e-10 else 2e-4 if epsilon < 1e-5 else 4 * epsilon


def get_max_magnitude(tensor: Tensor) -> float:
    """Return the largest finite absolute value in `tensor`, or 0 if there is none."""
    return tensor.abs().nan_to_num(0, 0).max().item() if tensor.numel() else 0.0


def compare_results(
    actual_results: LabeledResults,
    expected_results: LabeledResults,
    labels: Sequence[str],
    *,
    only_finite: bool = False,
    extra_tolerances: Sequence[float] | None = None,
    epsilon: float = 0.0,
) -> None:
    """Raise MismatchError for the first element that differs by more than the tolerance.

    Args:
        actual_results: The tensors under test.
        expected_results: The reference tensors.
        labels: The name of each tensor, for the error message.
        only_finite: Ignore elements that are infinite or NaN on either side.
        extra_tolerances: An additional absolute tolerance for each tensor. If present,
            the dtypes may differ.
        epsilon: The minimum machine epsilon from which to derive the tolerance.
    """
    tolerance = get_tolerance(max(epsilon, get_max_epsilon(actual_results.values)))
    entries = zip(actual_results.values, expected_results.values, labels, strict=True)
    for index, (actual, expected, label) in enumerate(entries):
        if (defined := expected if actual is None else actual) is None:
            continue
        actual = torch.zeros_like(defined) if actual is None else actual.detach()
        expected = torch.zeros_like(defined) if expected is None else expected.detach()
        has_wrong_dtype = extra_tolerances is None and actual.dtype != expected.dtype
        if actual.shape != expected.shape or has_wrong_dtype:
            raise MismatchError(
                f"{label} differs in shape or dtype",
                (actual_results.source, actual),
                (expected_results.source, expected),
            )
        if torch.equal(actual, expected):
            continue
        mismatch_mask = actual != expected
        if is_inexact(expected):
            absolute_tolerance = tolerance * max(get_max_magnitude(expected), 1)
            absolute_tolerance += extra_tolerances[index] if extra_tolerances else 0
            mismatch_mask = ~torch.isclose(
                actual.to(expected.dtype),
                expected,
                0,
                absolute_tolerance,
                equal_nan=True,
            )
            if only_finite:
                mismatch_mask &= actual.isfinite() & expected.isfinite()
        if mismatch_mask.any():
            flat_index = int(mismatch_mask.flatten().nonzero()[0])
            raise MismatchError(
                f"{format_element(label, actual, flat_index)} differs",
                (actual_results.source, actual.flatten()[flat_index].item()),
                (expected_results.source, expected.flatten()[flat_index].item()),
            )
