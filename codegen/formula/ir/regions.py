"""Regions of a tensor, which subscript assignments write and loop gradients sum.

A region is an `int[]`: a mode, then `dim, start, stop, step` for each subscript in turn.
A step of 0 selects the index `start`. The empty list is no region, and is skipped.
"""

from collections.abc import Sequence

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.builder import make_int
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import INTS, TENSOR

#: The modes of a region: its value replaces the elements, or is added to them.
ASSIGN, ADD = make_int(0), make_int(1)
REGIONS = types.make_list(INTS)
NO_REGION = builder.make_const((), INTS)
_UNBOUNDED = make_int(2**63 - 1)


def is_subscript(node: Node) -> bool:
    return node.is_call_to("select", "slice")


def make_region(mode: Node, subscripts: Sequence[Node]) -> Node:
    """Return the region that the `select` and `slice` calls `subscripts` reach in turn."""

    def fill_bound(bound: Node, default: Node) -> Node:
        return builder.make_if(
            builder.make_is_none(bound), default, builder.unwrap(bound)
        )

    fields, zero = [mode], make_int(0)
    for subscript in subscripts:
        _, dim, start, *rest = subscript.args
        if subscript.is_call_to("select"):
            fields += [dim, start, zero, zero]
        else:
            stop, step = rest
            fields += [dim, fill_bound(start, zero), fill_bound(stop, _UNBOUNDED), step]
    return intern(OpKind.LIST, INTS, tuple(fields))


def is_single_step(region: Node) -> bool:
    """Return whether `region` is one `select`. Its operands are then mode, dim, index."""
    is_single = region.kind is OpKind.LIST and len(region.args) == 5
    return is_single and region.args[4].is_const(0)


def make_step_regions(mode: Node, dim: Node, start: Node, count: Node) -> Node:
    return intern(OpKind.STEP_REGIONS, REGIONS, (mode, dim, start, count))


def make_write(tensor: Node, values: Node, regions: Node) -> Node:
    return builder.make_node(OpKind.WRITE_REGIONS, TENSOR, tensor, values, regions)
