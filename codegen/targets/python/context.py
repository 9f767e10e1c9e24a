"""The context of an op for the Python templates."""

from gradsmith.codegen.formula.ir.function import Body
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.lowering.batching import select_batching_mode
from gradsmith.codegen.formula.lowering.sharding import (
    Sharding,
    derive_sharding,
    is_random,
)
from gradsmith.codegen.spec import types
from gradsmith.codegen.targets.context import OpContext, PrintedFunction
from gradsmith.codegen.targets.python.printer import (
    PythonPrinter,
    format_annotation,
    format_literal,
)

_ATTRIBUTE_GETTERS = {
    types.SCALAR: "scalar",
    types.make_list(types.SCALAR): "scalars",
    types.INTS: "integers",
}


class PythonOpContext(OpContext):
    def create_printer(self, body: Body, bind: str | None = None) -> PythonPrinter:
        return PythonPrinter(body, self, bind)

    def print_function(self, body: Body) -> PrintedFunction:
        printer = self.create_printer(body)
        pairs = zip(printer.parameters, self.parameters, strict=True)
        return PrintedFunction(
            [f"{name}: {format_annotation(node.type)}" for name, node in pairs],
            format_annotation(self.op.signature.result_type),
            printer.print_body(),
        )

    @property
    def function_name(self) -> str:
        return PythonPrinter.get_helper_name(self.op)

    def select_getter(self, read: Node) -> str:
        """Return the maker method that reads `read`.

        An external op bypasses the dispatcher, so its maker converts tensors to
        numbers.
        """
        getter = _ATTRIBUTE_GETTERS.get(read.type.required)
        return getter if getter and self.op.is_external else str(read.attr[0])

    def print_method(self, body: Body, bind: str = "bind") -> list[str]:
        printer = self.create_printer(body, bind)
        reads = [
            f"{name} = self.{self.select_getter(node)}({node.attr[1]!r})"
            for name, node in printer.reads
        ]
        return [*reads, *printer.print_body()] or ["pass"]

    @property
    def batching(self) -> str:
        return select_batching_mode(self.lowered)

    @property
    def sharding(self) -> Sharding | None:
        return derive_sharding(self.lowered)

    @property
    def is_random(self) -> bool:
        return is_random(self.lowered)

    @property
    def public_parameters(self) -> list[str]:
        return self.format_parameters(
            lambda argument: f"{argument.name}: {format_annotation(argument.type)}",
            lambda argument: f" = {format_literal(argument.default, argument.type)}",
        )

    @property
    def public_arguments(self) -> list[str]:
        arguments = []
        for argument in self.op.signature.inputs:
            value = name = argument.name
            if getter := _ATTRIBUTE_GETTERS.get(argument.type.required):
                value = f"_attributes.{getter}({name}, {name!r})"
            arguments.append(f"{name}={value}" if argument.keyword_only else value)
        return arguments

    @property
    def public_output_indices(self) -> list[int]:
        hidden = self.op.intermediates
        return [index for index, name in enumerate(self.outputs) if name not in hidden]

    @property
    def public_result(self) -> str:
        output_types = [
            self.op.signature.outputs[index].type
            for index in self.public_output_indices
        ]
        return format_annotation(
            (
                output_types[0]
                if len(output_types) == 1
                else types.make_tuple(*output_types)
            ),
            "list",
        )
