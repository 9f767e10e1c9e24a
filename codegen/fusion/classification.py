"""Classifies each tensor node of a formula as a kernel instruction or a kernel input."""

from collections.abc import Sequence
from dataclasses import replace

from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.function import OUTPUT_GRAD
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.instructions import (
    CLAMP_BOUNDS,
    AnyOpcode,
    Instruction,
    PseudoOpcode,
    find_source,
)
from gradsmith.codegen.fusion.integers import find_integer_tensors
from gradsmith.codegen.fusion.traversal import may_be_scalar
from gradsmith.codegen.kernel.ir import (
    SLICING,
    Category,
    Extent,
    Opcode,
    select_opcodes,
)
from gradsmith.codegen.spec.types import FLOAT, INT, NUMBERS, TENSOR

# These three tables are keyed by the name of the ATen op.
_LOGIC_OPCODES = {
    f"{family}_{opcode}": opcode
    for family in ("bitwise", "logical")
    for opcode in select_opcodes(Category.LOGIC)
}
_MASK_OPCODES = _LOGIC_OPCODES | {
    opcode.value: opcode for opcode in select_opcodes(Category.COMPARISON)
}
_ARITHMETIC_OPCODES: dict[str, AnyOpcode] = {
    opcode.value: opcode
    for opcode in (
        *select_opcodes(Category.ARITHMETIC, Category.TRANSCENDENTAL),
        *CLAMP_BOUNDS,
        PseudoOpcode.RSUB,
    )
}
_LINEAR_UNARY_OPCODES = (
    PseudoOpcode.IDENTITY,
    PseudoOpcode.DEFERRED_SUM,
    Opcode.BROADCAST,
    Opcode.TO_NUMBER,
    Opcode.NEG,
    Opcode.SUM,
    Opcode.MEAN,
)
_FILL_VALUES = {"zeros": 0, "ones": 1}


class InstructionMap(dict[Node, Instruction]):
    """The instruction of each tensor node that has been classified."""

    def __init__(
        self, roots: Sequence[Node] = (), allows_selects: bool = False
    ) -> None:
        # A kernel with slices takes widths from its inputs, so none may be absent.
        self.allows_selects = allows_selects and not any(
            node.is_call_to(*SLICING) and _is_along_rows(node) for node in walk(roots)
        )
        #: Each visited node, with whether it depends on an output gradient.
        self._is_gradient: dict[Node, bool] = {}
        self._integers = find_integer_tensors(roots)
        self.classify(roots)

    def is_fused(self, node: Node) -> bool:
        """Return whether a kernel can compute `node`."""
        return node in self and self[node].opcode is not Opcode.LOAD

    def is_computed(self, node: Node) -> bool:
        """Return whether `node` is fused, and is not merely an input or a constant."""
        return node in self and self[find_source(self, node)].opcode not in (
            Opcode.LOAD,
            Opcode.CONSTANT,
        )

    def classify(self, roots: Sequence[Node]) -> None:
        """Add the instruction of each tensor that `roots` depend on."""
        is_gradient = self._is_gradient
        for node in walk(roots, lambda node: () if node in is_gradient else node.args):
            if node in is_gradient:
                continue
            is_cotangent = node.kind is OpKind.READ and node.attr[0] == OUTPUT_GRAD
            is_gradient[node] = node.type.contains_tensors and (
                is_cotangent or any(is_gradient[arg] for arg in node.args)
            )
            if node.type != TENSOR or node.free_variables:
                continue
            instruction = self._classify_node(node)
            is_integer = node in self._integers
            if (
                instruction
                and instruction.opcode is not PseudoOpcode.IDENTITY
                and may_be_scalar(node)
            ):
                instruction = None  # A launch costs more than arithmetic on one number.
            if is_integer and instruction and not self._is_exact(instruction):
                instruction = None
            # A launch iterates over the shapes of its inputs and outputs, so it would
            # not sum a gradient over a dimension that only a constant has.
            if instruction is None or (
                instruction.is_gradient and instruction.has_constant_dims
            ):
                extent = _infer_input_extent(node)
                instruction = Instruction(
                    Opcode.LOAD,
                    extent=extent,
                    is_float=not is_integer,
                    is_gradient=is_gradient[node],
                )
            self[node] = instruction

    def _is_exact(self, instruction: Instruction) -> bool:
        """Return whether `instruction` computes a mask, forwards a value or counts."""
        if instruction.is_mask or instruction.opcode is PseudoOpcode.IDENTITY:
            return True
        return instruction.opcode in (Opcode.SUM, Opcode.TO_NUMBER) and (
            self[instruction.operands[0]].is_mask and not instruction.is_float
        )

    def is_linear_in(self, node: Node, operand: Node) -> bool:
        """Return whether `node` commutes with a sum of the gradient `operand`."""
        opcode, operands = self[node].opcode, self[node].operands
        if opcode in _LINEAR_UNARY_OPCODES:
            return True
        if opcode in (Opcode.MUL, Opcode.DIV):
            gradients = [
                tensor for tensor in self[node].tensors if self[tensor].is_gradient
            ]
            return gradients == [operand] and (
                opcode is Opcode.MUL or operands[0] is operand
            )
        if opcode in (Opcode.ADD, Opcode.SUB, PseudoOpcode.RSUB):
            terms = operands[:2]
        elif opcode is Opcode.WHERE and (
            self[node].condition or not self[operands[0]].is_gradient
        ):
            terms = operands[1:]
        elif opcode in SLICING:
            terms = tuple(self[node].tensors)
        else:
            return False
        return all(
            (term in self and self[term].is_gradient) or self._is_zero(term)
            for term in terms
        )

    def _is_zero(self, node: Node) -> bool:
        if node not in self:
            return node.is_const(0)
        instruction = self[find_source(self, node)]
        return instruction.opcode is Opcode.CONSTANT and instruction.operands[
            0
        ].is_const(0)

    def _make_instruction(
        self, opcode: AnyOpcode, *operands: Node, **changes: object
    ) -> Instruction:
        """Return an instruction with the properties of its operands, and `changes`."""
        tensors = [operand for operand in operands if operand.type == TENSOR]
        instructions = [self[tensor] for tensor in tensors]
        from_inputs = [
            tensor for tensor in tensors if not self[tensor].has_constant_dims
        ]
        # The operands of a slicing op have the same leading dimensions.
        has_constant_dims = any(
            not any(
                opcode in SLICING or shape_inference.covers_shape(other, tensor)
                for other in from_inputs
            )
            for tensor in tensors
            if self[tensor].has_constant_dims
        )
        instruction = Instruction(
            opcode,
            operands,
            max(instruction.extent for instruction in instructions),
            is_float=any(instruction.is_float for instruction in instructions),
            is_gradient=any(instruction.is_gradient for instruction in instructions),
            has_constant_dims=has_constant_dims,
        )
        return replace(instruction, **changes)  # type: ignore[arg-type]

    def _make_identity(self, operand: Node) -> Instruction:
        return self._make_instruction(
            PseudoOpcode.IDENTITY, operand, is_mask=self[operand].is_mask
        )

    def _classify_node(self, node: Node) -> Instruction | None:
        """Return the instruction of `node`, or None if a kernel cannot compute it."""
        kind, args = node.kind, node.args
        if (
            kind is OpKind.IDENTITY
            and self[find_source(self, args[0])].opcode is Opcode.LOAD
            and shape_inference.has_one_column(node)
        ):
            return None  # Only this node records that the input has one column.
        if kind in (
            OpKind.IDENTITY,
            OpKind.WIDEN,
            OpKind.MASK_GRADIENT,
            OpKind.NARROW,
        ) or node.is_call_to("detach", "alias", "clone"):
            return self._make_identity(args[0])
        if kind is OpKind.IF:
            return self._classify_select(node)
        if kind is OpKind.TENSOR_ADD:
            return self._make_instruction(Opcode.ADD, *args)
        if kind is OpKind.CAST and args[1].kind in (
            OpKind.WIDE_DTYPE,
            OpKind.EXACT_DTYPE,
        ):
            return self._make_instruction(
                Opcode.TO_NUMBER, args[0], is_float=True, assumed_dtype=args[1]
            )
        if kind in (OpKind.FIT, OpKind.SUM_TO):
            instruction = self._classify_fit(node)
            keeps_rows = (
                instruction
                and instruction.opcode is not PseudoOpcode.DEFERRED_SUM
                and shape_inference.covers_leading_shape(node, args[0])
            )
            return instruction and replace(instruction, may_sum_rows=not keeps_rows)
        if kind is not OpKind.CALL or not node.attr.describes_kernel:
            return None
        return (
            self._classify_elementwise(node)
            or self._classify_row_op(node)
            or _classify_constant(node)
        )

    def _classify_select(self, node: Node) -> Instruction | None:
        """Compute both branches of an `IF` in one kernel, if their shapes are equal."""
        condition, *branches = node.args
        then, otherwise = (self[branch] for branch in branches)
        is_supported = (
            self.allows_selects
            and any(map(self.is_computed, branches))
            and then.is_float
            and otherwise.is_float
            and then.is_gradient == otherwise.is_gradient
            and (then.extent == Extent.ROW) == (otherwise.extent == Extent.ROW)
            and shape_inference.is_same_shape(*branches)
        )
        if not is_supported:
            return None
        flag = builder.make_if(
            condition, builder.make_const(1.0, FLOAT), builder.make_const(0.0, FLOAT)
        )
        return self._make_instruction(
            Opcode.WHERE, flag, *branches, condition=condition
        )

    def _classify_fit(self, node: Node) -> Instruction | None:
        """Sum a gradient along its row now, and defer any other sum to the outputs."""
        grad, instruction = node.args[0], self[node.args[0]]
        is_float_gradient = instruction.is_gradient and instruction.is_float
        if not (is_float_gradient and shape_inference.covers_leading_shape(grad, node)):
            return None
        return self._make_fit(node)

    def _make_fit(self, node: Node) -> Instruction:
        grad, instruction = node.args[0], self[node.args[0]]
        if shape_inference.has_one_column(node):
            return self._make_instruction(
                (
                    PseudoOpcode.DEFERRED_SUM
                    if instruction.extent == Extent.ROW
                    else Opcode.SUM
                ),
                grad,
                extent=Extent.ROW,
            )
        if instruction.extent == Extent.ROW:
            return self._make_instruction(Opcode.BROADCAST, grad, extent=Extent.UNIFORM)
        return self._make_instruction(PseudoOpcode.DEFERRED_SUM, grad)

    def _classify_elementwise(self, node: Node) -> Instruction | None:
        name, overload = node.attr.kernel.name, node.attr.kernel.overload
        operands = tuple(
            arg if builder.is_none_const(arg) else builder.unwrap(arg)
            for arg in node.args
        )
        is_static = all(
            arg.kind in (OpKind.SOME, OpKind.CONST)
            for arg in node.args
            if arg.type.is_optional
        )
        present_operands = [arg for arg in operands if not builder.is_none_const(arg)]
        if not is_static or not all(
            arg.type == TENSOR or arg.type in NUMBERS for arg in present_operands
        ):
            return None
        tensors = [self[arg] for arg in present_operands if arg.type == TENSOR]
        if name in _MASK_OPCODES:
            is_logic = name in _LOGIC_OPCODES
            if is_logic and not all(
                arg.type == TENSOR and self._may_be_mask(arg)
                for arg in present_operands
            ):
                return None
            return self._make_instruction(
                _MASK_OPCODES[name], *present_operands, is_mask=True, is_float=False
            )
        if name in ("where", "masked_fill"):
            mask, *values = (
                present_operands
                if name == "where"
                else (present_operands[1], present_operands[2], present_operands[0])
            )
            is_float = any(
                value.type == TENSOR and self[value].is_float for value in values
            )
            is_supported = is_float and self._may_be_mask(mask)
            return (
                self._make_instruction(Opcode.WHERE, mask, *values, is_float=True)
                if is_supported
                else None
            )
        if name in _ARITHMETIC_OPCODES and overload != "decimals":
            return (
                self._make_instruction(_ARITHMETIC_OPCODES[name], *operands)
                if any(tensor.is_float for tensor in tensors)
                else None
            )
        return None

    def _may_be_mask(self, node: Node) -> bool:
        return self[node].is_mask or self[find_source(self, node)].opcode is Opcode.LOAD

    def _classify_row_op(self, node: Node) -> Instruction | None:
        name, args = node.attr.kernel.name, node.args
        if name == "reshape" and self[args[0]].extent == Extent.ROW:
            is_same = shape_inference.is_same_column(node, args[0])
            return self._make_identity(args[0]) if is_same else None
        if shape_inference.is_row_reduction(node):
            keeps_dtype = all(map(builder.is_none_const, args[3:]))
            if args[2] is not builder.TRUE or not keeps_dtype:
                return None
            if self[args[0]].extent == Extent.ROW:
                opcode: AnyOpcode = (
                    Opcode.TO_NUMBER if self[args[0]].is_mask else PseudoOpcode.IDENTITY
                )
                return self._make_instruction(opcode, args[0])
            return self._make_instruction(Opcode(name), args[0], extent=Extent.ROW)
        if name not in SLICING or not _is_along_rows(node):
            return None
        if name == "cat" and args[0].kind is OpKind.LIST and args[0].args:
            return (
                self._make_instruction(
                    Opcode(name), *args[0].args, extent=Extent.COLUMNS
                )
                if self._are_all_float(args[0].args)
                else None
            )
        if name != "cat" and args[-1].is_const(1):
            bounds = [
                builder.make_if(
                    builder.make_is_none(bound),
                    builder.make_int(default),
                    builder.unwrap(bound),
                )
                for bound, default in zip(args[-3:-1], (0, 2**53), strict=True)
            ]
            assert all(bound.type == INT for bound in bounds)
            return (
                self._make_instruction(
                    Opcode(name), *args[:-4], *bounds, extent=Extent.COLUMNS
                )
                if self._are_all_float(args[:-4])
                else None
            )
        return None

    def _are_all_float(self, nodes: Sequence[Node]) -> bool:
        return all(self[node].is_float for node in nodes)


def _is_along_rows(slicing_call: Node) -> bool:
    dim = slicing_call.args[1 if slicing_call.is_call_to("cat") else -4]
    return dim.is_const(-1)


def _classify_constant(node: Node) -> Instruction | None:
    if not node.is_call_to("full", *_FILL_VALUES):
        return None
    name = node.attr.kernel.name
    dtype = node.args[1 + (name == "full")]
    if dtype.kind is not OpKind.SOME or dtype.args[0].kind is OpKind.CONST:
        return None
    value = node.args[1] if name == "full" else builder.make_int(_FILL_VALUES[name])
    extent = Extent.ROW if shape_inference.has_one_column(node) else Extent.UNIFORM
    return Instruction(
        Opcode.CONSTANT,
        (value,),
        extent,
        has_constant_dims=bool(shape_inference.infer_broadcast_factors(node)),
        assumed_dtype=builder.make_node(
            OpKind.WIDE_DTYPE, dtype.args[0].type, dtype.args[0]
        ),
    )


def _infer_input_extent(node: Node) -> Extent:
    return Extent.ROW if shape_inference.has_one_column(node) else Extent.COLUMNS
