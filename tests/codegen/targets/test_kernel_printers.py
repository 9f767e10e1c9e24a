"""Every target prints every opcode, and an op says when Triton cannot express it."""

import ast

import pytest

from gradsmith.cli import main
from gradsmith.codegen.kernel.cpu_schedule import schedule_kernel
from gradsmith.codegen.kernel.ir import (
    Category,
    Extent,
    InputType,
    Kernel,
    KernelInput,
    Layout,
    Opcode,
    Store,
    Value,
)
from gradsmith.codegen.targets.cpp.kernel_printer import KernelPrinter
from gradsmith.codegen.targets.triton import expression_printer
from gradsmith.codegen.targets.triton.kernel_printer import print_kernel
from tests.support.specs import format_op_spec, generate_files

BINARY_NAMES = (
    "add sub mul div maximum minimum pow atan2 eq ne lt le gt ge and or xor cat"
)


def make_kernel(opcode):
    """Return a kernel that stores `x + value`, where `value` has `opcode`."""
    x = Value(Opcode.LOAD, extent=Extent.COLUMNS, name_hint="x")
    scalar, one = Value(Opcode.SCALAR), Value(Opcode.LITERAL, immediate=1)
    operands = {
        Opcode.CONSTANT: (one,),
        Opcode.WHERE: (x, x, one),
        Opcode.SLICE: (x, one, scalar),
        Opcode.SLICE_SCATTER: (x, x, one, scalar),
    }.get(opcode, (x, x) if opcode in BINARY_NAMES.split() else (x,))
    is_reduction = opcode.category is Category.REDUCTION
    extent = Extent.ROW if is_reduction else Extent.COLUMNS
    value = {Opcode.LOAD: x, Opcode.SCALAR: scalar, Opcode.LITERAL: one}.get(opcode)
    value = value or Value(
        opcode,
        () if opcode.category is Category.SOURCE else operands,
        extent,
        operand_widths={0: scalar} if is_reduction else {},
    )
    total = Value(Opcode.ADD, (x, value), Extent.COLUMNS)
    body = [v for v in dict.fromkeys([x, value, total]) if not v.is_scalar]
    layout = Layout.SLICES if opcode.category is Category.SLICING else Layout.ROWS
    inputs = (KernelInput(x, InputType.FLOAT),)
    return Kernel(inputs, (scalar,), (Store(total, "out"),), tuple(body), layout)


@pytest.mark.parametrize("opcode", Opcode)
def test_each_target_prints_the_opcode(opcode):
    kernel = make_kernel(opcode)
    cpp_text = "\n".join(KernelPrinter(schedule_kernel(kernel)).print_statements())
    assert "out_row.store(" in cpp_text
    printed = print_kernel(kernel)
    assert printed.lines[-1].startswith("gl.store(out_ptr")
    for lines in (printed.lines, printed.wide_lines):
        ast.parse("\n".join(lines))


def test_ops_reports_a_phase_without_triton_code(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GRADSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delitem(expression_printer.FUNCTIONS, Opcode.COS)
    files = generate_files(tmp_path, format_op_spec("out = sin(x) * 2"))
    assert b"def run_forward" in files["triton/f.py"]
    assert b"def run_backward" not in files["triton/f.py"]
    main(["ops", str(tmp_path / "pkg")])
    expected = "backward on a GPU: not fused: there is no Triton code for cos"
    assert expected in capsys.readouterr().out
