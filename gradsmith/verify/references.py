"""Selects the function, and the input elements, for which finite differences apply."""

import contextlib
from collections.abc import Callable

from gradsmith.verify.frozen_detach import Forward, freeze_detached_values
from gradsmith.verify.op_call import OpCall, OptionalTensors, TensorMask
from gradsmith.verify.op_under_test import OpUnderTest
from gradsmith.verify.report import MismatchError


def select_references(op: OpUnderTest, call: OpCall) -> list[Forward | None]:
    """Return the functions of which the gradient may be the derivative. None is the op.

    If the composite detaches values, a derived gradient must be the derivative of the
    composite with those values held constant. A written one may be that of either.
    """
    if not (op.is_new and op.rule.composite):
        return [None]
    frozen_forward = freeze_detached_values(op.run_composite, call)
    if frozen_forward is None or op.metadata["gradient"] == "derived":
        return [frozen_forward]
    return [None, frozen_forward]


def check_any_reference[T](
    references: list[Forward | None], check: Callable[[Forward | None], T]
) -> T:
    """Return the first result of `check` that is no mismatch, or raise the last one."""
    for reference in references[:-1]:
        with contextlib.suppress(MismatchError):
            return check(reference)
    return check(references[-1])


def find_regular_elements(
    op: OpUnderTest,
    call: OpCall,
    grads: OptionalTensors,
    cotangents: OptionalTensors,
    needs_grad: TensorMask,
) -> OptionalTensors | None:
    """Return the mask of the finite elements of each of `grads`, at a singular `call`.

    A call is singular if a derived gradient is not finite, and only where PyTorch's is
    not either, as that of `sqrt(sum(x * x))` at 0. Return None for other calls.
    """
    if not call.is_extreme or op.metadata["gradient"] != "derived":
        return None
    masks = [None if grad is None else grad.isfinite() for grad in grads]
    if all(mask is None or mask.all() for mask in masks):
        return None
    expected_grads = op.differentiate_composite(call, cotangents, needs_grad)
    for mask, expected in zip(masks, expected_grads, strict=True):
        is_singular = expected is not None and ~expected.isfinite()
        if mask is not None and not (mask | is_singular).all():
            return None
    return masks
