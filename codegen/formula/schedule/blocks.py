"""The statements that the scheduler produces and the targets print."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.schedule.guards import ALWAYS, Guard, is_large

#: The label of the value that a loop body yields.
ELEMENT_LABEL = ""


@dataclass(frozen=True)
class Assign:
    """Assigns `node` to a variable. If `is_lazy`, the first use evaluates it."""

    node: Node
    is_lazy: bool = False


@dataclass(frozen=True)
class Yield:
    """Produces the result `label`. The target returns, binds or appends it."""

    label: str
    node: Node


@dataclass(frozen=True)
class RaiseStatement:
    """Raises `UnsupportedError` with `message`."""

    message: str


@dataclass(frozen=True)
class Release:
    """Clears the variables of the tensors `nodes`, which have no later use."""

    nodes: tuple[Node, ...]


@dataclass
class Branch:
    guard: Guard
    then: list[Statement]
    otherwise: list[Statement] = field(default_factory=list)


type Statement = Assign | Yield | RaiseStatement | Release | Branch


@dataclass
class Block:
    statements: list[Statement]
    #: The body of each loop in this block.
    bodies: dict[Node, Block]
    #: The nodes that enclosing blocks have already computed.
    available: frozenset[Node]
    #: The nodes that a `Release` of this block clears.
    released: frozenset[Node] = frozenset()


def needs_statements(loop: Node, body: Block) -> bool:
    """Return whether `loop` cannot be printed as a comprehension."""
    return loop.kind is OpKind.LOOP or len(body.statements) > 1


def nest_statements(
    guarded_statements: Sequence[tuple[Guard, Statement]],
) -> list[Statement]:
    """Group adjacent statements whose guards start with one literal into a `Branch`."""
    statements: list[Statement] = []
    start = 0
    while start < len(guarded_statements):
        guard, statement = guarded_statements[start]
        if guard == ALWAYS:
            statements.append(statement)
            start += 1
            continue
        literal = None if is_large(guard) else _find_common_first_literal(guard)
        inner: list[tuple[Guard, Statement]] = []
        for other_guard, other_statement in map(
            guarded_statements.__getitem__, range(start, len(guarded_statements))
        ):
            if literal is None and set(other_guard) == set(guard):
                inner.append((ALWAYS, other_statement))
            elif (
                literal is not None
                and _find_common_first_literal(other_guard) == literal
            ):
                inner.append((tuple(path[1:] for path in other_guard), other_statement))
            else:
                break
        start += len(inner)
        body = nest_statements(inner)
        previous = statements[-1] if statements else None
        if literal is None:
            statements.append(Branch(guard, body))
        elif (
            isinstance(previous, Branch)
            and not previous.otherwise
            and previous.guard == (((literal[0], not literal[1]),),)
        ):
            previous.otherwise = body
        else:
            statements.append(Branch(((literal,),), body))
    return statements


def _find_common_first_literal(guard: Guard) -> tuple[Node, bool] | None:
    literals = {path[0] if path else None for path in guard}
    return literals.pop() if len(literals) == 1 else None
