"""Lowers the extracted step of a loop to a `LoopKernel` and its `LOOP_LAUNCH` node.

The kernel computes every value in the full shape of the launch. A gradient is summed
along the row where its primal provably has one column, and otherwise at the outputs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.builder import make_node
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.classification import InstructionMap
from gradsmith.codegen.fusion.instructions import Instruction
from gradsmith.codegen.fusion.loops.columns import (
    RESHAPING_OPS,
    ColumnRewriter,
    find_viewed_tensor,
    get_data_operands,
)
from gradsmith.codegen.fusion.loops.step import (
    StepExtractor,
    mark_one_column,
    rewrite_with_annotations,
)
from gradsmith.codegen.fusion.lowering import lower_region
from gradsmith.codegen.fusion.region import Region, RegionOutput
from gradsmith.codegen.fusion.specialization import NotFusibleError
from gradsmith.codegen.kernel.ir import (
    Extent,
    InputType,
    Kernel,
    KernelInput,
    Layout,
    Opcode,
    Value,
)
from gradsmith.codegen.kernel.loop_ir import Binding, LoopKernel, Role
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import BOOL, DTYPE

_SUM_KINDS = (OpKind.FIT, OpKind.SUM_TO)


@dataclass(frozen=True)
class StepResult:
    """One value that a step computes."""

    role: Role
    value: Node
    name: str
    #: The condition that the caller uses the final state, the sum or the sequence.
    is_requested: Node = builder.FALSE
    #: For a state, its placeholder.
    state: Node | None = None
    #: The shape of the result, followed for a sequence by `dim, start, base`.
    destination: tuple[Node, ...] = ()


def make_group(nodes: Iterable[Node]) -> Node:
    args = tuple(nodes)
    return intern(OpKind.GROUP, types.make_tuple(*(arg.type for arg in args)), args)


def _strip_reshapes(value: Node) -> Node:
    """Return the value that `value` only reshapes. The launch writes through a view."""
    node = value
    while node.kind in (OpKind.IDENTITY, *_SUM_KINDS) or node.is_call_to(
        *RESHAPING_OPS
    ):
        if find_viewed_tensor(node).kind is OpKind.READ:
            break
        value = node.args[0] if node.kind is OpKind.CALL else value
        node = node.args[0]
    return value


class _StepInstructions(InstructionMap):
    """Loads each state once, and assumes that no gradient is broadcast across rows."""

    def __init__(self, roots: Sequence[Node], state_loads: set[Node]) -> None:
        self.state_loads = state_loads
        super().__init__(roots)

    def _classify_node(self, node: Node) -> Instruction | None:
        if node in self.state_loads:
            return None
        if node.kind is OpKind.IDENTITY and not self.state_loads.isdisjoint(
            walk([node], lambda n: n.args if n.kind is OpKind.IDENTITY else ())
        ):
            return self._make_identity(node.args[0])
        if node.is_call_to("slice") and find_viewed_tensor(node).kind is OpKind.READ:
            return None
        if node.kind is OpKind.CAST and node.args[1].is_const("float32"):
            return self._make_instruction(
                Opcode.TO_NUMBER,
                node.args[0],
                is_float=True,
                assumed_dtype=node.args[1],
            )
        return super()._classify_node(node)

    def _classify_fit(self, node: Node) -> Instruction | None:
        grad = self[node.args[0]]
        return self._make_fit(node) if grad.is_gradient and grad.is_float else None


class LoopLowerer:
    """Lowers one specialized case of a step. It raises `NotFusibleError`."""

    def __init__(
        self,
        extractor: StepExtractor,
        results: Sequence[StepResult],
        replayed_states: Sequence[StepResult],
        is_derived: bool,
    ) -> None:
        """`is_derived` states that the loop is the derived gradient of a fused loop."""
        self.extractor, self.is_derived = extractor, is_derived
        #: The node through which the kernel reads each state placeholder.
        self.state_loads: dict[Node, Node] = {}
        rewritten = self._mark_row_states(
            self._append_dims([*results, *replayed_states])
        )
        self.results = rewritten[: len(results)]
        self.instructions = _StepInstructions(
            [result.value for result in rewritten], set(self.state_loads.values())
        )
        self.replayed_states = self._select_replayed_states(rewritten[len(results) :])

    def _append_dims(self, results: Sequence[StepResult]) -> list[StepResult]:
        """Return `results`, with a last dimension on those with one value per row."""
        extractor = self.extractor
        rewriter = ColumnRewriter(
            extractor.context, extractor.is_step_dependent, self.is_derived
        )
        results = [replace(r, value=rewriter.rewrite(r.value)) for r in results]
        pending = dict(enumerate(results))
        while indices := [
            index
            for index, result in pending.items()
            if result.state in rewriter.columns
            or rewriter.has_one_value_per_row(result.value)
        ]:
            for index in indices:
                result = pending.pop(index)
                results[index] = replace(
                    result, value=rewriter.append_dim(result.value)
                )
                if result.state:
                    self.state_loads[result.state] = rewriter.append_dim(result.state)
        for index, result in pending.items():
            if result.state:
                self.state_loads[result.state] = result.state
            if self.is_derived and not result.state:
                results[index] = replace(result, value=_strip_reshapes(result.value))
        return results

    def _mark_row_states(self, results: list[StepResult]) -> list[StepResult]:
        """Annotate each state that has one column, such as a running maximum."""
        for index, result in enumerate(results):
            if (state := result.state) is None or self.state_loads[state] is not state:
                continue
            load = mark_one_column(state)
            values = rewrite_with_annotations(
                (other.value for other in results),
                {state: load}.get,
                self.extractor.context.names,
            )
            # A state that depends only on itself keeps its initial width.
            has_evidence = (
                shape_inference.has_one_column(result.value)
                or shape_inference.has_one_column(
                    self.extractor.sources[state].first_value
                )
                or any(
                    map(
                        shape_inference.is_row_reduction,
                        walk([result.value], get_data_operands),
                    )
                )
            )
            if has_evidence and shape_inference.has_one_column(values[index]):
                self.state_loads[state] = load
                pairs = zip(results, values, strict=True)
                return self._mark_row_states([replace(r, value=v) for r, v in pairs])
        return results

    def _list_nodes(self, results: Iterable[StepResult]) -> list[Node]:
        roots = (result.value for result in results)
        return walk(roots, lambda node: self.instructions[node].tensors)

    def _select_replayed_states(self, states: Sequence[StepResult]) -> list[StepResult]:
        """Return the `states` whose elements the step reads, directly or not."""
        selected: list[StepResult] = []
        while True:
            nodes = self._list_nodes([*self.results, *selected])
            read_tensors = set(map(find_viewed_tensor, nodes))
            previous, selected = selected, [
                s for s in states if s.state in read_tensors
            ]
            if len(previous) == len(selected):
                return selected

    def build_launch(
        self, conditions: Sequence[Node], observes_state_shapes: bool
    ) -> Node:
        """Return the `LOOP_LAUNCH` node, which has one tensor for each result."""
        loop = self.extractor.loop
        kernel, operands = self._lower_loop(self.results, loop.is_reversed)
        if self.replayed_states:
            replay, extra = self._lower_loop(self.replayed_states, not loop.is_reversed)
            kernel = replace(kernel, replay=replay)
            operands = [[*a, *b] for a, b in zip(operands, extra, strict=True)]
        inputs, scalars, widths, dtypes = operands
        outputs = (
            make_group(
                [shape_inference.infer_shape(r.value), r.is_requested, *r.destination]
            )
            for r in self.results
        )
        conditions = list(conditions)
        if observes_state_shapes or not self.state_loads.keys().isdisjoint(
            walk(scalars)
        ):
            # Scalars come from the first step, after which a state may be broadcast.
            conditions += [
                make_node(
                    OpKind.EQ,
                    BOOL,
                    shape_inference.infer_shape(self.state_loads[result.state]),
                    shape_inference.infer_shape(result.value),
                )
                for result in (*self.results, *self.replayed_states)
                if result.state and not self.instructions[result.value].is_gradient
            ]
        groups = (inputs, scalars, outputs, widths, dtypes, conditions)
        args = (loop.count, *map(make_group, groups))
        return intern(OpKind.LOOP_LAUNCH, types.TENSORS, args, kernel)

    def _lower_loop(
        self, results: Sequence[StepResult], is_reversed: bool
    ) -> tuple[LoopKernel, list[Sequence[Node]]]:
        """Return the kernel of `results`, and its inputs, scalars, widths and dtypes."""
        nodes = self._list_nodes(results)
        self._check_instructions(results, nodes)
        outputs = [
            RegionOutput(
                result.value,
                shape_inference.infer_shape(result.value),
                builder.make_const("float32", DTYPE),
                builder.TRUE if result.state else result.is_requested,
                self.is_derived and self.instructions[result.value].is_gradient,
                result.name,
            )
            for result in results
        ]
        members = set(filter(self.instructions.is_fused, nodes))
        region = Region(
            outputs, members, self.instructions, self.extractor.context.names
        )
        if region.layout is Layout.SLICES:
            raise NotFusibleError("it slices or concatenates values of one step")
        step = lower_region(region)
        _, scalars, _, widths, dtypes, _ = region.build_launch(step, lambda n: n).args
        self._check_scalars(scalars)
        loads = list(region.inputs)
        for result, store in zip(results, step.outputs, strict=True):
            if result.state and (load := self.state_loads[result.state]) not in loads:
                loads.append(load)
                step = _add_unused_input(step, store.value.extent)
        bindings, inputs = zip(
            *(self._bind_input(n, results) for n in loads), strict=True
        )
        roles = tuple(result.role for result in results)
        kernel = LoopKernel(
            step,
            bindings,
            roles,
            is_reversed,
            None,
            self._has_product_with_absent_state(nodes),
        )
        return kernel, [inputs, scalars.args, widths.args, dtypes.args]

    def _bind_input(
        self, load: Node, results: Sequence[StepResult]
    ) -> tuple[Binding, Node]:
        """Return the role of the kernel input `load`, and its operand of the launch."""
        placeholder = find_viewed_tensor(load)
        source = self.extractor.sources[placeholder]
        if source.role in (Role.INVARIANT, Role.SEQUENCE):
            operand = make_group([builder.make_some(load), *source.operands])
            return Binding(source.role), operand
        states = [result.state for result in results]
        if placeholder in states:
            initial_value = builder.make_optional_if(source.is_present, load)
            binding = Binding(Role.STATE, states.index(placeholder))
            return binding, make_group([initial_value])
        index = [result.state for result in self.replayed_states].index(placeholder)
        return Binding(Role.HISTORY, index), make_group([builder.NO_TENSOR])

    def _check_instructions(
        self, results: Sequence[StepResult], nodes: Sequence[Node]
    ) -> None:
        instructions = self.instructions
        has_sums = any(node.kind in _SUM_KINDS for node in nodes)
        for node in nodes:
            tensor = find_viewed_tensor(node)
            if instructions.is_fused(node):
                gradients = [
                    t for t in instructions[node].tensors if instructions[t].is_gradient
                ]
                if has_sums and not all(
                    instructions.is_linear_in(node, grad) for grad in gradients
                ):
                    raise NotFusibleError("a rule is not linear in its gradient")
            elif tensor not in self.extractor.sources or (
                self.state_loads.get(tensor, node) is not node
            ):
                kind = node.kind
                name = node.attr.name if kind is OpKind.CALL else kind.name.lower()
                raise NotFusibleError(f"there is no row kernel for its {name}")
        if has_sums and not self.is_derived:
            raise NotFusibleError("it sums a gradient to a shape")
        for result in results:
            instruction = instructions[result.value]
            if not instruction.is_float or instruction.has_constant_dims:
                raise NotFusibleError("a result is not computed from floating inputs")
            if result.state and (instruction.extent == Extent.ROW) != (
                shape_inference.has_one_column(self.state_loads[result.state])
            ):
                raise NotFusibleError("the width of a state changes")

    def _check_scalars(self, scalars: Node) -> None:
        nodes = walk(
            [scalars],
            lambda node: () if node.kind.info.reads_only_metadata else node.args,
        )
        if any(map(self.extractor.is_step_dependent, nodes)):
            raise NotFusibleError("it converts a tensor to a number")

    def _has_product_with_absent_state(self, nodes: Sequence[Node]) -> bool:
        """Return whether a product has a gradient that only absent states give."""
        absent_nodes = {
            load
            for state, load in self.state_loads.items()
            if self.extractor.sources[state].is_present is not builder.TRUE
        }
        for node in nodes:
            instruction = self.instructions[node]
            gradients = {
                t for t in instruction.tensors if self.instructions[t].is_gradient
            }
            if gradients and gradients <= absent_nodes:
                if instruction.opcode in (Opcode.MUL, Opcode.DIV):
                    return True
                absent_nodes.add(node)
        return False


def _add_unused_input(kernel: Kernel, extent: Extent) -> Kernel:
    extent = Extent.ROW if extent == Extent.ROW else Extent.COLUMNS
    load = Value(Opcode.LOAD, extent=extent, immediate=len(kernel.inputs))
    return replace(kernel, inputs=(*kernel.inputs, KernelInput(load, InputType.FLOAT)))
