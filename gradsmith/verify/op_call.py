"""The arguments of one call of an op, and conversions to and from flat tensor lists."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradsmith.eager.utils import collect_tensors, map_tensors

#: One entry for each tensor of a call or of its results. None represents zeros.
type OptionalTensors = Sequence[Tensor | None]
#: One flag for each tensor of a call or of its results.
type TensorMask = Sequence[bool]


@dataclass(frozen=True)
class OpCall:
    #: The kind of input, as reports print it: "broadcast".
    kind: str
    arguments: Sequence[Any]
    #: The values are zeros, ties or of extreme magnitude, so subgradient conventions and
    #: rounding may differ between implementations.
    is_extreme: bool = False
    #: Also run the checks that compute the gradient once for each input and output.
    is_exhaustive: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return collect_tensors(self.arguments)

    def replace_tensors(self, tensors: Iterable[Tensor]) -> OpCall:
        return replace(self, arguments=substitute_tensors(self.arguments, tensors))

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> OpCall:
        return self.replace_tensors(map(function, self.tensors))

    def move_to(self, device: torch.device) -> OpCall:
        """Return this call with its tensors on `device`, and that as each device argument."""
        arguments = [
            device if isinstance(value, torch.device) else value
            for value in self.map_tensors(lambda tensor: tensor.to(device)).arguments
        ]
        return replace(self, arguments=arguments)


def substitute_tensors(values: Sequence[Any], replacements: Iterable[Any]) -> list[Any]:
    """Return `values` with each tensor replaced by the next of `replacements`."""
    iterator = iter(replacements)
    return list(map_tensors(lambda _: next(iterator), values))


def unflatten_like(
    template: Sequence[Any], flat_values: Iterable[Any], fill_value: Any
) -> list[Any]:
    """Nest `flat_values` like the tensors of `template`, with `fill_value` elsewhere."""
    iterator = iter(flat_values)

    def build_entry(value: Any) -> Any:
        if isinstance(value, Tensor):
            return next(iterator)
        return list(map(build_entry, value)) if collect_tensors([value]) else fill_value

    return list(map(build_entry, template))


def flatten_like(template: Sequence[Any], values: Sequence[Any]) -> list[Tensor | None]:
    """Return the entry of `values` for each tensor of `template`."""
    flat_values: list[Tensor | None] = []
    for reference, value in zip(template, values, strict=True):
        if isinstance(reference, Tensor):
            flat_values.append(value)
        elif collect_tensors([reference]):
            flat_values += flatten_like(reference, value or [None] * len(reference))
    return flat_values


def build_tensor_labels(names: Sequence[str], values: Sequence[Any]) -> list[str]:
    """Return one label for each tensor in `values`, such as "x" or "tensors[1]"."""
    labels = []
    for name, value in zip(names, values, strict=True):
        if isinstance(value, Tensor):
            labels.append(name)
        elif isinstance(value, list | tuple):
            labels += [
                f"{name}[{index}]"
                for index, element in enumerate(value)
                if isinstance(element, Tensor)
            ]
    return labels


def make_one_hot_mask(index: int, length: int) -> list[bool]:
    return [other_index == index for other_index in range(length)]


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def get_max_epsilon(tensors: Iterable[Tensor | None]) -> float:
    """Return the largest machine epsilon among `tensors`, at least that of float64."""
    dtypes = {
        tensor.dtype for tensor in tensors if tensor is not None and is_inexact(tensor)
    }
    return max(torch.finfo(dtype).eps for dtype in (torch.float64, *dtypes))


def sample_normal_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    sample = torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator)
    return sample.to(tensor.device)


def make_noncontiguous(tensor: Tensor) -> Tensor:
    """Copy `tensor` to a layout with reversed strides, gaps and a storage offset."""
    buffer = tensor.new_zeros([*tensor.shape[::-1], 2])
    return buffer[..., 1].permute([*range(tensor.ndim)][::-1]).copy_(tensor)
