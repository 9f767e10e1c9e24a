"""Runs a model once on traced tensors, and returns the recorded program."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from gradsmith import internals
from gradsmith.errors import GradsmithError, UnsupportedError
from gradsmith.graph.autodiff.program import Program
from gradsmith.graph.capture.arguments import Arguments
from gradsmith.graph.capture.autograd_interception import AutogradInterceptor
from gradsmith.graph.capture.patches import make_function_patches
from gradsmith.graph.capture.result import CaptureResult, StateReads
from gradsmith.graph.capture.tensor_effects import collect_results
from gradsmith.graph.capture.tensor_state import LiftedInput, TensorRecord, TensorState
from gradsmith.graph.ir.graph import GraphArgument
from gradsmith.graph.ir.node import CustomGradient, Value
from gradsmith.graph.ir.pytree import LEAF, flatten
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.python_state.accessors import PropertyAccessor
from gradsmith.graph.python_state.code_classification import Provenance, classify_file
from gradsmith.graph.python_state.monitor import ExecutionMonitor
from gradsmith.graph.python_state.side_effects import (
    SideEffects,
    StateWrite,
    get_modified_object,
    undo_writes,
)
from gradsmith.graph.python_state.templates import contains_traced_value
from gradsmith.graph.tracing.options import BuildOptions
from gradsmith.graph.tracing.session import (
    activate_tracer,
    get_autocast_state,
    raise_pending_interrupt,
    restrict_to_current_thread,
)
from gradsmith.graph.tracing.source_location import SourceLocator
from gradsmith.graph.tracing.tape import Tape
from gradsmith.graph.tracing.traced_tensor import TensorIndexMode
from gradsmith.graph.tracing.tracer import Tracer

#: Tracing functions for modules whose `forward` lacks their custom gradients.
MODULE_TRACERS: WeakKeyDictionary[nn.Module, Callable[..., Any]] = WeakKeyDictionary()
_KIND_ORDER = list(Kind)
#: A trace that reads one of these attributes is valid only for the same tensor objects.
_VIEW_ATTRIBUTES = internals.tensors.BASE_ATTRIBUTE, internals.tensors.IS_VIEW_METHOD
_IDENTITY_ATTRIBUTES = "grad", *_VIEW_ATTRIBUTES


def capture_model(
    model: Callable[..., Any],
    arguments: Arguments,
    wrt: Sequence[Any] | None,
    options: BuildOptions,
    grad_mode: bool = True,
) -> CaptureResult:
    """Trace the next call of `model`, and undo its writes to Python state.

    Raises `UnsupportedError` if a graph cannot represent the call.
    """

    def run(specializes_scalars: bool = False) -> CaptureResult:
        model_capture = _ModelCapture(model, arguments, wrt, options)
        model_capture.state.specializes_scalars = specializes_scalars
        return model_capture.run(grad_mode)

    try:
        return run()
    except UnsupportedError as error:
        if internals.fake_tensors.is_data_dependent_guard_error(error.__cause__):
            # This mode slows every operator call, so only the retry uses it.
            with TensorIndexMode():
                return run()
        if arguments.is_real_call:
            # An earlier call may have stored a constant, such as the length of a cache.
            with suppress(UnsupportedError):
                return run(specializes_scalars=True)
        raise


class _ModelCapture:
    def __init__(
        self,
        model: Callable[..., Any],
        arguments: Arguments,
        wrt: Sequence[Any] | None,
        options: BuildOptions,
    ) -> None:
        self.model, self.arguments = model, arguments
        self.wrt, self.options, self.tape = wrt, options, Tape()
        self.tracer = Tracer(self.tape)
        self.source_locator = self.tracer.source_locator = SourceLocator()
        self.autograd = AutogradInterceptor(self.tracer, options)
        #: Stateless modules created during the call. Their nodes get the caller's path.
        self._anonymous_modules: set[nn.Module] = set()
        wrt_keys = {item if isinstance(item, str) else id(item) for item in wrt or ()}
        self.state = TensorState(self.tracer, arguments.device, wrt_keys)
        self.state.get_variable_names = cache(lambda: _find_variable_names(model))
        self.tracer.lift_tensor = self.state.lift
        self.snapshot = self.state.snapshot
        self.monitor = ExecutionMonitor(self.snapshot, self.tracer.raise_unsupported)
        self._argument_records: list[TensorRecord | None] = []
        self._outputs: list[Any] = []
        self._output_structure = LEAF

    def run(self, grad_mode: bool) -> CaptureResult:
        call = restrict_to_current_thread(
            self._call_module, internals.modules.call_module
        )
        autocast = get_autocast_state()
        with ExitStack() as stack:
            stack.enter_context(activate_tracer(self.tracer, autocast=True))
            stack.enter_context(internals.modules.intercept_modules(call))
            self.autograd.install(stack)
            stack.enter_context(internals.fake_tensors.enter_compile_session())
            stack.enter_context(_patch_is_compiling())
            for patch in make_function_patches(
                self.tracer, bool(self.arguments.dynamic)
            ):
                stack.enter_context(patch)
            error = None
            try:
                result, containers = self._trace(grad_mode)
            except Exception as raised:
                error = raised
            finally:
                tensor_writes = self.state.restore_tensors()
                writes = undo_writes(self.snapshot)
                self.monitor.clear_memoized_traced_values()
            if error is not None:
                self._apply_partial_writes(writes, error)
                raise error
            self._check_argument_aliases(writes, containers)
            sources = sorted(
                self.state.sources,
                key=lambda source: _KIND_ORDER.index(source.graph_argument.kind),
            )
            inputs = [source.traced for source in sources]
            effects = SideEffects(
                self.snapshot,
                result,
                writes,
                tensor_writes,
                inputs,
                containers,
                self._list_callbacks(),
            )
            reads = self._collect_reads(effects, autocast)
            captured = self._build_result(sources, reads, effects, grad_mode)
        self.snapshot.finish()
        self._record_global_settings(reads, grad_mode)
        return captured

    def _trace(self, grad_mode: bool) -> tuple[Any, list[Any]]:
        """Return the model's result, and the containers of its arguments."""
        snapshot, structure = self.snapshot, self.arguments.structure
        snapshot.add_module_dispatch()
        snapshot.visit(self.model, "")
        root = getattr(self.model, "__self__", self.model)
        if isinstance(root, nn.Module):
            self.state.lift_module(root, "")
        traced = [
            self._lift_argument(name, item) for name, item in self.arguments.leaves
        ]
        named_arguments = structure.unflatten(iter(traced))
        containers = list(structure.iterate_containers(named_arguments))
        snapshot.visit(named_arguments, "")
        torch.set_grad_enabled(grad_mode)
        with self.monitor.observe():
            result = self._run_model(named_arguments)
        self._check_arguments_unchanged(named_arguments, traced)
        leaves: list[tuple[str, Any]] = []
        self._output_structure = flatten(result, leaves)
        self._outputs = [leaf for _, leaf in leaves]
        for output in self._outputs:
            if isinstance(output, Tensor):  # lifts a tensor of the state
                self.tracer.get_alias(output)
        return result, containers

    def _apply_partial_writes(self, writes: list[StateWrite], error: Exception) -> None:
        """Apply the writes that a real call made before it raised `error`, as in eager."""
        if self.arguments.is_real_call and not isinstance(error, GradsmithError):
            for write in writes:
                if not contains_traced_value(write.contents, self.snapshot.objects):
                    write.apply(write.contents)

    def _check_argument_aliases(
        self, writes: list[StateWrite], copies: list[Any]
    ) -> None:
        """Raise if the model modifies a container that is both an argument and state.

        The model receives `copies` of the containers, while its state holds the
        originals.
        """
        modified_ids = {id(get_modified_object(write.accessor)) for write in writes}
        originals = self.arguments.list_example_containers() if writes else copies
        for original, duplicate in zip(originals, copies, strict=True):
            is_modified = not modified_ids.isdisjoint((id(original), id(duplicate)))
            if is_modified and id(original) in self.snapshot.objects:
                raise UnsupportedError(
                    f"The model modifies a {type(original).__name__} that is both an "
                    "argument and part of its state. Pass a copy."
                )

    def _list_callbacks(self) -> list[Any]:
        """Return the tensor hooks, and the context and backward of each Function."""
        callbacks: list[Any] = [hook.function for hook in self.tracer.hooks]
        for step in self.tape.steps:
            if isinstance(step, CustomGradient):
                callbacks += [
                    getattr(step.backward, x, None) for x in ("ctx", "method")
                ]
        return callbacks

    def _collect_reads(
        self, effects: SideEffects, autocast: dict[str, torch.dtype]
    ) -> StateReads:
        snapshot, shared_objects = self.snapshot, effects.template.shared_objects
        pins_tensors = any(map(snapshot.uses_name, _IDENTITY_ATTRIBUTES))
        input_ids = {id(source.real) for source in self.state.sources}
        for identity, record in self.state.records.items():
            record.is_pinned = pins_tensors or identity in shared_objects
            if identity not in input_ids:
                record.layout = record.read_layout(record.tensor)
        pins_arguments = self.tracer.reads_real_grad or any(
            map(snapshot.uses_name, _VIEW_ATTRIBUTES)
        )
        for argument in filter(None, self._argument_records):
            argument.is_pinned = pins_arguments
            argument.tensor = argument.tensor if pins_arguments else None
        for _, constant in self.arguments.structure.iterate_constants():
            if effects.writes or id(constant.value) in shared_objects:
                constant.requires_identity = True
        unguarded = sorted(self.monitor.impure_calls)
        unguarded += [f"`{x.path}`" for x in snapshot.iterators if x.consumed_count]
        if effects.template.is_single_use:
            unguarded.append("an object that its backward uses")
        for write in effects.writes:  # a native function may draw from a generator
            write.accessor.is_read |= isinstance(write.accessor, PropertyAccessor)
        return StateReads(
            snapshot,
            self.state.records,
            self._argument_records,
            autocast,
            {},
            self.monitor.reads_grad_mode,
            unguarded,
        )

    def _record_global_settings(self, reads: StateReads, grad_mode: bool) -> None:
        reads.settings = {getter: getter() for getter in self.monitor.setting_getters}
        if reads.reads_grad_mode:
            reads.settings[torch.is_grad_enabled] = grad_mode
        if "is_inference_mode_enabled" in self.snapshot.loaded_names:
            reads.settings[torch.is_inference_mode_enabled] = False
            if self.arguments.is_real_call and torch.is_inference_mode_enabled():
                raise UnsupportedError(
                    "The model reads is_inference_mode_enabled(), and a trace cannot run "
                    "in inference mode. Call it under torch.no_grad()."
                )

    def _run_model(self, named_arguments: dict[str, Any]) -> Any:
        try:
            return self.arguments.call(self.model, named_arguments)
        except RuntimeError as error:
            if internals.fake_tensors.is_data_dependent_guard_error(error):
                reason = (
                    "the program branches on a number that depends on tensor values, and "
                    "a graph must be right for all of them. torch._check can state what "
                    "always holds"
                )
            elif internals.fake_tensors.is_control_flow_error(error):
                reason = (
                    "torch.cond and scan are the only control flow operators of a graph"
                )
            else:
                raise
            raise UnsupportedError(
                f"{self.source_locator.get_error_location(error)}: {reason}."
            ) from error

    def _lift_argument(self, name: str, item: Any) -> Any:
        """Add the argument `name` as a graph input, and return its traced value."""
        dynamic = self.arguments.dynamic.get(name, {})
        if isinstance(item, Tensor):
            layout = self.state.get_layout(item, name)
            if dynamic:
                layout = self.tape.make_symbolic().make_dynamic_layout(
                    name, layout, dynamic
                )
            source = self.state.add(Kind.INPUT, name, item, layout)
        else:
            value = Value(None)
            value.number = self.tape.make_symbolic().make_dynamic_number(
                name, internals.fake_tensors.get_size_hint(item), dynamic
            )
            source = LiftedInput(
                GraphArgument(Kind.INPUT, name, value), item, value.number, [name]
            )
            self.state.sources.append(source)
        if self.tape.sizes is not None:
            self.tape.sizes.define_symbols(self.tape, [source.graph_argument.value])
        record = (
            self.state.record_tensor(item, name) if isinstance(item, Tensor) else None
        )
        self._argument_records.append(record)
        if record is not None and self.arguments.is_real_call:
            return self.state.deduplicate_input(source)
        if record is not None:  # the graphs of an example treat its tensors as distinct
            record.identity = -len(self._argument_records)
        return source.traced

    def _check_arguments_unchanged(
        self, named_arguments: Any, traced: list[Any]
    ) -> None:
        final_leaves: list[tuple[str, Any]] = []
        flatten(named_arguments, final_leaves, self.arguments.dynamic)
        if [id(item) for _, item in final_leaves] != list(map(id, traced)):
            raise UnsupportedError(
                "The model stores tensors in one of its arguments, such as a list or a "
                "cache, which a graph cannot do. Return them instead."
            )

    def _call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        raise_pending_interrupt()
        state, outer_path = self.state, self.source_locator.module
        if module not in state.paths:
            self._register_root_module(module)
        if module not in self._anonymous_modules:
            self.source_locator.module = state.paths[module]
        try:
            trace_module = None if kwargs else MODULE_TRACERS.get(module)
            if trace_module is not None and (
                result := trace_module(self.tracer, module, *args)
            ):
                return result
            return internals.modules.call_module(module, *args, **kwargs)
        finally:
            self.source_locator.module = outer_path

    def _register_root_module(self, module: nn.Module) -> None:
        """Lift the state of a module that is not a descendant of a registered one."""
        state, source_count = self.state, len(self.state.sources)
        variable = state.get_variable_names().get(id(module))
        name = variable or type(module).__name__.lower()
        while name in state.roots:
            name += "_"
        state.roots[name] = module
        if id(module) not in self.monitor.new_modules:
            self.snapshot.visit(module, name)
        state.lift_module(module, name)
        if variable is None and len(state.sources) == source_count:
            self._anonymous_modules.update(module.modules())

    def _build_result(
        self,
        sources: list[LiftedInput],
        reads: StateReads,
        effects: SideEffects,
        grad_mode: bool,
    ) -> CaptureResult:
        outputs = self._outputs
        all_outputs = effects.extend_outputs(outputs)
        assigned = [
            source.get_final_tensor()
            for source in sources
            if source.get_final_tensor() is not source.traced
        ]
        if any(
            isinstance(x, nn.Parameter)
            for x in effects.template.traced_values + assigned
        ):
            raise UnsupportedError(
                "The model creates or reassigns a parameter while it runs. Call it once first."
            )
        results = collect_results(self.tracer, sources, outputs, self._is_graph_module)
        extended_results = None
        if len(all_outputs) > len(outputs):
            extended_results = collect_results(
                self.tracer, sources, all_outputs, self._is_graph_module
            )
        if self.tape.sizes is not None:
            self.tape.sizes.add_runtime_asserts(self.tape)
        program = Program(
            self.tape,
            [source.graph_argument for source in sources],
            results.graph_arguments,
            self._select_wrt_indices(sources),
            self.options,
            list(dict.fromkeys(self.autograd.fallbacks)),
        )
        self.tracer.source_locator = None
        wrt_names = [program.inputs[index].target for index in program.wrt]
        captured = CaptureResult(
            model=self.model,
            program=program,
            arguments=self.arguments,
            sources=sources,
            mutations=results.mutations,
            modules=self.state.paths,
            roots=self.state.roots,
            wrt=None if self.wrt is None else wrt_names,
            tensor_effects=results.tensor_effects,
            reads=reads,
            effects=effects,
            initial_grad_mode=grad_mode,
            final_grad_mode=torch.is_grad_enabled(),
            output_structure=self._output_structure,
        )
        if extended_results is not None:
            captured.extended = replace(
                captured,
                program=replace(program, results=extended_results.graph_arguments),
                tensor_effects=extended_results.tensor_effects,
            )
        return captured

    def _is_graph_module(self) -> bool:
        return any(isinstance(module, fx.GraphModule) for module in self.state.paths)

    def _select_wrt_indices(self, sources: list[LiftedInput]) -> list[int]:
        """Return the indices of the `sources` that get a gradient."""
        if self.wrt is None:
            return [
                source_index
                for source_index, source in enumerate(sources)
                if source.graph_argument.value.active
            ]
        indices_by_key: dict[object, list[int]] = {}
        for source_index, source in enumerate(sources):
            for key in (id(source.real), *source.names):
                indices_by_key.setdefault(key, []).append(source_index)
        wrt_indices: list[int] = []
        for index, item in enumerate(self.wrt):
            name = (
                repr(item) if isinstance(item, str) else f"the tensor at index {index}"
            )
            matches = indices_by_key.get(item if isinstance(item, str) else id(item))
            if not matches:
                raise GradsmithError(
                    f"wrt: {name} is not a parameter, buffer or argument of the model."
                )
            if not all(
                sources[source_index].graph_argument.value.active
                for source_index in matches
            ):
                raise GradsmithError(f"wrt: {name} is not a floating-point tensor.")
            wrt_indices += matches
        return list(dict.fromkeys(wrt_indices))


def _patch_is_compiling() -> AbstractContextManager[None]:
    """Make `torch.compiler.is_compiling` return False to user code and optimizers.

    Libraries only skip checks while compiling, but a model may compute other values,
    and optimizers compute their bias corrections in float32.
    """
    original = torch.compiler.is_compiling

    def is_compiling() -> bool:
        caller = sys._getframe(1)
        if caller.f_globals.get("__package__") == "torch.optim":
            return False
        # transformers would replace `_grouped_mm` with a custom op that has no rule.
        if caller.f_back and caller.f_back.f_code.co_name == "_can_use_grouped_mm":
            return False
        is_user_code = classify_file(caller.f_code.co_filename) is Provenance.USER
        return not is_user_code and original()

    return internals.patching.replace_attribute(
        torch.compiler, "is_compiling", is_compiling
    )


def _find_variable_names(function: Any) -> dict[int, str]:
    """Map the id of each global and closure value of `function` to its variable name."""
    if not inspect.isfunction(function):
        return {}
    variables = inspect.getclosurevars(function)
    values_by_name = {**variables.globals, **variables.nonlocals}
    return {id(item): name for name, item in values_by_name.items()}
