"""Lowers a backward op whose `composite` calls a hand-written Python or C++ rule."""

from collections.abc import Callable, Mapping, Sequence

from gradsmith.codegen.formula.frontend import calls
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.conversions import convert
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.declarations import infer_declaration
from gradsmith.codegen.spec.model import BackwardOp, Op

#: The trait of the `Op` that represents a hand-written rule in a `CALL` node.
HAND_WRITTEN = "hand_written"


def call_hand_written(
    op: Op,
    rule: BackwardOp,
    forward_values: Sequence[Node],
    grads: Sequence[Node],
    needs: Mapping[str, Node],
    fill_zeros: Callable[[Node, Node], Node],
) -> dict[str, Node]:
    """Call the hand-written `rule`, and return its gradients by input name of `op`.

    `forward_values` holds the inputs and then the outputs. `fill_zeros(grad, output)`
    replaces an absent gradient with zeros.
    """
    assert rule.hand_written is not None
    declaration = infer_declaration(rule, rule.hand_written, op.signature)
    signature = rule.rename_signature(op.signature)
    names = [argument.name for argument in (*signature.inputs, *signature.outputs)]
    values = dict(zip(names, forward_values, strict=True))
    results = forward_values[len(signature.inputs) :]
    cotangents = {
        f"{output.name}_grad": (grad, result)
        for output, grad, result in zip(signature.outputs, grads, results, strict=True)
    }
    args = []
    for argument in declaration.inputs:
        if argument.has_default:
            value = calls.make_default(argument)
        elif argument.name in cotangents:
            value, result = cotangents[argument.name]
            if argument.type.required.is_list:
                filled = fill_zeros(value, result)
                is_absent = (
                    builder.make_is_none(value) if argument.type.is_optional else None
                )
                value = (
                    builder.make_optional_if(builder.make_not(is_absent), filled)
                    if is_absent
                    else filled
                )
            elif not argument.type.is_optional:
                value = fill_zeros(value, result)
        else:
            value = values[argument.name]
            if argument.name in rule.no_need_buffer:
                value = intern(OpKind.METADATA, value.type, (value,))
        args.append(convert(value, argument.type) or value)
    input_indices = [names.index(source.name) for source in declaration.gradients]
    inputs = [op.signature.inputs[input_index].name for input_index in input_indices]
    for name, input_index in zip(inputs, input_indices, strict=True):
        args.append(_make_needs_argument(needs[name], forward_values[input_index]))
    callee = Op(
        name=declaration.name,
        location=rule.hand_written.text.location,
        digest="",
        signature=declaration.signature,
        traits=frozenset([HAND_WRITTEN]),
    )
    call = intern(OpKind.CALL, callee.signature.result_type, tuple(args), callee)
    if len(inputs) == 1:
        return {inputs[0]: call}
    return {name: builder.make_item(call, index) for index, name in enumerate(inputs)}


def _make_needs_argument(is_needed: Node, source: Node) -> Node:
    """Return `is_needed`, or one flag for each element if `source` is a list."""
    if not source.type.required.is_list:
        return is_needed
    list_type = types.make_list(types.BOOL)
    if is_needed.kind is OpKind.NEEDS:
        return intern(
            OpKind.NEEDS_EACH,
            list_type,
            (builder.make_const(is_needed.attr, types.STR),),
        )
    flags = builder.map_lists(lambda _: is_needed, builder.unwrap(source))
    return builder.make_if(
        builder.make_is_none(source), intern(OpKind.LIST, list_type, ()), flags
    )
