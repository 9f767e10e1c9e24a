"""The Triton files of a package: one module for each op that has kernels."""

import keyword
from collections.abc import Iterator

from gradsmith.codegen.driver.rendering import render_template
from gradsmith.codegen.driver.target import (
    FilePlan,
    Fragment,
    FragmentsByOp,
    get_snippets,
    list_helper_names,
)
from gradsmith.codegen.formula.ir.function import LoweredOp
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.targets.printer import NameAllocator
from gradsmith.codegen.targets.triton.context import TritonOpContext


def render_op(
    fragment: Fragment, lowered: LoweredOp, catalog: Catalog, class_prefix: str
) -> None:
    if not lowered.fusions:
        return
    context = TritonOpContext(lowered, catalog, class_prefix)
    if context.unprintable_phases:
        fragment.op_metadata["without_triton"] = context.unprintable_phases
    if context.fused_bodies:
        for template in ("triton/kernels.py", "triton/op.py"):
            fragment.code[template] = render_template(template, context=context)
        fragment.called_helpers["triton"] = list_helper_names(
            op for body in context.fused_bodies.values() for op in body.called_ops
        )


def plan_files(fragments: FragmentsByOp, namespace: str) -> Iterator[FilePlan]:
    names, modules = NameAllocator(keyword.kwlist), {}
    for op, fragment in fragments.items():
        if snippets := get_snippets([fragment], "triton/op.py"):
            modules[op.name] = names.allocate(op.name)
            variables = {
                "source": op.location.source.name,
                "name": f"{namespace}::{op.name}",
                # The template lays out the kernels, which black would only make longer.
                "kernels": fragment.code["triton/kernels.py"],
                "has_backward": "def run_backward(" in snippets[0].text,
            }
            relative_imports = [
                *["rules"] * bool(fragment.declarations),
                *["helpers"] * bool(fragment.called_helpers["triton"]),
            ]
            yield FilePlan(
                f"triton/{modules[op.name]}.py",
                "triton/module.py",
                variables,
                snippets,
                relative_imports=relative_imports,
            )
    if modules:
        yield FilePlan("triton/__init__.py", "triton/modules.py", {"modules": modules})
