"""Prints the launch of a kernel as a C++ call."""

from collections.abc import Iterable, Sequence

from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.kernel.ir import Extent, InputType, Kernel, Value
from gradsmith.codegen.targets.cpp.printer import CppPrinter

_TYPE_FLAGS = {InputType.MASK: ["Mask"], InputType.ANY: ["AnyNumbers"]}


def print_launch(printer: CppPrinter, launch: Node, program_name: str) -> str:
    """Return the call of `fusion::launch` for the `LAUNCH` node `launch`."""
    kernel: Kernel = launch.attr
    tensors, scalars, outputs, widths, dtypes, conditions = (
        group.args for group in launch.args
    )
    has_sum = any(store.is_summed for store in kernel.outputs)
    input_arguments = []
    for tensor, input in zip(tensors, kernel.inputs, strict=True):
        flags = print_flags(input.value, input.is_gradient and has_sum, input.type)
        input_arguments.append(print_braced_list([printer.print_node(tensor), flags]))
    output_arguments = []
    for index, (store, output) in enumerate(zip(kernel.outputs, outputs, strict=True)):
        shape, dtype, is_requested = map(printer.print_node, output.args)
        fields = [
            shape,
            dtype,
            print_flags(store.value, store.is_summed),
            is_requested,
        ]
        if (duplicate_index := kernel.find_duplicate_output(index)) is not None:
            fields.append(str(duplicate_index))
        output_arguments.append(print_braced_list(fields))
    arguments = [
        program_name,
        print_braced_list(input_arguments),
        print_braced_list(map(printer.print_node, scalars)),
        print_braced_list(output_arguments),
        *print_preconditions(printer, widths, dtypes, conditions),
    ]
    return f"fusion::launch({', '.join(arguments)})"


def print_preconditions(
    printer: CppPrinter,
    widths: Sequence[Node],
    dtypes: Sequence[Node],
    conditions: Sequence[Node],
) -> list[str]:
    """Return the `fusion::Preconditions` argument of a launch, unless it is empty."""
    if not (widths or dtypes or conditions):
        return []
    preconditions = [
        "Ints" + print_braced_list(map(printer.print_node, widths)),
        print_braced_list(map(printer.print_node, dtypes)),
    ]
    if conditions:
        preconditions.append(print_braced_list(map(printer.print_node, conditions)))
    return [print_braced_list(preconditions)]


def print_flags(
    value: Value, is_gradient: bool, input_type: InputType = InputType.FLOAT
) -> str:
    flags = [
        *_TYPE_FLAGS.get(input_type, []),
        *["PerRow"] * (value.extent == Extent.ROW),
        *["Gradient"] * is_gradient,
    ]
    return " | ".join(f"fusion::k{flag}" for flag in flags or ["Floats"])


def print_braced_list(elements: Iterable[str]) -> str:
    return "{" + ", ".join(elements) + "}"
