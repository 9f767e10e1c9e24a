"""What the driver requires of a target, and the values that it exchanges with one."""

import keyword
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from gradsmith.codegen.driver.formatting import Snippet
from gradsmith.codegen.driver.rendering import render_template
from gradsmith.codegen.formula.ir.function import LoweredOp
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import Source
from gradsmith.codegen.spec.model import Op
from gradsmith.codegen.targets.printer import NameAllocator


@dataclass
class Fragment:
    """The generated code of one op. Every field is JSON-serializable."""

    #: Identifies the op's own entries.
    cache_key: str
    #: For each name that lowering looked up: the digest of what it resolved to.
    dependency_digests: dict[str, str]
    #: Unformatted code by template, such as "python/op.py" or "cpp/op.h".
    code: dict[str, str] = field(default_factory=dict)
    includes: list[str] = field(default_factory=list)
    #: The names of the helpers that `code` calls, by target.
    called_helpers: dict[str, list[str]] = field(default_factory=dict)
    #: The template variables of each hand-written rule that `code` calls, by name.
    declarations: dict[str, Any] = field(default_factory=dict)
    #: The op's row of ops.json.
    op_metadata: dict[str, Any] = field(default_factory=dict)


type FragmentsByOp = dict[Op, Fragment]


class FilePlan(NamedTuple):
    """A file whose template is rendered once its snippets are formatted."""

    name: str
    template: str
    variables: Mapping[str, Any]
    snippets: Sequence[Snippet] = ()
    #: The template variable that receives the formatted snippets.
    code_variable: str = "fragments"
    #: The modules of the same package that the file imports.
    relative_imports: Collection[str] = ()


class Target(NamedTuple):
    #: Adds the code of one op to its fragment. The last argument is the class prefix.
    render_op: Callable[[Fragment, LoweredOp, Catalog, str], None]
    #: Takes the fragments of all ops and helpers, and the namespace.
    plan_files: Callable[[FragmentsByOp, str], Iterable[FilePlan]]


def get_snippets(fragments: Iterable[Fragment], template: str) -> list[Snippet]:
    return [
        Snippet(template, fragment.code[template])
        for fragment in fragments
        if template in fragment.code
    ]


def list_helper_names(callees: Iterable[Op]) -> list[str]:
    return sorted({op.name for op in callees if op.is_helper})


def find_reachable_helpers(fragments: FragmentsByOp, *targets: str) -> FragmentsByOp:
    """Return the helpers that the code of `targets` calls transitively, in spec order."""
    helpers = {op.name: op for op in fragments if op.is_helper}
    worklist = [op for op in fragments if not op.is_helper]
    reachable: set[str] = set()
    while worklist:
        called_helpers = fragments[worklist.pop()].called_helpers
        callees = {name for key in targets for name in called_helpers.get(key, ())}
        worklist += [helpers[name] for name in callees - reachable]
        reachable |= callees
    return {op: fragments[op] for name, op in helpers.items() if name in reachable}


def group_families(fragments: FragmentsByOp) -> dict[str, FragmentsByOp]:
    """Return the ops of each spec file, by the name of the module that holds them."""
    families: dict[Source, FragmentsByOp] = {}
    for op, fragment in fragments.items():
        if not op.is_helper:
            families.setdefault(op.location.source, {})[op] = fragment
    names = NameAllocator((*keyword.kwlist, "package", "rules", "helpers"))
    return {
        names.allocate(str(PurePosixPath(source.name).with_suffix(""))): family
        for source, family in families.items()
    }


def plan_declaration_file(
    fragments: FragmentsByOp,
    file_name: str,
    templates: tuple[str, str],
    variables: Mapping[str, Any],
) -> Iterator[FilePlan]:
    """Plan a file that declares the hand-written rules, if there are any.

    `templates` are those of the file and of one rule.
    """
    rules: dict[str, Any] = {}
    for fragment in fragments.values():
        rules |= fragment.declarations
    file_template, rule_template = templates
    if snippets := [
        Snippet(rule_template, render_template(rule_template, rule=rules[name]))
        for name in sorted(rules)
    ]:
        yield FilePlan(file_name, file_template, variables, snippets)
