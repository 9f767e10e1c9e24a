"""Partitions a program and its derivative into a forward and a backward."""

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import cast

from gradsmith.errors import MemoryBudgetError
from gradsmith.graph.autodiff.program import Derivative, Program, Segment
from gradsmith.graph.ir.graph import GraphArgument, Subgraph
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import aten
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import find_live_nodes, get_storage_owner
from gradsmith.graph.passes import residual_selection
from gradsmith.graph.passes.checkpointing import (
    is_saved_by_policy,
    list_region_values,
    select_checkpointed_values,
)
from gradsmith.graph.passes.decomposition import Lowering
from gradsmith.graph.passes.inplace_updates import apply_updates_in_place
from gradsmith.graph.passes.memory_budget import BudgetPlanner
from gradsmith.graph.passes.memory_model import (
    Simulation,
    StepSimulator,
    find_loss_indices,
)
from gradsmith.graph.passes.rematerialization import (
    Selection,
    find_saved_values,
    is_recomputable,
    rematerialize,
)
from gradsmith.graph.passes.rng_replay import record_rng_state
from gradsmith.graph.passes.simplify import STRIDE_SENSITIVE_OPS, Simplifier
from gradsmith.graph.tracing.tape import Tape


class Partition:
    """The simplified forward and backward of a program, and the values saved between them."""

    def __init__(
        self, program: Program, segments: Sequence[Segment] | None = None
    ) -> None:
        """With `segments`, the forward saves the residuals of each segment's backward."""
        self.program, self._is_segmented = program, segments is not None
        self.derivative = derivative = (
            program.differentiate()
            if segments is None
            else program.differentiate_segments(segments)
        )
        self.simplifier = Simplifier(derivative.tape)
        if program.options.is_compiled:  # Inductor's CPU kernels load booleans slowly
            self.simplifier.min_mask_bytes = residual_selection.MIN_COMPILED_BYTES
        backward_nodes = find_live_nodes(
            derivative.tape.steps, _get_gradient_values(derivative)
        )
        results = self._simplify_forward(backward_nodes)
        tape, gradients = self._simplify_backward(derivative, backward_nodes)
        tangents = list(derivative.tangents.values())
        nodes = _find_output_nodes(tape, gradients)
        #: Set if the backward exceeds `memory_budget`. The forward alone can still run.
        self.budget_error: MemoryBudgetError | None = None
        self._results = results
        self._selection = self._select_recomputed_values(
            nodes, _find_free_values(nodes, gradients, tangents)
        )
        for node in {value.node for value in self._selection}:
            if node is not None and node.has_effect:
                record_rng_state(node)
        nodes = self._insert_rematerialization(tape, nodes)
        saved = _find_free_values(nodes, gradients, tangents)
        #: Each value that the backward reads, and the value that the forward returns.
        self.saved = {value: self._copy_if_overwritten(value) for value in saved}
        targets = {argument.value: argument.target for argument in program.inputs}
        residual_outputs = [
            GraphArgument(Kind.SAVED, targets.get(value), value)
            for value in self.saved.values()
        ]
        residual_inputs = [
            argument._replace(value=value)
            for argument, value in zip(residual_outputs, saved, strict=True)
        ]
        self.forward = self._build_forward(results + residual_outputs)
        self.backward = Subgraph(
            residual_inputs + tangents, nodes, gradients, tape.sizes is not None
        )

    def _select_recomputed_values(
        self, backward_nodes: list[Node], residuals: list[Value]
    ) -> Selection:
        """Return what the model's checkpoints, and the budget or else the default, recompute."""
        program, options = self.program, self.program.options
        forward_nodes = cast(list[Node], self.simplifier.tape.steps)
        parameters = {x.value for x in program.inputs if x.kind == Kind.PARAMETER}
        select_cheap_values = partial(
            residual_selection.select_rematerialized_values,
            all_nodes=[*forward_nodes, *backward_nodes],
            parameters=parameters - self._overwritten,
            is_compiled=options.is_compiled,
        )
        # The caller may mutate the results, so recomputation must not read their storage.
        results = [argument.value for argument in self._results]
        cheap_values = select_cheap_values(residuals, excluded_values=results)
        replays_rng = not (options.primitives or options.is_exported)
        can_recompute = partial(is_recomputable, replays_rng=replays_rng)
        required_selection: Selection = {}
        if program.tape.annotations.checkpoints:
            required_selection = select_checkpointed_values(
                forward_nodes, backward_nodes, can_recompute, cheap_values
            )
            cheap_values = select_cheap_values(
                find_saved_values(residuals, required_selection),
                excluded_values=results + list_region_values(forward_nodes),
            )
        default_selection = required_selection | dict.fromkeys(cheap_values, ())
        if options.memory_budget is None or not backward_nodes:
            return default_selection
        planner = BudgetPlanner(
            list(forward_nodes),
            residuals,
            lambda value: can_recompute(value) and not is_saved_by_policy(value),
            self._get_differentiated_node,
            partial(self._simulator.simulate_step, residuals),
        )
        defaults = required_selection, default_selection
        try:
            return planner.select_values(options.memory_budget, defaults)
        except MemoryBudgetError as error:
            if (
                self._is_segmented
            ):  # the whole program's partition has checked the budget
                return planner.select_values(error.minimum_bytes, defaults)
            self.budget_error = error.with_traceback(None)
            return default_selection

    def _get_differentiated_node(self, node: Node) -> Node | None:
        """Return the forward node whose gradient `node` computes; None if it recomputes."""
        provenance = node.provenance
        if provenance.forward is None or not (provenance.rule or provenance.fallback):
            return None
        value = self.simplifier.values.get(provenance.forward)
        return value.node if value else None

    @cached_property
    def _simulator(self) -> StepSimulator:
        program = self.program
        derivative = program.differentiate(find_loss_indices(program.results) or None)
        tape, nodes, gradients = self._simplify_derivative(derivative)
        tangents = list(derivative.tangents.values())
        backward = Subgraph(tangents, nodes, gradients, tape.sizes is not None)
        primals = {index: program.inputs[index].value for index in derivative.gradients}
        return StepSimulator(
            program, self.simplifier.tape, self._results, backward, primals
        )

    def simulate_step(self) -> Simulation:
        """Return the predicted memory of a step of these graphs."""
        return self._simulator.simulate_step(list(self.saved), self._selection)

    def _simplify_forward(self, backward_nodes: list[Node]) -> list[GraphArgument]:
        """Simplify the nodes that the results and `backward_nodes` need; return the results."""
        program, derivative, simplifier = self.program, self.derivative, self.simplifier
        results = [argument.value for argument in program.results]
        used_values = [value for node in backward_nodes for value in node.inputs]
        # Keeping the size nodes lets the forward save sizes instead of their tensors.
        used_values += program.tape.numbers.values()
        used_values += _get_gradient_values(derivative)
        forward_nodes = find_live_nodes(program.tape.steps, results + used_values)
        if program.options.primitives:
            simplifier.lower = Lowering(derivative.tape, program.options).lower
        simplifier.protect([argument.value for argument in program.inputs], results)
        self._normalize_strides(simplifier, program.inputs, forward_nodes)
        simplifier.add_all(forward_nodes)
        return [
            argument._replace(value=self._simplify_result(argument.value))
            for argument in program.results
        ]

    def _build_forward(self, outputs: list[GraphArgument]) -> Subgraph:
        """Return the forward. Tensor literals become inputs, after the module state."""
        nodes = _find_output_nodes(self.simplifier.tape, outputs)
        inputs = list(self.program.inputs)
        literals = enumerate(_find_free_values(nodes, outputs, inputs))
        insertion_index = sum(
            argument.kind not in (Kind.INPUT, Kind.TANGENT) for argument in inputs
        )
        inputs[insertion_index:insertion_index] = [
            GraphArgument(Kind.CONSTANT, f"literal{index}", value)
            for index, value in literals
        ]
        if self.program.options.updates_in_place:
            nodes, outputs = apply_updates_in_place(inputs, nodes, outputs)
        return Subgraph(inputs, nodes, outputs, self.derivative.tape.sizes is not None)

    def build_segment_backward(
        self,
        segment: Segment,
        tangent_indices: Collection[int] | None = None,
        wrt_indices: Sequence[int] | None = None,
        residual_inputs: list[GraphArgument] | None = None,
    ) -> tuple[Subgraph, Derivative] | None:
        """Return the backward of `segment`, or None if it needs unsaved values or new guards.

        Its inputs are `residual_inputs` (by default, the saved values that it reads),
        then the tangents.
        """
        sizes = self.program.tape.sizes
        guard_count = sizes and len(sizes.env.guards)
        derivative = self.program.differentiate(
            tangent_indices, wrt_indices, segment=segment
        )
        if sizes and len(sizes.env.guards) != guard_count:
            return None  # the current call was not checked against the new guards
        tape, nodes, gradients = self._simplify_derivative(derivative)
        nodes = self._insert_rematerialization(tape, nodes)
        if residual_inputs is None:
            used_values = set(_find_free_values(nodes, gradients, ()))
            residual_inputs = [
                argument
                for argument in self.backward.inputs[: len(self.saved)]
                if argument.value in used_values
            ]
        inputs = residual_inputs + list(derivative.tangents.values())
        unsaved_values = _find_free_values(nodes, gradients, inputs)
        if any(value.literal is None for value in unsaved_values):
            return None
        return Subgraph(inputs, nodes, gradients, tape.sizes is not None), derivative

    def _normalize_strides(
        self,
        simplifier: Simplifier,
        inputs: Sequence[GraphArgument],
        nodes: Sequence[Node],
    ) -> None:
        any_stride_inputs = [
            argument.value for argument in inputs if argument.any_strides
        ]
        if any_stride_inputs and (
            simplifier.lower
            or any(node.op.name in STRIDE_SENSITIVE_OPS for node in nodes)
        ):
            for value in any_stride_inputs:
                simplifier.make_row_major(value)

    def _simplify_result(self, original: Value) -> Value:
        value = self.simplifier.get_result(original)
        if (
            self.simplifier.lower
            and original.layout
            and not original.layout.is_expanded()
        ):
            value = self.simplifier.restride(value, original.layout, False)
        owner = get_storage_owner(value)
        aliases_input = (
            owner.node is None and get_storage_owner(original).node is not None
        )
        if owner.literal is None and not aliases_input:
            return value
        cloned_value: Value = self.simplifier.tape.call(aten.clone.default, value)
        return cloned_value

    def _simplify_derivative(
        self, derivative: Derivative
    ) -> tuple[Tape, list[Node], list[GraphArgument]]:
        """Return the tape, live nodes and gradients of the simplified `derivative`."""
        backward_nodes = find_live_nodes(
            derivative.tape.steps, _get_gradient_values(derivative)
        )
        tape, gradients = self._simplify_backward(derivative, backward_nodes)
        return tape, _find_output_nodes(tape, gradients), gradients

    def _simplify_backward(
        self, derivative: Derivative, backward_nodes: list[Node]
    ) -> tuple[Tape, list[GraphArgument]]:
        simplifier = self.simplifier.fork()
        self._normalize_strides(
            simplifier, list(derivative.tangents.values()), backward_nodes
        )
        simplifier.add_all(backward_nodes)
        own_nodes = set(simplifier.tape.steps)
        tangents = {argument.value for argument in derivative.tangents.values()}
        gradients: list[GraphArgument] = []
        used_storages: set[Value] = set()
        for argument in derivative.gradients.values():
            value = simplifier[argument.value]
            owner = get_storage_owner(value)
            # A gradient may be accumulated in place as `.grad`, so it must not alias.
            if owner in used_storages or not (
                owner.node in own_nodes or owner in tangents
            ):
                value = simplifier.tape.call(aten.clone.default, value)
            used_storages.add(owner)
            gradients.append(argument._replace(value=value))
        return simplifier.tape, gradients

    def _insert_rematerialization(self, tape: Tape, nodes: list[Node]) -> list[Node]:
        return rematerialize(tape, nodes, self._selection) if self._selection else nodes

    def _copy_if_overwritten(self, value: Value) -> Value:
        """Return `value`, or a copy if it aliases an input that the call mutates."""
        owner = get_storage_owner(value)
        if owner not in self._overwritten:
            return value
        tape = self.simplifier.tape
        return tape.restride(tape.call(aten.clone.default, value), value.layout, False)

    @cached_property
    def _overwritten(self) -> set[Value]:
        program = self.program
        targets = {
            argument.target
            for argument in program.results
            if argument.kind == Kind.MUTATION
        }
        return {
            argument.value for argument in program.inputs if argument.target in targets
        }


def _find_output_nodes(tape: Tape, outputs: Sequence[GraphArgument]) -> list[Node]:
    return find_live_nodes(tape.steps, [argument.value for argument in outputs])


def _get_gradient_values(derivative: Derivative) -> list[Value]:
    return [argument.value for argument in derivative.gradients.values()]


def _find_free_values(
    nodes: Sequence[Node],
    outputs: Sequence[GraphArgument],
    inputs: Sequence[GraphArgument],
) -> list[Value]:
    """Return the values that a graph uses but neither computes nor has in `inputs`."""
    own_nodes, input_values = set(nodes), {argument.value for argument in inputs}
    used_values = [value for node in nodes for value in node.inputs]
    used_values += [argument.value for argument in outputs]
    return [
        value
        for value in dict.fromkeys(used_values)
        if value.node not in own_nodes and value not in input_values
    ]
