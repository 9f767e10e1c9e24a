"""The immutable, target-independent model of spec entries."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from gradsmith.codegen.spec.diagnostics import Location, Text
from gradsmith.codegen.spec.types import SYMBOLS, Type, make_tuple
from gradsmith.codegen.spec.yaml_tree import Fields

type Value = None | bool | int | float | str | tuple[Value, ...]


@dataclass(frozen=True)
class Argument:
    """An input or an output. Its string form parses to an equal `Argument`."""

    name: str
    type: Type
    has_default: bool = False
    default: Value = None
    keyword_only: bool = False

    def __str__(self) -> str:
        text = f"{self.type} {self.name}"
        return (
            f"{text} = {self._format_value(self.default)}" if self.has_default else text
        )

    def _format_value(self, value: Value) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(self._format_value, value))}]"
        value_type = self.type.required
        element_type = value_type.inner.required if value_type.is_list else value_type
        if isinstance(value, str) and element_type not in SYMBOLS:
            return json.dumps(value, ensure_ascii=False)
        return str(value)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]

    @cached_property
    def result_type(self) -> Type:
        types = [output.type for output in self.outputs]
        return types[0] if len(types) == 1 else make_tuple(*types)

    @cached_property
    def positional(self) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.inputs if not argument.keyword_only)

    def insert_keyword_marker(self, parameters: Sequence[str]) -> list[str]:
        """Insert `*` before the keyword-only inputs in `parameters`, one per input."""
        count = len(self.positional)
        if not parameters[count:]:
            return list(parameters)
        return [*parameters[:count], "*", *parameters[count:]]

    @property
    def args_text(self) -> str:
        parameters = self.insert_keyword_marker(
            [str(argument) for argument in self.inputs]
        )
        return f"({', '.join(parameters)})"

    @property
    def output_text(self) -> str:
        return ", ".join(f"{output.type}({output.name})" for output in self.outputs)


@dataclass(frozen=True)
class Kernel:
    """An existing operator. `namespace` is empty for Paddle's kernels."""

    namespace: str
    name: str
    overload: str = ""
    #: `package.module:function`, if the kernel is a Python function.
    python_function: str = ""

    def __str__(self) -> str:
        if self.python_function:
            return self.python_function
        return ".".join(filter(None, (self.namespace, self.name, self.overload)))

    @property
    def dispatcher_name(self) -> str:
        return str(self).replace(".", "::", 1)


class Call(NamedTuple):
    """A bare call `name(a, b)`, with the source text of each argument."""

    name: str
    arguments: tuple[str, ...]
    text: Text


@dataclass(frozen=True, eq=False, kw_only=True)
class Entry:
    name: str
    location: Location
    #: A hash of the file name and the entry's content, independent of its position.
    digest: str
    description: str = ""
    composite: Text | None = None
    kernel: Kernel | None = None
    invoke: Text | None = None
    backward: Text | None = None
    #: The unparsed keys and values, which locate errors found after parsing.
    fields: Fields = field(default_factory=dict, repr=False)

    @property
    def python_kernel(self) -> str:
        """The value of `python` under `kernel`, or ""."""
        return self.kernel.python_function if self.kernel else ""

    def get_location(self, key: str, word: str = "") -> Location:
        """Locate `word` in the value of `key`, or else the value, key or entry."""
        if key not in self.fields:
            return self.location
        text, value = self.fields[key]
        return (value if isinstance(value, Text) else text).find(word)


@dataclass(frozen=True)
class InputHint:
    """Constraints on the values that `gradsmith verify` generates for one argument."""

    name: str
    shape: tuple[int | str, ...] | None = None
    dtype: str | None = None
    bounds: tuple[float | str, float | str] | None = None
    values: tuple[Value, ...] = ()
    matrix: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(Entry):
    """A forward op, or a helper: a formula that only other formulas call."""

    signature: Signature
    is_helper: bool = False
    intermediates: tuple[str, ...] = ()
    non_differentiable: tuple[str, ...] = ()
    traits: frozenset[str] = frozenset()
    autocast: str | None = None
    hints: tuple[InputHint, ...] = ()
    #: The backward op of a synthetic op, which has no `backward` key.
    rule: BackwardOp | None = None

    @property
    def is_external(self) -> bool:
        return self.kernel is not None and not self.kernel.namespace

    @property
    def is_aten(self) -> bool:
        return self.kernel is not None and self.kernel.namespace == "aten"

    @cached_property
    def describes_kernel(self) -> bool:
        """Whether this entry describes an ATen op, instead of defining a new op."""
        if self.kernel is None or not self.is_aten or "foreign" in self.traits:
            return False
        name, overload = self.kernel.name, self.kernel.overload.lower()
        return self.name in (name, f"{name}_{overload}")

    @property
    def is_backward_kernel(self) -> bool:
        return "backward" in self.name and not self.is_helper

    @property
    def defines_operator(self) -> bool:
        """Whether the generated package registers an operator of this name."""
        if self.kernel is not None:
            return bool(self.kernel.namespace) and not self.describes_kernel
        return not self.is_helper and (self.composite or self.invoke) is not None

    @cached_property
    def is_differentiable(self) -> bool:
        return "discrete" not in self.traits and any(
            output.type.contains_tensors and output.name not in self.non_differentiable
            for output in self.signature.outputs
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class BackwardOp(Entry):
    """A gradient rule. `forward` renames the forward op's arguments, by position."""

    forward_name: str | None = None
    forward: Signature | None = None
    inputs: tuple[Argument, ...] | None = None
    outputs: tuple[Argument, ...] | None = None
    optional: tuple[str, ...] = ()
    intermediates: tuple[str, ...] = ()
    #: Set if `composite` is a bare call of a rule that is defined outside the spec.
    hand_written: Call | None = None
    no_need_buffer: tuple[str, ...] = ()
    surrogate: bool = False
    supports_complex: bool = False
    max_order: int | None = None

    def rename_signature(self, signature: Signature) -> Signature:
        """Return the forward op's `signature` with the names from `forward`."""
        if self.forward is None:
            return signature
        return Signature(
            _rename_arguments(signature.inputs, self.forward.inputs),
            _rename_arguments(signature.outputs, self.forward.outputs),
        )


def _rename_arguments(
    arguments: tuple[Argument, ...], name_sources: tuple[Argument, ...]
) -> tuple[Argument, ...]:
    """Give the leading `arguments` the names of `name_sources`, by position."""
    renamed = [
        (
            argument
            if argument.name == source.name
            else replace(argument, name=source.name)
        )
        for argument, source in zip(arguments, name_sources, strict=False)
    ]
    return (*renamed, *arguments[len(name_sources) :])
