"""Prepares the loops of a function for scheduling."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from gradsmith.codegen.formula.ir import builder, loops
from gradsmith.codegen.formula.ir.function import Result
from gradsmith.codegen.formula.ir.loops import Loop
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.types import TENSORS

#: The label of a result of a loop body is this, followed by its index in the loop's tuple.
STEP_LABEL_PREFIX = "#"


def prepare_loops(results: Sequence[Result], names: dict[Node, str]) -> list[Result]:
    """Prune the loops of `results`, and unbind each tensor whose steps a loop selects.

    Autograd gives each `select` a full-size gradient, which would make the second order
    quadratic in the trip count.
    """
    roots = [node for result in results for node in (result.node, result.condition)]
    roots = loops.prune_loops(roots, names)
    indices = {
        node.attr.index
        for node in walk(roots)
        if node.kind is OpKind.LOOP and node.args[1].kind is not OpKind.CONST
    }

    def unbind_steps(_: Node, node: Node) -> Node | None:
        if not node.is_call_to("select"):
            return None
        tensor, dim, index = node.args
        if indices.isdisjoint(
            index.free_variables - tensor.free_variables - dim.free_variables
        ):
            return None
        return builder.make_index(intern(OpKind.UNBIND, TENSORS, (tensor, dim)), index)

    roots = builder.rewrite(roots, unbind_steps, names)
    return [
        replace(result, node=node, condition=condition)
        for result, node, condition in zip(
            results, roots[::2], roots[1::2], strict=True
        )
    ]


def find_result_conditions(results: Sequence[Result]) -> dict[Node, Node]:
    """Map the loop results that only some gradients use to the condition that one does.

    Each loop is mapped to the condition that some result is used. A loop on which another
    loop depends has no entries.
    """
    conditions: dict[Node, list[Node]] = defaultdict(list)
    for result in results:
        is_gradient = result.condition.kind is OpKind.NEEDS
        for item in filter(loops.is_loop_result, walk([result.node, result.condition])):
            conditions[item].append(result.condition if is_gradient else builder.TRUE)
    dependencies = set(walk(arg for item in conditions for arg in item.args[0].args))
    items = [item for item in conditions if item.args[0] not in dependencies]
    for item in items:
        conditions[item.args[0]] += conditions[item]
    return {
        node: reduce(builder.make_or, dict.fromkeys(conditions[node]))
        for item in items
        for node in (item, item.args[0])
    }


def list_step_results(node: Node, conditions: Mapping[Node, Node]) -> list[Result]:
    """Return the results of one step of the loop `node`, with the outputs first."""
    loop = Loop.from_node(node)
    state_count, results = len(loop.states), []
    for index, value in enumerate(node.args[0].args):
        condition = conditions.get(builder.make_item(node, index), builder.TRUE)
        if index < state_count and not is_gradient_sum(loop, index):
            condition = builder.TRUE
        results.append(Result(f"{STEP_LABEL_PREFIX}{index}", value, condition))
    return results[state_count:] + results[:state_count]


def is_gradient_sum(loop: Loop, index: int) -> bool:
    """Return whether state `index` starts as None, and each step only adds a term to it."""
    state, next_value = loop.states[index], loop.next_values[index]
    if next_value.kind is not OpKind.ACCUMULATE or next_value.args[0] is not state:
        return False
    other_values = (
        next_value.args[1],
        *loop.next_values[:index],
        *loop.next_values[index + 1 :],
        *loop.outputs,
    )
    return builder.is_none_const(loop.initial_values[index]) and not any(
        state in value.free_variables for value in other_values
    )
