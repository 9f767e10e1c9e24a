"""Rewrites `break` and `continue` as `if` statements."""

import ast
from collections.abc import Sequence

from gradsmith.codegen.formula.frontend.environment import ExpressionLowerer


def remove_jumps(
    lowerer: ExpressionLowerer, loop: ast.For
) -> tuple[list[ast.stmt], list[ast.stmt], list[ast.stmt]]:
    """Return the statements before, inside and after `loop`, without jumps.

    The statements inside start by assigning the variable `get_item_name(loop)` to the
    loop's target. After a `break`, the remaining steps do nothing.
    """

    def locate[T: ast.AST](tree: T) -> T:
        return ast.fix_missing_locations(ast.copy_location(tree, loop))

    def assign_flag(value: bool) -> ast.stmt:
        return locate(ast.Assign([ast.Name(flag, ast.Store())], ast.Constant(value)))

    def guard(statements: list[ast.stmt]) -> ast.stmt:
        return locate(ast.If(ast.Name(flag, ast.Load()), statements, []))

    def rewrite(statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        for index, statement in enumerate(statements):
            if not (jumps := _find_jumps(statement)):
                continue
            lowerer.context.count_expression(lowerer.get_location(statement))
            head, rest = statements[:index], statements[index + 1 :]
            match statement:
                case ast.Continue():
                    return [*head]
                case ast.Break():
                    return [*head, assign_flag(False)]
                case ast.If(test, body, orelse):
                    branch = ast.If(
                        test, rewrite([*body, *rest]), rewrite([*orelse, *rest])
                    )
                    return [*head, ast.copy_location(branch, statement)]
            message = "`break` and `continue` cannot leave a `with` block"
            raise lowerer.make_error(jumps[0], message, "move it out of the block")
        return [*statements]

    flag = f"is running {get_item_name(loop)}"
    item = ast.Name(get_item_name(loop), ast.Load())
    body = [locate(ast.Assign([loop.target], item)), *rewrite(loop.body)]
    jumps = [jump for statement in loop.body for jump in _find_jumps(statement)]
    if not any(isinstance(jump, ast.Break) for jump in jumps):
        return [], body, loop.orelse
    return (
        [assign_flag(True)],
        [guard(body)],
        [guard(loop.orelse)] if loop.orelse else [],
    )


def get_item_name(loop: ast.For) -> str:
    """Return a variable name that a formula cannot spell."""
    return f"{loop.lineno}:{loop.col_offset}"


def _find_jumps(tree: ast.stmt) -> list[ast.stmt]:
    """Return the `break` and `continue` statements that leave `tree`."""
    if isinstance(tree, ast.Break | ast.Continue):
        return [tree]
    if not isinstance(tree, ast.If | ast.With):
        return []
    children = (*tree.body, *getattr(tree, "orelse", ()))
    return [jump for child in children for jump in _find_jumps(child)]
