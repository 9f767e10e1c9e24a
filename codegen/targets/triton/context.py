"""The context of an op for the Triton templates."""

import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple, override

from gradsmith.codegen.formula.ir.function import Body, LoweredOp
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.kernel.ir import Kernel
from gradsmith.codegen.kernel.loop_ir import LoopKernel
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.targets.python.context import PythonOpContext
from gradsmith.codegen.targets.python.printer import PythonPrinter
from gradsmith.codegen.targets.triton import launch_printer
from gradsmith.codegen.targets.triton.expression_printer import UnprintableError
from gradsmith.codegen.targets.triton.kernel_printer import PrintedKernel, print_kernel
from gradsmith.codegen.targets.triton.loop_printer import print_loop_kernel

_PARAMETER_LINE_LENGTH = 84


class Program(NamedTuple):
    """The Triton functions of one kernel, and the `gpu.Program` constant for them."""

    name: str
    function_name: str
    printed: PrintedKernel
    layout: str
    class_name: str
    #: The keyword arguments of `class_name`, other than the generated functions.
    options: dict[str, str]

    @property
    def parameter_lines(self) -> list[str]:
        return [
            line.replace("\0", " ")
            for group in self.printed.parameter_groups
            for line in textwrap.wrap(
                " ".join(name.replace(" ", "\0") + "," for name in group),
                _PARAMETER_LINE_LENGTH,
                break_long_words=False,
            )
        ]


class TritonOpContext(PythonOpContext):
    def __init__(
        self, lowered_op: LoweredOp, catalog: Catalog, class_prefix: str
    ) -> None:
        super().__init__(lowered_op, catalog, class_prefix)
        #: The fused bodies that Triton code expresses, by phase.
        self.fused_bodies: dict[str, Body] = {}
        #: For each other fused body, the reason why it runs as its composite.
        self.unprintable_phases: dict[str, str] = {}
        self.programs: list[Program] = []
        self.program_names: dict[Any, str] = {}
        for phase, fusion in lowered_op.fusions.items():
            try:
                if fusion.body:
                    self.add_body(phase, fusion.body)
            except UnprintableError as error:
                self.unprintable_phases[phase] = str(error)

    def add_body(self, phase: str, body: Body) -> None:
        printers: dict[OpKind, Callable[[Any], PrintedKernel]] = {
            OpKind.LAUNCH: print_kernel,
            OpKind.LOOP_LAUNCH: print_loop_kernel,
        }
        printed_kernels = {
            node.attr: printers[node.kind](node.attr)
            for node in body.nodes
            if node.kind in printers
        }
        for kernel, printed in printed_kernels.items():
            self.program_names[kernel] = self.add_program(phase, kernel, printed).name
        self.fused_bodies[phase] = body

    def add_program(
        self, phase: str, kernel: Kernel | LoopKernel, printed: PrintedKernel
    ) -> Program:
        """Return the program of `kernel`. Kernels with equal code share one."""
        count = sum(other.name.startswith(phase.upper()) for other in self.programs)
        name = f"{phase}_{count + 1}" if count else phase
        if isinstance(kernel, LoopKernel):
            class_name, options = "LoopProgram", launch_printer.print_loop_options(
                kernel
            )
        else:
            class_name, options = "Program", launch_printer.print_program_options(
                kernel
            )
            if len(printed.scalar_indices) < len(kernel.scalars):
                options["scalars"] = str(printed.scalar_indices)
        function_name = f"{self.op.name}_{name}_kernel"
        layout = kernel.layout.name
        program = Program(
            name.upper(), function_name, printed, layout, class_name, options
        )
        for other in self.programs:
            if other[2:] == program[2:]:
                return other
        self.programs.append(program)
        return program

    @override
    def create_printer(self, body: Body, bind: str | None = None) -> PythonPrinter:
        return launch_printer.LaunchPrinter(body, self, bind, self.program_names)

    @property
    def replayable_phases(self) -> tuple[str, ...]:
        """The phases that read and write tensor data only in their launches."""
        return tuple(
            phase
            for phase, body in self.fused_bodies.items()
            if all(
                node.is_call_to(*launch_printer.VIEW_OPS)
                for node in body.nodes
                if node.kind in (OpKind.CALL, OpKind.LOOP_LAUNCH)
            )
        )

    @property
    def draws_random_numbers(self) -> bool:
        forward = self.fused_bodies.get("forward")
        return (
            any("random" in op.traits for op in forward.called_ops)
            if forward
            else False
        )
