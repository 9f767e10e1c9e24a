"""Extracts the body of a loop as a formula without loop variables.

Each tensor that enters a step becomes a placeholder, a `READ` node. Substituting the
values of the first step for the placeholders gives the operands of the launch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir import builder, loops, shape_inference
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.function import INPUT, OUTPUT_GRAD, make_read
from gradsmith.codegen.formula.ir.loops import Loop
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.loops.factories import strip_widening
from gradsmith.codegen.fusion.specialization import NotFusibleError
from gradsmith.codegen.fusion.traversal import annotate_tensor
from gradsmith.codegen.kernel.loop_ir import Role
from gradsmith.codegen.spec.types import INT, INTS, TENSOR


@dataclass(frozen=True)
class Source:
    """What a placeholder stands for."""

    role: Role
    #: Its value in the first step. For an absent gradient, a 0-d tensor.
    first_value: Node
    #: A sequence and its step dimension.
    operands: tuple[Node, ...] = ()
    #: For a state, the condition that its initial value is present.
    is_present: Node = builder.TRUE


def rewrite_with_annotations(
    roots: Iterable[Node],
    find_replacement: Callable[[Node], Node | None],
    names: dict[Node, str],
) -> list[Node]:
    """Rebuild `roots` and their shape annotations top-down, with the replacements."""

    @cache
    def visit(node: Node) -> Node:
        if replacement := find_replacement(node):
            return replacement
        args = tuple(map(visit, node.args))
        attr = visit(node.attr) if isinstance(node.attr, Node) else node.attr
        if args == node.args and attr is node.attr:
            return node
        result = make_node(node.kind, node.type, *args, attr=attr)
        if node in names:
            names.setdefault(result, names[node])
        return result

    return list(map(visit, roots))


def replace_dims(
    shape: Node, stop: int | None, start: int | None, *sizes: Node
) -> Node:
    """Return `shape[:stop] + sizes + shape[start:]`. A `start` of None omits the end."""

    def make_slice(*bounds: int | None) -> Node:
        operands = (builder.make_const(b, INT) for b in bounds)
        optionals = map(builder.make_some, operands)
        return make_node(OpKind.SLICE, INTS, shape, *optionals, make_int(1))

    result = shape if stop is None else make_slice(None, stop)
    if sizes:
        result = make_node(
            OpKind.CONCAT, INTS, result, intern(OpKind.LIST, INTS, sizes)
        )
    if start is None:
        return result
    return make_node(OpKind.CONCAT, INTS, result, make_slice(start, None))


def mark_one_column(tensor: Node) -> Node:
    """Return `tensor`, annotated as having a last dimension of size 1."""
    last_dim = builder.make_some(builder.make_const((-1,), INTS))
    shape = shape_inference.infer_shape(tensor)
    return annotate_tensor(
        tensor, make_node(OpKind.KEEPDIM_SHAPE, INTS, shape, last_dim)
    )


def _reads_gradient(node: Node) -> bool:
    def get_operands(user: Node) -> Sequence[Node]:
        return user.args if user.type.contains_tensors else ()

    return any(
        leaf.kind is OpKind.READ and leaf.attr[0] == OUTPUT_GRAD
        for leaf in walk([node], get_operands)
    )


class StepExtractor:
    """Extracts values of the body of `loop`, and of the loop whose history it reads."""

    def __init__(self, context: LoweringContext, loop: Loop) -> None:
        self.context, self.loop = context, loop
        self.sources: dict[Node, Source] = {}
        #: The placeholder of each state variable, for both loops.
        self.states: dict[Node, Node] = {}
        self.replayed_loop: Loop | None = None
        self._placeholders: dict[Source, Node] = {}
        self._add_states(loop, Role.STATE)

    def extract(self, values: Iterable[Node]) -> list[Node]:
        """Return `values` over placeholders, or raise `NotFusibleError`."""
        return rewrite_with_annotations(
            values, self._find_replacement, self.context.names
        )

    def substitute_first_step(self, roots: Iterable[Node]) -> list[Node]:
        values = {node: source.first_value for node, source in self.sources.items()}
        return rewrite_with_annotations(roots, values.get, self.context.names)

    def is_step_dependent(self, node: Node) -> bool:
        return node in self.sources and self.sources[node].role is not Role.INVARIANT

    def _add_states(self, loop: Loop, role: Role) -> None:
        for state, initial_value in zip(loop.states, loop.initial_values, strict=True):
            if state.type.required != TENSOR:
                raise NotFusibleError("a state is not a tensor")
            is_present = builder.make_is_present(initial_value)
            zero = self.context.call_aten("zeros", builder.make_const((), INTS))
            value = builder.make_if(is_present, builder.unwrap(initial_value), zero)
            self.states[state] = self._add_placeholder(
                Source(role, value, is_present=is_present),
                self.context.names.get(state, "state"),
                state.type.is_optional or _reads_gradient(initial_value),
            )

    def _add_placeholder(self, source: Source, name: str, is_gradient: bool) -> Node:
        role = OUTPUT_GRAD if is_gradient else INPUT
        placeholder = make_read(role, f"{name}#{len(self.sources)}", TENSOR)
        self.sources[placeholder] = source
        self.context.names[placeholder] = name
        return placeholder

    def _get_placeholder(self, source: Source, tensor: Node) -> Node:
        """Return the placeholder of an invariant or a sequence that reads `tensor`."""
        if source not in self._placeholders:
            name = self.context.names.get(tensor, "value")
            if (read := strip_widening(tensor)).kind is OpKind.UNWRAP:
                read = read.args[0]
            if read.kind is OpKind.READ:
                name = read.attr[1] + "_grad" * (read.attr[0] == OUTPUT_GRAD)
            placeholder = self._add_placeholder(source, name, _reads_gradient(tensor))
            has_one_column = shape_inference.has_one_column(source.first_value)
            self._placeholders[source] = (
                mark_one_column(placeholder) if has_one_column else placeholder
            )
        return self._placeholders[source]

    def _is_index(self, node: Node) -> bool:
        loop = self.replayed_loop
        return node is self.loop.index or (loop is not None and node is loop.index)

    def _find_replacement(self, node: Node) -> Node | None:
        if not node.free_variables:
            if node.type.required != TENSOR or node.kind in (OpKind.CONST, OpKind.FAIL):
                return node
            return builder.map_optional(
                node, lambda x: self._get_placeholder(Source(Role.INVARIANT, x), x)
            )
        if node in self.states:
            placeholder = self.states[node]
            is_optional = node.type.is_optional
            return builder.make_some(placeholder) if is_optional else placeholder
        if self._is_index(node):
            raise NotFusibleError("it uses the index other than to select a step")
        if node.is_call_to("select") and node.args[2].free_variables:
            return self._extract_sequence(*node.args)
        if node.kind is OpKind.INDEX and loops.is_loop_result(node.args[0]):
            return self._extract_history(*node.args)
        if node.kind is OpKind.LOOP:
            raise NotFusibleError("it contains another loop")
        return None

    def _extract_sequence(self, tensor: Node, dim: Node, index: Node) -> Node | None:
        terms = loops.split_linear_terms(index)
        varying = [term for term in terms if term and term.free_variables]
        is_consecutive = (
            len(varying) == 1 and self._is_index(varying[0]) and terms[varying[0]] == 1
        )
        if not is_consecutive or tensor.free_variables or dim.free_variables:
            return None
        (start,) = loops.substitute([index], {varying[0]: make_int(0)}, {})
        sequence = strip_widening(tensor)
        step = intern(
            OpKind.FIRST_STEP, TENSOR, (sequence, dim, start, self.loop.count)
        )
        if dim.kind is OpKind.CONST:
            shape = shape_inference.infer_shape(sequence)
            step = annotate_tensor(
                step, replace_dims(shape, dim.attr, dim.attr + 1 or None)
            )
        source = Source(Role.SEQUENCE, step, (sequence, dim))
        return self._get_placeholder(source, tensor)

    def _extract_history(self, item: Node, index: Node) -> Node | None:
        """Return the step's value of the list `item`, an output of an earlier loop."""
        loop, replayed_loop = Loop.from_node(item.args[0]), self.replayed_loop
        is_replayable = (
            index is self.loop.index
            and loop.count is self.loop.count
            and loop.is_reversed != self.loop.is_reversed
            and (replayed_loop is None or replayed_loop.states == loop.states)
        )
        if not is_replayable:
            raise NotFusibleError("it reads the steps of another loop")
        if replayed_loop is None:
            self.replayed_loop = loop
            self._add_states(loop, Role.HISTORY)
        return self.extract([loop.outputs[item.attr - len(loop.states)]])[0]
