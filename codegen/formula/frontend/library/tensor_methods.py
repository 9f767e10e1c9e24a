"""Lowers the attributes of a tensor, its conversions, and its in-place methods."""

import ast
from collections.abc import Callable, Mapping, Sequence

from gradsmith.codegen.formula.frontend import builtins, checks, containers
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.frontend.loops.views import VIEW_FUNCTIONS
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.diagnostics import suggest_name
from gradsmith.codegen.spec.types import DEVICE, DTYPE, TENSOR

#: `x.NAME()` casts to this dtype, and `torch.NAME` is this dtype.
DTYPE_ALIASES = {
    "half": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "byte": "uint8",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "bool": "bool",
}
#: The attributes that equal a call of an op or a helper.
_ATTRIBUTE_FUNCTIONS = {
    "real": "torch.real",
    "imag": "torch.imag",
    "data": "aten.detach",
}
_TRANSPOSES = ("T", "H", "mT", "mH")
#: The in-place methods whose out-of-place form is an ATen op and not a method.
_FUNCTIONAL_OPS = {
    "normal_": "normal_functional",
    **{
        f"{name}_": name
        for name in (
            *("fill", "copy", "bernoulli", "uniform", "exponential", "cauchy"),
            *("log_normal", "geometric", "random"),
        )
    },
}
#: These change the metadata of their receiver, which an assignment cannot express.
_METADATA_MUTATORS = (
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"),
    *("as_strided_", "resize_", "resize_as_", "set_", "detach_", "requires_grad_"),
)
#: The parameters of `to` that do not affect the values of its result.
_TRANSFER_OPTIONS = ("non_blocking", "copy", "memory_format")


def lower_attribute(
    lowerer: ExpressionLowerer, tree: ast.Attribute, tensor: Node
) -> Node:
    """Lower `tensor.NAME`."""
    name = tree.attr
    if name in builtins.TENSOR_ATTRIBUTES:
        return builtins.TENSOR_ATTRIBUTES[name](tensor)
    if name in _ATTRIBUTE_FUNCTIONS:
        return lowerer.call_function(tree, _ATTRIBUTE_FUNCTIONS[name], [tensor], {})
    if name not in _TRANSPOSES:
        names = [*builtins.TENSOR_ATTRIBUTES, *_ATTRIBUTE_FUNCTIONS, *_TRANSPOSES]
        fix = suggest_name(name, names, f"use one of {', '.join(names)}")
        raise lowerer.make_error(tree, f"a tensor has no attribute `{name}` here", fix)
    if name.startswith("m"):
        dims = builder.make_int(-2), builder.make_int(-1)
        result = lowerer.call_aten(tree, "transpose", tensor, *dims)
    else:
        result = lowerer.call_aten(tree, "t", tensor)
    conjugated = name.endswith("H") and lowerer.call_builtin("conj", [result], {})
    return conjugated or result


def lower_conversion(
    lowerer: ExpressionLowerer,
    tree: ast.Call,
    name: str,
    args: Sequence[Node],
    keywords: Mapping[str, Node],
) -> Node | None:
    """Lower `x.to(...)`, `x.type(...)` or `x.float()`. Return None for other methods."""
    tensor, *operands = args
    if name in DTYPE_ALIASES and not operands:
        operands = [builtins.CONSTANTS[DTYPE_ALIASES[name]]]
    elif name == "cpu" and not operands:
        operands = [builtins.CONSTANTS["cpu"]]
    elif name not in ("to", "type"):
        return None
    operands += [v for key, v in keywords.items() if key not in _TRANSFER_OPTIONS]
    dtype = device = None
    for operand in operands:
        if operand.type == TENSOR:
            dtype, device = (
                builtins.TENSOR_ATTRIBUTES[key](operand) for key in ("dtype", "device")
            )
        elif operand.type.required == DTYPE:
            dtype = operand
        elif operand.type.required == DEVICE or operand.is_const("cpu"):
            device = builtins.CONSTANTS["cpu"] if operand.is_const("cpu") else operand
        elif operand.type not in (types.NONE, types.BOOL):
            requirement = "needs a dtype, a device or a tensor"
            raise lowerer.make_type_error(tree, requirement, operand)
    result = tensor
    if device and device is not builtins.TENSOR_ATTRIBUTES["device"](tensor):
        result = _move_to_device(lowerer, result, device)
    if dtype:
        cast = lowerer.call_builtin("cast", [result, builder.unwrap(dtype)], {})
        assert cast is not None
        result = builder.make_if(builder.make_is_none(dtype), result, cast)
    if keywords.get("copy", builder.FALSE) is not builder.FALSE:
        result = lowerer.call_aten(tree, "clone", result)
    return result


def _move_to_device(lowerer: ExpressionLowerer, tensor: Node, device: Node) -> Node:
    current = builtins.TENSOR_ATTRIBUTES["device"](tensor)
    is_same = builder.make_or(
        builder.make_is_none(device),
        builder.make_node(OpKind.EQ, types.BOOL, current, builder.unwrap(device)),
    )
    device_copy = lowerer.context.call_aten("_to_copy", tensor, device=device)
    return builder.make_if(is_same, tensor, device_copy)


def lower_tensor_literal(
    lowerer: ExpressionLowerer,
    tree: ast.Call,
    name: str,
    args: Sequence[Node],
    keywords: Mapping[str, Node],
) -> Node:
    """Lower `torch.tensor`, `torch.as_tensor` or `x.new_tensor`."""
    options = {}
    if name == "new_tensor":
        reference, *args = args
        options = {
            key: builtins.TENSOR_ATTRIBUTES[key](reference)
            for key in ("dtype", "device")
        }
    options |= {key: v for key, v in keywords.items() if v.type != types.NONE}
    if len(args) != 1 or not options.keys() <= {"dtype", "device"}:
        fix = f"call it as `{name}(data, dtype=..., device=...)`"
        raise lowerer.make_error(tree, f"cannot read this call of `{name}`", fix)
    data = args[0]
    if data.type != TENSOR:
        return containers.make_tensor(lowerer, tree, data, **options)
    if name != "as_tensor":
        data = lowerer.call_aten(tree, "clone", lowerer.call_aten(tree, "detach", data))
    return lower_conversion(lowerer, tree, "to", [data], options) or data


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def lower_in_place(
    lowerer: ExpressionLowerer,
    tree: ast.Call,
    args: Sequence[Node],
    keywords: Mapping[str, Node],
    env: Environment,
    call_method: Callable[[str], Node],
) -> Node:
    """Lower `y.NAME_(...)` as `y[...] = y.NAME(...)`, and return the new value of `y`."""
    assert isinstance(tree.func, ast.Attribute)
    name, receiver, tensor = tree.func.attr, tree.func.value, args[0]
    if name in _METADATA_MUTATORS:
        if _find_storage_name(receiver) or name == "requires_grad_":
            fix = f"assign the result of an out-of-place method to `{ast.unparse(receiver)}`"
            raise lowerer.make_error(tree, f"`{name}` is not supported", fix)
        return call_method(name[:-1])
    if name == "zero_":
        result = lowerer.call_aten(tree, "fill", tensor, builder.make_int(0))
    elif name == "fill_diagonal_" and len(args) == 2 and not keywords:
        result = _fill_diagonal(lowerer, tree, *args)
    elif name == "bernoulli_" and not args[1:] and "p" not in keywords:
        half = builder.make_const(0.5, types.FLOAT)
        result = lowerer.call_function(tree, "aten.bernoulli", [tensor, half], keywords)
    elif name in _FUNCTIONAL_OPS:
        op_name = f"aten.{_FUNCTIONAL_OPS[name]}"
        result = lowerer.call_function(tree, op_name, args, keywords)
    else:
        result = call_method(name[:-1])
    if result.type != TENSOR:
        raise lowerer.make_type_error(tree, "must return a tensor", result)
    # `y.mul_(2).add_(1)` writes to `y` twice.
    while isinstance(receiver, ast.Call) and is_in_place(
        getattr(receiver.func, "attr", "")
    ):
        assert isinstance(receiver.func, ast.Attribute)
        receiver = receiver.func.value
    return _write_receiver(lowerer, tree, receiver, tensor, result, env)


def _fill_diagonal(
    lowerer: ExpressionLowerer, tree: ast.Call, matrix: Node, value: Node
) -> Node:
    text = "fill_diagonal_ supports only 2 dimensions"
    rank = builtins.TENSOR_ATTRIBUTES["ndim"](matrix)
    failure = builder.make_node(OpKind.NE, types.BOOL, rank, builder.make_int(2))
    checks.add_check(
        lowerer, failure, "NotImplementedError", checks.make_string(text), text
    )
    diagonal = lowerer.call_aten(tree, "diagonal", matrix)
    filled = lowerer.call_aten(tree, "fill", diagonal, value)
    return lowerer.call_aten(tree, "diagonal_scatter", matrix, filled)


def _write_receiver(
    lowerer: ExpressionLowerer,
    tree: ast.Call,
    receiver: ast.expr,
    tensor: Node,
    result: Node,
    env: Environment,
) -> Node:
    """Store `result` in `receiver`, whose value is `tensor`, and return the new value."""
    if _find_storage_name(receiver) is None:
        return builder.make_node(OpKind.FIT, TENSOR, result, tensor)
    if env is not lowerer.variables:
        message = (
            "an in-place method cannot be part of a conditional or a comprehension"
        )
        raise lowerer.make_error(tree, message, "call it in a statement of its own")
    match receiver:
        case ast.Call(ast.Attribute(source, "diagonal")) if tensor.is_call_to(
            "diagonal"
        ):
            base, *dims = tensor.args
            diagonal = builder.make_node(OpKind.FIT, TENSOR, result, tensor)
            result = lowerer.call_aten(tree, "diagonal_scatter", base, diagonal, *dims)
            _write_receiver(lowerer, tree, source, base, result, env)
            return diagonal
    ellipsis = ast.copy_location(ast.Constant(...), tree)
    target = ast.copy_location(ast.Subscript(receiver, ellipsis, ast.Store()), tree)
    lowerer.statements.assign(target, result, env)
    return lowerer.lower(receiver, env)


def _find_storage_name(tree: ast.expr) -> str | None:
    """Return the variable whose memory the value `tree` may share, or None."""
    match tree:
        case ast.Name(name):
            return name
        case ast.Subscript(value) | ast.Attribute(value):
            return _find_storage_name(value)
        case ast.Call(ast.Attribute(value, name), args) if name in VIEW_FUNCTIONS:
            is_function = ast.unparse(value) == "torch" and args
            return _find_storage_name(args[0] if is_function else value)
    return None
