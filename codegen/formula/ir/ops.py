"""The op table: every kind of node in the formula IR, with its properties.

To add a primitive, add a member to `OpKind`. The analyses read its `OpInfo`, and with a
`runtime_name` both targets print it as a call of that runtime function. Its name in
formulas (frontend/builtins), its fold function (ir/fold) and its derivative
(autodiff/primitive_vjps) are keyed by `OpKind` in their own layers.

ATen ops are not primitives. They are `CALL` nodes, whose properties come from the specs.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self


@dataclass(frozen=True, slots=True)
class OpInfo:
    """The properties of one `OpKind`."""

    #: The number of operands, or None if it varies.
    arity: int | None
    #: The variable name for a result that has no more specific one.
    name_hint: str = ""
    #: The function that implements it in both runtimes. Generated packages call it.
    runtime_name: str | None = None
    #: It reads the shape, dtype, device or presence of its operands, but no elements.
    reads_only_metadata: bool = False
    #: It passes tensors through, so it reads their elements only if its users do.
    forwards_operand: bool = False
    #: The operands to which a gradient may flow.
    differentiable_operands: slice = slice(None)
    #: The gradient of the first operand equals the gradient of the result.
    has_identity_gradient: bool = False
    #: The first operand is a body that runs once for each step or list element.
    is_loop: bool = False
    #: It costs nothing at run time and is never assigned to a variable.
    is_free: bool = False
    #: On cheap operands, repeating it reads better than assigning it to a variable.
    is_cheap: bool = False
    #: It is cheap and cannot fail, so it may be evaluated when its result is unused.
    is_speculatable: bool = False
    #: It raises for some operands, such as an empty list or a zero divisor.
    is_partial: bool = False
    #: The result has the shape of the first operand.
    preserves_shape: bool = False
    #: The result is on the device of the first operand.
    preserves_device: bool = False
    #: Its result would change if `vmap` added a batch dimension to its operands.
    observes_batch_dim: bool = False


_FIRST_OPERAND = slice(1)
_LEAF = OpInfo(0, is_speculatable=True)
_FREE = OpInfo(1, is_free=True, is_speculatable=True)
_WRAPPER = replace(_FREE, forwards_operand=True, has_identity_gradient=True)
_METADATA = OpInfo(1, reads_only_metadata=True, is_cheap=True)
_SAFE_METADATA = replace(_METADATA, is_speculatable=True)
_COMPARISON = OpInfo(2, is_cheap=True, is_speculatable=True)
_ELEMENTWISE = OpInfo(1, preserves_shape=True, preserves_device=True)
_REDUCE_TO = OpInfo(2, differentiable_operands=_FIRST_OPERAND, observes_batch_dim=True)


class OpKind(IntEnum):
    """The operation that a node performs. `kind.info` holds its properties."""

    info: OpInfo

    def __new__(cls, info: OpInfo) -> Self:
        member = int.__new__(cls, len(cls.__members__) + 1)
        member._value_, member.info = int(member), info
        return member

    # Leaves. `Node.attr` is given in each comment.
    CONST = _LEAF  # the value
    READ = _LEAF  # (role, name) of an input, an output, a gradient or a tangent
    NEEDS = _LEAF  # the name of the input whose gradient may be requested
    VARIABLE = _LEAF  # a serial number; a loop binds it
    FAIL = OpInfo(0)  # the error message

    # Calls and control flow.
    #: `attr` is the `Op`. The operands are all its arguments, in schema order.
    CALL = OpInfo(None)
    #: (condition, then, otherwise). Only the selected branch is evaluated.
    IF = OpInfo(3, forwards_operand=True, is_speculatable=True)
    #: (body, one list for each variable). `attr` holds the variables.
    MAP = OpInfo(None, is_loop=True, observes_batch_dim=True)
    #: (body, trip count, initial states). `loops.Loop` describes it.
    LOOP = OpInfo(None, "loop", is_loop=True, observes_batch_dim=True)
    NEEDS_EACH = OpInfo(1, "needs_grads")

    # Checks.
    #: (message). Raises the exception whose name is `attr`. It is only ever an effect.
    THROW = OpInfo(1)
    #: (value, style). The text of a field of an f-string.
    FORMAT = OpInfo(2, "text", "format_value")
    #: (tensor, default). `bool(tensor)`, or `default` if the tensor has no values.
    TRUTH_VALUE = OpInfo(2, "is_true", "get_truth_value", observes_batch_dim=True)

    # Optional values and tuples.
    SOME = _WRAPPER
    UNWRAP = _WRAPPER
    #: Changes only the static type. If `attr` is a node, it is the operand's shape.
    IDENTITY = _WRAPPER
    IS_NONE = _SAFE_METADATA
    TUPLE = OpInfo(None, "results", forwards_operand=True)
    #: `attr` is the index into the tuple.
    ITEM = OpInfo(1, is_cheap=True)

    # Tensor metadata.
    SHAPE = replace(_SAFE_METADATA, name_hint="shape", observes_batch_dim=True)
    SIZE = replace(_METADATA, arity=2, name_hint="size")
    NDIM = replace(_SAFE_METADATA, name_hint="ndim", observes_batch_dim=True)
    NUMEL = replace(_SAFE_METADATA, name_hint="numel", observes_batch_dim=True)
    STRIDES = replace(_METADATA, name_hint="strides", observes_batch_dim=True)
    STORAGE_OFFSET = replace(_METADATA, name_hint="offset", observes_batch_dim=True)
    DEVICE = replace(_SAFE_METADATA, name_hint="device")
    #: The dtype before `WIDEN`, which is the one that the formula's caller passed.
    DTYPE = replace(_SAFE_METADATA, name_hint="dtype")
    #: The dtype in which the tensor is stored.
    EXACT_DTYPE = replace(_METADATA, name_hint="dtype")
    #: Marks an argument of which a hand-written rule may read only the metadata.
    METADATA = _METADATA
    #: An unknown tensor with the metadata of its operand.
    PLACEHOLDER = replace(_ELEMENTWISE, reads_only_metadata=True)

    # Numbers and booleans.
    NOT = _FREE
    TO_FLOAT = _FREE
    TO_SCALAR = _FREE
    TO_INT = OpInfo(1, "int")
    EQ = _COMPARISON
    NE = _COMPARISON
    LT = _COMPARISON
    LE = _COMPARISON
    GT = _COMPARISON
    GE = _COMPARISON
    ADD = OpInfo(2, "total", is_speculatable=True)
    SUB = OpInfo(2, "difference", is_speculatable=True)
    MUL = OpInfo(2, "product", is_speculatable=True)
    NEG = OpInfo(1, "negated", is_speculatable=True)
    TRUEDIV = OpInfo(2, "ratio")
    FLOORDIV = OpInfo(2, "quotient", is_partial=True)
    MOD = OpInfo(2, "remainder", is_partial=True)
    POWER = OpInfo(2, "power", "power")
    ABS = OpInfo(1, "magnitude")
    MIN = OpInfo(2, "minimum")
    MAX = OpInfo(2, "maximum")
    SQRT = OpInfo(1, "sqrt")
    LOG = OpInfo(1, "log")
    EXP = OpInfo(1, "exp")
    #: `attr` names a function that Python's `math` and C++'s <cmath> both have.
    MATH = OpInfo(None, "value")
    FLOOR = OpInfo(1, "floor")
    CEIL = OpInfo(1, "ceil")
    TORCH_AT_LEAST = OpInfo(2, "is_recent_torch", "torch_at_least")

    # Lists.
    LIST = OpInfo(None, forwards_operand=True, is_speculatable=True)
    LEN = replace(_SAFE_METADATA, name_hint="length")
    INDEX = OpInfo(2, "element", forwards_operand=True, is_partial=True)
    SLICE = OpInfo(4, "slice", forwards_operand=True)
    CONCAT = OpInfo(2, forwards_operand=True)
    REPEAT = OpInfo(2, "repeated", forwards_operand=True)
    REVERSED = OpInfo(1, "reversed", forwards_operand=True)
    #: (list, count). Raises unless the list has that length.
    CHECK_LENGTH = OpInfo(
        2, "", "exactly", forwards_operand=True, has_identity_gradient=True
    )
    #: Drops the elements that are None.
    COMPACT = OpInfo(1, "selected", "compact", forwards_operand=True)
    FLATTEN = OpInfo(1, "flattened", "flatten", forwards_operand=True)
    RANGE = OpInfo(3, "indices")
    SORTED = OpInfo(1, "sorted")
    FIND = OpInfo(2, "position", is_partial=True)
    CONTAINS = OpInfo(2)
    ANY = OpInfo(1)
    ALL = OpInfo(1)
    LIST_SUM = OpInfo(1, "total")
    LIST_PRODUCT = OpInfo(1, "product")
    LIST_MIN = OpInfo(1, "minimum", is_partial=True)
    LIST_MAX = OpInfo(1, "maximum", is_partial=True)

    # Shapes.
    BROADCAST = OpInfo(2, "shape", "broadcast")
    KEEPDIM_SHAPE = OpInfo(2, "keepdim_shape", "kept_shape")
    MATMUL_SHAPE = OpInfo(2, "matmul_shape", "product_shape")
    REDUCED_DIMS = OpInfo(2, "reduced_dims", "reduced_dims")
    REDUCED_COUNT = OpInfo(2, "reduced_count", "reduced_count")
    SLICE_LENGTH = OpInfo(3, "slice_length", "slice_length")

    # Dtypes.
    WIDE_DTYPE = OpInfo(1, "wide_dtype", "wide_dtype", is_speculatable=True)
    PROMOTE_TYPES = OpInfo(2, "promoted_dtype")
    IS_FLOATING = OpInfo(1, "is_floating")
    IS_COMPLEX = OpInfo(1, "is_complex")
    FINFO_EPS = OpInfo(1, "eps")
    FINFO_TINY = OpInfo(1, "tiny")
    FINFO_MIN = OpInfo(1, "lowest")
    FINFO_MAX = OpInfo(1, "highest")

    # Tensor conversions.
    CONJ = replace(_ELEMENTWISE, name_hint="conj", runtime_name="conj")
    CAST = replace(
        _ELEMENTWISE,
        arity=2,
        name_hint="cast",
        runtime_name="cast",
        differentiable_operands=_FIRST_OPERAND,
    )
    #: Converts float16 and bfloat16 to float32.
    WIDEN = replace(
        _ELEMENTWISE,
        name_hint="wide",
        runtime_name="widen",
        forwards_operand=True,
        has_identity_gradient=True,
    )
    #: Rounds the first operand to the promoted dtype of the others.
    NARROW = replace(
        _ELEMENTWISE,
        arity=None,
        name_hint="narrowed",
        runtime_name="narrow",
        differentiable_operands=_FIRST_OPERAND,
        has_identity_gradient=True,
    )

    #: (number, dtype sources). A 0-d tensor in the floating dtype of the sources.
    TO_TENSOR = OpInfo(None, "scalar", "to_tensor", reads_only_metadata=True)

    # Regions of tensors, which `regions` describes. A value that is None is zero.
    #: (tensor, values, regions). A copy of the tensor with each value written in turn.
    WRITE_REGIONS = OpInfo(
        3,
        "written",
        "write_regions",
        preserves_shape=True,
        preserves_device=True,
        observes_batch_dim=True,
    )
    #: (values, reference, regions). `WRITE_REGIONS` into zeros like the reference.
    SUM_REGIONS = replace(
        _REDUCE_TO, arity=3, name_hint="grad", runtime_name="sum_regions"
    )
    #: (tensor, regions). The transpose of `SUM_REGIONS`.
    READ_REGIONS = OpInfo(2, "region_grads", "read_regions", observes_batch_dim=True)
    #: (mode, dim, start, count). The regions that select consecutive indices.
    STEP_REGIONS = OpInfo(4, "steps", "make_step_regions")
    #: (tensor, dim). The scheduler replaces the `select` calls of a loop with it.
    UNBIND = OpInfo(2, "steps", "unbind")

    # Gradient arithmetic.
    #: The sum of two gradients of one shape.
    TENSOR_ADD = replace(_ELEMENTWISE, arity=2, name_hint="grad_sum")
    #: The sum of two optional gradients.
    ACCUMULATE = OpInfo(2, "grad_sum", "accumulate")
    ADD_ALL = OpInfo(1, "total", "add_all")
    #: (gradients, indices, length). Accumulates gradients into a list.
    SCATTER = OpInfo(3, "grads", "scatter")
    #: (gradient, primal). Gives the gradient the shape and dtype of the primal.
    FIT = replace(_REDUCE_TO, name_hint="fitted", runtime_name="fit")
    SUM_TO = replace(
        _REDUCE_TO, name_hint="summed", runtime_name="sum_to", preserves_device=True
    )
    #: (tensor, mask). The tensor, whose gradient is zero where the mask is false.
    MASK_GRADIENT = OpInfo(
        2, "masked", "shield", differentiable_operands=_FIRST_OPERAND
    )

    # Fusion, which only the C++ target prints.
    #: `attr` is the kernel. The operands are `GROUP` nodes.
    LAUNCH = OpInfo(None, "fused")
    #: `attr` is the loop kernel. (count, inputs, scalars, outputs, widths, dtypes,
    #: conditions), with the fields of the C++ `launch_loop` in `GROUP` nodes.
    LOOP_LAUNCH = OpInfo(None, "fused")
    #: (sequence, dim, start, count). `select`, which declines unless all steps exist.
    FIRST_STEP = OpInfo(4, "first_step")
    GROUP = OpInfo(None)
    RESULT_DTYPE = OpInfo(None, "result_dtype")
