"""Runs exported graphs and steps in ONNX Runtime, and compares them with eager PyTorch."""

import numpy
import pytest
import torch
from torch.testing import assert_close

import gradsmith
from benchmarks.support.models import make_model
from tests.graph.loading.test_loader import Block
from tests.graph.step.test_train_step import make_eager_step

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")

NO_DROPOUT = {
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {},
    "vit": {},
    "resnet": {},
}


def open_model(path):
    """Return a function from named inputs to named outputs, and the initial state."""
    onnx.checker.check_model(path)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run_model(inputs):
        arrays = {name: numpy.asarray(value) for name, value in inputs.items()}
        return dict(
            zip(names, map(torch.from_numpy, session.run(None, arrays)), strict=True)
        )

    return run_model, dict(numpy.load(path.with_suffix(".npz")))


def test_joint_graph_has_named_gradients_and_dynamic_sizes(tmp_path):
    model = Block()
    model.training = False  # This turns off dropout, and not batch norm's statistics.
    shapes = [{0: torch.export.Dim("batch")}]
    graphs = gradsmith.build_backward(model, (torch.ones(3, 4),), dynamic_shapes=shapes)
    graphs.export_onnx(tmp_path / "joint.onnx")
    run_model, state = open_model(tmp_path / "joint.onnx")
    x, tangent = torch.randn(2, 7, 4)
    actual = run_model(state | {"x": x, "output.0.grad": tangent})
    (out := model(x)["out"]).backward(tangent)
    expected = {f"{name}.grad": x.grad for name, x in model.named_parameters()}
    expected |= {f"norm.{name}.updated": x for name, x in model.norm.named_buffers()}
    assert_close(actual, expected | {"output.0": out}, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", NO_DROPOUT)
def test_model_follows_the_eager_loop_for_20_steps(name, tmp_path):
    model, inputs = make_model(name, **NO_DROPOUT[name])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    gradsmith.build_train_step(model, optimizer, (), inputs).export_onnx(
        tmp_path / "step.onnx"
    )
    run_model, state = open_model(tmp_path / "step.onnx")
    run_eager_step = make_eager_step(model, optimizer)
    for _ in range(20):
        outputs = run_model(state | inputs | {"lr": scheduler.get_last_lr()[0]})
        assert_close(
            outputs.pop("loss"), run_eager_step(**inputs), rtol=1e-4, atol=1e-4
        )
        state |= {key.removesuffix(".updated"): x for key, x in outputs.items()}
        scheduler.step()
