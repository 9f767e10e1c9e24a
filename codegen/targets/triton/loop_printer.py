"""Prints a loop kernel as one Triton function, which keeps its states in registers.

gradsmith/gpu/loops.py passes the arguments in the order of `parameter_groups`.
"""

from typing import override

from gradsmith.codegen.kernel.ir import Extent, Layout, Value
from gradsmith.codegen.kernel.loop_ir import LoopKernel, Role
from gradsmith.codegen.targets.printer import NameAllocator
from gradsmith.codegen.targets.triton.expression_printer import UnprintableError
from gradsmith.codegen.targets.triton.kernel_printer import (
    SELECT_ROWS,
    SPLIT_PART,
    SPLIT_PROGRAM_ID,
    KernelPrinter,
    PrintedKernel,
)


def print_loop_kernel(loop: LoopKernel) -> PrintedKernel:
    """A replay runs first, and writes the history to memory for the loop to read."""
    if any(member.step.layout is Layout.SLICES for member in loop.loops):
        raise UnprintableError("there is no Triton code for slices in a loop")
    printer = LoopPrinter(loop)
    lines = [SPLIT_PROGRAM_ID, SPLIT_PART, SELECT_ROWS.format("group", "first_row")]
    pointers, strides = list(printer.pointers), list(printer.strides)
    scalars = list(printer.scalar_names.values())
    if loop.replay:
        replay = LoopPrinter(loop.replay, printer.names)
        lines += replay.print_replay(printer)
        input_count = len(loop.replay.step.inputs)
        pointers += replay.pointers[:input_count]
        strides += replay.strides[:input_count]
        scalars += replay.scalar_names.values()
    lines += printer.print_loop()
    constants = [*printer.sum_modes.values(), "ROWS", "BLOCK", "DTYPE", "INDEX"]
    groups = [
        pointers,
        strides,
        scalars,
        ["sizes", "row_count", "split_count", "partition_count", "step_count", "width"],
        [f"{name}: tl.constexpr" for name in constants],
    ]
    return PrintedKernel(list(filter(None, groups)), lines, [], [], [], [])


class LoopPrinter(KernelPrinter):
    """Prints the steps of `loop` for one tile. A step is a further index in `step_rows`."""

    def __init__(self, loop: LoopKernel, names: NameAllocator | None = None) -> None:
        super().__init__(loop.step, False, names)
        self.loop = loop
        self.roles = [
            *(binding.role for binding in loop.input_bindings),
            *loop.output_roles,
        ]
        # The runtime sums the other outputs, which are only as large as one step.
        self.sum_modes = {
            index: mode
            for index, mode in self.sum_modes.items()
            if loop.output_roles[index] is Role.SEQUENCE
        }
        stored_values = {
            input.value
            for input, role in zip(loop.step.inputs, self.roles, strict=False)
            if role in (Role.STATE, Role.HISTORY)
        }
        self.mask_inputs -= stored_values
        self.exact_inputs -= stored_values
        #: The variable of each output that is a state or a sum over the steps.
        self.carried: dict[int, str] = {}

    @override
    def get_rows(self, operand: int) -> str:
        has_steps = self.roles[operand] in (Role.SEQUENCE, Role.HISTORY)
        return "step_rows" if has_steps else "rows"

    @override
    def print_row_sum(self, index: int, terms: str) -> None:
        total = self.totals[index]
        arguments = self.print_partial_sum_arguments(
            index, total, "step * partition_count + partition"
        )
        self.lines.append(f"{total} = {terms}")
        self.lines.append(f"gl.store_partial_sum({arguments}, {self.sum_modes[index]})")

    def print_loop(self) -> list[str]:
        self.print_prologue()
        with self.enter_loop("for position in tl.range(0, step_count):"):
            self.print_step_index()
            self.print_step()
        for index, variable in self.carried.items():
            operand = len(self.kernel.inputs) + index
            access = self.print_access(operand, self.kernel.outputs[index].value.extent)
            self.lines.append(f"gl.store({access}, {variable})")
        return self.lines

    def print_replay(self, reader: "LoopPrinter") -> list[str]:
        """Print this loop so that it writes the history inputs of `reader`."""
        self.print_prologue()
        with self.enter_loop("for position in tl.range(0, step_count):"):
            self.print_step_index()
            for operand, binding in enumerate(reader.loop.input_bindings):
                if binding.role is Role.HISTORY:
                    tile = f"columns, {self.print_tile_mask('width')}"
                    if reader.kernel.inputs[operand].value.extent == Extent.ROW:
                        tile = "None, row_mask"
                    self.lines.append(
                        f"gl.store({reader.pointers[operand]}, {reader.strides[operand]}, "
                        f"step_rows, {tile}, {self.carried[binding.state_index]})"
                    )
            self.print_step()
        return [*self.lines, "tl.debug_barrier()  # The next loop reads the history."]

    def find_state_input(self, index: int) -> Value | None:
        pairs = zip(self.kernel.inputs, self.loop.input_bindings, strict=True)
        for input, binding in pairs:
            if binding.role is Role.STATE and binding.state_index == index:
                return input.value
        return None

    def print_prologue(self) -> None:
        """Print the scalars, the invariants and the initial values."""
        self.print_scalars()
        self.print_tile_mask("width")
        for input, binding in zip(
            self.kernel.inputs, self.loop.input_bindings, strict=True
        ):
            if binding.role in (Role.INVARIANT, Role.STATE):
                self.print_value(input.value)
        for index, role in enumerate(self.loop.output_roles):
            store = self.kernel.outputs[index]
            if role is Role.STATE and (state := self.find_state_input(index)):
                if (state.extent == Extent.ROW) != (store.value.extent == Extent.ROW):
                    raise UnprintableError("a state of its loop changes its width")
                self.carried[index] = self.variables[state, ()]
            elif role is not Role.SEQUENCE:
                width = 1 if store.value.extent == Extent.ROW else "BLOCK"
                zeros = f"tl.zeros((ROWS, {width}), DTYPE)"
                self.carried[index] = self.define(
                    (f"carry {index}", ()), store.name, zeros
                )

    def print_step_index(self) -> None:
        index = "step_count - 1 - position" if self.loop.is_reversed else "position"
        self.lines += [f"step = tl.cast({index}, INDEX)", "step_rows = rows + (step,)"]

    def print_step(self) -> None:
        self.print_reductions()
        states, next_values = [], []
        for index, role in enumerate(self.loop.output_roles):
            if role is Role.SEQUENCE:
                self.print_store(index)
                continue
            variable, values = self.carried[index], self.print_output(index)
            if role is Role.INVARIANT:
                self.lines.append(f"{variable} += {values}")
            else:
                states.append(variable)
                next_values.append(f"tl.broadcast_to({values}, {variable}.shape)")
        if states:
            self.lines.append(f"{', '.join(states)} = {', '.join(next_values)}")
