"""Mixed precision: new ops compute float16 and bfloat16 in float32 and round once."""

from collections.abc import Sequence

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types

_REAL_TO_COMPLEX_OPS = ("complex", "polar", "view_as_complex", "_fft_r2c", "linalg_eig")


def has_complex_values(roots: Sequence[Node]) -> bool:
    """Return whether `roots` compute complex values even from real inputs."""
    return any(
        node.is_call_to(*_REAL_TO_COMPLEX_OPS)
        or (node.kind is OpKind.CONST and node.attr in ("complex64", "complex128"))
        for node in walk(roots)
    )


def widen(node: Node) -> Node:
    """Return `node` with its float16 and bfloat16 tensors converted to float32."""
    return (
        builder.make_node(OpKind.WIDEN, node.type, node)
        if node.type.contains_tensors
        else node
    )


def narrow(result: Node) -> Node:
    """Round `result` to the dtype that the formula would produce without widening."""
    return builder.make_node(
        OpKind.NARROW, result.type, result, *find_dtype_sources([result])
    )


def find_dtype_sources(values: Sequence[Node]) -> list[Node]:
    """Return the inputs and the dtypes whose promotion gives the dtype of `values`."""
    return [*filter(_is_dtype_source, walk(values, _get_dtype_operands))]


def _is_dtype_source(node: Node) -> bool:
    if node.kind is OpKind.READ:
        return node.type.contains_tensors or node.type.required == types.DTYPE
    return node.kind is OpKind.CONST and node.type == types.DTYPE


def _get_dtype_operands(node: Node) -> Sequence[Node]:
    """Return the operands that take part in the type promotion of `node`."""
    if node.kind.info.reads_only_metadata and node.kind is not OpKind.DTYPE:
        return ()
    if node.kind is OpKind.WRITE_REGIONS:
        tensor = node.args[0]
        is_factory = tensor.kind is OpKind.CALL and "discrete" in tensor.attr.traits
        return tensor.args if is_factory else (tensor,)
    if node.kind is OpKind.CAST:
        return node.args[1:]
    if node.kind is OpKind.CALL:
        if "discrete" in node.attr.traits:
            return ()
        dtype_arguments = [
            arg
            for arg in node.args
            if arg.type.required == types.DTYPE and not builder.is_none_const(arg)
        ]
        if any(
            arg.kind is OpKind.SOME or not arg.type.is_optional
            for arg in dtype_arguments
        ):
            return dtype_arguments
    return [
        arg
        for arg in node.args
        if arg.type.contains_tensors or arg.type.required == types.DTYPE
    ]
