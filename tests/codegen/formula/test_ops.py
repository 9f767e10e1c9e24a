"""Every layer that is keyed by `OpKind` handles every kind that can reach it."""

import inspect
import re
from importlib import resources

import pytest

from gradsmith.codegen.formula.autodiff.primitive_vjps import VJP_FUNCTIONS
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.lowering.lower_op import lower_op
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine
from gradsmith.codegen.spec.source_files import ATEN_SET, read_library
from gradsmith.makers import runtime

RUNTIME_KINDS = [kind for kind in OpKind if kind.info.runtime_name]


@pytest.fixture(scope="module")
def library_nodes():
    """The nodes of every third op of the library, which keeps the test fast."""
    library = Catalog(read_library(ATEN_SET), ATEN_SET, DiagnosticEngine())
    lowered_ops = [lower_op(op, library) for op in list(library.ops.values())[::3]]
    return {node for op in lowered_ops for body in op.bodies for node in body.nodes}


@pytest.mark.parametrize("kind", RUNTIME_KINDS, ids=lambda kind: kind.name)
def test_runtime_function_exists_in_both_languages(kind):
    name = kind.info.runtime_name
    inspect.signature(getattr(runtime, name)).bind(*[None] * (kind.info.arity or 2))
    directory = resources.files("gradsmith") / "include/gradsmith"
    headers = [path for path in directory.iterdir() if path.is_file()]
    assert any(re.search(rf"\b{name}\(", path.read_text()) for path in headers)


def test_fold_functions_take_the_operands_of_their_kind():
    for kind, fold in builder.FOLD_FUNCTIONS.items():
        inspect.signature(fold).bind(None, None, *[None] * (kind.info.arity or 2))


def test_nodes_have_the_declared_arity(library_nodes):
    assert library_nodes
    for node in library_nodes:
        assert node.kind.info.arity in (None, len(node.args)), node


def test_every_primitive_on_tensors_has_a_derivative(library_nodes):
    tensor_kinds = {node.kind for node in library_nodes if node.type.contains_tensors}
    tensor_kinds |= {
        kind
        for kind in OpKind
        if kind.info.forwards_operand or kind.info.preserves_device
    }
    differentiable_kinds = {
        kind
        for kind in tensor_kinds
        if kind.info.arity != 0 and not kind.info.reads_only_metadata
    }
    handled_by_reverse_pass = {OpKind.CALL, OpKind.MAP, OpKind.LOOP}
    tuple_kinds = {OpKind.ITEM, OpKind.TUPLE}
    assert differentiable_kinds - handled_by_reverse_pass - tuple_kinds <= {
        *VJP_FUNCTIONS
    }
