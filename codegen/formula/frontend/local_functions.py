"""Lowers `def`, `lambda` and `return`. Every call of a local function is inlined."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradsmith.codegen.formula.frontend import containers, no_grad, partial_bindings
from gradsmith.codegen.formula.frontend.containers import FUNCTION
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.diagnostics import SpecError
from gradsmith.codegen.spec.model import Argument, Entry, Op
from gradsmith.codegen.spec.types import NEVER

#: The variable to which `return` assigns. A formula cannot spell this name.
RESULT_NAME = "return value"
_MAX_CALL_DEPTH = 32
#: The decorators that do not change the result of a function.
_NEUTRAL_DECORATORS = ("torch.jit.script", "torch.compile", "staticmethod")


# Constants are interned by their `repr`, so these classes keep the default one.
@dataclass(eq=False, repr=False)
class Closure:
    """A local function, and the scope that defined it."""

    parameters: ast.arguments
    body: list[ast.stmt]
    defaults: dict[str, Node]
    #: The lowerer of the enclosing function, whose variables are read at each call.
    owner: ExpressionLowerer
    #: The variables of enclosing comprehensions.
    captured: Environment


@dataclass(eq=False, repr=False)
class _NamedFunction:
    name: ast.expr


def lower_lambda(
    lowerer: ExpressionLowerer, tree: ast.Lambda, env: Environment
) -> Node:
    body = ast.copy_location(ast.Return(tree.body), tree)
    return _make_closure(lowerer, tree.args, [body], env)


def lower_definition(
    lowerer: ExpressionLowerer, tree: ast.FunctionDef, env: Environment
) -> None:
    """Bind the name of the function `tree` in `env`."""
    body = tree.body
    for decorator in tree.decorator_list:
        name = ast.unparse(decorator).removesuffix("()")
        if name == "torch.no_grad":
            block = ast.With([ast.withitem(decorator)], body)
            body = [ast.copy_location(block, decorator)]
        elif name not in _NEUTRAL_DECORATORS:
            message = f"the decorator `{name}` is not supported"
            raise lowerer.make_error(decorator, message, "remove it")
    env[tree.name] = _make_closure(lowerer, tree.args, body, env)


def make_function_value(function: ast.expr) -> Node:
    """Return the value of a function that is named and not called, such as `F.relu`."""
    return intern(OpKind.CONST, FUNCTION, (), _NamedFunction(function))


def _make_closure(
    lowerer: ExpressionLowerer,
    parameters: ast.arguments,
    body: list[ast.stmt],
    env: Environment,
) -> Node:
    if parameters.kwarg:
        message = f"`**{parameters.kwarg.arg}` is not supported"
        raise lowerer.make_error(parameters.kwarg, message, "name each parameter")
    positional = [*parameters.posonlyargs, *parameters.args]
    pairs = [
        *zip(positional[::-1], parameters.defaults[::-1], strict=False),
        *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
    ]
    defaults = {
        parameter.arg: lowerer.lower(default, env)
        for parameter, default in pairs
        if default
    }
    captured = {
        name: value
        for name, value in env.items()
        if value is not lowerer.variables.get(name)
    }
    target = ast.Name(RESULT_NAME, ast.Store())
    body = replace_returns(lowerer, body, target)
    closure = Closure(parameters, body, defaults, lowerer, captured)
    return intern(OpKind.CONST, FUNCTION, (), closure)


def reads_comprehension_variable(function: Node) -> bool:
    """Return whether `function` is a closure over the variable of a comprehension."""
    closure = function.attr
    if not isinstance(closure, Closure):
        return False
    parameters = {getattr(node, "arg", "") for node in ast.walk(closure.parameters)}
    return any(
        isinstance(node, ast.Name) and node.id in closure.captured.keys() - parameters
        for statement in closure.body
        for node in ast.walk(statement)
    )


def count_parameters(function: Node) -> int | None:
    """Return the number of positional parameters of `function`, if it is fixed."""
    if not isinstance(function.attr, Closure):
        return None
    parameters = function.attr.parameters
    if parameters.vararg or parameters.defaults:
        return None
    return len(parameters.posonlyargs + parameters.args)


def call_function_value(
    lowerer: ExpressionLowerer,
    tree: ast.Call,
    function: Node,
    args: Sequence[Node],
    keywords: Mapping[str, Node],
    env: Environment,
) -> Node:
    """Inline the call of `function`, a value of type `FUNCTION`."""
    if function.kind is OpKind.IF:
        condition, *functions = function.args
        results = []
        for branch, path in zip(
            functions, (condition, builder.make_not(condition)), strict=True
        ):
            with lowerer.context.enter_branch(path):
                results.append(
                    call_function_value(lowerer, tree, branch, args, keywords, env)
                )
        return lowerer.select(tree, condition, *results)
    if function.kind is not OpKind.CONST:
        message = f"`{ast.unparse(tree.func)}` is chosen at run time"
        raise lowerer.make_error(tree, message, "select the function with `if`")
    if isinstance(function.attr, _NamedFunction):
        call = ast.copy_location(ast.Call(function.attr.name, [], []), tree)
        result = lowerer.call_named_function(call, list(args), dict(keywords), {})
        return no_grad.detach_computed_value(lowerer, call, result, {})
    closure: Closure = function.attr
    if lowerer.call_depth >= _MAX_CALL_DEPTH:
        message = f"local functions are nested more than {_MAX_CALL_DEPTH} calls deep"
        raise lowerer.make_error(tree, message, "write the recursion as a `for` loop")
    scope = {**closure.owner.variables, **closure.captured}
    for name, value in scope.items():
        # Keep what the caller has proved about an optional variable.
        if isinstance(value, Node) and env.get(name) is builder.unwrap(value):
            scope[name] = env[name]
    scope |= _bind_parameters(lowerer, tree, closure, args, keywords)
    return lowerer.statements.lower_function_body(closure.body, scope)


def _bind_parameters(
    lowerer: ExpressionLowerer,
    tree: ast.Call,
    closure: Closure,
    args: Sequence[Node],
    keywords: Mapping[str, Node],
) -> dict[str, Node]:
    parameters = closure.parameters
    positional = [a.arg for a in (*parameters.posonlyargs, *parameters.args)]
    names = [*positional, *(a.arg for a in parameters.kwonlyargs)]
    bound = dict(zip(positional, args, strict=False))
    reasons = [
        f"`{name}` is given twice" if name in bound else f"it has no `{name}`"
        for name in keywords
        if name in bound or name not in names
    ]
    bound = {**closure.defaults, **bound, **keywords}
    reasons += [f"`{name}` is missing" for name in names if name not in bound]
    if parameters.vararg:
        bound[parameters.vararg.arg] = containers.make_sequence(args[len(positional) :])
    elif len(args) > len(positional):
        reasons.append(f"it has {len(positional)} positional arguments")
    if reasons:
        name = ast.unparse(tree.func)[:60]
        fix = f"call it as `{name}({ast.unparse(parameters)})`"
        raise lowerer.make_error(tree, f"cannot call `{name}`: {reasons[0]}", fix)
    return bound


def replace_returns(
    lowerer: ExpressionLowerer, statements: list[ast.stmt], target: ast.expr
) -> list[ast.stmt]:
    """Return `statements` with each `return` replaced by an assignment to `target`.

    The statements after an `if` that may return are moved into its branches.
    """
    for index, statement in enumerate(statements):
        if (first_return := _find_return(statement)) is None:
            continue
        lowerer.context.count_expression(lowerer.get_location(statement))
        rest = statements[index + 1 :]
        replacement: ast.stmt
        match statement:
            case ast.Return(None) if not _is_result_name(target):
                replacement = ast.Pass()  # The formula has assigned its outputs.
            case ast.Return(value):
                none = ast.copy_location(ast.Constant(None), statement)
                located = ast.copy_location(_copy_target(target), statement)
                replacement = ast.Assign([located], value or none)
            case ast.If(test, body, orelse):
                then, otherwise = (
                    replace_returns(lowerer, [*branch, *rest], target)
                    for branch in (body, orelse)
                )
                replacement = ast.If(test, then, otherwise)
            case ast.With(items, body) if _is_terminated(body):
                replacement = ast.With(items, replace_returns(lowerer, body, target))
            case _:
                raise lowerer.make_error(
                    first_return,
                    "`return` cannot leave a loop, or a part of a `with` block",
                    "assign the value to a name, and return it after the block",
                )
        return [*statements[:index], ast.copy_location(replacement, statement)]
    return statements


def assign_outputs(
    lowerer: ExpressionLowerer,
    statements: list[ast.stmt],
    entry: Entry,
    outputs: Sequence[Argument],
) -> list[ast.stmt]:
    """Return the `statements` of `entry`, with `return` assigning its public outputs."""
    hidden_names = entry.intermediates if isinstance(entry, Op) else ()
    targets: list[ast.expr] = [
        ast.Name(output.name, ast.Store())
        for output in outputs
        if output.name not in hidden_names
    ]
    target = targets[0] if len(targets) == 1 else ast.Tuple(targets, ast.Store())
    return replace_returns(lowerer, statements, target)


def get_result(lowerer: ExpressionLowerer, env: Environment | None) -> Node:
    """Return the result of a local function that ends with the variables `env`."""
    if env is None:
        return builder.make_fail("the function always raises")
    none = builder.make_const(None, NEVER)
    result = env.get(RESULT_NAME, none)
    if isinstance(result, partial_bindings.PartialBinding):
        result = partial_bindings.read(lowerer, RESULT_NAME, result) or (
            builder.make_optional_if(result.condition, result.value)
        )
    if isinstance(result, SpecError):
        raise result
    return result


def _copy_target(target: ast.expr) -> ast.expr:
    return type(target)(**dict(ast.iter_fields(target)))


def _is_result_name(target: ast.expr) -> bool:
    return isinstance(target, ast.Name) and target.id == RESULT_NAME


def _find_return(tree: ast.AST) -> ast.Return | None:
    """Return the first `return` in `tree` that is outside any nested function."""
    if isinstance(tree, ast.Return):
        return tree
    if not isinstance(tree, ast.If | ast.With | ast.For | ast.While):
        return None
    children = (*tree.body, *getattr(tree, "orelse", ()))
    return next(filter(None, map(_find_return, children)), None)


def _is_terminated(statements: Sequence[ast.stmt]) -> bool:
    """Return whether every path through `statements` returns or raises."""

    def is_terminator(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.If):
            return _is_terminated(statement.body) and _is_terminated(statement.orelse)
        if isinstance(statement, ast.With):
            return _is_terminated(statement.body)
        return isinstance(statement, ast.Return | ast.Raise)

    return any(map(is_terminator, statements))
