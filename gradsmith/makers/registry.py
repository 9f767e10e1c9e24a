"""Maps operator names to their generated makers and composites."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradsmith.makers.base import GradMaker


@dataclass(frozen=True)
class OpRule:
    """The generated code of one operator.

    If `maker` is set, it computes the gradient. If only `composite` is set, the gradient
    is that of the composite. If neither is set, `differentiable` distinguishes an op that
    has no gradient (False) from one whose rule is missing (True).
    """

    #: The dispatcher's name, as `OpOverload.name()` returns it: "aten::sum.dim_IntList".
    op: str
    #: The name of the spec file.
    source: str
    #: The name of the module that was generated from `source`.
    package: str
    maker: type[GradMaker] | None = None
    #: The op's decomposition. It takes every argument by position, in schema order.
    composite: Callable[..., Any] | None = None
    differentiable: bool = True


_rules: dict[str, OpRule] = {}


def register(*rules: OpRule) -> None:
    """Register `rules`. A user's rule overrides a built-in one, in either import order."""
    for rule in rules:
        if rule.op not in _rules or not rule.package.startswith("gradsmith."):
            _rules[rule.op] = rule


def find_rule(op: str) -> OpRule | None:
    """Return the rule for the dispatcher name `op`, or None if none is registered."""
    return _rules.get(op)


def get_all_rules() -> list[OpRule]:
    return list(_rules.values())
