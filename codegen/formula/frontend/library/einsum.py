"""Expands `einsum` into views, products, sums and matrix products.

Operands are contracted in pairs. A pair is a `matmul` only if each operand has a
dimension of its own. Otherwise the product is no larger than an operand, or than the
result, so it is computed elementwise and can fuse.
"""

import ast
import itertools
import re
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from gradsmith.codegen.formula.frontend import checks, containers
from gradsmith.codegen.formula.frontend.environment import ExpressionLowerer
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.shape_inference import infer_shape
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import BOOL, INT, INTS, TENSOR

#: The label of the dimensions of an ellipsis. It sorts before every letter.
_ELLIPSIS = "."
_SUBSCRIPTS = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


class _Operand(NamedTuple):
    tensor: Node
    #: One label for each dimension. Only `_ELLIPSIS` covers several, or none.
    labels: str

    def get_dim(self, index: int) -> int:
        """Return the dimension of label `index`, from the end unless `...` follows."""
        return index if _ELLIPSIS in self.labels[index:] else index - len(self.labels)

    def get_dims(self, label: str) -> Node:
        """Return the list of the dimensions of `label`."""
        index = self.labels.index(label)
        if label != _ELLIPSIS:
            dim = self.get_dim(index) if _ELLIPSIS in self.labels else index
            return builder.make_const((dim,), INTS)
        rank = builder.make_length(infer_shape(self.tensor))
        stop = make_node(OpKind.SUB, INT, rank, make_int(len(self.labels) - index - 1))
        return make_node(OpKind.RANGE, INTS, make_int(index), stop, make_int(1))

    def get_sizes(self, labels: Iterable[str]) -> Node:
        """Return the list of the sizes of `labels`."""
        shape = infer_shape(self.tensor)
        return _concatenate(
            builder.map_lists(
                lambda dim: builder.make_index(shape, dim), self.get_dims(label)
            )
            for label in labels
        )


def _concatenate(lists: Iterable[Node]) -> Node:
    return reduce(
        lambda first, second: make_node(OpKind.CONCAT, INTS, first, second),
        lists,
        builder.make_const((), INTS),
    )


def _merge_sizes(sizes: Node) -> Node:
    """Return a list whose only element is the product of `sizes`."""
    if sizes.kind is OpKind.LIST and len(sizes.args) == 1:
        return sizes
    return containers.make_sequence([make_node(OpKind.LIST_PRODUCT, INT, sizes)])


def lower_einsum(
    lowerer: ExpressionLowerer, tree: ast.Call, args: Sequence[Node]
) -> Node:
    """Lower `einsum(equation, *operands)` or `einsum(equation, operands)`."""
    if not args or args[0].kind is not OpKind.CONST or args[0].type != types.STR:
        fix = 'write `torch.einsum("ij,jk->ik", a, b)`, under an `if` for each equation'
        raise lowerer.make_error(tree, "the equation must be a constant string", fix)
    equation, tensors = args[0].attr, list(args[1:])
    inputs, output = _parse_equation(lowerer, tree, equation)
    if [tensor.type for tensor in tensors] == [types.TENSORS]:
        tensors = containers.extract_elements(tensors[0], len(inputs))
    if [tensor.type for tensor in tensors] != [TENSOR] * len(inputs):
        raise lowerer.make_type_error(tree, f"needs {len(inputs)} tensors", *tensors)
    operands = list(map(_Operand, tensors, inputs))
    for index, operand in enumerate(operands):
        _check_rank(lowerer, operand, f"operand {index} of einsum {equation!r}")
    return _Contraction(lowerer, output).compute(operands)


def _parse_equation(
    lowerer: ExpressionLowerer, tree: ast.Call, equation: str
) -> tuple[list[str], str]:
    """Return the labels of each operand, and those of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [*left.split(","), right]
    if not all(map(_SUBSCRIPTS.fullmatch, terms)):
        fix = "give each operand letters and at most one `...`"
        raise lowerer.make_error(tree, f"cannot read the equation {equation!r}", fix)
    *inputs, output = (term.replace("...", _ELLIPSIS) for term in terms)
    labels = "".join(inputs)
    if not arrow:
        free = {label for label in labels if labels.count(label) == 1}
        return inputs, "".join(sorted(free | {_ELLIPSIS}.intersection(labels)))
    if _ELLIPSIS not in labels:
        output = output.replace(_ELLIPSIS, "")
    if len(set(output)) != len(output) or not set(output) <= set(labels):
        message = f"the result of {equation!r} has a repeated or unknown subscript"
        raise lowerer.make_error(tree, message, "use subscripts of the operands, once")
    return inputs, output


def _check_rank(lowerer: ExpressionLowerer, operand: _Operand, name: str) -> None:
    """Check the rank of `operand`, if that is possible without computing a tensor."""
    rank = builder.make_length(infer_shape(operand.tensor))
    if (
        lowerer.context.effects is None
        or rank.free_variables
        or lowerer.context.get_path_condition().free_variables
        or any(node.kind is OpKind.CALL for node in walk([rank]))
    ):
        return
    has_ellipsis = _ELLIPSIS in operand.labels
    count = len(operand.labels) - has_ellipsis
    if count or not has_ellipsis:
        comparison = OpKind.LT if has_ellipsis else OpKind.NE
        text = f"{name} must have {'at least ' * has_ellipsis}{count} dimensions"
        failure = make_node(comparison, BOOL, rank, make_int(count))
        checks.add_check(
            lowerer, failure, "RuntimeError", checks.make_string(text), text
        )


class _Contraction:
    def __init__(self, lowerer: ExpressionLowerer, output: str) -> None:
        self.call = lowerer.context.call_aten
        self.output = output

    def compute(self, operands: list[_Operand]) -> Node:
        operands = list(map(self.extract_diagonals, operands))
        while len(operands) > 1:
            first, second, live_labels = self.select_pair(operands)
            left, right = operands[first], operands.pop(second)
            operands[first] = self.contract_pair(
                self.sum_labels(left, live_labels.union(right.labels)),
                self.sum_labels(right, live_labels.union(left.labels)),
                live_labels,
            )
        result = self.sum_labels(operands[0], set(self.output))
        return self.permute(result, self.output).tensor

    def select_pair(self, operands: list[_Operand]) -> tuple[int, int, set[str]]:
        """Return the pair whose result has the fewest labels, and the live labels."""
        candidates = []
        for pair in itertools.combinations(range(len(operands)), 2):
            others = (o.labels for i, o in enumerate(operands) if i not in pair)
            live_labels = set(self.output).union(*others)
            labels = operands[pair[0]].labels + operands[pair[1]].labels
            candidates.append(
                (len(live_labels.intersection(labels)), pair, live_labels)
            )
        _, (first, second), live_labels = min(candidates)
        return first, second, live_labels

    def extract_diagonals(self, operand: _Operand) -> _Operand:
        tensor, labels = operand
        for first, label in enumerate(labels):
            if (second := labels.find(label, first + 1)) >= 0:
                dims = (make_int(operand.get_dim(index)) for index in (first, second))
                diagonal = self.call("diagonal", tensor, make_int(0), *dims)
                remaining = labels.replace(label, "", 2) + label
                return self.extract_diagonals(_Operand(diagonal, remaining))
        return operand

    def permute(self, operand: _Operand, order: Iterable[str]) -> _Operand:
        """Return `operand` with its labels in the relative order of `order`."""
        labels = "".join(label for label in order if label in operand.labels)
        if labels == operand.labels:
            return operand
        dims = _concatenate(map(operand.get_dims, labels))
        return _Operand(self.call("permute", operand.tensor, dims), labels)

    def sum_labels(self, operand: _Operand, live_labels: set[str]) -> _Operand:
        """Sum `operand` over the labels that are not in `live_labels`."""
        if _ELLIPSIS in operand.labels and _ELLIPSIS not in live_labels:
            # An ellipsis may be empty, and a sum over no dimensions would sum over all.
            shape = _concatenate(
                _merge_sizes(operand.get_sizes(label)) for label in operand.labels
            )
            merged = self.call("reshape", operand.tensor, shape)
            operand = _Operand(merged, operand.labels.replace(_ELLIPSIS, "_"))
        tensor, labels = operand
        dims = tuple(
            operand.get_dim(index)
            for index, label in enumerate(labels)
            if label not in live_labels
        )
        if dims:
            tensor = self.call("sum", tensor, builder.make_const(dims, INTS))
        return _Operand(tensor, "".join(filter(live_labels.__contains__, labels)))

    def contract_pair(
        self, left: _Operand, right: _Operand, live_labels: set[str]
    ) -> _Operand:
        shared = [label for label in left.labels if label in right.labels]
        summed = [s for s in shared if s not in live_labels and s != _ELLIPSIS]
        rows = [label for label in left.labels if label not in shared]
        columns = [label for label in right.labels if label not in shared]
        if summed and rows and columns:
            batch = _move_ellipsis_first(s for s in shared if s not in summed)
            return self.multiply_matrices(left, right, batch, rows, summed, columns)
        if rows and columns:
            labels = left.labels + right.labels
            preferred = "".join(filter(labels.__contains__, self.output)) + labels
        else:
            preferred = right.labels if columns else left.labels
        order = _move_ellipsis_first(dict.fromkeys(preferred))
        product = self.call("mul", self.align(left, order), self.align(right, order))
        return self.sum_labels(_Operand(product, order), live_labels)

    def align(self, operand: _Operand, order: str) -> Node:
        """Return a view of `operand` that broadcasts against the labels `order`."""
        tensor, labels = self.permute(operand, order)
        start = order.index(labels[0]) if labels else len(order)
        for index in reversed(range(start, len(order))):
            if order[index] not in labels:
                tensor = self.call("unsqueeze", tensor, make_int(index - len(order)))
        return tensor

    def multiply_matrices(
        self,
        left: _Operand,
        right: _Operand,
        batch: str,
        rows: Sequence[str],
        summed: Sequence[str],
        columns: Sequence[str],
    ) -> _Operand:
        # A summed dimension of size 1 broadcasts, which `matmul` does not allow.
        summed_sizes = containers.make_sequence(
            [
                builder.make_if(
                    make_node(OpKind.EQ, BOOL, first, make_int(1)), second, first
                )
                for label in summed
                for first, second in zip(
                    left.get_sizes(label).args, right.get_sizes(label).args, strict=True
                )
            ]
        )

        def make_matrix(operand: _Operand, *groups: Sequence[str]) -> Node:
            tensor = self.permute(operand, itertools.chain(batch, *groups)).tensor
            batch_sizes = operand.get_sizes(batch)
            sizes = [
                summed_sizes if group is summed else operand.get_sizes(group)
                for group in groups
            ]
            tensor = self.call("expand", tensor, _concatenate([batch_sizes, *sizes]))
            if all(map(_is_one_dimension, groups)):
                return tensor
            shape = _concatenate([batch_sizes, *map(_merge_sizes, sizes)])
            return self.call("reshape", tensor, shape)

        product = self.call(
            "matmul",
            make_matrix(left, rows, summed),
            make_matrix(right, summed, columns),
        )
        if not (_is_one_dimension(rows) and _is_one_dimension(columns)):
            batch_sizes = make_node(
                OpKind.BROADCAST, INTS, left.get_sizes(batch), right.get_sizes(batch)
            )
            sizes = [batch_sizes, left.get_sizes(rows), right.get_sizes(columns)]
            product = self.call("reshape", product, _concatenate(sizes[not batch :]))
        return _Operand(product, "".join([batch, *rows, *columns]))


def _is_one_dimension(labels: Sequence[str]) -> bool:
    return len(labels) == 1 and _ELLIPSIS not in labels


def _move_ellipsis_first(labels: Iterable[str]) -> str:
    """Order `labels` so that the dimensions of two ellipses broadcast from the right."""
    return "".join(sorted(labels, key=lambda label: label != _ELLIPSIS))
