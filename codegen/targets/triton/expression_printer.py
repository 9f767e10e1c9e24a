"""Prints kernel instructions as Triton expressions on tiles."""

import math
import struct
from collections import Counter
from collections.abc import Sequence

from gradsmith.codegen.kernel.ir import (
    SLICING,
    Category,
    Extent,
    InputType,
    Kernel,
    Opcode,
    Value,
)
from gradsmith.codegen.targets.printer import (
    ATOM,
    COMPARISON,
    PRODUCT,
    SUM,
    TENSOR_OPERATORS,
    UNARY,
    Code,
    NameAllocator,
)
from gradsmith.codegen.targets.triton.bounds_printer import BoundsPrinter

#: The terms that are added to the columns of the tile, such as ("+ offset", "- end").
type Shift = tuple[str, ...]

#: The Triton function of each opcode that is printed as a call.
FUNCTIONS = {
    **{
        Opcode(name): f"tl.{name}"
        for name in ["abs", "floor", "ceil", "exp", "log", "log2", "erf", "sin", "cos"]
    },
    **{
        Opcode(name): f"gl.{name}"
        for names in (
            "sign relu maximum minimum round trunc expm1 log1p log10 sqrt rsqrt",
            "reciprocal pow erfc sigmoid tan asin acos atan atan2 sinh cosh tanh",
            "isnan isinf",
        )
        for name in names.split()
    },
}
_MASK_OPERATORS = {Opcode.AND: "&", Opcode.OR: "|", Opcode.XOR: "^"}
#: The powers that need no logarithm.
_POWER_FORMATS = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    4: "({0} * {0}) * ({0} * {0})",
    0.5: "gl.sqrt({0})",
    -0.5: "gl.rsqrt({0})",
    -1: "1.0 / {0}",
    -2: "1.0 / ({0} * {0})",
}
#: A longer expression is assigned to a variable, for readability.
_MAX_EXPRESSION_LENGTH = 44
#: Nested concatenations compute a value once for each shift, which grows exponentially.
_MAX_VARIABLE_COUNT = 3000


class UnprintableError(Exception):
    """The Triton target cannot express a fused body. The message gives the reason."""


class ExpressionPrinter:
    """Prints a value on first use, and appends the statements that it needs to `lines`.

    A slice moves no data: its operand is computed again at shifted columns.
    """

    def __init__(
        self, kernel: Kernel, names: NameAllocator, bounds: BoundsPrinter | None
    ) -> None:
        self.kernel, self.names, self.bounds = kernel, names, bounds
        self.lines: list[str] = []
        #: The variables that are in scope.
        self.variables: dict[tuple[Value | str, Shift], str] = {}
        self.use_counts = Counter(store.value for store in kernel.outputs)
        for value in kernel.body:
            self.use_counts.update(value.operands * (1 + (value.opcode is Opcode.POW)))
        types = {input.value: input.type for input in kernel.inputs}
        self.mask_inputs = {value for value in types if types[value] is InputType.MASK}
        #: The inputs that may be integers too large for the compute dtype to compare.
        self.exact_inputs = {
            operand
            for value in kernel.body
            if value.opcode.category is Category.COMPARISON
            and all(
                types.get(operand) is InputType.ANY or _is_large_integer(operand)
                for operand in value.operands
            )
            for operand in value.tensor_operands
        }

    def print_load(self, value: Value, shift: Shift) -> str:
        raise NotImplementedError

    def define(self, key: tuple[Value | str, Shift], hint: str, text: str) -> str:
        """Return the variable of `key`. If it has none, assign `text` to a new one."""
        if key not in self.variables:
            if len(self.variables) > _MAX_VARIABLE_COUNT:
                raise UnprintableError("its slices are nested too deeply")
            self.variables[key] = self.names.allocate(hint)
            self.lines.append(f"{self.variables[key]} = {text}")
        return self.variables[key]

    def is_mask(self, value: Value) -> bool:
        return value.is_mask or value in self.mask_inputs

    def print_number(self, value: Value, shift: Shift = ()) -> Code:
        code = self.print_value(value, shift)
        if self.is_mask(value) or value in self.exact_inputs:
            return Code(f"{code.parenthesize(ATOM)}.to(DTYPE)")
        return code

    def print_mask(self, value: Value, shift: Shift) -> Code:
        code = self.print_value(value, shift)
        if self.is_mask(value):
            return code
        return Code(f"{code.parenthesize(SUM)} != 0", COMPARISON)

    def print_value(self, value: Value, shift: Shift = ()) -> Code:
        key = value, shift if value.extent == Extent.COLUMNS else ()
        if key in self.variables:
            return Code(self.variables[key])
        code = self.print_definition(*key)
        needs_variable = (
            self.use_counts[value] > 1
            or len(code.text) > _MAX_EXPRESSION_LENGTH
            or value.opcode is Opcode.LOAD
        )
        if code.text.isidentifier() or value.is_scalar or not needs_variable:
            return code
        return Code(self.define(key, value.name_hint, code.text))

    def print_columns(self, shift: Shift) -> str:
        if not shift:
            return "columns"
        return self.define(("columns", shift), "shifted", " ".join(["columns", *shift]))

    def print_definition(self, value: Value, shift: Shift) -> Code:
        opcode, operands = value.opcode, value.operands
        if opcode is Opcode.LITERAL:
            return Code(f"gl.constant({_format_float(value.immediate)}, DTYPE)")
        if opcode is Opcode.LOAD:
            return Code(self.print_load(value, shift))
        if opcode is Opcode.COLUMN_INDEX:
            return Code("columns.to(DTYPE)")
        if opcode.category is Category.CONVERSION:
            return self.print_number(operands[0], shift)
        if opcode in SLICING:
            return self.print_slicing(value, shift)
        if opcode in _MASK_OPERATORS:
            masks = [self.print_mask(o, shift).parenthesize(UNARY) for o in operands]
            return Code(f" {_MASK_OPERATORS[opcode]} ".join(masks), COMPARISON)
        if opcode is Opcode.NOT:
            mask = self.print_mask(operands[0], shift).parenthesize(ATOM)
            return Code(f"~{mask}", UNARY)
        if opcode is Opcode.WHERE:
            condition = self.print_mask(operands[0], shift)
            return _print_call(
                "tl.where", condition, *self.print_pair(operands[1:], shift)
            )
        return self.print_arithmetic(value, shift)

    def print_pair(
        self, operands: Sequence[Value], shift: Shift, is_comparison: bool = False
    ) -> list[Code]:
        """Print two operands. Beside a tensor, a literal needs no explicit type."""
        has_tensor = any(operand.opcode is not Opcode.LITERAL for operand in operands)
        is_exact = is_comparison and all(
            operand in self.exact_inputs or _is_large_integer(operand)
            for operand in operands
        )
        codes = []
        for operand in operands:
            number = operand.immediate
            if is_exact:
                is_literal = operand.opcode is Opcode.LITERAL
                code = (
                    Code(str(int(number)), UNARY)
                    if is_literal
                    else self.print_value(operand, shift)
                )
            # Triton rounds the literal of a comparison to float32.
            elif (
                has_tensor
                and operand.opcode is Opcode.LITERAL
                and (not is_comparison or _is_float32(number))
            ):
                code = Code(_format_float(number), UNARY)
            else:
                code = self.print_number(operand, shift)
            codes.append(code)
        return codes

    def print_arithmetic(self, value: Value, shift: Shift) -> Code:
        opcode, operands = value.opcode, value.operands
        if opcode in TENSOR_OPERATORS:
            symbol, precedence = TENSOR_OPERATORS[opcode]
            left, right = self.print_pair(operands, shift, value.is_mask)
            return Code(
                f"{left.parenthesize(max(precedence, SUM))} {symbol} "
                f"{right.parenthesize(precedence + 1)}",
                precedence,
            )
        codes = [self.print_number(operand, shift) for operand in operands]
        if opcode is Opcode.NEG:  # Triton's `-x` is `0 - x`, which is never -0.0.
            return Code(f"-1.0 * {codes[0].parenthesize(UNARY)}", PRODUCT)
        if opcode is Opcode.POW and operands[1].opcode is Opcode.LITERAL:
            template = _POWER_FORMATS.get(operands[1].immediate)
            if template:
                return Code(template.format(codes[0].parenthesize(ATOM)), PRODUCT)
        if opcode not in FUNCTIONS:
            raise UnprintableError(f"there is no Triton code for {opcode}")
        return _print_call(FUNCTIONS[opcode], *codes)

    def print_slicing(self, value: Value, shift: Shift) -> Code:
        assert self.bounds is not None
        bounds, operands = self.bounds.bounds[value], value.operands
        if value.opcode is Opcode.SLICE:
            return self.print_number(operands[0], _add_term(shift, "+", bounds[0]))
        if value.opcode is Opcode.SLICE_SCATTER:
            inner_shift = _add_term(shift, "-", bounds[0])
            return _print_call(
                "tl.where",
                Code(f"gl.mask_range({self.print_columns(inner_shift)}, {bounds[1]})"),
                self.print_number(operands[1], inner_shift),
                self.print_number(operands[0], shift),
            )
        shifts = [shift, *(_add_term(shift, "-", end) for end in bounds[:-1])]
        *codes, code = map(self.print_number, operands, shifts)
        for end, operand_code in reversed(list(zip(bounds, codes, strict=False))):
            condition = Code(f"{self.print_columns(shift)} < {end}")
            code = _print_call("tl.where", condition, operand_code, code)
        return code


def _add_term(shift: Shift, sign: str, bound: str) -> Shift:
    return tuple(sorted([*shift, f"{sign} {bound}"]))


def _is_large_integer(value: Value) -> bool:
    is_literal = value.opcode is Opcode.LITERAL and isinstance(value.immediate, int)
    return is_literal and abs(value.immediate) >= 2**24


def _is_float32(number: float) -> bool:
    is_in_range = number == 0 or 1e-30 < abs(number) < 1e30
    return is_in_range and struct.unpack("f", struct.pack("f", number))[0] == number


def _format_float(number: float) -> str:
    return repr(float(number)) if math.isfinite(number) else f'float("{number}")'


def _print_call(function: str, *arguments: Code) -> Code:
    return Code(f"{function}({', '.join(code.text for code in arguments)})")
