"""Lowers a formula to the kernel IR, without compiling it."""

from gradsmith.codegen.driver.check import get_valid_ops
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.lowering.lower_op import lower_op
from gradsmith.codegen.fusion.pipeline import fuse_op
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine
from gradsmith.codegen.spec.source_files import read_sources
from tests.native.formulas import format_spec


def lower_kernels(directory, formula, phase="forward"):
    """Return the kernels of `phase` for a formula of the tensors a, b and c."""
    path = directory / "ops.yaml"
    path.write_text(format_spec("example", formula))
    catalog = Catalog(read_sources([path]), "example_ops", DiagnosticEngine())
    (op,) = get_valid_ops(catalog)
    body = fuse_op(lower_op(op, catalog), catalog)[phase].body
    return [node.attr for node in body.nodes if node.kind is OpKind.LAUNCH]
