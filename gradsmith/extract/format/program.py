"""A straight-line graph of ATen calls, represented as JSON-serializable data."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gradsmith.extract.format.tensor_meta import TensorMeta, format_number

VIEW, POINTWISE, EFFECT = "view", "pointwise", "effect"
#: The `TensorMeta.dtype` of a value that is a symbolic integer.
SIZE_DTYPE = "size"


class Call(NamedTuple):
    """An op call. A string argument is Python source: a value's name or a constant."""

    #: The qualified name, such as "torch.ops.aten.sum.dim_IntList". `op` is then "sum".
    target: str
    op: str
    kind: str
    args: list[Any]
    kwargs: dict[str, Any]
    #: The names of the values in `args` and `kwargs`.
    inputs: list[str]
    #: The name of each result, or None for a result that is None.
    results: list[str | None]
    returns_sequence: bool = False


@dataclass
class Program:
    inputs: list[str]
    calls: list[Call]
    outputs: list[str]
    values: dict[str, TensorMeta]
    #: The values with data-dependent sizes. Their shapes in `values` are size hints.
    dynamic_values: list[str] = field(default_factory=list)

    def prune(self, outputs: Sequence[str]) -> Program:
        """Return a copy that computes `outputs`, without dead calls."""
        live_values, live_calls = set(outputs), []
        for call in reversed(self.calls):
            if call.kind == EFFECT or not live_values.isdisjoint(call.results):
                live_values.update(call.inputs)
                live_calls.append(call)
        return replace(self, calls=live_calls[::-1], outputs=list(outputs))

    def to_json(self) -> bytes:
        content = (
            self.inputs,
            self.calls,
            self.outputs,
            self.values,
            self.dynamic_values,
        )
        return json.dumps(
            content, separators=(",", ":"), default=_encode_complex
        ).encode()

    @staticmethod
    def from_json(text: bytes) -> Program:
        inputs, calls, outputs, values, dynamic_values = json.loads(
            text, object_hook=_decode_complex
        )
        metas = {
            name: TensorMeta(
                name, tuple(shape), dtype, stride and tuple(stride), *other_fields
            )
            for name, (_, shape, dtype, stride, *other_fields) in values.items()
        }
        return Program(
            inputs, [Call(*call) for call in calls], outputs, metas, dynamic_values
        )

    def render_body(self) -> Iterator[str]:
        """Yield the lines of `forward`, deleting each value after its last use."""
        last_use = {
            name: index for index, call in enumerate(self.calls) for name in call.inputs
        }
        last_use.update(dict.fromkeys(self.outputs, -1))
        for index, call in enumerate(self.calls):
            arguments = _format_arguments(call.args)
            for keyword, value in call.kwargs.items():
                arguments += (
                    f"{arguments and ', '}{keyword}={_format_arguments([value])}"
                )
            names = [name if name in last_use else "_" for name in call.results]
            targets = ", ".join(names) + "," * (
                call.returns_sequence and len(names) == 1
            )
            yield f"{targets}{targets and ' = '}{call.target}({arguments})"
            if dead_values := {
                name: 0 for name in call.inputs if last_use[name] == index
            }:
                yield f"del {', '.join(dead_values)}"
        yield f"return ({', '.join(self.outputs)}{',' * (len(self.outputs) == 1)})"


def _format_arguments(elements: Iterable[Any]) -> str:
    return ", ".join(
        [
            element if type(element) is str else _format_literal(element)
            for element in elements
        ]
    )


def _format_literal(element: Any) -> str:
    return (
        f"[{_format_arguments(element)}]"
        if type(element) is list
        else format_number(element)
    )


def rename_values(call: Call, new_names: dict[str, str]) -> Call:
    """Return a copy of `call` with its values renamed by `new_names`."""
    target, op, kind, args, kwargs, inputs, results, returns_sequence = call
    args, values, inputs, results = _rename_elements(
        [args, list(kwargs.values()), inputs, results], new_names
    )
    kwargs = dict(zip(kwargs, values, strict=True))
    return Call(target, op, kind, args, kwargs, inputs, results, returns_sequence)


def _rename_elements(elements: list[Any], new_names: dict[str, str]) -> list[Any]:
    return [
        (
            _rename_elements(element, new_names)
            if type(element) is list
            else new_names.get(element, element)
        )
        for element in elements
    ]


def _encode_complex(number: complex) -> dict[str, list[float]]:
    return {"a complex": [number.real, number.imag]}


def _decode_complex(fields: dict[str, Any]) -> Any:
    return complex(*fields["a complex"]) if "a complex" in fields else fields
