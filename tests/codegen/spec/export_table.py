"""Writes codegen/spec/torch_exports.py: `python -m tests.codegen.spec.export_table`."""

import inspect
import textwrap
from pathlib import Path

import torch

from gradsmith.codegen.spec import torch_exports, torch_names

MODULES = {
    "torch": torch,
    "F": torch.nn.functional,
    "linalg": torch.linalg,
    "special": torch.special,
    "fft": torch.fft,
    "Tensor": torch.Tensor,
}
HEADER = '''\
"""The callables that PyTorch exports, by module.

Written by `python -m tests.codegen.spec.export_table`.
"""
'''


def is_aten_binding(module, name):
    """Whether this is the generated binding of the ATen op of the same name."""
    function = getattr(MODULES[module], name)
    kernel = f"{module}_{name}" if module in torch_names.SUBMODULES else name
    is_native = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    packet = getattr(torch.ops.aten, kernel, None) if is_native else None
    if not hasattr(packet, "overloads") or function.__name__ != kernel:
        return False
    schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
    # Where the schema's default `reduction` is 1 (mean), the binding's is 0 (none).
    if any(
        argument.name == "reduction" and argument.has_default_value()
        for schema in schemas
        for argument in schema.arguments
    ):
        return False
    # The receiver of a method is the argument `self`, which is not always the first.
    return module != "Tensor" or not any(
        argument.name == "self"
        for schema in schemas
        for argument in schema.arguments[1:]
    )


def list_exports(module):
    """The ATen bindings of `module`, and its other callables."""
    names = {
        name
        for name in dir(MODULES[module])
        if not name.startswith("__") and callable(getattr(MODULES[module], name))
    }
    bindings = {name for name in names if is_aten_binding(module, name)}
    return bindings, names - bindings


def format_table():
    exports = {module: list_exports(module) for module in MODULES}
    lines = [HEADER]
    for index, (comment, variable) in enumerate(
        [
            ("Bindings of the ATen op of the same name.", "ATEN_BINDINGS"),
            ("All other callables.", "OTHER_CALLABLES"),
        ]
    ):
        lines += [f"#: {comment}", f"{variable} = {{"]
        for module, groups in exports.items():
            names = " ".join(sorted(groups[index]))
            text = textwrap.indent(textwrap.fill(names, 80), " " * 8)
            lines += [f'    "{module}": """', *filter(None, [text]), '    """,']
        lines.append("}")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    Path(torch_exports.__file__).write_text(format_table())
