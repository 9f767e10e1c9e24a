"""Path conditions: the guards under which statements run."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from operator import or_

from gradsmith.codegen.formula.ir import builder, predicates
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind

#: A conjunction of (condition, truth value) literals, evaluated from left to right.
type Path = tuple[tuple[Node, bool], ...]
#: A disjunction of paths.
type Guard = tuple[Path, ...]
ALWAYS: Guard = ((),)
#: A value whose guard exceeds these limits is evaluated lazily.
_MAX_TESTS, _MAX_CONDITIONS = 96, 16
_MAX_PATHS = 64
_MAX_CONJUNCTION_DEPTH = 6


def list_conditions(guard: Iterable[Path]) -> list[Node]:
    return [condition for path in guard for condition, _ in path]


def is_large(guard: Guard) -> bool:
    if sum(map(len, guard)) <= _MAX_CONDITIONS:
        return False
    tests = list_conditions(guard)
    return len(tests) > _MAX_TESTS or len(set(tests)) > _MAX_CONDITIONS


@lru_cache(maxsize=4096)
def extend_guard(
    guard: Guard,
    condition: Node,
    truth: bool,
    available: frozenset[Node] = frozenset(),
    depth: int = 0,
) -> Guard:
    """Return the conjunction of `guard` and `condition == truth`.

    A `condition` that is itself a short conjunction is split into literals, unless it is
    in `available`: an enclosing block has its value, but maybe not those of its operands.
    """
    if condition.kind is OpKind.NOT:
        return extend_guard(guard, condition.args[0], not truth, available, depth)
    if condition.kind is OpKind.CONST:
        return guard if condition.attr == truth else ()
    if (
        condition.kind is OpKind.IF
        and depth < _MAX_CONJUNCTION_DEPTH
        and condition not in available
    ):
        first, then, otherwise = condition.args
        if (otherwise is builder.FALSE) if truth else (then is builder.TRUE):
            guard = extend_guard(guard, first, truth, available, depth + 1)
            return extend_guard(
                guard, then if truth else otherwise, truth, available, depth + 1
            )
    return tuple(
        path if (condition, truth) in path else (*path, (condition, truth))
        for path in guard
        if (condition, not truth) not in path
    )


def simplify_guard(paths: Sequence[Path], assumption: Node = builder.TRUE) -> Guard:
    """Return a shorter guard that equals `paths` wherever `assumption` holds."""
    if () in paths or not paths:
        return ALWAYS if paths else ()
    if len(paths) == 1:
        return _minimize_guard(tuple(paths), assumption)
    remaining = list(dict.fromkeys(paths))
    shortest = min(remaining, key=len)
    remaining = [
        path
        for path in remaining
        if path == shortest or path[: len(shortest)] != shortest
    ]
    if len(remaining) > _MAX_PATHS:
        return tuple(remaining)
    return _minimize_guard(tuple(remaining), assumption)


@lru_cache(maxsize=4096)  # Adjacent values usually share a guard.
def _minimize_guard(paths: Guard, assumption: Node) -> Guard:
    remaining = list(paths)
    tables = predicates.TruthTables([assumption, *list_conditions(remaining)])
    if not tables.is_within_limit:
        return paths
    assumption_table = tables.get_table(assumption)
    false_table = assumption_table & ~reduce(
        or_, map(tables.get_conjunction_table, remaining)
    )

    def drop_redundant_literals(path: Path) -> Path:
        for index in reversed(range(len(path))):
            before, after = path[:index], path[index + 1 :]
            is_implied = (
                not assumption_table
                & tables.get_conjunction_table(before)
                & ~tables.get_table(*path[index])
            )
            is_removable = is_implied or all(
                predicates.is_always_evaluable(test) for test, _ in after
            )
            if is_removable and not false_table & tables.get_conjunction_table(
                before + after
            ):
                path = before + after
        return path

    remaining = list(dict.fromkeys(map(drop_redundant_literals, remaining)))
    for path in sorted(remaining, key=len, reverse=True):
        others = [
            tables.get_conjunction_table(other)
            for other in remaining
            if other is not path
        ]
        if others and not assumption_table & tables.get_conjunction_table(
            path
        ) & ~reduce(or_, others):
            remaining.remove(path)
    return tuple(remaining)
