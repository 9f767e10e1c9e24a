"""transformers' Trainer gives eager's losses with `module()`."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from benchmarks.support.models import make_model
from gradsmith import build_backward


def assert_losses_match_eager(model, rows, output_directory, tolerance=None, **options):
    """Train copies of `model` eagerly and through `module()`, and return eager's losses."""

    def train_copy(wrap):
        arguments = transformers.TrainingArguments(
            output_directory,
            per_device_train_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
            **options,
        )
        module = wrap(copy.deepcopy(model).train())
        trainer = transformers.Trainer(module, arguments, train_dataset=rows)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history[:-1]]
        return torch.tensor([*losses, trainer.evaluate(rows[:6])["eval_loss"]])

    batch = transformers.default_data_collator(rows[:2])
    expected = train_copy(lambda model: model)
    actual = train_copy(
        lambda model: build_backward(model, (), batch, strict=True).module()
    )
    assert len(expected) == options["max_steps"] + 1
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return expected[:-1]


@pytest.mark.parametrize(
    "name, checkpoints",
    [pytest.param("llama", False, marks=pytest.mark.slow), ("gpt2", True)],
)
def test_losses_with_accumulation(tmp_path, name, checkpoints):
    model, _ = make_model(name)
    token_ids = torch.randint(3, 50, (12, 6))
    # Unequal label counts make the loss depend on Trainer's `num_items_in_batch`.
    rows = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(6) < index % 5, -100)}
        for index, row in enumerate(token_ids)
    ]
    assert_losses_match_eager(
        model,
        rows,
        tmp_path,
        max_steps=3,
        learning_rate=0.01,
        gradient_accumulation_steps=2,
        activation_checkpointing=checkpoints,
    )


@pytest.mark.slow
def test_pretrained_model_is_fine_tuned(tmp_path):
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    except OSError as error:
        pytest.skip(f"{name} is not available: {error}")
    text = " ".join(f"The square of {n} is {n * n}." for n in range(100))
    token_ids = torch.tensor(tokenizer(text).input_ids[:640]).view(40, 16)
    rows = [{"input_ids": row, "labels": row} for row in token_ids]
    losses = assert_losses_match_eager(model, rows, tmp_path, 1e-4, max_steps=20)
    assert losses[-5:].mean() < losses[:5].mean()
