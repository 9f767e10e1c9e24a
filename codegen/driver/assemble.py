"""Assembles the fragments of all ops into the files of a package."""

import json
from collections.abc import Mapping, Sequence

from gradsmith.codegen.driver.formatting import Snippet, format_snippets
from gradsmith.codegen.driver.output_directory import GeneratedFile
from gradsmith.codegen.driver.rendering import render_template
from gradsmith.codegen.driver.target import FilePlan, FragmentsByOp
from gradsmith.codegen.driver.targets import TARGETS

#: For each name that a module may import: the substrings that indicate a use of it.
_IMPORT_PATTERNS = {
    **{name: (f"{name}.",) for name in ("math", "torch", "rt", "_attributes")},
    **{name: (f"({name})",) for name in ("GradMaker", "GradNode")},
    "aten": ("aten.",),
    "Sequence": ("Sequence[",),
    "Tensor": (" Tensor", "[Tensor"),
    **{name: (f"{name}(",) for name in ("Operator", "ShardingRule")},
}


def assemble_package(
    fragments: FragmentsByOp, namespace: str, previous_code: Mapping[str, str]
) -> dict[str, GeneratedFile]:
    """Return every file of the package except the manifest, by relative path.

    `previous_code` holds already formatted code, by the key of its snippet.
    """
    metadata = [
        fragment.op_metadata for op, fragment in fragments.items() if not op.is_helper
    ]
    plans = [
        *(
            plan
            for target in TARGETS
            for plan in target.plan_files(fragments, namespace)
        ),
        FilePlan(
            "README.md", "docs/reference.md", {"namespace": namespace, "ops": metadata}
        ),
    ]
    snippets = (snippet for plan in plans for snippet in plan.snippets)
    formatted_code = format_snippets(snippets, previous_code)
    rows = ",\n".join(map(json.dumps, metadata))
    return {plan.name: _render_file(plan, formatted_code) for plan in plans} | {
        "py.typed": GeneratedFile(""),
        "ops.json": GeneratedFile(
            f'{{"namespace": "{namespace}", "ops": [\n{rows}\n]}}\n'
        ),
    }


def _render_file(
    plan: FilePlan, formatted_code: Mapping[Snippet, str]
) -> GeneratedFile:
    code = [formatted_code[snippet] for snippet in plan.snippets]
    variables = {**plan.variables, plan.code_variable: code}
    if plan.name.endswith(".py"):
        variables["used"] = {*_find_imported_names(code), *plan.relative_imports}
    keys = map(Snippet.compute_key, plan.snippets)
    text = render_template(plan.template, **variables)
    return GeneratedFile(text, dict(zip(keys, code, strict=True)))


def _find_imported_names(code: Sequence[str]) -> set[str]:
    text = "\n".join(code)
    return {
        name
        for name, patterns in _IMPORT_PATTERNS.items()
        if any(pattern in text for pattern in patterns)
    }
