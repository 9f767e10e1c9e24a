"""Derives forward mode by transposing a gradient rule.

A rule is linear in its output gradients, so differentiating it in reverse mode with
respect to them gives the Jacobian-vector product.
"""

from collections.abc import Mapping, Sequence

from gradsmith.codegen.formula.autodiff.activity import (
    find_active_nodes,
    get_differentiable_operands,
)
from gradsmith.codegen.formula.autodiff.primitive_vjps import (
    MissingRuleError,
    fit_gradient,
)
from gradsmith.codegen.formula.autodiff.reverse_mode import (
    ReversePass,
)
from gradsmith.codegen.formula.frontend.backward_formulas import make_zeros_like
from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir import builder, loops
from gradsmith.codegen.formula.ir.function import (
    INPUT,
    OUTPUT,
    OUTPUT_GRAD,
    TANGENT,
    Body,
    Result,
    Rule,
    make_read,
)
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.precision import widen
from gradsmith.codegen.formula.ir.shape_inference import annotate_shape
from gradsmith.codegen.spec.diagnostics import make_error
from gradsmith.codegen.spec.model import Op
from gradsmith.codegen.spec.types import get_gradient_type

_PIECEWISE_CONSTANT_OPS = ("sign", "sgn", "round", "floor", "ceil", "trunc")
_NONLINEAR_SURROGATE = "its surrogate gradient is not linear, so it has no forward mode"
_NONLINEAR_RULE = (
    "a rule that it calls is not linear in form, so it has no forward mode"
)


def derive_tangents(
    context: LoweringContext, op: Op, rule: Rule, gradients: Mapping[str, Node]
) -> Body | str:
    """Return the function from input tangents to output tangents, or why none exists.

    Raise `SpecError` if a rule that is not marked `surrogate` is not linear in its
    output gradients.
    """
    inputs = {a.name: make_read(INPUT, a.name, a.type) for a in op.signature.inputs}
    outputs = {o.name: make_read(OUTPUT, o.name, o.type) for o in op.signature.outputs}
    # The transpose of a linear rule does not read these, so they finally become zeros.
    placeholders = {
        name: intern(OpKind.PLACEHOLDER, outputs[name].type, (widen(outputs[name]),))
        for name in rule.covered_outputs
    }

    def substitute(old: Node, _: Node) -> Node | None:
        if old.kind is OpKind.NEEDS:
            return builder.make_is_present(inputs[old.attr])
        if old.kind is OpKind.READ and old.attr[0] == OUTPUT_GRAD:
            value = placeholders[old.attr[1]]
            if value.type.is_list:
                value = intern(
                    OpKind.IDENTITY, get_gradient_type(value.type).inner, (value,)
                )
            return builder.make_some(value) if old.type.is_optional else value
        return None

    def substitute_and_unwiden(old: Node, new: Node) -> Node | None:
        is_placeholder = (
            new.kind is OpKind.WIDEN and new.args[0] in placeholders.values()
        )
        return substitute(old, new) or (new.args[0] if is_placeholder else None)

    values = builder.rewrite(gradients.values(), substitute_and_unwiden, context.names)
    cotangents = []
    for name, value in zip(gradients, values, strict=True):
        tangent = widen(make_read(TANGENT, name, get_gradient_type(inputs[name].type)))
        tangent = annotate_shape(tangent, inputs[name])
        value = fit_gradient(value, widen(inputs[name]))
        cotangents.append(
            (value, builder.make_optional_if(builder.make_is_present(value), tangent))
        )
    sources = list(placeholders.values())
    for name, value in zip(gradients, values, strict=True):
        if rule.backward_op and _is_constant(value, sources):
            if rule.surrogate:
                return _NONLINEAR_SURROGATE
            raise make_error(
                rule.backward_op.get_location(
                    "composite" if rule.backward_op.composite else "invoke"
                ),
                f"the gradient of `{name}` does not use the output gradient",
                "multiply the derivative by it, as in `x_grad = out_grad * ...`",
            )
    try:
        tangents = ReversePass(context, False).compute_vjp(cotangents, sources)
    except MissingRuleError as error:
        return f"forward mode cannot be derived: {error}"
    if _depends_on(tangents, sources) or _has_hidden_nonlinearity(values, sources):
        if rule.backward_op and not rule.surrogate:
            raise make_error(
                rule.backward_op.get_location(
                    "composite" if rule.backward_op.composite else "invoke"
                ),
                "the gradient is not linear in the output gradient",
                "correct the formula, or mark it `surrogate: true` if that is meant",
            )
        return _NONLINEAR_SURROGATE if rule.surrogate else _NONLINEAR_RULE

    def replace_with_zeros(old: Node, _: Node) -> Node | None:
        if old.kind is not OpKind.PLACEHOLDER:
            return None
        return builder.map_tensors(
            old.args[0], lambda tensor: make_zeros_like(context, tensor)
        )

    tangents = builder.rewrite(tangents, replace_with_zeros, context.names)
    tangents = loops.prune_loops(tangents, context.names)
    results = [
        Result(name, tangent, may_be_absent=True)
        for name, tangent in zip(placeholders, tangents, strict=True)
    ]
    return Body(results, context.names, effects=rule.composite.effects)


def _get_value_operands(node: Node) -> Sequence[Node]:
    """Return the operands whose elements, and not only metadata, `node` reads."""
    if node.kind.info.reads_only_metadata:
        return ()
    if loops.is_loop_result(node):
        return loops.find_required_states(node, _get_value_operands)[1]
    if node.kind is OpKind.SUM_REGIONS:
        return node.args[::2]
    if node.kind is OpKind.ITEM and node.args[0].is_call_to("convolution_backward"):
        # The gradient of an operand reads only the shape of that operand.
        grad, image, weight = node.args[0].args[:3]
        return [(grad, weight), (grad, image), (grad,)][int(node.attr)]
    if node.kind is OpKind.MAP:
        body_nodes = set(walk(node.args[:1], _get_value_operands))
        pairs = zip(node.attr, node.args[1:], strict=True)
        return [
            node.args[0],
            *(source for variable, source in pairs if variable in body_nodes),
        ]
    return node.args[:1] if node.kind in (OpKind.FIT, OpKind.NARROW) else node.args


def _depends_on(values: Sequence[Node], sources: Sequence[Node]) -> bool:
    return not set(walk(values, _get_value_operands)).isdisjoint(sources)


def _is_constant(grad: Node, sources: Sequence[Node]) -> bool:
    """Return whether `grad` is nonzero and independent of `sources` on some path."""
    if grad.kind in (
        OpKind.SOME,
        OpKind.IDENTITY,
        OpKind.LIST,
        OpKind.CONCAT,
        OpKind.IF,
    ):
        operands = grad.args[grad.kind is OpKind.IF :]
        return any(_is_constant(operand, sources) for operand in operands)
    if grad.kind in (OpKind.CONST, OpKind.FAIL) or _depends_on([grad], sources):
        return False
    return not any(map(_may_produce_zeros, walk([grad], _get_value_operands)))


def _may_produce_zeros(node: Node) -> bool:
    if node.is_call_to("full_like", "new_full", "fill", "mul", "full", "scalar_tensor"):
        return any(map(_is_zero, node.args))
    is_absent = builder.is_none_const(node) and node.type.contains_tensors
    return is_absent or (node.kind is OpKind.CALL and "zero" in node.attr.name)


def _has_hidden_nonlinearity(values: Sequence[Node], sources: Sequence[Node]) -> bool:
    """Return whether `values` have a step or an offset, which derivatives do not show."""
    active = find_active_nodes(values, sources)
    for node in walk(values, _get_value_operands):
        operands = [arg for arg in node.args if arg in active]
        if node.kind is not OpKind.CALL or not operands:
            continue
        if node.is_call_to(*_PIECEWISE_CONSTANT_OPS) or not set(operands) <= set(
            get_differentiable_operands(node)
        ):
            return not node.is_call_to("detach")
        if node.is_call_to("add", "sub", "rsub") and not all(
            arg in active or _is_zero(arg) for arg in node.args[:2]
        ):
            return True
    return False


def _is_zero(node: Node) -> bool:
    if node.kind in (
        OpKind.IF,
        OpKind.TO_SCALAR,
        OpKind.TO_FLOAT,
        OpKind.WIDEN,
        OpKind.UNWRAP,
        OpKind.SOME,
    ):
        return any(map(_is_zero, node.args))
    if node.is_call_to("mul"):
        return any(map(_is_zero, node.args))
    return (
        node.is_const(0)
        or node.is_call_to("zeros")
        or (node.is_call_to("full") and _is_zero(node.args[1]))
    )
