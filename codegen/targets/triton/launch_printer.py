"""Prints a fused body as Python, with a call of `gpu.Program.launch` for each launch."""

from collections.abc import Mapping, Sequence
from typing import Any, override

from gradsmith.codegen.formula.ir.function import Body
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.kernel.ir import (
    DECLINE_MESSAGE,
    REDUCTIONS,
    Extent,
    InputType,
    Kernel,
    Value,
)
from gradsmith.codegen.kernel.loop_ir import LoopKernel
from gradsmith.codegen.targets.context import OpContext
from gradsmith.codegen.targets.printer import Code
from gradsmith.codegen.targets.python.printer import PythonPrinter

#: The ops whose result has a layout that depends only on the layout of their operand.
VIEW_OPS = ("unsqueeze", "squeeze", "select", "reshape", "view", "expand", "detach")
_TYPE_FLAGS = {InputType.MASK: ["MASK"], InputType.ANY: ["ANY_NUMBERS"]}


class LaunchPrinter(PythonPrinter):
    RESERVED = PythonPrinter.RESERVED | {"gpu", "gl", "tl", "triton"}
    FORMATS = {
        **PythonPrinter.FORMATS,
        OpKind.RESULT_DTYPE: "rt.result_dtype({all})",
        OpKind.FIRST_STEP: "gpu.get_first_step({all})",
    }

    def __init__(
        self,
        body: Body,
        context: OpContext,
        bind: str | None,
        program_names: Mapping[Any, str],
    ) -> None:
        super().__init__(body, context, bind)
        self.program_names = program_names
        self.launch_only_nodes = _find_launch_only_nodes(body)

    @override
    def print_definition(self, node: Node) -> Code:
        # A kernel widens what it loads, which saves the launch of a cast.
        if node.kind is OpKind.WIDEN and node in self.launch_only_nodes:
            return self.print_expression(node.args[0])
        return super().print_definition(node)

    @override
    def print_raise(self, message: str) -> str:
        return (
            "gpu.decline()"
            if message == DECLINE_MESSAGE
            else super().print_raise(message)
        )

    def print_launch(self, launch: Node) -> Code:
        kernel: Kernel = launch.attr
        inputs, scalars, outputs, *preconditions = launch.args
        requests = []
        for index, output in enumerate(outputs.args):
            fields = [self.print_arguments(output.args)]
            if (duplicate_index := kernel.find_duplicate_output(index)) is not None:
                fields.append(str(duplicate_index))
            requests.append(f"({', '.join(fields)})")
        arguments = [
            f"[{self.print_arguments(inputs.args)}]",
            f"[{self.print_arguments(scalars.args)}]",
            f"[{', '.join(requests)}]",
        ]
        return self.print_program_call(kernel, arguments, preconditions)

    def print_loop_launch(self, launch: Node) -> Code:
        count, inputs, scalars, outputs, *preconditions = launch.args
        input_texts = [
            (
                f"({self.print_arguments(group.args)})"
                if group.args[1:]
                else self.print_node(group.args[0])
            )
            for group in inputs.args
        ]
        requests = [f"({self.print_arguments(group.args)})" for group in outputs.args]
        arguments = [
            self.print_node(count),
            f"[{', '.join(input_texts)}]",
            f"[{self.print_arguments(scalars.args)}]",
            f"[{', '.join(requests)}]",
        ]
        return self.print_program_call(launch.attr, arguments, preconditions)

    def print_program_call(
        self,
        kernel: Kernel | LoopKernel,
        arguments: list[str],
        preconditions: Sequence[Node],
    ) -> Code:
        keywords = "row_widths", "compute_dtypes", "shape_conditions"
        arguments += [
            f"{keyword}=[{self.print_arguments(group.args)}]"
            for keyword, group in zip(keywords, preconditions, strict=True)
            if group.args
        ]
        return Code(f"{self.program_names[kernel]}.launch({', '.join(arguments)})")


def _find_launch_only_nodes(body: Body) -> set[Node]:
    """Return the tensors whose values and dtype only launches read, perhaps as views."""
    input_groups = {node.args[0] for node in body.nodes if node.kind is OpKind.LAUNCH}
    other_uses = {*body.roots, *body.effect_nodes}
    for node in reversed(body.nodes):
        is_view = node.kind in (
            OpKind.SOME,
            OpKind.IF,
            OpKind.IDENTITY,
        ) or node.is_call_to(*VIEW_OPS)
        reads_shape = node.kind in (OpKind.SHAPE, OpKind.SIZE, OpKind.NDIM)
        if not (
            node in input_groups or reads_shape or (is_view and node not in other_uses)
        ):
            other_uses.update(node.args)
    return set(body.nodes) - other_uses


def print_program_options(kernel: Kernel) -> dict[str, str]:
    """Return the keyword arguments of `gpu.Program` that describe the operands."""
    has_sum = any(store.is_summed for store in kernel.outputs)
    inputs = [
        _print_flags(input.value, input.is_gradient and has_sum, input.type)
        for input in kernel.inputs
    ]
    outputs = [_print_flags(store.value, store.is_summed) for store in kernel.outputs]
    return {"inputs": f"[{', '.join(inputs)}]", "outputs": f"[{', '.join(outputs)}]"}


def print_loop_options(kernel: LoopKernel) -> dict[str, str]:
    """Return the keyword arguments of `gpu.LoopProgram`."""
    inputs = [
        f"(gpu.Role.{binding.role.name}, "
        f"{_print_flags(input.value, input.is_gradient, input.type)})"
        for loop in kernel.loops
        for input, binding in zip(loop.step.inputs, loop.input_bindings, strict=True)
    ]
    outputs = [
        f"(gpu.Role.{role.name}, {_print_flags(store.value, store.is_summed)})"
        for store, role in zip(kernel.step.outputs, kernel.output_roles, strict=True)
    ]
    options = {"inputs": f"[{', '.join(inputs)}]", "outputs": f"[{', '.join(outputs)}]"}
    if kernel.replay:
        options["replay_input_count"] = str(len(kernel.replay.step.inputs))
    if any(
        value.opcode in REDUCTIONS for loop in kernel.loops for value in loop.step.body
    ):
        options["has_reductions"] = "True"
    if kernel.declines_on_nan:
        options["declines_on_nan"] = "True"
    return options


def _print_flags(
    value: Value, is_gradient: bool, input_type: InputType = InputType.FLOAT
) -> str:
    flags = [
        *_TYPE_FLAGS.get(input_type, []),
        *["PER_ROW"] * (value.extent == Extent.ROW),
        *["GRADIENT"] * is_gradient,
    ]
    return " | ".join(f"Operand.{flag}" for flag in flags or ["FLOATS"])
