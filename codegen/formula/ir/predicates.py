"""Decides equivalence and implication of conditions with truth tables."""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache

from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind

_MAX_ATOMS = 12
_MAX_EXPANDED_CONDITIONS = 40


def _get_boolean_operands(condition: Node) -> Sequence[Node]:
    return condition.args if condition.kind in (OpKind.IF, OpKind.NOT) else ()


def find_atoms(conditions: Iterable[Node]) -> list[Node]:
    """Return the atomic tests in `conditions`, in evaluation order."""
    subconditions = walk(conditions, _get_boolean_operands)
    return [
        node
        for node in subconditions
        if not _get_boolean_operands(node) and node.kind is not OpKind.CONST
    ]


def is_always_evaluable(condition: Node) -> bool:
    """Return whether `condition` can be evaluated under any path condition.

    A more complex condition may be assigned to a variable under a guard.
    """
    operands = (
        arg.args[0] if arg.kind is OpKind.TO_FLOAT else arg for arg in condition.args
    )
    is_simple = condition.kind in (
        OpKind.NEEDS,
        OpKind.READ,
        OpKind.IS_NONE,
        OpKind.EQ,
        OpKind.NE,
    )
    return is_simple and all(
        operand.kind in (OpKind.CONST, OpKind.READ) for operand in operands
    )


def _select_variables(conditions: Iterable[Node]) -> list[Node]:
    """Return the variables of a truth table for `conditions`.

    These are the atoms or, if there are more than `_MAX_ATOMS`, larger subconditions
    treated as opaque.
    """
    variables = dict.fromkeys(
        node for node in conditions if node.kind is not OpKind.CONST
    )
    pending = deque(node for node in variables if _get_boolean_operands(node))
    selected, expanded = list(variables), set[Node]()
    while (
        pending
        and len(expanded) < _MAX_EXPANDED_CONDITIONS
        and len(variables) < 2 * _MAX_ATOMS
    ):
        compound = pending.popleft()
        expanded.add(compound)
        del variables[compound]
        for node in compound.args:
            if (
                node not in variables
                and node not in expanded
                and node.kind is not OpKind.CONST
            ):
                variables[node] = None
                pending += [node] if _get_boolean_operands(node) else []
        if len(variables) <= _MAX_ATOMS:
            selected = list(variables)
    return selected


@cache
def _make_variable_tables(count: int) -> tuple[int, ...]:
    """Return the truth table of each of `count` variables."""
    if count == 0:
        return ()
    half = 2 ** (count - 1)
    return (
        *(table | table << half for table in _make_variable_tables(count - 1)),
        (1 << half) - 1,
    )


class TruthTables:
    """Truth tables as integers, with one bit for each assignment of the variables."""

    def __init__(self, conditions: Iterable[Node]) -> None:
        variables = self.variables = _select_variables(conditions)
        self.is_within_limit = len(variables) <= _MAX_ATOMS
        self.always = (1 << 2 ** len(variables)) - 1 if self.is_within_limit else 0
        columns = _make_variable_tables(len(variables)) if self.is_within_limit else ()
        self._tables = dict(zip(variables, columns, strict=False))

    def list_subconditions(self, condition: Node) -> list[Node]:
        """Return the subconditions of `condition` that have a table, in postorder."""
        return walk(
            _get_boolean_operands(condition),
            lambda node: () if node in self.variables else _get_boolean_operands(node),
        )

    def get_table(self, condition: Node, truth: bool = True) -> int:
        """Return the assignments under which `condition` equals `truth`."""
        if condition not in self._tables:
            if condition.kind is OpKind.CONST:
                table = self.always if condition.attr else 0
            elif condition.kind is OpKind.NOT:
                table = self.get_table(condition.args[0], False)
            else:
                test, then, otherwise = map(self.get_table, condition.args)
                table = test & then | ~test & otherwise
            self._tables[condition] = table
        return self._tables[condition] ^ (0 if truth else self.always)

    def get_conjunction_table(self, literals: Iterable[tuple[Node, bool]]) -> int:
        """Return the assignments that satisfy every (condition, truth) pair."""
        table = self.always
        for literal in literals:
            table &= self.get_table(*literal)
        return table


def is_equivalent(first: Node, second: Node) -> bool:
    tables = TruthTables([first, second])
    return tables.get_table(first) == tables.get_table(second)
