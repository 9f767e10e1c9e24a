"""Prints the launch of a loop kernel as a C++ call."""

from collections.abc import Callable
from itertools import islice

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.kernel.ir import Kernel, KernelInput
from gradsmith.codegen.kernel.loop_ir import Binding, LoopKernel, Role
from gradsmith.codegen.targets.cpp.launch_printer import (
    print_braced_list,
    print_flags,
    print_preconditions,
)
from gradsmith.codegen.targets.cpp.printer import CppPrinter


def print_loop_launch(
    printer: CppPrinter, launch: Node, get_program_name: Callable[[Kernel], str]
) -> str:
    """Return the call of `fusion::launch_loop` for the `LOOP_LAUNCH` node `launch`."""
    kernel: LoopKernel = launch.attr
    count, *groups = launch.args
    inputs, scalars, outputs = (iter(group.args) for group in groups[:3])
    loops = []
    for loop in kernel.loops:
        input_arguments = [
            _print_input(printer, binding, input, next(inputs))
            for binding, input in zip(
                loop.input_bindings, loop.step.inputs, strict=True
            )
        ]
        fields = [
            get_program_name(loop.step),
            f"/*is_reversed=*/{str(loop.is_reversed).lower()}",
            print_braced_list(input_arguments),
            print_braced_list(
                map(printer.print_node, islice(scalars, len(loop.step.scalars)))
            ),
            *["/*declines_on_nan=*/true"] * loop.declines_on_nan,
        ]
        loops.append("fusion::Loop" + print_braced_list(fields))
    output_arguments = [
        print_braced_list(
            [
                _print_role(role),
                print_flags(store.value, store.is_summed),
                *map(printer.print_node, output.args),
            ]
        )
        for role, store, output in zip(
            kernel.output_roles, kernel.step.outputs, outputs, strict=True
        )
    ]
    arguments = [
        printer.print_node(count),
        print_braced_list(loops),
        print_braced_list(output_arguments),
        *print_preconditions(printer, *(group.args for group in groups[3:])),
    ]
    return f"fusion::launch_loop({', '.join(arguments)})"


def _print_role(role: Role) -> str:
    return f"fusion::Role::k{role.name.capitalize()}"


def _print_input(
    printer: CppPrinter, binding: Binding, input: KernelInput, operands: Node
) -> str:
    tensor, *sequence = operands.args
    fields = [
        _print_role(binding.role),
        print_flags(input.value, input.is_gradient, input.type),
        "{}" if builder.is_none_const(tensor) else printer.print_node(tensor),
    ]
    if sequence:
        fields += map(printer.print_node, sequence)
    elif binding.role is not Role.INVARIANT:
        fields.append(f"/*state_index=*/{binding.state_index}")
    return print_braced_list(fields)
