"""Lowers a `for` statement to one `LOOP` node.

Each variable that the body assigns becomes a state. The type of a state may differ from
that of its initial value, as in `loss = 0.0`, so the body is lowered again until the
types reach a fixed point.
"""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.frontend.loops import jumps, states
from gradsmith.codegen.formula.frontend.loops.iterables import Items, lower_items
from gradsmith.codegen.formula.frontend.loops.mutation import find_assigned_names
from gradsmith.codegen.formula.frontend.loops.step_outputs import build_loop
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.function import Result
from gradsmith.codegen.formula.ir.loops import Loop
from gradsmith.codegen.formula.ir.node import Node, make_variable
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.diagnostics import Diagnostic, DiagnosticEngine, SpecError
from gradsmith.codegen.spec.types import BOOL, INT, TENSOR

_MAX_ATTEMPTS = 12


def lower_for(
    lowerer: ExpressionLowerer,
    tree: ast.For,
    env: Environment,
    path_condition: Node,
    formula: Sequence[ast.stmt],
) -> Environment | None:
    """Return the environment after `tree`, a statement of `formula`."""
    statements = lowerer.statements
    items = lower_items(lowerer, tree.iter, env)
    before, body, after = jumps.remove_jumps(lowerer, tree)
    current = statements.lower_block(before, env, path_condition)
    assert current is not None
    if not items.is_heterogeneous:
        builder_ = _LoopBuilder(lowerer, tree, body, items, current, path_condition)
        current = builder_.lower_loop(_find_none_tests(formula, tree.end_lineno or 0))
    elif items.count.kind is not OpKind.CONST:
        message = (
            "a tuple of mixed types cannot be zipped with a list of variable length"
        )
        raise lowerer.make_error(tree.iter, message, "give the tuple's items one type")
    else:
        for position in range(items.count.attr):
            item = {jumps.get_item_name(tree): items.make_nth_item(make_int(position))}
            if current is not None:
                current = statements.lower_block(body, current | item, path_condition)
    if current is None:
        return None
    return statements.lower_block(after, current, path_condition)


def _find_none_tests(statements: Iterable[ast.stmt], after_line: int = 0) -> set[str]:
    """Return the names that `statements` compare with None after `after_line`."""
    return {
        node.left.id
        for statement in statements
        for node in ast.walk(statement)
        if isinstance(node, ast.Compare)
        and isinstance(node.left, ast.Name)
        and isinstance(node.ops[0], ast.Is | ast.IsNot)
        and node.lineno > after_line
    }


@dataclass
class _Attempt:
    """The body, lowered under one assumption about the types of the states."""

    #: The variables at the end of a step, or None if every step raises.
    env: Environment | None
    diagnostics: list[Diagnostic]
    has_failed: bool
    #: The condition and the message of each `unsupported` in the body.
    errors: list[tuple[Node, str]]
    effects: list[Result]


class _LoopBuilder:
    def __init__(
        self,
        lowerer: ExpressionLowerer,
        tree: ast.For,
        body: list[ast.stmt],
        items: Items,
        env: Environment,
        path_condition: Node,
    ) -> None:
        self.lowerer, self.context, self.tree = lowerer, lowerer.context, tree
        self.body, self.items, self.path_condition = body, items, path_condition
        self.index = make_variable(INT)
        self.item = items.make_item(self.index)
        self.has_steps = make_node(OpKind.NE, BOOL, items.count, make_int(0))
        self.names = find_assigned_names(body)
        #: The variables before the loop.
        self.env = dict(env)
        self.templates = {
            name: states.make_template(value)
            for name in self.names
            if isinstance(value := env.get(name), Node) and states.can_carry(value.type)
        }

    def lower_loop(self, none_tested_names: set[str]) -> Environment:
        """Return the variables after the loop. `none_tested_names` stay optional."""
        random_call_count = self.context.random_call_count
        for _ in range(_MAX_ATTEMPTS):
            attempt = self.lower_body()
            if not self.update_templates(attempt):
                break
        else:
            message = "the types of this loop's variables change in every step"
            raise self.lowerer.make_error(self.tree, message, "give each one type")
        if attempt.has_failed:
            raise SpecError(*attempt.diagnostics)
        if self.context.random_call_count != random_call_count:
            message = "a loop cannot draw random numbers"
            fix = "draw them all before the loop, and index them"
            raise self.lowerer.make_error(self.tree, message, fix)
        if self.context.effects is not None:
            self.context.effects += attempt.effects
        return self.build_results(attempt, none_tested_names)

    def get_initial_value(self, name: str) -> Node | None:
        value = self.env.get(name)
        return value if isinstance(value, Node) else None

    def is_initially_none(self, name: str) -> bool:
        value = self.get_initial_value(name)
        return value is None or builder.is_none_const(value)

    def lower_body(self) -> _Attempt:
        context, statements = self.context, self.lowerer.statements
        env = {**self.env, jumps.get_item_name(self.tree): self.item}
        none_tested_names = _find_none_tests(self.body)
        for name, template in self.templates.items():
            is_typed = template.kind is OpKind.VARIABLE
            is_present = self.is_initially_none(name) and name not in none_tested_names
            env[name] = (
                builder.unwrap(template) if is_typed and is_present else template
            )
            for variable in states.match_template(template, None):
                context.names[variable] = name.rstrip("0123456789:") or "item"
        outer = context.catalog.diagnostics, statements.errors, statements.has_failed
        diagnostics = context.catalog.diagnostics = DiagnosticEngine()
        statements.errors, statements.has_failed = [], False
        try:
            with (
                context.collect_effects(context.effects is not None) as effects,
                context.enter_branch(self.has_steps),
                context.enter_loop(),
            ):
                final_env = statements.lower_block(self.body, env, builder.TRUE)
            return _Attempt(
                final_env,
                diagnostics.get_all(),
                statements.has_failed,
                statements.errors,
                effects,
            )
        finally:
            context.catalog.diagnostics, statements.errors, statements.has_failed = (
                outer
            )

    def update_templates(self, attempt: _Attempt) -> bool:
        """Widen the templates to the values after a step. Return whether one changed."""
        previous, final_env = dict(self.templates), attempt.env or {}
        for name, template in previous.items():
            if not isinstance(value := final_env.get(name), Node):
                continue
            if widened := states.widen_template(template, value):
                self.templates[name] = widened
                continue
            del self.templates[name]
            message = (
                f"`{name}` is {template.type} before a step and {value.type} after it"
            )
            self.env[name] = self.lowerer.make_error(
                self.tree, message, "give it one type"
            )
        if self.templates == previous and attempt.has_failed:
            self.assume_tensors(final_env)
        return self.templates != previous

    def assume_tensors(self, final_env: Environment) -> None:
        """Make tensors of the states whose initial types may have caused an error."""
        previous = dict(self.templates)
        branches = [node for node in ast.walk(self.tree) if isinstance(node, ast.If)]
        for name in find_assigned_names(branches):
            if name not in self.env and name not in self.templates:
                self.templates[name] = make_variable(types.make_optional(TENSOR))
        for includes_numbers in (False, True):
            for name, template in previous.items():
                is_invalid = isinstance(final_env.get(name), SpecError)
                self.templates[name] = states.assume_tensors(
                    template, includes_numbers and is_invalid
                )
            if self.templates != previous:
                return

    def build_results(
        self, attempt: _Attempt, none_tested_names: set[str]
    ) -> Environment:
        final_env = self.templates if attempt.env is None else attempt.env
        results: Environment = dict(self.env)
        templates: dict[str, Node] = {}
        initial_values: dict[Node, Node | None] = {}
        next_values: dict[Node, Node | None] = {}
        for name in self.names:
            value = final_env.get(name)
            if not isinstance(value, Node) or not states.can_carry(value.type):
                results.pop(name, None)
                results |= {name: value} if isinstance(value, SpecError) else {}
                if name in self.templates:
                    value = self.templates[name]
                    self.check_unused(value, attempt, results.get(name))
                continue
            template = self.templates.get(name) or _make_optional_template(value)
            initial = self.get_initial_value(name) if name in self.templates else None
            templates[name] = template
            initial_values |= states.match_template(template, initial)
            next_values |= states.match_template(template, value)
        loop = self.make_loop(initial_values, next_values, attempt)
        final_values, failures = build_loop(self.context, loop)
        self.report_errors(attempt.errors, failures)
        finals = dict(zip(loop.states, final_values, strict=True))
        for name, template in templates.items():
            for variable in states.match_template(template, None):
                self.context.names.setdefault(variable, name)
                if variable.type.is_list:
                    self.context.names.setdefault(finals[variable], name)
                if variable.type.is_optional and name not in none_tested_names:
                    finals[variable] = self.unwrap_result(name, loop, variable, finals)
            results[name] = states.fill_template(template, finals)
        return results

    def check_unused(
        self, template: Node, attempt: _Attempt, error: Node | SpecError | None
    ) -> None:
        """Raise `error`, the value of a state after a step, if a step reads the state."""
        values = [v for v in (attempt.env or {}).values() if isinstance(v, Node)]
        values += [condition for condition, _ in attempt.errors]
        if any(template.free_variables & value.free_variables for value in values):
            message = "a variable that a later step reads cannot hold a function"
            raise (
                error
                if isinstance(error, SpecError)
                else self.lowerer.make_error(self.tree, message, "rename the function")
            )

    def make_loop(
        self,
        initial_values: dict[Node, Node | None],
        next_values: dict[Node, Node | None],
        attempt: _Attempt,
    ) -> Loop:
        def convert_state(variable: Node, value: Node | None) -> Node:
            if value is None:
                return builder.make_const(None, variable.type)
            next_value = next_values[variable] or variable
            references = [
                reference
                for state in initial_values
                if state is variable or state in next_value.free_variables
                for reference in (next_values[state], initial_values[state])
                if reference
            ]
            converted = states.convert_state(value, variable.type, references)
            if converted is None:
                name = self.context.names.get(variable, "a variable")
                message = f"`{name}` is {value.type} and {variable.type} in this loop"
                raise self.lowerer.make_error(self.tree, message, "give it one type")
            return converted

        return Loop(
            self.index,
            self.items.count,
            tuple(initial_values),
            tuple(convert_state(*pair) for pair in initial_values.items()),
            tuple(convert_state(*pair) for pair in next_values.items()),
            tuple(condition for condition, _ in attempt.errors),
            self.items.is_reversed,
        )

    def report_errors(
        self, errors: Sequence[tuple[Node, str]], failures: Sequence[Node]
    ) -> None:
        """Raise each of `errors` after the loop, if its list of `failures` has a true."""
        for (_, message), step_failures in zip(errors, failures, strict=True):
            failure = make_node(OpKind.ANY, BOOL, step_failures)
            condition = builder.make_and(self.path_condition, failure)
            self.lowerer.statements.errors.append((condition, message))

    def unwrap_result(
        self, name: str, loop: Loop, state: Node, finals: dict[Node, Node]
    ) -> Node:
        """Return the final value of the optional `state`, present if a step assigns it."""
        index, value = loop.states.index(state), finals[state]
        initial_value, next_value = loop.initial_values[index], loop.next_values[index]
        if builder.make_is_none(next_value) is builder.FALSE and not _may_keep(
            builder.unwrap(next_value), builder.unwrap(state)
        ):
            is_absent = builder.make_and(
                builder.make_not(self.has_steps), builder.make_is_none(initial_value)
            )
        elif builder.is_none_const(initial_value):
            is_absent = builder.make_is_none(value)
        else:
            return value
        message = f"`{name}` has no value, because no step of the loop assigned it"
        failure = builder.make_fail(message, value.type.inner)
        return builder.make_if(is_absent, failure, builder.unwrap(value))


def _may_keep(value: Node, previous: Node) -> bool:
    """Return whether `value` is `previous` on some path."""
    is_selection = value.kind is OpKind.IF
    return value is previous or (
        is_selection and any(_may_keep(branch, previous) for branch in value.args[1:])
    )


def _make_optional_template(value: Node) -> Node:
    """Return the template of a variable that is undefined before the loop."""
    template = states.make_template(value)
    variables = {
        variable: make_variable(types.make_optional(variable.type))
        for variable in states.match_template(template, None)
    }
    return states.fill_template(template, variables)
