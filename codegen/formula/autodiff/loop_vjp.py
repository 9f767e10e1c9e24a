"""Differentiates a `LOOP`. Its gradient is a loop that runs in the opposite direction.

The reverse loop recomputes each step from the states that the step received. Those come
from a rerun of the forward loop, which `prune_loops` reduces to the states that are read.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from gradsmith.codegen.formula.autodiff.activity import get_differentiable_operands
from gradsmith.codegen.formula.autodiff.primitive_vjps import (
    OperandGradients,
    accumulate_gradients,
    fit_gradient,
    make_absent_gradient,
    scatter_gradients,
)
from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.frontend.loops.iterables import make_items
from gradsmith.codegen.formula.ir import builder, loops, regions
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.loops import Loop
from gradsmith.codegen.formula.ir.node import Node, make_variable, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.shape_inference import annotate_shape
from gradsmith.codegen.spec.types import INT, INTS, TENSOR, Type, get_gradient_type

type ComputeVjp = Callable[[Sequence[tuple[Node, Node]], Sequence[Node]], list[Node]]


def find_captures(node: Node, active: set[Node]) -> dict[Node, Node]:
    """Map each active value that the loop `node` reads from outside to its source.

    A value is its own source, unless it is an element or a region that varies by step.
    """
    in_scope = node.free_variables.union(node.attr)

    def is_outer(value: Node) -> bool:
        return value.free_variables <= node.free_variables

    def find_source(value: Node) -> Node | None:
        if not value.free_variables <= in_scope:
            return None
        if value.kind is OpKind.INDEX and not is_outer(value):
            value = value.args[0]
        else:
            while regions.is_subscript(value) and not all(
                map(is_outer, value.args[1:])
            ):
                value = value.args[0]
        return value if is_outer(value) and value.type.kind != "tuple" else None

    def get_inner_operands(value: Node) -> Sequence[Node]:
        return () if find_source(value) else _get_gradient_operands(value)

    return {
        value: source
        for value in walk(node.args[0].args, get_inner_operands)
        if value in active and (source := find_source(value))
    }


def _is_accumulator(loop: Loop, index: int, other_results: Sequence[Node]) -> bool:
    """Return whether each step only adds terms to state `index`.

    Every term then has the gradient of the final sum, so the reverse loop needs neither
    the state nor its shape. `other_results` must not read it.
    """
    state = loop.states[index]

    def reads_state(*values: Node) -> bool:
        def get_operands(node: Node) -> Sequence[Node]:
            return loops.get_live_operands(node) if state in node.free_variables else ()

        return state in walk(values, get_operands)

    def is_sum(node: Node) -> bool:
        kind, args = node.kind, node.args
        if kind in (OpKind.SOME, OpKind.UNWRAP):
            return is_sum(args[0])
        if kind is OpKind.IF:
            return not reads_state(args[0]) and is_sum(args[1]) and is_sum(args[2])
        if loops.is_loop_result(node) and node.attr < len(args[0].attr.states):
            inner = Loop.from_node(args[0])
            initial_value = inner.initial_values[node.attr]
            operands = [*loops.get_live_operands(node)]
            operands.remove(initial_value)
            return (
                not reads_state(*operands)
                and is_sum(initial_value)
                and _is_accumulator(inner, node.attr, _list_other_results(node))
            )
        is_add = kind is OpKind.ACCUMULATE or node.is_call_to("add")
        if is_add and not reads_state(args[0]):
            return all(alpha.is_const(1) for alpha in args[2:]) and is_sum(args[1])
        if is_add or node.is_call_to("sub"):
            return not reads_state(*args[1:]) and is_sum(args[0])
        return node is state

    return is_sum(loop.next_values[index]) and not reads_state(*other_results)


def _list_other_results(item: Node, excluded_index: int | None = None) -> list[Node]:
    """Return the step results that `item` needs, except one state's: by default its own."""
    indices, _ = loops.find_required_states(item, loops.get_live_operands)
    excluded_index = item.attr if excluded_index is None else excluded_index
    results = item.args[0].args[0].args
    return [results[i] for i in {*indices, item.attr} if i != excluded_index]


def _infer_length(elements: Node) -> Node:
    """Return the length of the list `elements`, without computing it where possible."""
    if elements.kind is OpKind.IF:
        lengths = map(_infer_length, elements.args[1:])
        return builder.make_if(elements.args[0], *lengths)
    if elements.kind in (OpKind.CONCAT, OpKind.REVERSED):
        return loops.make_sum(*((_infer_length(arg), 1) for arg in elements.args))
    return builder.make_length(elements)


def _unwrap_if_present(grad: Node) -> Node:
    return builder.unwrap(grad) if builder.make_is_none(grad) is builder.FALSE else grad


class ReverseLoopBuilder:
    """Builds the reverse loop of `node`, given the optional gradients of its results."""

    def __init__(
        self,
        context: LoweringContext,
        node: Node,
        result_grads: Sequence[Node | None],
        active: set[Node],
    ) -> None:
        self.context, self.node, self.active = context, node, active
        self.forward = Loop.from_node(node)
        self.result_grads = {i: grad for i, grad in enumerate(result_grads) if grad}
        self.cotangents: list[tuple[Node, Node]] = []
        # The reverse loop, whose body reads the forward's variables until `build_node`.
        #: The initial and the next value of each state.
        self.states: dict[Node, tuple[Node, Node]] = {}
        self.outputs: list[Node] = []
        #: The variable that replaces an optional state which is always present.
        self.present_states: dict[Node, Node] = {}

    def differentiate(self, compute_vjp: ComputeVjp) -> OperandGradients:
        """Return the gradients of the initial states, and of the values that steps read."""
        forward = self.forward
        operand_grads: OperandGradients = []
        carries: dict[int, Node] = {}
        for index in self.find_states_with_gradient():
            if self.try_seed_accumulator(index):
                initial_value = forward.initial_values[index]
                grad = fit_gradient(self.result_grads[index], initial_value)
                operand_grads.append((initial_value, grad))
            else:
                state = forward.states[index]
                carries[index] = self.make_state(state, get_gradient_type(state.type))
                self.add_cotangent(forward.next_values[index], carries[index])
        for index, output in enumerate(forward.outputs, len(forward.states)):
            if index in self.result_grads:
                self.seed_output(output, self.result_grads[index])
        captures = find_captures(self.node, self.active)
        sources = [*(forward.states[index] for index in carries), *captures]
        grads = dict(zip(sources, compute_vjp(self.cotangents, sources), strict=True))
        for index, carry in carries.items():
            initial_grad = self.result_grads.get(
                index, builder.make_const(None, carry.type)
            )
            self.states[carry] = initial_grad, grads[forward.states[index]]
        self.find_present_states()
        getters: list[tuple[Node, Callable[[Node], Node]]] = [
            (forward.initial_values[index], partial(self.get_final_state, carry))
            for index, carry in carries.items()
        ]
        getters += [
            (source, self.collect_gradient(value, source, grads[value]))
            for value, source in captures.items()
            if not builder.is_none_const(grads[value])
        ]
        reverse = self.build_node()
        return operand_grads + [(operand, get(reverse)) for operand, get in getters]

    def find_states_with_gradient(self) -> list[int]:
        indices = {
            index
            for result_index in self.result_grads
            for index in loops.find_required_states(
                builder.make_item(self.node, result_index), _get_gradient_operands
            )[0]
        }
        return sorted(i for i in indices if self.forward.states[i] in self.active)

    def make_state(self, primal: Node, state_type: Type) -> Node:
        """Return a variable for the gradient of `primal`."""
        variable, names = make_variable(state_type), self.context.names
        source = primal.args[0] if primal.kind is OpKind.WIDEN else primal
        name = source.attr[1] if source.kind is OpKind.READ else names.get(primal)
        names[variable] = f"{name}_grad" if name else "grad"
        return variable

    def add_cotangent(self, value: Node, grad: Node) -> None:
        # The gradient of a value that a write broadcasts has the shape of its region.
        if value.type == TENSOR and value.kind is not OpKind.CAST:
            grad = annotate_shape(grad, value)
        self.cotangents.append((value, grad))

    def try_seed_accumulator(self, index: int) -> bool:
        """If state `index` is an accumulator, give its terms the gradient of the sum."""
        forward, state = self.forward, self.forward.states[index]
        other_results = [
            result
            for result_index in self.result_grads
            for result in _list_other_results(
                builder.make_item(self.node, result_index), index
            )
        ]
        if index not in self.result_grads or state.type.required != TENSOR:
            return False
        if not _is_accumulator(forward, index, other_results):
            return False
        zero = builder.NO_TENSOR
        if not state.type.is_optional or forward.next_values[index].kind is OpKind.SOME:
            zero = self.context.call_aten("zeros", builder.make_const((), INTS))
            zero = builder.make_some(zero) if state.type.is_optional else zero
        (terms,) = loops.substitute(
            [forward.next_values[index]], {state: zero}, self.context.names
        )
        self.cotangents.append((terms, self.result_grads[index]))
        return True

    def seed_output(self, output: Node, list_grad: Node) -> None:
        """Give `output` its share of `list_grad`, the gradient of its list."""
        if not output.type.is_list:
            items = make_items(self.context, builder.unwrap(list_grad))
            grad = items.make_nth_item(self.forward.index)
            is_present = builder.make_is_present(list_grad)
            self.add_cotangent(output, builder.make_optional_if(is_present, grad))
            return
        # The gradient of a list of lists is flat, so a state tracks the position in it.
        position, length = make_variable(INT), _infer_length(output)
        self.context.names[position] = "position"
        grads, is_ascending = builder.unwrap(list_grad), self.forward.is_reversed
        end = builder.make_if(
            builder.make_is_none(list_grad), make_int(0), builder.make_length(grads)
        )
        boundary = loops.make_sum((position, 1), (length, 1 if is_ascending else -1))
        self.states[position] = make_int(0) if is_ascending else end, boundary
        bounds = (position, boundary) if is_ascending else (boundary, position)
        grad = make_node(
            OpKind.SLICE,
            grads.type,
            grads,
            *map(builder.make_some, bounds),
            make_int(1),
        )
        is_present = builder.make_is_present(list_grad)
        self.cotangents.append((output, builder.make_optional_if(is_present, grad)))

    def find_present_states(self) -> None:
        """Fill `present_states`, by induction over the steps."""
        candidates = {
            state: make_variable(state.type.inner)
            for state, (initial_value, _) in self.states.items()
            if state.type.is_optional
            and builder.make_is_none(initial_value) is builder.FALSE
        }
        while candidates != self.present_states:
            self.present_states = candidates
            next_values = self.assume_present_states(
                self.states[s][1] for s in candidates
            )
            candidates = {
                state: variable
                for (state, variable), value in zip(
                    candidates.items(), next_values, strict=True
                )
                if builder.make_is_none(value) is builder.FALSE
            }
        for state, variable in candidates.items():
            self.context.names[variable] = self.context.names[state]

    def assume_present_states(self, values: Iterable[Node]) -> list[Node]:
        replacements = {s: builder.make_some(v) for s, v in self.present_states.items()}
        return loops.substitute(values, replacements, self.context.names)

    def get_final_state(self, state: Node, reverse: Node) -> Node:
        return builder.make_item(reverse, [*self.states].index(state))

    def add_output(self, value: Node) -> Callable[[Node], Node]:
        """Return the function from the reverse loop to the list of `value`."""
        index = len(self.outputs)
        self.outputs.append(value)
        return lambda reverse: builder.make_item(reverse, len(self.states) + index)

    def collect_gradient(
        self, value: Node, source: Node, grad: Node
    ) -> Callable[[Node], Node]:
        """Return the function from the reverse loop to the gradient of `source`.

        `grad` is the gradient of `value`, which one step reads from `source`.
        """
        forward = self.forward
        if value is source:
            total = self.make_state(source, grad.type)
            self.states[total] = make_absent_gradient(source), accumulate_gradients(
                total, grad
            )
            return partial(self.get_final_state, total)
        (grad,) = self.assume_present_states([grad])
        is_absent = builder.make_is_none(grad)
        get_grads = self.add_output(_unwrap_if_present(grad))
        if value.kind is OpKind.INDEX:
            index = builder.make_if(is_absent, make_int(0), value.args[1])
            get_indices = self.add_output(index)
            return lambda reverse: scatter_gradients(
                get_grads(reverse), get_indices(reverse), source
            )
        subscripts = walk([value], lambda node: () if node is source else node.args[:1])
        region = regions.make_region(regions.ADD, subscripts[1:])
        steps = get_regions = None
        if regions.is_single_step(region):
            mode, dim, position = region.args[:3]
            start = loops.make_sum((position, 1), (forward.index, -1))
            if forward.is_invariant(start) and forward.is_invariant(dim):
                steps = regions.make_step_regions(mode, dim, start, forward.count)
        if steps is None:
            get_regions = self.add_output(
                builder.make_if(is_absent, regions.NO_REGION, region)
            )

        def sum_regions(reverse: Node) -> Node:
            targets = get_regions(reverse) if get_regions else steps
            assert targets is not None
            grads = get_grads(reverse)
            return make_node(OpKind.SUM_REGIONS, TENSOR, grads, source, targets)

        return sum_regions

    def build_node(self) -> Node:
        """Return the reverse loop, which reads the forward's states from their history."""
        forward, names = self.forward, self.context.names
        index = make_variable(INT)
        if forward.index in names:
            names[index] = names[forward.index]
        replacements = {state: state for state in self.states} | {forward.index: index}
        for state in forward.states:
            history = forward.collect(state)
            replacements[state] = builder.make_index(history, index)
            if state in names:
                names.setdefault(history, f"{names[state]}_history")
                names.setdefault(replacements[state], names[state])
        next_values = (next_value for _, next_value in self.states.values())
        results = self.assume_present_states([*next_values, *self.outputs])
        replacements |= {
            variable: variable for variable in self.present_states.values()
        }
        results = loops.substitute(results, replacements, names)
        rows = [
            (
                (
                    self.present_states[state],
                    builder.unwrap(initial),
                    builder.unwrap(result),
                )
                if state in self.present_states
                else (state, initial, result)
            )
            for (state, (initial, _)), result in zip(
                self.states.items(), results, strict=False
            )
        ]
        return Loop(
            index,
            forward.count,
            tuple(row[0] for row in rows),
            tuple(row[1] for row in rows),
            tuple(row[2] for row in rows),
            tuple(results[len(rows) :]),
            not forward.is_reversed,
        ).to_node()


def _get_gradient_operands(node: Node) -> Sequence[Node]:
    """Return the differentiable operands. A loop result has only those that it reads."""
    if loops.is_loop_result(node) and node.type.contains_tensors:
        return loops.find_required_states(node, _get_gradient_operands)[1]
    return get_differentiable_operands(node)
