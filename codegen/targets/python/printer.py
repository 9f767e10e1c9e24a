"""Prints lowered formulas as Python."""

import keyword
import math
import re
from collections.abc import Iterator, Sequence
from typing import override

from gradsmith.codegen.formula.frontend import calls
from gradsmith.codegen.formula.frontend.extern_calls import HAND_WRITTEN
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.schedule.blocks import Statement, needs_statements
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.model import Argument, Op, Value
from gradsmith.codegen.spec.types import Type
from gradsmith.codegen.targets.printer import (
    ATOM,
    COMPARISON,
    CONDITIONAL,
    INFIX,
    NOT,
    OR,
    PRODUCT,
    RUNTIME_FUNCTIONS,
    SUM,
    UNARY,
    Code,
    Printer,
    indent_lines,
    invert_equality,
)
from gradsmith.codegen.targets.python.loop_printer import PythonLoopPrinter

_RUNTIME = RUNTIME_FUNCTIONS | {
    OpKind.SQRT: "sqrt",
    OpKind.LOG: "log",
    OpKind.EXP: "exp",
}
#: These kinds print as a list, and never as a tuple.
_LIST_KINDS = (
    OpKind.LIST,
    OpKind.MAP,
    OpKind.CONCAT,
    OpKind.REPEAT,
    OpKind.RANGE,
    OpKind.SORTED,
    OpKind.COMPACT,
)
_BINARY = {
    OpKind.FLOORDIV: ("//", PRODUCT),
    OpKind.MOD: ("%", PRODUCT),
    OpKind.REPEAT: ("*", PRODUCT),
}
_PLAIN_BOUND = re.compile(r"-?\w*")
_ANNOTATIONS = {
    "Tensor": "Tensor",
    "int": "int",
    "float": "float",
    "bool": "bool",
    "str": "str",
    "Scalar": "int | float",
    "ScalarType": "torch.dtype",
    "Device": "torch.device",
    "Layout": "torch.layout",
    "MemoryFormat": "torch.memory_format",
    "Generator": "torch.Generator",
}


def format_annotation(value_type: Type, sequence: str = "Sequence") -> str:
    if value_type.is_optional:
        return f"{format_annotation(value_type.inner, sequence)} | None"
    if value_type.is_list:
        return f"{sequence}[{format_annotation(value_type.inner)}]"
    if value_type.kind == "tuple":
        return f"tuple[{', '.join(format_annotation(element_type, sequence) for element_type in value_type.element_types)}]"
    return _ANNOTATIONS[value_type.kind]


def format_literal(value: Value, value_type: Type) -> str:
    if isinstance(value, tuple):
        items = [format_literal(item, value_type.required.inner) for item in value]
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    if value is not None and value_type.required in types.SYMBOLS:
        is_device = value_type.required == types.DEVICE
        return f'torch.device("{value}")' if is_device else f"torch.{value}"
    if isinstance(value, float) and not math.isfinite(value):
        return str(value).replace("inf", "math.inf").replace("nan", "math.nan")
    return repr(value).replace("e+", "e") if isinstance(value, float) else repr(value)


def format_docstring(text: str) -> str:
    """Return `text` as a triple-quoted literal, escaping only what is necessary."""
    escaped = "".join(
        (
            character
            if character == "\n" or (character.isprintable() and character != "\\")
            else repr(character)[1:-1]
        )
        for character in text
    ).replace('"', '\\"')
    return f'"""{escaped}\n"""' if "\n" in escaped else f'"""{escaped}"""'


class PythonPrinter(Printer):
    RESERVED = frozenset(
        (*keyword.kwlist, "self", "torch", "aten", "rt", "math", "len", "list", "range")
        + ("zip", "sorted", "sum", "min", "max", "abs", "any", "all", "int", "float")
        + ("rules", "helpers")
    )
    AND, OR = "and", "or"
    FORMATS = {
        **{kind: f"rt.{name}({{all}})" for kind, name in _RUNTIME.items()},
        OpKind.LEN: "len({all})",
        OpKind.SORTED: "sorted({all})",
        OpKind.ANY: "any({all})",
        OpKind.ALL: "all({all})",
        OpKind.ABS: "abs({all})",
        OpKind.NDIM: "{0}.ndim",
        OpKind.DTYPE: "{0}.dtype",
        OpKind.DEVICE: "{0}.device",
        OpKind.FINFO_EPS: "torch.finfo({0}).eps",
        OpKind.FINFO_TINY: "torch.finfo({0}).tiny",
        OpKind.FINFO_MIN: "torch.finfo({0}).min",
        OpKind.FINFO_MAX: "torch.finfo({0}).max",
        OpKind.EXACT_DTYPE: "{0}.dtype",
        OpKind.SHAPE: "{0}.shape",
        OpKind.SIZE: "{0}.shape[{1}]",
        OpKind.NUMEL: "{0}.numel()",
        OpKind.STRIDES: "{0}.stride()",
        OpKind.STORAGE_OFFSET: "{0}.storage_offset()",
        OpKind.IS_FLOATING: "{0}.is_floating_point",
        OpKind.IS_COMPLEX: "{0}.is_complex",
        OpKind.PROMOTE_TYPES: "torch.promote_types({all})",
        OpKind.INDEX: "{0}[{1}]",
        OpKind.FIND: "{0}.index({1})",
        OpKind.REVERSED: "{0}[::-1]",
        OpKind.LIST: "[{all}]",
        OpKind.LIST_SUM: "sum({0})",
        OpKind.LIST_PRODUCT: "math.prod({0})",
        OpKind.LIST_MIN: "min({0})",
        OpKind.LIST_MAX: "max({0})",
        OpKind.MIN: "rt.minimum({all})",
        OpKind.MAX: "rt.maximum({all})",
        OpKind.FLOOR: "math.floor({0})",
        OpKind.CEIL: "math.ceil({0})",
        OpKind.TO_INT: "torch.sym_int({0})",
        OpKind.NEEDS_EACH: "self.needs_each({0})",
        OpKind.METADATA: "{0}",
    }
    #: The variable of the list to which the current loop appends.
    result_list = ""

    @override
    def print_definition(self, node: Node) -> Code:
        kind, args = node.kind, node.args
        if kind in (OpKind.SOME, OpKind.UNWRAP, OpKind.IDENTITY, OpKind.TO_SCALAR):
            return self.print_expression(args[0])
        if kind in _BINARY:
            symbol, precedence = _BINARY[kind]
            left = (
                self.print_as_list(args[0], precedence)
                if kind is OpKind.REPEAT
                else self.print_node(args[0], precedence)
            )
            return Code(
                f"{left} {symbol} {self.print_node(args[1], precedence + 1)}",
                precedence,
            )
        if kind is OpKind.TRUEDIV and (
            args[1].kind is not OpKind.CONST or args[1].is_const(0)
        ):
            return Code(f"rt.divide({self.print_arguments(args)})")
        if kind in (OpKind.EQ, OpKind.NE) and args[0].type.is_list:
            left, right = (self.print_as_list(arg, SUM) for arg in args)
            return Code(f"{left} {INFIX[kind][0]} {right}", COMPARISON)
        return super().print_definition(node)

    def print_as_list(self, node: Node, precedence: int) -> str:
        """Print `node` as a list. It may be a tuple, and `*` and `==` need equal types."""
        is_list = node.kind in _LIST_KINDS
        return (
            self.print_node(node, precedence)
            if is_list
            else f"list({self.print_node(node)})"
        )

    def print_const(self, node: Node) -> Code:
        text = format_literal(node.attr, node.type)
        return Code(text, UNARY if text.startswith("-") else ATOM)

    def print_needs(self, node: Node) -> Code:
        return Code(f"self.needs({node.attr!r})")

    def print_fail(self, node: Node) -> Code:
        return Code(self.print_raise(node.attr))

    def print_math(self, node: Node) -> Code:
        return Code(f"math.{node.attr}({self.print_arguments(node.args)})")

    def print_throw(self, node: Node) -> Code:
        return Code(f"raise {node.attr}({self.print_arguments(node.args)})")

    @override
    def print_effect(self, node: Node) -> str:
        return self.print_node(node)

    def print_item(self, node: Node) -> Code:
        return Code(f"{self.print_node(node.args[0], ATOM)}[{node.attr}]")

    def print_to_float(self, node: Node) -> Code:
        (operand,) = node.args
        if operand.type == types.SCALAR:
            return self.print_expression(operand)
        return Code(f"torch.sym_float({self.print_node(operand)})")

    def print_is_none(self, node: Node) -> Code:
        return Code(f"{self.print_node(node.args[0], SUM)} is None", COMPARISON)

    def print_contains(self, node: Node) -> Code:
        container, element = (self.print_node(arg, SUM) for arg in node.args)
        return Code(f"{element} in {container}", COMPARISON)

    @override
    def print_negation(self, condition: Node) -> Code:
        if condition not in self.variables:
            if condition.kind in (OpKind.EQ, OpKind.NE):
                return self.print_definition(invert_equality(condition))
            if condition.kind is OpKind.IS_NONE:
                value = self.print_node(condition.args[0], SUM)
                return Code(f"{value} is not None", COMPARISON)
            if condition.kind is OpKind.CONTAINS:
                container, element = (
                    self.print_node(arg, SUM) for arg in condition.args
                )
                return Code(f"{element} not in {container}", COMPARISON)
        return Code(f"not {self.print_node(condition, NOT)}", NOT)

    def print_if(self, node: Node) -> Code:
        condition, then, otherwise = node.args
        condition_text = self.print_node(condition, OR)
        return Code(
            f"{self.print_node(then, OR)} if {condition_text} else {self.print_node(otherwise)}",
            CONDITIONAL,
        )

    def print_concat(self, node: Node) -> Code:
        def print_elements(operand: Node) -> list[str]:
            if operand is node or operand not in self.variables:
                if operand.kind is OpKind.CONCAT:
                    return [
                        *print_elements(operand.args[0]),
                        *print_elements(operand.args[1]),
                    ]
                if operand.kind is OpKind.LIST:
                    return [self.print_node(arg) for arg in operand.args]
            return [f"*{self.print_node(operand, SUM)}"]

        return Code(f"[{', '.join(print_elements(node))}]")

    def print_slice(self, node: Node) -> Code:
        source, *bounds = node.args
        bound_texts = [
            "" if builder.is_none_const(bound) else self.print_node(bound)
            for bound in bounds[:2]
        ]
        bound_texts += [] if bounds[2].is_const(1) else [self.print_node(bounds[2])]
        subscript = ":".join(bound_texts)
        if not all(map(_PLAIN_BOUND.fullmatch, bound_texts)):
            subscript = (
                " : ".join(bound_texts).replace(":  :", "::").strip()
            )  # as black spaces it
        return Code(f"{self.print_node(source, ATOM)}[{subscript}]")

    def print_range(self, node: Node) -> Code:
        return Code(f"list({self.print_iterable(node, inline=True)})")

    def print_iterable(self, node: Node, inline: bool = False) -> str:
        if node.kind is not OpKind.RANGE or (node in self.variables and not inline):
            return self.print_node(node, OR)
        start, stop, step = node.args
        args = node.args
        if step.is_const(1):
            args = (stop,) if start.is_const(0) else (start, stop)
        return f"range({self.print_arguments(args)})"

    def print_call(self, node: Node) -> Code:
        op: Op = node.attr
        if HAND_WRITTEN in op.traits:
            return Code(f"rules.{op.name}({self.print_arguments(node.args)})")
        if op.is_helper:
            module = "" if self.is_in_helper else "helpers."
            return Code(
                f"{module}{self.get_helper_name(op)}({self.print_arguments(node.args)})"
            )
        kernel = self.catalog.get_operator(op)
        positional_count = len(op.signature.positional)
        pairs = list(zip(op.signature.inputs, node.args, strict=True))

        def is_default(argument: Argument, arg: Node) -> bool:
            has_default = op.describes_kernel and argument.has_default
            return has_default and arg is calls.make_default(argument)

        keyword_pairs = [
            pair for pair in pairs[positional_count:] if not is_default(*pair)
        ]
        while positional_count and is_default(*pairs[positional_count - 1]):
            positional_count -= 1
        texts = [self.print_node(arg) for arg in node.args[:positional_count]]
        texts += [
            f"{argument.name}={self.print_node(arg)}" for argument, arg in keyword_pairs
        ]
        namespace = (
            "aten" if kernel.namespace == "aten" else f"torch.ops.{kernel.namespace}"
        )
        overload = kernel.overload or "default"
        return Code(f"{namespace}.{kernel.name}.{overload}({', '.join(texts)})")

    def print_loop_header(self, lists: list[str], variables: list[str]) -> str:
        source = lists[0] if len(lists) == 1 else f"zip({', '.join(lists)})"
        return f"for {', '.join(variables)} in {source}"

    def print_map(self, node: Node) -> Code:
        lists = [self.print_iterable(arg) for arg in node.args[1:]]
        with self.enter_loop(node) as variables:
            element = self.print_node(node.args[0])
            return Code(f"[{element} {self.print_loop_header(lists, variables)}]")

    @override
    def print_assignment(self, node: Node) -> Iterator[str]:
        if not (
            node.kind.info.is_loop and needs_statements(node, self.block.bodies[node])
        ):
            value = self.print_definition(node).text
            yield f"{self.declare_variable(node)} = {value}"
            return
        if node.kind is OpKind.LOOP:
            loop_printer = PythonLoopPrinter(self, node)
            yield from loop_printer.print_loop()
            names = loop_printer.result_names
            self.variables |= zip(loop_printer.items, names, strict=True)
            self.variables[node] = f"({', '.join(names)},)"
            return
        lists = [self.print_iterable(arg) for arg in node.args[1:]]
        target, outer = self.declare_variable(node), self.result_list
        yield f"{target} = []"
        self.result_list = target
        with self.enter_loop(node) as variables:
            yield f"{self.print_loop_header(lists, variables)}:"
            yield from indent_lines(self.print_body())
        self.result_list = outer

    @override
    def print_lazy_assignment(self, node: Node) -> Iterator[str]:
        if node.kind.info.is_loop and needs_statements(node, self.block.bodies[node]):
            variables = dict(self.variables)
            body = [*self.print_assignment(node), f"return {self.print_node(node)}"]
            self.variables = variables
        else:
            body = [f"return {self.print_definition(node).text}"]
        yield "@rt.once"
        yield f"def {self.declare_variable(node)}():"
        yield from indent_lines(body)

    @override
    def print_loop_element(self, value: str) -> str:
        return f"{self.result_list}.append({value})"

    @override
    def print_release(self, names: Sequence[str]) -> str:
        return f"{' = '.join(names)} = None"

    @override
    def print_bind(self, label: str, value: str) -> str:
        return f"self.{self.bind}({label!r}, {value})"

    @override
    def print_return(self, values: Sequence[str]) -> str:
        return f"return {', '.join(values)}"

    @override
    def print_raise(self, message: str) -> str:
        return f"rt.unsupported({message!r})"

    @override
    def print_branch(
        self, condition: str, then: Sequence[Statement], otherwise: Sequence[Statement]
    ) -> Iterator[str]:
        yield f"if {condition}:"
        yield from indent_lines(self.print_statements(then))
        if otherwise:
            yield "else:"
            yield from indent_lines(self.print_statements(otherwise))
