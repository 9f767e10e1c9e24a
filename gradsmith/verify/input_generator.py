"""Generates test calls from an op's signature and hints.

A search finds one InputSpec that the forward accepts. It starts from shapes whose sizes are
all equal, so that only the ranks must match. Each further call changes one property of it.
"""

import itertools
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter

import torch
from torch import Tensor

from gradsmith.eager.utils import collect_tensors
from gradsmith.verify.guided_search import NON_FINITE_RESULT, GuidedSearch, Rejection
from gradsmith.verify.input_spec import (
    BATCH_DIMS,
    CANDIDATE_BOUNDS,
    DEFAULT_BOUNDS,
    INDEX_BOUNDS,
    InputSpec,
    Parameter,
    SymbolicShape,
    TensorSpec,
)
from gradsmith.verify.op_call import OpCall, is_inexact
from gradsmith.verify.op_under_test import OpUnderTest
from gradsmith.verify.report import summarize_exception

_INITIAL_SHAPES: tuple[SymbolicShape, ...] = (
    (3, 4),
    (4, 4),
    (4,),
    (4, 4, 4),
    (4, 4, 4, 4),
)
_DTYPES = (torch.float64, torch.int64, torch.bool, torch.float32, torch.complex128)
_MASK_NAME_PATTERN = re.compile(r"mask|cond|keep")
_INDEX_NAME_PATTERN = re.compile(
    r"ind(ex|ices)|idx|target|label|ids$|offset|length|position"
)
_PER_CHANNEL_NAME_PATTERN = re.compile(r"bias|running_mean|running_var")
#: Calls that read only one triangle of a matrix, and assume that it is symmetric.
_SYMMETRIC_OP_PATTERN = re.compile(r"(cholesky(_ex)?|eigh|eigvalsh)\(")
#: More elements than any vector register holds, and not a multiple of its width.
_WIDE_SIZE = 38
_EXTREME_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "some zeros": lambda x: x * (torch.arange(x.numel()).view(x.shape) % 3 != 1),
    "ties": lambda x: x.real.round().to(x.dtype),
    "spread out": lambda x: x * 12,
    "large": lambda x: x * 500,
    "tiny": lambda x: x * 1e-4,
    "all zeros": torch.zeros_like,
}


class InputGenerator:
    """Generates valid calls of `op`. The search tries `max_attempts` random specs."""

    def __init__(
        self, op: OpUnderTest, generator: torch.Generator, max_attempts: int
    ) -> None:
        self.op, self.generator, self.max_attempts = op, generator, max_attempts
        self.rng = random.Random(generator.initial_seed())
        parameters = [Parameter(op, index) for index in range(len(op.argument_names))]
        self.parameters = parameters
        self.tensor_parameters = [
            parameter for parameter in parameters if parameter.is_tensor
        ]
        self.attribute_parameters = [
            parameter for parameter in parameters if not parameter.is_tensor
        ]
        self.free_shape_indices = self._find_tensor_indices(
            lambda parameter: "shape" not in parameter.hint
        )
        size_names = (
            size
            for key in ("shape", "bounds")
            for parameter in self.tensor_parameters
            for size in parameter.hint.get(key, ())
            if isinstance(size, str) and size != BATCH_DIMS
        )
        self.size_names = list(dict.fromkeys(size_names))
        #: The reason for the first rejection of a call, for the error message.
        self.rejection_reason = ""
        self.allows_infinities = False
        formula = op.metadata.get("formula", "")
        self.needs_symmetry = bool(_SYMMETRIC_OP_PATTERN.search(formula))

    def generate_calls(self) -> Iterator[OpCall]:
        """Yield calls that the op accepts; none if the search finds no valid spec."""
        base_spec = self._find_valid_spec()
        if base_spec is None:
            # An op that masks attention scores returns -inf by design.
            self.allows_infinities = True
            base_spec = self._find_valid_spec()
        if base_spec is None:
            return
        base_spec, used_specs = self._relax_spec(base_spec), []
        for kind, spec in self._generate_variants(base_spec):
            if spec not in used_specs and (call := self._sample_call(spec, kind)):
                used_specs.append(spec)
                yield replace(call, is_exhaustive=kind in ("plain", "absent", "wide"))
        yield from self._generate_extreme_calls(base_spec)

    def accepts(self, call: OpCall) -> bool:
        """Return whether the forward runs on `call` and returns finite values."""
        return self.find_rejection(call) is None

    def find_rejection(self, call: OpCall) -> Rejection | None:
        """Return why the op rejects `call`, or None if it accepts it."""
        op = self.op
        # The composite defines the valid calls of a new op: a fused kernel that rejects
        # one of them must fail a check, and not be filtered out here. It runs on the
        # CPU, because an index that is out of range on a GPU ends the process's use of it.
        stages = [(op.run_composite, call)] if op.is_new and op.rule.composite else []
        if not stages or "kernel" in op.metadata:
            stages.append((op.run_forward, call.move_to(op.device)))
        for stage, (function, stage_call) in enumerate(stages):
            try:
                results = function(stage_call)
            except Exception as error:
                reason = f"it raised {summarize_exception(error)}"
                self.rejection_reason = self.rejection_reason or reason
                return Rejection.from_exception(stage, error)
        output_mask = op.get_differentiable_output_mask(results)
        for output in itertools.compress(collect_tensors(results), output_mask):
            is_valid = ~output.isnan() if self.allows_infinities else output.isfinite()
            if not is_valid.all():
                reason = NON_FINITE_RESULT.message
                self.rejection_reason = self.rejection_reason or reason
                return NON_FINITE_RESULT
        return None

    def _find_spec_rejection(self, spec: InputSpec) -> Rejection | None:
        """Sample twice, since one sample may be in the op's domain by chance."""
        calls = (
            OpCall("plain", spec.sample_arguments(self.generator)) for _ in range(2)
        )
        return next(filter(None, map(self.find_rejection, calls)), None)

    def _find_tensor_indices(self, predicate: Callable[[Parameter], bool]) -> list[int]:
        parameters = filter(predicate, self.tensor_parameters)
        return [parameter.index for parameter in parameters]

    def _sample_call(
        self, spec: InputSpec, kind: str = "plain", max_attempts: int = 2
    ) -> OpCall | None:
        """Return the first call sampled from `spec` that the op accepts, or None."""
        for _ in range(max_attempts):
            call = OpCall(kind, spec.sample_arguments(self.generator))
            if self.accepts(call):
                return call
        return None

    def _accepts_all_samples(self, spec: InputSpec, sample_count: int) -> bool:
        """Sample repeatedly, since one sample may be in the op's domain by chance."""
        return all(self._sample_call(spec, max_attempts=1) for _ in range(sample_count))

    def _find_valid_spec(self) -> InputSpec | None:
        """Try float64 specs and their mutations, random specs, then float32 ones."""
        float64_specs, float32_specs = (
            [
                self._build_uniform_spec(shape, TensorSpec(shape, dtype, bounds))
                for shape in _INITIAL_SHAPES
                for bounds in CANDIDATE_BOUNDS
            ]
            for dtype in (torch.float64, torch.float32)
        )
        search = GuidedSearch(
            self.parameters, self._find_spec_rejection, self._apply_hint, self.rng
        )
        has_formula = self.op.is_new and self.op.rule.composite is not None
        mutation_count = self.max_attempts * len(self.tensor_parameters)
        if spec := search.run(float64_specs, mutation_count if has_formula else 0):
            return spec
        mutation_rates = [
            index / self.max_attempts for index in range(self.max_attempts)
        ]
        midpoint = self.max_attempts // 2
        specs = itertools.chain(
            map(self._sample_input_spec, mutation_rates[:midpoint]),
            float32_specs,
            map(self._sample_input_spec, mutation_rates[midpoint:]),
        )
        return next(itertools.filterfalse(self._find_spec_rejection, specs), None)

    def _build_uniform_spec(
        self, shape: SymbolicShape, template: TensorSpec
    ) -> InputSpec:
        """Use `template` for every tensor, and the first value of every attribute."""
        is_square = len(set(shape)) == 1
        sizes = itertools.repeat(4) if is_square else itertools.cycle((4, 3, 5, 2))
        return InputSpec(
            {
                parameter.index: self._apply_hint(
                    parameter, self._apply_name_heuristics(parameter, template)
                )
                for parameter in self.tensor_parameters
            },
            {
                parameter.index: parameter.candidate_values[0]
                for parameter in self.attribute_parameters
            },
            dict(zip(self.size_names, sizes, strict=False)),
        )

    def _sample_input_spec(self, mutation_rate: float) -> InputSpec:
        """Return a random spec.

        A higher `mutation_rate`, from 0 to 1, makes other dtypes, absent inputs and
        non-default attributes more likely.
        """
        rng, maker = self.rng, self.op.maker
        dtypes = _DTYPES if maker is None or maker.supports_complex else _DTYPES[:-1]

        def should_mutate(weight: float = 1.0) -> bool:
            return rng.random() < (0.1 + 0.5 * mutation_rate) * weight

        size = rng.choice((4, 4, 4, 3, 2, 6))
        shared_bounds = rng.choice(CANDIDATE_BOUNDS[:3])
        spec = replace(
            self._build_uniform_spec((size,), TensorSpec(())),
            named_sizes=dict.fromkeys(self.size_names, size),
            batch_shape=rng.choice(((size,), (size,), (), (size, size))),
        )
        tensor_specs = {}
        for parameter in self.tensor_parameters:
            rank = rng.choice((0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5))
            shape = [1 if should_mutate(0.1) else size for _ in range(rank)]
            bounds = rng.choice(CANDIDATE_BOUNDS) if should_mutate() else shared_bounds
            tensor_spec = self._apply_name_heuristics(
                parameter, TensorSpec(tuple(shape), bounds=bounds)
            )
            if should_mutate(0.3 if parameter.has_gradient else 2):
                dtype = rng.choice(dtypes)
                bounds = bounds if dtype.is_floating_point else INDEX_BOUNDS
                tensor_spec = replace(tensor_spec, dtype=dtype, bounds=bounds)
            is_positive_definite = (
                rank >= 2
                and shape[-1] == shape[-2]
                and tensor_spec.dtype.is_floating_point
                and should_mutate(0.5)
            )
            tensor_spec = replace(
                tensor_spec,
                matrix="positive_definite" if is_positive_definite else None,
                is_present=not (parameter.is_optional and should_mutate(0.7)),
            )
            tensor_specs[parameter.index] = self._apply_hint(parameter, tensor_spec)
        for parameter in self.attribute_parameters:
            if should_mutate(1.5):
                value = rng.choice(parameter.candidate_values)
                spec = spec.replace_attribute(parameter.index, value)
        return replace(spec, tensors=tensor_specs)

    def _apply_name_heuristics(
        self, parameter: Parameter, spec: TensorSpec
    ) -> TensorSpec:
        """Adjust `spec` if the parameter's name suggests a bias, a mask or indices."""
        if not self.op.is_new and _PER_CHANNEL_NAME_PATTERN.fullmatch(parameter.name):
            return replace(spec, shape=spec.shape[-1:])
        if not (parameter.has_gradient and self.op.maker):
            if _MASK_NAME_PATTERN.search(parameter.name):
                return replace(spec, dtype=torch.bool)
            if _INDEX_NAME_PATTERN.search(parameter.name):
                return replace(spec, dtype=torch.int64, bounds=INDEX_BOUNDS)
        return spec

    def _apply_hint(self, parameter: Parameter, spec: TensorSpec) -> TensorSpec:
        """Override `spec` with the parameter's hint and the constraints of the op."""
        hint = parameter.hint
        dtype = getattr(torch, hint["dtype"]) if "dtype" in hint else spec.dtype
        if "bounds" in hint and "dtype" not in hint and dtype == torch.bool:
            dtype = torch.float64
        is_index = not (dtype.is_floating_point or dtype.is_complex)
        is_square = len(spec.shape) >= 2 and spec.shape[-1] == spec.shape[-2]
        if self.needs_symmetry and is_square and not is_index:
            spec = replace(spec, matrix="positive_definite")
        is_unbounded_index = is_index and "bounds" not in hint
        return replace(
            spec,
            shape=tuple(hint.get("shape", (4, 4) if "matrix" in hint else spec.shape)),
            dtype=dtype,
            bounds=tuple(hint.get("bounds", INDEX_BOUNDS if is_index else spec.bounds)),
            matrix=hint.get("matrix") if hint else spec.matrix,
            index_uniqueness=self.op.index_uniqueness if is_unbounded_index else None,
            list_length=2 if parameter.is_list else None,
        )

    def _relax_spec(self, spec: InputSpec) -> InputSpec:
        """Remove each constraint that the search added and the op does not require."""
        for parameter in self.tensor_parameters:
            index, hint = parameter.index, parameter.hint
            if not spec.tensors[index].is_present:
                for rank in range(5) if index in self.free_shape_indices else [None]:
                    relaxed = spec.replace_tensors([index], is_present=True)
                    if rank is not None:
                        shape = (_get_max_size(spec),) * rank
                        relaxed = relaxed.replace_tensors([index], shape=shape)
                    spec = relaxed if self._sample_call(relaxed) else spec
            relaxations: list[dict[str, object]] = []
            if parameter.has_gradient and "dtype" not in hint and self.op.maker:
                relaxations.append({"dtype": torch.float64, "index_uniqueness": None})
            if "matrix" not in hint and not self.needs_symmetry:
                relaxations.append({"matrix": None})
            if "bounds" not in hint:
                relaxations.append({"bounds": DEFAULT_BOUNDS})
            for changes in relaxations:
                relaxed = spec.replace_tensors([index], **changes)
                is_float = relaxed.tensors[index].dtype.is_floating_point
                if (
                    relaxed != spec
                    and is_float
                    and self._accepts_all_samples(relaxed, 6)
                ):
                    spec = relaxed
        return spec

    def _generate_variants(self, spec: InputSpec) -> Iterator[tuple[str, InputSpec]]:
        """Yield each kind of input with its spec. The op may reject any of them."""
        yield "plain", spec
        optional_indices = self._find_tensor_indices(attrgetter("is_optional"))
        for indices in (optional_indices, *([index] for index in optional_indices)):
            yield "absent", spec.replace_tensors(indices, is_present=False)
        yield from self._generate_shape_variants(spec)
        for parameter in self.attribute_parameters:
            for value in parameter.candidate_values[: None if parameter.hint else 4]:
                yield "attributes", spec.replace_attribute(parameter.index, value)
        for _ in range(4):
            attributes = {
                parameter.index: self.rng.choice(parameter.candidate_values)
                for parameter in self.attribute_parameters
            }
            yield "attributes", replace(spec, attributes=attributes)
        if self.op.maker and self.op.maker.supports_complex:
            real_indices = self._find_tensor_indices(
                lambda parameter: parameter.has_gradient
                and not {"dtype", "matrix"} & parameter.hint.keys()
            )
            for indices in (real_indices, real_indices[:1]):
                yield "complex", spec.replace_tensors(indices, dtype=torch.complex128)
        list_indices = self._find_tensor_indices(attrgetter("is_list"))
        for length in (1, 3, 0):
            yield "list", spec.replace_tensors(list_indices, list_length=length)

    def _generate_shape_variants(
        self, spec: InputSpec
    ) -> Iterator[tuple[str, InputSpec]]:
        free_indices = self.free_shape_indices

        def map_shapes(
            indices: list[int], function: Callable[[SymbolicShape], SymbolicShape]
        ) -> InputSpec:
            variant = spec
            for index in indices:
                if not (tensor := spec.tensors[index]).matrix:
                    variant = variant.replace_tensors(
                        [index], shape=function(tensor.shape)
                    )
            return variant

        def resize_last_dim(size: int) -> InputSpec:
            variant = map_shapes(
                free_indices, lambda shape: shape and (*shape[:-1], size)
            )
            last_sizes = [
                tensor.shape[-1] for tensor in spec.tensors.values() if tensor.shape
            ]
            updates = {name: size for name in self.size_names if name in last_sizes}
            return replace(variant, named_sizes={**spec.named_sizes, **updates})

        def resize_first_dim(size: int) -> Iterator[InputSpec]:
            """Resize the tensors of the first one's rank, then all, then the first."""
            ranks = {index: len(spec.tensors[index].shape) for index in free_indices}
            same_rank_indices = [
                index
                for index in free_indices
                if ranks[index] == ranks[free_indices[0]]
            ]
            for indices in (same_rank_indices, free_indices, free_indices[:1]):
                variant = map_shapes(
                    indices, lambda shape: shape and (size, *shape[1:])
                )
                yield replace(variant, batch_shape=(size,))

        for index in free_indices if len(self.tensor_parameters) > 1 else ():
            yield "broadcast", map_shapes([index], lambda shape: shape[1:])
            yield "broadcast", map_shapes([index], lambda shape: (*shape[:-1], 1))
        yield "wide", resize_last_dim(_WIDE_SIZE)
        yield "0-d", replace(map_shapes(free_indices, lambda _: ()), batch_shape=())
        yield from (("empty", variant) for variant in resize_first_dim(0))
        yield "empty", resize_last_dim(0)
        yield "size 1", resize_last_dim(1)
        for size in (1, 5):
            valid_variants = filter(self._sample_call, resize_first_dim(size))
            yield "other sizes", next(valid_variants, spec)
        for indices in (free_indices, free_indices[:1]):
            variant = map_shapes(indices, lambda shape: (2, *shape))
            yield "other ranks", replace(variant, batch_shape=(2, *spec.batch_shape))
        vector_variant = map_shapes(free_indices, lambda shape: shape[-1:])
        yield "other ranks", replace(vector_variant, batch_shape=())
        for index in free_indices:
            yield "0-d", map_shapes([index], lambda _: ())

    def _generate_extreme_calls(self, spec: InputSpec) -> Iterator[OpCall]:
        """Yield calls with extreme values, except in matrices and hinted ranges."""
        free_indices = self._find_tensor_indices(
            lambda parameter: "bounds" not in parameter.hint
            and not spec.tensors[parameter.index].matrix
        )
        index_sets = [free_indices]
        if len(free_indices) > 1:
            index_sets.append(free_indices[:1])
        for kind, transform in _EXTREME_TRANSFORMS.items():
            for indices in index_sets:
                arguments = spec.sample_arguments(self.generator)
                selected_tensors = collect_tensors(
                    arguments[index] for index in indices
                )
                selected_ids = set(map(id, selected_tensors))
                call = OpCall(kind, arguments, is_extreme=True)
                call = call.replace_tensors(
                    (
                        transform(tensor)
                        if id(tensor) in selected_ids and is_inexact(tensor)
                        else tensor
                    )
                    for tensor in call.tensors
                )
                if selected_ids and self.accepts(call):
                    yield call


def _get_max_size(spec: InputSpec) -> int:
    shapes = (spec.resolve_shape(tensor.shape) for tensor in spec.tensors.values())
    return max((size for shape in shapes for size in shape), default=4)
