"""Observes the code and the native calls that a model runs, through `sys.monitoring`."""

import copy
import dataclasses
import gc
import json
import linecache
import logging
import operator
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from sys import monitoring
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from gradsmith import internals
from gradsmith.errors import GradsmithError, UnsupportedError
from gradsmith.graph.ir.operators import parse_op_names
from gradsmith.graph.python_state.accessors import StateAccessor
from gradsmith.graph.python_state.bytecode import compares_with_tensor_class, find_names
from gradsmith.graph.python_state.code_classification import (
    Provenance,
    classify_file,
    classify_module,
    find_impure_function,
)
from gradsmith.graph.python_state.snapshot import StateSnapshot
from gradsmith.graph.python_state.templates import contains_traced_value
from gradsmith.graph.tracing.traced_tensor import TracedTensor

#: Tool ids that Python does not reserve come first.
_TOOL_IDS = (4, 3, 5, 2)
#: Functions that access an attribute of their first argument by its name.
_NAME_LOOKUPS = frozenset(map(id, (getattr, hasattr, setattr, delattr)))
#: Functions that can read every attribute of their first argument.
_REFLECTION = frozenset(
    map(
        id,
        (vars, dir, repr, str, copy.copy, copy.deepcopy, pickle.dumps, json.dumps)
        + (dataclasses.asdict, dataclasses.astuple, dataclasses.replace),
    )
)
_GENERATOR_STATE_METHODS = ("manual_seed", "seed", "get_state", "set_state")
_GRAD_MODE_SWITCHES = (
    torch.enable_grad.__enter__.__code__,
    torch.set_grad_enabled.__init__.__code__,
)
_AUTOGRAD_STATE_NAMES = parse_op_names("""
    is_grad_enabled is_inference_mode_enabled is_inference requires_grad requires_grad_
    detach_ grad_fn is_leaf needs_input_grad
    """)
_MODULE_CONSTRUCTOR = nn.Module.__init__.__code__
_IMPORT_FUNCTION = "_find_and_load"
_TORCH_RANDOM_FILE = torch.random.__file__


class ExecutionMonitor:
    """Extends `snapshot` before each code object first runs, and notes impure calls."""

    def __init__(
        self, snapshot: StateSnapshot, raise_unsupported: Callable[[str], Any]
    ) -> None:
        self._snapshot, self._raise_unsupported = snapshot, raise_unsupported
        #: The native functions that ran whose results or effects cannot be guarded.
        self.impure_calls: set[str] = set()
        #: Whether the model's code may depend on grad mode.
        self.reads_grad_mode = False
        #: The getters of PyTorch's global settings that the model called.
        self.setting_getters: set[Callable[[], Any]] = set()
        #: The modules that the model constructed, by id.
        self.new_modules: dict[int, nn.Module] = {}
        #: The `lru_cache` functions that the model called, and their earlier misses.
        self._memoized_functions: dict[Any, int] = {}
        self._tracked_code: dict[int, CodeType] = {}
        self._pure_functions: dict[int, Any] = {}
        self._thread = threading.get_ident()
        self._import_frame: FrameType | None = None
        self._unmodified: list[StateAccessor] = []
        self._tool_id = 0
        #: The tracer's errors whose latest handler was the model's own code, by id.
        self._caught_errors: dict[int, BaseException] = {}

    @contextmanager
    def observe(self) -> Iterator[None]:
        free_ids = [i for i in _TOOL_IDS if monitoring.get_tool(i) is None]
        if not free_ids:
            raise GradsmithError(
                "A build needs a sys.monitoring tool id; none is free."
            )
        tool_id = self._tool_id = free_ids[0]
        events = monitoring.events
        try:
            monitoring.use_tool_id(tool_id, "gradsmith")
            monitoring.register_callback(tool_id, events.PY_START, self._handle_start)
            monitoring.register_callback(tool_id, events.CALL, self._handle_call)
            monitoring.register_callback(
                tool_id, events.PY_RETURN, self._handle_import_end
            )
            monitoring.register_callback(
                tool_id, events.EXCEPTION_HANDLED, self._handle_exception
            )
            monitoring.set_events(tool_id, events.PY_START | events.EXCEPTION_HANDLED)
            monitoring.restart_events()
            yield
        finally:
            monitoring.free_tool_id(tool_id)
        for error in self._caught_errors.values():
            raise UnsupportedError(
                f"{error} The model caught this error, which eager does not raise."
            ) from error

    def clear_memoized_traced_values(self) -> None:
        """Clear each `lru_cache` in which the trace left a tensor without values."""
        for function, miss_count in self._memoized_functions.items():
            if function.cache_info().misses != miss_count and contains_traced_value(
                gc.get_referents(function), self._snapshot.objects
            ):
                function.cache_clear()

    def _handle_start(self, code: CodeType, offset: int) -> Any:
        if threading.get_ident() != self._thread:
            return None
        provenance = classify_file(code.co_filename)
        if provenance is Provenance.GRADSMITH:
            return monitoring.DISABLE
        frame = sys._getframe(1)
        if provenance is Provenance.RUNTIME:
            return self._handle_runtime_start(code, frame)
        if _is_untracked_generated_method(frame):
            return monitoring.DISABLE
        if code is internals.modules.call_module.__code__:  # see `add_module_dispatch`
            return monitoring.DISABLE
        if code is _MODULE_CONSTRUCTOR:
            module = frame.f_locals["self"]
            self.new_modules[id(module)] = module
            return None
        if provenance is Provenance.STDLIB and (
            frame.f_back is None or id(frame.f_back.f_code) not in self._tracked_code
        ):
            return None  # the tracer uses these modules too
        if provenance is Provenance.PURE_STDLIB:
            self._tracked_code[id(code)] = code
            self._snapshot.add_attribute_names(find_names(code).attributes)
            return monitoring.DISABLE
        if _is_incidental(frame):
            return None
        self._tracked_code[id(code)] = code
        names = find_names(code)
        if provenance is Provenance.STDLIB and frame.f_globals is not vars(os):
            # Restoring the globals of `threading` or `logging` would corrupt them.
            self._snapshot.add_attribute_names(names.attributes)
        else:
            self._snapshot.add_code(code, names, frame.f_globals)
        if provenance is not Provenance.TORCH or "getattr" in names.globals.loaded:
            monitoring.set_local_events(self._tool_id, code, monitoring.events.CALL)
        if provenance is Provenance.TORCH:
            return monitoring.DISABLE
        if not _AUTOGRAD_STATE_NAMES.isdisjoint(names.attributes.loaded):
            self.reads_grad_mode = True
        if "__dict__" not in code.co_names:
            return monitoring.DISABLE
        if provenance is Provenance.USER:
            self._snapshot.read_all_namespaces()
            return monitoring.DISABLE
        for argument in frame.f_locals.values():
            self._snapshot.read_all_attributes(argument)
        return None  # the next call may have other arguments

    def _handle_exception(
        self, code: CodeType, offset: int, error: BaseException
    ) -> None:
        if threading.get_ident() != self._thread or not (
            isinstance(error, UnsupportedError)
            or isinstance(error, RuntimeError)
            and internals.fake_tensors.is_data_dependent_guard_error(error)
        ):
            return
        if classify_file(code.co_filename) in (Provenance.USER, Provenance.LIBRARY):
            self._caught_errors[id(error)] = error
        else:
            self._caught_errors.pop(id(error), None)

    def _handle_runtime_start(self, code: CodeType, frame: FrameType) -> Any:
        if code.co_name == _IMPORT_FUNCTION:
            if not _is_incidental(frame.f_back):
                self._import_frame = frame
                self._snapshot.track_filled_dicts(is_initial=False)
                self._unmodified = self._snapshot.find_unmodified()
                monitoring.set_local_events(
                    self._tool_id, code, monitoring.events.PY_RETURN
                )
            return None
        if code in _GRAD_MODE_SWITCHES:
            caller = frame.f_back.f_code if frame.f_back else code
            if classify_file(caller.co_filename) is not Provenance.GRADSMITH:
                self.reads_grad_mode = True
            return None
        if code.co_filename == _TORCH_RANDOM_FILE:
            monitoring.set_local_events(self._tool_id, code, monitoring.events.CALL)
        return monitoring.DISABLE

    def _handle_import_end(self, code: CodeType, offset: int, module: Any) -> None:
        """An import runs only once, so what it registered must not be undone."""
        if sys._getframe(1) is self._import_frame:
            self._import_frame = None
            for accessor in self._unmodified:
                accessor.before = accessor.read()
            self._snapshot.track_filled_dicts(is_initial=True)

    def _handle_call(
        self, code: CodeType, offset: int, function: Any, first_argument: Any
    ) -> Any:
        if threading.get_ident() != self._thread:
            return None
        identity = id(function)
        if identity in _NAME_LOOKUPS:
            if offset in find_names(code).constant_name_calls:
                return monitoring.DISABLE
            self._snapshot.read_all_attributes(first_argument)
        elif identity in _REFLECTION or type(function) is operator.attrgetter:
            if first_argument is not monitoring.MISSING:
                self._snapshot.read_all_attributes(first_argument)
            if type(function) is operator.attrgetter or function is copy.deepcopy:
                self._snapshot.read_all_namespaces()
        elif function is type and isinstance(first_argument, TracedTensor):
            is_user_code = classify_file(code.co_filename) is Provenance.USER
            if is_user_code and compares_with_tensor_class(code, offset):
                self._raise_unsupported(
                    "type() of a traced tensor is not the class that eager has; use "
                    "isinstance"
                )
        elif function is globals:
            self._snapshot.read_all_globals(sys._getframe(1).f_globals)
        elif hasattr(type(function), "cache_info"):
            self._memoized_functions.setdefault(function, function.cache_info().misses)
        elif (
            isinstance(function, nn.Module)
            or identity in self._pure_functions
            or self._classify_call(function, first_argument)
        ) and classify_file(code.co_filename) is not Provenance.USER:
            # Observing each call slows a build. Only user code is expected to call
            # both pure and impure functions from one instruction.
            return monitoring.DISABLE
        return None

    def _classify_call(self, function: Any, first_argument: Any) -> bool:
        """Record the effect of a call, and return whether it has none."""
        is_routine = type(function).__module__ == "builtins"
        name = getattr(function, "__name__", "") if is_routine else ""
        if name in _GENERATOR_STATE_METHODS:
            receiver = getattr(function, "__self__", first_argument)
            if isinstance(receiver, torch.Generator):
                self._raise_unsupported(
                    f"a graph cannot call {name}() of a torch.Generator; use "
                    "torch.manual_seed or torch.random.fork_rng"
                )
        if function is torch.is_grad_enabled:
            self.reads_grad_mode = True
        elif (impure_name := find_impure_function(function)) is not None:
            if not _is_incidental(sys._getframe(2)):  # the frame that makes the call
                self.impure_calls.add(impure_name)
        elif first_argument is monitoring.MISSING and _is_setting_getter(
            function, name
        ):
            self.setting_getters.add(function)
        else:
            self._pure_functions[id(function)] = function
        return id(function) in self._pure_functions


def _is_untracked_generated_method(frame: FrameType) -> bool:
    """Whether `frame` runs a generated method of a class whose state is not the model's.

    Dataclasses and named tuples have such methods, whose filename looks like user code.
    """
    code, module_name = frame.f_code, str(frame.f_globals.get("__name__"))
    if code.co_filename != "<string>":
        return False
    if module_name.startswith("namedtuple_"):
        module_name = getattr(frame.f_locals.get("_cls"), "__module__", "")
    elif not code.co_qualname.startswith("__create_fn__."):
        return False
    provenance = classify_module(sys.modules.get(module_name))
    return provenance in (Provenance.RUNTIME, Provenance.GRADSMITH)


def _is_incidental(frame: FrameType | None) -> bool:
    """Whether `frame` runs for an import, a traceback's source, or PyTorch's logging."""
    is_logging = False
    while frame is not None:
        provenance = classify_file(frame.f_code.co_filename)
        if frame.f_code.co_name == _IMPORT_FUNCTION or frame.f_globals is vars(
            linecache
        ):
            return True
        if provenance is Provenance.GRADSMITH:
            return is_logging
        if is_logging and provenance is Provenance.RUNTIME:
            return True
        is_logging = frame.f_globals is vars(logging)
        frame = frame.f_back
    return False


def _is_setting_getter(function: Any, name: str) -> bool:
    module = getattr(function, "__module__", None) or ""
    return (
        name.startswith("get_")
        and module == "torch"
        and name not in ("get_rng_state", "get_device_module")
    )
