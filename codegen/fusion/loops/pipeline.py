"""Finds the loops of an op and the users of their results, and replaces them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradsmith.codegen.formula.frontend import calls
from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.frontend.statements import expand_composite
from gradsmith.codegen.formula.ir import builder, loops, regions, shape_inference
from gradsmith.codegen.formula.ir.builder import make_int
from gradsmith.codegen.formula.ir.function import Body
from gradsmith.codegen.formula.ir.loops import Loop
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.precision import has_complex_values
from gradsmith.codegen.fusion.decomposition import decompose_ops
from gradsmith.codegen.fusion.dimensions import assume_last_dims
from gradsmith.codegen.fusion.loops import factories
from gradsmith.codegen.fusion.loops.columns import (
    assume_appended_dims,
    get_data_operands,
)
from gradsmith.codegen.fusion.loops.lowering import LoopLowerer, StepResult
from gradsmith.codegen.fusion.loops.step import (
    StepExtractor,
    replace_dims,
    rewrite_with_annotations,
)
from gradsmith.codegen.fusion.specialization import (
    NotFusibleError,
    specialize_conditions,
)
from gradsmith.codegen.fusion.summary import FusionSummary
from gradsmith.codegen.fusion.traversal import (
    add_condition,
    annotate_tensor,
    is_annotation,
    rewrite_with_shapes,
)
from gradsmith.codegen.kernel.loop_ir import Role
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.types import TENSOR


class LoopFusion:
    """`body` has a launch in place of each fusible loop of the given body."""

    def __init__(
        self, catalog: Catalog, body: Body, forward: LoopFusion | None = None
    ) -> None:
        """`forward` is the fusion of the formula from which `body` was derived."""
        self.context = LoweringContext(
            catalog,
            expand_composite,
            should_widen=True,
            assumes_real=True,
            names=dict(body.names),
        )
        self.original_body = self.body = body
        #: Why each remaining loop is not one kernel.
        self.failure_reasons: list[str] = []
        self.fused_count = 0
        #: The conditions on dimensions that the loop kernels require, in words.
        self.conditions: dict[str, None] = {}
        if not any(node.kind is OpKind.LOOP for node in body.nodes):
            return
        self.is_derived = forward is not None and forward.has_fused_all_loops()
        if has_complex_values(body.roots):
            self.failure_reasons.append("the formula has complex values")
            return
        if forward and not self.is_derived:
            # A step that mixes rows can have a gradient that looks elementwise.
            self.failure_reasons.append("the same holds in the forward")
            return
        rejected: set[Node] = set()
        while node := self._find_last_loop(rejected):
            try:
                self._fuse_loop(node)
                self.fused_count += 1
            except NotFusibleError as reason:
                rejected.add(node)
                self.failure_reasons.append(str(reason))
            except RecursionError:
                rejected.add(node)
                self.failure_reasons.append("its body is too deep")

    def describe(self, remainder: FusionSummary) -> str:
        """Return what `gradsmith ops` shows. `remainder` is the outcome for `body`."""
        clauses = [
            f"a loop is not one kernel, because {reason}"
            for reason in dict.fromkeys(self.failure_reasons)
        ]
        if not self.fused_count:
            return "; ".join([remainder.describe(), *clauses])
        text = "fused into one kernel, which runs the whole loop"
        if self.fused_count > 1:
            text = f"fused into {self.fused_count} kernels, which each run a whole loop"
        if self.conditions:
            text += f", if {' and '.join(self.conditions)}"
        unfused_ops = remainder.unfused_ops.difference(factories.FACTORIES)
        if remainder.has_kernels or unfused_ops:
            rest = replace(remainder, unfused_ops=unfused_ops).describe()
            clauses.append(f"the rest: {rest}")
        return "; ".join([text, *clauses])

    def has_fused_all_loops(self) -> bool:
        return not self.failure_reasons and not any(
            map(self._is_call_with_loop, self.original_body.nodes)
        )

    def _is_call_with_loop(self, node: Node) -> bool:
        """Return whether `node` calls an op whose formula has a loop."""
        if node.kind is not OpKind.CALL or node.attr.is_aten or not node.attr.composite:
            return False
        value = calls.inline(self.context, node.attr, node.args, node.attr.location)
        inner_nodes = set(walk([value])) - set(walk([node]))
        return any(
            n.kind is OpKind.LOOP or self._is_call_with_loop(n) for n in inner_nodes
        )

    def _find_last_loop(self, rejected: set[Node]) -> Node | None:
        """Return a loop to fuse. A reverse loop precedes the one that it replays."""
        for node in reversed(self.body.nodes):
            is_outermost_loop = node.kind is OpKind.LOOP and not node.free_variables
            if is_outermost_loop and node not in rejected:
                return node
        return None

    def _fuse_loop(self, node: Node) -> None:
        names = self.context.names
        roots = builder.rewrite(
            self.body.roots, lambda _, user: self._split_stack(user, node), names
        )
        users: dict[Node, list[Node]] = defaultdict(list)
        for user in walk(roots):
            for arg in user.args:
                if loops.is_loop_result(arg) and arg.args[0] is node:
                    users[arg].append(user)
                    if arg.type.is_list and user.free_variables:
                        raise NotFusibleError(
                            "a loop that is not fused reads its steps"
                        )
        conditions: dict[Node, Node] = {}
        for result in self.body.results:
            for item in walk([result.node], loops.get_live_operands):
                if loops.is_loop_result(item):
                    add_condition(conditions, item, result.condition)
        replacer = _LoopReplacer(self.context, node, users, conditions, self.is_derived)
        replacements = replacer.find_replacements()
        self.conditions |= replacer.assumptions
        roots = rewrite_with_annotations(roots, replacements.get, names)
        roots = rewrite_with_shapes(roots, factories.simplify_factory, names)
        roots = builder.rewrite(
            loops.prune_loops(roots, names), _drop_loop_annotation, names
        )
        pairs = zip(self.body.results, roots, strict=True)
        results = [replace(result, node=root) for result, root in pairs]
        self.body = replace(self.body, results=results, names=names)

    def _split_stack(self, stack: Node, loop: Node) -> Node | None:
        """Rewrite a stack of some tensors and the steps of `loop` as a `cat` of stacks."""
        if not _is_stack(stack) or stack.args[0].kind is not OpKind.CONCAT:
            return None
        (tensors, dim), call = stack.args, self.context.call_aten
        if not all(
            (operand.kind is OpKind.LIST and operand.args)
            or (loops.is_loop_result(operand) and operand.args[0] is loop)
            for operand in tensors.args
        ):
            return None
        stacks = tuple(call("stack", operand, dim) for operand in tensors.args)
        return call("cat", intern(OpKind.LIST, tensors.type, stacks), dim)


def _drop_loop_annotation(_: Node, node: Node) -> Node | None:
    """Remove a shape annotation that would run a loop outside its kernel."""
    has_loop = is_annotation(node) and any(
        operand.kind is OpKind.LOOP for operand in walk([node.attr])
    )
    return node.args[0] if has_loop else None


def _get_destination(user: Node, item: Node) -> tuple[Node, ...] | None:
    """Return `shape, dim, start, base` if `user` writes the list `item` to a tensor."""
    if user.kind not in (OpKind.SUM_REGIONS, OpKind.WRITE_REGIONS):
        return None
    first, second, steps = user.args
    if steps.kind is not OpKind.STEP_REGIONS:
        return None
    mode, dim, start, _ = steps.args
    if user.kind is OpKind.SUM_REGIONS:
        return shape_inference.infer_shape(second), dim, start, builder.NO_TENSOR
    if mode is not regions.ASSIGN or item.type.inner != TENSOR:
        return None
    is_zero = factories.strip_widening(first).is_call_to(*factories.ZERO_FACTORIES)
    base = builder.NO_TENSOR if is_zero else builder.make_some(first)
    return factories.infer_factory_shape(first), dim, start, base


def _is_stack(user: Node) -> bool:
    return user.is_call_to("stack") and user.args[1].kind is OpKind.CONST


class _LoopReplacer:
    """Builds the launch of one loop for each case of the conditions in its body."""

    def __init__(
        self,
        context: LoweringContext,
        node: Node,
        users: Mapping[Node, Sequence[Node]],
        conditions: Mapping[Node, Node],
        is_derived: bool,
    ) -> None:
        self.context, self.node, self.is_derived = context, node, is_derived
        self.loop = loop = Loop.from_node(node)
        self.extractor = StepExtractor(context, loop)
        #: The conditions on dimensions, in words and as nodes.
        self.assumptions: dict[str, None] = {}
        self.launch_conditions: list[Node] = []
        self.items = [builder.make_item(node, i) for i in range(len(node.args[0].args))]
        #: For a list with one user that builds a tensor from it, that user.
        self.writers = {
            item: users[item][0]
            for item in users
            if item.type.is_list
            and len(users[item]) == 1
            and (_is_stack(users[item][0]) or _get_destination(users[item][0], item))
        }
        self.results = [
            self._describe_result(index, conditions.get(item, builder.FALSE))
            for index, item in enumerate(self.items)
        ]

    def _describe_result(self, index: int, is_requested: Node) -> StepResult:
        loop, value = self.loop, self.node.args[0].args[index]
        if value.type.required != TENSOR:
            raise NotFusibleError("an output is not a tensor")
        if index >= len(loop.states):
            name = self.context.names.get(builder.unwrap(value), "result")
            return StepResult(Role.SEQUENCE, value, name, is_requested)
        state = loop.states[index]
        name = self.context.names.get(state, "state")
        if value.kind is OpKind.ACCUMULATE and value.args[0] is state:
            others = [v for v in self.node.args[0].args if v is not value]
            is_read = any(state in v.free_variables for v in (*others, value.args[1]))
            if builder.is_none_const(loop.initial_values[index]) and not is_read:
                return StepResult(Role.INVARIANT, value.args[1], name, is_requested)
        return replace(self._describe_state(state, value), is_requested=is_requested)

    def _describe_state(self, state: Node, next_value: Node) -> StepResult:
        name = f"next_{self.context.names.get(state, 'state')}"
        return StepResult(
            Role.STATE, next_value, name, state=self.extractor.states[state]
        )

    def find_replacements(self) -> dict[Node, Node]:
        """Map the loop's results, or their sole users, to the results of the launch."""
        extractor, names = self.extractor, self.context.names
        values = extractor.extract(result.value for result in self.results)
        if replayed_loop := extractor.replayed_loop:
            next_values = replayed_loop.next_values
            self.results += map(self._describe_state, replayed_loop.states, next_values)
            values += extractor.extract(next_values)
        values = decompose_ops(self.context, self._assume_last_dims(values))
        branches = (n for n in walk(values, get_data_operands) if n.kind is OpKind.IF)
        self.observes_state_shapes = not set(extractor.states.values()).isdisjoint(
            walk(branch.args[0] for branch in branches)
        )
        tensors = specialize_conditions(values, self._launch_case, names)
        tensors = extractor.substitute_first_step(tensors[: len(self.items)])
        replacements = {}
        for item, tensor in zip(self.items, tensors, strict=True):
            target = self.writers.get(item, item)
            if target.type.is_list:
                steps = self.context.call_aten(
                    "unbind", builder.unwrap(tensor), make_int(0)
                )
                if target.type.inner.is_optional:
                    raise NotFusibleError("its gradients are not those of one tensor")
                replacements[target] = steps
            else:
                is_optional = target.type.is_optional
                replacements[target] = tensor if is_optional else builder.unwrap(tensor)
        return replacements

    def _assume_last_dims(self, values: Sequence[Node]) -> list[Node]:
        """Return optional `values` with negative dimensions, and record the conditions."""
        values = list(map(builder.make_some, values))
        for assume in (assume_appended_dims, assume_last_dims):
            values, preconditions = assume(values, self.context.names)
            self.assumptions |= preconditions.descriptions
            if preconditions.descriptions:
                self.launch_conditions.append(preconditions.build_condition())
        return values

    def _launch_case(self, values: list[Node]) -> list[Node]:
        """Return the optional tensor that the launch gives for each of `values`."""
        for node in walk(values, get_data_operands):
            if node.kind is OpKind.FAIL:
                return [builder.make_fail(node.attr, value.type) for value in values]
        values = builder.rewrite(values, self._broadcast_sum, self.context.names)
        tensors = [builder.NO_TENSOR] * len(values)
        results, replayed_states = {}, []
        for index, (result, value) in enumerate(zip(self.results, values, strict=True)):
            if not builder.is_none_const(value):
                results[index] = replace(result, value=builder.unwrap(value))
            elif result.state:
                raise NotFusibleError("a state has a gradient only in the last step")
            if index >= len(self.items):
                replayed_states.append(results.pop(index))
            elif index in results:
                destination = self._infer_destination(index, builder.unwrap(value))
                results[index] = replace(results[index], destination=destination)
            elif writer := self.writers.get(self.items[index]):
                tensors[index] = builder.make_some(_make_empty_sum(writer))
        order = sorted(results, key=lambda index: results[index].state is None)
        if order:
            launch = LoopLowerer(
                self.extractor,
                [results[index] for index in order],
                replayed_states,
                self.is_derived,
            ).build_launch(self.launch_conditions, self.observes_state_shapes)
            for position, index in enumerate(order):
                tensor = builder.make_index(launch, make_int(position))
                shape = results[index].destination[0]
                tensors[index] = builder.make_some(annotate_tensor(tensor, shape))
        return tensors

    def _broadcast_sum(self, _: Node, node: Node) -> Node | None:
        """Infer a sum's shape from both terms, since an absent state counts as 0-d."""
        is_sum = node.kind is OpKind.TENSOR_ADD
        return self.context.call_aten("add", *node.args) if is_sum else None

    def _infer_destination(self, index: int, value: Node) -> tuple[Node, ...]:
        """Return `StepResult.destination` of result `index`, which is `value`."""
        item, shape = self.items[index], shape_inference.infer_shape(value)
        if not item.type.is_list:
            return (shape,)
        writer = self.writers.get(item)
        if writer and (destination := _get_destination(writer, item)):
            return destination
        dim = writer.args[1].attr if writer else 0
        bound = dim if dim >= 0 else dim + 1 or None
        shape = replace_dims(shape, bound, bound, self.loop.count)
        return shape, make_int(dim), make_int(0), builder.NO_TENSOR


def _make_empty_sum(writer: Node) -> Node:
    """Return the `SUM_REGIONS` node `writer` without terms, which gives zeros."""
    values, reference, steps = writer.args
    no_values, no_steps = (builder.make_const((), arg.type) for arg in (values, steps))
    return builder.make_node(writer.kind, writer.type, no_values, reference, no_steps)
