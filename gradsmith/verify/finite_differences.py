"""Finite differences with an error estimate.

An estimate is reliable only if the two one-sided differences and the central differences
of two widths agree. Kinks, ties, discontinuities and poles are therefore inconclusive,
and do not fail a correct gradient.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsmith.verify.op_call import (
    OptionalTensors,
    TensorMask,
    get_max_epsilon,
    make_one_hot_mask,
    sample_normal_like,
)
from gradsmith.verify.report import MismatchError, format_element

_MAX_SEARCHED_ELEMENTS = 64
_ADDITIVITY_SAMPLE_COUNT = 4
#: A step below the usual `eps` of a clamp (1e-6 to 1e-12). It is used only at zero, where
#: adding it is exact.
_STEP_AT_ZERO = 1e-13


class Tolerances(NamedTuple):
    #: The default step, then alternatives for noisy and for sharply curved functions.
    steps: tuple[float, ...]
    #: The largest relative truncation error of a reliable estimate.
    reliability: float
    relative: float
    absolute: float


_FLOAT64_TOLERANCES = Tolerances((1e-5, 2e-3, 1e-7), 1e-4, 1e-5, 1e-8)
_FLOAT32_TOLERANCES = Tolerances((1e-2, 2e-3), 2e-2, 1e-2, 1e-3)


class Estimate(NamedTuple):
    """A directional derivative computed by finite differences."""

    value: float
    error_bound: float
    #: The disagreement between the difference formulas that rounding does not explain.
    truncation_error: float


def compute_inner_product(
    tensors: OptionalTensors, weights: OptionalTensors
) -> tuple[float, float]:
    """Return the real inner product, and the sum of the magnitudes of its terms."""
    total = magnitude = 0.0
    for tensor, weight in zip(tensors, weights, strict=True):
        if tensor is not None and weight is not None:
            # A zero weight masks an infinite value.
            terms = torch.where(weight == 0, 0, tensor.detach().conj() * weight).real
            total += terms.sum(dtype=torch.float64).item()
            magnitude += terms.abs().sum(dtype=torch.float64).item()
    return total, magnitude


def sample_direction(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Sample a perturbation that preserves a Hermitian or triangular `tensor`'s structure.

    An op on such a matrix may read only one triangle.
    """
    noise = sample_normal_like(tensor, generator)
    project = _find_matrix_projection(tensor)
    return project(noise) if project else noise


def sample_directions(
    tensors: Sequence[Tensor], mask: TensorMask, generator: torch.Generator
) -> OptionalTensors:
    """Sample a perturbation of each of `tensors` that `mask` selects."""
    return [
        sample_direction(tensor, generator) if is_selected else None
        for tensor, is_selected in zip(tensors, mask, strict=True)
    ]


def _find_matrix_projection(tensor: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Return the Hermitian or triangular projection that leaves `tensor` unchanged."""
    if tensor.ndim >= 2 and tensor.shape[-1] == tensor.shape[-2] > 1:
        for project in (
            lambda matrix: (matrix + matrix.mH) / 2,
            torch.tril,
            torch.triu,
        ):
            if torch.allclose(tensor, project(tensor), rtol=1e-9, atol=1e-12):
                return project
    return None


class FiniteDifferences:
    """Estimates derivatives of the inner product of `function(point)` and `weights`.

    `element_masks` selects the elements of each tensor of `point` that may be perturbed.
    """

    def __init__(
        self,
        function: Callable[[Sequence[Tensor]], OptionalTensors],
        point: Sequence[Tensor],
        weights: OptionalTensors,
        generator: torch.Generator,
        may_have_ties: bool = False,
        element_masks: OptionalTensors | None = None,
    ) -> None:
        self.function, self.point, self.weights = function, point, weights
        self.generator, self.may_have_ties = generator, may_have_ties
        self.element_masks = element_masks or [None] * len(point)
        self.center_value, self.center_magnitude = compute_inner_product(
            function(point), weights
        )
        self.epsilon = get_max_epsilon([*point, *weights])
        is_float64 = self.epsilon < 1e-10
        self.tolerances = _FLOAT64_TOLERANCES if is_float64 else _FLOAT32_TOLERANCES

    def check_gradients(
        self,
        grads: OptionalTensors,
        needs_grad: TensorMask,
        labels: Sequence[str],
        source: str,
    ) -> list[bool]:
        """Return whether each of `grads` was confirmed; False means inconclusive.

        Only the tensors that `needs_grad` selects are perturbed. Raises MismatchError,
        with the tensor's entry of `labels` and the method `source`, for a wrong gradient.
        """
        verdict = self._check_direction(grads, self._sample_directions(needs_grad))
        if verdict:
            return list(needs_grad)
        confirmed_mask = [False] * len(needs_grad)
        if verdict is None and self.may_have_ties:
            return confirmed_mask  # A rule may split a subgradient among tied inputs.
        for index, is_needed in enumerate(needs_grad):
            if not is_needed:
                continue
            mask = make_one_hot_mask(index, len(needs_grad))
            direction = self._sample_directions(mask)
            verdict = self._check_direction(grads, direction)
            if verdict is False and self._is_locally_linear(direction, mask):
                raise self._build_error(grads, direction, index, labels[index], source)
            confirmed_mask[index] = bool(verdict)
        return confirmed_mask

    def _sample_directions(self, mask: TensorMask) -> OptionalTensors:
        return self._mask_elements(sample_directions(self.point, mask, self.generator))

    def _mask_elements(self, direction: OptionalTensors) -> OptionalTensors:
        return [
            delta if delta is None or mask is None else delta * mask
            for delta, mask in zip(direction, self.element_masks, strict=True)
        ]

    def _compute_increment(self, direction: OptionalTensors, distance: float) -> float:
        """Return the change of the objective from moving `distance` along `direction`."""
        perturbed_point = [
            tensor if delta is None else tensor.add(delta, alpha=distance)
            for tensor, delta in zip(self.point, direction, strict=True)
        ]
        try:
            outputs = self.function(perturbed_point)
            return compute_inner_product(outputs, self.weights)[0] - self.center_value
        except (RuntimeError, ValueError):  # Outside the domain, or the shape changed.
            return math.nan

    def _estimate_derivative(self, direction: OptionalTensors, step: float) -> Estimate:
        """Apply the five-point stencil, and compare it with lower-order formulas."""
        far_left, left, right, far_right = (
            self._compute_increment(direction, step * offset) / step
            for offset in (-2, -1, 1, 2)
        )
        central, wide_central = (right - left) / 2, (far_right - far_left) / 4
        right_sided, left_sided = 2 * right - far_right / 2, far_left / 2 - 2 * left
        disagreement = abs(right_sided - left_sided) + abs(central - wide_central)
        rounding_error = 4 * self.epsilon * self.center_magnitude / step
        return Estimate(
            value=(4 * central - wide_central) / 3,
            error_bound=disagreement + rounding_error,
            truncation_error=disagreement - rounding_error,
        )

    def _is_reliable(self, estimate: Estimate, min_scale: float) -> bool:
        """Return whether the errors are small relative to `estimate` or to `min_scale`."""
        reliability, absolute = self.tolerances.reliability, self.tolerances.absolute
        scale = max(abs(estimate.value), min_scale)
        is_smooth = estimate.truncation_error <= reliability * scale + absolute
        is_resolved = estimate.error_bound <= 10 * reliability * max(scale, 1)
        return is_smooth and is_resolved and math.isfinite(estimate.value)

    def _check_direction(
        self, grads: OptionalTensors, direction: OptionalTensors
    ) -> bool | None:
        """Return whether `grads` is correct along `direction`, or None if inconclusive."""
        steps, _, relative, absolute = self.tolerances
        analytical, magnitude = compute_inner_product(grads, direction)
        magnitude = magnitude if math.isfinite(magnitude) else 0

        def matches(estimate: Estimate, noise: float = 0.0) -> bool:
            tolerance = relative * max(abs(estimate.value), magnitude) + absolute
            tolerance += 4 * (estimate.error_bound + noise)
            return abs(analytical - estimate.value) <= tolerance

        estimates = []
        for step in steps:
            estimates.append(estimate := self._estimate_derivative(direction, step))
            if self._is_reliable(estimate, magnitude) and matches(estimate):
                return True
        # A function that rounds internally is piecewise constant, and the default step
        # may be shorter than one of its intervals.
        default, alternative = estimates[:2]
        noise = default.error_bound + abs(default.value - alternative.value)
        if steps[1] > steps[0] and matches(alternative, noise * steps[0] / steps[1]):
            return None
        # An estimate that refutes `grads` must not take its scale from them: next to the
        # gradient 1 / eps of x / max(norm(x), eps) at 0, any error would be small.
        reliable_estimates = [
            estimate
            for estimate in (default, alternative)
            if self._is_reliable(estimate, min(magnitude, 1))
        ]
        if not reliable_estimates:
            return None
        if self._perturbs_only_zeros(direction):
            # The gradient may be that of a clamped interval narrower than all `steps`.
            coarse = reliable_estimates[0]
            fine = self._estimate_derivative(direction, _STEP_AT_ZERO)
            error_bound = coarse.error_bound + fine.error_bound
            if matches(fine) and abs(fine.value - coarse.value) > error_bound:
                return None
        return False

    def _perturbs_only_zeros(self, direction: OptionalTensors) -> bool:
        return not any(
            delta is not None and tensor[delta != 0].any()
            for tensor, delta in zip(self.point, direction, strict=True)
        )

    def _is_locally_linear(self, direction: OptionalTensors, mask: TensorMask) -> bool:
        """Return whether the derivatives along `direction` and random directions add up.

        The median of three tied values is smooth along every line, but has no gradient.
        Nearly tied values are tied at the scale of the larger step.
        """
        return not any(
            self._is_nonadditive(direction, self._sample_directions(mask), step)
            for step in self.tolerances.steps[:2]
            for _ in range(_ADDITIVITY_SAMPLE_COUNT)
        )

    def _is_nonadditive(
        self, first: OptionalTensors, second: OptionalTensors, step: float
    ) -> bool:
        combined = [
            None if left is None or right is None else left + right
            for left, right in zip(first, second, strict=True)
        ]
        _, _, relative, absolute = self.tolerances
        estimates = [
            self._estimate_derivative(direction, step)
            for direction in (first, second, combined)
        ]
        first_value, second_value, combined_value = (
            estimate.value for estimate in estimates
        )
        tolerance = relative * (abs(first_value) + abs(second_value)) + absolute
        tolerance += 4 * sum(estimate.error_bound for estimate in estimates)
        return abs(first_value + second_value - combined_value) > tolerance

    def _build_error(
        self,
        grads: OptionalTensors,
        direction: OptionalTensors,
        index: int,
        label: str,
        source: str,
    ) -> MismatchError:
        """Describe the wrong gradient of `point[index]`, by one element if possible."""
        tensor, location = self.point[index], f"{label}, in a random direction"
        element_count = 0 if _find_matrix_projection(tensor) else tensor.numel()
        for flat_index in range(min(element_count, _MAX_SEARCHED_ELEMENTS)):
            one_hot = tensor.new_zeros(tensor.shape)
            one_hot.view(-1)[flat_index] = 1
            basis_direction = self._mask_elements(
                [None if delta is None else one_hot for delta in direction]
            )
            if self._check_direction(grads, basis_direction) is False:
                direction = basis_direction
                location = format_element(label, tensor, flat_index)
                break
        estimates = (
            self._estimate_derivative(direction, step)
            for step in self.tolerances.steps[:2]
        )
        best_estimate = min(estimates, key=lambda estimate: estimate.error_bound)
        return MismatchError(
            f"the derivative by {location} is wrong",
            (source, compute_inner_product(grads, direction)[0]),
            ("finite differences", best_estimate.value),
        )
