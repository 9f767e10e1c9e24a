"""The kernel IR of fused regions."""

import random

import pytest

from gradsmith.codegen.kernel.ir import InputType, Opcode, format_kernel
from tests.native.formulas import draw_formula
from tests.support.kernels import lower_kernels


def test_alpha_rsub_and_clamp_are_expanded(tmp_path):
    formula = "out = clamp(1 - add(a, detach(b), alpha=gain), 0, 2)"
    (kernel,) = lower_kernels(tmp_path, formula)
    assert format_kernel(kernel).splitlines() == [
        "%0: number[columns] = load a",
        "%1: number[columns] = load b",
        "%2: number[columns] = mul $0, %1",
        "%3: number[columns] = add %0, %2",
        "%4: number[columns] = sub 1, %3",
        "%5: number[columns] = maximum %4, 0",
        "%6: number[columns] = minimum %5, 2",
        "store out, %6",
    ]


def test_input_types_follow_from_their_uses(tmp_path):
    (kernel,) = lower_kernels(tmp_path, "out = where(a, tanh(b) * c, 0)")
    assert {input.value.name_hint: input.type for input in kernel.inputs} == {
        "a": InputType.MASK,
        "b": InputType.FLOAT,
        "c": InputType.ANY,
    }


@pytest.mark.parametrize("seed", range(6))
def test_drawn_formula_lowers_to_ssa_without_dead_values(tmp_path, seed):
    formula = draw_formula(random.Random(seed))
    kernels = lower_kernels(tmp_path, formula, "backward")
    assert kernels
    for kernel in kernels:
        defined_values = set(kernel.scalars)
        for value in kernel.body:
            for operand in (*value.operands, *value.operand_widths.values()):
                assert operand in defined_values or operand.opcode is Opcode.LITERAL
            assert value not in defined_values and kernel.dependent_outputs[value]
            defined_values.add(value)
