"""Checks the output shapes of rendered sample files, using contiguous inputs."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from gradsmith import internals
from gradsmith.errors import GradsmithError
from gradsmith.extract.format.program import Program
from gradsmith.extract.format.sample_files import SampleFiles
from gradsmith.extract.format.tensor_meta import TensorMeta
from gradsmith.extract.frontend.flat_model import get_dtype
from gradsmith.extract.frontend.sample_loader import ParsedSample
from gradsmith.graph.ir.layout import Layout, compute_dense_strides
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.operators import get_operator
from gradsmith.graph.ir.traversal import collect_leaves
from gradsmith.graph.tracing.tape import Tape

_CPU = torch.device("cpu")


class _RecordingProxy:
    """A proxy for a module or an op packet that records its calls on a tape.

    Recording bypasses the dispatcher, and reuses the shapes that the graph build
    cached.
    """

    def __init__(self, wrapped: Any, tape: Tape) -> None:
        self._wrapped, self._tape = wrapped, tape

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._wrapped, name)
        if isinstance(attribute, ModuleType) or hasattr(attribute, "overloads"):
            attribute = _RecordingProxy(attribute, self._tape)
        elif internals.dispatch.get_schema(attribute) or isinstance(
            attribute, FunctionType | BuiltinFunctionType
        ):
            attribute = self._wrap_function(attribute)
        setattr(self, name, attribute)
        return attribute

    def _wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        op, record = get_operator(function), self._tape.record

        def record_call(*args: Any, **kwargs: Any) -> Any:
            if op.is_python and not collect_leaves(Value, args):
                return function(*args)
            return record(op, args, kwargs).result

        return record_call


def check_output_shapes(files: SampleFiles, role: str, program: Program) -> None:
    """Run `files` on shape-only values, and compare the outputs with `program`'s.

    Raise `GradsmithError`, naming `role`, if a static shape or a dtype differs.
    """
    sample, tape = ParsedSample.parse(files, role), Tape()
    namespace = sample.forward.__globals__
    for name, module in namespace.items():
        if isinstance(module, ModuleType):
            namespace[name] = _RecordingProxy(module, tape)

    def make_argument(meta: TensorMeta) -> int | Value:
        if meta.name in sample.size_arguments:
            return sample.size_arguments[meta.name]
        strides = compute_dense_strides(meta.shape)
        return Value(Layout(meta.shape, strides, get_dtype(meta), _CPU))

    results = sample.forward(*map(make_argument, sample.metas))
    dynamic_values = set(program.dynamic_values)
    for name, result in zip(program.outputs, results, strict=True):
        if name not in dynamic_values:
            actual = tuple(result.layout.shape), str(result.layout.dtype)
            expected = program.values[name].shape_and_dtype
            if actual != expected:
                raise GradsmithError(
                    f"{role} returns {actual} for `{name}`, expected {expected}"
                )
