"""Decides from its bytecode whether one trace of a backward is valid for every call."""

import builtins
import dis
import math
from collections.abc import Collection
from types import CodeType, FunctionType
from typing import Any

import torch

from gradsmith import internals
from gradsmith.graph.ir.operators import aten, parse_op_names

_PURE_MODULES = (torch, torch.nn, torch.nn.functional, math)
_PURE_BUILTINS = parse_op_names("""
    abs all any bool enumerate float int isinstance len list max min pow range reversed
    round slice sorted sum tuple zip
    """)
_PURE_ATTRIBUTES = parse_op_names("""
    Size Tensor append aten default eps fft finfo functional inf linalg nan nn no_grad
    ops special tensor tiny
    needs_input_grad saved_tensors
    """)
#: These attributes differ between a traced tensor and the one that eager's backward
#: gets.
_AUTOGRAD_STATE = parse_op_names("requires_grad requires_grad_ is_leaf grad grad_fn")
_SIDE_EFFECT_OPCODES = parse_op_names("""
    STORE_GLOBAL DELETE_GLOBAL STORE_ATTR DELETE_ATTR IMPORT_NAME LOAD_BUILD_CLASS
    """)


def is_pure(function: Any, context_names: Collection[str]) -> bool:
    """Return whether `function` uses only tensor operators, arithmetic and `context_names`.

    Its closure and defaults are checked by `ClosureTemplate.is_constant`.
    """
    return isinstance(function, FunctionType) and _is_pure_code(
        function.__code__, function.__globals__, context_names
    )


def _is_pure_code(
    code: CodeType, global_variables: dict[str, Any], context_names: Collection[str]
) -> bool:
    for instruction in dis.get_instructions(code):
        opname, name = instruction.opname, instruction.argval
        if opname in _SIDE_EFFECT_OPCODES:
            return False
        if opname == "STORE_DEREF" and name in code.co_freevars:
            return False
        if opname == "LOAD_GLOBAL" and not _is_pure_global(name, global_variables):
            return False
        if opname == "LOAD_ATTR" and not (
            name in context_names or _is_pure_attribute(name)
        ):
            return False
    nested = (item for item in code.co_consts if isinstance(item, CodeType))
    return all(_is_pure_code(item, global_variables, context_names) for item in nested)


def _is_pure_global(name: str, global_variables: dict[str, Any]) -> bool:
    if name not in global_variables:
        return name in _PURE_BUILTINS and hasattr(builtins, name)
    return any(global_variables[name] is module for module in _PURE_MODULES)


def _is_pure_attribute(name: str) -> bool:
    if name in _AUTOGRAD_STATE or name.startswith("__"):
        return False
    return (
        name in _PURE_ATTRIBUTES
        or name in internals.tensor_attributes.RECORDED
        or name in internals.tensor_attributes.METADATA
        or hasattr(math, name)
        or isinstance(vars(torch).get(name), torch.dtype)
        or (hasattr(aten, name) and not name.startswith("_print"))
    )
