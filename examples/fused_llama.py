"""Trains a small Llama with `gradsmith.ops`, and compares it with the original model.

Run `gradsmith build --built-in` first, or the ops run as composites.
"""

import copy
import sys
import time
from contextlib import nullcontext
from statistics import median
from types import MethodType
from unittest.mock import patch

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama as llama

from gradsmith import ops


def apply_rms_norm(self, x):
    return ops.rms_norm(x, self.weight, self.variance_epsilon)


def apply_mlp(self, x):
    return self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x)))


def apply_rotary_embedding(query, key, cos, sin):
    return [ops.rotary_embedding(x, cos[:, None], sin[:, None]) for x in (query, key)]


def make_fused_copy(model):
    """Return a copy of `model` whose RMSNorm and MLP modules call `gradsmith.ops`."""
    model = copy.deepcopy(model)
    fused_forwards = {llama.LlamaRMSNorm: apply_rms_norm, llama.LlamaMLP: apply_mlp}
    for module in model.modules():
        if type(module) in fused_forwards:
            module.forward = MethodType(fused_forwards[type(module)], module)
    return model


def run_training_step(model, optimizer, tokens, is_fused):
    """Run one optimizer step, and return the loss and the elapsed seconds."""
    start_time = time.perf_counter()
    with (
        patch.object(llama, "apply_rotary_pos_emb", apply_rotary_embedding)
        if is_fused
        else nullcontext()
    ):
        logits = model(tokens[:, :-1]).logits.flatten(0, 1)
    targets = tokens[:, 1:].flatten()
    loss = (
        ops.cross_entropy(logits, targets).mean()
        if is_fused
        else F.cross_entropy(logits, targets)
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item(), time.perf_counter() - start_time


def main(step_count):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=2000,
        hidden_size=128,
        intermediate_size=344,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    eager_model = LlamaForCausalLM(config)
    models = eager_model, make_fused_copy(eager_model)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in models]
    tokens = torch.randint(config.vocab_size, (8, 129))
    step_results = [
        [
            run_training_step(model, optimizer, tokens, model is not eager_model)
            for model, optimizer in zip(models, optimizers, strict=True)
        ]
        for _ in range(step_count)
    ]
    for name, model_results in zip(
        ("eager", f"gradsmith.ops ({ops.backend})"),
        zip(*step_results, strict=True),
        strict=True,
    ):
        losses, step_seconds = zip(*model_results, strict=True)
        print(
            f"{name:24} loss {losses[0]:.4f} -> {losses[-1]:.4f}, {median(step_seconds) * 1e3:.0f} ms per step"
        )
    max_loss_difference = max(
        abs(eager_loss - fused_loss)
        for (eager_loss, _), (fused_loss, _) in step_results
    )
    print(f"largest difference of the losses: {max_loss_difference:.1e}")
    assert max_loss_difference < 1e-3


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
