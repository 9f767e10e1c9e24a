"""The target-independent part of the template context of an op."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from gradsmith.codegen.formula.ir.function import (
    INPUT,
    OUTPUT,
    OUTPUT_GRAD,
    TANGENT,
    LoweredOp,
    make_read,
)
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.model import Argument, Value


class PrintedFunction(NamedTuple):
    parameters: list[str]
    result: str
    lines: list[str]


class OpContext:
    """The template variable `context` for one op. Each target subclasses it."""

    def __init__(
        self, lowered_op: LoweredOp, catalog: Catalog, class_prefix: str
    ) -> None:
        self.lowered = lowered_op
        self.op, self.rule = lowered_op.op, lowered_op.rule
        self.catalog = catalog
        self.class_prefix = class_prefix
        self.operator = catalog.get_operator(self.op)
        self.source = self.op.location.source.name
        self.inputs = tuple(argument.name for argument in self.op.signature.inputs)
        self.outputs = tuple(output.name for output in self.op.signature.outputs)

    @cached_property
    def read_order(self) -> list[tuple[str, str]]:
        """The (role, name) pairs in the order in which a maker reads them."""
        return [
            *((INPUT, name) for name in self.inputs),
            *((OUTPUT, name) for name in self.outputs),
            *((OUTPUT_GRAD, name) for name in self.outputs),
            *((TANGENT, name) for name in self.inputs),
        ]

    @cached_property
    def parameters(self) -> list[Node]:
        inputs = self.op.signature.inputs
        return [make_read(INPUT, argument.name, argument.type) for argument in inputs]

    @property
    def summary(self) -> str:
        backward_op = self.rule and self.rule.backward_op
        if backward_op and backward_op.description:
            return backward_op.description
        suffix = "" if backward_op else ", derived from its formula"
        return f"The gradient of {self.operator.dispatcher_name}{suffix}."

    def format_parameters(
        self,
        format_declaration: Callable[[Argument], str],
        format_default: Callable[[Argument], str | None],
    ) -> list[str]:
        """Return the parameter list. `format_default` returns None if it has no syntax."""
        parameters = []
        may_default = True  # Only trailing positional arguments can have defaults.
        for argument in reversed(self.op.signature.inputs):
            has_default = argument.has_default or argument.type.is_optional
            suffix = format_default(argument) if has_default and may_default else None
            may_default = suffix is not None or argument.keyword_only
            parameters.append(format_declaration(argument) + (suffix or ""))
        return self.op.signature.insert_keyword_marker(parameters[::-1])

    @property
    def schema(self) -> str:
        """The signature in the schema syntax of PyTorch's dispatcher."""
        signature = self.op.signature
        parameters = self.format_parameters(
            lambda argument: re.sub(
                r"^int\b", "SymInt", f"{argument.type} {argument.name}"
            ),
            lambda argument: (
                text := _format_schema_default(argument.default, argument.type)
            )
            and f"={text}",
        )
        results = ", ".join(str(output.type) for output in signature.outputs)
        results = results if len(signature.outputs) == 1 else f"({results})"
        return f"({', '.join(parameters)}) -> {results}"


def _format_schema_default(value: Value, value_type: types.Type) -> str | None:
    """Return `value` in schema syntax, or None if the syntax cannot express it."""
    if isinstance(value, tuple):
        elements = [
            _format_schema_default(element, value_type.required.inner)
            for element in value
        ]
        is_representable = (
            None not in elements and value_type.required.inner in types.NUMBERS[:3]
        )
        return f"[{', '.join(map(str, elements))}]" if is_representable else None
    if isinstance(value, str):
        is_plain = (
            value.isascii() and value.isprintable() and value_type.required == types.STR
        )
        return json.dumps(value) if is_plain else None
    text = repr(value)
    return None if text.lstrip("-") in ("inf", "nan") else text
