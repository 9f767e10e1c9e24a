"""The mixtures of experts of transformers have a rule for every op that they call."""

import pytest
import torch

import gradsmith

transformers = pytest.importorskip("transformers")

COMMON_OPTIONS = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "use_cache": False,
}


class LanguageModelLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, labels=tokens, output_router_logits=True).loss


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 8}),
    ],
)
def test_a_strict_build_matches_eager_under_other_routing(model_type, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **COMMON_OPTIONS, **options)
    model = LanguageModelLoss(transformers.AutoModelForCausalLM.from_config(config))
    example_tokens, tokens = torch.randint(32, (2, 2, 5))
    module = gradsmith.build_backward(model, (example_tokens,), strict=True).module()
    actual, expected = (
        (loss, torch.autograd.grad(loss, list(model.parameters())))
        for loss in (module(tokens), model(tokens))
    )
    torch.testing.assert_close(actual, expected)
