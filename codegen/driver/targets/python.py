"""The Python files of a package."""

from collections.abc import Collection, Iterator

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
from gradsmith.codegen.targets.python.context import PythonOpContext


def render_op(
    fragment: Fragment, lowered: LoweredOp, catalog: Catalog, class_prefix: str
) -> None:
    context = PythonOpContext(lowered, catalog, class_prefix)
    templates = ["python/helper.py" if lowered.op.is_helper else "python/op.py"]
    if lowered.op.defines_operator:
        templates.append("python/function.py")
    for template in templates:
        fragment.code[template] = render_template(template, context=context)
    fragment.called_helpers["python"] = list_helper_names(lowered.called_ops)


def plan_files(fragments: FragmentsByOp, namespace: str) -> Iterator[FilePlan]:
    families = group_families(fragments)
    for module_name, family in families.items():
        source = next(iter(family)).location.source
        yield _plan_python_module(family.values(), source, module_name)
    yield FilePlan(
        "python/__init__.py", "python/modules.py", {"modules": list(families)}
    )
    templates = "python/rules.py", "python/rule.py"
    yield from plan_declaration_file(fragments, "rules.py", templates, {})
    helpers = find_reachable_helpers(fragments, "python", "triton")
    if snippets := get_snippets(helpers.values(), "python/helper.py"):
        yield FilePlan(
            "python/helpers.py", "python/module.py", {"source": None}, snippets
        )
    yield _plan_package_module(fragments, namespace)


def _plan_package_module(ops: FragmentsByOp, namespace: str) -> FilePlan:
    variables = {
        "namespace": namespace,
        "names": [op.name for op in ops if op.defines_operator],
        "has_rules": any(fragment.declarations for fragment in ops.values()),
    }
    snippets = get_snippets(ops.values(), "python/function.py")
    return FilePlan(
        "__init__.py", "python/package.py", variables, snippets, "functions"
    )


def _plan_python_module(
    fragments: Collection[Fragment], source: Source, module_name: str
) -> FilePlan:
    # These modules may not exist, so a mention in a docstring must not import them.
    relative_imports = []
    if any(fragment.declarations for fragment in fragments):
        relative_imports.append("rules")
    if any(fragment.called_helpers["python"] for fragment in fragments):
        relative_imports.append("helpers")
    return FilePlan(
        f"python/{module_name}.py",
        "python/module.py",
        {"source": source.name},
        get_snippets(fragments, "python/op.py"),
        relative_imports=relative_imports,
    )
