"""Prints a kernel as the parameters and statements of Triton functions.

gradsmith/gpu/plan.py passes the arguments in the order of `parameter_groups`.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, override

from gradsmith.codegen.kernel.ir import (
    REDUCTIONS,
    Extent,
    Kernel,
    Layout,
    Opcode,
    Value,
)
from gradsmith.codegen.spec.reserved_names import split_names
from gradsmith.codegen.targets.printer import ATOM, NameAllocator, indent_lines
from gradsmith.codegen.targets.python.printer import PythonPrinter
from gradsmith.codegen.targets.triton.bounds_printer import BoundsPrinter
from gradsmith.codegen.targets.triton.expression_printer import (
    ExpressionPrinter,
    Shift,
    UnprintableError,
)

_RESERVED_NAMES = PythonPrinter.RESERVED | {
    *split_names("tl gl gpu triton sizes row_count split_count width partition group"),
    *split_names("start first_row first_column rows row_mask columns"),
    *split_names("step step_count step_rows position partition_count"),
}
SPLIT_PROGRAM_ID = "partition, columns = gl.split_program_id(width, BLOCK, INDEX)"
SPLIT_PART = (
    "group, first_row = partition // split_count, partition % split_count * ROWS"
)
SELECT_ROWS = "rows, row_mask = gl.select_rows({}, {}, row_count, sizes, ROWS)"


class _Reduction(NamedTuple):
    function: str
    identity: str
    #: The format of the statement that adds the tile `{1}` to the accumulator `{0}`.
    update: str


_SUM = _Reduction("gl.reduce_sum", "0.0", "{0} += {1}")
_REDUCTIONS = {
    Opcode.SUM: _SUM,
    Opcode.MEAN: _SUM,
    Opcode.AMAX: _Reduction(
        "gl.reduce_amax", 'float("-inf")', "{0} = gl.maximum({0}, {1})"
    ),
    Opcode.AMIN: _Reduction(
        "gl.reduce_amin", 'float("inf")', "{0} = gl.minimum({0}, {1})"
    ),
}


class PrintedKernel(NamedTuple):
    #: Each group of parameters starts a line.
    parameter_groups: list[list[str]]
    lines: list[str]
    #: The variant that loops over the columns. It is empty if there are no reductions.
    wide_lines: list[str]
    #: The indices of the scalars among the parameters.
    scalar_indices: list[int]
    #: The function that computes the bounds. Both are empty if there are no slices.
    bounds_parameters: list[str]
    bounds_lines: list[str]


def print_kernel(kernel: Kernel) -> PrintedKernel:
    """Raise UnprintableError if `kernel` has an instruction that Triton code lacks."""
    printer = KernelPrinter(kernel, is_wide=False)
    lines = printer.print_body()
    wide_lines = KernelPrinter(kernel, True).print_body() if printer.reductions else []
    used_names = set(re.findall(r"\w+", "\n".join([*lines, *wide_lines])))
    bound_names = printer.list_bound_names(used_names)
    scalars = [s for s in kernel.scalars if printer.scalar_names[s] in used_names]
    constants = [*printer.sum_modes.values(), "ROWS", "BLOCK", "DTYPE", "INDEX"]
    groups = [
        printer.pointers,
        printer.strides,
        [*(printer.scalar_names[scalar] for scalar in scalars), *bound_names],
        ["sizes", "row_count", "split_count", "width"],
        [f"{name}: tl.constexpr" for name in constants],
    ]
    bounds = printer.bounds
    return PrintedKernel(
        list(filter(None, groups)),
        lines,
        wide_lines,
        [int(scalar.immediate) for scalar in scalars],
        [*bounds.operand_widths, *printer.scalar_names.values()] if bounds else [],
        [*bounds.lines, f"return [{', '.join(bound_names)}]"] if bounds else [],
    )


class KernelPrinter(ExpressionPrinter):
    """Prints one variant of a kernel.

    A program computes a tile of ROWS x BLOCK elements. With reductions, the tile covers
    whole rows, unless `is_wide`: then each level of reductions loops over the columns.
    With summed outputs, a program also loops over tiles of rows.
    """

    def __init__(
        self, kernel: Kernel, is_wide: bool, names: NameAllocator | None = None
    ) -> None:
        names = names or NameAllocator(_RESERVED_NAMES)
        hints = [input.value.name_hint for input in kernel.inputs]
        hints += [store.name for store in kernel.outputs]
        self.pointers = [names.allocate(f"{hint}_ptr") for hint in hints]
        self.strides = [names.allocate(f"{hint}_strides") for hint in hints]
        self.scalar_names = {s: names.allocate(s.name_hint) for s in kernel.scalars}
        self.sum_modes = {
            index: names.allocate(f"{store.name}_sum").upper()
            for index, store in enumerate(kernel.outputs)
            if store.is_summed
        }
        bounds = None
        if kernel.layout is Layout.SLICES:
            widths = [names.allocate(f"{hint}_width") for hint in hints]
            bounds = BoundsPrinter(kernel, names, widths, self.scalar_names)
        super().__init__(kernel, names, bounds)
        self.is_wide = is_wide
        self.reductions = [value for value in kernel.body if value.opcode in REDUCTIONS]
        for value in self.reductions:
            if value.opcode not in _REDUCTIONS:
                raise UnprintableError(f"there is no Triton code for {value.opcode}")
        #: The accumulator of each summed output.
        self.totals = {
            index: names.allocate(f"{kernel.outputs[index].name}_total")
            for index in self.sum_modes
        }

    def list_bound_names(self, used_names: set[str]) -> list[str]:
        if not self.bounds:
            return []
        candidates = [
            *self.bounds.operand_widths,
            *(name for names in self.bounds.bounds.values() for name in names),
            *self.bounds.widths.values(),
        ]
        return [name for name in dict.fromkeys(candidates) if name in used_names]

    def print_body(self) -> list[str]:
        self.print_scalars()
        if not self.reductions:
            self.lines.append(SPLIT_PROGRAM_ID)
        else:
            self.lines.append("partition = tl.program_id(0).to(INDEX)")
            if not self.is_wide:
                self.lines.append("columns = gl.select_columns(0, BLOCK, INDEX)")
        if not self.totals:
            self.lines.append(SELECT_ROWS.format(0, "partition * ROWS"))
            self.print_rows()
            return self.lines
        self.lines.append(SPLIT_PART)
        totals = {} if self.is_wide else self.totals
        for total in totals.values():
            self.lines.append(f"{total} = tl.zeros((ROWS, BLOCK), DTYPE)")
        header = "for start in tl.range(first_row, row_count, split_count * ROWS):"
        with self.enter_loop(header):
            self.lines.append(SELECT_ROWS.format("group", "start"))
            self.print_rows()
        for index, total in totals.items():
            arguments = self.print_partial_sum_arguments(index, total)
            self.lines.append(
                f"gl.store_partial_sum({arguments}, {self.sum_modes[index]})"
            )
        return self.lines

    def print_scalars(self) -> None:
        operands = {
            operand
            for value in self.kernel.body
            if not (self.bounds and value in self.bounds.bounds)
            for operand in value.operands
        }
        operands.update(
            value.operand_widths[0]
            for value in self.reductions
            if value.opcode is Opcode.MEAN
        )
        for scalar, name in self.scalar_names.items():
            if scalar in operands:
                self.variables[scalar, ()] = name
                self.lines.append(f"{name} = gl.constant({name}, DTYPE)")

    @contextmanager
    def enter_loop(self, header: str) -> Iterator[None]:
        lines, variables, names = self.lines, self.variables, self.names
        self.lines, self.variables = [], dict(variables)
        self.names = copy.deepcopy(names)
        yield
        lines += [header, *indent_lines(self.lines)]
        self.lines, self.variables, self.names = lines, variables, names

    @contextmanager
    def enter_column_loop(self) -> Iterator[None]:
        with self.enter_loop("for first_column in tl.range(0, width, BLOCK):"):
            self.lines.append("columns = gl.select_columns(first_column, BLOCK, INDEX)")
            yield

    def print_rows(self) -> None:
        """Print the statements that compute one tile of rows."""
        if self.is_wide:
            self.print_wide_rows()
            return
        self.print_reductions()
        for index in range(len(self.kernel.outputs)):
            self.print_store(index)

    def print_reductions(self) -> None:
        """Print the loads and the reductions of a tile that covers whole rows."""
        # A load that follows a reduction would wait for it, so all loads come first.
        for input in self.kernel.inputs:
            if not self.bounds or input.value.extent == Extent.ROW:
                self.print_value(input.value)
        for value in self.reductions:
            operand = self.print_number(value.operands[0]).text
            self.define_reduction(value, operand, self.print_reduction_mask(value))

    def print_wide_rows(self) -> None:
        kernel = self.kernel
        #: The number of reductions that must finish, one after another, before a value.
        levels: dict[Value, int] = {}
        for value in kernel.body:
            depth = max((levels[o] for o in value.tensor_operands), default=0)
            levels[value] = depth + (value.opcode in REDUCTIONS)
        for level in range(max(levels.values()) + 1):
            for value in kernel.body:
                if levels[value] == level and self.is_loop_invariant(value):
                    text = self.print_value(value).text
                    if not text.isidentifier():
                        self.define((value, ()), value.name_hint, text)
            if reductions := [v for v in self.reductions if levels[v] == level + 1]:
                self.print_reduction_loop(reductions)
        tile_outputs = []
        for index, store in enumerate(kernel.outputs):
            if store.value.extent == Extent.ROW and not store.is_summed:
                self.print_store(index)
            else:
                tile_outputs.append(index)
        if tile_outputs:
            with self.enter_column_loop():
                for index in tile_outputs:
                    self.print_store(index)
        if self.totals:
            self.lines.append(
                "tl.debug_barrier()  # The next row reads the partial sums."
            )

    def is_loop_invariant(self, value: Value) -> bool:
        """Return whether `value` has one value per row, and a column loop reads it."""
        return value.extent != Extent.COLUMNS and any(
            value in user.operands and user.extent == Extent.COLUMNS
            for user in self.kernel.body
        )

    def print_reduction_loop(self, reductions: list[Value]) -> None:
        accumulators = {
            value: self.names.allocate(f"running_{value.opcode}")
            for value in reductions
        }
        for value, name in accumulators.items():
            identity = _REDUCTIONS[value.opcode].identity
            self.lines.append(f"{name} = tl.full((ROWS, BLOCK), {identity}, DTYPE)")
        with self.enter_column_loop():
            for value, name in accumulators.items():
                reduction = _REDUCTIONS[value.opcode]
                operand = self.print_number(value.operands[0]).text
                mask = self.print_reduction_mask(value)
                terms = f"tl.where({mask}, {operand}, {reduction.identity})"
                self.lines.append(reduction.update.format(name, terms))
        for value, name in accumulators.items():
            self.define_reduction(value, name, "row_mask")

    def define_reduction(self, value: Value, operand: str, mask: str) -> None:
        text = f"{_REDUCTIONS[value.opcode].function}({operand}, {mask})"
        if value.opcode is Opcode.MEAN:
            text += (
                f" / {self.print_number(value.operand_widths[0]).parenthesize(ATOM)}"
            )
        self.define((value, ()), value.name_hint, text)

    def print_reduction_mask(self, value: Value) -> str:
        return self.print_tile_mask(
            self.bounds.widths[value] if self.bounds else "width"
        )

    def print_tile_mask(self, width: str, shift: Shift = ()) -> str:
        """Return the mask of the elements whose shifted column is in [0, `width`)."""
        columns = self.print_columns(shift)
        condition = (
            f"gl.mask_range({columns}, {width})" if shift else f"(columns < {width})"
        )
        hint = width.replace("width", "mask") if "width" in width else "mask"
        return self.define((f"< {width}", shift), hint, f"row_mask & {condition}")

    def get_rows(self, operand: int) -> str:
        """Return the variable of the indices at which an input or output is accessed."""
        return "rows"

    def print_access(
        self, operand: int, extent: Extent, width: str = "width", shift: Shift = ()
    ) -> str:
        """Return the arguments that locate a tile of an input or output."""
        columns, mask = "None", "row_mask"
        if extent != Extent.ROW:
            columns, mask = self.print_columns(shift), self.print_tile_mask(
                width, shift
            )
        tensor = f"{self.pointers[operand]}, {self.strides[operand]}"
        return f"{tensor}, {self.get_rows(operand)}, {columns}, {mask}"

    @override
    def print_load(self, value: Value, shift: Shift) -> str:
        index = int(value.immediate)
        width = self.bounds.operand_widths[index] if self.bounds else "width"
        function = "gl.load_exact" if value in self.exact_inputs else "gl.load"
        dtype = "tl.int1" if value in self.mask_inputs else "DTYPE"
        return f"{function}({self.print_access(index, value.extent, width, shift)}, {dtype})"

    def get_output_width(self, index: int) -> str:
        if self.kernel.outputs[index].value.extent == Extent.ROW:
            return "1"
        return self.bounds.get_output_width(index) if self.bounds else "width"

    def print_partial_sum_arguments(
        self, index: int, terms: str, partition: str = "partition"
    ) -> str:
        pointer = self.pointers[len(self.kernel.inputs) + index]
        return (
            f"{pointer}, {partition}, columns, {self.get_output_width(index)}, {terms}"
        )

    def print_output(self, index: int) -> str:
        """Return the variable that holds the values of an output."""
        store = self.kernel.outputs[index]
        text = self.print_number(store.value).text
        key = f"output {index}", ()
        return text if text.isidentifier() else self.define(key, store.name, text)

    def print_store(self, index: int) -> None:
        store, values = self.kernel.outputs[index], self.print_output(index)
        operand, width = len(self.kernel.inputs) + index, self.get_output_width(index)
        if index not in self.sum_modes:
            access = self.print_access(operand, store.value.extent, width)
            self.lines.append(f"gl.store({access}, {values})")
            return
        access = self.print_access(operand, Extent.COLUMNS, width)
        mode = self.sum_modes[index]
        self.print_row_sum(index, f"gl.store_gradient({access}, {values}, {mode})")

    def print_row_sum(self, index: int, terms: str) -> None:
        """Print the statements that add `terms` to the sum of an output across rows."""
        total, mode = self.totals[index], self.sum_modes[index]
        self.lines.append(f"{total} {'=' if self.is_wide else '+='} {terms}")
        if self.is_wide:
            arguments = self.print_partial_sum_arguments(index, total)
            self.lines.append(
                f"gl.add_partial_sum({arguments}, start - first_row, {mode})"
            )
