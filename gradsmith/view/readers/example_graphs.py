"""Builds the training graphs of one op, for a call from verify's input generator."""

import warnings
from contextlib import suppress
from typing import Any, override

import torch

from gradsmith import internals
from gradsmith.eager.utils import collect_tensors, map_tensors
from gradsmith.errors import UnsupportedError
from gradsmith.extract.frontend.flat_model import set_parameter_names
from gradsmith.graph import TrainingGraphs, build_backward
from gradsmith.verify.guided_search import Rejection
from gradsmith.verify.input_generator import InputGenerator
from gradsmith.verify.op_call import OpCall
from gradsmith.verify.op_under_test import OpUnderTest
from gradsmith.verify.report import summarize_exception

_MAX_ATTEMPTS = 2000
_SINGLE_PRECISION = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def build_example_graphs(op: OpUnderTest) -> TrainingGraphs:
    """Return the training graphs of one call of `op`, lowered to primitives if possible.

    Raises `UnsupportedError` if no generated call can be traced.
    """
    rng = torch.Generator().manual_seed(0)
    generator = _TraceableInputGenerator(op, rng, _MAX_ATTEMPTS)
    with (
        warnings.catch_warnings(action="ignore"),
        internals.fake_tensors.disable_fake_logging(),
    ):
        if (call := next(generator.generate_calls(), None)) is None:
            raise UnsupportedError(
                f"no example call was found ({generator.rejection_reason}); add "
                "`verify:` hints to the op's spec to describe valid inputs"
            )
        with suppress(Exception):
            return _build_call_graphs(op, call, primitives=True)
        return _build_call_graphs(op, call, primitives=False)


class _TraceableInputGenerator(InputGenerator):
    """Validates calls by tracing them on meta tensors.

    No kernel runs, so an invalid random input cannot cause an out-of-bounds read.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._rejections: dict[str, Rejection | None] = {}

    @override
    def find_rejection(self, call: OpCall) -> Rejection | None:
        cache_key = repr(
            map_tensors(lambda tensor: (tensor.shape, tensor.dtype), call.arguments)
        )
        if cache_key not in self._rejections:
            try:
                _build_call_graphs(self.op, call, primitives=False)
                self._rejections[cache_key] = None
            except Exception as error:  # The exception type depends on the op.
                self.rejection_reason = (
                    self.rejection_reason or f"it raised {summarize_exception(error)}"
                )
                self._rejections[cache_key] = Rejection.from_exception(0, error)
        return self._rejections[cache_key]


def _build_call_graphs(
    op: OpUnderTest, call: OpCall, primitives: bool
) -> TrainingGraphs:
    """Trace `call` on meta tensors, with double precision reduced to single."""
    needs_input_grad = op.get_differentiable_input_mask(call)
    call = call.replace_tensors(
        tensor.to("meta", _SINGLE_PRECISION.get(tensor.dtype)).requires_grad_(is_needed)
        for tensor, is_needed in zip(call.tensors, needs_input_grad, strict=True)
    )
    tensor_arguments = {
        name: argument
        for name, argument in zip(op.argument_names, call.arguments, strict=True)
        if collect_tensors([argument])
    }

    def call_op(*traced_inputs: Any) -> Any:
        arguments = call.replace_tensors(collect_tensors(traced_inputs)).arguments
        if op.rule.composite and not op.maker:  # Autograd differentiates the composite.
            return op.rule.composite(*arguments)
        return op.overload.call(arguments)

    set_parameter_names(call_op, tensor_arguments)
    example_inputs = list(tensor_arguments.values())
    return build_backward(call_op, example_inputs, primitives=primitives)
