"""Rejects the in-place changes that Python would show through another variable.

A formula's `a += b` or `a[i] = b` rebinds only `a`. That equals Python's meaning unless
`a` shares memory with an input, or with a value that is read afterwards. Equal nodes
are one object even if Python allocates two tensors, so this analysis reads the syntax.
"""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from gradsmith.codegen.formula.frontend.environment import ExpressionLowerer
from gradsmith.codegen.formula.frontend.loops import views
from gradsmith.codegen.formula.frontend.loops.mutation import (
    find_in_place_receiver,
    find_written_name,
)
from gradsmith.codegen.spec.types import TENSOR

type _Function = ast.FunctionDef | ast.Lambda


@dataclass(frozen=True)
class _Value:
    #: The allocations that its tensors may use. Those of an input include its name.
    storages: frozenset[object] = frozenset()
    #: The list objects that it may be.
    identities: frozenset[object] = field(default_factory=lambda: frozenset([object()]))
    #: The expression through which it was changed, if that was not its own variable.
    changed_by: ast.expr | None = None
    #: The local functions that it may be or hold.
    functions: tuple[_Function, ...] = ()
    #: The elements of a tuple, if they are known.
    elements: tuple["_Value", ...] = ()
    is_expanded: bool = False


#: Maps each variable, and each operand that is evaluated but not yet used, to its value.
type _Scope = dict[str | ast.AST, _Value]


def _make_fresh_value() -> _Value:
    return _Value(frozenset([object()]))


def _make_container(values: Sequence[_Value]) -> _Value:
    return _Value(
        frozenset().union(*(value.storages for value in values)),
        functions=(*dict.fromkeys(f for value in values for f in value.functions),),
    )


def _merge_values(first: _Value, second: _Value) -> _Value:
    if first is second:
        return first
    has_elements = len(first.elements) == len(second.elements)
    elements = map(_merge_values, first.elements, second.elements)
    return replace(
        _make_container([first, second]),
        identities=first.identities | second.identities,
        changed_by=first.changed_by or second.changed_by,
        elements=(*elements,) if has_elements else (),
        is_expanded=first.is_expanded or second.is_expanded,
    )


def _may_alias(first: _Value, second: _Value, is_tensor: bool) -> bool:
    if is_tensor:
        return not first.storages.isdisjoint(second.storages)
    return not first.identities.isdisjoint(second.identities)


def _list_iterated_values(iterable: ast.expr) -> list[ast.expr]:
    match iterable:
        case ast.Call(ast.Name("enumerate" | "zip" | "reversed"), args):
            return [value for arg in args for value in _list_iterated_values(arg)]
    return [iterable]


def _find_current_item_writes(loop: ast.For) -> set[ast.expr]:
    """Return each `a` of `a[i] = ...` in `loop`, where `i` is the counter of `enumerate`."""
    match loop.target, loop.iter:
        case ast.Tuple([ast.Name(counter), _]), ast.Call(ast.Name("enumerate")):
            return {
                node.value
                for node in ast.walk(loop)
                if isinstance(node, ast.Subscript)
                and counter
                in map(ast.unparse, getattr(node.slice, "elts", [node.slice]))
            }
    return set()


def check_aliasing(
    lowerer: ExpressionLowerer,
    statements: Sequence[ast.stmt],
    input_names: Iterable[str],
    output_names: Iterable[str],
) -> None:
    """Raise `SpecError` if a write in the lowered `statements` has a hidden effect.

    In a formula of only assignments and `if`, `a += b` is defined as `a = a + b`.
    """
    nodes = [node for statement in statements for node in ast.walk(statement)]
    if not any(map(find_in_place_receiver, nodes)) and not (
        any(node in lowerer.context.written_types for node in nodes)
        and any(
            isinstance(node, ast.For | ast.FunctionDef | ast.Return)
            or find_written_name(node)
            for node in nodes
        )
    ):
        return
    inputs: _Scope = {n: _Value(frozenset([n, object()])) for n in input_names}
    checker = _AliasChecker(lowerer, inputs)
    checker.run_block(statements)
    for name in output_names:
        checker.read_variable(name)


class _AliasChecker:
    """Interprets statements abstractly, with the sets of memory that values may use."""

    def __init__(self, lowerer: ExpressionLowerer, inputs: _Scope) -> None:
        self.lowerer, self.written_types = lowerer, lowerer.context.written_types
        #: The variables of the formula, and then those of each active call.
        self.scopes = [inputs]
        self.active_functions: list[_Function] = []
        self.returned_values: list[_Value] = []

    def find_variable(self, name: str | ast.AST) -> _Value:
        scopes = (scope for scope in reversed(self.scopes) if name in scope)
        return next(scopes, {name: _Value()})[name]

    def read_variable(self, name: str | ast.AST) -> _Value:
        value = self.find_variable(name)
        if writer := value.changed_by:
            changed = name if isinstance(name, str) else ast.unparse(name)[:60]
            text = ast.unparse(writer)[:60]
            raise self.lowerer.make_error(
                writer,
                f"changing `{text}` in place would also change `{changed}`, which is read later",
                "assign a new value, as in `a = a + b`, or `.clone()` one of them first",
            )
        return value

    def mark_aliases(self, writer: ast.expr, value: _Value, is_tensor: bool) -> None:
        """Record that `writer` changes `value`, and with it each value that shares it."""
        input_names = sorted(s for s in value.storages if isinstance(s, str))
        if is_tensor and (input_names or value.is_expanded):
            text = ast.unparse(writer)[:60]
            cause = (
                f"its input `{input_names[0]}`" if input_names else "an expanded tensor"
            )
            raise self.lowerer.make_error(
                writer,
                f"an op cannot change {cause} in place",
                f"change `{text}.clone()` instead, or assign a new value",
            )
        for scope in self.scopes:
            for other_name, other in scope.items():
                if _may_alias(value, other, is_tensor):
                    scope[other_name] = replace(other, changed_by=writer)

    def write_variable(self, name: ast.Name, stored_values: Iterable[_Value]) -> None:
        """Record a change through `name`. A list then also holds `stored_values`."""
        value = self.read_variable(name.id)
        is_tensor = self.written_types[name] == TENSOR
        self.mark_aliases(name, value, is_tensor)
        if not is_tensor:
            container = _make_container([value, *stored_values])
            value = replace(container, identities=value.identities)
        self.scopes[-1][name.id] = value

    def run_block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.run_statement(statement)

    def copy_scopes(self) -> list[_Scope]:
        return [dict(scope) for scope in self.scopes]

    def merge_scopes(self, other_scopes: Sequence[_Scope]) -> None:
        for scope, other in zip(self.scopes, other_scopes, strict=True):
            for name, value in other.items():
                scope[name] = _merge_values(scope.get(name, value), value)

    def run_statement(self, tree: ast.stmt) -> None:
        match tree:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(sources)) if len(
                targets
            ) == len(sources):
                self.push_operands(sources)
                for target, source in zip(targets, sources, strict=True):
                    self.assign(target, self.pop_operand(source))
            case ast.Assign(targets, source):
                value = self.evaluate(source)
                for target in targets:
                    self.assign(target, value)
            case ast.AnnAssign(target, _, source) if source:
                self.assign(target, self.evaluate(source))
            case ast.AugAssign(ast.Name() as name, _, source):
                _, value = self.evaluate_operands([name, source])
                written_type = self.written_types.get(name)
                if written_type and (written_type == TENSOR or written_type.is_list):
                    self.write_variable(name, [value])
                # If it was a number, it is now a new tensor.
                if not self.find_variable(name.id).storages:
                    self.assign(name, _make_fresh_value())
            case ast.AugAssign(target, _, source):
                self.assign(target, self.evaluate(source))
            case ast.If(test, body, orelse):
                self.evaluate(test)
                before = self.copy_scopes()
                self.run_block(body)
                after_body, self.scopes = self.scopes, before
                self.run_block(orelse)
                self.merge_scopes(after_body)
            case ast.For(target, source, body, orelse):
                self.check_iterable_is_unchanged(tree)
                items, before = self.evaluate(source), self.copy_scopes()
                # The third step observes aliases that pass through two variables.
                for _ in range(3):
                    self.lowerer.context.count_expression(
                        self.lowerer.get_location(tree)
                    )
                    self.assign(target, _make_container([items]))
                    self.run_block(body)
                self.merge_scopes(before)
                self.run_block(orelse)
            case ast.With(_, body):
                self.run_block(body)
            case ast.FunctionDef(name):
                self.scopes[-1][name] = _Value(functions=(tree,))
            case ast.Return(source) if source:
                self.returned_values.append(self.evaluate(source))
            case _:
                self.evaluate_children(tree)

    def check_iterable_is_unchanged(self, loop: ast.For) -> None:
        """Raise if a step changes an item that Python would read in a later step."""
        iterated_trees = _list_iterated_values(loop.iter)
        iterated_values = [*map(self.evaluate, iterated_trees)]
        local_names = {ast.unparse(node) for node in ast.walk(loop.target)}
        ignored_writes = _find_current_item_writes(loop)
        for name in (node for statement in loop.body for node in ast.walk(statement)):
            if not isinstance(name, ast.Name) or name not in self.written_types:
                continue
            value, is_tensor = (
                self.find_variable(name.id),
                self.written_types[name] == TENSOR,
            )
            if name in ignored_writes or name.id in local_names:
                continue
            if any(_may_alias(value, other, is_tensor) for other in iterated_values):
                message = (
                    f"`{name.id}` is changed in place while the loop iterates over it"
                )
                raise self.lowerer.make_error(name, message, "iterate over a `range`")

    def assign(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Name):
            self.scopes[-1][target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            # The results of one call are distinct tensors, unless they are views.
            others = [v for scope in self.scopes for v in scope.values()]
            shared = value.storages & _make_container(others).storages
            has_elements = len(value.elements) == len(target.elts)
            for index, element in enumerate(target.elts):
                distinct = _Value(shared | {object()}, functions=value.functions)
                self.assign(
                    element, value.elements[index] if has_elements else distinct
                )
        elif isinstance(target, ast.Starred):
            self.assign(target.value, value)
        elif (name := find_written_name(target)) and name in self.written_types:
            self.evaluate_children(target)
            self.write_variable(name, [value])

    def push_operands(self, trees: Sequence[ast.AST]) -> None:
        for tree in trees:
            value = self.evaluate(tree)
            self.scopes[-1][tree] = value

    def pop_operand(self, tree: ast.AST) -> _Value:
        self.read_variable(tree)
        return self.scopes[-1].pop(tree)

    def evaluate_operands(self, trees: Sequence[ast.AST]) -> list[_Value]:
        """Evaluate `trees` in order. Raise if a later one changes an earlier one."""
        self.push_operands(trees)
        return [*map(self.pop_operand, trees)]

    def evaluate_children(self, tree: ast.AST) -> list[_Value]:
        children = ast.iter_child_nodes(tree)
        return self.evaluate_operands([c for c in children if isinstance(c, ast.expr)])

    def evaluate(self, tree: ast.AST) -> _Value:
        context = self.lowerer.context
        match tree:
            case ast.Name(name):
                return self.read_variable(name)
            case ast.Constant() | ast.UnaryOp(_, ast.Constant()):
                return _Value()
            case ast.Lambda():
                return _Value(functions=(tree,))
            case ast.Attribute(_, name) if name in views.METADATA_NAMES:
                return _Value()
            case ast.Attribute(source, name) if name in views.VIEW_ATTRIBUTES:
                return _make_container([self.evaluate(source)])
            case ast.Subscript(source, index) if tree not in context.copying_subscripts:
                return _make_container(self.evaluate_operands([source, index])[:1])
            case ast.UnaryOp(ast.UAdd(), source):
                return self.evaluate(source)
            case ast.IfExp(test, body, orelse):
                self.evaluate(test)
                return _merge_values(self.evaluate(body), self.evaluate(orelse))
            case ast.BoolOp():
                return reduce(_merge_values, self.evaluate_children(tree))
            case ast.Call(ast.Name("map" | "scan"), [function, *operands]):
                callee, *args = self.evaluate_operands([function, *operands])
                items = _make_container(args)
                result = self.call_functions(callee, [items, items], {})
                return _make_container([result, *args[:-1]])
            case ast.Call():
                return self.evaluate_call(tree)
            case ast.ListComp(element, clauses) | ast.GeneratorExp(element, clauses):
                self.scopes.append({})
                for clause in clauses:
                    self.assign(
                        clause.target, _make_container([self.evaluate(clause.iter)])
                    )
                value = self.evaluate(element)
                self.scopes.pop()
                return _make_container([value])
            case ast.Tuple(items) if not any(isinstance(i, ast.Starred) for i in items):
                elements = self.evaluate_children(tree)
                return replace(_make_container(elements), elements=(*elements,))
            case ast.Tuple() | ast.List() | ast.Dict() | ast.Starred():
                return _make_container(self.evaluate_children(tree))
            case ast.BinOp() if tree in context.list_operations:
                return _make_container(self.evaluate_children(tree))
        self.evaluate_children(tree)
        return _make_fresh_value()

    def evaluate_call(self, tree: ast.Call) -> _Value:
        operands = [*tree.args, *(keyword.value for keyword in tree.keywords)]
        if isinstance(tree.func, ast.Attribute):
            name, receiver = tree.func.attr, tree.func.value
            if name in views.METADATA_NAMES:
                return _Value()
            is_module = all(
                isinstance(node, ast.Attribute | ast.Load)
                or getattr(node, "id", "") in ("torch", "F", "nn", "aten")
                for node in ast.walk(receiver)
            )
            args = self.evaluate_operands(
                operands if is_module else [receiver, *operands]
            )
        else:
            name = getattr(tree.func, "id", "")
            callee, *args = self.evaluate_operands([tree.func, *operands])
            if callee.functions:
                if any(isinstance(arg, ast.Starred) for arg in tree.args):
                    # A starred argument may bind any parameter.
                    count = max(len(f.args.args) for f in callee.functions) + 1
                    return self.call_functions(
                        callee, [_make_container(args)] * count, {}
                    )
                names = (keyword.arg or "" for keyword in tree.keywords)
                keywords: _Scope = dict(zip(names, args[len(tree.args) :], strict=True))
                return self.call_functions(callee, args[: len(tree.args)], keywords)
        # `y.mul_(2).add_(1)` changes `y` through the result of the first call.
        first_call, changed = tree, find_in_place_receiver(tree)
        while isinstance(changed, ast.Call) and find_in_place_receiver(changed):
            first_call, changed = changed, find_in_place_receiver(changed)
        written = find_written_name(first_call)
        if written and written in self.written_types:
            self.write_variable(written, args[1:])
        elif changed and args:
            self.mark_aliases(changed, args[0], is_tensor=True)
        if "dropout" in name:  # It returns its argument outside training.
            storages = _make_container(args[:1]).storages
            return _Value(frozenset(s for s in storages if not isinstance(s, str)))
        if name in views.VIEW_FUNCTIONS or name.endswith("_"):
            is_expanded = name in views.EXPANDING_FUNCTIONS
            return replace(_make_container(args[:1]), is_expanded=is_expanded)
        if name in views.CONTAINER_FUNCTIONS or views.is_einsum_view(name, tree):
            return _make_container(args)
        return _make_fresh_value()

    def call_functions(
        self, callee: _Value, args: Sequence[_Value], keywords: _Scope
    ) -> _Value:
        """Call each local function that `callee` may be."""
        outer_values, self.returned_values = self.returned_values, []
        for function in callee.functions:
            if function not in self.active_functions:
                self.run_function(function, args, keywords)
        result = reduce(_merge_values, self.returned_values or [_make_fresh_value()])
        self.returned_values = outer_values
        return result

    def run_function(
        self, function: _Function, args: Sequence[_Value], keywords: _Scope
    ) -> None:
        self.lowerer.context.count_expression(self.lowerer.get_location(function))
        parameters = function.args
        names = [a.arg for a in (*parameters.posonlyargs, *parameters.args)]
        defaults = [
            *zip(names[::-1], parameters.defaults[::-1], strict=False),
            *zip(
                (a.arg for a in parameters.kwonlyargs),
                parameters.kw_defaults,
                strict=True,
            ),
        ]
        scope: _Scope = {name: self.evaluate(tree) for name, tree in defaults if tree}
        if parameters.vararg:
            scope[parameters.vararg.arg] = _make_container(args[len(names) :])
        self.scopes.append(scope | dict(zip(names, args, strict=False)) | keywords)
        self.active_functions.append(function)
        if isinstance(function, ast.Lambda):
            result = self.evaluate(function.body)
            self.returned_values.append(result)
        else:
            self.run_block(function.body)
        self.active_functions.pop()
        self.scopes.pop()
