"""The base of the target printers: names, operator precedence and statements."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

from gradsmith.codegen.formula.ir import builder, loops
from gradsmith.codegen.formula.ir.function import EFFECT_LABEL, Body
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.schedule.blocks import (
    ELEMENT_LABEL,
    Assign,
    Branch,
    RaiseStatement,
    Release,
    Statement,
    Yield,
)
from gradsmith.codegen.formula.schedule.guards import Guard
from gradsmith.codegen.formula.schedule.loop_passes import STEP_LABEL_PREFIX
from gradsmith.codegen.formula.schedule.naming import get_name_hint
from gradsmith.codegen.formula.schedule.scheduler import schedule_body
from gradsmith.codegen.spec.model import Op
from gradsmith.codegen.spec.reserved_names import split_names
from gradsmith.codegen.targets.context import OpContext

CONDITIONAL, OR, AND, NOT, COMPARISON, SUM, PRODUCT, UNARY, ATOM = range(9)

INFIX = {
    OpKind.ADD: ("+", SUM),
    OpKind.TENSOR_ADD: ("+", SUM),
    OpKind.SUB: ("-", SUM),
    OpKind.MUL: ("*", PRODUCT),
    OpKind.TRUEDIV: ("/", PRODUCT),
    OpKind.EQ: ("==", COMPARISON),
    OpKind.NE: ("!=", COMPARISON),
    OpKind.LT: ("<", COMPARISON),
    OpKind.LE: ("<=", COMPARISON),
    OpKind.GT: (">", COMPARISON),
    OpKind.GE: (">=", COMPARISON),
}
#: The ATen ops that both languages write as operators on tensors.
TENSOR_OPERATORS = {
    **{
        name: INFIX[OpKind[name.upper()]]
        for name in split_names("add sub mul eq ne lt le gt ge")
    },
    "div": INFIX[OpKind.TRUEDIV],
}
#: The primitives that both runtimes have as functions.
RUNTIME_FUNCTIONS = {
    kind: kind.info.runtime_name for kind in OpKind if kind.info.runtime_name
}
_PREFIX = {"neg": "-", "bitwise_not": "~"}
_MASK_OPERATORS = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}


class Code(NamedTuple):
    """The text of an expression, and the precedence of its outermost operator."""

    text: str
    precedence: int = ATOM

    def parenthesize(self, precedence: int) -> str:
        """Return the text, in parentheses if it binds less tightly than `precedence`."""
        return self.text if self.precedence >= precedence else f"({self.text})"


class NameAllocator:
    """Allocates unique identifiers that are not reserved."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.reserved = frozenset(reserved)
        self.used_names: set[str] = set()
        self.counts: dict[str, int] = {}

    def allocate(self, hint: str) -> str:
        # Lower case and single underscores avoid collisions with C++ macros.
        base = re.sub(r"[^a-z0-9]+", "_", hint.lower()).strip("_")
        base = base if base[:1].isalpha() else f"value{base}"
        name = f"{base}_" if base in self.reserved else base
        while name in self.used_names:
            self.counts[base] = self.counts.get(base, 1) + 1
            name = f"{base}_{self.counts[base]}"
        self.used_names.add(name)
        return name


class Printer:
    """Prints one body. A subclass gives the syntax of its language.

    A node without an operator or an entry in `FORMATS` is printed by the method
    `print_KIND`.
    """

    RESERVED: ClassVar[frozenset[str]]
    #: The format string of each kind. A leading `{0}` is parenthesized if necessary.
    FORMATS: ClassVar[Mapping[OpKind, str]]
    AND: ClassVar[str]
    OR: ClassVar[str]
    #: Prints a result of a step of the current loop, given its index in the loop's tuple.
    print_step_result: Callable[[int, Node], Iterator[str]] | None = None

    def __init__(self, body: Body, context: OpContext, bind: str | None = None) -> None:
        """Results are passed to the maker method `bind`, or returned if it is None."""
        self.body = body
        self.bind = bind
        self.return_values: list[str] = []
        self.catalog = context.catalog
        self.names = NameAllocator(self.RESERVED)
        self.is_in_helper = context.op.is_helper
        if self.is_in_helper:  # It calls other helpers by unqualified names.
            helpers = (op for op in body.called_ops if op.is_helper)
            self.names.used_names.update(map(self.get_helper_name, helpers))
        self.block = schedule_body(body)
        self.variables: dict[Node, str] = {}
        self.parameters = (
            [] if bind else list(map(self.declare_variable, context.parameters))
        )
        read_nodes = [
            node
            for node in walk(iter_referenced_nodes(self.block.statements))
            if node.kind is OpKind.READ
        ]
        #: The values that the body reads from its maker, as (variable, node).
        self.reads = [
            (self.declare_variable(node), node)
            for node in sorted(
                read_nodes, key=lambda node: context.read_order.index(node.attr)
            )
            if node not in self.variables
        ]

    @classmethod
    def get_helper_name(cls, helper: Op) -> str:
        return f"{helper.name}_" if helper.name in cls.RESERVED else helper.name

    def declare_variable(self, node: Node) -> str:
        self.variables[node] = self.names.allocate(self.get_name_hint(node))
        return self.variables[node]

    def get_name_hint(self, node: Node) -> str:
        return get_name_hint(node, self.body)

    def print_expression(self, node: Node) -> Code:
        """Return the variable of `node` if it has one, and otherwise its definition."""
        if node in self.variables:
            return Code(self.variables[node])
        return self.print_definition(node)

    def print_node(self, node: Node, precedence: int = CONDITIONAL) -> str:
        return self.variables.get(node) or self.print_definition(node).parenthesize(
            precedence
        )

    def print_arguments(self, nodes: Iterable[Node]) -> str:
        return ", ".join(map(self.print_node, nodes))

    def print_definition(self, node: Node) -> Code:
        if code := self.print_operator(node):
            return code
        if node.kind in self.FORMATS:
            template = self.FORMATS[node.kind]
            operands = [self.print_node(arg) for arg in node.args]
            if template.startswith("{0}"):
                operands[0] = self.print_node(node.args[0], ATOM)
            return Code(template.format(*operands, all=", ".join(operands)))
        code = getattr(self, f"print_{node.kind.name.lower()}")(node)
        assert isinstance(code, Code)
        return code

    def print_operator(self, node: Node) -> Code | None:
        """Return `node` as a prefix or infix expression, or None if it is neither."""
        kind, args = node.kind, node.args
        if kind is OpKind.IF and node.type.kind == "bool":
            if args[2] is builder.FALSE:
                first, second = self.print_node(args[0], AND), self.print_node(
                    args[1], AND
                )
                return Code(f"{first} {self.AND} {second}", AND)
            if args[1] is builder.TRUE:
                first, second = self.print_node(args[0], AND), self.print_node(
                    args[2], AND
                )
                return Code(f"{first} {self.OR} {second}", OR)
        name, infix = "neg" if kind is OpKind.NEG else "", INFIX.get(kind)
        if kind is OpKind.CALL and node.attr.describes_kernel:
            name = node.attr.kernel.name
            if name in ("add", "sub", "rsub") and args[-1].is_const(1) and args[2:]:
                args = args[:2]  # without `alpha`
            if name == "rsub":
                name, args = "sub", args[::-1]
            infix = TENSOR_OPERATORS.get(name)
        if name in _PREFIX:
            return Code(f"{_PREFIX[name]}{self.print_node(args[0], ATOM)}", UNARY)
        if name in _MASK_OPERATORS:
            # The two languages differ in the precedence of these, so always parenthesize.
            symbol = _MASK_OPERATORS[name]
            return Code(
                f" {symbol} ".join(self.print_node(arg, UNARY) for arg in args),
                COMPARISON,
            )
        if infix is None or len(args) != 2:
            return None
        symbol, precedence = infix
        left = self.print_node(args[0], precedence + (precedence == COMPARISON))
        return Code(
            f"{left} {symbol} {self.print_node(args[1], precedence + 1)}", precedence
        )

    def print_guard(self, guard: Guard) -> Code:
        # Factor out a condition that ends every path. It is still evaluated last.
        if (
            len(guard) > 1
            and len({path[-1] for path in guard}) == 1
            and all(path[1:] for path in guard)
        ):
            prefix = self.print_guard(tuple(path[:-1] for path in guard))
            last = self.print_guard((guard[0][-1:],))
            return Code(
                f"{prefix.parenthesize(AND)} {self.AND} {last.parenthesize(AND)}", AND
            )
        paths = []
        for path in guard:
            conditions = [
                (
                    self.print_expression(condition)
                    if truth
                    else self.print_negation(condition)
                )
                for condition, truth in path
            ]
            joined = f" {self.AND} ".join(
                condition.parenthesize(AND) for condition in conditions
            )
            paths.append(conditions[0] if len(conditions) == 1 else Code(joined, AND))
        if len(paths) == 1:
            return paths[0]
        return Code(f" {self.OR} ".join(path.parenthesize(NOT) for path in paths), OR)

    def print_negation(self, condition: Node) -> Code:
        raise NotImplementedError

    def print_not(self, node: Node) -> Code:
        return self.print_negation(node.args[0])

    def print_body(self) -> list[str]:
        return list(self.print_statements(self.block.statements))

    def print_statements(self, statements: Sequence[Statement]) -> Iterator[str]:
        for statement in statements:
            match statement:
                case Assign(node, is_lazy=True):
                    yield from self.print_lazy_assignment(node)
                    self.variables[node] += "()"
                case Assign(node):
                    yield from self.print_assignment(node)
                case Yield(label, node) if label == ELEMENT_LABEL:
                    yield self.print_loop_element(self.print_node(node))
                case Yield(label, node) if label == EFFECT_LABEL:
                    if node not in self.variables:
                        yield self.print_effect(node)
                case Yield(label, node) if self.print_step_result:
                    index = int(label.removeprefix(STEP_LABEL_PREFIX))
                    yield from self.print_step_result(index, node)
                case Yield(label, node) if self.bind:
                    yield self.print_bind(label, self.print_node(node))
                case Yield(_, node):
                    self.return_values.append(self.print_node(node))
                    if len(self.return_values) == len(self.body.results):
                        yield self.print_return(self.return_values)
                case Release(nodes):
                    yield self.print_release([self.variables[n] for n in nodes])
                case RaiseStatement(message):
                    yield self.print_raise(message)
                case Branch(guard, [Branch(inner, then, [])], []):
                    outer, nested = self.print_guard(guard), self.print_guard(inner)
                    conjunction = f"{outer.parenthesize(AND)} {self.AND} {nested.parenthesize(AND)}"
                    yield from self.print_branch(conjunction, then, [])
                case Branch(guard, then, otherwise):
                    yield from self.print_branch(
                        self.print_guard(guard).text, then, otherwise
                    )

    @contextmanager
    def enter_loop(
        self, node: Node, state_names: Mapping[Node, str] | None = None
    ) -> Iterator[list[str]]:
        """Make the body of the loop `node` current, and yield its variable names.

        `state_names` holds the variables that are declared before the loop.
        """
        block, variables, used_names = (
            self.block,
            self.variables,
            set(self.names.used_names),
        )
        self.block = block.bodies[node]
        self.variables = {
            outer_node: name
            for outer_node, name in variables.items()
            if outer_node.kind in (OpKind.READ, OpKind.NEEDS, OpKind.VARIABLE)
            or outer_node in self.block.available
            or loops.is_loop_result(outer_node)
            and outer_node.args[0] in self.block.available
        }
        state_names = state_names or {}
        self.variables |= state_names
        yield [
            state_names.get(variable) or self.declare_variable(variable)
            for variable in node.attr
        ]
        self.block, self.variables, self.names.used_names = block, variables, used_names

    def print_assignment(self, node: Node) -> Iterator[str]:
        raise NotImplementedError

    def print_lazy_assignment(self, node: Node) -> Iterator[str]:
        """Assign a function that computes `node` at most once."""
        raise NotImplementedError

    def print_loop_element(self, value: str) -> str:
        """Return the statement that ends one iteration with the element `value`."""
        raise NotImplementedError

    def print_effect(self, node: Node) -> str:
        """Return the statement that evaluates `node` and discards its value."""
        raise NotImplementedError

    def print_release(self, names: Sequence[str]) -> str:
        raise NotImplementedError

    def print_bind(self, label: str, value: str) -> str:
        raise NotImplementedError

    def print_return(self, values: Sequence[str]) -> str:
        raise NotImplementedError

    def print_raise(self, message: str) -> str:
        raise NotImplementedError

    def print_branch(
        self, condition: str, then: Sequence[Statement], otherwise: Sequence[Statement]
    ) -> Iterator[str]:
        raise NotImplementedError


def invert_equality(comparison: Node) -> Node:
    kind = OpKind.NE if comparison.kind is OpKind.EQ else OpKind.EQ
    return intern(kind, comparison.type, comparison.args)


def iter_referenced_nodes(statements: Sequence[Statement]) -> Iterator[Node]:
    """Yield the nodes that `statements` assign, yield or branch on."""
    for statement in statements:
        if isinstance(statement, Assign | Yield):
            yield statement.node
        elif isinstance(statement, Release):
            yield from statement.nodes
        elif isinstance(statement, Branch):
            yield from (condition for path in statement.guard for condition, _ in path)
            yield from iter_referenced_nodes([*statement.then, *statement.otherwise])


def indent_lines(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)
