"""Built-in operators and functions on numbers, lists and tensor metadata.

Tensor arithmetic is defined in the specs.
"""

import math
import re
from collections.abc import Callable

from gradsmith.codegen.formula.ir import builder, integer_powers
from gradsmith.codegen.formula.ir.builder import make_node
from gradsmith.codegen.formula.ir.conversions import convert, unify
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.shape_inference import infer_shape
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import (
    BOOL,
    DTYPE,
    FLOAT,
    INT,
    INTS,
    NUMBERS,
    SCALAR,
    TENSOR,
    TENSORS,
    Type,
)

CONSTANTS = {
    "pi": builder.make_const(math.pi, FLOAT),
    "inf": builder.make_const(math.inf, FLOAT),
    "nan": builder.make_const(math.nan, FLOAT),
    "true": builder.TRUE,
    "false": builder.FALSE,
    **{
        name: builder.make_const(name, kind)
        for kind, names in types.SYMBOLS.items()
        for name in names
    },
}

#: The constants that need their module, as in `math.e`.
MODULE_CONSTANTS = {
    "e": builder.make_const(math.e, FLOAT),
    "tau": builder.make_const(math.tau, FLOAT),
}

TENSOR_ATTRIBUTES: dict[str, Callable[[Node], Node]] = {
    "shape": infer_shape,
    "ndim": lambda tensor: builder.make_length(infer_shape(tensor)),
    "dtype": lambda tensor: make_node(OpKind.DTYPE, DTYPE, tensor),
    "device": lambda tensor: make_node(OpKind.DEVICE, types.DEVICE, tensor),
}
_TENSOR_METHODS: dict[str, Callable[[Node], Node]] = {
    "size": infer_shape,
    "dim": TENSOR_ATTRIBUTES["ndim"],
    "dtype": TENSOR_ATTRIBUTES["dtype"],
    "ndimension": TENSOR_ATTRIBUTES["ndim"],
    "nelement": lambda tensor: _TENSOR_METHODS["numel"](tensor),
    "numel": lambda tensor: make_node(OpKind.LIST_PRODUCT, INT, infer_shape(tensor)),
    "len": lambda tensor: builder.make_index(infer_shape(tensor), builder.make_int(0)),
}
FINFO_KINDS = {
    "eps": OpKind.FINFO_EPS,
    "tiny": OpKind.FINFO_TINY,
    "min": OpKind.FINFO_MIN,
    "max": OpKind.FINFO_MAX,
}

_NON_FINITE_LITERALS = re.compile(r"[+-]?(inf|infinity|nan)", re.IGNORECASE)
_REDUCTION_SHAPE_FUNCTIONS = ("reduced_dims", "reduced_count", "kept_shape")
_BOOLS = types.make_list(BOOL)
_OPTIONAL_DIMS = types.make_optional(INTS)
#: The overloads of each function, as (kind, operand types, result type). A method call
#: passes its receiver first.
_FUNCTIONS: dict[str, list[tuple[OpKind, tuple[Type, ...], Type]]] = {
    "stride": [(OpKind.STRIDES, (TENSOR,), INTS)],
    "storage_offset": [(OpKind.STORAGE_OFFSET, (TENSOR,), INT)],
    "conj": [(OpKind.CONJ, (TENSOR,), TENSOR), (OpKind.CONJ, (SCALAR,), SCALAR)],
    # A few kernels declare a `Tensor` and accept None for it. `if_defined` undoes this.
    "or_undefined": [(OpKind.UNWRAP, (types.make_optional(TENSOR),), TENSOR)],
    "cast": [(OpKind.CAST, (TENSOR, DTYPE), TENSOR)],
    "fit": [(OpKind.FIT, (TENSOR, TENSOR), TENSOR)],
    "sum_to": [(OpKind.SUM_TO, (TENSOR, INTS), TENSOR)],
    "widen": [(OpKind.WIDE_DTYPE, (DTYPE,), DTYPE)],
    "is_floating_point": [(OpKind.IS_FLOATING, (DTYPE,), BOOL)],
    "is_complex": [(OpKind.IS_COMPLEX, (DTYPE,), BOOL)],
    "torch_at_least": [(OpKind.TORCH_AT_LEAST, (INT, INT), BOOL)],
    "promote_types": [(OpKind.PROMOTE_TYPES, (DTYPE, DTYPE), DTYPE)],
    "broadcast_shapes": [(OpKind.BROADCAST, (INTS, INTS), INTS)],
    "range": [(OpKind.RANGE, (INT, INT, INT), INTS)],
    "reduced_dims": [(OpKind.REDUCED_DIMS, (INTS, _OPTIONAL_DIMS), INTS)],
    "reduced_count": [(OpKind.REDUCED_COUNT, (INTS, _OPTIONAL_DIMS), INT)],
    "kept_shape": [(OpKind.KEEPDIM_SHAPE, (INTS, _OPTIONAL_DIMS), INTS)],
    "sorted": [(OpKind.SORTED, (INTS,), INTS)],
    "index": [(OpKind.FIND, (INTS, INT), INT)],
    "sum": [
        (OpKind.LIST_SUM, (INTS,), INT),
        (OpKind.LIST_SUM, (types.make_list(FLOAT),), FLOAT),
        (OpKind.ADD_ALL, (TENSORS,), TENSOR),
    ],
    "prod": [(OpKind.LIST_PRODUCT, (INTS,), INT)],
    "numel": [(OpKind.LIST_PRODUCT, (INTS,), INT)],
    "any": [(OpKind.ANY, (_BOOLS,), BOOL)],
    "all": [(OpKind.ALL, (_BOOLS,), BOOL)],
    "abs": [(OpKind.ABS, (INT,), INT), (OpKind.ABS, (FLOAT,), FLOAT)],
    "pow": [(OpKind.POWER, (FLOAT, FLOAT), FLOAT)],
    "float": [(OpKind.IDENTITY, (FLOAT,), FLOAT)],
    "int": [(OpKind.IDENTITY, (INT,), INT), (OpKind.TO_INT, (FLOAT,), INT)],
    "min": [
        (OpKind.LIST_MIN, (INTS,), INT),
        (OpKind.MIN, (INT, INT), INT),
        (OpKind.MIN, (FLOAT, FLOAT), FLOAT),
    ],
    "max": [
        (OpKind.LIST_MAX, (INTS,), INT),
        (OpKind.MAX, (INT, INT), INT),
        (OpKind.MAX, (FLOAT, FLOAT), FLOAT),
    ],
    "sqrt": [(OpKind.SQRT, (FLOAT,), FLOAT)],
    "log": [(OpKind.LOG, (FLOAT,), FLOAT)],
    "exp": [(OpKind.EXP, (FLOAT,), FLOAT)],
    "floor": [(OpKind.FLOOR, (FLOAT,), INT)],
    "ceil": [(OpKind.CEIL, (FLOAT,), INT)],
}
_LIST_FUNCTIONS: dict[str, Callable[[Node], Node]] = {
    "len": builder.make_length,
    "list": lambda node: node,
    "tuple": lambda node: node,
    "reversed": lambda node: make_node(OpKind.REVERSED, node.type, node),
}
_SPECIAL_FORMS = ("needs", "unsupported", "scan", "if_defined", "finfo")
FUNCTION_NAMES = (*_FUNCTIONS, *_TENSOR_METHODS, *_LIST_FUNCTIONS, *_SPECIAL_FORMS)


def call_builtin(name: str, args: list[Node]) -> Node | None:
    """Call the built-in `name`. Return None if no overload takes `args`."""
    argument_types = [arg.type for arg in args]
    if name in _LIST_FUNCTIONS and len(args) == 1 and argument_types[0].is_list:
        return _LIST_FUNCTIONS[name](args[0])
    if name in _TENSOR_METHODS and argument_types == [TENSOR]:
        return _TENSOR_METHODS[name](args[0])
    if name == "size" and argument_types == [TENSOR, INT]:
        return builder.make_index(infer_shape(args[0]), args[1])
    if name == "stride" and argument_types == [TENSOR, INT]:
        return builder.make_index(make_node(OpKind.STRIDES, INTS, args[0]), args[1])
    if name in ("is_floating_point", "is_complex") and argument_types == [TENSOR]:
        args = [make_node(OpKind.DTYPE, DTYPE, args[0])]
    if name in _REDUCTION_SHAPE_FUNCTIONS and argument_types[:1] == [TENSOR]:
        args = [infer_shape(args[0]), *args[1:]]
    if name == "widen" and argument_types == [TENSOR]:
        return make_node(OpKind.WIDEN, TENSOR, args[0], attr=builder.EXPLICIT_WIDEN)
    if name == "if_defined" and argument_types == [TENSOR]:
        return make_node(OpKind.IDENTITY, types.make_optional(TENSOR), args[0])
    if (
        name == "float"
        and argument_types == [types.STR]
        and args[0].kind is OpKind.CONST
        and _NON_FINITE_LITERALS.fullmatch(args[0].attr)
    ):
        return builder.make_const(float(args[0].attr), FLOAT)
    if name == "float" and argument_types == [FLOAT]:
        return integer_powers.remove_mark(args[0])
    if name == "range" and len(args) in (1, 2):
        args = [builder.make_int(0), *args][-2:] + [builder.make_int(1)]
    for kind, operand_types, result_type in _FUNCTIONS.get(name, ()):
        if len(operand_types) == len(args):
            converted = list(filter(None, map(convert, args, operand_types)))
            if len(converted) == len(args):
                return (
                    converted[0]
                    if kind is OpKind.IDENTITY
                    else make_node(kind, result_type, *converted)
                )
    return None


def lower_arithmetic(kind: OpKind, left: Node, right: Node) -> Node | None:
    """Apply the binary `kind` to numbers or lists. Return None for invalid types."""
    if left.type.is_list and right.type.is_list and kind is OpKind.ADD:
        operands = unify(left, right)
        return (
            make_node(OpKind.CONCAT, operands[0].type, *operands) if operands else None
        )
    if kind is OpKind.MUL and right.type.is_list:
        left, right = right, left
    if kind is OpKind.MUL and left.type.is_list and right.type == INT:
        return make_node(OpKind.REPEAT, left.type, left, right)
    if left.type not in NUMBERS or right.type not in NUMBERS:
        return None
    is_integral = {left.type, right.type} <= {BOOL, INT}
    is_small_exponent = (
        is_integral and right.kind is OpKind.CONST and 0 < right.attr <= 8
    )
    if kind is OpKind.POWER and is_small_exponent:
        result = left
        for _ in range(right.attr - 1):
            result = lower_arithmetic(OpKind.MUL, result, left) or result
        return result
    is_python_int = all(map(integer_powers.is_integral, (left, right)))
    if kind in (OpKind.FLOORDIV, OpKind.MOD):
        if not is_python_int:
            return _lower_float_division(kind, left, right)
        is_integral = True
    if kind is OpKind.POWER and is_integral and left.kind is right.kind is OpKind.CONST:
        power = left.attr**right.attr if 0 <= right.attr < 64 else math.inf
        if abs(power) <= integer_powers.MAX_EXACT_INT:
            return builder.make_int(power)
    common_type = (
        INT if is_integral and kind not in (OpKind.TRUEDIV, OpKind.POWER) else FLOAT
    )
    is_marked = is_python_int and common_type == FLOAT and kind is not OpKind.TRUEDIV
    return make_node(
        kind,
        common_type,
        *filter(None, (convert(left, common_type), convert(right, common_type))),
        attr=integer_powers.INTEGRAL if is_marked else None,
    )


def _lower_float_division(kind: OpKind, *operands: Node) -> Node:
    """Return `//` or `%` of two floats, by Python's algorithm."""
    dividend, divisor = filter(None, (convert(node, FLOAT) for node in operands))
    zero = builder.make_const(0.0, FLOAT)
    truncated = make_node(OpKind.MATH, FLOAT, dividend, divisor, attr="fmod")
    signs_differ = make_node(
        OpKind.LT, BOOL, make_node(OpKind.MUL, FLOAT, truncated, divisor), zero
    )
    remainder = builder.make_if(
        signs_differ, make_node(OpKind.ADD, FLOAT, truncated, divisor), truncated
    )
    if kind is OpKind.MOD:
        return remainder
    multiple = make_node(OpKind.SUB, FLOAT, dividend, remainder)
    quotient = make_node(OpKind.TRUEDIV, FLOAT, multiple, divisor)
    nearest = make_node(OpKind.ADD, FLOAT, quotient, builder.make_const(0.5, FLOAT))
    return make_node(OpKind.TO_FLOAT, FLOAT, make_node(OpKind.FLOOR, INT, nearest))


def lower_comparison(kind: OpKind, left: Node, right: Node) -> Node | None:
    """Apply the comparison `kind` to non-tensors. Return None for invalid types."""
    if left.type in NUMBERS and right.type in NUMBERS:
        is_integral = {left.type, right.type} <= {BOOL, INT}
        common_type = (
            BOOL if left.type == right.type == BOOL else INT if is_integral else FLOAT
        )
        operands = filter(
            None, (convert(left, common_type), convert(right, common_type))
        )
        return make_node(kind, BOOL, *operands)
    if kind in (OpKind.EQ, OpKind.NE) and types.NONE in (left.type, right.type):
        is_none = builder.make_is_none(right if left.type == types.NONE else left)
        return is_none if kind is OpKind.EQ else builder.make_not(is_none)
    if (
        kind not in (OpKind.EQ, OpKind.NE)
        or left.type.contains_tensors
        or right.type.contains_tensors
    ):
        return None
    if right.type.is_optional:
        left, right = right, left
    if left.type.is_optional and not right.type.is_optional:
        equal = lower_comparison(OpKind.EQ, builder.unwrap(left), right)
        equal = equal and builder.make_and(builder.make_is_present(left), equal)
        return equal if kind is OpKind.EQ else equal and builder.make_not(equal)
    unified = unify(left, right)
    if unified is None or not is_comparable(unified[0].type):
        return None
    return make_node(kind, BOOL, *unified)


def is_comparable(type: Type) -> bool:
    if type.is_list:
        return is_comparable(type.inner)
    return type in (BOOL, INT, FLOAT, types.STR, *types.SYMBOLS)


def lower_membership(container: Node, element: Node) -> Node | None:
    """Return `element in container`, or None for invalid types."""
    if container.kind in (OpKind.LIST, OpKind.TUPLE):
        is_member: Node | None = builder.FALSE
        for candidate in reversed(container.args):
            if builder.is_none_const(candidate):
                candidate = builder.make_const(None, types.NEVER)
            elif candidate.kind is OpKind.SOME:
                candidate = candidate.args[0]
            equal = lower_comparison(OpKind.EQ, element, candidate)
            is_member = is_member and equal and builder.make_or(equal, is_member)
        return is_member
    if not container.type.is_list or not is_comparable(container.type):
        return None
    converted = convert(element, container.type.inner)
    return converted and make_node(OpKind.CONTAINS, BOOL, container, converted)
