"""Estimates the size of a value, and the time of a node in elements of one memory pass."""

from collections.abc import Sequence

from gradsmith import internals
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import parse_op_names

CALL_COST = 4096
MATMUL_OPS = parse_op_names("mm bmm addmm baddbmm")
_MULTIPLY_ADDS_PER_ELEMENT = 16
#: The passes over memory of slow operators, excluding their matrix products.
_SLOW_OP_PASSES = {
    "bernoulli": 24,
    "convolution": 8,
    "convolution_backward": 16,
    "_native_batch_norm_legit_functional": 8,
    "native_batch_norm_backward": 4,
}


def get_example_size(size: int) -> int:
    """Return the example value of `size`, or its upper bound if it depends on data."""
    if type(size) is int:
        return size
    hint = internals.fake_tensors.get_size_hint(size, -1)
    return hint if hint >= 0 else internals.fake_tensors.choose_valid_size(size)


def count_storage_bytes(value: Value) -> int:
    """Return the bytes that the elements of `value` span, or 0 for a number."""
    if (layout := value.layout) is None:
        return 0
    element_count = 1
    for size, stride in zip(layout.shape, layout.stride, strict=True):
        if not (size := get_example_size(size)):
            return 0
        element_count += (size - 1) * get_example_size(stride)
    return element_count * layout.dtype.itemsize


def count_elements(value: Value) -> int:
    return _multiply_sizes(value.layout.shape)


def _multiply_sizes(sizes: Sequence[int]) -> int:
    count = 1
    for size in sizes:
        count *= (
            size if type(size) is int else internals.fake_tensors.get_size_hint(size)
        )
    return min(count, 1 << 32)


def estimate_passes(node: Node) -> int:
    """Return the cost of `node` for each element of its first output."""
    name, reduction_size = node.op.short_name, 0
    if name in MATMUL_OPS:
        reduction_size = node.inputs[-1].layout.shape[-2]
    elif name == "convolution":  # with its two gradients
        reduction_size = 3 * _multiply_sizes(node.inputs[1].layout.shape[1:])
    elif name.startswith("_scaled_dot_product"):  # two products over the keys
        reduction_size = 2 * node.inputs[1].layout.shape[-2]
    else:
        return _SLOW_OP_PASSES.get(name, 1)
    matmul_passes = (
        min(internals.fake_tensors.get_size_hint(reduction_size), 1 << 16)
        // _MULTIPLY_ADDS_PER_ELEMENT
    )
    return _SLOW_OP_PASSES.get(name, 1) + matmul_passes


def estimate_cost(node: Node) -> int:
    if node.op.shares_memory or not node.outputs or node.outputs[0].layout is None:
        return CALL_COST // 2
    return CALL_COST + count_elements(node.outputs[0]) * estimate_passes(node)
