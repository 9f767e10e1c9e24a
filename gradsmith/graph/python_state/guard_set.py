"""Evaluates guards, which are Python expressions, on each call of a model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import compress, filterfalse
from operator import is_, ne
from typing import Any, NamedTuple

from gradsmith import internals
from gradsmith.errors import GuardError
from gradsmith.graph.ir.pytree import is_same_constant
from gradsmith.graph.python_state.accessors import (
    ABSENT,
    get_attribute,
)

#: Compiling costs as much as about a hundred interpreted checks, but a guard set that
#: passes this often is likely to serve a training loop.
_COMPILE_THRESHOLD = 3


class Guard(NamedTuple):
    """A Python expression. `{0}`, `{1}`... stand for `operands`, and `t` for the tensors."""

    template: str
    operands: tuple[Any, ...]
    #: Takes the tensors, and returns the error to raise if the guard fails.
    explain: Callable[[list[Any]], GuardError]
    #: Whether a failure rules out the built graphs even if the operators are the same.
    is_strict: bool = False
    #: A dict whose entries alone decide the result. Such a guard is skipped while the
    #: dict is unmodified.
    watched_dict: dict[Any, Any] | None = None


class Lookup(NamedTuple):
    """An expression that fetches a tensor from the state."""

    template: str
    operands: tuple[Any, ...]


def has_no_new_names(
    namespace: Any, before: Any, names: Collection[str] | None
) -> bool:
    """Whether `namespace` has gained none of `names`. None stands for all names."""
    new_names = namespace.keys() - before.keys()
    return not new_names if names is None else new_names.isdisjoint(names)


def has_same_attributes(
    attributes: dict[str, Any], expected: dict[str, Any], names: Collection[str]
) -> bool:
    return all(
        is_same_constant(attributes.get(name, ABSENT), expected.get(name, ABSENT))
        for name in attributes | expected
        if name in names
    )


_GUARD_GLOBALS = {
    "is_": is_,
    "is_same": is_same_constant,
    "get_attribute": get_attribute,
    "has_no_new_names": has_no_new_names,
    "has_same_attributes": has_same_attributes,
}


@cache
def _compile_template(template: str, operand_count: int) -> Callable[..., Any]:
    names = [f"c{index}" for index in range(operand_count)]
    source = f"lambda t, {', '.join(names)}: {template.format(*names)}"
    function: Callable[..., Any] = eval(source, dict(_GUARD_GLOBALS))
    return function


def _evaluate(expression: Guard | Lookup, tensors: list[Any]) -> Any:
    """Return None if a key is gone, or a value has a type that the expression rejects."""
    function = _compile_template(expression.template, len(expression.operands))
    try:
        return function(tensors, *expression.operands)
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
        return None


class _WatchedGuards:
    """Evaluates the guards of a dict only if it was modified since they last passed."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        groups: defaultdict[int, list[Guard]] = defaultdict(list)
        for guard in guards:
            groups[id(guard.watched_dict)].append(guard)
        self._groups = list(groups.values())
        self._dicts: list[Any] = [group[0].watched_dict for group in self._groups]
        self._passed_versions: list[Any] = [None] * len(self._dicts)
        #: `update` on an empty dict leaves its version unchanged.
        self._empty_dicts: list[Any] = []

    def check(self) -> bool:
        versions = list(map(internals.guards.get_dict_version, self._dicts))
        if any(map(dict.__len__, self._empty_dicts)):
            self._passed_versions = [None] * len(versions)
        elif versions == self._passed_versions:
            return True
        is_modified = map(ne, versions, self._passed_versions, strict=True)
        for group in compress(self._groups, is_modified):
            if not all(_evaluate(guard, []) for guard in group):
                return False
        self._empty_dicts = list(filterfalse(dict.__len__, self._dicts))
        self._passed_versions = versions
        return True


class GuardSet:
    """Interprets its guards at first, and then compiles them into one function."""

    def __init__(self, lookups: list[Lookup], guards: list[Guard]) -> None:
        self._lookups, self._guards = lookups, guards
        self._watched = _WatchedGuards(x for x in guards if x.watched_dict is not None)
        self._unwatched_guards = [x for x in guards if x.watched_dict is None]
        self._pass_count = 0
        #: Takes the leaves of the arguments. Returns the tensors of the state followed
        #: by those leaves, or None if a guard fails.
        self.check: Callable[[Sequence[Any]], list[Any] | None] = self._interpret

    def fetch_tensors(self, arguments: Sequence[Any]) -> list[Any]:
        return [*(_evaluate(lookup, []) for lookup in self._lookups), *arguments]

    def find_failures(self, tensors: list[Any]) -> Iterator[Guard]:
        return (guard for guard in self._guards if not _evaluate(guard, tensors))

    def _interpret(self, arguments: Sequence[Any]) -> list[Any] | None:
        tensors = self.fetch_tensors(arguments)
        if not (
            self._watched.check()
            and all(_evaluate(guard, tensors) for guard in self._unwatched_guards)
        ):
            return None
        self._pass_count += 1
        if self._pass_count >= _COMPILE_THRESHOLD:
            self.check = self._compile()
        return tensors

    def _compile(self) -> Callable[[Sequence[Any]], list[Any] | None]:
        """The model's keys and values are globals of the function, never its source."""
        namespace: dict[str, Any] = _GUARD_GLOBALS | {"watched": self._watched}
        names: dict[int, str] = {}

        def render(expression: Guard | Lookup) -> str:
            for operand in expression.operands:
                namespace[names.setdefault(id(operand), f"c{len(names)}")] = operand
            return expression.template.format(
                *(names[id(x)] for x in expression.operands)
            )

        lines = [
            "def check(arguments):",
            "  if not watched.check(): return None",
            "  try:",
            f"    t = [{''.join(render(lookup) + ', ' for lookup in self._lookups)}*arguments]",
            *(
                f"    if not ({render(guard)}): return None"
                for guard in self._unwatched_guards
            ),
            "  except (LookupError, AttributeError, TypeError, ValueError, RuntimeError): return None",
            "  return t",
        ]
        exec(compile("\n".join(lines), "<gradsmith guards>", "exec"), namespace)
        check: Callable[[Sequence[Any]], list[Any] | None] = namespace["check"]
        return check


def make_error(actual: str, expected: str) -> Callable[[list[Any]], GuardError]:
    return lambda tensors: GuardError(actual, expected)
