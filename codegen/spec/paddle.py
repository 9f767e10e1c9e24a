"""Prepares external ops for code generation, and checks their `invoke` calls."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import (
    Diagnostic,
    make_warning,
    suggest_choice,
    suggest_name,
)
from gradsmith.codegen.spec.entries.paddle_keys import find_variables
from gradsmith.codegen.spec.external_ops import (
    FUNCTION_SUFFIX,
    get_signature,
    has_formula,
    parse_paddle_invoke,
)
from gradsmith.codegen.spec.model import Entry, Kernel, Op


def iter_chain_ops(
    op: Op, catalog: Catalog, valid_entries: Collection[Entry]
) -> Iterator[Op]:
    """Yield a synthetic op for each entry of `op`'s gradient chain that gets a maker.

    An entry gets one if its backward op is valid and has a formula or a hand-written
    rule, or if its gradient is derived from its own composite.
    """
    for entry in catalog.get_gradient_chain(op):
        rule, signature = catalog.get_rule(entry), get_signature(entry)
        is_derived = entry is op and op.composite is not None and op.backward is None
        if rule in valid_entries and rule and (rule.hand_written or has_formula(rule)):
            invoke = None if parse_paddle_invoke(rule) else rule.invoke
            rule = replace(rule, invoke=invoke, backward=None)
            catalog.register_synthetic_entry(rule)
        elif not is_derived:
            continue
        assert signature is not None
        synthetic_op = Op(
            name=entry.name,
            location=(rule or entry).location,
            digest=entry.digest,
            fields=entry.fields,
            kernel=Kernel("", entry.name),
            composite=op.composite if entry is op else None,
            signature=signature,
            non_differentiable=op.non_differentiable if entry is op else (),
            rule=rule,
        )
        catalog.register_synthetic_entry(synthetic_op)
        yield synthetic_op


def check_invoke(entry: Entry, catalog: Catalog) -> Iterator[Diagnostic]:
    """Warn of undeclared names, an unknown callee or a wrong argument count."""
    call, signature = parse_paddle_invoke(entry), get_signature(entry)
    if call is None or signature is None:
        return
    declared_names = [
        argument.name for argument in (*signature.inputs, *signature.outputs)
    ]
    for name in find_variables(", ".join(call.arguments)):
        if name not in declared_names:
            yield make_warning(
                call.text.find(name),
                f"`invoke` passes `{name[:80]}`, which this entry does not declare",
                suggest_choice(name, declared_names),
            )
    if call.name.endswith(FUNCTION_SUFFIX) or call.name in catalog.invalid_entries:
        return
    callee = catalog.ops.get(call.name) or catalog.backward_ops.get(call.name)
    if callee is None:
        fix = suggest_name(call.name, catalog.ops, "add the file that defines it")
        yield make_warning(call.text.location, f"there is no op `{call.name}`", fix)
    elif isinstance(callee, Op):
        inputs = callee.signature.inputs
        required_count = sum(not argument.has_default for argument in inputs)
        if not required_count <= len(call.arguments) <= len(inputs):
            yield make_warning(
                call.text.location,
                f"`{call.name}` does not take {len(call.arguments)} arguments",
                f"call it as `{call.name}{callee.signature.args_text}`",
            )
