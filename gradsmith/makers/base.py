"""The base class of generated grad makers. grad_maker.h is the C++ counterpart."""

from collections.abc import Sequence
from typing import Any, ClassVar

from gradsmith.errors import UnsupportedError
from gradsmith.makers import attributes
from gradsmith.makers.runtime import SEQUENCE_TYPES, fit

type NeedsInputGrad = Sequence[bool | Sequence[bool]]


class GradMaker:
    """Computes the input gradients of one call of one op. Tensors may be real or traced.

    Args:
        arguments: Every argument of the forward call in schema order, including defaults.
        results: One value for each output. A list output has a list.
        result_grads: The gradient of each of `results`, or None if it is undefined.
        needs: Whether each argument needs a gradient. A tensor list has a list of flags.
    """

    rule: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]
    outputs: ClassVar[tuple[str, ...]] = ("out",)
    #: The inputs for which the rule computes a gradient.
    gradients: ClassVar[tuple[str, ...]]
    #: The outputs whose gradients (cotangents) the rule reads.
    seeds: ClassVar[tuple[str, ...]] = ("out",)
    non_differentiable: ClassVar[tuple[str, ...]] = ()
    #: Outputs that exist only to be saved for the backward. Second and higher orders
    #: differentiate through them, even if PyTorch marks them as non-differentiable.
    intermediates: ClassVar[tuple[str, ...]] = ()
    supports_complex: ClassVar[bool] = False
    surrogate: ClassVar[bool] = False
    max_order: ClassVar[int | None] = None
    #: The reason in the error message, if the subclass does not override `tangents`.
    why_no_tangents: ClassVar[str] = "forward mode is not generated for it"

    _input_indices: ClassVar[dict[str, int]]
    _output_indices: ClassVar[dict[str, int]]
    _inputs_without_rule: ClassVar[list[int]]
    _outputs_without_rule: ClassVar[list[int]]

    def __init_subclass__(cls) -> None:
        cls._input_indices = {name: index for index, name in enumerate(cls.inputs)}
        cls._output_indices = {name: index for index, name in enumerate(cls.outputs)}
        cls._inputs_without_rule = _find_indices_except(
            cls.inputs, cls.gradients + cls.non_differentiable
        )
        cls._outputs_without_rule = _find_indices_except(
            cls.outputs, cls.seeds + cls.non_differentiable
        )

    def __init__(
        self,
        arguments: Sequence[Any],
        results: Sequence[Any],
        result_grads: Sequence[Any],
        needs: NeedsInputGrad,
    ) -> None:
        self.arguments = arguments
        self.results = results
        self.result_grads = result_grads
        self.needs_input_grad = needs
        self.input_grads: list[Any] = [None] * len(arguments)

    def run(self, composite: bool = False) -> list[Any]:
        """Return one gradient for each argument; None if it is zero or not needed.

        With `composite`, backward kernels are replaced by their composites. Raises
        UnsupportedError if the rule does not cover this call.
        """
        self._check_rule_coverage()
        if self._should_run():
            if composite:
                self.composite()
            else:
                self.kernel()
        return self.input_grads

    def run_forward_mode(self, input_tangents: Sequence[Any]) -> list[Any]:
        """Return one tangent for each output. `needs` marks the inputs with a tangent."""
        self._check_rule_coverage()
        self.input_tangents = input_tangents
        self.output_tangents: list[Any] = [None] * len(self.outputs)
        self.tangents()
        return self.output_tangents

    def composite(self) -> None:
        """Bind the input gradients, computed without backward kernels."""
        raise NotImplementedError

    def kernel(self) -> None:
        """Bind the input gradients, computed by a backward kernel if the spec has one."""
        self.composite()

    def tangents(self) -> None:
        """Bind the output tangents, computed by the transpose of the rule."""
        raise UnsupportedError(f"{self.rule}: {self.why_no_tangents}.")

    def input(self, name: str) -> Any:
        return self.arguments[self._input_indices[name]]

    def scalar(self, name: str) -> Any:
        return attributes.scalar(self.input(name), name)

    def scalars(self, name: str) -> Any:
        return attributes.scalars(self.input(name), name)

    def integers(self, name: str) -> Any:
        return attributes.integers(self.input(name), name)

    def output(self, name: str) -> Any:
        return self.results[self._output_indices[name]]

    def output_grad(self, name: str) -> Any:
        return self.result_grads[self._output_indices[name]]

    def tangent(self, name: str) -> Any:
        return self.input_tangents[self._input_indices[name]]

    def needs(self, name: str) -> bool:
        """Return whether the input `name`, or any element of it, needs a gradient."""
        flags = self.needs_input_grad[self._input_indices[name]]
        return flags if type(flags) is bool else any(flags)

    def needs_each(self, name: str) -> list[bool]:
        """Return whether each element of the tensor list `name` needs a gradient."""
        flags = self.needs_input_grad[self._input_indices[name]]
        if isinstance(flags, bool):
            return [flags for _ in self.input(name) or ()]
        return list(flags)

    def bind(self, name: str, grad: Any) -> None:
        """Set the gradient of the input `name`, converted to its shape and dtype."""
        if grad is None:
            return
        index = self._input_indices[name]
        primal, flags = self.arguments[index], self.needs_input_grad[index]
        if isinstance(flags, bool):
            self.input_grads[index] = fit(grad, primal)
        else:
            self.input_grads[index] = [
                fit(element, tensor) if is_needed and element is not None else None
                for element, tensor, is_needed in zip(grad, primal, flags, strict=True)
            ]

    def bind_tangent(self, name: str, tangent: Any) -> None:
        """Set the tangent of the output `name`, converted to its shape and dtype."""
        index = self._output_indices[name]
        primal = self.results[index]
        if isinstance(tangent, SEQUENCE_TYPES):
            tangent = [
                None if element is None else fit(element, tensor)
                for element, tensor in zip(tangent, primal, strict=True)
            ]
        elif tangent is not None:
            tangent = fit(tangent, primal)
        self.output_tangents[index] = tangent

    def _should_run(self) -> bool:
        """Return whether a cotangent is defined and an input gradient is needed."""
        for output_name in self.seeds:
            if _is_defined(self.output_grad(output_name)):
                for input_name in self.gradients:
                    if self.needs(input_name):
                        return True
        return False

    def _check_rule_coverage(self) -> None:
        """Raise UnsupportedError for a gradient or a dtype that the rule lacks."""
        for index in self._inputs_without_rule:
            if self.needs_input_grad[index] and self.needs(name := self.inputs[index]):
                raise UnsupportedError(
                    f"{self.rule} has no rule for `{name}`. Assign `{name}_grad` in its "
                    f"formula, or list `{name}` under `non_differentiable`."
                )
        for index in self._outputs_without_rule:
            if _is_defined(self.result_grads[index]):
                name = self.outputs[index]
                raise UnsupportedError(
                    f"{self.rule} has no rule for the gradient of output `{name}`. Use "
                    f"`{name}_grad` in its formula, or list `{name}` under "
                    "`non_differentiable`."
                )
        if not self.supports_complex and _contains_complex(
            (*self.arguments, *self.results)
        ):
            raise UnsupportedError(f"{self.rule} does not support complex values.")


def _find_indices_except(names: Sequence[str], excluded: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(names) if name not in excluded]


def _is_defined(grad: Any) -> bool:
    if isinstance(grad, SEQUENCE_TYPES):
        return any(element is not None for element in grad)
    return grad is not None


def _contains_complex(values: Sequence[Any]) -> bool:
    """Return whether the nested `values` contain a complex tensor or number."""
    for value in values:
        if (dtype := getattr(value, "dtype", None)) is not None:
            if dtype.is_complex:
                return True
        elif isinstance(value, complex) or (
            isinstance(value, SEQUENCE_TYPES) and _contains_complex(value)
        ):
            return True
    return False
