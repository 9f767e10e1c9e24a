"""Saves forward values for the backward. eager/tensor_wrapper.h is the C++ counterpart."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor

from gradsmith.eager import utils
from gradsmith.makers.runtime import TensorMeta


@dataclass(frozen=True, slots=True)
class TensorWrapper:
    """Saves and recovers one forward input or output: a tensor, a tensor list, or None.

    Tensors are passed to `save_for_backward`, which frees them after the backward and
    avoids a reference cycle through outputs. With `no_need_buffer`, only their metadata
    is saved. A wrapper holds no values, so all calls of an op share it.
    """

    name: str
    #: The index of the value in the concatenation of the op's arguments and results.
    slot: int
    no_need_buffer: bool
    is_list: bool

    def save(self, values: list[Any], saved_tensors: list[Tensor]) -> None:
        """Move the tensors of `values[slot]` to `saved_tensors`, leaving their count.

        With `no_need_buffer`, replace them with their metadata instead.
        """
        value = values[self.slot]
        if value is None:
            return
        if self.no_need_buffer:
            values[self.slot] = (
                utils.map_tensors(TensorMeta.create, value)
                if self.is_list
                else TensorMeta.create(value)
            )
        elif self.is_list:
            values[self.slot] = len(value)
            saved_tensors += value
        else:
            values[self.slot] = 1
            saved_tensors.append(value)

    def recover(self, values: list[Any], saved_tensors: Iterator[Tensor]) -> None:
        """Replace the count in `values[slot]` with that many of `saved_tensors`."""
        if (tensor_count := values[self.slot]) is not None:
            values[self.slot] = (
                list(islice(saved_tensors, tensor_count))
                if self.is_list
                else next(saved_tensors)
            )
