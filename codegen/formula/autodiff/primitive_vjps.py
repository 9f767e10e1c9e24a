"""The vector-Jacobian product of each primitive of the formula language."""

from collections.abc import Callable

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir import builder, regions, shape_inference
from gradsmith.codegen.formula.ir.builder import make_node
from gradsmith.codegen.formula.ir.loops import is_loop_result
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import (
    BOOL,
    DTYPE,
    INT,
    INTS,
    TENSOR,
    get_gradient_type,
)

#: Pairs of an operand and its contribution to that operand's gradient.
type OperandGradients = list[tuple[Node, Node]]
#: Takes the context, a node and its gradient, which is present.
type VjpFunction = Callable[[LoweringContext, Node, Node], OperandGradients]

OPTIONAL_TENSOR = types.make_optional(TENSOR)
_GRADIENT_LIST = types.make_list(OPTIONAL_TENSOR)


class MissingRuleError(Exception):
    """A gradient reaches an op or a primitive that has no rule."""


def make_absent_gradient(primal: Node) -> Node:
    return builder.make_const(None, get_gradient_type(primal.type))


def accumulate_gradients(first: Node, second: Node) -> Node:
    """Return the sum of two optional gradients, of tensors or of lists."""
    if not first.type.inner.is_list:
        return make_node(OpKind.ACCUMULATE, OPTIONAL_TENSOR, first, second)
    sums = builder.map_lists(
        accumulate_gradients, builder.unwrap(first), builder.unwrap(second)
    )
    if_first = builder.make_if(
        builder.make_is_none(second), first, builder.make_some(sums)
    )
    return builder.make_if(builder.make_is_none(first), second, if_first)


def scatter_gradients(grads: Node, indices: Node, primal: Node) -> Node:
    """Return the gradient of the list `primal` from `grads` of its `indices`."""
    length = builder.make_length(primal)
    return make_node(OpKind.SCATTER, _GRADIENT_LIST, grads, indices, length)


def fit_gradient(grad: Node, primal: Node) -> Node:
    """Give the optional `grad` the shape and dtype of `primal`, a tensor or a list."""
    if builder.is_none_const(grad):
        return grad
    value, target = builder.unwrap(grad), builder.unwrap(primal)
    if target.kind is OpKind.LIST:
        elements = (
            fit_gradient(builder.make_index(value, builder.make_int(index)), element)
            for index, element in enumerate(target.args)
        )
        fitted = intern(OpKind.LIST, _GRADIENT_LIST, tuple(elements))
    elif value.type.is_list:
        fitted = builder.map_lists(fit_gradient, value, target)
    else:
        fitted = _fit_tensor(value, target)
    both_present = builder.make_and(
        builder.make_is_present(grad), builder.make_is_present(primal)
    )
    return builder.make_optional_if(both_present, fitted)


def _fit_tensor(grad: Node, primal: Node) -> Node:
    """Fit `grad` to `primal`, without recomputing `primal` if its shape is inferable."""
    source = primal.args[0] if primal.kind is OpKind.UNWRAP else primal
    is_leaf = source.kind in (OpKind.READ, OpKind.VARIABLE)
    has_shape = is_leaf or shape_inference.can_infer_shape(primal)
    if primal.is_call_to("_softmax", "_log_softmax") or not has_shape:
        return make_node(OpKind.FIT, TENSOR, grad, primal)
    if not shape_inference.is_same_shape(grad, primal):
        shape = shape_inference.infer_shape(primal)
        grad = make_node(OpKind.SUM_TO, TENSOR, grad, shape)
    # Matrix products do not promote dtypes, so their gradients need an exact one.
    if primal.is_call_to(*shape_inference.MATRIX_PRODUCTS):
        dtype = intern(OpKind.EXACT_DTYPE, DTYPE, primal.args[:1])
        return make_node(OpKind.CAST, TENSOR, grad, dtype)
    return grad


def _differentiate_identity(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    return [(node.args[0], grad)]


def _differentiate_add(_: LoweringContext, node: Node, grad: Node) -> OperandGradients:
    return [(operand, grad) for operand in node.args]


def _differentiate_conj(_: LoweringContext, node: Node, grad: Node) -> OperandGradients:
    return [(node.args[0], make_node(OpKind.CONJ, TENSOR, grad))]


def _differentiate_fit(_: LoweringContext, node: Node, grad: Node) -> OperandGradients:
    return [(node.args[0], _fit_tensor(grad, node.args[0]))]


def _differentiate_mask(
    context: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    tensor, mask = node.args
    masked = context.call_aten("where", mask, grad, builder.make_int(0))
    return [(tensor, _fit_tensor(masked, tensor))]


def _differentiate_if(_: LoweringContext, node: Node, grad: Node) -> OperandGradients:
    condition, then, otherwise = node.args
    if OpKind.FAIL not in (then.kind, otherwise.kind):
        return [
            (then, builder.make_optional_if(condition, grad)),
            (otherwise, builder.make_optional_if(builder.make_not(condition), grad)),
        ]
    # The gradient of a branch that raises must raise too, and not be zero.
    branch_grads = [
        (
            builder.make_fail(branch.attr, grad.type)
            if branch.kind is OpKind.FAIL
            else grad
        )
        for branch in (then, otherwise)
    ]
    checked_grad = builder.make_if(condition, *branch_grads)
    return [(then, checked_grad), (otherwise, checked_grad)]


def _differentiate_add_all(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    terms, present_grad = node.args[0], builder.make_some(grad)
    if terms.kind is OpKind.LIST:
        return [(term, fit_gradient(present_grad, term)) for term in terms.args]
    return [
        (terms, builder.map_lists(lambda term: fit_gradient(present_grad, term), terms))
    ]


def _differentiate_list(_: LoweringContext, node: Node, grad: Node) -> OperandGradients:
    return [
        (element, builder.make_index(grad, builder.make_int(index)))
        for index, element in enumerate(node.args)
    ]


def _differentiate_concat(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    first, second = node.args
    boundary = builder.make_some(builder.make_length(first))
    unbounded, step = builder.make_const(None, INT), builder.make_int(1)
    return [
        (first, make_node(OpKind.SLICE, grad.type, grad, unbounded, boundary, step)),
        (second, make_node(OpKind.SLICE, grad.type, grad, boundary, unbounded, step)),
    ]


def differentiate_elements(element_grads: OperandGradients) -> list[Node]:
    """Return the terms of a list's gradient, from the optional gradients of `INDEX` nodes.

    The gradients that are present under one condition form one term.
    """
    groups: dict[Node, dict[Node, Node]] = {}
    for element, grad in element_grads:
        group = groups.setdefault(builder.make_is_present(grad), {})
        group[element.args[1]] = builder.make_some(builder.unwrap(grad))
    return [
        builder.make_optional_if(
            is_present,
            scatter_gradients(
                intern(OpKind.LIST, _GRADIENT_LIST, (*group.values(),)),
                intern(OpKind.LIST, INTS, (*group,)),
                element_grads[0][0].args[0],
            ),
        )
        for is_present, group in groups.items()
    ]


def _differentiate_index(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    return [(node.args[0], term) for term in differentiate_elements([(node, grad)])]


def _differentiate_scatter(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    source, indices, length = node.args
    grads = builder.map_lists(lambda index: builder.make_index(grad, index), indices)
    # An absent gradient has index 0, which is out of range for an empty list.
    is_nonempty = make_node(OpKind.GT, BOOL, length, builder.make_int(0))
    return [(source, builder.make_optional_if(is_nonempty, grads))]


def _differentiate_rearrangement(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    """Apply the same op to the indices to find the origin of each element."""
    source, *parameters = node.args
    indices = make_node(node.kind, INTS, builder.make_indices(source), *parameters)
    return [(source, scatter_gradients(grad, indices, source))]


def _differentiate_compact(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    def keep_index(index: Node, element: Node) -> Node:
        return builder.make_optional_if(builder.make_is_present(element), index)

    source = node.args[0]
    optional_indices = builder.map_lists(
        keep_index, builder.make_indices(source), source
    )
    indices = make_node(OpKind.COMPACT, INTS, optional_indices)
    return [(source, scatter_gradients(grad, indices, source))]


def _differentiate_reversed(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    return [(node.args[0], make_node(OpKind.REVERSED, grad.type, grad))]


def _differentiate_flatten(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    """Keep the gradient flat. The reverse loop splits it by the length of each list."""
    if not is_loop_result(node.args[0]):
        construct = "a comprehension of tensors with several `for`"
        raise MissingRuleError(f"{construct} has no gradient rule")
    return [(node.args[0], grad)]


def _differentiate_write(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    tensor, values, targets = node.args
    absent = intern(OpKind.LIST, _GRADIENT_LIST, (builder.NO_TENSOR,))
    is_steps = targets.kind is OpKind.STEP_REGIONS
    count = targets.args[3] if is_steps else builder.make_length(targets)
    zeros = make_node(OpKind.REPEAT, _GRADIENT_LIST, absent, count)
    return [
        (tensor, regions.make_write(grad, zeros, targets)),
        (values, make_node(OpKind.READ_REGIONS, _GRADIENT_LIST, grad, targets)),
    ]


def _differentiate_sum_regions(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    values, _reference, targets = node.args
    return [(values, make_node(OpKind.READ_REGIONS, _GRADIENT_LIST, grad, targets))]


def _differentiate_read_regions(
    _: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    tensor, targets = node.args
    return [(tensor, make_node(OpKind.SUM_REGIONS, TENSOR, grad, tensor, targets))]


VJP_FUNCTIONS: dict[OpKind, VjpFunction] = {
    **{
        kind: _differentiate_identity
        for kind in OpKind
        if kind.info.has_identity_gradient
    },
    OpKind.TENSOR_ADD: _differentiate_add,
    OpKind.ACCUMULATE: _differentiate_add,
    OpKind.CONJ: _differentiate_conj,
    OpKind.FIT: _differentiate_fit,
    OpKind.SUM_TO: _differentiate_fit,
    OpKind.CAST: _differentiate_fit,
    OpKind.MASK_GRADIENT: _differentiate_mask,
    OpKind.IF: _differentiate_if,
    OpKind.ADD_ALL: _differentiate_add_all,
    OpKind.LIST: _differentiate_list,
    OpKind.CONCAT: _differentiate_concat,
    OpKind.INDEX: _differentiate_index,
    OpKind.SCATTER: _differentiate_scatter,
    OpKind.SLICE: _differentiate_rearrangement,
    OpKind.REVERSED: _differentiate_reversed,
    OpKind.FLATTEN: _differentiate_flatten,
    OpKind.WRITE_REGIONS: _differentiate_write,
    OpKind.SUM_REGIONS: _differentiate_sum_regions,
    OpKind.READ_REGIONS: _differentiate_read_regions,
    OpKind.REPEAT: _differentiate_rearrangement,
    OpKind.COMPACT: _differentiate_compact,
}


def differentiate_primitive(
    context: LoweringContext, node: Node, grad: Node
) -> OperandGradients:
    """Return the gradients of the operands of `node`, or raise `MissingRuleError`."""
    if node.kind not in VJP_FUNCTIONS:
        raise MissingRuleError(f"`{node.kind.name.lower()}` has no gradient rule")
    return VJP_FUNCTIONS[node.kind](context, node, grad)
