"""Prints the Python function that computes the widths and offsets of a kernel's slices."""

from collections.abc import Mapping, Sequence

from gradsmith.codegen.kernel.ir import REDUCTIONS, Extent, Kernel, Opcode, Value
from gradsmith.codegen.targets.printer import NameAllocator


class BoundsPrinter:
    """Names each bound of `kernel`, and collects the statements that compute them.

    Args:
        operand_widths: The variable of the width of each input, then of each output.
        scalar_names: The variable of each run-time scalar.
    """

    def __init__(
        self,
        kernel: Kernel,
        names: NameAllocator,
        operand_widths: Sequence[str],
        scalar_names: Mapping[Value, str],
    ) -> None:
        self.kernel, self.names, self.scalar_names = kernel, names, scalar_names
        self.operand_widths = operand_widths
        self.lines: list[str] = []
        #: The width of each value that has `Extent.COLUMNS`, and of each reduced row.
        self.widths: dict[Value, str] = {}
        #: For a slice or a slice_scatter, its first column and its number of columns.
        #: For a concatenation, the end column of each operand.
        self.bounds: dict[Value, list[str]] = {}
        self._results: dict[str, list[str]] = {}
        for value in kernel.body:
            if value.opcode in REDUCTIONS:
                self.widths[value] = self.get_operand_width(value, 0)
            elif value.extent == Extent.COLUMNS:
                self.widths[value] = self.infer_width(value)
        for index in range(len(kernel.outputs)):
            self.print_output_check(index)

    def get_output_width(self, index: int) -> str:
        return self.operand_widths[len(self.kernel.inputs) + index]

    def get_operand_width(self, value: Value, index: int) -> str:
        operand = value.operands[index]
        if operand.extent == Extent.COLUMNS:
            return self.widths[operand]
        return self.define("int", [self.print_scalar(value.operand_widths[index])])[0]

    def print_scalar(self, scalar: Value) -> str:
        return self.scalar_names.get(scalar) or str(int(scalar.immediate))

    def define(
        self, function: str, arguments: Sequence[str], hints: Sequence[str] = ("size",)
    ) -> list[str]:
        """Return the variables for the results of a call. Equal calls share them."""
        call = f"{function}({', '.join(arguments)})"
        if call not in self._results:
            targets = self._results[call] = list(map(self.names.allocate, hints))
            comma = "," * (function == "gpu.concatenate_widths" and len(hints) == 1)
            self.lines.append(f"{', '.join(targets)}{comma} = {call}")
        return self._results[call]

    def match_widths(self, widths: Sequence[str]) -> str:
        first, *others = distinct_widths = sorted(set(widths))
        return self.define("gpu.match_widths", distinct_widths)[0] if others else first

    def infer_width(self, value: Value) -> str:
        operands = value.operands
        if value.opcode is Opcode.LOAD:
            return self.operand_widths[int(value.immediate)]
        if value.opcode is Opcode.CONCAT:
            widths = [self.get_operand_width(value, i) for i in range(len(operands))]
            hints = ["end"] * len(widths)
            self.bounds[value] = self.define("gpu.concatenate_widths", widths, hints)
            return self.bounds[value][-1]
        if value.opcode not in (Opcode.SLICE, Opcode.SLICE_SCATTER):
            columns = [o for o in operands if o.extent == Extent.COLUMNS]
            return self.match_widths([self.widths[operand] for operand in columns])
        base_width = self.get_operand_width(value, 0)
        arguments = [base_width, *map(self.print_scalar, operands[-2:])]
        start, width = self.define("gpu.resolve_slice", arguments, ("offset", "size"))
        if value.opcode is Opcode.SLICE_SCATTER:
            width = self.match_widths([width, self.get_operand_width(value, 1)])
        self.bounds[value] = [start, width]
        return width if value.opcode is Opcode.SLICE else base_width

    def print_output_check(self, index: int) -> None:
        kernel, width = self.kernel, self.get_output_width(index)
        stored = kernel.outputs[index].value
        sources = [self.widths[stored] if stored.extent == Extent.COLUMNS else width]
        for value in kernel.body:
            if index not in kernel.dependent_outputs[value]:
                continue
            if value.opcode in REDUCTIONS:
                sources.append(self.widths[value])
            elif value.opcode is Opcode.SLICE_SCATTER:
                sources.append(self.bounds[value][1])
        arguments = ", ".join([width, *dict.fromkeys(sources)])
        self.lines.append(f"gpu.check_output_width({arguments})")
