"""Promotes each backward op that has its own `backward` or a Python kernel to an op.

Autograd then differentiates it with that `backward`, or else through its `composite`.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gradsmith.codegen.spec.diagnostics import Text
from gradsmith.codegen.spec.entries.parser import ParsedFile
from gradsmith.codegen.spec.model import BackwardOp, Entry, Op, Signature

#: The trait that marks a promoted op.
GRADIENT = "gradient"


def promote_gradients(
    files: Sequence[ParsedFile], external_ops: Collection[Op]
) -> None:
    """Promote the backward ops in `files` in place, except those of `external_ops`."""
    entries = [entry for file in files for entry in file.entries]
    rules = {entry.name: entry for entry in entries if isinstance(entry, BackwardOp)}
    worklist: list[Entry] = [
        entry
        for entry in entries
        if isinstance(entry, Op)
        and entry not in external_ops
        and (entry.defines_operator or entry.describes_kernel)
    ]
    replacements: dict[Entry, tuple[Entry, ...]] = {}
    for entry in worklist:
        rule = rules.get(entry.backward.value) if entry.backward else None
        if (
            not rule
            or not (rule.backward or rule.python_kernel)
            or rule in replacements
        ):
            continue
        if new_entries := _promote_rule(rule):
            replacements[rule] = new_entries
            worklist.append(rule)
    for file in files if replacements else ():
        file.entries = [
            new_entry
            for entry in file.entries
            for new_entry in replacements.get(entry, [entry])
        ]


def _promote_rule(rule: BackwardOp) -> tuple[Entry, ...]:
    """Return a rule that calls a new op of the same name, and that op.

    Return an empty tuple if `rule` has no signature or no implementation.
    """
    formula = rule.composite or rule.invoke
    kernel = rule.kernel if rule.python_kernel and not rule.invoke else None
    if (
        rule.inputs is None
        or rule.outputs is None
        or not (formula or kernel)
        or rule.hand_written
    ):
        return ()
    outputs = tuple(
        replace(output, type=output.type.required) for output in rule.outputs
    )
    op = Op(
        name=rule.name,
        location=rule.location,
        digest=f"{rule.digest}-op",
        description=rule.description,
        fields=rule.fields,
        signature=Signature(rule.inputs, outputs),
        composite=rule.composite,
        invoke=None if rule.composite else rule.invoke,
        kernel=kernel,
        backward=rule.backward,
        traits=frozenset([GRADIENT]),
    )
    targets = ", ".join(output.name for output in outputs)
    arguments = ", ".join(
        f"{argument.name}={argument.name}" for argument in rule.inputs
    )
    location = formula.location if formula else rule.get_location("kernel")
    call = Text(f"{targets} = {rule.name}({arguments})", location)
    if kernel:
        composite = None if rule.backward else rule.composite
        return replace(rule, composite=composite, invoke=call, backward=None), op
    return replace(rule, composite=call, invoke=None, backward=None), op
