"""Prints lowered formulas as C++."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Protocol, override

from gradsmith.codegen.formula.frontend.extern_calls import HAND_WRITTEN
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.function import Body
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.schedule.blocks import Assign, Branch, Statement
from gradsmith.codegen.kernel.ir import DECLINE_MESSAGE
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.model import Op
from gradsmith.codegen.spec.reserved_names import CPP_KEYWORDS, split_names
from gradsmith.codegen.spec.types import TENSOR, Type
from gradsmith.codegen.targets.context import OpContext
from gradsmith.codegen.targets.cpp.loop_printer import CppLoopPrinter
from gradsmith.codegen.targets.printer import (
    ATOM,
    CONDITIONAL,
    OR,
    RUNTIME_FUNCTIONS,
    UNARY,
    Code,
    Printer,
    invert_equality,
    iter_referenced_nodes,
)

_RUNTIME_NAMES = split_names("""
    input output output_grad tangent needs needs_each bind bind_tangent rules
    helpers rt at aten std c10 fusion row
""")
#: The built-ins for which Python has syntax or a function of its own.
_RUNTIME = RUNTIME_FUNCTIONS | {
    OpKind.SHAPE: "shape",
    OpKind.SIZE: "size",
    OpKind.NDIM: "ndim",
    OpKind.STRIDES: "strides",
    OpKind.RESULT_DTYPE: "result_dtype",
    OpKind.FINFO_EPS: "finfo_eps",
    OpKind.FINFO_TINY: "finfo_tiny",
    OpKind.FINFO_MIN: "finfo_min",
    OpKind.FINFO_MAX: "finfo_max",
    OpKind.LEN: "len",
    OpKind.INDEX: "index",
    OpKind.CONCAT: "concat",
    OpKind.REPEAT: "repeat",
    OpKind.CONTAINS: "contains",
    OpKind.FIND: "find",
    OpKind.RANGE: "range",
    OpKind.SORTED: "sorted",
    OpKind.REVERSED: "reversed",
    OpKind.LIST_SUM: "total",
    OpKind.LIST_PRODUCT: "product",
    OpKind.LIST_MIN: "min_of",
    OpKind.LIST_MAX: "max_of",
    OpKind.ANY: "any",
    OpKind.ALL: "all",
    OpKind.FLOOR: "floor",
    OpKind.CEIL: "ceil",
    OpKind.MIN: "min",
    OpKind.MAX: "max",
    OpKind.ABS: "abs",
    OpKind.FLOORDIV: "floordiv",
    OpKind.MOD: "mod",
    OpKind.TO_FLOAT: "to_float",
    OpKind.TO_INT: "to_int",
    OpKind.SLICE: "slice",
}
#: These are overloaded, so a literal argument needs an explicit type.
_OVERLOADED = (
    OpKind.FORMAT,
    OpKind.MIN,
    OpKind.MAX,
    OpKind.ABS,
    OpKind.FLOORDIV,
    OpKind.MOD,
    OpKind.TO_FLOAT,
    OpKind.TO_INT,
)
_ACCEPTS_OPTIONALS = (
    OpKind.KEEPDIM_SHAPE,
    OpKind.REDUCED_DIMS,
    OpKind.REDUCED_COUNT,
    OpKind.SLICE,
    OpKind.SLICE_LENGTH,
)
#: The initializer of a variable that is assigned later. Other types have a default.
_INITIALIZERS = {
    **dict.fromkeys(("bool", "float", "ScalarType", "MemoryFormat", "Layout"), "{}"),
    "Device": "(at::kCPU)",
}
#: Python receives these under the same name, and any other c10 error as `RuntimeError`.
_C10_EXCEPTIONS = ("ValueError", "TypeError", "IndexError", "NotImplementedError")
_TYPES = {
    "Tensor": "Tensor",
    "int": "Int",
    "float": "double",
    "bool": "bool",
    "str": "std::string",
    "Scalar": "Scalar",
    "ScalarType": "at::ScalarType",
    "Device": "at::Device",
    "Layout": "at::Layout",
    "MemoryFormat": "at::MemoryFormat",
    "Generator": "at::Generator",
    "never": "Int",
}
_SYMBOLS = {
    "float16": "at::kHalf",
    "bfloat16": "at::kBFloat16",
    "float32": "at::kFloat",
    "float64": "at::kDouble",
    "complex64": "at::kComplexFloat",
    "complex128": "at::kComplexDouble",
    "uint8": "at::kByte",
    "int8": "at::kChar",
    "int16": "at::kShort",
    "int32": "at::kInt",
    "int64": "at::kLong",
    "bool": "at::kBool",
    "contiguous_format": "at::MemoryFormat::Contiguous",
    "preserve_format": "at::MemoryFormat::Preserve",
    "channels_last": "at::MemoryFormat::ChannelsLast",
    "channels_last_3d": "at::MemoryFormat::ChannelsLast3d",
    "strided": "at::kStrided",
    "cpu": "at::Device(at::kCPU)",
}


def format_type(value_type: Type) -> str:
    """Return the C++ type. An optional tensor is a `Tensor` that may be undefined."""
    if value_type.required == TENSOR:
        return "Tensor"
    if value_type.is_optional:
        return f"std::optional<{format_type(value_type.inner)}>"
    if value_type.is_list:
        element = format_type(value_type.inner)
        return (
            f"{element}s" if element in ("Int", "Tensor") else f"std::vector<{element}>"
        )
    if value_type.kind == "tuple":
        return f"std::tuple<{', '.join(map(format_type, value_type.element_types))}>"
    return _TYPES[value_type.kind]


def format_string(text: str) -> str:
    """Return `text` as an ASCII-only C++ string literal."""

    def escape_byte(byte: int) -> str:
        if chr(byte) in '\\"':
            return f"\\{chr(byte)}"
        return chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"

    return '"' + "".join(map(escape_byte, text.encode(errors="backslashreplace"))) + '"'


def format_number(value: bool | int | float) -> str:
    text = str(value).lower()
    if isinstance(value, float) and not math.isfinite(value):
        return text.replace("inf", "rt::kInf").replace("nan", "rt::kNaN")
    return "INT64_MIN" if isinstance(value, int) and value == -(2**63) else text


def format_comment(text: str) -> str:
    """Return `text` as `//` lines, without trailing backslashes, which continue lines."""
    lines = ("".join(filter(str.isprintable, line)) for line in text.splitlines())
    return "\n".join(f"// {line}".rstrip("\\ ?/") or "//" for line in lines)


def get_aten_header(op: Op) -> str:
    assert op.kernel is not None
    name = op.kernel.name
    return f"ATen/ops/{name.strip('_') if name.startswith('__') else name}_ops.h"


class LaunchPrinter(Protocol):
    def __call__(self, printer: CppPrinter, launch: Node) -> str:
        """Return the C++ expression of the `LAUNCH` node `launch`."""


class CppPrinter(Printer):
    RESERVED = CPP_KEYWORDS | _RUNTIME_NAMES
    AND, OR = "&&", "||"
    FORMATS = {
        **{kind: f"rt::{name}({{all}})" for kind, name in _RUNTIME.items()},
        OpKind.SQRT: "std::sqrt({all})",
        OpKind.LOG: "std::log({all})",
        OpKind.EXP: "std::exp({all})",
        OpKind.NUMEL: "{0}.sym_numel()",
        OpKind.STORAGE_OFFSET: "{0}.sym_storage_offset()",
        OpKind.DTYPE: "{0}.scalar_type()",
        OpKind.EXACT_DTYPE: "{0}.scalar_type()",
        OpKind.DEVICE: "{0}.device()",
        OpKind.IS_FLOATING: "at::isFloatingType({0})",
        OpKind.IS_COMPLEX: "at::isComplexType({0})",
        OpKind.PROMOTE_TYPES: "at::promoteTypes({all})",
        OpKind.TO_SCALAR: "Scalar({0})",
        OpKind.NEEDS_EACH: "needs_each({0})",
        OpKind.METADATA: "{0}",
        OpKind.FIRST_STEP: "fusion::get_first_step({all})",
    }

    def __init__(
        self,
        body: Body,
        context: OpContext,
        launch_printer: LaunchPrinter,
        bind: str | None = None,
    ) -> None:
        super().__init__(body, context, bind)
        self.launch_printer = launch_printer
        #: The variables that are declared before a branch and assigned inside it.
        self.declared: dict[Node, str] = {}

    def print_const(self, node: Node) -> Code:
        value = node.attr
        if value is None:
            return Code(f"{format_type(node.type)}()")
        if node.type in types.SYMBOLS:
            return Code(_SYMBOLS[value])
        if isinstance(value, str):
            return Code(f"std::string({format_string(value)})")
        text = format_number(value)
        return Code(text, UNARY if text.startswith("-") else ATOM)

    def print_typed(self, node: Node, precedence: int = CONDITIONAL) -> str:
        """Print `node`, giving a literal its formula type for overload resolution."""
        if node.kind is OpKind.CONST and node.type in (types.INT, types.SCALAR):
            return f"{format_type(node.type)}({self.print_node(node)})"
        return self.print_node(node, precedence)

    @override
    def print_definition(self, node: Node) -> Code:
        if node.kind in _OVERLOADED:
            return Code(
                f"rt::{_RUNTIME[node.kind]}({', '.join(map(self.print_typed, node.args))})"
            )
        if node.kind in _ACCEPTS_OPTIONALS:
            return Code(
                f"rt::{_RUNTIME[node.kind]}({', '.join(map(self.print_argument, node.args))})"
            )
        return super().print_definition(node)

    @override
    def print_operator(self, node: Node) -> Code | None:
        # ATen's `number - tensor` writes in place, which would add a mutation to a trace.
        return None if node.is_call_to("rsub") else super().print_operator(node)

    def print_needs(self, node: Node) -> Code:
        return Code(f"needs({format_string(node.attr)})")

    def print_fail(self, node: Node) -> Code:
        if node.attr == DECLINE_MESSAGE:
            return Code(f"fusion::decline<{format_type(node.type)}>()")
        return Code(
            f"rt::unsupported<{format_type(node.type)}>({format_string(node.attr)})"
        )

    def print_math(self, node: Node) -> Code:
        return Code(f"std::{node.attr}({self.print_arguments(node.args)})")

    def print_throw(self, node: Node) -> Code:
        exception = node.attr if node.attr in _C10_EXCEPTIONS else "Error"
        return Code(
            f"rt::throw_error<c10::{exception}>({self.print_arguments(node.args)})"
        )

    @override
    def print_effect(self, node: Node) -> str:
        return f"{self.print_node(node)};"

    def print_item(self, node: Node) -> Code:
        return Code(f"std::get<{node.attr}>({self.print_node(node.args[0])})")

    def print_identity(self, node: Node) -> Code:
        return self.print_expression(node.args[0])

    def print_some(self, node: Node) -> Code:
        if node.type.inner == TENSOR:
            return self.print_expression(node.args[0])
        return Code(f"{format_type(node.type)}({self.print_node(node.args[0])})")

    def print_unwrap(self, node: Node) -> Code:
        if node.type == TENSOR:
            return self.print_expression(node.args[0])
        return Code(f"{self.print_node(node.args[0], ATOM)}.value()")

    def print_has_value(self, node: Node) -> str:
        method = "defined" if node.type.inner == TENSOR else "has_value"
        return f"{self.print_node(node, ATOM)}.{method}()"

    def print_is_none(self, node: Node) -> Code:
        return Code(f"!{self.print_has_value(node.args[0])}", UNARY)

    @override
    def print_negation(self, condition: Node) -> Code:
        if condition.kind in (OpKind.EQ, OpKind.NE) and condition not in self.variables:
            return self.print_definition(invert_equality(condition))
        if condition.kind is OpKind.IS_NONE and condition not in self.variables:
            return Code(self.print_has_value(condition.args[0]))
        return Code(f"!{self.print_node(condition, ATOM)}", UNARY)

    def print_if(self, node: Node) -> Code:
        condition, then, otherwise = node.args
        branches = f"{self.print_typed(then, OR)} : {self.print_typed(otherwise)}"
        return Code(f"{self.print_node(condition, OR)} ? {branches}", CONDITIONAL)

    def print_launch(self, node: Node) -> Code:
        return Code(self.launch_printer(self, node))

    print_loop_launch = print_launch

    def print_list(self, node: Node) -> Code:
        return Code(f"{format_type(node.type)}{{{self.print_arguments(node.args)}}}")

    def print_argument(self, node: Node) -> str:
        if builder.is_none_const(node):
            return "std::nullopt"
        return self.print_node(node.args[0] if node.kind is OpKind.SOME else node)

    def print_call(self, node: Node) -> Code:
        op: Op = node.attr
        if HAND_WRITTEN in op.traits:
            return Code(f"rules::{op.name}({self.print_arguments(node.args)})")
        if op.is_helper:
            return Code(
                f"helpers::{self.get_helper_name(op)}({self.print_arguments(node.args)})"
            )
        kernel = self.catalog.get_operator(op)
        args = [self.print_argument(arg) for arg in node.args]
        if op.describes_kernel:
            name = "_".join(filter(None, (kernel.name, kernel.overload)))
            return Code(f"rt::call<aten::{name}>({', '.join(args)})")
        name = f"{kernel.namespace}::{kernel.name}"
        args = [format_string(name), format_string(kernel.overload), *args]
        return Code(f"rt::call_by_name<{format_type(node.type)}>({', '.join(args)})")

    def print_map(self, node: Node) -> Code:
        lists = self.print_arguments(node.args[1:])
        declared, self.declared = self.declared, {}
        with self.enter_loop(node) as variables:
            parameters = ", ".join(
                f"const {format_type(variable.type)}& {name}"
                for variable, name in zip(node.attr, variables, strict=True)
            )
            body = "\n".join(self.print_body())
        self.declared = declared
        function = f"[&]({parameters}) -> {format_type(node.type.inner)} {{\n{body}\n}}"
        return Code(f"rt::{node.kind.name.lower()}({function}, {lists})")

    def print_loop(self, node: Node) -> Code:
        declared, self.declared = self.declared, {}
        code = Code(CppLoopPrinter(self, node, format_type).print_lambda_call())
        self.declared = declared
        return code

    @override
    def print_statements(self, statements: Sequence[Statement]) -> Iterator[str]:
        #: For each value, the index of the last statement that refers to it.
        last_uses: dict[Node, int] = {}
        if any(isinstance(statement, Branch) for statement in statements[:-1]):
            for index in reversed(range(len(statements))):
                roots = iter_referenced_nodes([statements[index]])
                for node in walk(roots, lambda n: () if n in last_uses else n.args):
                    last_uses.setdefault(node, index)
        for index, statement in enumerate(statements):
            if isinstance(statement, Branch):
                assigned = _iter_assigned_nodes([statement])
                used_later = {
                    node for node in assigned if last_uses.get(node, 0) > index
                }
                yield from self.print_declarations(statement, used_later)
            yield from super().print_statements([statement])

    def print_declarations(
        self, branch: Branch, used_later: set[Node]
    ) -> Iterator[str]:
        """Declare the values that `branch` assigns and that are used outside it."""
        # Unreachable code in the else branch may refer to a value of the then branch.
        used = used_later.union(walk(iter_referenced_nodes(branch.otherwise)))
        escaping = [node for node in _iter_assigned_nodes(branch.then) if node in used]
        escaping += [
            node
            for node in _iter_assigned_nodes(branch.otherwise)
            if node in used_later
        ]
        for node in escaping:
            if node not in self.declared:
                name = self.declared[node] = self.names.allocate(
                    self.get_name_hint(node)
                )
                initializer = _INITIALIZERS.get(node.type.kind, "")
                yield f"{format_type(node.type)} {name}{initializer};"

    @override
    def print_assignment(self, node: Node) -> Iterator[str]:
        value = self.print_definition(node).text
        if node in self.declared:
            self.variables[node] = self.declared[node]
            yield f"{self.variables[node]} = {value};"
        else:
            qualifier = "" if node in self.block.released else "const "
            yield f"{qualifier}{format_type(node.type)} {self.declare_variable(node)} = {value};"

    @override
    def print_lazy_assignment(self, node: Node) -> Iterator[str]:
        value, result_type = self.print_definition(node).text, format_type(node.type)
        yield f"auto {self.declare_variable(node)} = rt::once([&]() -> {result_type} {{ return {value}; }});"

    @override
    def print_loop_element(self, value: str) -> str:
        return f"return {value};"

    @override
    def print_release(self, names: Sequence[str]) -> str:
        return f"{' = '.join(names)} = Tensor();"

    @override
    def print_bind(self, label: str, value: str) -> str:
        return f"{self.bind}({format_string(label)}, {value});"

    @override
    def print_return(self, values: Sequence[str]) -> str:
        joined = ", ".join(values)
        return f"return {{{joined}}};" if values[1:] else f"return {joined};"

    @override
    def print_raise(self, message: str) -> str:
        if message == DECLINE_MESSAGE:
            return "fusion::decline();"
        return f"rt::unsupported({format_string(message)});"

    @override
    def print_branch(
        self, condition: str, then: Sequence[Statement], otherwise: Sequence[Statement]
    ) -> Iterator[str]:
        yield f"if ({condition}) {{"
        yield from self.print_statements(then)
        if otherwise:
            yield "} else {"
            yield from self.print_statements(otherwise)
        yield "}"


def _iter_assigned_nodes(statements: Sequence[Statement]) -> Iterator[Node]:
    for statement in statements:
        if isinstance(statement, Assign):
            yield statement.node
        elif isinstance(statement, Branch):
            yield from _iter_assigned_nodes([*statement.then, *statement.otherwise])
