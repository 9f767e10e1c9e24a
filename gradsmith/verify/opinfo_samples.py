"""Records valid calls of PyTorch's ops by running its OpInfo samples."""

import contextlib
import itertools
import random
from collections.abc import Collection
from typing import Any, override

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.eager.utils import collect_tensors, map_tensors

#: The positional and keyword arguments of one call.
type RecordedCall = tuple[tuple[Any, ...], dict[str, Any]]

_MAX_ELEMENTS = 4096


class _CallRecordingMode(internals.dispatch.DispatchMode):
    """Records one call of `operators` for each combination of shapes and attributes."""

    def __init__(self, operators: Collection[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: dict[str, dict[str, RecordedCall]] = {
            name: {} for name in operators
        }

    @override
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        recorded_calls = self.calls.get(func.name())
        if recorded_calls is not None and _is_recordable(func, args, kwargs):
            signature = map_tensors(
                lambda tensor: (tensor.shape, tensor.dtype), [args, [*kwargs.items()]]
            )
            if (key := repr(signature)) not in recorded_calls:
                recorded_calls[key] = tuple(map_tensors(_copy_tensor, args)), {
                    name: map_tensors(_copy_tensor, value)
                    for name, value in kwargs.items()
                }
        return func(*args, **kwargs)


def _is_recordable(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Reject numbers passed as tensors, and sparse, large or half-precision tensors."""
    parameters = internals.dispatch.get_schema(func).arguments
    for value, parameter in zip(args, parameters, strict=False):
        if isinstance(parameter.type, torch.TensorType) and not torch.is_tensor(value):
            return False
    return all(
        tensor.layout == torch.strided
        and tensor.numel() <= _MAX_ELEMENTS
        and tensor.dtype not in (torch.float16, torch.bfloat16)
        for tensor in collect_tensors([args, [*kwargs.values()]])
    )


def _copy_tensor(tensor: Tensor) -> Tensor:
    resolved = tensor.detach().resolve_conj().resolve_neg()
    return resolved.clone(memory_format=torch.contiguous_format)


def record_opinfo_calls(
    operators: Collection[str], sample_count: int
) -> dict[str, list[RecordedCall]]:
    """Run up to `sample_count` samples of each OpInfo; return the calls of `operators`.

    Raises ImportError if a dependency of PyTorch's OpInfo database is not installed.
    """
    mode = _CallRecordingMode(operators)
    for op_info in internals.opinfo.load_op_infos():
        supported_dtypes = op_info.supported_dtypes("cpu")
        dtypes = [
            dtype
            for dtype in (torch.float64, torch.complex128)
            if dtype in supported_dtypes
        ]
        if not dtypes or not op_info.supports_autograd:
            continue
        samples = internals.opinfo.generate_samples(op_info, dtypes[0])
        candidates = list(itertools.islice(samples, 3 * sample_count))
        rng = random.Random(op_info.full_name)
        for sample in rng.sample(candidates, min(sample_count, len(candidates))):
            with contextlib.suppress(RuntimeError), mode:
                op_info(sample.input, *sample.args, **sample.kwargs)
    return {name: list(calls.values()) for name, calls in mode.calls.items()}
