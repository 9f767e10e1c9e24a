"""Checks the inputs of a traced call against those for which the graphs were saved."""

import math
from typing import Any

import torch

from gradsmith.errors import GuardError
from gradsmith.graph.ir.layout import Layout, compute_dense_strides
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.shapes.dynamic_dims import DynamicDim, DynamicDims
from gradsmith.graph.shapes.symbolic import evaluate_encoded_guard
from gradsmith.graph.tracing.tape import Tape


def make_mismatch_error(actual: str, expected: str) -> GuardError:
    return GuardError(
        f"{actual}, but the graphs were saved for {expected}. Other calls need the model."
    )


def decode_dynamic_dims(manifest: dict[str, Any]) -> DynamicDims:
    return {
        path: {dim: DynamicDim(*fields) for dim, fields in dims}
        for path, dims in manifest["dynamic_dims"].items()
    }


def decode_layout(entry: dict[str, Any]) -> Layout:
    """Return the layout of an input's example, from its entry in the manifest."""
    if not isinstance(dtype := vars(torch).get(entry["dtype"]), torch.dtype):
        raise ValueError(f"{entry['dtype']!r} is not a dtype")
    shape, stride = tuple(entry["shape"]), tuple(entry["stride"])
    return Layout(shape, stride, dtype, torch.device(entry["device"]), entry["offset"])


class InputChecker:
    """Checks one call. On symbolic sizes, its comparisons become guards of the trace."""

    def __init__(self, manifest: dict[str, Any], tape: Tape) -> None:
        self.manifest, self.tape = manifest, tape
        self.dynamic_dims = decode_dynamic_dims(manifest)
        #: The value of each named dynamic size in this call.
        self._roots: dict[str, Any] = {}

    def conform_inputs(self, inputs: dict[int, Any]) -> dict[int, Any]:
        """Return `inputs` with the saved strides. Raise GuardError if they do not fit."""
        inputs = dict(inputs)
        for entry in self.manifest["inputs"]:
            index, name = entry["index"], entry["names"][0]
            dims = (
                self.dynamic_dims.get(name, {}) if entry["kind"] == Kind.INPUT else {}
            )
            if "value" in entry:
                self._check_dynamic_size(name, inputs[index], dims[0])
            else:
                inputs[index] = self._conform_tensor(inputs[index], entry, dims)
        for text, guard in self.manifest["size_conditions"]:
            if not evaluate_encoded_guard(guard, self._roots):
                raise make_mismatch_error(f"the sizes are {self._roots}", text)
        return inputs

    def _conform_tensor(
        self, value: Value, entry: dict[str, Any], dims: dict[int, DynamicDim]
    ) -> Value:
        name, layout, saved = entry["names"][0], value.layout, decode_layout(entry)
        if value.active and entry["index"] not in self.manifest["wrt"]:
            raise make_mismatch_error(f"`{name}` requires grad", "one that does not")
        for attribute in ("dtype", "device"):
            actual, expected = getattr(layout, attribute), getattr(saved, attribute)
            if actual != expected:
                raise make_mismatch_error(
                    f"`{name}` has {attribute} {actual}", expected
                )
        if len(layout.shape) != len(saved.shape) or any(
            layout.shape[dim] != size
            for dim, size in enumerate(saved.shape)
            if dim not in dims
        ):
            raise make_mismatch_error(
                f"`{name}` has shape {list(layout.shape)}", str(list(saved.shape))
            )
        for dim, dynamic_dim in dims.items():
            self._check_dynamic_size(
                f"{name}.shape[{dim}]", layout.shape[dim], dynamic_dim
            )
        if dims:
            stride = compute_dense_strides(layout.shape, saved.get_dim_order()[::-1])
            saved = saved._replace(shape=layout.shape, stride=stride)
        is_dense = bool(dims) or saved.get_storage_size() - saved.offset == math.prod(
            saved.shape
        )
        return self.tape.restride(value, saved, match_addresses=not is_dense)

    def _check_dynamic_size(
        self, name: str, size: Any, dynamic_dim: DynamicDim
    ) -> None:
        root_name, low, high, scale, shift, _ = dynamic_dim
        root = self._roots.setdefault(root_name, (size - shift) // scale)
        # The graphs assume that dynamic sizes are at least 2.
        low = max(low, 2)
        if root * scale + shift != size or root < low or (high and root > high):
            expression = (
                root_name
                if (scale, shift) == (1, 0)
                else f"{scale} * {root_name} + {shift}"
            )
            raise make_mismatch_error(
                f"`{name}` is {size}",
                f"{expression} with one value of {low} <= {root_name} <= {high or 'inf'}",
            )
