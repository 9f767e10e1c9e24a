"""Lowers the statements that are not assignments, `if` or `for`."""

import ast

from gradsmith.codegen.formula.frontend import (
    checks,
    containers,
    local_functions,
    no_grad,
)
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.ir.node import Node

_NO_GRAD_MANAGERS = (
    *("torch.no_grad", "torch.no_grad()"),
    *("torch.inference_mode()", "torch.set_grad_enabled(False)"),
)
_AUTOCAST_MANAGERS = ("torch.autocast", "torch.amp.autocast", "torch.cuda.amp.autocast")
#: The modules that a formula may name without importing them.
_IMPLICIT_IMPORTS = (
    *("import math", "import torch", "import torch.nn.functional as F"),
    "from torch.nn import functional as F",
)


def can_lower(tree: ast.stmt, env: Environment) -> bool:
    """Return whether `lower_statement` handles `tree`."""
    match tree:
        case ast.If():
            return checks.is_guard_clause(tree)
        case ast.Expr(ast.Constant(str())):
            return True
        case ast.Expr(ast.Call(ast.Attribute(attr=name))):
            return name.endswith("_") or ast.unparse(tree).startswith("warnings.warn(")
        case ast.Expr(ast.Call(ast.Name(name))):
            function = env.get(name)
            return isinstance(function, Node) and function.type == containers.FUNCTION
        case ast.Import() | ast.ImportFrom():
            return ast.unparse(tree) in _IMPLICIT_IMPORTS
        case ast.Delete(targets):
            return all(isinstance(target, ast.Name) for target in targets)
    return isinstance(
        tree, ast.FunctionDef | ast.Assert | ast.Raise | ast.With | ast.AnnAssign
    )


def lower_statement(
    lowerer: ExpressionLowerer, tree: ast.stmt, env: Environment, path_condition: Node
) -> Environment | None:
    """Return the environment after `tree`, or None if it always raises."""
    match tree:
        case ast.FunctionDef():
            local_functions.lower_definition(lowerer, tree, env)
        case ast.Assert():
            return checks.lower_assert(lowerer, tree, env)
        case ast.Raise():
            checks.lower_raise(lowerer, tree, env)
            return None
        case ast.If():
            return checks.lower_guard_clause(lowerer, tree, env)
        case ast.With():
            return _lower_with(lowerer, tree, env, path_condition)
        case ast.AnnAssign(target, _, value) if value:
            assignment = ast.copy_location(ast.Assign([target], value), tree)
            return lowerer.statements.lower_block([assignment], env, path_condition)
        case ast.Expr(ast.Call(function) as call):
            if ast.unparse(function) != "warnings.warn":
                lowerer.lower(call, env)
    return env


def _lower_with(
    lowerer: ExpressionLowerer, tree: ast.With, env: Environment, path_condition: Node
) -> Environment | None:
    stops_gradients = False
    for item in tree.items:
        manager = item.context_expr
        if ast.unparse(manager) in _NO_GRAD_MANAGERS and not item.optional_vars:
            stops_gradients = True
        elif item.optional_vars or not _is_autocast_disabled(manager):
            raise lowerer.make_error(
                manager,
                f"the context manager `{ast.unparse(manager)[:60]}` is not supported",
                "use `torch.no_grad()` or `torch.autocast(..., enabled=False)`",
            )
    if stops_gradients:
        return no_grad.lower_block(lowerer, tree, env, path_condition)
    return lowerer.statements.lower_block(tree.body, env, path_condition)


def _is_autocast_disabled(manager: ast.expr) -> bool:
    """Return whether `manager` turns autocast off, as every op already does."""
    return (
        isinstance(manager, ast.Call)
        and ast.unparse(manager.func) in _AUTOCAST_MANAGERS
        and "enabled=False" in map(ast.unparse, manager.keywords)
    )
