"""Validates and lowers specs, without writing any file."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from gradsmith.codegen.formula.lowering.lower_op import lower_op
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine
from gradsmith.codegen.spec.model import Op
from gradsmith.codegen.spec.paddle import iter_chain_ops
from gradsmith.codegen.spec.source_files import read_sources
from gradsmith.codegen.spec.validation import validate_catalog
from gradsmith.gc_control import throttle_gc


@throttle_gc()
def check_specs(specs: Iterable[str | Path]) -> Catalog:
    """Return the catalog of `specs`, with every error and warning in `diagnostics`."""
    catalog = Catalog(read_sources(specs), "checked", DiagnosticEngine())
    for op in get_valid_ops(catalog):
        with catalog.diagnostics.collect_errors(op.name):
            lower_op(op, catalog)
    return catalog


def get_valid_ops(catalog: Catalog) -> Iterator[Op]:
    """Yield the ops and helpers that passed validation, in spec order."""
    valid_entries = validate_catalog(catalog)
    for entry in catalog.iter_entries():
        if not isinstance(entry, Op):
            continue
        if entry in catalog.external_ops:
            yield from iter_chain_ops(entry, catalog, valid_entries)
        elif valid_entries.issuperset(catalog.get_gradient_chain(entry)):
            yield entry
