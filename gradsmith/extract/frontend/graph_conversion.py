"""Converts `TrainingGraphs` to programs, with the slots of their signatures."""

import math
import os
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.extract.format.program import (
    EFFECT,
    POINTWISE,
    SIZE_DTYPE,
    VIEW,
    Call,
    Program,
)
from gradsmith.extract.format.tensor_meta import LITERAL_NUMEL_LIMIT, TensorMeta
from gradsmith.extract.frontend.flat_model import FlatModel
from gradsmith.graph import Kind, TrainingGraphs
from gradsmith.graph.ir.graph import GraphArgument, Subgraph
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import Operator
from gradsmith.graph.ir.printer import Namespace, format_argument, format_function_name
from gradsmith.graph.passes.simplify import ROW_MAJOR

type Slot = dict[str, Any]
_VALID_IDENTIFIER = re.compile(r"[A-Za-z]\w*", re.ASCII)
_BUILTIN_NAMESPACES = ("aten::", "prims::")


@dataclass
class ConvertedGraph:
    program: Program
    inputs: list[Slot]
    outputs: list[Slot]
    #: The inputs that the model captured instead of taking them as arguments.
    captured_tensors: dict[str, Tensor] = field(default_factory=dict)


def describe_tensor(
    name: str, tensor: Tensor, include_data: bool = False
) -> TensorMeta:
    """Return the metadata of `tensor`.

    It includes the values if `tensor` is small or `include_data` is set. Raise
    `UnsupportedError` if `include_data` is set for a meta or fake tensor.
    """
    meta = TensorMeta(name, tuple(tensor.shape), str(tensor.dtype), original_name=name)
    if tensor.is_meta or internals.fake_tensors.is_fake(tensor):
        if include_data:
            raise UnsupportedError(
                f"the constant `{name}` is a meta or fake tensor without values"
            )
        return meta._replace(mean=0.0, std=0.1) if meta.is_differentiable else meta
    tensor = tensor.detach().cpu()
    if include_data or tensor.numel() < LITERAL_NUMEL_LIMIT:
        meta = meta._replace(data=tensor.flatten().tolist())
    if tensor.is_floating_point() and tensor.numel():
        statistics = torch.std_mean(tensor.float(), correction=0)
        std, mean = (
            float(f"{statistic:.4g}") if math.isfinite(statistic) else None
            for statistic in statistics
        )
        return meta._replace(
            mean=mean, std=std, min_val=0 if tensor.min() >= 0 else None
        )
    if meta.is_integer and meta.data is None:
        return meta._replace(min_val=tensor.min().item(), max_val=tensor.max().item())
    return meta


def convert_graphs(
    graphs: TrainingGraphs, flat_model: FlatModel
) -> tuple[ConvertedGraph, ConvertedGraph]:
    """Return the forward and the backward graph. A value has the same name in both."""
    converter = _GraphConverter()
    partition, captured = graphs.get_partition()
    model_inputs = iter(zip(flat_model.metas, flat_model.kinds, strict=True))
    inputs, captured_tensors = [], {}
    for argument in partition.forward.inputs:
        if argument.kind == Kind.INPUT:
            meta, kind = next(model_inputs)
        else:
            kind = argument.kind
            captured_tensors[str(argument.target)] = captured[argument.value]
            meta = describe_tensor(
                str(argument.target), captured[argument.value], kind == Kind.CONSTANT
            )
        converter.source_names_by_target[argument.target] = meta.name
        name = converter.define_value(argument.value, meta.name)
        converter.source_names_by_name[name] = meta.name
        stride = converter.values[name].stride
        converter.values[name] = meta._replace(name=name, stride=stride)
        inputs.append({"name": name, "kind": str(kind), "target": meta.name})
    forward = converter.convert_graph(partition.forward, inputs)
    forward.captured_tensors = captured_tensors
    for value, forward_output in partition.saved.items():
        converter.names[value] = converter.names[forward_output]
    for argument in partition.backward.inputs[len(partition.saved) :]:
        converter.define_value(argument.value, f"tangent_{argument.target}")
    return forward, converter.convert_graph(
        partition.backward, converter.convert_slots(partition.backward.inputs)
    )


class _GraphConverter:
    def __init__(self) -> None:
        self.namespace = Namespace()
        self.names: dict[Value, str] = {}
        self.values: dict[str, TensorMeta] = {}
        self.dynamic_values: list[str] = []
        #: The source's name of each input, keyed by its target and by its program name.
        self.source_names_by_target: dict[Any, str] = {}
        self.source_names_by_name: dict[str, str] = {}

    def define_value(self, value: Value, name_hint: str) -> str:
        """Assign `value` a unique name from `name_hint`, and record its metadata."""
        is_valid_name = _VALID_IDENTIFIER.fullmatch(name_hint)
        name = (
            self.namespace.create_name(name_hint)
            if is_valid_name
            else self.namespace.create_sanitized_name(name_hint)
        )
        self.names[value] = name
        if value.layout is None:
            self.dynamic_values.append(name)
            size_hint = [internals.fake_tensors.choose_valid_size(value.number)]
            self.values[name] = TensorMeta(name, (), SIZE_DTYPE, data=size_hint)
            return name
        shape, stride, dtype = value.layout[:3]
        if type(sum(shape, sum(stride))) is not int:
            self.dynamic_values.append(name)
            shape, stride = (
                tuple(map(internals.fake_tensors.choose_valid_size, sizes))
                for sizes in (shape, stride)
            )
        self.values[name] = TensorMeta(name, shape, str(dtype), stride)
        return name

    def convert_slots(self, arguments: list[GraphArgument]) -> list[Slot]:
        """Return the signature slots of `arguments`, without duplicate saved values."""
        slots: dict[str | int, Slot] = {}
        for index, argument in enumerate(arguments):
            name = self.names[argument.value]
            target = self.source_names_by_target.get(argument.target, argument.target)
            key = name if argument.kind == Kind.SAVED else index
            slot = {"name": name, "kind": str(argument.kind), "target": target}
            if argument.kind == Kind.SAVED:
                slot["target"] = self.source_names_by_name.get(name, name)
                if name not in self.source_names_by_name:
                    slot["made_at"] = _format_source_location(argument.value)
            slots.setdefault(key, slot)
        return list(slots.values())

    def convert_graph(self, subgraph: Subgraph, inputs: list[Slot]) -> ConvertedGraph:
        calls = []
        for node in subgraph.nodes:
            # An extracted graph runs without autograd, on contiguous tangents.
            if node.op is ROW_MAJOR or node.op.name in ("aten::detach", "aten::alias"):
                self.names[node.result] = self.names[node.args[0]]
            else:
                calls.append(self.convert_call(node))
        outputs = self.convert_slots(subgraph.outputs)
        input_names, output_names = (
            [slot["name"] for slot in slots] for slots in (inputs, outputs)
        )
        return ConvertedGraph(
            Program(input_names, calls, output_names, self.values, self.dynamic_values),
            inputs,
            outputs,
        )

    def convert_call(self, node: Node) -> Call:
        target, op, kind = _describe_operator(node.op)
        is_sequence = isinstance(node.result, list | tuple)
        results: list[str | None] = []
        for result in node.result if is_sequence else node.outputs:
            if isinstance(result, list | tuple):
                raise UnsupportedError(f"{node.op.name} returns nested lists")
            results.append(
                self.define_value(result, op.lstrip("_"))
                if type(result) is Value
                else None
            )
        kwargs = node.kwargs and dict(
            zip(node.kwargs, self.convert_arguments(node.kwargs.values()), strict=True)
        )
        inputs = [self.names[value] for value in node.inputs]
        kind = EFFECT if node.has_effect and not results else kind
        args = self.convert_arguments(node.args)
        return Call(target, op, kind, args, kwargs, inputs, results, is_sequence)

    def convert_arguments(self, arguments: Any) -> list[Any]:
        """Convert values to names, and other non-numeric objects to Python source."""
        converted: list[Any] = []
        for argument in arguments:
            argument_type = type(argument)
            if argument_type is Value:
                converted.append(self.names[argument])
            elif argument_type in (int, bool, float, complex) or argument is None:
                converted.append(argument)
            elif isinstance(argument, list | tuple):
                converted.append(self.convert_arguments(argument))
            else:
                converted.append(
                    'torch.device("cpu")'
                    if argument_type is torch.device
                    else format_argument(argument, {})
                )
        return converted


def _format_source_location(value: Value) -> str | None:
    """Return `FILE:LINE` of the statement that computes `value`, or None if unknown."""
    source = value.node and value.node.provenance.source
    return f"{os.path.basename(source[0])}:{source[1]}" if source else None


@cache
def _describe_operator(op: Operator) -> tuple[str, str, str]:
    """Return the `Call.target`, `Call.op` and `Call.kind` of `op`.

    Raise `UnsupportedError` if `op` is not built into PyTorch.
    """
    if not op.is_python and not op.name.startswith(_BUILTIN_NAMESPACES):
        raise UnsupportedError(
            f"the graph calls {op.name}, which is not built into PyTorch. --primitives "
            "expands an op whose spec has a formula"
        )
    is_pointwise = torch.Tag.pointwise in getattr(op.target, "tags", ())
    kind = VIEW if op.shares_memory else POINTWISE if is_pointwise else ""
    return format_function_name(op), op.short_name, kind
