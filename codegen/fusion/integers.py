"""Finds the tensors that hold integers or booleans, which a kernel does not compute.

Dtypes are unknown until run time, where one integer operand of floating-point
arithmetic would make the whole launch fall back to the composite.
"""

from collections.abc import Sequence

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.kernel.ir import Category, select_opcodes
from gradsmith.codegen.spec.types import INT, NUMBERS, TENSOR

_INTEGER_DTYPES = ("int64", "int32", "int16", "int8", "uint8", "bool")
_BOOLEAN_OPS = (
    *select_opcodes(Category.COMPARISON),
    *(f"logical_{opcode}" for opcode in select_opcodes(Category.LOGIC)),
)
#: The result has the dtype of the first operand, or a wider integer dtype.
_DTYPE_PRESERVING_OPS = (
    *("reshape", "view", "expand", "unsqueeze", "squeeze", "select", "slice", "clone"),
    *("transpose", "t", "permute", "roll", "flip", "gather", "index", "detach"),
    *("amax", "amin", "abs", "neg", "masked_fill", "bitwise_not"),
)
#: The result is an integer if all operands are.
_PROMOTING_OPS = (
    *("add", "sub", "rsub", "mul", "clamp", "clamp_min", "clamp_max", "remainder"),
    *("maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"),
)
_INDEX_OPERANDS = {
    **dict.fromkeys(("gather", "scatter", "scatter_add", "index_select"), 2),
    **dict.fromkeys(("index", "index_put", "embedding", "take"), 1),
}


def get_range_length(node: Node) -> Node | None:
    """Return `n` if `node` is the int64 tensor `arange(n)`, or None."""
    while node.kind is OpKind.WIDEN:
        node = node.args[0]
    if not node.is_call_to("arange") or node.attr.kernel.overload:
        return None
    end, dtype = node.args[:2]
    end = end.args[0] if end.kind is OpKind.TO_SCALAR else end
    is_int64 = builder.is_none_const(dtype) or builder.unwrap(dtype).is_const("int64")
    return end if end.type == INT and is_int64 else None


def _get_dtype_sources(node: Node) -> Sequence[Node]:
    """Return the operands that are all integers if and only if `node` is."""
    if node.kind in (OpKind.IDENTITY, OpKind.WIDEN, OpKind.SOME, OpKind.LIST):
        return node.args
    if node.kind is OpKind.MASK_GRADIENT or node.is_call_to(*_DTYPE_PRESERVING_OPS):
        return node.args[:1]
    if node.is_call_to("sum", "cumsum") and builder.is_none_const(node.args[-1]):
        return node.args[:1]
    if node.is_call_to("where") or node.kind is OpKind.IF:
        return node.args[1:]
    if node.is_call_to(*_PROMOTING_OPS):
        return [builder.unwrap(a) for a in node.args if not builder.is_none_const(a)]
    return ()


def _is_integer_number(node: Node) -> bool:
    node = node.args[0] if node.kind is OpKind.TO_SCALAR else node
    is_literal = node.kind is OpKind.CONST and isinstance(node.attr, int)
    return node.type == INT or (node.type in NUMBERS and is_literal)


def find_integer_tensors(roots: Sequence[Node]) -> set[Node]:
    """Return the tensors of `roots` that are indices, counts or masks."""
    nodes = walk(roots)
    indices = [
        node.args[_INDEX_OPERANDS[node.attr.kernel.name]]
        for node in nodes
        if node.is_call_to(*_INDEX_OPERANDS)
    ]
    integers = {n for n in walk(indices, _get_dtype_sources) if n.type == TENSOR}
    for node in nodes:
        if node.type != TENSOR:
            continue
        sources = _get_dtype_sources(node)
        if (
            node.is_call_to(*_BOOLEAN_OPS, "argmax", "argmin")
            or get_range_length(node)
            or (node.kind is OpKind.CAST and node.args[1].attr in _INTEGER_DTYPES)
            or (
                sources and all(s in integers or _is_integer_number(s) for s in sources)
            )
        ):
            integers.add(node)
    return integers
