"""Lowers a fused region to the kernel IR.

It removes identities and deferred sums, and expands `alpha`, `rsub` and `clamp`.
"""

from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.function import OUTPUT_GRAD
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.instructions import (
    CLAMP_BOUNDS,
    FREE_OPCODES,
    Instruction,
    PseudoOpcode,
    find_source,
)
from gradsmith.codegen.fusion.region import Region
from gradsmith.codegen.kernel.ir import (
    Category,
    InputType,
    Kernel,
    KernelInput,
    Opcode,
    Store,
    Value,
    select_opcodes,
)
from gradsmith.codegen.spec.types import FLOAT, INT, TENSOR

#: A node of these kinds is named after its first operand.
_WRAPPER_KINDS = (
    OpKind.CALL,
    OpKind.IDENTITY,
    OpKind.WIDEN,
    OpKind.UNWRAP,
    OpKind.TO_SCALAR,
    OpKind.TO_FLOAT,
)
_MAX_NAME_WORDS = 3
_LOGIC = select_opcodes(Category.LOGIC)
_ACCEPTS_ANY_DTYPE = {
    Opcode.TO_NUMBER,
    *select_opcodes(Category.COMPARISON) - {Opcode.ISNAN, Opcode.ISINF},
}


def lower_region(region: Region) -> Kernel:
    """Return the kernel of `region`, with its inputs and outputs in the same order."""
    return _RegionLowerer(region).lower_region()


class _RegionLowerer:
    def __init__(self, region: Region) -> None:
        self.region, self.instructions = region, region.instructions
        self.body: list[Value] = []
        self.values = {
            node: Value(Opcode.SCALAR, name_hint=self.get_name_hint(node), immediate=i)
            for i, node in enumerate(region.scalars)
        }

    def lower_region(self) -> Kernel:
        region = self.region
        for node, instruction in self.instructions.items():
            self.values[node] = self.lower_instruction(node, instruction)
        inputs = tuple(
            KernelInput(
                self.values[node],
                self.infer_input_type(node),
                self.instructions[node].is_gradient,
            )
            for node in region.inputs
        )
        outputs = tuple(
            Store(
                self.values[output.node],
                output.name,
                output.condition is not builder.TRUE,
                output.is_summed,
            )
            for output in region.outputs
        )
        scalars = tuple(self.values[node] for node in region.scalars)
        return Kernel(inputs, scalars, outputs, tuple(self.body), region.layout)

    def get_value(self, node: Node) -> Value:
        return self.values.get(node) or Value(Opcode.LITERAL, immediate=node.attr)

    def append(self, value: Value) -> Value:
        self.body.append(value)
        return value

    def append_elementwise(self, opcode: Opcode, name: str, *operands: Value) -> Value:
        extent = max(operand.extent for operand in operands)
        return self.append(Value(opcode, operands, extent, name))

    def lower_instruction(self, node: Node, instruction: Instruction) -> Value:
        opcode, extent = instruction.opcode, instruction.extent
        name = self.get_name_hint(node)
        if opcode is Opcode.LOAD:
            index = self.region.inputs.index(node)
            return self.append(Value(opcode, (), extent, name, index))
        if opcode is Opcode.COLUMN_INDEX:
            return self.append(Value(opcode, (), extent, "column"))
        if opcode in CLAMP_BOUNDS:
            return self.lower_clamp(instruction, name)
        operands = [
            self.get_value(operand)
            for operand in instruction.operands
            if not builder.is_none_const(operand)
        ]
        if opcode is PseudoOpcode.RSUB:
            opcode, operands[:2] = Opcode.SUB, (operands[1], operands[0])
        if isinstance(opcode, PseudoOpcode):  # an identity or a deferred sum
            return operands[0]
        has_alpha = opcode in (Opcode.ADD, Opcode.SUB) and len(operands) == 3
        if has_alpha and not (alpha := operands.pop()).is_literal(1):
            operands[1] = self.append_elementwise(
                Opcode.MUL, "scaled", alpha, operands[1]
            )
        widths = {
            index: self.get_value(shape_inference.infer_width(operand))
            for index, operand in enumerate(instruction.operands)
            if self.region.needs_width(instruction, operand)
        }
        return self.append(
            Value(opcode, tuple(operands), extent, name, operand_widths=widths)
        )

    def lower_clamp(self, instruction: Instruction, name: str) -> Value:
        tensor, *bounds = instruction.operands
        value = self.values[tensor]
        for opcode, bound in zip(CLAMP_BOUNDS[instruction.opcode], bounds, strict=True):
            if not builder.is_none_const(bound):
                value = self.append_elementwise(
                    opcode, name, value, self.get_value(bound)
                )
        return value

    def infer_input_type(self, node: Node) -> InputType:
        """Return the most restrictive type that a use of the input `node` requires."""
        instructions = self.instructions
        operand_types = {
            self.infer_operand_type(instruction, index)
            for instruction in instructions.values()
            if instruction.opcode is not PseudoOpcode.IDENTITY
            for index, operand in enumerate(instruction.operands)
            if operand.type == TENSOR and find_source(instructions, operand) is node
        }
        if InputType.MASK in operand_types:  # A boolean is also valid as a factor.
            return InputType.MASK
        if not instructions[node].is_float:  # Its users promote it, as PyTorch does.
            return InputType.ANY
        is_float = InputType.FLOAT in operand_types or any(
            find_source(instructions, output.node) is node
            for output in self.region.outputs
        )
        return InputType.FLOAT if is_float else InputType.ANY

    def infer_operand_type(self, instruction: Instruction, index: int) -> InputType:
        opcode = instruction.opcode
        if opcode in _LOGIC or (opcode is Opcode.WHERE and index == 0):
            return InputType.MASK
        if opcode is Opcode.MUL and len(instruction.tensors) == 2:
            # An integer factor is promoted if the other factor is floating-point.
            source = find_source(self.instructions, instruction.operands[1 - index])
            other = self.instructions[source]
            if other.is_float and (other.opcode is not Opcode.LOAD or index == 1):
                return InputType.ANY
        return InputType.ANY if opcode in _ACCEPTS_ANY_DTYPE else InputType.FLOAT

    def derive_name(self, instruction: Instruction) -> str:
        """Name a value after its first operand and its opcode, as in `x_squared_mean`."""
        if not instruction.tensors:
            return instruction.opcode.value
        first, *others = instruction.tensors
        operand_name = self.get_name_hint(first)
        if instruction.opcode in FREE_OPCODES:
            return operand_name
        is_square = instruction.opcode is Opcode.MUL and others == [first]
        words = [
            *operand_name.split("_"),
            "squared" if is_square else instruction.opcode.value,
        ]
        is_too_long = len(words) > _MAX_NAME_WORDS
        return "_".join([words[0], words[-1]] if is_too_long else words)

    def get_condition_name(self, condition: Node) -> str:
        """Name the flag of a select after the first argument that `condition` reads."""
        reads = (node for node in walk([condition]) if node.kind is OpKind.READ)
        name = self.get_name_hint(next(reads, condition))
        if condition.kind is OpKind.IS_NONE:
            return f"{name}_is_none"
        return name if condition.kind is OpKind.READ else f"{name}_test"

    def get_name_hint(self, node: Node) -> str:
        if node in self.region.names:
            return self.region.names[node]
        if node.kind is OpKind.IF and node.type == FLOAT:
            return self.get_condition_name(node.args[0])
        instruction = self.instructions.get(node)
        if instruction and instruction.opcode is not Opcode.LOAD:
            return self.derive_name(instruction)
        if node.kind is OpKind.READ:
            role, name = node.attr
            return f"{name}_grad" if role == OUTPUT_GRAD else str(name)
        if node.kind is OpKind.CALL and not node.is_call_to("unsqueeze", "reshape"):
            return str((node.attr.kernel or node.attr).name)
        if node.kind in _WRAPPER_KINDS:
            return self.get_name_hint(node.args[0])
        return "count" if node.type == INT else "value"
