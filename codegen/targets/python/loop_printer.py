"""The Python syntax of a loop."""

from typing import override

from gradsmith.codegen.spec.types import Type
from gradsmith.codegen.targets.loop_printer import LoopPrinter


class PythonLoopPrinter(LoopPrinter):
    ASSIGNMENT = "{name} = {value}"
    APPEND = "{name}.append({value})"
    REVERSE = "{name}.reverse()"
    ACCUMULATION = "rt.accumulate_in_place({name}, {value})"
    HEADERS = ("for {name} in range({count}):", "for {name} in range({count})[::-1]:")

    @override
    def print_declaration(self, name: str, value_type: Type, value: str | None) -> str:
        return f"{name} = {value or '[]'}"
