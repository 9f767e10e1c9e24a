"""The C++ files of a package."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from gradsmith.codegen.driver.rendering import render_template
from gradsmith.codegen.driver.target import (
    FilePlan,
    Fragment,
    FragmentsByOp,
    find_reachable_helpers,
    get_snippets,
    group_families,
    list_helper_names,
    plan_declaration_file,
)
from gradsmith.codegen.formula.ir.function import LoweredOp
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import Source
from gradsmith.codegen.targets.cpp.context import CppOpContext, format_namespace


def render_op(
    fragment: Fragment, lowered: LoweredOp, catalog: Catalog, class_prefix: str
) -> None:
    context = CppOpContext(lowered, catalog, class_prefix)
    templates = []
    if lowered.op.is_helper:
        templates = ["cpp/helper.h"]
    elif lowered.op.defines_operator or lowered.rule:
        templates = ["cpp/op.h", "cpp/op.cpp"]
    for template in templates:
        fragment.code[template] = render_template(template, context=context)
    fragment.includes = context.includes
    fragment.called_helpers["cpp"] = list_helper_names(context.called_ops)


def plan_files(fragments: FragmentsByOp, namespace: str) -> Iterator[FilePlan]:
    for module_name, family in group_families(fragments).items():
        source = next(iter(family)).location.source
        yield from _plan_cpp_units(family, source, module_name, namespace)
    variables = {"namespace": format_namespace(namespace)}
    for suffix in ("h", "cpp"):
        templates = f"cpp/rules.{suffix}", f"cpp/rule.{suffix}"
        yield from plan_declaration_file(fragments, templates[0], templates, variables)
    yield from _plan_helper_headers(fragments, namespace)


def _plan_cpp_units(
    family: FragmentsByOp, source: Source, module_name: str, namespace: str
) -> Iterator[FilePlan]:
    """Plan a translation unit for each new op, and one for the rules of ATen ops."""
    units: dict[str, list[Fragment]] = {}
    for op, fragment in family.items():
        if "cpp/op.h" in fragment.code:
            # Escape uppercase letters, because some file systems are case-insensitive.
            stem = re.sub("[A-Z]", lambda match: f"-{match[0].lower()}", op.name)
            unit = f"ops/{stem}" if op.defines_operator else module_name
            units.setdefault(unit, []).append(fragment)
    for unit, fragments in units.items():
        includes: set[str] = set()
        local_headers: set[str] = set()
        for fragment in fragments:
            includes.update(fragment.includes)
            helper_names = fragment.called_helpers["cpp"]
            local_headers.update(f"helpers/{name}.h" for name in helper_names)
            if fragment.declarations:
                local_headers.add("../" * unit.count("/") + "rules.h")
        variables = {
            "source": source.name,
            "namespace": format_namespace(namespace),
            "header": f"{PurePosixPath(unit).name}.h",
            "includes": sorted(includes),
            "own_headers": sorted(local_headers),
            "defines_operator": unit.startswith("ops/"),
        }
        for suffix in ("h", "cpp"):
            snippets = get_snippets(fragments, f"cpp/op.{suffix}")
            yield FilePlan(
                f"cpp/{unit}.{suffix}", f"cpp/unit.{suffix}", variables, snippets
            )


def _plan_helper_headers(
    fragments: FragmentsByOp, namespace: str
) -> Iterator[FilePlan]:
    for op, fragment in find_reachable_helpers(fragments, "cpp").items():
        variables = {
            "source": op.location.source.name,
            "namespace": f"{format_namespace(namespace)}::helpers",
            "includes": fragment.includes,
            "own_headers": [f"{name}.h" for name in fragment.called_helpers["cpp"]],
        }
        snippets = get_snippets([fragment], "cpp/helper.h")
        yield FilePlan(f"cpp/helpers/{op.name}.h", "cpp/unit.h", variables, snippets)
