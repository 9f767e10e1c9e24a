"""Identifies external ops: those whose kernels are Paddle's, which PyTorch cannot call.

An external op gets grad makers and no operator.
"""

from collections.abc import Collection, Sequence

from gradsmith.codegen.spec.model import BackwardOp, Call, Entry, Op, Signature
from gradsmith.codegen.spec.signature_parser import parse_call

#: In Paddle's `invoke`, this suffix marks the callee as a C++ function, not an op.
FUNCTION_SUFFIX = "_impl"


def find_external_ops(
    entries: Sequence[Entry], invalid_names: Collection[str]
) -> set[Op]:
    """Return the ops that have a Paddle kernel, or that invoke Paddle code.

    `invalid_names` are the names of the entries that failed to parse.
    """
    ops = [entry for entry in entries if isinstance(entry, Op) and not entry.is_helper]
    external_ops = {op for op in ops if op.kernel and not op.kernel.namespace}
    external_names = {op.name for op in external_ops}
    other_names = {entry.name for entry in entries} - external_names
    for op in ops:
        if op.kernel or op.composite:
            continue
        if op.invoke is None:
            # Paddle's static graph has ops without a kernel.
            is_external = bool(external_names)
        else:
            callee = call.name if (call := parse_call(op.invoke)) else ""
            is_function = callee.endswith(FUNCTION_SUFFIX) and callee not in other_names
            is_external = (
                is_function or callee in external_names or callee in invalid_names
            )
        if is_external:
            external_ops.add(op)
    return external_ops


def parse_paddle_invoke(entry: Entry) -> Call | None:
    """Return an external entry's `invoke` if it is a bare call, which Paddle resolves."""
    return parse_call(entry.invoke) if entry.invoke else None


def has_formula(rule: BackwardOp) -> bool:
    """Return whether the spec has a formula for this gradient of an external op."""
    has_invoke_formula = rule.invoke is not None and not parse_paddle_invoke(rule)
    return has_invoke_formula or (rule.composite is not None and not rule.hand_written)


def get_signature(entry: Entry) -> Signature | None:
    """Return the signature, or None for a backward op that omits `args` or `output`."""
    if isinstance(entry, Op):
        return entry.signature
    assert isinstance(entry, BackwardOp)
    if entry.inputs is None or entry.outputs is None:
        return None
    return Signature(entry.inputs, entry.outputs)
