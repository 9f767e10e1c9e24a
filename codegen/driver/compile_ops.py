"""Compiles each op into its fragment, unless the cache has a valid one."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gradsmith.codegen.driver.cache import Cache
from gradsmith.codegen.driver.check import get_valid_ops
from gradsmith.codegen.driver.fragments import render_fragment
from gradsmith.codegen.driver.output_directory import GenerationSummary
from gradsmith.codegen.driver.parallel import map_in_parallel
from gradsmith.codegen.driver.target import Fragment, FragmentsByOp
from gradsmith.codegen.formula.lowering.lower_op import lower_op
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import Diagnostic, DiagnosticEngine, Source
from gradsmith.codegen.spec.model import Op

#: Fewer ops than this do not amortize the start of a worker process.
_MIN_OPS_PER_WORKER = 40


class _Job(NamedTuple):
    op: Op
    class_prefix: str
    cache_key: str


def compile_specs(
    sources: Sequence[Source], namespace: str, cache: Cache, skip_invalid: bool
) -> tuple[FragmentsByOp, GenerationSummary]:
    """Return the fragment of each op and helper in `sources`, and the run's summary.

    Raise `SpecError` for any error, unless `skip_invalid` is set and each error belongs
    to an entry that can be skipped.
    """
    diagnostics = DiagnosticEngine()
    catalog = Catalog(sources, namespace, diagnostics)
    fragments = _compile_catalog(catalog, cache)
    if not skip_invalid or not all(error.entry for error in diagnostics.errors):
        diagnostics.raise_errors()
    skipped = _remove_invalid_ops(fragments, catalog) if diagnostics.errors else []
    messages = list(map(str, diagnostics.get_all()))
    return fragments, GenerationSummary(messages, skipped, len(catalog.external_ops))


def _compile_catalog(catalog: Catalog, cache: Cache) -> FragmentsByOp:
    class_prefixes = {"Grad"}  # `GradNode` is the base class of the generated nodes.
    jobs = []
    for op in get_valid_ops(catalog):
        name = op.rule.name.removesuffix("_grad") if op.rule else op.name
        prefix = "" if op.is_helper else _reserve_class_prefix(name, class_prefixes)
        digests = (entry.digest for entry in catalog.get_gradient_chain(op))
        jobs.append(_Job(op, prefix, " ".join([prefix, *digests])))
    compute_digest = functools.cache(catalog.compute_dependency_digest)
    fragments = {
        job.cache_key: Fragment(**cached)
        for job in jobs
        if (cached := cache.previous_fragments.get(job.cache_key))
        and all(
            compute_digest(name) == expected
            for name, expected in cached["dependency_digests"].items()
        )
    }
    stale_jobs = [job for job in jobs if job.cache_key not in fragments]
    compile_batch = functools.partial(_compile_batch, catalog)
    max_workers = len(stale_jobs) // _MIN_OPS_PER_WORKER
    for batch, diagnostics in map_in_parallel(compile_batch, stale_jobs, max_workers):
        fragments |= {fragment.cache_key: fragment for fragment in batch}
        for diagnostic in diagnostics:
            catalog.diagnostics.add(diagnostic)
    cache.fragments = {key: vars(fragment) for key, fragment in fragments.items()}
    return {op: fragments[key] for op, _, key in jobs if key in fragments}


def _compile_batch(
    catalog: Catalog, jobs: Sequence[_Job]
) -> tuple[list[Fragment], list[Diagnostic]]:
    fragments = []
    compute_digest = functools.cache(catalog.compute_dependency_digest)
    for op, class_prefix, cache_key in jobs:
        with catalog.diagnostics.collect_errors(op.name):
            catalog.lookup_log.clear()
            lowered = lower_op(op, catalog)
            digests = {
                name: compute_digest(name) for name in sorted(catalog.lookup_log)
            }
            fragment = Fragment(cache_key, digests)
            render_fragment(fragment, lowered, catalog, class_prefix)
            fragments.append(fragment)
    return fragments, catalog.diagnostics.get_all()


def _reserve_class_prefix(name: str, reserved: set[str]) -> str:
    """Return a unique CamelCase form of `name`, and add it to `reserved`."""
    prefix = "".join(word[:1].upper() + word[1:] for word in name.split("_"))
    prefix = prefix if prefix[:1].isalpha() else f"Op{prefix}"
    while prefix in reserved:
        prefix += "Op"
    reserved.add(prefix)
    return prefix


def _remove_invalid_ops(fragments: FragmentsByOp, catalog: Catalog) -> list[str]:
    """Remove the invalid ops and their dependents, and return all skipped names."""
    entries = list(catalog.iter_entries())
    skipped = {error.entry for error in catalog.diagnostics.errors}
    skipped &= {*catalog.invalid_entries, *(entry.name for entry in entries)}
    skipped |= {
        entry.name
        for entry in entries
        if isinstance(entry, Op)
        and entry not in fragments
        and entry not in catalog.external_ops
    }
    while invalid_dependents := [
        op
        for op, fragment in fragments.items()
        if _has_dependency(op, fragment, catalog, skipped)
    ]:
        for op in invalid_dependents:
            del fragments[op]
            skipped.add(op.rule.name if op.rule else op.name)
    return sorted(skipped)


def _has_dependency(
    op: Op, fragment: Fragment, catalog: Catalog, names: Collection[str]
) -> bool:
    """Return whether `op` depends on an entry in `names`."""
    # The maker of an external op depends only on that op's signature.
    entries = [op.rule] if op.rule else catalog.get_gradient_chain(op)
    qualifier = f"{catalog.namespace}::"
    callees = (name.removeprefix(qualifier) for name in fragment.dependency_digests)
    return any(name in names for name in (*callees, *(entry.name for entry in entries)))
