"""A torch function mode that makes inference code differentiable on the CPU."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.extract.format.tensor_meta import TensorMeta

aten = torch.ops.aten
type Arguments = list[Any]
type KeywordArguments = dict[str, Any]
_CPU = torch.device("cpu")
_ACCELERATOR_DEVICE = re.compile(r"(cuda|xpu|mps)(:\d+)?")


class DataDependentScalar:
    """The result of `item()` on a traced floating-point tensor.

    It is valid only as the fill value of `torch.full`. Any other use raises `error`.
    """

    def __init__(self, tensor: Tensor, error: UnsupportedError) -> None:
        self.tensor, self.error = tensor, error

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        scalar = next(
            (
                argument
                for argument in (*args, *kwargs.values())
                if isinstance(argument, cls)
            ),
            None,
        )
        if scalar is None:
            raise UnsupportedError(
                f"{func} received the result of item() on a traced tensor"
            )
        if func is not torch.full or len(args) != 2:
            scalar.raise_unsupported()
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        return scalar.tensor.to(dtype).expand(args[0]).clone()

    def raise_unsupported(self, *operands: Any) -> NoReturn:
        raise self.error

    __float__ = __int__ = __bool__ = __neg__ = raise_unsupported
    __lt__ = __le__ = __gt__ = __ge__ = raise_unsupported
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __eq__ = __ne__ = (
        raise_unsupported
    )
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = raise_unsupported


class CpuAdapter(TorchFunctionMode):
    """Maps devices to the CPU, and detaches running statistics.

    With `training`, it also switches dropout and batch norm to training mode.
    """

    def __init__(self, training: bool) -> None:
        super().__init__()
        self.training = training
        #: The metadata of each input, keyed by the `id` of its tensor.
        self.input_metas: dict[int, TensorMeta] = {}
        #: The recorded value of each input that the model read as a Python scalar.
        self.specialized_values: dict[str, Any] = {}
        #: The number of batch norms with one value per channel, which cannot train.
        self.inference_norm_count = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args = [
            (
                _map_device_to_cpu(argument)
                if type(argument) in (str, torch.device)
                else argument
            )
            for argument in args
        ]
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs["device"] = _map_device_to_cpu(kwargs["device"])
        handler = _HANDLERS.get(func)
        if handler is None:
            return func(*args, **kwargs)
        return handler(self, func, args, kwargs)


def _map_device_to_cpu(device: Any) -> Any:
    if isinstance(device, torch.device):
        return _CPU
    return (
        "cpu"
        if isinstance(device, str) and _ACCELERATOR_DEVICE.fullmatch(device)
        else device
    )


type Handler = Callable[[CpuAdapter, Any, Arguments, KeywordArguments], Any]
#: The position and the keyword of a parameter.
type ArgumentLocation = tuple[int, str]


def _transform_argument(
    args: Arguments,
    kwargs: KeywordArguments,
    location: ArgumentLocation,
    transform: Callable[[Any], Any],
) -> None:
    """Apply `transform` to the argument at `location`, if the caller passed it."""
    position, keyword = location
    if position < len(args):
        args[position] = transform(args[position])
    elif keyword in kwargs:
        kwargs[keyword] = transform(kwargs[keyword])


def _detach_tensor(tensor: Tensor | None) -> Tensor | None:
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def _make_training_flag_handler(flag_location: ArgumentLocation) -> Handler:
    def handle_call(
        adapter: CpuAdapter, func: Any, args: Arguments, kwargs: KeywordArguments
    ) -> Any:
        if adapter.training:
            _transform_argument(args, kwargs, flag_location, lambda _: True)
        return func(*args, **kwargs)

    return handle_call


def _make_norm_handler(
    running_mean_index: int, can_switch_to_training: bool = True
) -> Handler:
    """Return a handler that detaches the running statistics, and may set `training`."""

    def handle_call(
        adapter: CpuAdapter, func: Any, args: Arguments, kwargs: KeywordArguments
    ) -> Any:
        _transform_argument(
            args, kwargs, (running_mean_index, "running_mean"), _detach_tensor
        )
        _transform_argument(
            args, kwargs, (running_mean_index + 1, "running_var"), _detach_tensor
        )
        if adapter.training and can_switch_to_training:
            input_tensor = args[0] if args else kwargs["input"]
            if input_tensor.numel() > input_tensor.shape[1]:
                _transform_argument(args, kwargs, (5, "training"), lambda _: True)
            else:
                adapter.inference_norm_count += 1
        return func(*args, **kwargs)

    return handle_call


def _handle_inference_batch_norm(
    adapter: CpuAdapter, func: Any, args: Arguments, kwargs: KeywordArguments
) -> Any:
    """Replace the inference-only batch norm of a decomposed `ExportedProgram`."""
    args.insert(5, False)
    return _make_norm_handler(3)(adapter, aten.native_batch_norm.default, args, kwargs)


def _handle_functional_batch_norm(
    adapter: CpuAdapter, func: Any, args: Arguments, kwargs: KeywordArguments
) -> Any:
    """Bypass the `eps > 0` check, because the metadata rounds a small `eps` to zero."""
    input_tensor, running_mean, running_var = args
    options = [kwargs[key] for key in ("training", "momentum", "eps")]
    args = [
        input_tensor,
        kwargs["weight"],
        kwargs["bias"],
        running_mean,
        running_var,
        *options,
        False,
    ]
    return _make_norm_handler(3)(adapter, torch.batch_norm, args, {})


def _handle_flash_attention(
    adapter: CpuAdapter, func: Any, args: Arguments, kwargs: KeywordArguments
) -> Any:
    """Detach `attn_mask`, for which the CPU kernel has no gradient."""
    _transform_argument(args, kwargs, (5, "attn_mask"), _detach_tensor)
    return func(*args, **kwargs)


def _handle_item(
    adapter: CpuAdapter, func: Any, args: Arguments, kwargs: KeywordArguments
) -> Any:
    """Return an unmodified input's recorded value, or a `DataDependentScalar`."""
    meta = adapter.input_metas.get(id(args[0]))
    is_unmodified = internals.tensors.get_versions(args[:1]) == [0]
    if meta is not None and meta.scalar_value is not None and is_unmodified:
        scalar_type = (
            float if meta.is_differentiable else int if meta.is_integer else bool
        )
        adapter.specialized_values[meta.name] = scalar_type(meta.scalar_value)
        return adapter.specialized_values[meta.name]
    try:
        return func(*args)
    except UnsupportedError as error:
        if not args[0].is_floating_point():
            raise
        return DataDependentScalar(args[0].detach().reshape(()), error)


def _handle_native_attention(
    adapter: CpuAdapter, func: Any, args: Arguments, kwargs: KeywordArguments
) -> Any:
    """Replace the inference-only attention kernel, as `nn.MultiheadAttention` does."""

    def compute_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        embed_dim: int,
        num_heads: int,
        qkv_weight: Tensor,
        qkv_bias: Tensor,
        proj_weight: Tensor,
        proj_bias: Tensor,
        mask: Tensor | None = None,
        need_weights: bool = True,
        average_attn_weights: bool = True,
        mask_type: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        transposed = {
            id(tensor): tensor.transpose(0, 1) for tensor in (query, key, value)
        }
        query, key, value = (transposed[id(tensor)] for tensor in (query, key, value))
        key_padding_mask = None
        if mask is not None:
            mask = mask.bool()
            if mask_type == 1:
                key_padding_mask, mask = mask, None
            elif mask.ndim == 4:
                mask = mask.flatten(0, 1)
        output, weights = functional.multi_head_attention_forward(
            *(
                query,
                key,
                value,
                embed_dim,
                num_heads,
                qkv_weight,
                qkv_bias,
                None,
                None,
                False,
            ),
            *(0.0, proj_weight, proj_bias, False, key_padding_mask, need_weights, mask),
            average_attn_weights=average_attn_weights,
        )
        return output.transpose(0, 1), weights

    return compute_attention(*args, **kwargs)


def _get_op_variants(names: str) -> list[Any]:
    """Return `torch.NAME`, `aten.NAME` and `aten.NAME.default` for each of `names`."""
    packets = [getattr(aten, name) for name in names.split()]
    functions = [getattr(torch, name, None) for name in names.split()]
    return [*filter(None, functions), *packets, *(packet.default for packet in packets)]


def _get_functional_ops(names: str) -> list[Any]:
    return [getattr(functional, name) for name in names.split()]


_DROPOUTS = "dropout alpha_dropout feature_alpha_dropout"
_ATEN_DROPOUTS = f"{_DROPOUTS} feature_dropout native_dropout dropout_ feature_dropout_"
_FUNCTIONAL_DROPOUTS = f"{_DROPOUTS} dropout1d dropout2d dropout3d"
_NORMS_WITHOUT_TRAINING_FLAG = "instance_norm _native_batch_norm_legit_functional"
_HANDLERS: dict[Any, Handler] = {
    func: handler
    for funcs, handler in [
        (_get_op_variants(_ATEN_DROPOUTS), _make_training_flag_handler((2, "train"))),
        (
            _get_functional_ops(_FUNCTIONAL_DROPOUTS),
            _make_training_flag_handler((2, "training")),
        ),
        (
            [functional.multi_head_attention_forward],
            _make_training_flag_handler((13, "training")),
        ),
        ([functional.batch_norm], _handle_functional_batch_norm),
        (
            [functional.instance_norm],
            _make_norm_handler(1, can_switch_to_training=False),
        ),
        (_get_op_variants("batch_norm native_batch_norm"), _make_norm_handler(3)),
        (
            _get_op_variants(_NORMS_WITHOUT_TRAINING_FLAG),
            _make_norm_handler(3, can_switch_to_training=False),
        ),
        (
            _get_op_variants("_native_batch_norm_legit_no_training"),
            _handle_inference_batch_norm,
        ),
        (
            _get_op_variants("_scaled_dot_product_flash_attention_for_cpu"),
            _handle_flash_attention,
        ),
        (_get_op_variants("_native_multi_head_attention"), _handle_native_attention),
        ([Tensor.item, *_get_op_variants("item _local_scalar_dense")], _handle_item),
        ([Tensor.cuda], lambda adapter, func, args, kwargs: args[0]),
    ]
    for func in funcs
}
