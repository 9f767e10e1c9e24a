"""Lowers a whole formula. Assignments and `if` statements become expressions."""

import ast
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from gradsmith.codegen.formula.frontend import (
    containers,
    local_functions,
    partial_bindings,
    python_statements,
)
from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
)
from gradsmith.codegen.formula.frontend.expressions import ExpressionVisitor
from gradsmith.codegen.formula.frontend.loops import aliasing, for_loops, mutation
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.conversions import convert, unify
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.diagnostics import SpecError, Text, make_error, suggest_name
from gradsmith.codegen.spec.model import Argument, Entry, Kernel, Op, Signature
from gradsmith.codegen.spec.signature_parser import NAME

MAX_FORMULA_CHARACTERS = 100_000


@lru_cache(maxsize=4096)
def parse_formula(text: Text) -> list[ast.stmt]:
    """Return the statements of `text`. Raise `SpecError` if it is not valid Python."""
    if len(text.value) > MAX_FORMULA_CHARACTERS:
        message = f"the formula is longer than {MAX_FORMULA_CHARACTERS} characters"
        raise make_error(text.location, message, "split it into helpers")
    try:
        return ast.parse(text.value.lstrip(" ")).body
    except SyntaxError as error:
        raise make_error(
            text.get_location(error.lineno or 1, max((error.offset or 1) - 1, 0)),
            f"cannot read the formula: {error.msg}",
            "formulas are Python; put several statements in a `|` block, one to a line",
        ) from None
    except (RecursionError, MemoryError, ValueError):
        message = "the formula is nested too deeply, or holds a null character"
        raise make_error(
            text.location, message, "split it into several assignments"
        ) from None


def find_bare_call(text: Text) -> ast.Call | None:
    """Return the call if `text` is a single call expression, and otherwise None."""
    match parse_formula(text):
        case [ast.Expr(ast.Call() as call)] if ast.unparse(call.func) != "unsupported":
            return call
    return None


@lru_cache(maxsize=4096)
def find_names(text: Text, usage: type[ast.expr_context]) -> frozenset[str]:
    """Return the names that `text` reads (`ast.Load`) or assigns (`ast.Store`)."""
    return frozenset(
        node.id for node in _list_name_nodes(text) if isinstance(node.ctx, usage)
    )


@lru_cache(maxsize=4096)
def _list_name_nodes(text: Text) -> list[ast.Name]:
    nodes = (node for tree in parse_formula(text) for node in ast.walk(tree))
    return [node for node in nodes if isinstance(node, ast.Name)]


def expand_composite(
    context: LoweringContext, op: Op, args: Sequence[Node]
) -> list[Node]:
    """Return the outputs of the formula of `op` on `args`."""
    text = op.composite or op.invoke
    if text is None:
        raise SpecError()
    names = [argument.name for argument in op.signature.inputs]
    env: Environment = dict(zip(names, args, strict=True))
    return lower_formula(context, op, text, env, op.signature.outputs)


def lower_formula(
    context: LoweringContext,
    entry: Entry,
    text: Text,
    env: Environment,
    outputs: Sequence[Argument],
    needs: Mapping[str, Node] | None = None,
) -> list[Node]:
    """Return the value of each of `outputs`. An unassigned optional output is None.

    Errors are reported to the catalog's diagnostics, and an empty `SpecError` is
    raised.
    """
    context.inlining_stack.append(entry)
    try:
        with context.catalog.diagnostics.collect_errors(entry.name):
            scope = context.catalog.get_defining_catalog(entry)
            formula = _StatementLowerer(
                ExpressionVisitor(context, scope, text, needs), entry
            )
            return formula.lower_outputs(env, outputs, is_invoke=text is entry.invoke)
        raise SpecError()
    finally:
        context.inlining_stack.pop()


def _has_tensors(value: Node | SpecError) -> bool:
    return isinstance(value, Node) and value.type.contains_tensors


class _StatementLowerer:
    def __init__(self, expressions: ExpressionVisitor, entry: Entry) -> None:
        self.expressions = expressions
        self.entry = entry
        self.text = expressions.text
        self.errors: list[tuple[Node, str]] = []
        self.has_failed = False
        expressions.statements = self

    def lower_function_body(self, body: list[ast.stmt], env: Environment) -> Node:
        """Return the result of a local function, whose variables start as `env`."""
        callee = _StatementLowerer(self.expressions.make_callee(), self.entry)
        callee.errors = self.errors
        final_env = callee.lower_block(body, env, self.expressions.get_path_condition())
        if callee.has_failed:
            raise SpecError()
        # A returned closure reads the final variables, and not those of the last branch.
        callee.expressions.variables = final_env or env
        return local_functions.get_result(self.expressions, final_env)

    def lower_outputs(
        self, env: Environment, outputs: Sequence[Argument], is_invoke: bool
    ) -> list[Node]:
        absent_outputs = {
            o.name: builder.make_const(None, o.type)
            for o in outputs
            if o.type.is_optional
        }
        env = {**absent_outputs, **env}
        statements = local_functions.assign_outputs(
            self.expressions, parse_formula(self.text), self.entry, outputs
        )
        if call := find_bare_call(self.text):
            if not is_invoke:
                raise self.make_unassigned_error(outputs[0].name)
            targets: list[ast.expr] = [ast.Name(output.name) for output in outputs]
            target = targets[0] if len(targets) == 1 else ast.Tuple(targets)
            value = self.lower_foreign_call(
                call, env, outputs
            ) or self.lower_expression(call, env)
            self.assign(ast.copy_location(target, call), value, env)
            statements = []
        final_env = self.lower_block(statements, env, builder.TRUE)
        if self.has_failed:
            raise SpecError()
        aliasing.check_aliasing(
            self.expressions,
            parse_formula(self.text),
            [name for name, value in env.items() if _has_tensors(value)],
            [output.name for output in outputs],
        )
        return [self.get_output(output, final_env) for output in outputs]

    def lower_foreign_call(
        self, call: ast.Call, env: Environment, outputs: Sequence[Argument]
    ) -> Node | None:
        """Lower an `invoke` of an operator that no spec describes.

        Return None for other calls.
        """
        match ast.unparse(call.func).removeprefix("torch.ops.").split("."):
            case [namespace, name, *overload] if namespace not in (
                "aten",
                "torch",
                "F",
                *env,
            ):
                kernel = Kernel(
                    namespace,
                    name,
                    ".".join(overload).removesuffix("default"),
                )
            case _:
                return None
        if call.keywords or not re.fullmatch(rf"{NAME}(\.{NAME}){{1,2}}", str(kernel)):
            fix = "write `namespace.op(a, b)`, or describe it in an `op` entry"
            raise self.expressions.make_error(
                call, "cannot read this call of a kernel", fix
            )
        args = tuple(self.lower_expression(arg, env) for arg in call.args)
        inputs = tuple(Argument(f"arg{i}", arg.type) for i, arg in enumerate(args))
        results = tuple(
            Argument(o.name, types.TENSORS if o.type.required.is_list else o.type)
            for o in outputs
        )
        op = Op(
            name=str(kernel),
            location=self.expressions.get_location(call),
            digest="",
            signature=Signature(inputs, results),
            kernel=kernel,
            traits=frozenset(["foreign"]),
        )
        return intern(OpKind.CALL, op.signature.result_type, args, op)

    def make_unassigned_error(self, name: str) -> SpecError:
        assigned = find_names(self.text, ast.Store)
        suggestion = suggest_name(name, assigned, "").replace(
            "did you mean", "should it replace"
        )
        fix = suggestion or f"assign it: `{name} = ...`"
        return make_error(
            self.text.location, f"the formula never assigns `{name}`", fix
        )

    def get_output(self, output: Argument, env: Environment | None) -> Node:
        value = (
            builder.make_fail(self.errors[-1][1] if self.errors else "it always raises")
            if env is None
            else env.get(output.name)
        )
        if value is None:
            raise self.make_unassigned_error(output.name)
        if isinstance(value, partial_bindings.PartialBinding):
            value = partial_bindings.read(self.expressions, output.name, value) or value
        if isinstance(value, SpecError):
            raise value
        converted = convert(value, output.type)
        if converted is None:
            raise make_error(
                self.text.find(f"{output.name} ="),
                f"`{output.name}` must be {output.type.required}, got {value.type}",
                "assign it a value of that type on every path",
            )
        for condition, message in reversed(self.errors):
            converted = builder.make_if(
                condition, builder.make_fail(message, output.type), converted
            )
        return converted

    def lower_block(
        self, statements: list[ast.stmt], env: Environment, path_condition: Node
    ) -> Environment | None:
        """Return the environment after `statements`, or None if they always raise."""
        current_env: Environment | None = dict(env)
        for statement in statements:
            if current_env is None:
                break
            with self.expressions.context.catalog.diagnostics.collect_errors(
                self.entry.name
            ):
                with self.expressions.enter_statement(current_env, path_condition):
                    current_env = self.lower_statement(
                        statement, current_env, path_condition
                    )
                continue
            self.has_failed = True
            assert current_env is not None
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    current_env[node.id] = SpecError()
        return current_env

    def lower_statement(
        self, tree: ast.stmt, env: Environment, path_condition: Node
    ) -> Environment | None:
        match tree:
            case _ if python_statements.can_lower(tree, env):
                return python_statements.lower_statement(
                    self.expressions, tree, env, path_condition
                )
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(
                targets
            ) == len(values) and not any(
                isinstance(item, ast.Starred) for item in (*targets, *values)
            ):
                lowered = [self.lower_expression(value, env) for value in values]
                for target, node in zip(targets, lowered, strict=True):
                    self.assign(target, node, env)
            case ast.Assign(targets, value):
                node = self.lower_expression(value, env)
                for target in targets:
                    self.assign(target, node, env)
            case ast.AugAssign():
                mutation.lower_augmented_assignment(self.expressions, tree, env)
            case ast.For():
                formula = parse_formula(self.text)
                return for_loops.lower_for(
                    self.expressions, tree, env, path_condition, formula
                )
            case ast.While():
                raise self.expressions.make_error(
                    tree,
                    "`while` is not part of the formula language",
                    "write `for step in range(max_steps)`, and keep converged values with `where`",
                )
            case ast.Expr(value) if mutation.is_list_method_call(value):
                mutation.lower_list_method(self.expressions, value, env)
            case ast.If():
                return self.lower_if(tree, env, path_condition)
            case ast.Expr(value):
                node = self.lower_expression(value, env)
                if node.kind is not OpKind.FAIL:
                    fix = "assign it to a name; ops never change their arguments"
                    raise self.expressions.make_error(
                        tree, "this value is not used", fix
                    )
                self.errors.append((path_condition, node.attr))
                return None
            case ast.Pass():
                pass
            case _:
                raise self.expressions.make_syntax_error(tree)
        return env

    def lower_expression(self, tree: ast.expr, env: Environment) -> Node:
        return self.expressions.lower(tree, env)

    def record_name(self, value: Node, name: str) -> None:
        """Keep `name` for the variable of `value` in generated code, if it has none."""
        context = self.expressions.context
        # The `out` or `x_grad` of an inlined formula would be misleading in its caller.
        is_inlined = len(context.inlining_stack) > 1 or context.rule_depth
        is_result = name == "out" or name.endswith("_grad")
        if name != "_" and not (is_inlined and is_result):
            context.names.setdefault(value, name)

    def assign(self, target: ast.expr, value: Node, env: Environment) -> None:
        if isinstance(target, ast.Name):
            env[target.id] = value
            self.record_name(value, target.id)
            return
        if isinstance(target, ast.Subscript):
            mutation.assign_subscript(self.expressions, target, value, env)
            return
        if not isinstance(target, ast.Tuple | ast.List):
            raise self.expressions.make_syntax_error(target)
        for element_target, element in containers.unpack(
            self.expressions, target, value
        ):
            self.assign(element_target, element, env)

    def lower_if(
        self, tree: ast.If, env: Environment, path_condition: Node
    ) -> Environment | None:
        condition, true_env, false_env = self.expressions.lower_condition(
            tree.test, env
        )
        then = otherwise = None
        if condition is not builder.FALSE:
            then = self.lower_block(
                tree.body, true_env, builder.make_and(path_condition, condition)
            )
        if condition is not builder.TRUE:
            else_condition = builder.make_and(
                path_condition, builder.make_not(condition)
            )
            otherwise = self.lower_block(tree.orelse, false_env, else_condition)
        if then is None or otherwise is None:
            return otherwise if then is None else then
        merged_env = dict(env)
        for name in {**then, **otherwise}:
            first, second = then.get(name), otherwise.get(name)
            if first is not true_env.get(name) or second is not false_env.get(name):
                merged_env[name] = self.merge_branches(
                    tree, name, condition, first, second
                )
        return merged_env

    def merge_branches(
        self,
        tree: ast.If,
        name: str,
        condition: Node,
        first: Node | SpecError | None,
        second: Node | SpecError | None,
    ) -> Node | SpecError:
        """Return the value of `name` after an `if`, or the error that reading it raises."""
        if not isinstance(first, Node) or not isinstance(second, Node):
            message = f"`{name}` is assigned in only one branch"
            error = self.expressions.make_error(tree, message, "assign it in both")
            return partial_bindings.merge(condition, first, second, error)
        unified = unify(first, second)
        if unified is None:
            message = (
                f"`{name}` is {first.type} in one branch and {second.type} in the other"
            )
            return self.expressions.make_error(tree, message, "give it one type")
        value = builder.make_if(condition, *unified)
        self.record_name(value, name)
        return value
