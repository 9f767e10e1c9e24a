"""Checks that the installed PyTorch has the private names and schemas that gradsmith uses.

torch_api.json records them as the tested version has them, and `make torch-api` rewrites it.
"""

import functools
import inspect
import itertools
import json
import pkgutil
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from gradsmith.errors import GradsmithError, IncompatibleTorchError
from gradsmith.version import __version__

API_PATH = Path(__file__).with_name("torch_api.json")
_EXPECTED = json.loads(API_PATH.read_bytes())
#: Matches `aten.sum.dim_IntList` in code, and "aten::sum.dim_IntList" in a registration.
_OPERATOR_REFERENCE = re.compile(r"aten(?:\.|::)(\w+(?:\.\w+)?)")
#: The private names that torch 2.11 lacks. Generated ops run without them.
_RECENT_NAMES = {
    "torch._C._remove_obj_from_tls",
    "torch._higher_order_ops.utils._hop_compile_and_call",
    "torch.compiler._compile_session_context",
    "torch.distributions.distribution._all_true_or_runtime_assert.__code__",
}
#: Capture reads the bytecode of this version of Python and later ones.
_GRAPH_PYTHON_VERSION = 3, 14


def make_incompatibility_error(mismatches: Iterable[str]) -> IncompatibleTorchError:
    tested_version = _EXPECTED["tested_version"]
    details = "".join(f"\n  - {mismatch}" for mismatch in mismatches)
    return IncompatibleTorchError(
        f"gradsmith {__version__} was tested with torch {tested_version}, and the "
        f"installed torch {torch.__version__} differs in what it relies on:{details}\n"
        f"Install torch=={tested_version}, or upgrade gradsmith."
    )


def resolve_name(name: str) -> Any:
    """Return the object at a dotted path. `Type().attribute` reads a new instance."""
    path, _, instance_path = name.partition("().")
    if instance_path:
        instance = resolve_name(path)()
        return functools.reduce(getattr, instance_path.split("."), instance)
    return pkgutil.resolve_name(path)


def get_parameters(target: Any) -> list[str] | None:
    """Return the parameters of a Python function, with `=` after each optional one."""
    if not inspect.isfunction(target):
        return None
    return [
        re.sub("=.*", "=", str(parameter.replace(annotation=parameter.empty)))
        for parameter in inspect.signature(target).parameters.values()
    ]


def _accepts_same_calls(actual: list[str], expected: list[str]) -> bool:
    """Appended optional parameters are compatible, and so is a `*args` wrapper."""
    if any(re.match(r"\*\w", parameter) for parameter in actual):
        return True
    appended = actual[len(expected) :]
    return actual[: len(expected)] == expected and all(
        parameter.endswith("=") or parameter.startswith("**") for parameter in appended
    )


def _find_name_mismatch(name: str, expected: list[str] | None) -> str | None:
    try:
        actual = get_parameters(resolve_name(name))
    except (AttributeError, ImportError):
        return f"{name} does not exist"
    if expected is None or actual is None or _accepts_same_calls(actual, expected):
        return None
    return f"{name} takes ({', '.join(actual)}), expected ({', '.join(expected)})"


def find_operator_names(source: str) -> set[str]:
    """Return the ATen overloads that `source` names, as "aten::sum.dim_IntList"."""
    names = _OPERATOR_REFERENCE.findall(source)
    return {f"aten::{name.removesuffix('.default')}" for name in names}


def find_schema(operator_name: str) -> torch.FunctionSchema | None:
    name, _, overload = operator_name.partition(".")
    try:
        return torch._C._get_schema(name, overload)
    except RuntimeError:
        return None


def format_schema(schema: torch.FunctionSchema | None) -> str:
    """`SymInt` and `int` accept the same calls, so both are printed as `int`."""
    return str(schema).replace("SymInt", "int")


def _raise_on_mismatch(results: Iterable[str | None]) -> None:
    if mismatches := [result for result in results if result is not None]:
        raise make_incompatibility_error(mismatches)


def check_graph_requirements() -> None:
    """Raise unless this Python and this torch can capture graphs."""
    if sys.version_info < _GRAPH_PYTHON_VERSION:
        raise GradsmithError(
            "Building graphs needs Python {}.{} or later, and this is {}.{}. Generated "
            "ops work on this version.".format(
                *_GRAPH_PYTHON_VERSION, *sys.version_info[:2]
            )
        )
    check_names()


def check_names() -> None:
    """Raise one error for all private names and operators that are absent or changed."""
    private_names = (_find_name_mismatch(*item) for item in _EXPECTED["names"].items())
    operators = (
        f"{name} does not exist"
        for name in _EXPECTED["schemas"]
        if find_schema(name) is None
    )
    _raise_on_mismatch(itertools.chain(private_names, operators))


@functools.cache
def import_private_name(name: str) -> Any:
    """Check and return a name whose module is too slow to import at start-up."""
    _raise_on_mismatch([_find_name_mismatch(name, _EXPECTED["lazy_names"][name])])
    return resolve_name(name)


def check_schemas(operator_names: Iterable[str]) -> None:
    """Raise if one of these operators has changed.

    Schemas are checked where they are used, so that a change in one CUDA kernel does
    not stop the programs that never call it.
    """
    expected = _EXPECTED["schemas"]
    _raise_on_mismatch(
        f"the schema is {actual}, expected {expected[name]}"
        for name in sorted(operator_names)
        if name in expected
        and (actual := format_schema(find_schema(name))) != expected[name]
    )


# The package imports this module before those that use the names.
if any(
    _find_name_mismatch(name, parameters)
    for name, parameters in _EXPECTED["names"].items()
    if name not in _RECENT_NAMES
):
    check_names()
