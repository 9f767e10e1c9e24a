"""The checks that run on one call of an op."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from gradsmith.eager.utils import collect_tensors, map_tensors
from gradsmith.errors import UnsupportedError
from gradsmith.verify.comparison import LabeledResults, compare_results, get_tolerance
from gradsmith.verify.finite_differences import (
    FiniteDifferences,
    compute_inner_product,
    sample_directions,
)
from gradsmith.verify.frozen_detach import Forward
from gradsmith.verify.op_call import (
    OpCall,
    OptionalTensors,
    TensorMask,
    flatten_like,
    get_max_epsilon,
    is_inexact,
    make_noncontiguous,
    make_one_hot_mask,
    sample_normal_like,
)
from gradsmith.verify.op_under_test import (
    GradientFunction,
    GradientMethod,
    OpUnderTest,
    compute_vjp,
    differentiate_forward,
)
from gradsmith.verify.precision import PrecisionCheck
from gradsmith.verify.references import (
    check_any_reference,
    find_regular_elements,
    select_references,
)
from gradsmith.verify.report import (
    FIRST_ORDER_CHECK,
    SECOND_ORDER_CHECK,
    MismatchError,
    SkipCheck,
    VerificationResult,
    is_unimplemented_in_torch,
    select_advice,
    summarize_exception,
)

FORWARD_VALUES_CHECK = "kernel against composite, values"
DISCRETE_OUTPUTS_NOTE = "no finite differences: the outputs are discrete"
#: The scope around all gradient checks. It is not counted as a check itself.
_GRADIENT_SCOPE = "gradient"


class CheckFailure(Exception):
    """A check failed. The message names the check and the differing values."""


class CallChecker:
    """Runs each applicable check on `call`, and counts those that pass in `result`."""

    def __init__(
        self,
        op: OpUnderTest,
        call: OpCall,
        result: VerificationResult,
        generator: torch.Generator,
    ) -> None:
        self.op, self.call, self.result, self.generator = op, call, result, generator
        self.reference = op.gradient_methods[0]
        self.needs_grad = op.get_differentiable_input_mask(call)
        self.input_labels = op.get_input_labels(call)
        self.grad_labels = [f"the gradient of {label}" for label in self.input_labels]
        self.epsilon = get_max_epsilon(call.tensors)
        #: Whether finite differences found no kink or pole at this call.
        self.is_smooth = not call.is_extreme
        self.references: list[Forward | None] = [None]

    def run(self) -> None:
        """Raise CheckFailure for the first check that fails."""
        op = self.op
        try:
            self.forward_results = op.run_forward(self.call)
        except Exception as error:
            message = f"only the op raised {summarize_exception(error)}"
            raise CheckFailure(message) from error
        self.is_random = "random" in op.traits or op.has_used_rng()
        self.outputs = collect_tensors(self.forward_results)
        self.output_labels = op.get_output_labels(self.forward_results)
        self.epsilon = max(self.epsilon, get_max_epsilon(self.outputs))
        if op.rule.composite and not self.is_random:
            with self._record_check(FORWARD_VALUES_CHECK):
                self._check_forward_values()
        output_mask = op.get_differentiable_output_mask(self.forward_results)
        self.cotangents = [
            (
                sample_normal_like(output, self.generator) * output.isfinite()
                if flag
                else None
            )
            for output, flag in zip(self.outputs, output_mask, strict=True)
        ]
        if any(self.needs_grad) and any(output_mask):
            with self._record_check(_GRADIENT_SCOPE):
                self._check_gradients()
        elif op.is_new and not any(map(is_inexact, self.outputs)):
            self.result.notes.add(DISCRETE_OUTPUTS_NOTE)

    @contextlib.contextmanager
    def _record_check(self, name: str) -> Iterator[None]:
        """Count the check `name` if its block passes; convert errors to CheckFailure."""
        try:
            yield
        except SkipCheck:
            pass
        except UnsupportedError as error:
            self.result.notes.add(f"unsupported: {error}")
        except CheckFailure:
            raise
        except MismatchError as error:
            is_derived = self.op.metadata["gradient"] == "derived"
            advice = select_advice(name, error, is_derived) if self.op.maker else ""
            raise CheckFailure(f"{name}: {error}\n{advice}".strip()) from None
        except Exception as error:
            # PyTorch's own derivatives are incomplete, which is no fault of the rule.
            uses_torch_derivatives = name == SECOND_ORDER_CHECK or (
                name == _GRADIENT_SCOPE and not self.op.maker
            )
            is_torch_error = uses_torch_derivatives or is_unimplemented_in_torch(error)
            if self.op.is_new or not is_torch_error:
                message = f"{name}: raised {summarize_exception(error)}"
                raise CheckFailure(message) from error
        else:
            if name != _GRADIENT_SCOPE:
                self.result.check_counts[name] += 1

    def _check_gradients(self) -> None:
        op = self.op
        try:
            self.grads = self._compute_grads(self.reference)
        except UnsupportedError:
            self.needs_grad = list(map(self._has_rule, range(len(self.needs_grad))))
            if not any(self.needs_grad):
                raise
            self.grads = self._compute_grads(self.reference)
        if skip_reason := self._find_reason_to_skip_differences():
            self.result.notes.add(f"no finite differences: {skip_reason}")
        else:
            with self._record_check(FIRST_ORDER_CHECK):
                self._check_first_order()
        self._check_methods_agree()
        if not skip_reason and self.is_smooth:
            for method in self._select_second_order_methods():
                with self._record_check(SECOND_ORDER_CHECK):
                    check_any_reference(
                        self.references, partial(self._check_second_order, method)
                    )
        if op.is_new and op.metadata.get("forward_mode") and self.is_smooth:
            with self._record_check("forward against reverse mode"):
                self._check_forward_mode()
        if not (self.call.is_exhaustive and op.maker):
            return
        for method in op.gradient_methods:
            with self._record_check("stopped inputs"):
                self._check_input_subsets(method)
            self._check_undefined_cotangents(method)
            if not self.is_random:
                with self._record_check("strided"):
                    self._check_layouts(method)
                self._check_low_precision(method)

    def _check_forward_values(self) -> None:
        """Compare the op with its composite, except for PyTorch's auxiliary outputs."""
        op, results = self.op, self.forward_results
        ignored_indices = () if op.is_new else op.metadata.get("auxiliary_outputs", ())
        composite_results = [
            results[index] if index in ignored_indices else value
            for index, value in enumerate(op.run_composite(self.call))
        ]
        compare_results(
            LabeledResults("kernel", self.outputs),
            LabeledResults("composite", flatten_like(results, composite_results)),
            self.output_labels,
            epsilon=self.epsilon,
        )

    def _check_first_order(self) -> None:
        """Compare the reference gradient with finite differences of the forward."""
        op, call, needs_grad = self.op, self.call, self.needs_grad
        self.references = select_references(op, call)
        element_masks = find_regular_elements(
            op, call, self.grads, self.cotangents, needs_grad
        )
        if element_masks:
            self.result.notes.add(
                f'as in PyTorch, the gradient is not finite for the input "{call.kind}"'
            )
            needs_grad = [
                is_needed and (mask is None or bool(mask.any()))
                for is_needed, mask in zip(needs_grad, element_masks, strict=True)
            ]

        def check_against(frozen_forward: Forward | None) -> list[bool]:
            forward = frozen_forward or op.run_forward
            differences = FiniteDifferences(
                lambda tensors: collect_tensors(forward(call.replace_tensors(tensors))),
                call.tensors,
                self.cotangents,
                self.generator,
                call.is_extreme,
                element_masks,
            )
            return differences.check_gradients(
                self.grads, needs_grad, self.input_labels, self.reference.name
            )

        confirmed_mask = check_any_reference(self.references, check_against)
        self.is_smooth = confirmed_mask == needs_grad and not element_masks
        if not any(map(Tensor.numel, itertools.compress(call.tensors, confirmed_mask))):
            raise SkipCheck

    def _check_methods_agree(self) -> None:
        """Compare each method with the first of its form (kernel or composite).

        The first composite method is compared with the first kernel method.
        """
        reference = self.reference
        baselines = {reference.is_composite: LabeledResults(reference.name, self.grads)}
        for method in self.op.gradient_methods[1:]:
            expected = baselines.get(method.is_composite, baselines[False])
            with self._record_check(f"{method.name} against {expected.source}"):
                actual = LabeledResults(method.name, self._compute_grads(method))
                is_baseline = (
                    baselines.setdefault(method.is_composite, actual) is actual
                )
                if is_baseline and self.call.is_extreme and not self.is_smooth:
                    raise SkipCheck  # The two forms may choose different subgradients.
                self._compare_grads(actual, expected)

    def _select_second_order_methods(self) -> list[GradientMethod]:
        op, maker, methods = self.op, self.op.maker, self.op.gradient_methods
        if maker is None or (maker.intermediates and not op.rule.composite):
            return []
        if op.metadata.get("max_order") == 1:
            return []
        if self.call.is_extreme and op.metadata["gradient"] == "derived":
            # The chain rule does not hold where kinks cancel: abs(x) ** 2 at 0.
            return []
        if op.is_new:
            methods = [method for method in methods if "autograd" in method.name]
        else:
            methods = [method for method in methods if "Python" in method.name][-1:]
        return methods if self.call.is_exhaustive else methods[:1]

    def _check_second_order(
        self, method: GradientMethod, frozen_forward: Forward | None
    ) -> None:
        """Differentiate the gradient with respect to the inputs and the cotangents."""
        call, input_count = self.call, len(self.needs_grad)

        # The op itself would detach the perturbed values.
        run_perturbed = method.run
        if frozen_forward:
            run_perturbed = partial(differentiate_forward, frozen_forward)
            grads = run_perturbed(call, self.cotangents, self.needs_grad)
            try:
                self._compare_grads(
                    LabeledResults("", grads), LabeledResults("", self.grads)
                )
            except MismatchError:
                # PyTorch's rule is wrong for this call, as that of a broadcast `mse_loss` is.
                raise SkipCheck from None

        def compute_grads(
            tensors: Sequence[Tensor], run: GradientFunction = run_perturbed
        ) -> OptionalTensors:
            replacements = iter(tensors[input_count:])
            cotangents = [
                None if cotangent is None else next(replacements)
                for cotangent in self.cotangents
            ]
            perturbed_call = call.replace_tensors(tensors[:input_count])
            return run(perturbed_call, cotangents, self.needs_grad)

        point = [*call.tensors, *collect_tensors(self.cotangents)]
        needs_grad = [*self.needs_grad, *[True] * (len(point) - input_count)]
        leaves = [
            tensor.detach().requires_grad_(is_needed)
            for tensor, is_needed in zip(point, needs_grad, strict=True)
        ]
        weights = sample_directions(call.tensors, self.needs_grad, self.generator)
        second_grads = compute_vjp(compute_grads(leaves, method.run), weights, leaves)
        labels = self.input_labels + [
            f"{label}_grad"
            for label, cotangent in zip(
                self.output_labels, self.cotangents, strict=True
            )
            if cotangent is not None
        ]
        differences = FiniteDifferences(
            compute_grads, point, weights, self.generator, call.is_extreme
        )
        if not any(
            differences.check_gradients(second_grads, needs_grad, labels, method.name)
        ):
            raise SkipCheck

    def _check_forward_mode(self) -> None:
        """Check that <J tangent, cotangent> equals <tangent, J^T cotangent>."""
        single_masks = self._get_single_input_masks() if self.call.is_exhaustive else []
        for mask in (self.needs_grad, *single_masks):
            tangents = sample_directions(self.call.tensors, mask, self.generator)
            forward, forward_magnitude = compute_inner_product(
                self.op.compute_jvp(self.call, tangents), self.cotangents
            )
            reverse, reverse_magnitude = compute_inner_product(self.grads, tangents)
            scale = max(forward_magnitude, reverse_magnitude, 1)
            is_one_nan = math.isnan(forward) != math.isnan(reverse)
            if (
                is_one_nan
                or abs(forward - reverse) > get_tolerance(self.epsilon) * scale
            ):
                raise MismatchError(
                    f"the derivative by {self._format_input_names(mask)} differs",
                    ("forward mode", forward),
                    ("reverse mode", reverse),
                )

    def _check_input_subsets(self, method: GradientMethod) -> None:
        """Check that no gradient depends on which other gradients are needed."""
        masks = self._get_single_input_masks()
        if not masks:
            raise SkipCheck
        if len(masks) > 2:
            masks += [
                [
                    flag != excluded
                    for flag, excluded in zip(self.needs_grad, mask, strict=True)
                ]
                for mask in masks
            ]
        all_grads = self._compute_grads(method)
        for mask in masks:
            expected = [
                grad if is_needed else None
                for grad, is_needed in zip(all_grads, mask, strict=True)
            ]
            source = f"{method.name}, for {self._format_input_names(mask)} alone"
            self._compare_grads(
                LabeledResults(source, method.run(self.call, self.cotangents, mask)),
                LabeledResults(f"{method.name}, for every input", expected),
            )

    def _check_undefined_cotangents(self, method: GradientMethod) -> None:
        """Check that an undefined cotangent, as of an unused output, equals zeros."""
        if len(collect_tensors(self.cotangents)) < 2:
            return
        for index, label in enumerate(self.output_labels):
            if (cotangent := self.cotangents[index]) is None:
                continue
            with self._record_check("absent output gradients"):
                results, zeros = [], torch.zeros_like(cotangent)
                for description, replacement in (("no", None), ("a zero", zeros)):
                    cotangents = self.cotangents.copy()
                    cotangents[index] = replacement
                    source = f"{method.name}, with {description} gradient of {label}"
                    grads = method.run(self.call, cotangents, self.needs_grad)
                    results.append(LabeledResults(source, grads))
                self._compare_grads(*results)

    def _check_layouts(self, method: GradientMethod) -> None:
        """Check that the strides of inputs and cotangents do not affect the results."""
        strided_call = self.call.map_tensors(make_noncontiguous)
        actual = LabeledResults("strided", self.op.run_forward_or_skip(strided_call))
        expected = LabeledResults("contiguous", self.outputs)
        try:
            compare_results(actual, expected, self.output_labels)
        except MismatchError:
            if self.op.is_new:
                raise
            raise SkipCheck from None  # Ops such as as_strided depend on the layout.
        for change_layout in (make_noncontiguous, _expand_first_element):
            strided = map_tensors(change_layout, self.cotangents)
            contiguous = map_tensors(Tensor.contiguous, strided)
            actual_grads = method.run(strided_call, strided, self.needs_grad)
            expected_grads = method.run(self.call, contiguous, self.needs_grad)
            self._compare_grads(
                LabeledResults(f"{method.name}, strided", actual_grads),
                LabeledResults("contiguous", expected_grads),
            )

    def _check_low_precision(self, method: GradientMethod) -> None:
        check = PrecisionCheck(
            self.op, method, self.call, self.cotangents, self.needs_grad, self.generator
        )
        labels = self.output_labels + self.grad_labels
        for dtype_name in ("float32", "bfloat16") if self.epsilon < 1e-10 else ():
            with self._record_check(f"{dtype_name} against float64"):
                check.run(getattr(torch, dtype_name), labels)

    def _find_reason_to_skip_differences(self) -> str | None:
        """Return why the gradient is not the derivative of the forward, if it is not."""
        if self.op.metadata.get("surrogate"):
            return "the gradient is a surrogate"
        if self.is_random and not collect_tensors(self.grads):
            return "a random sample has no gradient"
        if self.is_random and "gamma" in self.op.name:
            return "the gradient holds only in expectation"
        return None

    def _has_rule(self, index: int) -> bool:
        """Return whether the gradient of input tensor `index` is needed and supported."""
        mask = [False] * len(self.needs_grad)
        mask[index] = self.needs_grad[index]
        try:
            self.reference.run(self.call, self.cotangents, mask)
        except UnsupportedError as error:
            self.result.notes.add(f"unsupported: {error}")
            return False
        return mask[index]

    def _compute_grads(self, method: GradientMethod) -> OptionalTensors:
        return method.run(self.call, self.cotangents, self.needs_grad)

    def _get_single_input_masks(self) -> list[list[bool]]:
        """Return a one-hot mask for each needed gradient, if there are several."""
        masks = [
            make_one_hot_mask(index, len(self.needs_grad))
            for index, is_needed in enumerate(self.needs_grad)
            if is_needed
        ]
        return masks if len(masks) > 1 else []

    def _format_input_names(self, mask: TensorMask) -> str:
        return ", ".join(itertools.compress(self.input_labels, mask))

    def _compare_grads(self, actual: LabeledResults, expected: LabeledResults) -> None:
        compare_results(
            actual,
            expected,
            self.grad_labels,
            only_finite=not self.is_smooth,
            epsilon=self.epsilon,
        )


def _expand_first_element(tensor: Tensor) -> Tensor:
    """Return a tensor with all strides 0, like the cotangent that `sum` produces."""
    return tensor.flatten()[0].expand(tensor.shape) if tensor.numel() else tensor
