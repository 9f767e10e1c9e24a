"""The declarations of hand-written rules, for the templates of both languages."""

from typing import Any

from gradsmith.codegen.formula.frontend.extern_calls import HAND_WRITTEN
from gradsmith.codegen.formula.ir.function import LoweredOp
from gradsmith.codegen.spec.model import Op
from gradsmith.codegen.targets.cpp.printer import CppPrinter, format_type
from gradsmith.codegen.targets.printer import NameAllocator
from gradsmith.codegen.targets.python.printer import PythonPrinter, format_annotation


def collect_declarations(lowered: LoweredOp) -> dict[str, dict[str, Any]]:
    """Return the template variables of each hand-written rule that the op calls."""
    rules = (op for op in lowered.called_ops if HAND_WRITTEN in op.traits)
    return {rule.name: _build_declaration(rule) for rule in rules}


def _build_declaration(rule: Op) -> dict[str, Any]:
    signature = rule.signature
    names = NameAllocator(PythonPrinter.RESERVED | CppPrinter.RESERVED)
    parameters = [
        (names.allocate(argument.name), argument.type) for argument in signature.inputs
    ]
    return {
        "name": rule.name,
        "gradients": [
            (output.name, output.type.required.is_list) for output in signature.outputs
        ],
        "python_parameters": [
            f"{identifier}: {format_annotation(value_type)}"
            for identifier, value_type in parameters
        ],
        "python_result": format_annotation(signature.result_type),
        "cpp_parameters": [
            f"const {format_type(value_type)}& {identifier}"
            for identifier, value_type in parameters
        ],
        "cpp_result": format_type(signature.result_type),
    }
