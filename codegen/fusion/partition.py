"""Replaces each fusible region of a formula with the launch of one kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.function import (
    INPUT,
    Body,
    make_read,
)
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.classification import InstructionMap
from gradsmith.codegen.fusion.instructions import FREE_OPCODES
from gradsmith.codegen.fusion.lowering import lower_region
from gradsmith.codegen.fusion.region import Region, RegionOutput
from gradsmith.codegen.fusion.traversal import (
    compute_path_conditions,
    may_be_scalar,
    split_optional,
)
from gradsmith.codegen.kernel.ir import REDUCTIONS, SLICING, Extent, Kernel
from gradsmith.codegen.spec.model import Op
from gradsmith.codegen.spec.types import DTYPE

_COMPUTE_DTYPE = builder.make_const("float32", DTYPE)
#: Views and index ranges, which are cheap outside the kernel.
CHEAP_OPS = (
    *("select", "unsqueeze", "squeeze", "reshape", "view", "t", "transpose"),
    "arange",
)


def get_op_name(node: Node) -> str:
    if node.kind is OpKind.MAP:
        return "lists"
    return str((node.attr.kernel or node.attr).name)


@dataclass(frozen=True)
class _Use:
    """A value that is used outside its region."""

    output: RegionOutput
    #: The index of the function's result, or None if another op uses the value.
    result: int | None


class Partitioner:
    """Partitions one specialized case of a formula into regions."""

    def __init__(
        self, context: LoweringContext, op: Op, body: Body, roots: list[Node]
    ) -> None:
        self.context, self.body, self.results = context, body, roots
        self.roots = roots = [split_optional(root)[0] for root in roots]
        self.inputs = {
            argument.name: make_read(INPUT, argument.name, argument.type)
            for argument in op.signature.inputs
        }
        self.instructions = InstructionMap(roots, allows_selects=True)
        self.kernels: list[Kernel] = []
        #: The number of kernels that must run before each node.
        self.levels: dict[Node, int] = {}
        #: The gradients whose sum to their own shape is deferred.
        self.deferred_sums: set[Node] = set()
        for node in walk(roots):
            operands = self.get_data_operands(node)
            level = max(
                (
                    self.levels[operand] + self.needs_materialization(operand, node)
                    for operand in operands
                ),
                default=0,
            )
            self.levels[node] = level
            if self.instructions.is_fused(node) and (
                self.instructions[node].may_sum_rows
                or any(
                    operand in self.deferred_sums and self.levels[operand] == level
                    for operand in operands
                )
            ):
                self.deferred_sums.add(node)
        self.sink_to_users()

    def needs_materialization(self, operand: Node, user: Node) -> bool:
        """Return whether `operand` must be written to memory before `user` runs."""
        if not self.instructions.is_fused(user):
            # An unfused op recomputes a mask, which costs little if it tests inputs.
            return self.instructions.is_computed(operand) and (
                self.instructions[operand].is_float
                or any(
                    map(
                        self.instructions.is_computed,
                        self.instructions[operand].tensors,
                    )
                )
            )
        if operand not in self.deferred_sums:
            return False
        # A sum commutes only with a linear op whose other operands are constant
        # along the summed dimensions.
        instruction = self.instructions[user]
        other_operands = () if instruction.opcode in SLICING else instruction.tensors
        return not (
            self.instructions.is_linear_in(user, operand)
            and all(
                shape_inference.covers_shape(operand, other) for other in other_operands
            )
        )

    def sink_to_users(self) -> None:
        """Move each forward value to the level of its first user, to avoid storing it."""
        nodes = walk(self.roots, self.get_data_operands)
        # After any other op, rows may have another width than the reduction's.
        keeps_width = all(
            self.instructions.is_fused(node)
            or get_op_name(node) in (*CHEAP_OPS, *REDUCTIONS)
            or (
                node in self.instructions
                and (may_be_scalar(node) or not self.instructions[node].is_float)
            )
            for node in nodes
            if node.kind is OpKind.CALL and node.type.contains_tensors
        )
        latest_levels = {root: self.levels[root] for root in self.roots}
        for node in reversed(nodes):
            if (
                self.instructions.is_fused(node)
                and not self.instructions[node].is_gradient
            ):
                opcode = self.instructions[node].opcode
                if opcode not in SLICING and (keeps_width or opcode not in REDUCTIONS):
                    self.levels[node] = latest_levels[node]
            for operand in self.get_data_operands(node):
                level = self.levels[node] - self.needs_materialization(operand, node)
                latest_levels[operand] = min(level, latest_levels.get(operand, level))

    def get_data_operands(self, node: Node) -> Sequence[Node]:
        """Return the operands of which `node` reads the elements."""
        if self.instructions.is_fused(node):
            return self.instructions[node].tensors
        return (
            ()
            if node.kind.info.reads_only_metadata
            else node.args[:1] if node.kind is OpKind.FIT else node.args
        )

    def is_in_level(self, node: Node, level: int) -> bool:
        return self.instructions.is_fused(node) and (
            self.levels[node] == level or not self.instructions.is_computed(node)
        )

    def collect_uses(self) -> list[_Use]:
        """Return the fused values that are used outside their region."""
        escaping_nodes: dict[Node, None] = {}
        uses = []
        root_conditions = [
            builder.make_and(result.condition, split_optional(root)[1])
            for result, root in zip(self.body.results, self.results, strict=True)
        ]
        # An op outside the kernels may also be computed for its shape alone.
        conditions = compute_path_conditions(
            zip(self.roots, root_conditions, strict=True)
        )
        for index, node in enumerate(self.roots):
            if self.instructions.is_fused(node) and self.instructions[node].is_float:
                result = self.body.results[index]
                output = self.make_result_output(node, result.label, result.condition)
                uses.append(
                    _Use(replace(output, condition=root_conditions[index]), index)
                )
        for node in walk(self.roots, self.get_data_operands):
            for operand in filter(
                self.instructions.is_computed, self.get_data_operands(node)
            ):
                if not self.instructions.is_fused(node) or not self.is_in_level(
                    operand, self.levels[node]
                ):
                    escaping_nodes[operand] = None
        for node in escaping_nodes:
            if (instruction := self.instructions[node]).is_float:
                output = RegionOutput(
                    node,
                    shape_inference.infer_shape(node),
                    _infer_output_dtype(node),
                    conditions[node],
                    instruction.is_gradient,
                )
                uses.append(_Use(output, None))
        return uses

    def make_result_output(
        self, node: Node, name: str, condition: Node
    ) -> RegionOutput:
        """Return the region output for the result `name`, whose value is `node`."""
        if condition.kind is not OpKind.NEEDS:
            return RegionOutput(
                node,
                shape_inference.infer_shape(node),
                _infer_output_dtype(node),
                condition,
                False,
                name,
            )
        primal = builder.unwrap(self.inputs[name])
        dtype = builder.make_node(OpKind.DTYPE, DTYPE, primal)
        if not self.instructions[node].is_gradient:
            return RegionOutput(
                node,
                shape_inference.infer_shape(node),
                _COMPUTE_DTYPE,
                condition,
                False,
            )
        if not self.can_sum_to_primal(node, primal):
            # The maker then broadcasts it to the shape of the input.
            primal, dtype = node, _COMPUTE_DTYPE
        return RegionOutput(
            node,
            shape_inference.infer_shape(primal),
            dtype,
            condition,
            True,
            f"{name}_grad",
        )

    def can_sum_to_primal(self, gradient: Node, primal: Node) -> bool:
        """Return whether one sum to the shape of `primal` fits `gradient` to it.

        The gradient of a reduction's operand is summed first and broadcast afterwards.
        One sum to the operand's shape would skip both steps.
        """
        if self.instructions[gradient].extent == Extent.ROW:
            return False
        return gradient not in self.deferred_sums or shape_inference.covers_shape(
            gradient, primal
        )

    def group_uses(self) -> list[tuple[list[_Use], set[Node]]]:
        """Return the uses and the member nodes of each region.

        Outputs share a region if they share a computed value or an output gradient.
        """
        regions: list[tuple[list[_Use], set[Node], set[Node]]] = []
        for use in sorted(
            self.collect_uses(), key=lambda use: self.levels[use.output.node]
        ):
            level = self.levels[use.output.node]
            reachable_nodes = self.walk_level(use.output.node, level)
            members = {
                node for node in reachable_nodes if self.is_in_level(node, level)
            }
            shareable_nodes = {
                node
                for node in reachable_nodes
                if (node in members and self.instructions.is_computed(node))
                or self.instructions[node].is_gradient
            }
            group = [use]
            for other in [
                region
                for region in regions
                if self.levels[region[0][0].output.node] == level
                and self.can_merge(region[2], shareable_nodes)
            ]:
                regions.remove(other)
                group, members, shareable_nodes = (
                    [*other[0], *group],
                    members | other[1],
                    shareable_nodes | other[2],
                )
            regions.append((group, members, shareable_nodes))
        return [(group, members) for group, members, _ in regions]

    def walk_level(self, root: Node, level: int) -> list[Node]:
        """Return the nodes of `level` that `root` depends on, and their operands."""
        return walk(
            [root],
            lambda node: (
                self.instructions[node].tensors if self.is_in_level(node, level) else ()
            ),
        )

    def can_merge(self, first: set[Node], second: set[Node]) -> bool:
        """Return whether two regions share a node, which must be a gradient if both have any.

        Unrelated gradients may differ in shape, and the launch would then decline.
        """
        gradients = [
            {node for node in shareable_nodes if self.instructions[node].is_gradient}
            for shareable_nodes in (first, second)
        ]
        return bool(set.intersection(*gradients) if all(gradients) else first & second)

    def rewrite_results(self) -> list[Node]:
        """Return the roots with a launch in place of each profitable region."""
        results, launch_outputs = list(self.results), dict[Node, Node]()

        def transform(original: Node, _: Node) -> Node | None:
            if original.kind in (
                OpKind.DTYPE,
                OpKind.EXACT_DTYPE,
            ) and self.instructions.is_computed(original.args[0]):
                sources = self.find_sources(original.args[0], self.get_float_operands)
                inputs = (
                    rewrite_for_caller(
                        node
                        if condition is builder.TRUE
                        else builder.make_optional_if(condition, node)
                    )
                    for node, condition in sources.items()
                )
                promoted = intern(OpKind.RESULT_DTYPE, DTYPE, tuple(inputs))
                return builder.make_node(OpKind.WIDE_DTYPE, DTYPE, promoted)
            if original.kind is OpKind.DEVICE and self.instructions.is_computed(
                original.args[0]
            ):
                # Fused code runs only if all tensors of the call are on one device.
                sources = self.find_sources(original.args[0], self.get_data_operands)
                for node, condition in sources.items():
                    if condition is builder.TRUE and not may_be_scalar(node):
                        source = rewrite_for_caller(node)
                        return builder.make_node(OpKind.DEVICE, original.type, source)
            return launch_outputs.get(original)

        @cache  # `transform` calls it recursively for every dtype.
        def rewrite_for_caller(node: Node) -> Node:
            return builder.rewrite([node], transform, self.context.names)[0]

        fused_results: dict[int, Node] = {}
        for uses, members in self.group_uses():
            instruction_count = sum(
                self.instructions[node].opcode not in FREE_OPCODES for node in members
            )
            if instruction_count < (
                1 if all(use.result is not None for use in uses) else 2
            ):
                continue
            region = Region(
                [use.output for use in uses],
                members,
                self.instructions,
                self.context.names,
            )
            if not any(region.instructions[node].is_float for node in region.inputs):
                continue  # A launch takes its dtype from a floating-point input.
            self.kernels.append(lower_region(region))
            launch = region.build_launch(self.kernels[-1], rewrite_for_caller)
            rewrite_for_caller.cache_clear()
            self.context.names[launch] = "fused"
            for index, use in enumerate(uses):
                value = builder.make_index(launch, builder.make_int(index))
                if use.result is None:
                    launch_outputs[use.output.node] = value
                else:
                    is_present = split_optional(results[use.result])[1]
                    fused_results[use.result] = (
                        builder.make_optional_if(rewrite_for_caller(is_present), value)
                        if results[use.result].type.is_optional
                        else value
                    )
        return [
            fused_results.get(index) or rewrite_for_caller(root)
            for index, root in enumerate(results)
        ]

    def find_sources(
        self, root: Node, get_operands: Callable[[Node], Sequence[Node]]
    ) -> dict[Node, Node]:
        """Map each unfused tensor from which `root` is computed to its path condition."""
        is_fused = self.instructions.is_fused
        conditions = compute_path_conditions(
            [(root, builder.TRUE)],
            lambda node: get_operands(node) if is_fused(node) else (),
        )
        return {node: test for node, test in conditions.items() if not is_fused(node)}

    def get_float_operands(self, node: Node) -> Sequence[Node]:
        return (
            self.instructions[node].tensors if self.instructions[node].is_float else ()
        )


def _infer_output_dtype(node: Node) -> Node:
    return (
        intern(OpKind.RESULT_DTYPE, DTYPE, node.args[1:])
        if node.kind is OpKind.NARROW
        else _COMPUTE_DTYPE
    )
