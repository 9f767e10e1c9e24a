"""Lowers comprehensions and `scan`."""

import ast
from functools import partial, reduce

from gradsmith.codegen.formula.frontend import containers
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.frontend.local_functions import (
    reads_comprehension_variable,
)
from gradsmith.codegen.formula.frontend.loops.iterables import make_items
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.loops import Loop
from gradsmith.codegen.formula.ir.node import Node, intern, make_variable
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.source_files import ATEN_SET


def lower_scan(lowerer: ExpressionLowerer, tree: ast.Call, env: Environment) -> Node:
    """Lower `scan(step, first, items)` to `first` and the state after each item."""
    match tree.args, tree.keywords:
        case [
            ast.Lambda(ast.arguments([], [_, _] as names), step),
            start,
            sequence,
        ], []:
            initial_state, items = _lower_element(lowerer, start, env), _lower_iterable(
                lowerer, sequence, env
            )
        case _:
            fix = "write `scan(lambda state, item: ..., first, items)`"
            raise lowerer.make_error(tree, "cannot read this `scan`", fix)
    index, state = make_variable(types.INT), make_variable(initial_state.type)
    steps = make_items(lowerer.context, items)
    lowerer.context.names[state] = names[0].arg
    env = {**env, names[0].arg: state, names[1].arg: steps.make_nth_item(index)}
    body = lowerer.lower_as(step, env, initial_state.type)
    states = Loop(index, steps.count, (state,), (initial_state,), (body,)).collect(body)
    first = intern(OpKind.LIST, states.type, (initial_state,))
    return builder.make_node(OpKind.CONCAT, states.type, first, states)


def _lower_element(
    lowerer: ExpressionLowerer, tree: ast.expr, env: Environment
) -> Node:
    node = lowerer.lower(tree, env)
    if node.type.required.element_types or node.type == types.NEVER:
        raise lowerer.make_type_error(tree, "must be a single value", node)
    return node


def lower_comprehension(
    lowerer: ExpressionLowerer, tree: ast.ListComp | ast.GeneratorExp, env: Environment
) -> Node:
    # The built-in rules rely on the folding of `MAP`, which is cheaper to lower.
    is_builtin_rule = lowerer.scope.namespace == ATEN_SET
    if not is_builtin_rule and (
        elements := _unroll(lowerer, tree.elt, tree.generators, env)
    ):
        if any(map(reads_comprehension_variable, elements)):
            message = "in Python, each of these functions reads the last loop value"
            fix = "bind the variable as a default, as in `lambda t, k=k: ...`"
            raise lowerer.make_error(tree.elt, message, fix)
        return containers.make_sequence(elements)
    with lowerer.context.enter_loop():
        return _lower_clauses(lowerer, tree.elt, tree.generators, env)


def _unroll(
    lowerer: ExpressionLowerer,
    element: ast.expr,
    clauses: list[ast.comprehension],
    env: Environment,
) -> list[Node] | None:
    """Return the elements of a comprehension over constant-length sequences, or None."""
    if not clauses:
        return [lowerer.lower(element, dict(env))]
    clause, *inner_clauses = clauses
    items = None if clause.ifs else list_constant_items(lowerer, clause.iter, env)
    if items is None:
        return None
    elements = []
    for item in items:
        scope = dict(env)
        _bind_target(lowerer, clause.target, item, scope)
        inner = _unroll(lowerer, element, inner_clauses, scope)
        if inner is None:
            return None
        elements += inner
    return elements


def list_constant_items(
    lowerer: ExpressionLowerer, tree: ast.expr, env: Environment
) -> list[Node] | None:
    """Return the items of the iterable `tree` if their count is constant, else None."""
    # The caller lowers `tree` again if this fails, so a failure must leave no effects.
    effect_count = len(lowerer.context.effects or ())
    items = _list_items(lowerer, tree, env)
    if items is None:
        del (lowerer.context.effects or [])[effect_count:]
    return items


def _list_items(
    lowerer: ExpressionLowerer, tree: ast.expr, env: Environment
) -> list[Node] | None:
    match tree:
        case ast.Call(ast.Name("zip"), sources):
            columns = [_list_items(lowerer, source, env) for source in sources]
        case ast.Call(ast.Name("enumerate"), args, keywords) if args[1:] or keywords:
            return None
        case ast.Call(ast.Name("enumerate"), [source], []):
            items = _list_items(lowerer, source, env)
            columns = [list(map(builder.make_int, range(len(items or ())))), items]
        case _:
            return containers.get_elements(lowerer.lower(tree, env)) or None
    if not all(columns):
        return None
    rows = zip(*filter(None, columns), strict=False)
    return [containers.make_tuple(row) for row in rows]


def _bind_target(
    lowerer: ExpressionLowerer, target: ast.expr, value: Node, env: Environment
) -> None:
    if isinstance(target, ast.Name):
        env[target.id] = value
    elif isinstance(target, ast.Tuple | ast.List):
        for element_target, element in containers.unpack(lowerer, target, value):
            _bind_target(lowerer, element_target, element, env)
    else:
        raise lowerer.make_syntax_error(target)


def _lower_clauses(
    lowerer: ExpressionLowerer,
    element: ast.expr,
    clauses: list[ast.comprehension],
    env: Environment,
) -> Node:
    clause, env = clauses[0], dict(env)
    targets, lists = _lower_loop_header(lowerer, clause.target, clause.iter, env)
    variables = [make_variable(node.type.inner) for node in lists]
    for target, variable in zip(targets, variables, strict=True):
        _bind_target(lowerer, target, variable, env)
        if isinstance(target, ast.Name):
            lowerer.context.names[variable] = target.id
    error_count = len(lowerer.statements.errors)

    def apply_checks(value: Node) -> Node:
        """Return `value`, raising where a check of this iteration fails."""
        errors = lowerer.statements.errors
        for condition, message in reversed(errors[error_count:]):
            value = builder.make_if(
                condition, builder.make_fail(message, value.type), value
            )
        del errors[error_count:]
        return value

    filter_condition = builder.TRUE
    for test in clause.ifs:
        condition, env, _ = lowerer.lower_condition(test, env)
        filter_condition = builder.make_and(filter_condition, condition)
    if (
        clauses[1:]
        and filter_condition is builder.TRUE
        and lowerer.scope.namespace != ATEN_SET
        and (elements := _unroll(lowerer, element, clauses[1:], env))
        and all(element.type == types.TENSOR for element in elements)
    ):
        return _interleave_lists(
            [builder.make_map(variables, apply_checks(e), lists) for e in elements]
        )
    if clauses[1:]:
        inner = apply_checks(_lower_clauses(lowerer, element, clauses[1:], env))
        body = builder.make_if(
            filter_condition, inner, intern(OpKind.LIST, inner.type, ())
        )
        return builder.make_node(
            OpKind.FLATTEN, inner.type, builder.make_map(variables, body, lists)
        )
    body = _lower_element(lowerer, element, env)
    if body.type == types.NONE:
        body = builder.NO_TENSOR
    body = apply_checks(body)
    if filter_condition is builder.TRUE:
        return builder.make_map(variables, body, lists)
    if body.type.is_optional:
        raise lowerer.make_type_error(
            element, "cannot be None in a filtered list", body
        )
    optional_elements = builder.make_map(
        variables, builder.make_optional_if(filter_condition, body), lists
    )
    return builder.make_node(
        OpKind.COMPACT, types.make_list(body.type), optional_elements
    )


def _interleave_lists(columns: list[Node]) -> Node:
    """Return the elements of `columns` row by row. Unlike `FLATTEN`, it has a gradient."""
    joined = reduce(partial(builder.make_node, OpKind.CONCAT, types.TENSORS), columns)
    column_count, row_count = builder.make_int(len(columns)), builder.make_length(
        columns[0]
    )

    def get_element(index: Node) -> Node:
        row, column = (
            builder.make_node(kind, types.INT, index, column_count)
            for kind in (OpKind.FLOORDIV, OpKind.MOD)
        )
        offset = builder.make_node(OpKind.MUL, types.INT, column, row_count)
        return builder.make_index(
            joined, builder.make_node(OpKind.ADD, types.INT, offset, row)
        )

    return builder.map_lists(get_element, builder.make_indices(joined))


def _lower_loop_header(
    lowerer: ExpressionLowerer, target: ast.expr, source: ast.expr, env: Environment
) -> tuple[list[ast.expr], list[Node]]:
    """Return the targets of one `for` clause, and the list that each iterates over."""
    match source, target:
        case ast.Call(ast.Name("zip"), sources), ast.Tuple(targets) if len(
            sources
        ) == len(targets):
            return targets, [_lower_iterable(lowerer, item, env) for item in sources]
        case ast.Call(ast.Name("enumerate"), [inner, *starts], keywords), ast.Tuple(
            [counter, rest]
        ):
            targets, lists = _lower_loop_header(lowerer, rest, inner, env)
            counters = builder.make_indices(lists[0])
            for tree in (*starts, *(keyword.value for keyword in keywords)):
                start = lowerer.lower_as(tree, env, types.INT)
                add_start = partial(builder.make_node, OpKind.ADD, types.INT, start)
                counters = builder.map_lists(add_start, counters)
            return [counter, *targets], [counters, *lists]
        case ast.Call(ast.Name("zip" | "enumerate" as name)), _:
            fix = "give one loop variable for each list"
            raise lowerer.make_error(target, f"cannot unpack this `{name}`", fix)
    return [target], [_lower_iterable(lowerer, source, env)]


def _lower_iterable(
    lowerer: ExpressionLowerer, tree: ast.expr, env: Environment
) -> Node:
    node = lowerer.lower(tree, env)
    if node.type == types.TENSOR:
        return lowerer.call_aten(tree, "unbind", node)
    if not node.type.is_list and (elements := containers.get_elements(node)):
        node = containers.make_sequence(elements)
    if not node.type.is_list or node.type.inner.required == types.NEVER:
        raise lowerer.make_type_error(tree, "must be a list of values", node)
    return node
