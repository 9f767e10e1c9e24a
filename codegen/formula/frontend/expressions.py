"""Type-checks Python expressions and lowers them to nodes, without executing them."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy

from gradsmith.codegen.formula.frontend import (
    builtins,
    calls,
    checks,
    containers,
    function_calls,
    lists,
    local_functions,
    no_grad,
    operators,
    partial_bindings,
    subscripts,
)
from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    StatementLowerer,
)
from gradsmith.codegen.formula.frontend.library import tensor_methods
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.conversions import convert, unify
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import (
    Location,
    SpecError,
    Text,
    format_name_list,
    make_error,
    suggest_name,
)
from gradsmith.codegen.spec.types import BOOL, INT, TENSOR, Type

_LITERAL_TYPES = {bool: BOOL, int: INT, float: types.FLOAT, str: types.STR}
#: PyTorch accepts these classes as dtypes.
_PYTHON_DTYPES = {"float": "float64", "int": "int64"}
_ALTERNATIVES: dict[type[ast.AST], str] = {
    ast.Import: "remove it; `torch`, `F` and `math` are always defined",
    ast.ImportFrom: "remove it, and qualify the name with `torch`, `F` or `math`",
    ast.Nonlocal: "return the new value from the function, and assign it",
    ast.Global: "pass the value as an argument of the op",
    ast.Try: "test the condition with `if`",
    ast.Match: "use `if` and `elif`",
    ast.NamedExpr: "assign the name in a statement of its own",
    ast.Starred: "pass the list itself",
}


class ExpressionVisitor:
    """The `ExpressionLowerer` for the formula `text`.

    `needs` maps each tensor input to the condition that its gradient is requested. It
    is None outside backward ops.
    """

    statements: StatementLowerer

    def __init__(
        self,
        context: LoweringContext,
        scope: Catalog,
        text: Text,
        needs: Mapping[str, Node] | None,
    ) -> None:
        self.context = context
        self.scope = scope
        self.text = text
        self.needs = needs
        self.variables: Environment = {}
        self.call_depth = 0
        self.values_before_no_grad: set[Node] | None = None
        #: The branch conditions before this index belong to the formula's callers.
        self.first_branch_index = len(context.branch_conditions)

    def make_callee(self) -> ExpressionVisitor:
        """Return the visitor for the body of a local function."""
        callee = copy(self)
        callee.call_depth += 1
        return callee

    def enter_statement(
        self, env: Environment, path_condition: Node
    ) -> AbstractContextManager[None]:
        self.variables = env
        return self.context.enter_branch(path_condition)

    def get_path_condition(self) -> Node:
        return self.context.get_path_condition(self.first_branch_index)

    def get_location(self, tree: ast.AST) -> Location:
        line, column = getattr(tree, "lineno", 1), getattr(tree, "col_offset", 0)
        if not self.text.value.isascii():  # `ast` counts bytes.
            column = len(
                self.text.value.splitlines()[line - 1]
                .encode()[:column]
                .decode(errors="ignore")
            )
        return self.text.get_location(line, column)

    def make_error(self, tree: ast.AST, message: str, fix: str) -> SpecError:
        return make_error(self.get_location(tree), message, fix)

    def lower(self, tree: ast.expr, env: Environment) -> Node:
        self.context.count_expression(self.text.location)
        method = getattr(self, f"_visit_{type(tree).__name__}", None)
        if method is None:
            raise self.make_syntax_error(tree)
        node: Node = method(tree, env)
        return no_grad.detach_computed_value(self, tree, node, env)

    def make_syntax_error(self, tree: ast.AST) -> SpecError:
        source = ast.unparse(tree).splitlines()[0][:60]
        default_fix = (
            "use assignments, `if`, arithmetic, calls, lists and comprehensions"
        )
        return self.make_error(
            tree,
            f"`{source}` is not part of the formula language",
            _ALTERNATIVES.get(type(tree), default_fix),
        )

    def lower_as(self, tree: ast.expr, env: Environment, type: Type) -> Node:
        node = self.lower(tree, env)
        converted = convert(node, type)
        if converted is None:
            raise self.make_type_error(tree, f"must be {type}", node)
        return converted

    def make_type_error(
        self, tree: ast.AST, requirement: str, *operands: Node
    ) -> SpecError:
        operand_types = " and ".join(str(operand.type) for operand in operands)
        fix = "check the types of the operands"
        if any(operand.type.is_optional for operand in operands):
            fix = "test a value that may be None with `is not None` before using it"
        return self.make_error(
            tree, f"`{ast.unparse(tree)[:60]}` {requirement}, got {operand_types}", fix
        )

    def call_aten(self, tree: ast.AST, name: str, *args: Node) -> Node:
        if name == "unbind" and self.values_before_no_grad is not None:
            # Unpacking or iterating over a tensor makes new views.
            args = (self.context.call_aten("detach", args[0]), *args[1:])
        return self.call_function(tree, f"aten.{name}", args, {})

    def call_function(
        self,
        tree: ast.AST,
        name: str,
        args: Sequence[Node],
        keywords: Mapping[str, Node],
    ) -> Node:
        return calls.lower_call(
            self.context, self.scope, name, args, keywords, self.get_location(tree)
        )

    def lower_condition(
        self, tree: ast.expr, env: Environment, tensor_default: bool | None = None
    ) -> tuple[Node, Environment, Environment]:
        """Return a boolean node, and `env` narrowed for its true and false branches.

        A check may test a tensor. It passes `tensor_default`, the value of such a test
        when the tensor has no elements, as under tracing.
        """
        if isinstance(tree, ast.UnaryOp) and isinstance(tree.op, ast.Not):
            default = None if tensor_default is None else not tensor_default
            node, true_env, false_env = self.lower_condition(tree.operand, env, default)
            return builder.make_not(node), false_env, true_env
        if isinstance(tree, ast.BoolOp):
            is_and = isinstance(tree.op, ast.And)
            node, current = (builder.TRUE if is_and else builder.FALSE), env
            for operand in tree.values:
                if node is (builder.FALSE if is_and else builder.TRUE):
                    break
                with self.context.enter_branch(
                    node if is_and else builder.make_not(node)
                ):
                    value, true_env, false_env = self.lower_condition(
                        operand, current, tensor_default
                    )
                node = (builder.make_and if is_and else builder.make_or)(node, value)
                current = true_env if is_and else false_env
            return (node, current, env) if is_and else (node, env, current)
        node = self.lower(tree, env)
        match tree:
            case ast.Compare(ast.Name(name), [ast.Is()], _):
                return node, env, _narrow_optional(env, name)
            case ast.Compare(ast.Name(name), [ast.IsNot()], _) | ast.Call(
                ast.Name("needs"), [ast.Name(name)]
            ):
                return node, _narrow_optional(env, name), env
            case ast.Call(ast.Name("isinstance"), [ast.Name(name), _]):
                return node, _narrow_optional(env, name), env
            case ast.Name(name) if node.type.is_optional:
                truth = self._test_truth(tree, node, tensor_default)
                return truth, _narrow_optional(env, name), env
        return self._test_truth(tree, node, tensor_default), env, env

    def _test_truth(
        self, tree: ast.expr, node: Node, tensor_default: bool | None = None
    ) -> Node:
        """Return `bool(node)`."""
        if node.type == BOOL:
            return node
        if node.type == types.NONE:
            return builder.FALSE
        if node.type.is_optional:
            truth = self._test_truth(tree, builder.unwrap(node), tensor_default)
            return builder.make_and(builder.make_is_present(node), truth)
        if node.type == TENSOR:
            if tensor_default is None:
                raise self.make_error(
                    tree,
                    "a formula cannot branch on the values of a tensor",
                    "use `where(condition, a, b)`, and `&`, `|` and `~` on masks",
                )
            default = builder.make_const(tensor_default, BOOL)
            return builder.make_node(OpKind.TRUTH_VALUE, BOOL, node, default)
        value = builder.make_length(node) if node.type.is_list else node
        zero = checks.make_string("") if node.type == types.STR else builder.make_int(0)
        if is_nonzero := builtins.lower_comparison(OpKind.NE, value, zero):
            return is_nonzero
        raise self.make_type_error(tree, "must be a condition", node)

    def _visit_Constant(self, tree: ast.Constant, env: Environment) -> Node:
        value = tree.value
        if value is None:
            return builder.make_const(None, types.NEVER)
        if not isinstance(value, bool | int | float | str):
            raise self.make_syntax_error(tree)
        if isinstance(value, int) and value >= 2**63:
            raise self.make_error(
                tree, "this integer needs more than 64 bits", "write a float"
            )
        return builder.make_const(value, _LITERAL_TYPES[type(value)])

    def _visit_Name(self, tree: ast.Name, env: Environment) -> Node:
        name = _PYTHON_DTYPES.get(tree.id, tree.id)
        value = env.get(tree.id) or builtins.CONSTANTS.get(name)
        if value is None:
            names = [
                name
                for name, binding in env.items()
                if isinstance(binding, SpecError) or not builder.is_none_const(binding)
            ]
            default_fix = f"the names here are {format_name_list(names)}"
            raise self.make_error(
                tree,
                f"`{tree.id}` is not defined",
                suggest_name(tree.id, names, default_fix),
            )
        if isinstance(value, partial_bindings.PartialBinding):
            value = partial_bindings.read(self, tree.id, value) or value
        if isinstance(value, SpecError):
            if value.diagnostics:
                raise self.make_error(
                    tree, value.diagnostics[0].message, value.diagnostics[0].fix
                )
            raise SpecError()
        return value

    def _visit_Attribute(self, tree: ast.Attribute, env: Environment) -> Node:
        name = function_calls.get_unqualified_name(tree, env)
        if name is not None:
            name = tensor_methods.DTYPE_ALIASES.get(name, name)
            if constant := builtins.CONSTANTS.get(
                name
            ) or builtins.MODULE_CONSTANTS.get(name):
                return constant
            if function_calls.is_function_name(tree, env):
                return local_functions.make_function_value(tree)
        value = self.lower(tree.value, env)
        if value.type == TENSOR:
            return tensor_methods.lower_attribute(self, tree, value)
        is_dtype_test = value.type == types.DTYPE and tree.attr.startswith("is_")
        if is_dtype_test and (result := builtins.call_builtin(tree.attr, [value])):
            return result
        if value.type.kind != "tuple":
            raise self.make_type_error(tree, "needs a Tensor", value)
        outputs = containers.get_result_names(value)
        if tree.attr not in outputs:
            fix = f"use one of {format_name_list(outputs)}" if outputs else "index it"
            raise self.make_error(tree, f"this call has no result `{tree.attr}`", fix)
        return builder.make_item(value, outputs.index(tree.attr))

    def _visit_Call(self, tree: ast.Call, env: Environment) -> Node:
        match function_calls.get_unqualified_name(tree.func, env), tree.args:
            case "needs", _:
                return self._lower_needs(tree)
            case "scan", _:
                return lists.lower_scan(self, tree, env)
            case "unsupported", [ast.Constant(str(message))]:
                return builder.make_fail(message)
            case "unsupported", _:
                fix = "pass the reason as a string in quotes"
                raise self.make_error(tree, "`unsupported` takes one string", fix)
        return function_calls.lower_call(self, tree, env)

    def call_builtin(
        self, name: str, args: Sequence[Node], keywords: Mapping[str, Node]
    ) -> Node | None:
        builtin = None if keywords else builtins.call_builtin(name, list(args))
        if builtin and builtin.kind is OpKind.ADD_ALL:
            builtin = self._guard_empty_sum(builtin)
        if builtin and self.context.should_widen:
            builtin = calls.widen_builtin(self.context, builtin)
        return builtin

    def _guard_empty_sum(self, total: Node) -> Node:
        """Return `total`, or an int64 zero for an empty list, as Python's `sum` does."""
        is_empty = builder.make_node(
            OpKind.EQ, BOOL, builder.make_length(total.args[0]), builder.make_int(0)
        )
        shape, dtype = builder.make_const((), types.INTS), builtins.CONSTANTS["int64"]
        zero = self.context.call_aten("zeros", shape, dtype=dtype)
        return builder.make_if(is_empty, zero, total)

    def _lower_needs(self, tree: ast.Call) -> Node:
        if self.needs is None:
            fix = "call it there, and pass its result to helpers"
            raise self.make_error(tree, "`needs` is only valid in a backward op", fix)
        match tree.args:
            case [ast.Name(name)] if name in self.needs:
                return self.needs[name]
        fix = f"name one of {', '.join(self.needs)}"
        raise self.make_error(
            tree, "`needs` takes a tensor input of the forward op", fix
        )

    def _visit_BoolOp(self, tree: ast.BoolOp, env: Environment) -> Node:
        """Lower `a and b` or `a or b`, whose value is one of its operands."""
        first, *rest = tree.values
        other = (
            ast.copy_location(ast.BoolOp(tree.op, rest), tree) if rest[1:] else rest[0]
        )
        condition, true_env, false_env = self.lower_condition(first, env)
        is_or = isinstance(tree.op, ast.Or)
        is_decided = condition if is_or else builder.make_not(condition)
        first_env, other_env = (true_env, false_env) if is_or else (false_env, true_env)
        if is_decided is builder.FALSE:
            return self.lower(other, other_env)
        first_value = self.lower(first, first_env)
        if is_or and first_value.type.is_optional:
            first_value = builder.unwrap(first_value)
        if is_decided is builder.TRUE:
            return first_value
        with self.context.enter_branch(builder.make_not(is_decided)):
            other_value = self.lower(other, dict(other_env))
        operand_types = {first_value.type, other_value.type}
        # Beside a bool, a value that is no number can only be meant as a condition.
        if operand_types == {BOOL} or (
            BOOL in operand_types and not operand_types <= {*types.NUMBERS}
        ):
            combine = builder.make_or if is_or else builder.make_and
            return combine(condition, self._test_truth(other, other_value))
        return self.select(tree, is_decided, first_value, other_value)

    def _visit_IfExp(self, tree: ast.IfExp, env: Environment) -> Node:
        condition, true_env, false_env = self.lower_condition(tree.test, env)
        if condition is builder.TRUE:
            return self.lower(tree.body, true_env)
        if condition is builder.FALSE:
            return self.lower(tree.orelse, false_env)
        # The copies keep an in-place method in a branch from writing to `env`.
        with self.context.enter_branch(condition):
            then = self.lower(tree.body, dict(true_env))
        with self.context.enter_branch(builder.make_not(condition)):
            otherwise = self.lower(tree.orelse, dict(false_env))
        return self.select(tree, condition, then, otherwise)

    def select(self, tree: ast.AST, condition: Node, *branches: Node) -> Node:
        unified = unify(*branches)
        if unified is None:
            raise self.make_type_error(tree, "needs branches of one type", *branches)
        return builder.make_if(condition, *unified)

    call_named_function = function_calls.call_named_function
    _visit_Lambda = local_functions.lower_lambda
    _visit_JoinedStr = checks.lower_f_string
    _visit_Dict = containers.lower_dict
    _visit_BinOp = operators.lower_binary
    _visit_UnaryOp = operators.lower_unary
    _visit_Compare = operators.lower_comparison
    _visit_List = _visit_Tuple = containers.lower_display
    _visit_ListComp = _visit_GeneratorExp = lists.lower_comprehension
    _visit_Subscript = subscripts.lower_subscript


def _narrow_optional(env: Environment, name: str) -> Environment:
    """Return `env` with the optional `name` known to be present."""
    value = env.get(name)
    return {**env, name: builder.unwrap(value)} if isinstance(value, Node) else env
