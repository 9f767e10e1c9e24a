"""Classifies code by its file, and native functions by their effects."""

import os
import sysconfig
from enum import Enum, auto
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from gradsmith.graph.ir.operators import parse_op_names
from gradsmith.graph.tracing.source_location import LIBRARY_DIRECTORIES

_TORCH_DIRECTORY, _GRADSMITH_DIRECTORY = LIBRARY_DIRECTORIES
_STDLIB_DIRECTORY = sysconfig.get_path("stdlib") + os.sep
_TORCH_MODEL_PACKAGES = frozenset(("nn", "optim", "distributions", "ao"))
_SYMBOLIC_PACKAGES = frozenset(("sympy", "mpmath"))
#: Standard modules whose own state and calls do not affect a result.
_PURE_STDLIB_MODULES = parse_op_names("""
    abc annotationlib ast collections _collections_abc contextlib copy copyreg dataclasses
    enum fractions functools inspect linecache numbers operator re types typing weakref
    _weakrefset warnings _py_warnings
    """)
#: Packages whose native functions depend on and modify only their arguments.
_PURE_NATIVE_PACKAGES = _PURE_STDLIB_MODULES | parse_op_names("""
    array builtins cmath itertools math numpy torch _abc _bisect _collections _contextvars
    _functools _heapq _json _multiprocessing _operator _sre _struct _thread _typing
    _warnings _weakref
    """)
_IMPURE_NATIVE_FUNCTIONS = parse_op_names("""
    builtins.print builtins.input builtins.breakpoint numpy.fromfile numpy.tofile
    torch.initial_seed torch.data_ptr torch.from_file _thread.start_new_thread
    _thread.start_joinable_thread
    """)
_PURE_SYS_FUNCTIONS = frozenset(("_getframe", "exc_info", "exception", "intern"))


class Provenance(Enum):
    USER = auto()
    #: An installed package, or generated code.
    LIBRARY = auto()
    #: The parts of PyTorch that models are made of.
    TORCH = auto()
    STDLIB = auto()
    PURE_STDLIB = auto()
    #: The rest of PyTorch, and SymPy. Their state is not the model's.
    RUNTIME = auto()
    GRADSMITH = auto()


@cache
def classify_file(path: str) -> Provenance:
    if path.startswith(_GRADSMITH_DIRECTORY):
        return Provenance.GRADSMITH
    if path.startswith(_TORCH_DIRECTORY):
        is_model_code = _get_package(path, _TORCH_DIRECTORY) in _TORCH_MODEL_PACKAGES
        return Provenance.TORCH if is_model_code else Provenance.RUNTIME
    if "-packages" + os.sep in path:
        is_symbolic = _get_package(path, "-packages" + os.sep) in _SYMBOLIC_PACKAGES
        return Provenance.RUNTIME if is_symbolic else Provenance.LIBRARY
    for prefix in (_STDLIB_DIRECTORY, "<frozen "):
        if path.startswith(prefix):
            package = _get_package(path, prefix)
            if package == "importlib":
                return Provenance.RUNTIME
            is_pure = package in _PURE_STDLIB_MODULES
            return Provenance.PURE_STDLIB if is_pure else Provenance.STDLIB
    return Provenance.LIBRARY if path.startswith("<eval_with_key>") else Provenance.USER


def classify_module(module: ModuleType | None) -> Provenance:
    namespace = vars(module) if isinstance(module, ModuleType) else {}
    if path := namespace.get("__file__"):
        return classify_file(path)
    is_native = getattr(namespace.get("__spec__"), "origin", None) == "built-in"
    if str(namespace.get("__name__")).partition(".")[0] == "torch":
        return Provenance.RUNTIME
    return Provenance.STDLIB if is_native else Provenance.USER


def _get_package(path: str, prefix: str) -> str:
    first_component = path.rpartition(prefix)[2].partition(os.sep)[0]
    return first_component.partition(".")[0].removesuffix(">")


def find_impure_function(function: Any) -> str | None:
    """Return the name of `function` if it is native and not known to be pure.

    Python functions return None: the calls in their bodies are classified as they run.
    """
    while isinstance(function, (MethodType, partial)):
        function = function.func if isinstance(function, partial) else function.__func__
    if isinstance(function, type) or isinstance(type(function).__call__, FunctionType):
        return None
    if isinstance(function, FunctionType) or hasattr(type(function), "cache_info"):
        return None
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__objclass__", None)
    module = getattr(owner or function, "__module__", None)
    if module is None:
        receiver = getattr(function, "__self__", function)
        owner = receiver if isinstance(receiver, type) else type(receiver)
        module = next(
            (base.__module__ for base in reversed(owner.__mro__) if name in vars(base)),
            owner.__module__,
        )
    package = module.partition(".")[0]
    is_pure = (
        package in _PURE_NATIVE_PACKAGES
        and f"{package}.{name}" not in _IMPURE_NATIVE_FUNCTIONS
        and not module.startswith("numpy.random")
    ) or (package == "sys" and name in _PURE_SYS_FUNCTIONS)
    return None if is_pure else f"{module}.{name}"
