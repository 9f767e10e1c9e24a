"""Specializes a formula on the conditions that select its tensors.

A formula with few conditions gets a copy for each case. Otherwise most conditions stay:
a kernel selects between branches of equal shape, and any other `IF` separates regions.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from gradsmith.codegen.formula.ir import builder, predicates, shape_inference
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.classification import InstructionMap
from gradsmith.codegen.fusion.instructions import FREE_OPCODES, find_source
from gradsmith.codegen.fusion.traversal import (
    Preconditions,
    annotate_tensor,
    compute_path_conditions,
    get_branches,
    has_one_value_per_row,
    rewrite_with_shapes,
    select_roots,
    split_optional,
)
from gradsmith.codegen.spec.types import TENSOR

#: The largest number of copies of a formula.
MAX_CASES = 8

type Transform = Callable[[list[Node]], list[Node]]
#: Applies a transform to each case, and joins the results with `IF` nodes.
type _CaseTree = Callable[[Transform], list[Node]]


class NotFusibleError(Exception):
    """The formula cannot be fused. `gradsmith ops` shows the message."""


def specialize_conditions(
    roots: Sequence[Node], transform: Transform, names: dict[Node, str]
) -> list[Node]:
    """Apply `transform` to each case of `roots`, and join the results with `IF` nodes.

    No tensor of a case depends on a condition. Raise `NotFusibleError`, before any call
    of `transform`, if there are more than `MAX_CASES` cases.
    """
    case_count = 0

    def find_condition(roots: list[Node], _depth: int) -> Node | None:
        nonlocal case_count
        atom = _find_outermost_condition(roots)
        if atom is None and (case_count := case_count + 1) > MAX_CASES:
            raise NotFusibleError(f"its conditions make more than {MAX_CASES} cases")
        return atom

    is_non_empty, roots = assume_non_empty(roots, names)
    cases = _split_cases(roots, find_condition, names)
    return select_roots(is_non_empty, cases(transform))


def specialize_within_limit(
    roots: Sequence[Node], transform: Transform, names: dict[Node, str]
) -> list[Node]:
    """Like `specialize_conditions`, but keep the conditions that exceed `MAX_CASES`."""

    def find_condition(roots: list[Node], depth: int) -> Node | None:
        return _find_region_boundary(roots) if 2**depth < MAX_CASES else None

    try:
        return specialize_conditions(roots, transform, names)
    except NotFusibleError:
        is_non_empty, roots = assume_non_empty(roots, names)
        roots = rewrite_with_shapes(roots, _expand_accumulation, names)
        roots = rewrite_with_shapes(roots, _annotate_branch_shapes, names)
        cases = _split_cases(roots, find_condition, names)
        return select_roots(is_non_empty, cases(transform))


def _split_cases(
    roots: list[Node],
    find_condition: Callable[[list[Node], int], Node | None],
    names: dict[Node, str],
    depth: int = 0,
) -> _CaseTree:
    if _is_trivial(roots):
        return lambda _: roots
    atom = find_condition(roots, depth)
    if atom is None:
        return lambda transform: transform(roots)
    cases = [assume_condition(roots, atom, value, names) for value in (True, False)]
    depth += not any(map(_is_trivial, cases))
    then, otherwise = (_split_cases(c, find_condition, names, depth) for c in cases)
    return lambda transform: select_roots(atom, then(transform), otherwise(transform))


def _is_trivial(roots: Sequence[Node]) -> bool:
    return all(root.kind in (OpKind.FAIL, OpKind.CONST) for root in roots)


def _expand_accumulation(_: Node, node: Node) -> Node | None:
    """Rewrite a sum of optional gradients as `IF` nodes, which a kernel can select."""
    if node.kind is not OpKind.ACCUMULATE or node.free_variables:
        return None
    has_first, has_second = map(builder.make_is_present, node.args)
    first, second = map(builder.unwrap, node.args)
    total = builder.make_node(OpKind.TENSOR_ADD, TENSOR, first, second)
    return builder.make_optional_if(
        builder.make_or(has_first, has_second),
        builder.make_if(has_first, builder.make_if(has_second, total, first), second),
    )


def _annotate_branch_shapes(_: Node, node: Node) -> Node | None:
    """Annotate each branch of an `IF` with the shape that it has where it is taken."""
    if node.kind is not OpKind.IF or node.type != TENSOR or node.free_variables:
        return None
    condition, branches = node.args[0], []
    for branch, truth_value in zip(node.args[1:], (True, False), strict=True):
        shape = refined_shape = shape_inference.infer_shape(branch)
        while refined_shape.kind is OpKind.IF:
            test, then, otherwise = refined_shape.args
            tables = predicates.TruthTables([condition, test])
            can_be_true, can_be_false = (
                tables.get_conjunction_table([(condition, truth_value), (test, value)])
                for value in (True, False)
            )
            if can_be_true and can_be_false:
                break
            refined_shape = then if can_be_true else otherwise
        # An annotation also drops the redundant factors of a broadcast.
        annotated = annotate_tensor(branch, refined_shape)
        is_refined = shape_inference.infer_shape(annotated) is not shape
        branches.append(annotated if is_refined else branch)
    return builder.make_if(condition, *branches)


def _find_region_boundary(roots: Sequence[Node]) -> Node | None:
    """Return the condition that most often separates full rows from their users."""
    values = [split_optional(root) for root in roots]
    conditions = compute_path_conditions(values, lambda node: node.args)
    instructions = InstructionMap([value for value, _ in values], allows_selects=True)
    for node in conditions:
        # A selected list hides its elements from all of their users.
        is_list = node.type.is_list and node.type.contains_tensors
        if node.kind is OpKind.IF and is_list and not node.free_variables:
            return _find_first_atom(node, conditions[node])

    def is_chain(tensor: Node) -> bool:
        """Return whether `tensor` takes several ops, unlike the addition of a bias."""
        return instructions.is_computed(tensor) and any(
            map(
                instructions.is_computed,
                instructions[find_source(instructions, tensor)].tensors,
            )
        )

    #: The results, and the operands of arithmetic.
    used_nodes = {value for value, _ in values}
    boundary_counts = Counter[Node]()
    for node in reversed(instructions):
        instruction = instructions[node]
        if instruction.opcode not in FREE_OPCODES or node in used_nodes:
            used_nodes.update(instruction.tensors)
        if node.kind is not OpKind.IF or instructions.is_fused(node):
            continue
        is_boundary = node in used_nodes and any(
            is_chain(branch) and not has_one_value_per_row(branch)
            for branch in walk([node], get_branches)
        )
        if is_boundary:
            boundary_counts[_find_first_atom(node, conditions[node])] += 1
    return max(boundary_counts, key=boundary_counts.__getitem__, default=None)


def _find_first_atom(selection: Node, path_condition: Node) -> Node:
    """Return a test on which the `IF` node `selection` depends, and which cannot raise."""
    atom = predicates.find_atoms(selection.args[:1])[0]
    if predicates.is_always_evaluable(atom):
        return atom
    return predicates.find_atoms([path_condition, atom])[0]


def assume_non_empty(
    roots: Sequence[Node], names: dict[Node, str]
) -> tuple[Node, list[Node]]:
    """Drop the branches for empty tensors, which no kernel takes.

    Return the condition that none of them is taken, and the simplified `roots`.
    """
    tests = (
        node.args[0]
        for node in walk(roots)
        if node.kind is OpKind.IF and node.type.contains_tensors
    )
    preconditions, values = Preconditions(roots), {}
    for atom in filter(_compares_size_with_zero, predicates.find_atoms(tests)):
        is_true = atom.kind is OpKind.NE
        values[atom] = builder.TRUE if is_true else builder.FALSE
        preconditions.add(atom, "", atom if is_true else builder.make_not(atom))
    roots = rewrite_with_shapes(roots, lambda node, _: values.get(node), names)
    return preconditions.build_condition(), roots


def _compares_size_with_zero(atom: Node) -> bool:
    if atom.kind not in (OpKind.EQ, OpKind.NE) or atom.free_variables:
        return False
    size = atom.args[0]
    is_size = size.kind in (OpKind.SIZE, OpKind.NUMEL) or (
        size.kind is OpKind.INDEX
        and size.args[0].kind in (OpKind.BROADCAST, OpKind.MATMUL_SHAPE)
    )
    is_cheap = not any(
        node.kind is OpKind.CALL and "pointwise" in node.attr.traits
        for node in walk([size])
    )
    return is_size and is_cheap and atom.args[1].is_const(0)


def assume_condition(
    roots: Sequence[Node], atom: Node, truth_value: bool, names: dict[Node, str]
) -> list[Node]:
    """Return `roots` simplified under the assumption that `atom` equals `truth_value`."""
    replacements = {atom: builder.TRUE if truth_value else builder.FALSE}
    if atom.kind is OpKind.IS_NONE:
        value = atom.args[0]
        replacements[value] = (
            builder.make_const(None, value.type)
            if truth_value
            else builder.make_some(builder.unwrap(value))
        )

    return rewrite_with_shapes(roots, lambda node, _: replacements.get(node), names)


def _find_outermost_condition(roots: Sequence[Node]) -> Node | None:
    """Return the outermost condition that selects a tensor. Inner ones may rely on it."""
    seen: set[Node] = set()
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if node in seen or node.free_variables or not node.type.contains_tensors:
            continue
        seen.add(node)
        if node.kind is OpKind.IF:
            return predicates.find_atoms(node.args[:1])[0]
        if node.kind is OpKind.ACCUMULATE:
            for condition in predicates.find_atoms(
                map(builder.make_is_none, node.args)
            ):
                return condition
        pending += reversed(node.args)
    return None
