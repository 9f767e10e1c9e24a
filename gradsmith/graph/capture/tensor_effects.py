"""The results of a captured call: its outputs, and its effects on existing tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.autodiff.tensor_hooks import insert_hooks, make_hook_steps
from gradsmith.graph.capture.tensor_state import LiftedInput
from gradsmith.graph.ir.graph import GraphArgument
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.tracing.overwrites import annotate_overwrites
from gradsmith.graph.tracing.traced_tensor import TracedTensor, get_real_class
from gradsmith.graph.tracing.tracer import Tracer


class InputWriteMode(Enum):
    """How an input is updated, if not by `copy_`."""

    DATA_COPY = auto()
    DATA_ASSIGNMENT = auto()
    SET = auto()


@dataclass
class TensorEffects:
    """What a call does to tensors besides computing values. Keys are indices of sources."""

    write_modes: dict[int, InputWriteMode] = field(default_factory=dict)
    #: The sources that start to require grad.
    activated: list[int] = field(default_factory=list)
    #: The sources that stop requiring grad.
    deactivated: list[int] = field(default_factory=list)
    #: The sources on which the model calls `detach_()`.
    detached: list[int] = field(default_factory=list)
    #: The tensor hooks that the model registers, in order.
    hooks: list[Callable[..., Any]] = field(default_factory=list)
    retained: list[int] = field(default_factory=list)
    #: The sources that are instances of a subclass.
    subclassed: list[int] = field(default_factory=list)
    #: The class of each output that is an instance of a subclass, by its index.
    output_classes: dict[int, type[Tensor]] = field(default_factory=dict)
    #: The outputs that require grad but propagate none, such as views made under `no_grad`.
    no_grad_views: list[int] = field(default_factory=list)
    #: Real tensors whose values are constants of the graph, each with those values.
    contents: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    #: The classes of the function modes that were active around the call.
    function_modes: list[type] = field(default_factory=list)


class CollectedResults(NamedTuple):
    #: The mutations, then the outputs.
    graph_arguments: list[GraphArgument]
    mutations: list[tuple[int, bool]]
    tensor_effects: TensorEffects


def collect_results(
    tracer: Tracer,
    sources: list[LiftedInput],
    outputs: list[Any],
    is_graph_module: Callable[[], bool],
) -> CollectedResults:
    """Return the results of the call that returned `outputs`. May be called repeatedly.

    `is_graph_module` returns whether the model contains an `fx.GraphModule`.
    """
    effects = TensorEffects(contents=tracer.read_contents)
    effects.hooks = [hook.function for hook in tracer.hooks if not hook.is_removed]
    effects.function_modes = get_function_mode_classes()
    with internals.dispatch.disable_torch_function():
        output_graph_arguments = [
            GraphArgument(
                Kind.OUTPUT, index, _read_output(tracer, item, is_graph_module)
            )
            for index, item in enumerate(outputs)
        ]
        effects.no_grad_views = [
            index
            for index, (item, graph_argument) in enumerate(
                zip(outputs, output_graph_arguments, strict=True)
            )
            if isinstance(item, TracedTensor) and item.requires_grad
            if not graph_argument.value.active and item.alias.is_no_grad_view()
        ]
        graph_arguments, mutations = [], []
        for index, source in enumerate(sources):
            if not isinstance(source.traced, Tensor):
                continue
            final_tensor = source.get_final_tensor()
            if final_tensor is not source.traced or source.is_written():
                graph_arguments.append(_read_mutation(tracer, source, final_tensor))
                mutations.append((index, final_tensor is not source.traced))
            _collect_effects(tracer, index, source, effects)
        if tracer.is_inside_forward:
            _finish_backward_state(tracer, sources)
    effects.output_classes = {
        index: tensor_class
        for index, item in enumerate(outputs)
        if isinstance(item, TracedTensor)
        and (tensor_class := get_real_class(item)) is not Tensor
    }
    return CollectedResults(
        graph_arguments + output_graph_arguments, mutations, effects
    )


def get_function_mode_classes() -> list[type]:
    """Return the classes of the active function modes, except gradsmith's own."""
    classes = map(type, internals.dispatch.get_function_modes())
    return [
        tensor_class
        for tensor_class in classes
        if not tensor_class.__module__.startswith("gradsmith.")
    ]


def _finish_backward_state(tracer: Tracer, sources: list[LiftedInput]) -> None:
    """Resolve the values that the backward reads, after the last write of the forward."""
    tracer.is_inside_forward = False
    for deferred_read in tracer.deferred_reads:
        deferred_read()
    tape, inputs = tracer.tape, {source.graph_argument.value for source in sources}
    for hook in tracer.hooks:
        hook.is_final = True
    tape.annotations.hooks = make_hook_steps(tracer)
    leaves = inputs | tape.annotations.leaves
    steps = [step for step in tape.annotations.hooks if step.inputs[0] not in leaves]
    tape.steps[:] = insert_hooks(tape.steps, steps)
    annotate_overwrites(tracer)


def _collect_effects(
    tracer: Tracer, index: int, source: LiftedInput, effects: TensorEffects
) -> None:
    traced, initial = source.traced, source.graph_argument.value
    annotations, alias = tracer.tape.annotations, traced.alias
    if alias.value is not initial:
        annotations.final_values[initial] = tracer.read_value(traced)
        if initial.active and not traced.requires_grad:
            effects.deactivated.append(index)
        if initial in tracer.detached_inputs:
            effects.detached.append(index)
        if initial in tracer.activated_inputs:
            effects.activated.append(index)
    if alias.parent is not None:
        is_assignment = any(tensor is traced for tensor, _ in tracer.rebound_tensors)
        effects.write_modes[index] = (
            InputWriteMode.DATA_ASSIGNMENT if is_assignment else InputWriteMode.SET
        )
    elif alias.write_counters and None not in alias.write_counters:
        effects.write_modes[index] = InputWriteMode.DATA_COPY
    if type(traced) is not TracedTensor and type(source.real) is not nn.Parameter:
        effects.subclassed.append(index)
    if initial in annotations.retained:
        effects.retained.append(index)


def _read_output(
    tracer: Tracer, item: Any, is_graph_module: Callable[[], bool]
) -> Value:
    if not isinstance(item, Tensor):
        return tracer.tape.materialize_number(item)
    value = tracer.read_value(item)
    # Eager treats saved statistics as constants. Only a GraphModule propagates their gradient.
    if value.active and not (item.requires_grad or is_graph_module()):
        return tracer.tape.detach(value)
    return value


def _read_mutation(
    tracer: Tracer, source: LiftedInput, final_tensor: Any
) -> GraphArgument:
    traced, name = source.traced, source.graph_argument.target
    if not isinstance(final_tensor, Tensor) or (
        final_tensor.shape,
        final_tensor.dtype,
    ) != (
        traced.shape,
        traced.dtype,
    ):
        raise UnsupportedError(
            f"The model replaces `{name}` with something of another shape or type, "
            "so one graph cannot serve two calls. Call the model once first."
        )
    value = tracer.read_value(final_tensor)
    has_old_history = (
        tracer.tape.annotations.get_first_value(value) is source.graph_argument.value
    )
    if has_old_history or not final_tensor.requires_grad or final_tensor.is_leaf:
        value = tracer.tape.detach(value)
    return GraphArgument(Kind.MUTATION, name, value)
