"""The context of an op for the C++ templates."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from gradsmith.codegen.formula.ir.function import Body
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.kernel.cpu_schedule import schedule_kernel
from gradsmith.codegen.kernel.ir import Kernel
from gradsmith.codegen.spec.model import Op
from gradsmith.codegen.targets.context import OpContext, PrintedFunction
from gradsmith.codegen.targets.cpp.kernel_printer import KernelPrinter
from gradsmith.codegen.targets.cpp.launch_printer import print_launch
from gradsmith.codegen.targets.cpp.loop_launch_printer import print_loop_launch
from gradsmith.codegen.targets.cpp.printer import (
    CppPrinter,
    format_string,
    format_type,
    get_aten_header,
)


class PrintedKernel(NamedTuple):
    """A row function, and the name of the `fusion::Program` constant that refers to it."""

    name: str
    program_name: str
    layout: str
    lines: list[str]


def format_namespace(namespace: str) -> str:
    return f"{namespace}_" if namespace in CppPrinter.RESERVED else namespace


def _iter_kernels(body: Body) -> Iterator[Kernel]:
    for node in body.nodes:
        if node.kind is OpKind.LAUNCH:
            yield node.attr
        elif node.kind is OpKind.LOOP_LAUNCH:
            yield from (loop.step for loop in node.attr.loops)


class CppOpContext(OpContext):
    def print_function(self, body: Body) -> PrintedFunction:
        printer = CppPrinter(body, self, self.print_launch)
        pairs = zip(printer.parameters, self.parameters, strict=True)
        return PrintedFunction(
            [f"const {format_type(node.type)}& {name}" for name, node in pairs],
            format_type(self.op.signature.result_type),
            printer.print_body(),
        )

    def print_method(self, body: Body, bind: str = "bind") -> list[str]:
        printer = CppPrinter(body, self, self.print_launch, bind)
        reads = [
            f"const auto {name} = {role}<{format_type(node.type)}>({format_string(read_name)});"
            for name, node in printer.reads
            for role, read_name in [node.attr]
        ]
        return [*reads, *printer.print_body()]

    @cached_property
    def kernels(self) -> dict[Kernel, PrintedKernel]:
        """The printed form of each kernel. Kernels with equal code share a function."""
        distinct: dict[tuple[str, ...], PrintedKernel] = {}
        printed_kernels = {}
        for phase, body in self.fused_bodies.items():
            for kernel in _iter_kernels(body):
                lines = list(KernelPrinter(schedule_kernel(kernel)).print_statements())
                layout = kernel.layout.name.capitalize()
                count = sum(other.name.startswith(phase) for other in distinct.values())
                suffix = str(count + 1) if count else ""
                printed = PrintedKernel(
                    f"{phase}_row{suffix}",
                    f"k{phase.title()}{suffix}",
                    layout,
                    lines,
                )
                printed_kernels[kernel] = distinct.setdefault((layout, *lines), printed)
        return printed_kernels

    @property
    def distinct_kernels(self) -> list[PrintedKernel]:
        return list(
            {printed.name: printed for printed in self.kernels.values()}.values()
        )

    @property
    def fused_bodies(self) -> dict[str, Body]:
        fusions = self.lowered.fusions.items()
        return {phase: fusion.body for phase, fusion in fusions if fusion.body}

    def print_launch(self, printer: CppPrinter, launch: Node) -> str:
        if launch.kind is OpKind.LOOP_LAUNCH:
            return print_loop_launch(
                printer, launch, lambda step: self.kernels[step].program_name
            )
        return print_launch(printer, launch, self.kernels[launch.attr].program_name)

    @property
    def function_name(self) -> str:
        return CppPrinter.get_helper_name(self.op)

    @property
    def called_ops(self) -> list[Op]:
        """The ops that the C++ calls. It omits the composites of PyTorch's own ops."""
        bodies = [*self.lowered.bodies, *self.fused_bodies.values()]
        if self.rule and not (self.op.defines_operator or self.op.is_helper):
            bodies = self.rule.bodies
        return [op for body in bodies for op in body.called_ops]

    @property
    def includes(self) -> list[str]:
        headers = {get_aten_header(op) for op in self.called_ops if op.describes_kernel}
        nodes = (node for body in self.fused_bodies.values() for node in body.nodes)
        if any(node.kind in (OpKind.LOOP_LAUNCH, OpKind.FIRST_STEP) for node in nodes):
            headers.add("gradsmith/fusion/loop.h")
        return sorted(headers)
