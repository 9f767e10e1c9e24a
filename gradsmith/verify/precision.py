"""Compares the results in a lower-precision dtype with those in float64."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradsmith.eager.utils import collect_tensors
from gradsmith.verify.comparison import (
    LabeledResults,
    compare_results,
    get_max_magnitude,
)
from gradsmith.verify.finite_differences import sample_direction
from gradsmith.verify.op_call import OpCall, OptionalTensors, TensorMask, is_inexact
from gradsmith.verify.op_under_test import GradientMethod, OpUnderTest
from gradsmith.verify.report import MismatchError, SkipCheck, is_unimplemented_in_torch

#: The number of input perturbations from which the sensitivity to rounding is estimated.
_PERTURBATION_COUNT = 8


@dataclass
class PrecisionCheck:
    """Checks that the error is within a small multiple of that of rounding the inputs."""

    op: OpUnderTest
    method: GradientMethod
    call: OpCall
    cotangents: OptionalTensors
    needs_grad: TensorMask
    generator: torch.Generator

    def run(self, dtype: torch.dtype, labels: list[str]) -> None:
        """Raise MismatchError if the results in `dtype` are too inaccurate.

        `labels` has the names of the outputs, followed by those of the gradients.
        """
        tensors = collect_tensors([self.call.tensors, self.cotangents])
        if any(tensor.is_complex() for tensor in tensors):
            raise SkipCheck
        low_precision_call = _cast_call(self.call, torch.float64, dtype)
        rounded_call = _cast_call(low_precision_call, dtype, torch.float64)
        actual = self._compute_outputs_and_grads(low_precision_call, dtype)
        expected = self._compute_outputs_and_grads(rounded_call, dtype)
        epsilon, extra_tolerances = torch.finfo(dtype).eps, [0.0] * len(labels)

        def find_mismatch(tensor_count: int) -> MismatchError | None:
            try:
                compare_results(
                    LabeledResults(
                        f"{self.method.name} in {dtype}", actual[:tensor_count]
                    ),
                    LabeledResults("in float64", expected[:tensor_count]),
                    labels[:tensor_count],
                    extra_tolerances=extra_tolerances,
                    epsilon=epsilon,
                )
            except MismatchError as error:
                return error
            return None

        def perturb_tensor(tensor: Tensor) -> Tensor:
            if not is_inexact(tensor):
                return tensor
            return tensor * (1 + epsilon * sample_direction(tensor, self.generator))

        if not self.op.is_new and find_mismatch(len(self.cotangents)):
            # PyTorch's own forward is inaccurate, or a factorization chose other signs.
            raise SkipCheck
        for _ in range(_PERTURBATION_COUNT):
            if not find_mismatch(len(labels)):
                return
            perturbed_call = rounded_call.map_tensors(perturb_tensor)
            perturbed_values = self._compute_outputs_and_grads(perturbed_call, dtype)
            pairs = zip(perturbed_values, expected, strict=True)
            for index, (perturbed, reference) in enumerate(pairs):
                if perturbed is not None and reference is not None:
                    if (perturbed.isfinite() != reference.isfinite()).any():
                        raise SkipCheck
                    tolerance = 8 * get_max_magnitude(perturbed - reference)
                    extra_tolerances[index] = max(extra_tolerances[index], tolerance)
        # No perturbation of the inputs shows the rounding of a difference that is exactly 0.
        formula_values = self._run_formula(low_precision_call, dtype)
        for index, (value, reference) in enumerate(
            zip(formula_values, expected, strict=False)
        ):
            if value is not None and reference is not None:
                extra_tolerances[index] += 8 * get_max_magnitude(value - reference)
        if error := find_mismatch(len(labels)):
            raise error

    def _run_formula(self, call: OpCall, dtype: torch.dtype) -> OptionalTensors:
        """Return PyTorch's outputs for the op's formula, and its gradients if derived."""
        op = self.op
        if not (op.is_new and op.rule.composite):
            return []
        outputs = collect_tensors(op.run_composite(call))
        pairs = list(zip(outputs, self.cotangents, strict=True))
        values = [None if cotangent is None else output for output, cotangent in pairs]
        if op.metadata["gradient"] != "derived":
            return values
        cotangents = [
            None if x is None else x.to(dtype).to(output.dtype) for output, x in pairs
        ]
        return [*values, *op.differentiate_composite(call, cotangents, self.needs_grad)]

    def _compute_outputs_and_grads(
        self, call: OpCall, dtype: torch.dtype
    ) -> OptionalTensors:
        """Return the outputs, then the gradients for cotangents rounded to `dtype`."""
        outputs: list[Tensor | None] = []
        cotangents: list[Tensor | None] = []
        pairs = zip(self.op.run_forward_or_skip(call), self.cotangents, strict=True)
        for output, cotangent in pairs:
            if cotangent is not None:
                if cotangent.shape != output.shape:
                    raise SkipCheck
                cotangent = cotangent.to(dtype).to(output.dtype)
            outputs.append(None if cotangent is None else output)
            cotangents.append(cotangent)
        try:
            return [*outputs, *self.method.run(call, cotangents, self.needs_grad)]
        except RuntimeError as error:
            if is_unimplemented_in_torch(error):
                raise SkipCheck from None
            raise


def _cast_call(
    call: OpCall, source_dtype: torch.dtype, target_dtype: torch.dtype
) -> OpCall:
    return call.map_tensors(
        lambda tensor: (
            tensor.to(target_dtype) if tensor.dtype == source_dtype else tensor
        )
    )
