"""Searches for a valid call of a formula, guided by how far the rejected calls get.

Random shapes rarely satisfy a formula with many inputs: each needs its own rank, and some
need sizes such as 4 * hidden_size. A rejected call that fails later in the formula has
satisfied more of them, so the search mutates those calls first, as a fuzzer does.
"""

import random
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from gradsmith.verify.input_spec import (
    CANDIDATE_BOUNDS,
    DEFAULT_BOUNDS,
    INDEX_BOUNDS,
    InputSpec,
    Parameter,
    SymbolicShape,
    TensorSpec,
)

_BASE_SIZE = 4
_OTHER_SIZES = (1, 2, 2, 3, 3, 5, 5, 8, 12, 16)
_RANKS = (1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5)
#: A larger number in an error message is not tried as a size.
_MAX_SIZE = 64
_SPECS_PER_REJECTION = 4
_DTYPE_ERROR_PATTERN = re.compile(r"type|long|bool|integer|ind(ex|ices)", re.IGNORECASE)


class Rejection(NamedTuple):
    """Why an op rejected a call."""

    #: Orders rejections by how much of the op ran before them.
    progress: tuple[float, ...]
    message: str

    @classmethod
    def from_exception(cls, stage: int, error: Exception) -> "Rejection":
        """Measure progress as the instruction offset in each frame of the traceback."""
        frames = traceback.walk_tb(error.__traceback__)
        next(frames)  # This frame caught the error, and has run on since.
        return cls((stage, *(frame.f_lasti for frame, _ in frames)), str(error))


NON_FINITE_RESULT = Rejection((float("inf"),), "its result was not finite")


class GuidedSearch:
    """Mutates the rejected specs that got furthest, until `find_rejection` accepts one.

    Args:
        parameters: The op's parameters, in schema order.
        find_rejection: Samples calls from a spec, and returns None if all are valid.
        apply_hint: Restores the properties of a tensor that its `verify` hint fixes.
        rng: The source of the mutations.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        find_rejection: Callable[[InputSpec], Rejection | None],
        apply_hint: Callable[[Parameter, TensorSpec], TensorSpec],
        rng: random.Random,
    ) -> None:
        self.parameters, self.rng = parameters, rng
        self.find_rejection, self.apply_hint = find_rejection, apply_hint
        #: Rejected specs by progress, then by the error message without its numbers.
        self._corpus: dict[
            tuple[float, ...], dict[str, list[tuple[InputSpec, Rejection]]]
        ] = {}

    def run(
        self, initial_specs: Iterable[InputSpec], max_attempts: int
    ) -> InputSpec | None:
        """Return a valid spec, or None if `max_attempts` mutations find none."""
        for spec in self._generate_specs(initial_specs, max_attempts):
            if (rejection := self.find_rejection(spec)) is None:
                return spec
            self._record_rejection(spec, rejection)
        return None

    def _generate_specs(
        self, initial_specs: Iterable[InputSpec], max_attempts: int
    ) -> Iterator[InputSpec]:
        yield from initial_specs
        for _ in range(max_attempts if self.parameters else 0):
            spec, rejection = self._select_rejected_spec()
            for _ in range(self.rng.choice((1, 1, 1, 2, 2, 3))):
                spec = self._mutate_spec(spec, rejection)
            # With only integer tensors, a formula may run and have no gradient to test.
            if any(tensor.dtype.is_floating_point for tensor in spec.tensors.values()):
                yield spec

    def _record_rejection(self, spec: InputSpec, rejection: Rejection) -> None:
        """Keep the specs with the fewest irregularities, and the newest among equals."""
        by_message = self._corpus.setdefault(rejection.progress, {})
        entries = by_message.setdefault(re.sub(r"\d+", "", rejection.message), [])
        entries.insert(0, (spec, rejection))
        entries.sort(key=lambda entry: _count_irregularities(entry[0]))
        del entries[_SPECS_PER_REJECTION:]

    def _select_rejected_spec(self) -> tuple[InputSpec, Rejection]:
        """Prefer the most progress, but also back out of a choice that is a dead end."""
        levels = sorted(self._corpus, reverse=True)
        depth = int(self.rng.expovariate(self.rng.choice((2, 0.3)))) % len(levels)
        return self.rng.choice(
            self.rng.choice(list(self._corpus[levels[depth]].values()))
        )

    def _mutate_spec(self, spec: InputSpec, rejection: Rejection) -> InputSpec:
        parameter = self.rng.choice(self.parameters)
        if not parameter.is_tensor:
            value = self.rng.choice(parameter.candidate_values)
            return spec.replace_attribute(parameter.index, value)
        tensor = spec.tensors[parameter.index]
        dtype_rate = 0.5 if _DTYPE_ERROR_PATTERN.search(rejection.message) else 0.05
        if self.rng.random() < dtype_rate:
            dtype = self.rng.choice((torch.int64, torch.bool, torch.float64))
            bounds = DEFAULT_BOUNDS if dtype.is_floating_point else INDEX_BOUNDS
            tensor = replace(tensor, dtype=dtype, bounds=bounds)
        elif self.rng.random() < (0.8 if rejection is NON_FINITE_RESULT else 0.1):
            tensor = self._mutate_values(tensor)
        else:
            tensor = replace(
                tensor, shape=self._mutate_shape(tensor.shape, spec, rejection)
            )
        if len(tensor.shape) < 2 or len(set(tensor.shape[-2:])) > 1:
            tensor = replace(tensor, matrix=None)
        tensors = {**spec.tensors, parameter.index: self.apply_hint(parameter, tensor)}
        return replace(spec, tensors=tensors)

    def _mutate_values(self, tensor: TensorSpec) -> TensorSpec:
        if not tensor.dtype.is_floating_point:
            return tensor
        if self.rng.random() < 0.2:
            return replace(tensor, matrix="positive_definite")
        return replace(tensor, bounds=self.rng.choice(CANDIDATE_BOUNDS), matrix=None)

    def _mutate_shape(
        self, shape: SymbolicShape, spec: InputSpec, rejection: Rejection
    ) -> SymbolicShape:
        rng = self.rng
        match rng.choice(
            ("rank", "rank", "size", "size", "copy") if shape else ["rank"]
        ):
            case "rank":
                return (_BASE_SIZE,) * rng.choice(_RANKS)
            case "copy":
                other = rng.choice(list(spec.tensors.values()))
                sizes = spec.resolve_shape(other.shape)
                return rng.choice((sizes, sizes[:-1], sizes[:1], sizes[-1:])) or shape
        numbers = map(int, re.findall(r"\d+", rejection.message))
        mentioned_sizes = [number for number in numbers if 0 < number <= _MAX_SIZE]
        size = rng.choice(rng.choice((_OTHER_SIZES, mentioned_sizes or _OTHER_SIZES)))
        dim = rng.choice((len(shape) - 1, rng.randrange(len(shape))))
        return (*shape[:dim], size, *shape[dim + 1 :])


def _count_irregularities(spec: InputSpec) -> int:
    """Count the unusual sizes and dtypes. A size of 1 broadcasts, so it counts twice."""
    tensors = spec.tensors.values()
    sizes = [size for tensor in tensors for size in tensor.shape]
    discrete_count = sum(not tensor.dtype.is_floating_point for tensor in tensors)
    return len(sizes) - sizes.count(_BASE_SIZE) + sizes.count(1) + discrete_count
