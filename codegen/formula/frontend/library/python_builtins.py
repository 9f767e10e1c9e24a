"""Lowers the functions of Python and of `math` that are not primitives of the IR."""

import ast
import contextlib
import math
from collections.abc import Mapping, Sequence
from functools import reduce

from gradsmith.codegen.formula.frontend import builtins, containers
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.builder import make_node
from gradsmith.codegen.formula.ir.conversions import convert
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import BOOL, FLOAT, INT, NUMBERS, TENSOR, Type

#: The arity of each function that `math` and <cmath> both have.
_MATH_FUNCTIONS = {
    **dict.fromkeys(
        [
            "sin",
            "cos",
            "tan",
            "asin",
            "acos",
            "atan",
            "sinh",
            "cosh",
            "tanh",
            "asinh",
            "acosh",
            "atanh",
            "log2",
            "log10",
            "log1p",
            "exp2",
            "expm1",
            "erf",
            "erfc",
            "lgamma",
            "fabs",
            "cbrt",
        ],
        1,
    ),
    **dict.fromkeys(("atan2", "hypot", "fmod", "copysign"), 2),
}
#: The Python classes of which a value of each type is an instance.
_CLASSES: dict[Type, tuple[str, ...]] = {
    TENSOR: ("torch.Tensor", "Tensor"),
    BOOL: ("bool", "int"),
    INT: ("int",),
    FLOAT: ("float",),
    types.STR: ("str",),
    types.DTYPE: ("torch.dtype",),
}
_SEQUENCE_CLASSES = ("list", "tuple")
#: A formula takes the branch that eager mode takes.
_COMPILER_TESTS = (
    *("torch.jit.is_scripting", "torch.jit.is_tracing"),
    *("torch.compiler.is_compiling", "torch.onnx.is_in_onnx_export"),
)
#: The number of bits of each signed integer dtype.
_INTEGER_BITS = {"int8": 8, "int16": 16, "int32": 32, "int64": 64}


def lower_special_form(
    lowerer: ExpressionLowerer, tree: ast.Call, env: Environment
) -> Node | None:
    """Lower a call whose arguments are not all values. Return None for other calls."""
    match tree.func, tree.args:
        case ast.Name("isinstance"), [value, classes]:
            return _test_instance(lowerer, lowerer.lower(value, env), classes)
        case ast.Attribute(ast.Name("torch"), "tensor"), [
            ast.ListComp(ast.List() | ast.ListComp() as row, clauses)
        ]:
            # A list holds no lists, so each row becomes a tensor first.
            rows = ast.ListComp(ast.Call(tree.func, [row], tree.keywords), clauses)
            ast.fix_missing_locations(ast.copy_location(rows, tree))
            return lowerer.call_aten(tree, "stack", lowerer.lower(rows, env))
        case ast.Name("map"), [function, iterable]:
            # The formula cannot spell the name of the comprehension's variable.
            item = ast.Name("map item", ast.Load())
            clause = ast.comprehension(ast.Name(item.id, ast.Store()), iterable, [], 0)
            comprehension = ast.ListComp(ast.Call(function, [item], []), [clause])
            ast.fix_missing_locations(ast.copy_location(comprehension, tree))
            return lowerer.lower(comprehension, env)
    return None


def _test_instance(lowerer: ExpressionLowerer, value: Node, classes: ast.expr) -> Node:
    """Return `isinstance(value, classes)`, which the type of `value` decides."""
    items = classes.elts if isinstance(classes, ast.Tuple) else [classes]
    names = {name for item in items for name in ast.unparse(item).split(" | ")}
    value_type = value.type.required
    valid_names = {"torch.Size", *_SEQUENCE_CLASSES}.union(*_CLASSES.values())
    # A list may have been passed as a tuple, and a `Scalar` as an int or a float.
    own_names = set(
        ("int", "float")
        if value_type == types.SCALAR
        else _SEQUENCE_CLASSES if value_type.element_types else ()
    )
    if not names <= valid_names or (names & own_names and not own_names <= names):
        message = f"the type {value.type} does not decide this `isinstance`"
        raise lowerer.make_error(
            classes, message, "remove the test; `args` gives the types"
        )
    is_instance = names & own_names.union(_CLASSES.get(value_type, ()))
    return builder.make_is_present(value) if is_instance else builder.FALSE


def call(name: str, args: Sequence[Node], keywords: Mapping[str, Node]) -> Node | None:
    """Call the function of the dotted `name`. Return None if it is not defined here."""
    if name == "dict" and not args:
        keys = tuple(builder.make_const(key, types.STR) for key in keywords)
        return containers.make_tuple(list(keywords.values()), containers.Keys(keys))
    if name in _COMPILER_TESTS and not args:
        return builder.FALSE
    if keywords or not args:
        return None
    first, argument_types = args[0], [arg.type for arg in args]
    if name == "slice" and len(args) <= 3 and first.type.required != TENSOR:
        return _make_slice(args)
    if all(argument_type in NUMBERS for argument_type in argument_types):
        return _call_on_numbers(name, args)
    if name in ("finfo", "torch.finfo") and argument_types == [types.DTYPE]:
        return _make_float_limits(first)
    if name == "torch.iinfo" and first.kind is OpKind.CONST:
        return _make_integer_limits(first.attr)
    if name == "torch.is_tensor":
        is_tensor = first.type.required == TENSOR
        return builder.make_is_present(first) if is_tensor else builder.FALSE
    if name == "torch.Size" and len(args) == 1:
        return convert(first, types.INTS)
    if name == "torch.device" and first.is_const("cpu"):
        return builtins.CONSTANTS["cpu"]
    elements = (
        None if args[1:] or first.type.is_list else containers.get_elements(first)
    )
    if elements is not None and name == "len" and first.type != types.STR:
        return builder.make_int(len(elements))
    if elements is not None and name in (*_SEQUENCE_CLASSES, "reversed"):
        return containers.make_sequence(elements[:: -1 if name == "reversed" else 1])
    if argument_types == [types.make_list(FLOAT)] and first.kind is OpKind.LIST:
        if name == "math.prod" and first.args:
            return reduce(lambda a, b: make_node(OpKind.MUL, FLOAT, a, b), first.args)
        return _call_on_numbers(name, first.args) if name in ("min", "max") else None
    return None


def _make_named_tuple(**fields: Node) -> Node:
    values = containers.make_tuple(list(fields.values()))
    return intern(OpKind.TUPLE, values.type, values.args, tuple(fields))


def _make_slice(args: Sequence[Node]) -> Node:
    none = builder.make_const(None, INT)
    start, stop, step, *_ = (*args, none) if args[1:] else (none, *args, none)
    step = builder.make_int(1) if builder.is_none_const(step) else step
    fields = zip(containers.SLICE_FIELDS, (start, stop, step), strict=True)
    return _make_named_tuple(**dict(fields))


def _make_float_limits(dtype: Node) -> Node:
    kinds = {**builtins.FINFO_KINDS, "smallest_normal": OpKind.FINFO_TINY}
    return _make_named_tuple(
        **{name: make_node(kind, FLOAT, dtype) for name, kind in kinds.items()}
    )


def _make_integer_limits(dtype: str) -> Node | None:
    if dtype != "uint8" and dtype not in _INTEGER_BITS:
        return None
    bits = _INTEGER_BITS.get(dtype, 8)
    minimum = 0 if dtype == "uint8" else -(2 ** (bits - 1))
    limits = {"min": minimum, "max": minimum + 2**bits - 1, "bits": bits}
    return _make_named_tuple(**{k: builder.make_int(v) for k, v in limits.items()})


def _call_on_numbers(name: str, args: Sequence[Node]) -> Node | None:
    floats = list(filter(None, (convert(arg, FLOAT) for arg in args)))
    function = name.removeprefix("math.")
    if name != function and _MATH_FUNCTIONS.get(function) == len(args):
        return _make_math_call(function, *floats)
    match name, floats:
        case "math.log", [value, base]:
            logarithms = (make_node(OpKind.LOG, FLOAT, n) for n in (value, base))
            return make_node(OpKind.TRUEDIV, FLOAT, *logarithms)
        case "math.radians" | "math.degrees", [value]:
            factor = builder.make_const(getattr(math, function)(1.0), FLOAT)
            return make_node(OpKind.MUL, FLOAT, value, factor)
        case "math.isnan", [value]:
            return make_node(OpKind.NE, BOOL, value, value)
        case "math.isinf" | "math.isfinite", [value]:
            kind = OpKind.EQ if function == "isinf" else OpKind.LT
            magnitude = make_node(OpKind.ABS, FLOAT, value)
            return make_node(kind, BOOL, magnitude, builtins.CONSTANTS["inf"])
        case "math.trunc", [_]:
            return builtins.call_builtin("int", list(args))
        case "bool", [_]:
            return builtins.lower_comparison(OpKind.NE, args[0], builder.make_int(0))
        case "round", [value]:
            # IEEE's remainder rounds its quotient half to even, as `round` does.
            one = builder.make_const(1.0, FLOAT)
            fraction = _make_math_call("remainder", value, one)
            rounded = make_node(OpKind.SUB, FLOAT, value, fraction)
            return make_node(OpKind.TO_INT, INT, rounded)
        case "divmod", [_, _]:
            kinds = (OpKind.FLOORDIV, OpKind.MOD)
            results = list(
                filter(None, (builtins.lower_arithmetic(k, *args) for k in kinds))
            )
            return containers.make_sequence(results) if results else None
        case "min" | "max", [_, _, *_]:
            return reduce(lambda a, b: builtins.call_builtin(name, [a, b]) or a, args)
    return None


def _make_math_call(name: str, *args: Node) -> Node:
    if all(arg.kind is OpKind.CONST for arg in args):
        # An invalid constant may be in a branch that never runs.
        with contextlib.suppress(ValueError, OverflowError):
            value = getattr(math, name)(*(arg.attr for arg in args))
            return builder.make_const(value, FLOAT)
    return intern(OpKind.MATH, FLOAT, args, name)
