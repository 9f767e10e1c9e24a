"""Represents every kind of source as a function of a flat list of tensors."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradsmith.errors import GradsmithError
from gradsmith.extract.format.tensor_meta import TensorMeta
from gradsmith.extract.frontend.cpu_adapter import CpuAdapter
from gradsmith.graph import Kind, TrainingGraphs, build_backward
from gradsmith.graph.ir.pytree import flatten


@dataclass
class FlatModel:
    function: Callable[..., Any]
    #: `metas` and `kinds` have one element for each argument of `function`.
    metas: list[TensorMeta]
    kinds: list[Kind]
    #: The names of the arguments that require a gradient.
    trainable_names: set[str]
    adapter: CpuAdapter
    #: The indices of the arguments that `function` mutates in place.
    mutated_indices: list[int] = field(default_factory=list)

    def run(self, *tensors: Tensor) -> list[Tensor]:
        """Call `function` under `adapter`, and return the tensors in its result."""
        arguments = list(tensors)
        for index in self.mutated_indices:  # Autograd rejects in-place ops on a leaf.
            arguments[index] = tensors[index].clone()
        self.adapter.input_metas = dict(
            zip(map(id, arguments), self.metas, strict=True)
        )
        self.adapter.inference_norm_count = 0
        with torch.set_grad_enabled(torch.is_grad_enabled()), self.adapter:
            result = self.function(*arguments)
        for index in self.mutated_indices:
            tensors[index].detach().copy_(arguments[index].detach())
        leaves: list[tuple[str, Any]] = []
        flatten(result, leaves)
        return [leaf for _, leaf in leaves if isinstance(leaf, Tensor)]

    def make_meta_inputs(self, requires_grad: bool = True) -> list[Tensor]:
        return [
            _make_meta_tensor(meta, requires_grad and meta.name in self.trainable_names)
            for meta in self.metas
        ]

    def build_graphs(self, primitives: bool, strict: bool) -> TrainingGraphs:
        """Build the training graphs.

        Retry once if the model mutates an input in place.
        """
        try:
            return build_backward(
                self.run, self.make_meta_inputs(), None, None, primitives, strict
            )
        except RuntimeError as error:
            if self.mutated_indices or "leaf Variable" not in str(error):
                raise
            self.find_mutated_inputs()
            if not self.mutated_indices:
                raise
        return self.build_graphs(primitives, strict)

    def find_mutated_inputs(self) -> None:
        """Set `mutated_indices` from a trace without gradients."""
        signature = build_backward(self.run, self.make_meta_inputs(False)).signature
        input_targets = [
            slot.target for slot in signature.forward_inputs if slot.kind == Kind.INPUT
        ]
        self.mutated_indices = [
            input_targets.index(slot.target)
            for slot in signature.forward_outputs
            if slot.kind == Kind.MUTATION and slot.target in input_targets
        ]


def get_dtype(meta: TensorMeta) -> torch.dtype:
    dtype = getattr(torch, meta.dtype.rpartition(".")[2], None)
    if not isinstance(dtype, torch.dtype):
        raise GradsmithError(f"`{meta.name}` has the unknown dtype {meta.dtype!r}")
    return dtype


def _make_meta_tensor(meta: TensorMeta, requires_grad: bool) -> Tensor:
    """Return a contiguous meta tensor with the shape and dtype of `meta`."""
    return torch.empty(
        meta.shape, dtype=get_dtype(meta), device="meta", requires_grad=requires_grad
    )


def set_parameter_names(function: Callable[..., Any], names: Iterable[str]) -> None:
    """Set the signature of a variadic `function`, which names its graph inputs."""
    kind = inspect.Parameter.POSITIONAL_ONLY
    parameters = [inspect.Parameter(name, kind) for name in names]
    vars(function)["__signature__"] = inspect.Signature(parameters)
