"""Lowers the formula of a backward op on forward values and output gradients."""

import ast
import functools
from collections.abc import Mapping, Sequence, Set

from gradsmith.codegen.formula.frontend import calls
from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
)
from gradsmith.codegen.formula.frontend.extern_calls import call_hand_written
from gradsmith.codegen.formula.frontend.statements import (
    find_bare_call,
    find_names,
    lower_formula,
    parse_formula,
)
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.shape_inference import infer_shape
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.diagnostics import (
    SpecError,
    Text,
    format_name_list,
    make_error,
    suggest_name,
)
from gradsmith.codegen.spec.model import Argument, BackwardOp, Op
from gradsmith.codegen.spec.types import get_gradient_type


def make_zeros_like(context: LoweringContext, tensor: Node) -> Node:
    dtype = builder.make_node(OpKind.DTYPE, types.DTYPE, tensor)
    device = builder.make_node(OpKind.DEVICE, types.DEVICE, tensor)
    return context.call_aten("zeros", infer_shape(tensor), dtype=dtype, device=device)


def select_formula(rule: BackwardOp, use_kernel: bool) -> Text:
    """Return `rule.invoke` if `use_kernel`, else `rule.composite`; or whichever exists."""
    text = (
        (rule.invoke or rule.composite)
        if use_kernel
        else (rule.composite or rule.invoke)
    )
    if text is None:
        raise SpecError()
    return text


def _find_read_names(rule: BackwardOp) -> Set[str]:
    if rule.hand_written:
        return set(rule.hand_written.arguments)
    return find_names(select_formula(rule, use_kernel=False), ast.Load)


def find_covered_outputs(op: Op, rule: BackwardOp) -> list[str]:
    """Return the outputs of `op` whose gradients `rule` propagates."""
    local_outputs = (rule.forward or op.signature).outputs
    read_names = _find_read_names(rule)
    return [
        output.name
        for local_output, output in zip(
            local_outputs, op.signature.outputs, strict=True
        )
        if output.type.contains_tensors
        and (f"{local_output.name}_grad" in read_names or len(local_outputs) == 1)
    ]


def find_gradient_names(op: Op, rule: BackwardOp) -> dict[str, str]:
    """Map each gradient that `rule` assigns to the name of its input in `op`."""
    local_inputs = (rule.forward or op.signature).inputs
    valid_gradients = {
        f"{local_argument.name}_grad": forward_argument.name
        for local_argument, forward_argument in zip(
            local_inputs, op.signature.inputs, strict=True
        )
        if forward_argument.type.contains_tensors
        and forward_argument.name not in op.non_differentiable
    }
    if rule.outputs is not None:
        return {
            o.name: valid_gradients[o.name]
            for o in rule.outputs
            if o.name in valid_gradients
        }
    text = select_formula(rule, use_kernel=rule.hand_written is not None)
    if text is rule.invoke and find_bare_call(text):
        return valid_gradients
    assigned = find_names(text, ast.Store)
    assigned_gradients = {
        name: argument for name, argument in valid_gradients.items() if name in assigned
    }
    for name in sorted(assigned - find_names(text, ast.Load) - set(assigned_gradients)):
        if name.endswith("_grad") or not assigned_gradients:
            raise make_error(
                text.find(name),
                f"`{name}` is not the gradient of a differentiable input of `{op.name}`",
                suggest_name(
                    name, valid_gradients, f"assign {format_name_list(valid_gradients)}"
                ),
            )
    if not assigned_gradients:
        raise make_error(
            text.location,
            "the formula assigns no gradient",
            f"assign {format_name_list(valid_gradients)}",
        )
    return assigned_gradients


def apply_rule(
    context: LoweringContext,
    op: Op,
    rule: BackwardOp,
    use_kernel: bool,
    args: Sequence[Node],
    results: Sequence[Node],
    grads: Sequence[Node],
    needs: Mapping[str, Node],
) -> dict[str, Node]:
    """Inline `rule`, and return the gradient of each input of `op` that it covers.

    `args` and `results` are the forward values, and `grads` the optional output
    gradients. `needs` maps each input name to the condition that its gradient is
    requested.
    """
    text = select_formula(rule, use_kernel)
    if rule.hand_written and text is rule.composite:
        fill_zeros = functools.partial(
            _fill_absent_gradient, context, absence_conditions={}
        )
        return call_hand_written(op, rule, [*args, *results], grads, needs, fill_zeros)
    signature = rule.forward or op.signature
    env: Environment = {}
    for argument in rule.inputs or ():
        if argument.has_default:
            env[argument.name] = calls.make_default(argument)
    env |= {a.name: value for a, value in zip(signature.inputs, args, strict=True)}
    env |= {o.name: value for o, value in zip(signature.outputs, results, strict=True)}
    none_tested_names = _find_none_tested_names(text)
    absence_conditions: dict[Node, Node] = {}
    for output, result, grad in zip(signature.outputs, results, grads, strict=True):
        name = f"{output.name}_grad"
        if not output.type.contains_tensors:
            continue
        if name not in none_tested_names:
            grad = _fill_absent_gradient(context, grad, result, absence_conditions)
        elif output.type.required.is_list:
            absent = builder.map_lists(
                lambda _: builder.NO_TENSOR, builder.unwrap(result)
            )
            grad = builder.make_if(
                builder.make_is_none(grad), absent, builder.unwrap(grad)
            )
        env[name] = grad
    local_needs = {
        local_argument.name: needs[forward_argument.name]
        for local_argument, forward_argument in zip(
            signature.inputs, op.signature.inputs, strict=True
        )
        if forward_argument.type.contains_tensors
    }
    gradients = find_gradient_names(op, rule)
    input_types = {argument.name: argument.type for argument in op.signature.inputs}
    outputs = [
        Argument(name, get_gradient_type(input_types[input_name]))
        for name, input_name in gradients.items()
    ]
    if rule.outputs is not None and not find_bare_call(text):
        for name in sorted(set(gradients) - find_names(text, ast.Store)):
            fix = "assign it, or take it out of `output`"
            raise make_error(text.location, f"the formula never assigns `{name}`", fix)
    # Products with an absent gradient can only be skipped in inlined code.
    may_be_absent = any(
        env.get(name) in absence_conditions for name in find_names(text, ast.Load)
    )
    with context.disable_outlining(may_be_absent):
        values = lower_formula(context, rule, text, env, outputs, local_needs)
    values = _skip_absent_terms(context, values, absence_conditions)
    return dict(zip(gradients.values(), values, strict=True))


@functools.lru_cache(maxsize=4096)
def _find_none_tested_names(text: Text) -> Set[str]:
    """Return the names that `text` compares with None, directly or element by element."""
    tested: set[str] = set()
    loop_sources: dict[str, set[str]] = {}
    for statement in parse_formula(text) if "is" in text.value else ():
        for node in ast.walk(statement):
            match node:
                case ast.Compare(left, [ast.Is() | ast.IsNot()], _):
                    tested |= _collect_names(left)
                case ast.comprehension(target, source):
                    for name in _collect_names(target):
                        loop_sources.setdefault(name, set()).update(
                            _collect_names(source)
                        )
    return tested.union(*(loop_sources.get(name, ()) for name in tested))


def _collect_names(tree: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _fill_absent_gradient(
    context: LoweringContext,
    grad: Node,
    result: Node,
    absence_conditions: dict[Node, Node],
) -> Node:
    """Return `grad`, or zeros like `result` if it is absent.

    Record in `absence_conditions` when the returned node is such zeros.
    """
    result = builder.unwrap(result)
    if result.type == types.TENSOR and builder.make_is_none(grad) is builder.FALSE:
        return builder.unwrap(grad)
    if result.type.is_list:
        zeros = builder.map_lists(
            lambda element: make_zeros_like(context, element), result
        )
        element_grads = builder.unwrap(grad)
        if (
            element_grads.kind is OpKind.LIST
        ):  # A constant length lets the loop below unroll.
            result = builder.map_lists(
                lambda i: builder.make_index(result, i),
                builder.make_indices(element_grads),
            )
        value = builder.map_lists(
            lambda element_grad, element: _fill_absent_gradient(
                context, element_grad, element, {}
            ),
            element_grads,
            result,
        )
    else:
        zeros, value = make_zeros_like(context, result), builder.unwrap(grad)
    if builder.is_none_const(grad):
        absence_conditions[zeros] = builder.TRUE
        return zeros
    value = builder.make_if(builder.make_is_none(grad), zeros, value)
    if builder.make_is_none(grad) is not builder.FALSE:
        absence_conditions[value] = builder.make_is_none(grad)
    return value


def _skip_absent_terms(
    context: LoweringContext,
    values: Sequence[Node],
    absence_conditions: Mapping[Node, Node],
) -> list[Node]:
    """Replace products with an absent gradient by zeros, which avoids `0 * inf`."""
    zero_conditions = dict(absence_conditions)
    order = walk(values) if absence_conditions else []
    for node in order:
        factors = (
            node.args
            if node.is_call_to("mul", "neg")
            else node.args[:1] if node.is_call_to("div") else ()
        )
        for factor in factors:
            if factor in zero_conditions:
                zero_conditions[node] = zero_conditions[factor]
    outermost_products = {
        arg
        for node in order
        if node not in zero_conditions
        for arg in node.args
        if arg in zero_conditions and arg not in absence_conditions
    }

    def replace(old: Node, new: Node) -> Node | None:
        if old not in outermost_products:
            return None
        return builder.make_if(zero_conditions[old], make_zeros_like(context, new), new)

    return (
        builder.rewrite(values, replace, context.names)
        if outermost_products
        else list(values)
    )
