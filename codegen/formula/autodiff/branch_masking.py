"""Masks the gradient of the unselected branch of `where` in derived gradients.

The pointwise operations of a branch are copied, and the operands of that region are wrapped
in `MASK_GRADIENT`, which keeps their values and zeroes their gradients where the branch is
not selected. This holds at every order of differentiation.
"""

from collections import defaultdict
from collections.abc import Container, Sequence

from gradsmith.codegen.formula.autodiff.activity import get_differentiable_operands
from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir.builder import make_node
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.types import TENSOR

#: A node that exceeds both limits is not copied, so code size is linear in the formula.
_MAX_COPY_COUNT, _MAX_COPIED_SIZE = 4, 16


class _Branch:
    """The elements that a chain of nested `where` calls selects. The root selects all."""

    def __init__(self, parent: "_Branch | None", condition: Node | None, is_then: bool):
        self.parent, self.condition, self.is_then = parent, condition, is_then
        self._children: dict[tuple[Node, bool], _Branch] = {}

    def get_child(self, condition: Node, is_then: bool) -> "_Branch":
        child = _Branch(self, condition, is_then)
        return self._children.setdefault((condition, is_then), child)

    def find_sibling(self) -> "_Branch | None":
        if self.parent is None or self.condition is None:
            return None
        return self.parent.get_child(self.condition, not self.is_then)


def mask_branch_gradients(
    context: LoweringContext, roots: Sequence[Node], leaves: Container[Node] = ()
) -> list[Node]:
    """Make the unselected branch of each `where` contribute zero, not `0 * inf`.

    The subgraphs of `leaves` are not changed.
    """
    order = walk(roots, lambda node: () if node in leaves else node.args)
    if not any(node.is_call_to("where") for node in order):
        return list(roots)
    masker = _BranchMasker(context, leaves)
    masker.assign_branches(roots, order)
    for node in order:  # In postorder, the recursion stays within one branch.
        masker.build_copy(node, masker.root)
    return [masker.build_copy(node, masker.root) for node in roots]


class _BranchMasker:
    def __init__(self, context: LoweringContext, leaves: Container[Node]) -> None:
        self.context, self.leaves = context, leaves
        self.root = _Branch(None, None, True)
        #: For each node, the branches that use it, and whether the gradient of that use
        #: may be NaN outside its branch.
        self.uses: dict[Node, dict[_Branch, bool]] = defaultdict(dict)
        #: The branch of the copy that each use reads.
        self.copy_branches: dict[tuple[Node, _Branch], _Branch] = {}
        #: For each copy, the branch in which it uses each differentiable operand.
        self.operand_branches: dict[tuple[Node, _Branch], dict[int, _Branch]] = {}
        self.copies: dict[tuple[Node, _Branch], Node] = {}
        self.masks: dict[_Branch, Node] = {}

    def assign_branches(self, roots: Sequence[Node], order: Sequence[Node]) -> None:
        """Propagate the branches from `roots` to the other nodes of the postorder."""
        region_sizes: dict[Node, int] = {}
        for node in filter(_is_pointwise, order):
            operands = set(get_differentiable_operands(node))
            size = 1 + sum(region_sizes.get(operand, 0) for operand in operands)
            region_sizes[node] = min(size, _MAX_COPIED_SIZE + 1)
        for node in roots:
            self.uses[node][self.root] = False
        for node in reversed(order):
            uses = self.uses[node]
            branches = _merge_siblings([*uses])
            if node not in region_sizes or (
                region_sizes[node] > _MAX_COPIED_SIZE
                and len({*branches.values()}) > _MAX_COPY_COUNT
            ):
                branches = dict.fromkeys(uses, self.root)
            self.copy_branches |= {(node, use): branches[use] for use in uses}
            for branch in dict.fromkeys(branches.values()):
                self.add_operand_uses(node, branch, uses.get(branch, False))

    def add_operand_uses(self, node: Node, branch: _Branch, may_be_nan: bool) -> None:
        """Record the uses of the operands of the copy of `node` in `branch`."""
        if branch is not self.root:
            may_be_nan = may_be_nan or not _has_finite_derivative(node)
        operands = set(get_differentiable_operands(node))
        operand_branches = self.operand_branches[node, branch] = {}
        for index, operand in enumerate(node.args):
            if operand not in operands:
                continue
            use = branch if operand.type == TENSOR else self.root
            if operand.type == TENSOR and index and node.is_call_to("where"):
                use = branch.get_child(node.args[0], index == 1)
            operand_branches[index], uses = use, self.uses[operand]
            uses[use] = use is not self.root and (may_be_nan or uses.get(use, False))

    def build_copy(self, node: Node, branch: _Branch) -> Node:
        """Return `node`, with the gradients of its region masked to `branch`."""
        if node in self.leaves:
            return node
        if (node, branch) not in self.copies:
            operand_branches = self.operand_branches.get((node, branch), {})
            args = tuple(
                [
                    self.build_use(operand, operand_branches.get(index, self.root))
                    for index, operand in enumerate(node.args)
                ]
            )
            copy, names = node, self.context.names
            if args != node.args:
                copy = make_node(node.kind, node.type, *args, attr=node.attr)
            if node in names:
                names.setdefault(copy, names[node])
            self.copies[node, branch] = copy
        return self.copies[node, branch]

    def build_use(self, node: Node, branch: _Branch) -> Node:
        """Return the value of `node` for a user in `branch`."""
        if branch is self.root:
            return self.build_copy(node, branch)
        copy_branch = self.copy_branches[node, branch]
        copy = self.build_copy(node, copy_branch)
        has_gradient = bool(get_differentiable_operands(node)) or not node.args
        if copy_branch is not branch and has_gradient and self.uses[node][branch]:
            return make_node(
                OpKind.MASK_GRADIENT, TENSOR, copy, self.build_mask(branch)
            )
        return copy

    def build_mask(self, branch: _Branch) -> Node:
        assert branch.parent is not None and branch.condition is not None
        if branch not in self.masks:
            mask = self.build_copy(branch.condition, self.root)
            if not branch.is_then:
                mask = self.context.call_aten("bitwise_not", mask)
            if branch.parent is not self.root:
                outer_mask = self.build_mask(branch.parent)
                mask = self.context.call_aten("bitwise_and", outer_mask, mask)
            self.masks[branch] = mask
        return self.masks[branch]


def _merge_siblings(branches: Sequence[_Branch]) -> dict[_Branch, _Branch]:
    """Map each of `branches` to its outermost ancestor of which they cover every element."""
    covered, pending = set(branches), [*branches]
    while pending:
        branch = pending.pop()
        if branch.parent and branch.find_sibling() in covered:
            pending += {branch.parent} - covered
            covered.add(branch.parent)
    ancestors: dict[_Branch, _Branch] = {}
    for branch in branches:
        path = [branch]
        while path[-1] not in ancestors and path[-1].find_sibling() in covered:
            assert path[-1].parent is not None
            path.append(path[-1].parent)
        ancestors |= dict.fromkeys(path, ancestors.get(path[-1], path[-1]))
    return {branch: ancestors[branch] for branch in branches}


def _is_pointwise(node: Node) -> bool:
    if node.type != TENSOR or node.kind is not OpKind.CALL:
        return node.type == TENSOR and node.kind is OpKind.IF
    return "pointwise" in node.attr.traits and bool(get_differentiable_operands(node))


def _has_finite_derivative(node: Node) -> bool:
    if node.kind is not OpKind.CALL or node.is_call_to(
        "add", "sub", "rsub", "neg", "where"
    ):
        return True
    return node.is_call_to("mul") and node.args[1].type != TENSOR
