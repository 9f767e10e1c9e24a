"""Recovers the int that Python computes for arithmetic such as `2**bits - 1`.

The type of `int ** int` depends on the sign of the exponent, so the IR types it as float.
"""

from functools import reduce

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.builder import make_node
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.types import BOOL, FLOAT, INT, SCALAR

#: The attribute of a float operation whose operands are all ints in Python.
INTEGRAL = "integral"
#: A float holds every smaller int exactly.
MAX_EXACT_INT = 2**53


def is_integral(node: Node) -> bool:
    """Return whether `node` is an int in Python, provided that no exponent is negative."""
    return node.type in (BOOL, INT) or (
        node.type == FLOAT and node.kind is not OpKind.CONST and node.attr == INTEGRAL
    )


def remove_mark(node: Node) -> Node:
    """Return `float(node)` for a node whose type is float."""
    return make_node(node.kind, FLOAT, *node.args) if is_integral(node) else node


def convert_to_scalar(node: Node) -> Node:
    """Return the integral float `node` as a `Scalar` that is an int where Python's is."""
    zero, limit = (builder.make_const(float(n), FLOAT) for n in (0, MAX_EXACT_INT))
    conditions = [
        make_node(OpKind.GE, BOOL, operation.args[1], zero)
        for operation in walk([node], lambda n: n.args if n.attr == INTEGRAL else ())
        if operation.kind is OpKind.POWER
    ]
    is_exact = make_node(OpKind.LT, BOOL, make_node(OpKind.ABS, FLOAT, node), limit)
    return builder.make_if(
        reduce(builder.make_and, conditions, is_exact),
        make_node(OpKind.TO_SCALAR, SCALAR, make_node(OpKind.TO_INT, INT, node)),
        make_node(OpKind.TO_SCALAR, SCALAR, node),
    )
