"""A fused region of a formula, its preconditions, and the launch that replaces it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from gradsmith.codegen.formula.ir import builder, predicates, shape_inference
from gradsmith.codegen.formula.ir.conversions import convert
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.classification import InstructionMap
from gradsmith.codegen.fusion.instructions import (
    FREE_OPCODES,
    Instruction,
    PseudoOpcode,
    find_source,
)
from gradsmith.codegen.fusion.integers import get_range_length
from gradsmith.codegen.fusion.traversal import add_condition
from gradsmith.codegen.kernel.ir import (
    REDUCTIONS,
    SLICING,
    Extent,
    Kernel,
    Layout,
    Opcode,
)
from gradsmith.codegen.spec import types

#: Every column index below this is exact in float32.
_MAX_INDEXED_WIDTH = 2**24


@dataclass(frozen=True)
class RegionOutput:
    """A tensor that the kernel writes if `condition` holds."""

    node: Node
    shape: Node
    dtype: Node
    condition: Node
    #: Whether the values are summed down to `shape`.
    is_summed: bool
    name: str = "result"


def _select_instructions(
    roots: Sequence[Node], members: set[Node], instructions: InstructionMap
) -> dict[Node, Instruction]:
    """Return the instructions of a region, with common subexpressions eliminated.

    A node that is not in `members` becomes a load.
    """
    selected: dict[Node, Instruction] = {}
    first_occurrences: dict[tuple[object, ...], Node] = {}
    for node in walk(
        roots, lambda node: instructions[node].tensors if node in members else ()
    ):
        instruction = instructions[node]
        if node not in members:
            extent = Extent.ROW if instruction.extent == Extent.ROW else Extent.COLUMNS
            instruction = Instruction(
                Opcode.LOAD,
                extent=extent,
                is_float=instruction.is_float,
                is_gradient=instruction.is_gradient,
            )
        elif instruction.extent == Extent.UNIFORM:
            # An earlier kernel may have materialized an operand.
            extents = [selected[tensor].extent for tensor in instruction.tensors]
            instruction = replace(
                instruction, extent=max([instruction.extent, *extents])
            )
        if instruction.opcode not in (Opcode.LOAD, *FREE_OPCODES):
            sources = [
                find_source(selected, operand) if operand in selected else operand
                for operand in instruction.operands
            ]
            first = first_occurrences.setdefault((instruction.opcode, *sources), node)
            if first is not node:
                instruction = replace(
                    instruction,
                    opcode=PseudoOpcode.IDENTITY,
                    operands=(first,),
                    condition=None,
                )
        selected[node] = instruction
    return selected


class Region:
    """The formula nodes that one kernel computes."""

    def __init__(
        self,
        outputs: Sequence[RegionOutput],
        members: set[Node],
        instructions: InstructionMap,
        names: Mapping[Node, str],
    ) -> None:
        self.outputs, self.names = outputs, names
        roots = [output.node for output in outputs]
        selected = _select_instructions(roots, members, instructions)
        self.order = walk(roots, lambda node: selected[node].tensors)
        self.instructions = {node: selected[node] for node in self.order}
        self._replace_ranges()
        self.inputs = [
            node for node in self.order if self.instructions[node].opcode is Opcode.LOAD
        ]
        #: The condition under which the launch runs.
        self.any_requested = reduce(
            builder.make_or, (output.condition for output in outputs)
        )
        #: The condition under which a requested output depends on each node.
        self.conditions = self._compute_use_conditions()
        #: The run-time scalars, each with the condition under which it is used.
        self.scalars: dict[Node, Node] = {}
        for node in self.order:
            for scalar in self._list_scalars(node):
                add_condition(self.scalars, scalar, self.conditions[node])

    def _replace_ranges(self) -> None:
        """Use the column index in place of each `arange` input that spans a row."""
        ranges = [node for node in self.order if get_range_length(node)]
        # The other tensors of the launch must determine its width.
        has_width = any(
            self.instructions[output.node].extent != Extent.ROW
            for output in self.outputs
        ) or any(
            (instruction.opcode, instruction.extent) == (Opcode.LOAD, Extent.COLUMNS)
            for node, instruction in self.instructions.items()
            if node not in ranges
        )
        for node in ranges if has_width and self.layout is Layout.ROWS else ():
            instruction = self.instructions[node]
            if (instruction.opcode, instruction.extent) == (
                Opcode.LOAD,
                Extent.COLUMNS,
            ):
                self.instructions[node] = replace(
                    instruction, opcode=Opcode.COLUMN_INDEX
                )

    def _compute_use_conditions(self) -> dict[Node, Node]:
        conditions: dict[Node, Node] = {}
        for output in self.outputs:
            add_condition(conditions, output.node, self._simplify(output.condition))
        for node in reversed(self.order):
            instruction = self.instructions[node]
            conditions[node] = self._simplify(conditions[node])
            for index, operand in enumerate(instruction.tensors):
                condition = conditions[node]
                if test := instruction.condition:
                    test = builder.make_not(test) if index else test
                    condition = builder.make_and(condition, test)
                add_condition(conditions, operand, condition)
        return conditions

    def _simplify(self, condition: Node) -> Node:
        """Return true for a `condition` that holds whenever the launch runs."""
        if condition in (builder.TRUE, self.any_requested):
            return builder.TRUE
        tables = predicates.TruthTables([condition, self.any_requested])
        can_be_false = tables.get_conjunction_table(
            [(self.any_requested, True), (condition, False)]
        )
        return condition if can_be_false else builder.TRUE

    @cached_property
    def layout(self) -> Layout:
        if any(
            instruction.opcode in SLICING for instruction in self.instructions.values()
        ):
            return Layout.SLICES
        has_row_values = any(
            instruction.extent == Extent.ROW
            for instruction in self.instructions.values()
        )
        return Layout.ROWS if has_row_values else Layout.ELEMENTWISE

    def _list_scalars(self, node: Node) -> list[Node]:
        """Return the run-time scalars and widths that `node` uses."""
        instruction = self.instructions[node]
        scalars = [
            operand for operand in instruction.operands if operand.type in types.NUMBERS
        ]
        scalars += [
            shape_inference.infer_width(tensor)
            for tensor in instruction.tensors
            if self.needs_width(instruction, tensor)
        ]
        return [scalar for scalar in scalars if scalar.kind is not OpKind.CONST]

    def needs_width(self, instruction: Instruction, operand: Node) -> bool:
        """Return whether `instruction` takes the width of `operand` as a scalar."""
        return (
            instruction.opcode in REDUCTIONS | SLICING
            and operand.type == types.TENSOR
            and (
                self.instructions[operand].extent != Extent.COLUMNS
                or instruction.opcode is Opcode.MEAN
            )
        )

    def collect_assumed_widths(self) -> dict[Node, Node]:
        """Map each width that must equal the launch's to its use condition.

        A sum along the row would count a broadcast column once for each column of the
        launch. That affects the operand of a reduction, and each op that extends a
        per-row gradient to the columns.
        """
        if self.layout is Layout.SLICES:
            return {}
        widths: dict[Node, Node] = {}
        for node, instruction in self.instructions.items():
            operands = [self.instructions[tensor] for tensor in instruction.tensors]
            if instruction.opcode in REDUCTIONS:
                width = shape_inference.infer_width(instruction.operands[0])
            elif instruction.opcode is Opcode.COLUMN_INDEX:
                width = shape_inference.infer_width(node)
            elif instruction.extent != Extent.ROW and any(
                operand.is_gradient and operand.extent == Extent.ROW
                for operand in operands
            ):
                width = shape_inference.infer_broadcast_width(node)
            else:
                continue
            add_condition(widths, width, self.conditions[node])
        return widths

    def collect_shape_conditions(self) -> dict[Node, Node]:
        """Map each equality that the launch cannot check to its use condition."""
        equalities = [
            (first, second, self.conditions[node])
            for node in self.order
            for first, second in self._list_equal_sizes(node)
        ]
        if self.layout is Layout.SLICES:
            # A loop takes its width from the memory that it accesses.
            equalities += [
                (
                    shape_inference.infer_width(output.node),
                    builder.make_index(output.shape, builder.make_int(-1)),
                    self._simplify(output.condition),
                )
                for output in self.outputs
                if self.instructions[output.node].extent == Extent.UNIFORM
            ]
        conditions: dict[Node, Node] = {}
        for first, second, use_condition in equalities:
            if first is not second:
                condition = builder.make_node(OpKind.EQ, types.BOOL, first, second)
                add_condition(conditions, condition, use_condition)
        for node, instruction in self.instructions.items():
            if instruction.opcode is Opcode.COLUMN_INDEX:
                width = shape_inference.infer_width(node)
                limit = builder.make_int(_MAX_INDEXED_WIDTH)
                is_exact = builder.make_node(OpKind.LT, types.BOOL, width, limit)
                add_condition(conditions, is_exact, self.conditions[node])
        return conditions

    def _list_equal_sizes(self, node: Node) -> list[tuple[Node, Node]]:
        """Return the pairs of widths or leading shapes that `node` assumes equal."""
        instruction, has_slices = self.instructions[node], self.layout is Layout.SLICES
        if instruction.opcode in SLICING and not instruction.is_gradient:
            # The launch would broadcast rows that `cat` and `slice_scatter` reject.
            first, *others = map(
                shape_inference.infer_leading_shape, instruction.tensors
            )
            return [(first, other) for other in others]
        if instruction.extent == Extent.ROW or instruction.opcode in SLICING:
            return []
        extents = {
            tensor: self.instructions[tensor].extent for tensor in instruction.tensors
        }
        if instruction.opcode is PseudoOpcode.DEFERRED_SUM:
            # Only the outputs of a launch with a single width sum over columns.
            may_sum = not has_slices and shape_inference.covers_shape(
                instruction.operands[0], node
            )
            operands = [] if may_sum else instruction.tensors
        elif has_slices and Extent.UNIFORM in extents.values():
            operands = [
                tensor for tensor, extent in extents.items() if extent == Extent.COLUMNS
            ]
        else:
            operands = []
        return [
            (shape_inference.infer_width(node), shape_inference.infer_width(operand))
            for operand in operands
            if not shape_inference.is_same_shape(node, operand)
        ]

    def infer_compute_dtype(self) -> Node:
        """Return the dtype in which the launch computes, given the inputs that it uses."""
        inputs = (
            builder.make_optional_if(self.conditions[node], node)
            for node in self.inputs
        )
        promoted = intern(OpKind.RESULT_DTYPE, types.DTYPE, tuple(inputs))
        return builder.make_node(OpKind.WIDE_DTYPE, types.DTYPE, promoted)

    def build_launch(
        self, kernel: Kernel, rewrite_for_caller: Callable[[Node], Node]
    ) -> Node:
        """Return the `LAUNCH` node of `kernel`, a list of one tensor for each output.

        `rewrite_for_caller` replaces the values that earlier launches compute.
        """

        def make_lazy(node: Node, condition: Node, placeholder: Node) -> Node:
            """Evaluate `node` only under `condition`, if it is expensive or may raise."""
            node = rewrite_for_caller(node)
            needs_guard = any(
                atom.kind is not OpKind.NEEDS
                for atom in predicates.find_atoms([condition])
            ) or any(
                subexpression.kind
                in (OpKind.CALL, OpKind.LAUNCH, OpKind.SUM_TO, OpKind.FIT)
                for subexpression in walk([node])
            )
            if not needs_guard or node.kind is OpKind.CONST:
                return node
            return builder.make_if(rewrite_for_caller(condition), node, placeholder)

        def make_group(nodes: Sequence[Node]) -> Node:
            return intern(
                OpKind.GROUP,
                types.make_tuple(*(node.type for node in nodes)),
                tuple(nodes),
            )

        # An unused scalar may be a divisor, so its placeholder is not 0.
        one = builder.make_const(1.0, types.FLOAT)
        float32 = builder.make_const("float32", types.DTYPE)
        no_shape = builder.make_const((), types.INTS)
        inputs = [
            make_lazy(builder.make_some(node), self.conditions[node], builder.NO_TENSOR)
            for node in self.inputs
        ]
        scalars = [
            make_lazy(
                convert(
                    node.args[0] if node.kind is OpKind.TO_SCALAR else node, types.FLOAT
                )
                or node,
                condition,
                one,
            )
            for node, condition in self.scalars.items()
        ]
        output_groups = [
            make_group(
                [
                    make_lazy(output.shape, is_requested, no_shape),
                    make_lazy(output.dtype, is_requested, float32),
                    rewrite_for_caller(is_requested),
                ]
            )
            for output in self.outputs
            for is_requested in [self._simplify(output.condition)]
        ]
        widths = [
            make_lazy(node, condition, builder.make_int(-1))
            for node, condition in self.collect_assumed_widths().items()
        ]
        conditions = [
            make_lazy(node, condition, builder.TRUE)
            for node, condition in self.collect_shape_conditions().items()
        ]
        assumed_dtypes: dict[Node, Node] = {}
        for node, instruction in self.instructions.items():
            if dtype := instruction.assumed_dtype:
                add_condition(assumed_dtypes, dtype, self.conditions[node])
        dtypes = dict.fromkeys(
            (
                make_lazy(
                    dtype, condition, rewrite_for_caller(self.infer_compute_dtype())
                )
                if condition is not builder.TRUE
                else rewrite_for_caller(dtype)
            )
            for dtype, condition in assumed_dtypes.items()
        )
        groups = (inputs, scalars, output_groups, widths, list(dtypes), conditions)
        operands = tuple(map(make_group, groups))
        return intern(OpKind.LAUNCH, types.TENSORS, operands, kernel)
