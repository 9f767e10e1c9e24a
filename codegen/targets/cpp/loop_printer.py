"""The C++ syntax of a loop."""

from collections.abc import Callable
from typing import override

from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.spec.types import Type
from gradsmith.codegen.targets.loop_printer import LoopPrinter
from gradsmith.codegen.targets.printer import Printer


class CppLoopPrinter(LoopPrinter):
    FOOTER = ("}",)
    ASSIGNMENT = "{name} = {value};"
    APPEND = "{name}.push_back({value});"
    REVERSE = "{name} = rt::reversed({name});"
    ACCUMULATION = "rt::accumulate_in_place({name}, {value})"
    HEADERS = (
        "for ([[maybe_unused]] const Int& {name} : rt::range(0, {count}, 1)) {{",
        "for ([[maybe_unused]] const Int& {name} : rt::reversed(rt::range(0, {count}, 1))) {{",
    )

    def __init__(
        self, printer: Printer, node: Node, format_type: Callable[[Type], str]
    ) -> None:
        super().__init__(printer, node)
        self.format_type = format_type

    @override
    def print_declaration(self, name: str, value_type: Type, value: str | None) -> str:
        return f"{self.format_type(value_type)} {name}{f' = {value}' if value else ''};"

    def print_lambda_call(self) -> str:
        """Return an expression that runs the loop and gives the tuple of its results."""
        body = "\n".join(self.print_loop())
        results = ", ".join(f"std::move({name})" for name in self.result_names)
        result_type = self.format_type(self.node.type)
        return f"[&] {{\n{body}\nreturn {result_type}({results});\n}}()"
