"""Prints a `LOOP` node as a `for` statement, in the syntax of either target."""

from collections.abc import Iterator
from typing import ClassVar

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.loops import Loop
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.schedule.loop_passes import is_gradient_sum
from gradsmith.codegen.spec.types import Type
from gradsmith.codegen.targets.printer import (
    Printer,
    indent_lines,
    iter_referenced_nodes,
)


class LoopPrinter:
    """Prints one loop. A subclass gives the format strings of its language."""

    #: The statement that assigns `{value}` to the existing variable `{name}`.
    ASSIGNMENT: ClassVar[str]
    APPEND: ClassVar[str]
    REVERSE: ClassVar[str]
    #: The expression that adds `{value}` to the gradient sum `{name}`.
    ACCUMULATION: ClassVar[str]
    #: The headers over `{name}` in `range({count})`, ascending and descending.
    HEADERS: ClassVar[tuple[str, str]]
    #: The lines that end the loop.
    FOOTER: ClassVar[tuple[str, ...]] = ()

    def __init__(self, printer: Printer, node: Node) -> None:
        self.printer, self.node, self.loop = printer, node, Loop.from_node(node)
        self.items = [
            builder.make_item(node, index)
            for index in range(len(node.type.element_types))
        ]
        hinted_nodes = [*self.loop.states, *self.items[len(self.loop.states) :]]
        #: The variable of each state, and then that of each output list.
        self.result_names = [
            printer.names.allocate(printer.get_name_hint(hinted_node))
            for hinted_node in hinted_nodes
        ]
        self.deferred_assignments: list[str] = []

    def print_declaration(self, name: str, value_type: Type, value: str | None) -> str:
        """Return the statement that creates a variable. None is the empty list."""
        raise NotImplementedError

    def print_loop(self) -> Iterator[str]:
        printer, loop = self.printer, self.loop
        state_count = len(loop.states)
        initial_values = [*map(printer.print_node, loop.initial_values)]
        for index, name in enumerate(self.result_names):
            value = initial_values[index] if index < state_count else None
            yield self.print_declaration(name, self.items[index].type, value)
        count = printer.print_node(loop.count)
        outer_variables = dict(printer.variables)
        for node in walk(
            iter_referenced_nodes(printer.block.bodies[self.node].statements)
        ):
            if node.kind is OpKind.NEEDS and node not in printer.variables:
                value = printer.print_node(node)
                yield self.print_declaration(
                    printer.declare_variable(node), node.type, value
                )
        state_names = dict(zip(loop.states, self.result_names, strict=False))
        outer_callback = printer.print_step_result
        printer.print_step_result = self.print_step_result
        with printer.enter_loop(self.node, state_names) as (index_name, *_):
            yield self.HEADERS[loop.is_reversed].format(name=index_name, count=count)
            yield from indent_lines(printer.print_body())
            yield from indent_lines(self.deferred_assignments)
            yield from self.FOOTER
        printer.print_step_result, printer.variables = outer_callback, outer_variables
        if loop.is_reversed:
            for name in self.result_names[state_count:]:
                yield self.REVERSE.format(name=name)

    def print_step_result(self, index: int, node: Node) -> Iterator[str]:
        """Append to an output, or update a state once no later result reads it."""
        printer, loop, name = self.printer, self.loop, self.result_names[index]
        if index >= len(loop.states):
            yield self.APPEND.format(name=name, value=printer.print_node(node))
            return
        if is_gradient_sum(loop, index) and node not in printer.variables:
            term = printer.print_node(node.args[1])
            value = self.ACCUMULATION.format(name=name, value=term)
        else:
            value = printer.print_node(node)
        later_values = loop.next_values[index + 1 :]
        if not any(loop.states[index] in v.free_variables for v in later_values):
            yield self.ASSIGNMENT.format(name=name, value=value)
            return
        if not value.isidentifier() or value in self.result_names:
            temporary = printer.names.allocate(f"next_{name}")
            yield self.print_declaration(temporary, node.type, value)
            value = temporary
        self.deferred_assignments.append(self.ASSIGNMENT.format(name=name, value=value))
