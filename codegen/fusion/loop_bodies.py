"""Fuses the body of each loop as a function of the loop's variables."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.function import INPUT, OUTPUT_GRAD, make_read
from gradsmith.codegen.formula.ir.loops import Loop
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.traversal import rewrite_with_shapes
from gradsmith.codegen.spec.types import TENSOR


def fuse_loop_bodies(
    roots: Sequence[Node],
    fuse_step: Callable[[list[Node]], list[Node]],
    names: dict[Node, str],
) -> list[Node]:
    """Apply `fuse_step` to the next states and the outputs of each outermost loop."""

    def transform(_: Node, node: Node) -> Node | None:
        if node.kind is not OpKind.LOOP or node.free_variables:
            return None
        loop = Loop.from_node(node)
        results = [*loop.next_values, *loop.outputs]
        parameters = _create_parameters(loop, results, names)
        step = rewrite_with_shapes(results, lambda old, _: parameters.get(old), names)
        arguments = {parameter: value for value, parameter in parameters.items()}
        results = rewrite_with_shapes(
            fuse_step(step), lambda old, _: arguments.get(old), names
        )
        state_count = len(loop.states)
        return replace(
            loop,
            next_values=tuple(results[:state_count]),
            outputs=tuple(results[state_count:]),
        ).to_node()

    return builder.rewrite(roots, transform, names)


def _create_parameters(
    loop: Loop, results: Sequence[Node], names: dict[Node, str]
) -> dict[Node, Node]:
    """Return a leaf for each variable, and for each invariant that holds another loop.

    The fusion passes skip every node that has free variables.
    """
    nodes = walk(results, lambda node: () if node.kind is OpKind.LOOP else node.args)
    invariant_loops = [
        node for node in nodes if node.kind is OpKind.LOOP and not node.free_variables
    ]
    parameters = {}
    for node in (loop.index, *loop.states, *invariant_loops):
        is_gradient = (
            loop.is_reversed
            and node.type.required == TENSOR
            and _depends_on_gradient(loop, node)
        )
        role = OUTPUT_GRAD if is_gradient else INPUT
        # No argument has this name, and the node is alive for as long as its leaf.
        parameters[node] = make_read(role, f"loop_{id(node)}", node.type)
        names[parameters[node]] = names.get(node, "state")
    return parameters


def _depends_on_gradient(loop: Loop, state: Node) -> bool:
    index = loop.states.index(state)
    return any(
        node.kind is OpKind.READ and node.attr[0] == OUTPUT_GRAD
        for node in walk([loop.initial_values[index], loop.next_values[index]])
    )
