"""Converts `if tensor: raise ...` to an assertion that the graph checks at run time."""

import dis
from types import FrameType

from torch import Tensor
from torch.distributions import constraints

from gradsmith import internals
from gradsmith.graph.ir.constant_eval import evaluate_constant
from gradsmith.graph.ir.operators import aten
from gradsmith.graph.tracing.context import TraceContext

#: These return early for a matrix that is not symmetric, and their callers then raise.
_SYMMETRY_CHECKS = (
    constraints.positive_definite.check.__code__,
    constraints.positive_semidefinite.check.__code__,
)


def record_runtime_assert(
    tracer: TraceContext, condition: Tensor, frame: FrameType
) -> bool | None:
    """Record an assertion if `frame` tests `condition` only in order to raise.

    Returns the truth value that does not raise. Returns None, and records nothing, for
    any other branch and for a constant `condition`.
    """
    expected, value = _find_non_raising_branch(frame), tracer.read_value(condition)
    if (
        expected is None
        or condition.numel() != 1
        or evaluate_constant(value) is not None
    ):
        return None
    provenance, tape = tracer.update_provenance(), tracer.tape
    is_satisfied = tape.call(aten.ne.Scalar if expected else aten.eq.Scalar, value, 0)
    message = f"{provenance}: the input failed a check in {frame.f_code.co_name}()."
    tape.call(aten._assert_async.msg, is_satisfied, message)
    return expected


def _find_non_raising_branch(frame: FrameType) -> bool | None:
    """Return the truth value that avoids a `raise` at the current branch of `frame`, if any."""
    if frame.f_code in _SYMMETRY_CHECKS:
        return True
    if internals.fake_tensors.is_distribution_check(frame.f_code):
        return True
    instructions = [
        instruction
        for instruction in dis.Bytecode(frame.f_code)
        if instruction.opname not in ("TO_BOOL", "NOT_TAKEN", "EXTENDED_ARG")
    ]
    jump, *following = (
        instruction
        for instruction in instructions
        if instruction.offset >= frame.f_lasti
    )
    if jump.opname == "COMPARE_OP":  # it converts its own result to bool
        jump, *following = following
    opname = jump.opname
    if not (opname.startswith("POP_JUMP") and opname.endswith(("TRUE", "FALSE"))):
        return None
    if _is_raising_block(following):
        return opname.endswith("TRUE")
    if _is_raising_block(
        [
            instruction
            for instruction in instructions
            if instruction.offset >= jump.argval
        ]
    ):
        return opname.endswith("FALSE")
    return None


def _is_raising_block(instructions: list[dis.Instruction]) -> bool:
    """Return whether `instructions` reach a `raise` before any jump or return."""
    for instruction in instructions:
        if instruction.opcode in dis.hasjrel or instruction.opname.startswith("RETURN"):
            break
        if instruction.opname == "RAISE_VARARGS":
            return True
    return False
