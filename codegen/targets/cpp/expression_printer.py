"""Prints elementwise kernel instructions as C++ expressions on SIMD vectors."""

from gradsmith.codegen.kernel.ir import Category, Opcode, Value
from gradsmith.codegen.targets.cpp.printer import format_number
from gradsmith.codegen.targets.printer import (
    ATOM,
    COMPARISON,
    PRODUCT,
    SUM,
    TENSOR_OPERATORS,
    Code,
)

_MASK_OPERATORS = {Opcode.AND: "&", Opcode.OR: "|", Opcode.XOR: "^"}
_MASK_FUNCTIONS = {Opcode.NOT: "invert", Opcode.WHERE: "where"}


class ExpressionPrinter:
    def __init__(self, inlines_functions: bool) -> None:
        self.inlines_functions = inlines_functions
        #: The variable of each value that is in scope.
        self.variables: dict[Value, str] = {}

    def print_number(self, value: Value) -> Code:
        code = self.print_expression(value)
        return Code(f"fusion::to_number({code.text})") if value.is_mask else code

    def print_mask(self, value: Value) -> Code:
        code = self.print_expression(value)
        return code if value.is_mask else Code(f"fusion::to_mask({code.text})")

    def print_expression(self, value: Value) -> Code:
        if value in self.variables:
            return Code(self.variables[value])
        opcode, operands = value.opcode, value.operands
        if opcode is Opcode.LITERAL:
            return Code(f"Lanes({format_number(float(value.immediate))})")
        if opcode is Opcode.COLUMN_INDEX:
            return Code("row.column_indices(at)")
        if opcode is Opcode.WHERE and operands[0].is_scalar:
            then, otherwise = (self.print_number(value).text for value in operands[1:])
            return Code(f"({self.variables[operands[0]]} ? {then} : {otherwise})")
        if opcode.category is Category.CONVERSION:
            return self.print_number(operands[0])
        if opcode in _MASK_OPERATORS:
            masks = (
                self.print_mask(operand).parenthesize(ATOM) for operand in operands
            )
            return Code(f" {_MASK_OPERATORS[opcode]} ".join(masks), COMPARISON)
        if opcode in _MASK_FUNCTIONS:
            mask = self.print_mask(operands[0])
            numbers = map(self.print_number, operands[1:])
            return _print_call(_MASK_FUNCTIONS[opcode], mask, *numbers)
        return self.print_arithmetic(value)

    def print_arithmetic(self, value: Value) -> Code:
        opcode, operands = value.opcode, value.operands
        codes = [self.print_number(operand) for operand in operands]
        if opcode in TENSOR_OPERATORS:
            symbol, precedence = TENSOR_OPERATORS[opcode]
            left = codes[0].parenthesize(max(precedence, SUM))
            right = codes[1].parenthesize(precedence + 1)
            return Code(f"{left} {symbol} {right}", precedence)
        if opcode is Opcode.POW and operands[1].is_scalar:
            if operands[1].is_literal(2) or operands[1].is_literal(3):
                factors = [codes[0].parenthesize(ATOM)] * int(operands[1].immediate)
                return Code(" * ".join(factors), PRODUCT)
            return _print_call("pow_by_number", *codes)
        is_unary_function = opcode.category is Category.TRANSCENDENTAL and not codes[1:]
        if is_unary_function and not self.inlines_functions:
            return _print_call(f"called<Lanes, fusion::{opcode}>", *codes)
        return _print_call(opcode, *codes)


def _print_call(function: str, *arguments: Code) -> Code:
    return Code(f"fusion::{function}({', '.join(code.text for code in arguments)})")
