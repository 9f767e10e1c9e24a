"""Finds the nodes that `module()` runs in place, on an operand that is dead afterwards."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from gradsmith.graph.ir.graph import Subgraph
from gradsmith.graph.ir.layout import FULL_PRECISION_DTYPES
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import Operator, parse_op_names
from gradsmith.graph.ir.strides import is_exactly_row_major
from gradsmith.graph.passes.simplify import ROW_MAJOR
from gradsmith.graph.shapes.inference import make_symbolic_key

#: The operators that have an in-place variant with the same arguments.
INPLACE_OPS = parse_op_names(
    """
    add.Scalar add.Tensor bernoulli.p cos div.Scalar div.Tensor exp gelu hardtanh
    leaky_relu masked_fill.Scalar mul.Scalar mul.Tensor neg pow.Tensor_Scalar relu rsqrt
    scatter_add sigmoid silu sin sub.Scalar sub.Tensor tanh
    """,
    "aten::",
)
#: The operators whose `grad_input` overload may write to their first argument.
GRAD_INPUT_OPS = frozenset(
    f"aten::{name}_backward"
    for name in parse_op_names("gelu hardtanh leaky_relu sigmoid silu tanh threshold")
)
#: Their CPU kernels reduce a contiguous row before they write any element of it.
SOFTMAX_BACKWARD_OPS = parse_op_names(
    "_log_softmax_backward_data _softmax_backward_data", "aten::"
)
_OVERWRITING_OPS = (
    INPLACE_OPS
    | GRAD_INPUT_OPS
    | SOFTMAX_BACKWARD_OPS
    | parse_op_names(
        "slice_scatter select_scatter diagonal_scatter index_put copy", "aten::"
    )
)
_COMMUTATIVE_OPS = "aten::add.Tensor", "aten::mul.Tensor"
# Besides pointwise operators, these return storage that no other tensor shares.
_ALLOCATING_OPS = parse_op_names("""
    _log_softmax _log_softmax_backward_data _native_batch_norm_legit_functional
    _safe_softmax _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward _softmax _softmax_backward_data
    _to_copy addmm baddbmm bernoulli bmm cat constant_pad_nd convolution
    convolution_backward copy diagonal_scatter embedding embedding_dense_backward empty
    empty_like full gather gelu gelu_backward hardtanh hardtanh_backward index_put
    max_pool2d_with_indices max_pool2d_with_indices_backward mean mm native_batch_norm
    native_batch_norm_backward native_layer_norm native_layer_norm_backward new_zeros
    nll_loss_backward scatter_add select_backward select_scatter slice_backward
    slice_scatter stack sum sym_size zeros zeros_like
    """)


class StorageReuse:
    """The storage owner of each value of `stage`, and the last reader of each storage."""

    def __init__(self, stage: Subgraph) -> None:
        self._is_symbolic = stage.is_symbolic
        #: The value that owns the storage of each view.
        self.owners: dict[Value, Value] = {}
        for node in stage.nodes:
            if node.op.shares_memory or node.op is ROW_MAJOR:
                owner = self.get_owner(node.inputs[0])
                self.owners.update(dict.fromkeys(node.outputs, owner))
        #: The number of outputs of `stage` in each storage.
        self.output_counts = Counter(
            self.get_owner(argument.value) for argument in stage.outputs
        )
        #: Has an entry only for the storages that `stage` may overwrite.
        self._last_readers: dict[Value, Node | None] = {}

    def get_owner(self, value: Value) -> Value:
        return self.owners.get(value, value)

    def record_reads(self, nodes: Iterable[Node]) -> None:
        """Record the nodes that run on each call, in execution order."""
        last_readers = self._last_readers
        for node in nodes:
            is_alias = node.op.shares_memory or node.op is ROW_MAJOR
            is_allocating = not is_alias and _is_allocating(node.op)
            for owner in map(self.get_owner, node.inputs):
                if owner in last_readers:
                    if is_alias or is_allocating:
                        last_readers[owner] = node
                    else:  # the result may alias `owner`
                        del last_readers[owner]
            if is_allocating:
                for value in node.outputs:
                    if value not in self.output_counts:
                        last_readers[value] = None

    def find_overwritable_operand(self, node: Node) -> int | None:
        """Return the index of the argument whose storage can hold the result, or None."""
        name = node.op.name
        if name not in _OVERWRITING_OPS:
            return None
        if name in SOFTMAX_BACKWARD_OPS and not _has_contiguous_cpu_rows(node):
            return None
        if self._can_overwrite(node.args[0], node):
            return 0
        is_commutative = name in _COMMUTATIVE_OPS and not node.kwargs
        return 1 if is_commutative and self._can_overwrite(node.args[1], node) else None

    def _can_overwrite(self, value: Any, node: Node) -> bool:
        if type(value) is not Value:
            return False
        owner = self.get_owner(value)
        if self._last_readers.get(owner) is not node:
            return False
        if sum(self.get_owner(operand) is owner for operand in node.inputs) > 1:
            return False
        actual = value.layout, math.prod(owner.layout.shape)
        expected = node.result.layout, math.prod(value.layout.shape)
        if self._is_symbolic:
            return bool(make_symbolic_key(actual) == make_symbolic_key(expected))
        return actual == expected


def _is_allocating(op: Operator) -> bool:
    return op.is_aten and (op.is_pointwise or op.short_name in _ALLOCATING_OPS)


def _has_contiguous_cpu_rows(softmax_backward: Node) -> bool:
    grad, _, dim, _ = softmax_backward.op.bind(
        softmax_backward.args, softmax_backward.kwargs
    )
    layout = grad.layout
    return (
        layout.device.type == "cpu"
        and layout.dtype in FULL_PRECISION_DTYPES
        and bool(layout.shape)
        and dim in (-1, len(layout.shape) - 1)
        and is_exactly_row_major(layout)
    )
