"""Checks the names inside the keys that only Paddle reads.

key_effects.py reports these keys when they occur on a new op.
"""

import re
from collections.abc import Iterator, Sequence

from gradsmith.codegen.spec import keys
from gradsmith.codegen.spec.diagnostics import (
    Diagnostic,
    Text,
    format_name_list,
    make_warning,
    suggest_choice,
    suggest_name,
)
from gradsmith.codegen.spec.model import Argument
from gradsmith.codegen.spec.yaml_tree import Fields, MappingNode, get_items

#: A key -> its nested keys whose values are argument names.
_ARGUMENT_REFERENCES = {
    "kernel": ("param", "data_type", "layout", "backend"),
    "infer_meta": ("param",),
    "data_transform": ("skip_transform", "support_trans_dtype"),
}
#: An identifier that is not a function, a member, a literal or part of a C++ constant.
_VARIABLE = re.compile(
    r"""(?<![\w.:"'])(?!(?:true|false|True|False|\w+KernelKey)\b)[A-Za-z_]\w*+(?!\s*\(|::|["'])"""
)
#: `input -> output`, in `inplace` and `view`.
_ALIAS = re.compile(r"\b(\w++)\s*+->\s*+(\w++)")


def find_variables(code: str) -> list[str]:
    """Return the distinct variable names in the C++ expression `code`, in order."""
    return list(dict.fromkeys(_VARIABLE.findall(code)))


def check_paddle_keys(
    fields: Fields,
    inputs: Sequence[Argument] | None,
    outputs: Sequence[Argument] | None,
) -> Iterator[Diagnostic]:
    """Report unknown keys under `kernel`, and references to undeclared names."""
    yield from _check_kernel_keys(_get_nested_fields(fields, "kernel"))
    if inputs is None:
        return
    input_names = [argument.name for argument in inputs]
    output_names = [output.name for output in outputs] if outputs else ["out"]
    for outer_key, nested_keys in _ARGUMENT_REFERENCES.items():
        if nested_fields := _get_nested_fields(fields, outer_key):
            for key in nested_keys:
                for text in _get_scalars(nested_fields, key):
                    for name in find_variables(text.value):
                        yield from _check_name(key, text, name, input_names, "argument")
    for key in ("inplace", "view"):
        for text in _get_scalars(fields, key):
            for input_name, output_name in dict.fromkeys(_ALIAS.findall(text.value)):
                yield from _check_name(key, text, input_name, input_names, "argument")
                yield from _check_name(key, text, output_name, output_names, "output")


def _check_kernel_keys(kernel_fields: Fields) -> Iterator[Diagnostic]:
    for key, (text, _) in kernel_fields.items():
        if key in keys.KERNEL_KEYS:
            continue
        message = f"unknown key `{key[:80]}` under `kernel`"
        # An entry's key that is indented too far is an error, since it would be ignored.
        if key != "optional" and any(key in names for names in keys.KEYS.values()):
            yield Diagnostic(text.location, message, "align it with `kernel`")
        else:
            fallback = f"a kernel's keys are {format_name_list(keys.KERNEL_KEYS)}"
            fix = suggest_name(key, keys.KERNEL_KEYS, fallback)
            yield make_warning(text.location, message, fix)


def _get_nested_fields(fields: Fields, key: str) -> Fields:
    node = fields[key][1] if key in fields else None
    return node.fields if isinstance(node, MappingNode) else {}


def _get_scalars(fields: Fields, key: str) -> list[Text]:
    items = get_items(fields[key][1]) if key in fields else []
    return [item for item in items if isinstance(item, Text)]


def _check_name(
    key: str, text: Text, name: str, valid_names: Sequence[str], role: str
) -> Iterator[Diagnostic]:
    if name not in valid_names:
        yield make_warning(
            text.find(name),
            f"`{key}` names `{name[:80]}`, which is not an {role} of this entry",
            suggest_choice(name, valid_names),
        )
