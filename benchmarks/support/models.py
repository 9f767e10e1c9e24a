"""Well-known architectures with random weights, for tests and benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn


@dataclass(frozen=True)
class Size:
    """The dimensions of a model and of its input batch."""

    width: int
    layers: int
    heads: int
    batch: int
    length: int
    vocabulary: int
    image: int


SIZES = {
    "tiny": Size(
        width=16, layers=1, heads=2, batch=2, length=6, vocabulary=50, image=32
    ),
    "small": Size(
        width=64, layers=4, heads=4, batch=4, length=16, vocabulary=500, image=32
    ),
    "realistic": Size(
        width=512, layers=4, heads=8, batch=4, length=128, vocabulary=8000, image=112
    ),
}


def _make_token_inputs(size: Size, padded: bool) -> dict[str, Any]:
    token_ids = torch.randint(3, size.vocabulary, (size.batch, size.length))
    inputs = {"input_ids": token_ids}
    if padded:
        inputs["attention_mask"] = torch.ones_like(token_ids)
        inputs["attention_mask"][0, size.length // 2 :] = 0
    inputs["labels"] = token_ids.clone()
    return inputs


def _make_image_inputs(size: Size) -> dict[str, Any]:
    return {
        "pixel_values": torch.randn(size.batch, 3, size.image, size.image),
        "labels": torch.randint(0, 2, (size.batch,)),
    }


def _make_encoder_config(size: Size) -> dict[str, Any]:
    return {
        "hidden_size": size.width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "intermediate_size": 4 * size.width,
    }


def _make_token_config(size: Size) -> dict[str, Any]:
    special_token_ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {"vocab_size": size.vocabulary, **special_token_ids}


def _make_decoder_config(size: Size) -> dict[str, Any]:
    return {
        **_make_encoder_config(size),
        **_make_token_config(size),
        "num_key_value_heads": size.heads // 2,
    }


def _make_t5_config(size: Size) -> dict[str, Any]:
    return {
        "d_model": size.width,
        "d_kv": size.width // size.heads,
        "d_ff": 4 * size.width,
        "num_layers": size.layers,
        "num_heads": size.heads,
        "vocab_size": size.vocabulary,
        "decoder_start_token_id": 0,
    }


def _make_bart_config(size: Size) -> dict[str, Any]:
    stack_config = {
        "layers": size.layers,
        "attention_heads": size.heads,
        "ffn_dim": 4 * size.width,
    }
    stack_configs = {
        f"{stack}_{key}": value
        for stack in ("encoder", "decoder")
        for key, value in stack_config.items()
    }
    return {"d_model": size.width, **stack_configs, **_make_token_config(size)}


def _make_resnet_config(size: Size) -> dict[str, Any]:
    return {
        "embedding_size": size.width // 4,
        "hidden_sizes": [size.width // 2, size.width],
        "depths": [size.layers] * 2,
    }


def _make_mobilenet_config(size: Size) -> dict[str, Any]:
    return {"depth_multiplier": min(1.0, size.width / 256), "image_size": size.image}


#: The class name in transformers, its config as a function of the size, and its input kind.
type _Architecture = tuple[str, Callable[[Size], dict[str, Any]], str]
_ARCHITECTURES: dict[str, _Architecture] = {
    "bert": (
        "BertForMaskedLM",
        lambda size: _make_encoder_config(size) | _make_token_config(size),
        "tokens",
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        lambda size: {
            "n_embd": size.width,
            "n_layer": size.layers,
            "n_head": size.heads,
        }
        | _make_token_config(size),
        "tokens",
    ),
    "llama": ("LlamaForCausalLM", _make_decoder_config, "tokens"),
    "t5": ("T5ForConditionalGeneration", _make_t5_config, "tokens"),
    "vit": (
        "ViTForImageClassification",
        lambda size: _make_encoder_config(size)
        | {"image_size": size.image, "patch_size": 8},
        "images",
    ),
    "resnet": ("ResNetForImageClassification", _make_resnet_config, "images"),
    "mobilenet_v2": (
        "MobileNetV2ForImageClassification",
        _make_mobilenet_config,
        "images",
    ),
}
MODELS = tuple(_ARCHITECTURES)
_ARCHITECTURES |= {
    "bart": ("BartForConditionalGeneration", _make_bart_config, "tokens"),
    "deberta_v2": (
        "DebertaV2ForMaskedLM",
        lambda size: _make_encoder_config(size)
        | _make_token_config(size)
        | {
            "relative_attention": True,
            "pos_att_type": ["c2p", "p2c"],
            "position_buckets": 8,
        },
        "tokens",
    ),
    "gemma2": (
        "Gemma2ForCausalLM",
        lambda size: _make_decoder_config(size) | {"head_dim": 8},
        "tokens",
    ),
    "mixtral": (
        "MixtralForCausalLM",
        lambda size: _make_decoder_config(size) | {"num_local_experts": 4},
        "tokens",
    ),
    "mamba": (
        "MambaForCausalLM",
        lambda size: _make_encoder_config(size) | _make_token_config(size),
        "tokens",
    ),
    "swin": (
        "SwinForImageClassification",
        lambda size: {"embed_dim": size.width, "depths": [2], "num_heads": [size.heads]}
        | {"image_size": size.image, "window_size": 4},
        "images",
    ),
    "convnext": (
        "ConvNextForImageClassification",
        lambda size: {
            "num_stages": 2,
            "hidden_sizes": [size.width] * 2,
            "depths": [size.layers] * 2,
        },
        "images",
    ),
}
#: Architectures that no benchmark uses.
OTHER_MODELS = tuple(name for name in _ARCHITECTURES if name not in MODELS)


def make_model(
    name: str, size: str | Size = "tiny", padded: bool = True, **config_overrides: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """Return a seeded model in training mode, and keyword inputs that include labels.

    `size` is a `Size` or a key of `SIZES`. With `padded`, token inputs get an attention
    mask. `config_overrides` go to the model's config class.
    """
    size = SIZES[size] if isinstance(size, str) else size
    class_name, make_config, input_kind = _ARCHITECTURES[name]
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(
        **{"use_cache": False, **make_config(size), **config_overrides}
    )
    inputs = (
        _make_image_inputs(size)
        if input_kind == "images"
        else _make_token_inputs(size, padded)
    )
    model = model_class(config).train()
    if name == "gpt2":  # Inferring loss_type logs a warning, which Dynamo cannot trace.
        model.loss_type = "ForCausalLM"
    return model, inputs


class Loss(nn.Module):
    """Wraps `model` to return only its loss tensor, an output that every tracer supports."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, Any]) -> torch.Tensor:
        return self.model(**inputs).loss
