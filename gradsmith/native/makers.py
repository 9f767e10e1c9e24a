"""Runs C++ grad makers from Python, on real or traced tensors."""

import ctypes
import functools
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gradsmith import internals
from gradsmith.errors import BuildError, UnsupportedError
from gradsmith.makers import OpRule
from gradsmith.makers.base import NeedsInputGrad
from gradsmith.native.library import find_library, load_library

_ATEN_PACKAGE_PREFIX = "gradsmith.generated.aten."
_operator_indices = itertools.count()


def run_cpp_maker(
    rule: OpRule,
    arguments: Sequence[Any],
    results: Sequence[Any],
    result_grads: Sequence[Any],
    needs: NeedsInputGrad,
    composite: bool = False,
) -> list[Any]:
    """Return the input gradients from the C++ equivalent of `rule.maker(...).run`.

    The maker is compiled on first use. Raise `UnsupportedError` if it rejects the call.
    """
    needs_masks = [[need] if isinstance(need, bool) else list(need) for need in needs]
    call = (*arguments, *results, *result_grads, needs_masks, composite)
    try:
        gradient_lists = internals.dispatch.expand_composite(
            _register_maker_operator(rule), call, {}
        )
    except NotImplementedError as error:
        raise UnsupportedError(str(error)) from None
    return [
        (
            (gradients or None)
            if isinstance(argument, list | tuple)
            else next(iter(gradients), None)
        )
        for argument, gradients in zip(arguments, gradient_lists, strict=True)
    ]


@functools.cache
def _load_module_library(module: ModuleType) -> ctypes.CDLL:
    file = Path(str(module.__file__))
    package = file.parents[1]
    # All ATen rules take minutes to compile, so build only this module's unit.
    unit = file.stem if module.__name__.startswith(_ATEN_PACKAGE_PREFIX) else None
    if (path := find_library(package) or find_library(package, unit)) is None:
        from gradsmith.native.build import build_library

        source = package / "cpp" / (f"{unit}.cpp" if unit else "")
        print(f"gradsmith: compiling {source}, once", file=sys.stderr)
        path = build_library(package, unit=unit)
    return load_library(path)


@functools.cache
def _register_maker_operator(rule: OpRule) -> Any:
    """Register the maker as an operator, so that the dispatcher converts its arguments."""
    schema = internals.dispatch.get_schema(internals.library.get_operator(rule.op))
    parameter_types = [
        _format_schema_type(argument.real_type) for argument in schema.arguments
    ]
    result_types = [
        _format_schema_type(result.real_type).replace("Tensor[]", "Tensor?[]")
        for result in schema.returns
    ]
    parameter_types += [
        schema_type if schema_type.endswith("?") else f"{schema_type}?"
        for schema_type in result_types
    ] * 2
    parameters = "".join(
        f"{schema_type} a{index}, " for index, schema_type in enumerate(parameter_types)
    )
    name = f"gradsmith_makers::maker_{next(_operator_indices)}"
    declaration = f"{name}({parameters}bool[][] needs, bool composite) -> Tensor?[][]"
    library = _load_module_library(sys.modules[rule.package])
    expose_maker = library.gradsmith_expose_maker
    expose_maker.restype = ctypes.c_bool
    if not expose_maker(
        rule.op.encode(), declaration.encode(), ctypes.c_size_t(len(result_types))
    ):
        raise BuildError(f"{rule.package} has no C++ maker for {rule.op}")
    return internals.library.get_operator(name)


def _format_schema_type(schema_type: Any) -> str:
    if isinstance(schema_type, torch.OptionalType | torch.ListType):
        return _format_schema_type(schema_type.getElementType()) + (
            "[]" if schema_type.kind() == "ListType" else "?"
        )
    type_names = {"NumberType": "Scalar", "SymIntType": "SymInt", "IntType": "SymInt"}
    return type_names.get(schema_type.kind(), str(schema_type))
