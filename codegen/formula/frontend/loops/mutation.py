"""Lowers subscript assignment and the methods that change a list.

Each rebinds one variable to a changed copy. `aliasing` rejects the formulas in which
another variable would observe the change in Python.
"""

import ast
from collections.abc import Iterable, Sequence

from gradsmith.codegen.formula.frontend import containers
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.ir import builder, regions
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.conversions import make_scalar_tensor
from gradsmith.codegen.formula.ir.loops import make_sum
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import DTYPE, INT, NUMBERS, TENSOR, TENSORS

LIST_METHODS = ("append", "extend", "insert", "reverse", "pop")


def find_in_place_receiver(tree: ast.AST) -> ast.expr | None:
    """Return `y` if `tree` is a call of an in-place method, such as `y.mul_(2)`."""
    match tree:
        case ast.Call(ast.Attribute(receiver, method)) if method.endswith("_"):
            return receiver
    return None


def find_written_name(tree: ast.AST) -> ast.Name | None:
    """Return the variable that the subscript target or method call `tree` may change."""
    match tree:
        case ast.Subscript(receiver, _, ast.Store()):
            pass
        case ast.Call(ast.Attribute(receiver, method)) if (
            method.endswith("_") or method in LIST_METHODS
        ):
            pass
        case _:
            return None
    while True:
        match receiver:
            case ast.Subscript(source) | ast.Call(ast.Attribute(source, "diagonal")):
                receiver = source
            case _:
                return receiver if isinstance(receiver, ast.Name) else None


def find_assigned_names(statements: Iterable[ast.stmt]) -> list[str]:
    """Return the variables that `statements` assign or change, in source order."""
    names: dict[str, None] = {}

    def visit(tree: ast.AST) -> None:
        if isinstance(tree, ast.FunctionDef):
            names[tree.name] = None
        elif isinstance(tree, ast.Name) and isinstance(tree.ctx, ast.Store):
            names[tree.id] = None
        elif not isinstance(tree, ast.Lambda | ast.comprehension):
            if written := find_written_name(tree):
                names[written.id] = None
            for child in ast.iter_child_nodes(tree):
                visit(child)

    for statement in statements:
        visit(statement)
    return [*names]


def lower_augmented_assignment(
    lowerer: ExpressionLowerer, tree: ast.AugAssign, env: Environment
) -> None:
    target, draw_count = tree.target, lowerer.context.random_call_count
    current = lowerer.lower(target, env)
    if lowerer.context.random_call_count != draw_count:
        message = "the target of an augmented assignment cannot draw random numbers"
        raise lowerer.make_error(target, message, "assign the index to a name first")
    if isinstance(target, ast.Name):
        lowerer.context.written_types[target] = current.type
    elif isinstance(target, ast.Subscript) and current.type == TENSOR:
        if lowerer.lower(target.value, env).type != TENSOR:
            raise _make_element_error(lowerer, target)
        if isinstance(tree.op, ast.Add) and not current.is_call_to("index"):
            term = lowerer.lower(tree.value, env)
            return _write_tensor(lowerer, target, term, regions.ADD, env)
    combined = ast.copy_location(ast.BinOp(target, tree.op, tree.value), tree)
    return lowerer.statements.assign(target, lowerer.lower(combined, env), env)


def assign_subscript(
    lowerer: ExpressionLowerer, target: ast.Subscript, value: Node, env: Environment
) -> None:
    container = lowerer.lower(target.value, env)
    if container.type == TENSOR:
        return _write_tensor(lowerer, target, value, regions.ASSIGN, env)
    match target:
        case ast.Subscript(
            ast.Name() as name, ast.Slice(lower, _, None)
        ) if container.type.is_list:
            start = lowerer.lower_as(lower, env, INT) if lower else make_int(0)
            head = _slice_list(container, None, start)
            lengths = map(builder.make_length, (head, lowerer.lower(target, env)))
            rest = _slice_list(container, make_node(OpKind.ADD, INT, *lengths), None)
            changed = _concatenate(lowerer, target, [head, value, rest])
            return _rebind(lowerer, name, changed, env)
    if not isinstance(target.value, ast.Name) or isinstance(target.slice, ast.Slice):
        raise lowerer.make_syntax_error(target)
    fields = containers.get_elements(container)
    if containers.is_dict(container) or not (fields or container.type.is_list):
        raise lowerer.make_type_error(target, "needs a list or a tensor", container)
    index = lowerer.lower_as(target.slice, env, INT)
    if (
        fields
        and index.kind is OpKind.CONST
        and -len(fields) <= index.attr < len(fields)
    ):
        fields[index.attr] = value
        changed = containers.make_sequence(fields)
    elif container.type.is_list:
        index = builder.make_index(builder.make_indices(container), index)
        tail = _slice_list(container, make_sum((index, 1), constant=1), None)
        head = _slice_list(container, None, index)
        changed = _concatenate(lowerer, target, [head, [value], tail])
    else:
        raise lowerer.make_type_error(target, "needs a constant index", container)
    return _rebind(lowerer, target.value, changed, env)


def _rebind(
    lowerer: ExpressionLowerer, name: ast.Name, value: Node, env: Environment
) -> None:
    lowerer.context.written_types[name] = value.type
    lowerer.statements.assign(name, value, env)


def _make_element_error(lowerer: ExpressionLowerer, target: ast.expr) -> Exception:
    text = ast.unparse(target)
    return lowerer.make_error(
        target,
        f"`{text}` cannot be changed in place, because it is not a variable",
        "assign a new value to the list element or variable, as in `a = a + b`",
    )


def _write_tensor(
    lowerer: ExpressionLowerer,
    target: ast.Subscript,
    value: Node,
    mode: Node,
    env: Environment,
) -> None:
    """Write `value` to `target`, by inverting the calls that would read `target`."""
    name = target.value
    while isinstance(name, ast.Subscript) and (
        lowerer.lower(name.value, env).type == TENSOR
    ):
        name = name.value
    if not isinstance(name, ast.Name):
        raise _make_element_error(lowerer, name)
    tensor, view = lowerer.lower(name, env), lowerer.lower(target, env)
    source = tensor
    while source.kind is OpKind.WRITE_REGIONS:
        source = source.args[0]
    if value.type in NUMBERS:
        value = make_scalar_tensor(value, [source], is_exact=True)
    if value.type != TENSOR:
        raise lowerer.make_type_error(target, "needs a tensor or a number", value)
    dtype = intern(OpKind.EXACT_DTYPE, DTYPE, (source,))
    if view.is_call_to("index") and view is not lowerer.lower(target.value, env):
        view, indices = view.args
        value = intern(OpKind.CAST, TENSOR, (value, dtype))
        value = lowerer.call_aten(target, "index_put", view, indices, value)
    subscripts: list[Node] = []
    while view is not tensor:
        if not regions.is_subscript(view):
            raise lowerer.make_error(
                target,
                f"cannot assign to `{ast.unparse(target)[:60]}`",
                "use one subscript of ints, slices, `...` and tensors, without None",
            )
        subscripts.insert(0, view)
        view = view.args[0]
    if not subscripts:
        if mode is regions.ADD:
            value = lowerer.call_aten(target, "add", tensor, value)
        return _rebind(lowerer, name, make_node(OpKind.FIT, TENSOR, value, tensor), env)
    # The gradient of the cast also sums over the dimensions that the write broadcasts.
    values = intern(
        OpKind.LIST, TENSORS, (intern(OpKind.CAST, TENSOR, (value, dtype)),)
    )
    region = regions.make_region(mode, subscripts)
    targets = intern(OpKind.LIST, regions.REGIONS, (region,))
    return _rebind(lowerer, name, regions.make_write(tensor, values, targets), env)


def is_list_method_call(tree: ast.expr) -> bool:
    match tree:
        case ast.Call(ast.Attribute(ast.Name(), method), _, []):
            return method in LIST_METHODS
    return False


def lower_list_method(
    lowerer: ExpressionLowerer, tree: ast.expr, env: Environment
) -> None:
    """Lower the statement `tree`, for which `is_list_method_call` holds."""
    assert isinstance(tree, ast.Call) and isinstance(tree.func, ast.Attribute)
    name = tree.func.value
    assert isinstance(name, ast.Name)
    args = [lowerer.lower(arg, env) for arg in tree.args]
    current = lowerer.lower(name, env)
    if not current.type.is_list:
        raise lowerer.make_type_error(tree, "needs a list", current)
    segments: list[list[Node] | Node]
    match tree.func.attr, args:
        case "append", [element]:
            segments = [current, [element]]
        case "extend", [elements]:
            segments = [current, containers.get_elements(elements) or elements]
        case "insert", [index, element] if index.is_const(0):
            segments = [[element], current]
        case "insert", [index, element] if index.type == INT:
            head, tail = _slice_list(current, None, index), _slice_list(
                current, index, None
            )
            segments = [head, [element], tail]
        case "reverse", []:
            segments = [make_node(OpKind.REVERSED, current.type, current)]
        case "pop", []:
            segments = [_slice_list(current, None, make_int(-1))]
        case "pop", [index] if index.is_const(0):
            segments = [_slice_list(current, make_int(1), None)]
        case _:
            raise lowerer.make_syntax_error(tree)
    _rebind(lowerer, name, _concatenate(lowerer, tree, segments), env)


def _slice_list(node: Node, start: Node | None, stop: Node | None) -> Node:
    bounds = (
        builder.make_some(bound) if bound else builder.make_const(None, INT)
        for bound in (start, stop)
    )
    return make_node(OpKind.SLICE, node.type, node, *bounds, make_int(1))


def _concatenate(
    lowerer: ExpressionLowerer, tree: ast.expr, segments: Sequence[list[Node] | Node]
) -> Node:
    """Concatenate `segments`. Beside a tensor, a number becomes a 0-d tensor."""
    lists = [
        s if isinstance(s, Node) else containers.make_sequence(s) for s in segments
    ]
    references = [node for node in lists if node.type == TENSORS]
    for index, node in enumerate(lists):
        if references and node.type in map(types.make_list, NUMBERS):
            lists[index] = builder.map_lists(
                lambda number: make_scalar_tensor(number, references), node
            )
    return containers.concatenate(lowerer, tree, lists)
