"""Releases each tensor of a loop over chunks after its last use.

A variable would otherwise hold its chunk-sized tensor to the end of the step, and in
Python until the next step assigns it again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradsmith.codegen.formula.ir.loops import Loop
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.schedule.blocks import (
    Assign,
    Block,
    Branch,
    Release,
    Statement,
    Yield,
)
from gradsmith.codegen.formula.schedule.guards import list_conditions
from gradsmith.codegen.spec.types import TENSOR

_SPLIT_OPS = ("split", "split_with_sizes", "chunk", "tensor_split")
_METADATA_KINDS = (OpKind.DTYPE, OpKind.EXACT_DTYPE, OpKind.DEVICE, OpKind.SHAPE)


def reads_chunks(node: Node) -> bool:
    """Return whether the steps of the loop `node` read slices or chunks of a tensor."""
    loop = Loop.from_node(node)

    def is_chunk(value: Node) -> bool:
        is_split = value.kind is OpKind.INDEX and value.args[0].is_call_to(*_SPLIT_OPS)
        return (is_split or value.is_call_to("slice", "narrow")) and not all(
            map(loop.is_invariant, value.args[1:])
        )

    step_nodes = walk(node.args[:1], lambda n: () if loop.is_invariant(n) else n.args)
    return any(map(is_chunk, step_nodes))


def insert_releases(block: Block) -> Block:
    """Return `block` with a `Release` after the last use of each tensor variable."""
    assignments = [
        s for s in _iter_statements(block.statements) if isinstance(s, Assign)
    ]
    variables = {s.node for s in assignments if not s.is_lazy} | block.available
    # A tensor need not stay alive for its metadata, if that is read at once.
    queries: dict[Node, list[Statement]] = {}
    for node in _find_operands(block.statements, variables):
        if node.kind in _METADATA_KINDS and node not in variables:
            tensor = node.args[0]
            if tensor in variables and tensor not in block.available:
                queries.setdefault(tensor, []).append(Assign(node))
                variables.add(node)
    results = (
        s.node for s in _iter_statements(block.statements) if isinstance(s, Yield)
    )
    retained = set(
        walk(results, lambda node: node.args if node.kind.info.is_free else ())
    )
    released = [
        s.node
        for s in assignments
        if not s.is_lazy and s.node.type.required == TENSOR and s.node not in retained
    ]

    def rewrite(
        statements: Sequence[Statement], tensors: list[Node]
    ) -> list[Statement]:
        """Release `tensors`, which are assigned and used only in `statements`."""
        statements = [
            new
            for old in statements
            for new in (
                old,
                *(queries.get(old.node, ()) if isinstance(old, Assign) else ()),
            )
        ]
        uses = [find_uses([statement]) for statement in statements]
        result: list[Statement] = []
        for index, statement in enumerate(statements):
            dead = [
                tensor
                for tensor in tensors
                if tensor in uses[index]
                and not any(tensor in u for u in uses[index + 1 :])
            ]
            if isinstance(statement, Branch):
                shared = find_uses(statement.otherwise).union(*uses[:index])
                local = [tensor for tensor in dead if tensor not in shared]
                dead = [tensor for tensor in dead if tensor in shared]
                statement = replace(
                    statement,
                    then=rewrite(statement.then, local),
                    otherwise=rewrite(statement.otherwise, []),
                )
            result += [statement, Release(tuple(dead))] if dead else [statement]
        return result

    def find_uses(statements: Sequence[Statement]) -> set[Node]:
        return set(_find_operands(statements, variables))

    statements = rewrite(block.statements, released)
    return replace(block, statements=statements, released=frozenset(released))


def _iter_statements(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Branch):
            yield from _iter_statements([*statement.then, *statement.otherwise])


def _find_operands(statements: Sequence[Statement], variables: set[Node]) -> list[Node]:
    """Return the nodes in the text of `statements`, where `variables` are only names."""
    roots: list[Node] = []
    for statement in _iter_statements(statements):
        if isinstance(statement, Branch):
            roots += list_conditions(statement.guard)
        elif isinstance(statement, Assign):
            roots += [statement.node, *statement.node.args]
        elif isinstance(statement, Yield):
            roots.append(statement.node)
    nodes = walk(roots, lambda node: () if node in variables else node.args)
    # An inner loop may compute a variable's value again, from that value's operands.
    inner_loops = (node for node in nodes if node.kind.info.is_loop)
    return [*nodes, *walk(inner_loops)]
