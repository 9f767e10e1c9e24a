"""Chooses the preferred variable name for each value of a function.

In order of preference, a name comes from the formula's own variable, from the result or
the parameter that receives the value, or from the operation that computes it. The
printers make each name a unique identifier that is not reserved.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from weakref import WeakKeyDictionary

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.function import OUTPUT_GRAD, TANGENT, Body
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.schedule.blocks import Assign, Block, Branch, Statement
from gradsmith.codegen.formula.schedule.scheduler import schedule_body
from gradsmith.codegen.spec.types import BOOL, INTS

_MAX_LENGTH = 40
#: How many levels of operands a name may describe.
_MAX_DEPTH = 4
_READ_SUFFIXES = {OUTPUT_GRAD: "_grad", TANGENT: "_tangent"}
_ORDINALS = {
    0: "first",
    1: "second",
    2: "third",
    -1: "last",
    -2: "second_last",
    -3: "third_last",
}
#: Parameter names that say nothing about their argument.
_GENERIC_PARAMETERS = ("x", "y", "self", "input", "other", "value")
#: Each comparison as words, followed by its negation.
_RELATIONS = {
    OpKind.EQ: ("is", "is_not"),
    OpKind.NE: ("is_not", "is"),
    OpKind.LT: ("lt", "ge"),
    OpKind.LE: ("le", "gt"),
    OpKind.GT: ("gt", "le"),
    OpKind.GE: ("ge", "lt"),
}
#: The name hints of these say less than the parameter that receives the value.
_UNSPECIFIC_KINDS = frozenset(
    (OpKind.ADD, OpKind.SUB, OpKind.MUL, OpKind.TRUEDIV, OpKind.FLOORDIV, OpKind.MOD)
    + (OpKind.MIN, OpKind.MAX, OpKind.LIST, OpKind.CONCAT, OpKind.MAP, OpKind.SLICE)
)

_cached_hints: WeakKeyDictionary[Body, dict[Node, str]] = WeakKeyDictionary()


def get_name_hint(node: Node, body: Body) -> str:
    """Return the preferred variable name for `node` in `body`."""
    if node.kind is OpKind.READ:
        return _format_read(node)
    if body not in _cached_hints:
        _cached_hints[body] = _NameSelector(body).select_names()
    return _cached_hints[body].get(node) or _NameSelector(body).describe(node)


def _format_read(node: Node) -> str:
    role, name = node.attr
    return f"{name}{_READ_SUFFIXES.get(role, '')}"


def _join_words(*words: str, fallback: str = "") -> str:
    """Return `words` as one name, or `fallback` if one is empty or the name too long."""
    name = "_".join(words)
    return name if all(words) and len(name) <= _MAX_LENGTH else fallback


def _get_callee_name(call: Node) -> str:
    """Return the op's name. A helper loses its verb: `compute_scale` gives `scale`."""
    name = str((call.attr.kernel or call.attr).name).strip("_")
    return re.sub(r"^(compute|get|make)_", "", name) if call.attr.is_helper else name


def _iter_variables(block: Block) -> Iterator[Node]:
    """Yield the nodes that get a variable in `block` and in its loops."""

    def iter_assigned(statements: Sequence[Statement]) -> Iterator[Node]:
        for statement in statements:
            if isinstance(statement, Assign):
                yield statement.node
            elif isinstance(statement, Branch):
                yield from iter_assigned([*statement.then, *statement.otherwise])

    yield from iter_assigned(block.statements)
    for loop, loop_body in block.bodies.items():
        yield from loop.attr
        yield from _iter_variables(loop_body)


class _NameSelector:
    def __init__(self, body: Body) -> None:
        self.body = body
        self.names = body.names

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {}
        for node in self.body.nodes:
            for operand in node.args:
                users.setdefault(operand, []).append(node)
            if node.kind.info.is_loop:
                for variable in node.attr:
                    users.setdefault(variable, []).insert(0, node)
        return users

    def has_formula_name(self, node: Node) -> bool:
        """`out` names a result. For any other value, the operation says more."""
        if node not in self.names or node.kind is OpKind.WIDEN:
            return False
        return self.names[node] != "out" or any(
            root is node or (root.kind is OpKind.NARROW and root.args[0] is node)
            for root in self.body.roots
        )

    def select_names(self) -> dict[Node, str]:
        """Name every variable, and qualify the derived names that would collide."""
        variables = _iter_variables(schedule_body(self.body))
        hints = {node: self.describe(node) for node in variables}
        counts = Counter(hints.values())
        for node, hint in hints.items():
            if (
                counts[hint] > 1
                and not self.has_formula_name(node)
                and node.type != BOOL
            ):
                source = self.find_source_name(node)
                if set(source.split("_")).isdisjoint(hint.split("_")):
                    hints[node] = _join_words(source, hint, fallback=hint)
                elif hint == "grad_sum" and source.endswith("_grad"):
                    hints[node] = _join_words(source, "sum", fallback=hint)
        return hints

    def find_source_name(self, node: Node) -> str:
        """Return the name of the first named value on the chain of first operands."""
        while not self.has_formula_name(node) and node.args:
            has_condition = node.kind is OpKind.IF or node.is_call_to("where")
            operands = node.args[has_condition:]
            node = next(
                (arg for arg in operands if arg.kind is not OpKind.CONST), operands[0]
            )
        if node.kind is OpKind.READ:
            return _format_read(node)
        return self.names[node] if self.has_formula_name(node) else ""

    def describe(self, node: Node, depth: int = 0) -> str:
        """Return a name for `node`. At `depth` > 0, return "" if none is specific."""
        if node.kind is OpKind.READ:
            return _format_read(node)
        if node.kind is OpKind.CONST:
            text = str(node.attr).replace("-", "minus_").removesuffix(".0")
            return text.lower() if re.fullmatch(r"\w+", text) else ""
        if self.has_formula_name(node):
            return self.names[node]
        if depth > _MAX_DEPTH:
            return ""
        if node.type == BOOL:
            name = self.describe_condition(node, True, depth)
            return name if name or depth else self.describe_guarded_value(node)
        name = self.describe_operation(node, depth)
        if not name or node.kind in _UNSPECIFIC_KINDS:
            name = self.describe_use(node) or name
        if name or depth:
            return name
        source = self.find_source_name(node)
        if node.type.required.is_list:
            return _join_words(source, "list", fallback="values")
        return _join_words(source, "value", fallback="value")

    def describe_operation(self, node: Node, depth: int) -> str:
        kind, args, hint = node.kind, node.args, node.kind.info.name_hint

        def describe_operand(operand: Node) -> str:
            return self.describe(operand, depth + 1)

        if kind.info.is_free or kind is OpKind.CHECK_LENGTH:
            return describe_operand(args[0])
        if kind is OpKind.CALL:
            name = _get_callee_name(node)
            if node.type.kind == "tuple" and "backward" in name:
                return _join_words(
                    name.split("_backward")[0], "grads", fallback="grads"
                )
            return name
        if kind is OpKind.ITEM and args[0].kind is OpKind.CALL:
            output = str(args[0].attr.signature.outputs[node.attr].name)
            return _get_callee_name(args[0]) if output == "out" else output
        if kind is OpKind.ITEM and args[0].kind is OpKind.LOOP:
            name = describe_operand(args[0].args[0].args[node.attr])
            return _join_words(name, "list") if node.type.is_list else name
        if kind is OpKind.UNBIND:
            return _join_words(describe_operand(args[0]), hint, fallback=hint)
        if kind is OpKind.VARIABLE:
            return "tensor" if node.type.contains_tensors else "i"
        if kind is OpKind.IF:
            return self.describe_selection(node, depth)
        if kind is OpKind.MAP and args[0].kind is not OpKind.VARIABLE:
            return _join_words(describe_operand(args[0]), "list")
        if kind is OpKind.INDEX and not node.type.contains_tensors:
            ordinal = (
                _ORDINALS.get(args[1].attr, "") if args[1].kind is OpKind.CONST else ""
            )
            if _is_shape(args[0]):
                return _get_size_name(args[1])
            return _join_words(ordinal, describe_operand(args[0]), fallback=hint)
        if kind is OpKind.SIZE:
            hint = _get_size_name(args[1])
        if (
            kind.info.reads_only_metadata
            or kind.info.preserves_shape
            and len(args) == 1
        ):
            return _join_words(describe_operand(args[0]), hint, fallback=hint)
        return hint

    def describe_selection(self, node: Node, depth: int) -> str:
        """Name an `IF` after the branches that are not constants."""
        branches = [
            arg
            for arg in node.args[1:]
            if builder.unwrap(arg).kind not in (OpKind.CONST, OpKind.FAIL)
            and not builder.is_none_const(arg)
        ]
        if not branches:
            return ""
        if len(branches) == 1:
            name = self.describe(branches[0], depth + 1)
            is_variable = builder.unwrap(branches[0]) in self.names or _is_read(
                branches[0]
            )
            suffix = "or_none" if node.type.is_optional else "or_default"
            return _join_words(name, suffix) if is_variable else name
        first, second = branches
        if node.type == INTS and _is_shape(node):
            return "shape"
        if first.is_call_to("zeros"):
            return _join_words(self.describe(second, depth + 1), "or_zeros")
        branch = first if _is_read(first) else second
        if node.type.contains_tensors:
            name = self.find_source_name(branch)
        else:
            name = self.describe(branch, depth + 1)
        return _join_words("selected", name.removeprefix("selected_"))

    def describe_use(self, node: Node) -> str:
        """Name `node` after the first parameter to which it is passed."""
        for user in self.users.get(node, ()):
            if user.kind is OpKind.CALL:
                parameter = user.attr.signature.inputs[user.args.index(node)].name
                if parameter not in _GENERIC_PARAMETERS:
                    return _join_words(
                        _get_callee_name(user), parameter, fallback=parameter
                    )
            if user.kind.info.is_free and (name := self.describe_use(user)):
                return name
        return ""

    def describe_condition(self, node: Node, truth: bool, depth: int) -> str:
        """Return a name that is true exactly when `node == truth`, or ""."""
        kind, args = node.kind, node.args
        if kind is OpKind.READ or node in self.names:
            name = self.describe(node, depth)
            return name if truth else _join_words("not", name)
        if kind is OpKind.NOT:
            return self.describe_condition(args[0], not truth, depth)
        if kind is OpKind.NEEDS:
            return _join_words("needs" if truth else "skips", node.attr, "grad")
        if kind is OpKind.IF:
            return self.describe_connective(node, truth, depth)
        operands = [self.describe(arg, depth + 1) for arg in args]
        if kind is OpKind.IS_NONE:
            return _join_words(
                *((operands[0], "is_none") if truth else ("has", operands[0]))
            )
        if kind in _RELATIONS:
            operand_name = operands[0].removesuffix("_or_default")
            if args[0].kind is OpKind.NUMEL and args[1].is_const(0):
                operand_name, operands[1] = operand_name.removesuffix("_numel"), "empty"
            elif args[1].is_const(0):
                operands[1] = "zero"
            return _join_words(operand_name, _RELATIONS[kind][not truth], operands[1])
        name = kind.info.name_hint
        if kind in (OpKind.IS_COMPLEX, OpKind.IS_FLOATING):
            name = _join_words(operands[0].removesuffix("_dtype"), name, fallback=name)
        return name if truth else _join_words("not", name)

    def describe_connective(self, node: Node, truth: bool, depth: int) -> str:
        """Name an `and` or an `or` of two simple conditions, or return ""."""
        first, then, otherwise = node.args
        is_and = otherwise is builder.FALSE
        second = then if is_and else otherwise
        if not (is_and or then is builder.TRUE) or OpKind.IF in (
            first.kind,
            second.kind,
        ):
            return ""
        left, right = (
            self.describe_condition(operand, truth, depth + 1)
            for operand in (first, second)
        )
        # Shared words appear once: `has_x_and_y`, `x_or_y_is_none`, `mode_is_a_or_b`.
        if left.startswith("has_") and right.startswith("has_"):
            right = right.removeprefix("has_")
        left_operand, _, left_value = left.partition("_is_")
        right_operand, _, right_value = right.partition("_is_")
        if left_value and left_value == right_value:
            left = left_operand
        elif right_value and left_operand == right_operand:
            right = right_value if not left_value.startswith("not") else right
        return _join_words(left, "and" if is_and == truth else "or", right)

    def describe_guarded_value(self, condition: Node) -> str:
        """Name a long `condition` after a value that it selects."""
        for user in self.users.get(condition, ()):
            if user.kind is OpKind.IF and user.type != BOOL:
                _, then, otherwise = user.args
                is_default = then.kind is OpKind.CONST or then.is_call_to("zeros")
                if then.kind is OpKind.FAIL:
                    return "is_unsupported"
                selected = otherwise if is_default else then
                verb = "skips" if is_default else "uses"
                name = self.describe(selected, 1)
                # A name that both branches have would not tell them apart.
                is_distinct = self.describe(then, 1) != self.describe(otherwise, 1)
                if is_distinct and (hint := _join_words(verb, name)):
                    return hint
        return "condition"


def _get_size_name(dim: Node) -> str:
    return "length" if dim.is_const(0) else "width" if dim.is_const(-1) else "size"


@lru_cache(maxsize=1024)
def _is_shape(node: Node) -> bool:
    """Return whether the list `node` is a shape, or selects one."""
    if node.kind is OpKind.IF:
        return any(map(_is_shape, node.args[1:]))
    return node.kind.info.name_hint.endswith("shape")


def _is_read(node: Node) -> bool:
    """Return whether `node` is a `READ`, apart from conversions."""
    while node.kind.info.is_free or node.kind is OpKind.WIDEN:
        node = node.args[0]
    return node.kind is OpKind.READ
