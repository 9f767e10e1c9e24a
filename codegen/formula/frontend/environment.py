"""The names in scope in a formula, and the interface that lowers expressions in them."""

import ast
from collections.abc import Mapping, Sequence
from typing import Protocol

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import Location, SpecError
from gradsmith.codegen.spec.types import Type

#: Maps each name to its value, or to the error that reading the name raises.
type Environment = dict[str, Node | SpecError]


class StatementLowerer(Protocol):
    """What the lowering of one syntactic form needs to lower nested statements."""

    #: The conditions under which the formula raises `UnsupportedError`, and the messages.
    errors: list[tuple[Node, str]]
    #: Whether a statement had an error, which the catalog's diagnostics hold.
    has_failed: bool

    def lower_block(
        self, statements: list[ast.stmt], env: Environment, path_condition: Node
    ) -> Environment | None:
        """Return the environment after `statements`, or None if they always raise."""

    def lower_function_body(self, body: list[ast.stmt], env: Environment) -> Node:
        """Return the result of a local function, whose variables start as `env`."""

    def assign(self, target: ast.expr, value: Node, env: Environment) -> None:
        """Bind `target` to `value` in `env`."""


class ExpressionLowerer(Protocol):
    """What the lowering of one syntactic form needs to lower its subexpressions."""

    context: LoweringContext
    #: The catalog in which the formula's function names are resolved.
    scope: Catalog
    statements: StatementLowerer
    #: The variables of the current statement, without those of its comprehensions.
    variables: Environment
    #: The number of calls of local functions around the current statement.
    call_depth: int
    #: Inside `no_grad`, the values that were bound before it. Otherwise None.
    values_before_no_grad: set[Node] | None

    def get_path_condition(self) -> Node:
        """Return the condition under which this formula reaches the current expression."""

    def select(self, tree: ast.AST, condition: Node, *branches: Node) -> Node:
        """Return the first of two `branches` if `condition` holds, else the second."""

    def call_function(
        self,
        tree: ast.AST,
        name: str,
        args: Sequence[Node],
        keywords: Mapping[str, Node],
    ) -> Node:
        """Call the op or helper `name` of the specs."""

    def lower(self, tree: ast.expr, env: Environment) -> Node:
        """Return the node for `tree`. Raise `SpecError` if `tree` is invalid."""

    def lower_as(self, tree: ast.expr, env: Environment, type: Type) -> Node:
        """Lower `tree` and convert it to `type`. Raise `SpecError` on a mismatch."""

    def lower_condition(
        self, tree: ast.expr, env: Environment, tensor_default: bool | None = None
    ) -> tuple[Node, Environment, Environment]:
        """Return a boolean node, and `env` narrowed for its true and false branches."""

    def call_named_function(
        self,
        tree: ast.Call,
        args: list[Node],
        keywords: dict[str, Node],
        env: Environment,
    ) -> Node:
        """Call the function of a module, or the built-in, that `tree.func` names."""

    def call_aten(self, tree: ast.AST, name: str, *args: Node) -> Node:
        """Call the ATen op `name`, reporting errors at `tree`."""

    def call_builtin(
        self, name: str, args: Sequence[Node], keywords: Mapping[str, Node]
    ) -> Node | None:
        """Call the built-in `name`. Return None if it does not take the arguments."""

    def get_location(self, tree: ast.AST) -> Location:
        """Return the location of `tree` in the spec file."""

    def make_error(self, tree: ast.AST, message: str, fix: str) -> SpecError:
        """Return an error located at `tree`."""

    def make_syntax_error(self, tree: ast.AST) -> SpecError:
        """Return the error for Python syntax that formulas do not support."""

    def make_type_error(
        self, tree: ast.AST, requirement: str, *operands: Node
    ) -> SpecError:
        """Return an error that states `requirement` and the types of `operands`."""
