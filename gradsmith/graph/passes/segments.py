"""Partitions a program into the autograd nodes that `module()` creates.

Steps share a node if the same outputs depend on them. An output that feeds another is
then an edge between nodes, as in eager, and autograd derives a view from its base.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from gradsmith.errors import UnsupportedError
from gradsmith.graph.autodiff.program import Program, Segment
from gradsmith.graph.autodiff.reverse_mode import find_active_values
from gradsmith.graph.ir.graph import GraphArgument
from gradsmith.graph.ir.node import CustomGradient, Node, Step, Value
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import get_at_path, substitute_arguments
from gradsmith.graph.tracing.tape import DETACH


class ViewPath(NamedTuple):
    """The chain of views from `base` to a tensor. An empty chain is `base` itself."""

    base: Value
    views: list[Value]

    def get_numbers(self) -> list[Value]:
        """Return the symbolic sizes that the views take as arguments."""
        nodes = [view.node for view in self.views if view.node]
        return [value for node in nodes for value in node.inputs if not value.layout]

    def replay(self, tensor: Tensor, numbers: dict[Value, Any]) -> Tensor:
        """Apply the views to `tensor`, with `numbers` as the values of their sizes."""
        for view in self.views:
            node = view.node
            assert node is not None
            args, kwargs = substitute_arguments(node, numbers | {node.args[0]: tensor})
            tensor = get_at_path(node.op.target(*args, **kwargs), view.path)
        return tensor


@dataclass
class SegmentPlan:
    """The segments of a program, and how its results connect to autograd."""

    #: The program, with hidden results after its own.
    program: Program
    #: In forward execution order.
    segments: list[Segment] = field(default_factory=list)
    #: The index of the result that holds each value.
    result_indices: dict[Value, int] = field(default_factory=dict)
    #: The index of the input whose tensor holds each value after the call.
    input_indices: dict[Value, int] = field(default_factory=dict)
    #: The results that are replayed as views of an input or another result.
    views: dict[Value, ViewPath] = field(default_factory=dict)
    #: The results that are leaves created by the model.
    leaves: list[Value] = field(default_factory=list)
    #: The hooks of inputs and results, which are registered on the real tensors.
    hooks: list[CustomGradient] = field(default_factory=list)


def plan_segments(program: Program, may_add_results: bool) -> SegmentPlan:
    """Return the plan. Without `may_add_results`, it has no segments and only some views."""
    return _SegmentPlanner(program, may_add_results).run()


class _SegmentPlanner:
    def __init__(self, program: Program, may_add_results: bool) -> None:
        self.program = replace(program, results=list(program.results))
        self.plan = SegmentPlan(self.program)
        self.may_add_results = may_add_results
        self.annotations = program.tape.annotations
        self.steps = program.tape.steps
        #: The results whose whole gradient passes between autograd nodes.
        self.boundaries: set[Value] = set()
        self.hooked = {step.inputs[0] for step in self.annotations.hooks}

    def run(self) -> SegmentPlan:
        plan, program = self.plan, self.program
        for index, argument in enumerate(program.results):
            plan.result_indices.setdefault(argument.value, index)
        for index, argument in enumerate(program.inputs):
            final = self.annotations.final_values.get(argument.value, argument.value)
            plan.input_indices[final] = index
        self._find_views()
        if self.may_add_results:
            self._find_segments()
        self._extract_visible_hooks()
        return plan

    def _extract_visible_hooks(self) -> None:
        """Move the hooks of tensors that are visible to the caller out of the segments."""
        plan = self.plan
        visible = self.boundaries | {argument.value for argument in self.program.inputs}
        plan.hooks = [
            hook for hook in self.annotations.hooks if hook.inputs[0] in visible
        ]
        for hook in plan.hooks:
            if hook.saved and not self.may_add_results:
                raise UnsupportedError(
                    f"{hook.provenance}: an edited graph lacks the tensors that this hook reads."
                )
            for value in hook.saved:
                self._add_result(value)
            for segment in plan.segments:
                segment.steps[:] = [step for step in segment.steps if step is not hook]

    def _add_result(self, value: Value) -> None:
        if value not in self.plan.result_indices:
            self.plan.result_indices[value] = len(self.program.results)
            self.program.results.append(GraphArgument(Kind.OUTPUT, None, value))

    def _find_views(self) -> None:
        plan, get_first_value = self.plan, self.annotations.get_first_value
        visible_values = plan.result_indices.keys() | plan.input_indices.keys()
        paths = {
            argument.value: self._trace_view(argument.value, visible_values)
            for argument in self.program.results
            if argument.value.layout and argument.kind == Kind.OUTPUT
            if argument.value not in plan.input_indices
        }
        counts = Counter(path.base for path in paths.values())
        tensors = {get_first_value(value) for value in visible_values}
        for value, path in paths.items():
            is_shared = (
                counts[path.base] > 1 and get_first_value(path.base) not in tensors
            )
            if not path.views or not (path.base in visible_values or is_shared):
                continue
            required_values = path.get_numbers() + (
                [] if path.base in visible_values else [path.base]
            )
            if self.may_add_results or not required_values:
                plan.views[value] = path
                for required_value in required_values:
                    self._add_result(required_value)

    def _trace_view(self, value: Value, visible_values: set[Value]) -> ViewPath:
        """Return the views from the nearest of `visible_values`, or from the storage owner."""
        annotations, views = self.annotations, list[Value]()
        while (
            (node := value.node)
            and node.op.is_view
            and not (views and value in visible_values)
        ):
            is_inner = bool(views) or not self.may_add_results
            has_own_history = value.active and not node.args[0].active
            if (
                has_own_history
                or (is_inner and value in self.hooked)
                or value in annotations.leaves
            ):
                break
            views.append(value)
            value = node.args[0]
        return ViewPath(value, views[::-1])

    def _expose_leaves(self) -> None:
        """Add the model's leaves as results, if only they make some result require grad."""
        if not self.annotations.leaves:
            return
        inputs = [
            argument.value for argument in self.program.inputs if argument.value.active
        ]
        active_values = find_active_values(inputs, self.steps)
        unreached_results = {
            value
            for value in self.plan.result_indices
            if value.active and value not in active_values
        }
        visible_values = set(
            map(self.annotations.get_first_value, self.plan.result_indices)
        )
        for step in self.steps:
            for leaf in (
                self.annotations.leaves.intersection(step.outputs) - visible_values
            ):
                if unreached_results and not unreached_results.isdisjoint(
                    find_active_values([leaf], self.steps)
                ):
                    self._add_result(leaf)

    def _find_segments(self) -> None:
        plan, program = self.plan, self.program
        get_first_value = self.annotations.get_first_value
        self._expose_leaves()
        results = [value for value in plan.result_indices if value.active]
        plan.leaves = [
            value
            for value in results
            if get_first_value(value) in self.annotations.leaves
        ]
        sources = [program.inputs[index].value for index in program.wrt]
        active_values = find_active_values(
            sources + list(map(get_first_value, plan.leaves)), self.steps
        )
        #: For each value that autograd connects by itself, the value that it comes from.
        base_values = {value: path.base for value, path in plan.views.items()}
        masks: dict[Value, int] = defaultdict(int)
        for bit, value in enumerate(filter(active_values.__contains__, results)):
            index = plan.result_indices[value]
            while (predecessor := self.annotations.predecessors.get(value)) is not None:
                base_values[value], value = predecessor, predecessor
                plan.result_indices.setdefault(value, index)
            masks[value] |= 1 << bit
        self.boundaries = set(plan.result_indices)
        groups = self._group_steps(active_values, base_values, masks)
        defining_masks = {
            value: mask
            for mask, steps in groups.items()
            for step in steps
            for value in step.outputs
            if value not in base_values
        }
        inputs = {
            mask: dict.fromkeys(
                value
                for step in steps
                for value in step.inputs
                if value in active_values and defining_masks.get(value) != mask
            )
            for mask, steps in groups.items()
        }
        for values in inputs.values():
            for value in filter(defining_masks.__contains__, values):
                self._add_result(value)
        outputs: dict[int, dict[int, GraphArgument]] = defaultdict(dict)
        for value, index in plan.result_indices.items():
            if value in defining_masks and value in active_values:
                outputs[defining_masks[value]][index] = GraphArgument(
                    Kind.OUTPUT, index, value
                )
        for mask in sorted(groups, key=lambda mask: -mask.bit_count()):
            arguments = [
                GraphArgument(Kind.INPUT, None, value) for value in inputs[mask]
            ]
            steps = groups[mask][::-1]
            plan.segments.append(
                Segment(steps, dict(enumerate(arguments)), outputs[mask])
            )

    def _group_steps(
        self,
        active_values: set[Value],
        base_values: dict[Value, Value],
        masks: dict[Value, int],
    ) -> dict[int, list[Step]]:
        """Group the steps, in reverse, by the bit mask of the results that depend on them."""
        groups: dict[int, list[Step]] = defaultdict(list)
        hooks: list[Step] = []
        for step in reversed(self.steps):
            if type(step) is not Node and step.inputs == step.outputs:
                hooks.append(
                    step
                )  # assigned to the group of the step that computes its value
                continue
            mask, is_live = 0, False
            for value in step.outputs:
                if value in masks and value in active_values:
                    mask |= masks[value]
                    if value in base_values:
                        masks[base_values[value]] |= masks[value]
                    else:
                        is_live = True
            own_hooks = hooks and [
                hook for hook in hooks if hook.inputs[0] in step.outputs
            ]
            if is_live and not active_values.isdisjoint(step.inputs):
                groups[mask] += [*own_hooks, step]
                for value in step.inputs:
                    masks[value] |= mask
        return groups


def trace_reference(value: Value, references: dict[Value, Any]) -> ViewPath | None:
    """Return the path from one of `references` to `value`, if it is a static view of one."""
    views = []
    while value not in references:
        if value.node is None or not (value.node.op.is_view or value.node.op is DETACH):
            return None
        views.append(value)
        value = value.node.args[0]
    path = ViewPath(value, views[::-1])
    return None if path.get_numbers() else path
