"""Prints a scheduled kernel as the statements of a C++ row function."""

import copy
from collections.abc import Collection, Iterator, Mapping

from gradsmith.codegen.kernel.cpu_schedule import (
    Loop,
    Predicate,
    Schedule,
    make_predicate,
)
from gradsmith.codegen.kernel.ir import (
    REDUCTIONS,
    SLICING,
    Extent,
    Layout,
    Opcode,
    Value,
)
from gradsmith.codegen.targets.cpp.expression_printer import ExpressionPrinter
from gradsmith.codegen.targets.cpp.printer import CppPrinter, format_number
from gradsmith.codegen.targets.printer import NameAllocator

_ACCUMULATOR_TYPES = {
    Opcode.SUM: "Sum",
    Opcode.MEAN: "Sum",
    Opcode.AMAX: "Largest",
    Opcode.AMIN: "Smallest",
}
#: A longer expression is assigned to a variable, for readability.
_MAX_EXPRESSION_LENGTH = 90
_ROW_WIDTH = "row.width()"


class KernelPrinter(ExpressionPrinter):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.inlines_functions)
        self.schedule, self.kernel = schedule, schedule.kernel
        self.names = NameAllocator({*CppPrinter.RESERVED, "state"})
        #: The `Span` variable of each value that is in memory.
        self.spans: dict[Value, str] = {}
        self.accumulators: dict[Value, str] = {}

    def print_statements(self) -> Iterator[str]:
        for scalar in self.schedule.scalar_operands:
            yield self.define_vector(scalar, f"row.number({scalar.immediate})")
        for flag in self.schedule.flags:
            name = self.variables[flag] = self.names.allocate(flag.name_hint)
            yield f"const bool {name} = row.count({flag.immediate});"
        for stage in self.schedule.stages:
            yield from map(self.print_hoisted_value, stage.values)
            for loop in stage.loops.values():
                yield from self.print_loop(loop)
        for index, store in enumerate(self.kernel.outputs):
            if store.value.extent == Extent.ROW:
                line = f"row.set_value({index}, {self.print_number(store.value).text});"
                yield from _print_if(make_predicate(self.kernel, [index]), [line])

    def print_hoisted_value(self, value: Value) -> str:
        if value.opcode is Opcode.LOAD and value.extent == Extent.COLUMNS:
            return self.define_span(value, f"row.input({value.immediate})")
        if value.opcode is Opcode.LOAD:
            return self.define_vector(value, f"row.value({value.immediate})")
        if value.opcode in SLICING:
            text = self.print_slicing(value)
            outputs = self.kernel.dependent_outputs[value]
            if predicate := make_predicate(self.kernel, outputs):
                text = f"{_print_predicate(predicate)} ? {text} : fusion::Span<T>()"
            return self.define_span(value, text)
        if value.opcode in REDUCTIONS:
            text = f"{self.accumulators[value]}.result()"
            if value.opcode is Opcode.MEAN:
                text += f" / Lanes({_print_integer(value.operand_widths[0])})"
            return self.define_vector(value, text)
        return self.define_vector(value, self.print_expression(value).text)

    def print_slicing(self, value: Value) -> str:
        arguments = []
        for index, operand in enumerate(value.operands):
            if operand.is_scalar:
                arguments.append(_print_integer(operand))
            elif operand in self.spans:
                arguments.append(self.spans[operand])
            else:
                width = _print_integer(value.operand_widths[index])
                arguments.append(
                    f"row.fill({self.print_number(operand).text}, {width})"
                )
        if value.opcode is not Opcode.SLICE_SCATTER:
            return f"row.{value.opcode}({', '.join(arguments)})"
        if value.operands[0] in self.spans:
            # `overwrite` mutates its argument, so copy a span that may have other users.
            arguments[0] = f"row.cat({arguments[0]})"
        return f"row.overwrite({', '.join(arguments)})"

    def print_loop(self, loop: Loop) -> Iterator[str]:
        destinations: dict[int | Value, str] = {}
        for index in loop.outputs:
            name = self.names.allocate(f"{self.kernel.outputs[index].name}_row")
            destinations[index] = name
            yield f"const auto {name} = row.output({index});"
        width = self.print_loop_width(loop, destinations.values())
        for value in loop.reductions:
            name = self.names.allocate(f"running_{value.name_hint}")
            destinations[value] = self.accumulators[value] = name
            yield f"fusion::{_ACCUMULATOR_TYPES[value.opcode]}<T> {name};"
        memos = {}
        for value, source in loop.memoized_values.items():
            memos[value] = self.names.allocate(f"{value.name_hint}_memo")
            yield f"const auto {memos[value]} = row.memo({self.spans[source]});"
        for value in loop.materialized_values:
            name = destinations[value] = self.names.allocate(f"{value.name_hint}_row")
            size = width
            if loop.predicate and width.startswith("row.common_width"):
                # Where the loop is skipped, its spans need not have a common width.
                size = f"{_print_predicate(loop.predicate)} ? {width} : 0"
            yield f"const auto {name} = row.scratch({size});"
            width = width if width == _ROW_WIDTH else f"{name}.width"
        outer_scope = self.variables, self.names
        self.variables, self.names = dict(self.variables), copy.deepcopy(self.names)
        header = f"for (const auto at : row.columns({width})) {{"
        body = self.print_loop_body(loop, destinations, memos)
        yield from _print_if(loop.predicate, [header, *body, "}"])
        self.variables, self.names = outer_scope
        self.spans |= {value: destinations[value] for value in loop.materialized_values}

    def print_loop_width(self, loop: Loop, output_spans: Collection[str]) -> str:
        if self.kernel.layout is not Layout.SLICES:
            return _ROW_WIDTH
        spans = [*output_spans, *(self.spans[value] for value in loop.loaded_values)]
        if not spans:
            return _print_integer(loop.reductions[0].operand_widths[0])
        widths = ", ".join(f"{span}.width" for span in spans)
        return f"row.common_width({widths})" if spans[1:] else widths

    def print_loop_body(
        self,
        loop: Loop,
        destinations: Mapping[int | Value, str],
        memos: Mapping[Value, str],
    ) -> Iterator[str]:
        for block in loop.blocks:
            lines = []
            for value in block.values:
                if value in self.variables:
                    continue
                if value in self.spans:
                    lines.append(self.define_vector(value, f"{self.spans[value]}[at]"))
                    continue
                text = self.print_expression(value).text
                if value in memos:
                    text = f"{memos[value]}(at, [&] {{ return {text}; }})"
                    lines.append(self.define_vector(value, text))
                elif value in loop.shared_values or len(text) > _MAX_EXPRESSION_LENGTH:
                    lines.append(self.define_vector(value, text))
            for write in block.writes:
                method = "add" if write.destination in loop.reductions else "store"
                if (
                    write.destination is write.value
                ):  # A buffer holds masks unconverted.
                    code = self.print_expression(write.value)
                else:
                    code = self.print_number(write.value)
                name = destinations[write.destination]
                lines.append(f"{name}.{method}(at, {code.text});")
            yield from _print_if(block.predicate, lines)

    def define_vector(self, value: Value, initializer: str) -> str:
        self.variables[value] = self.names.allocate(value.name_hint)
        return f"const Lanes {self.variables[value]} = {initializer};"

    def define_span(self, value: Value, initializer: str) -> str:
        self.spans[value] = self.names.allocate(f"{value.name_hint}_row")
        return f"const auto {self.spans[value]} = {initializer};"


def _print_integer(scalar: Value) -> str:
    if scalar.opcode is Opcode.LITERAL:
        return format_number(scalar.immediate)
    return f"row.count({scalar.immediate})"


def _print_predicate(predicate: Predicate) -> str:
    return " || ".join(f"row.wants({index})" for index in predicate)


def _print_if(predicate: Predicate, lines: list[str]) -> list[str]:
    if not predicate:
        return lines
    return [f"if ({_print_predicate(predicate)}) {{", *lines, "}"]
