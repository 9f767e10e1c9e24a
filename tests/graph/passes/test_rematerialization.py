"""Rematerialization and fast kernel selection give bitwise identical results."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.training_step import measure_saved_bytes
from gradsmith import build_backward
from gradsmith.graph.passes import residual_selection
from tests.support.compare import assert_matches_eager, make_sample, observe_step


def make_conv_blocks(**options):
    torch.manual_seed(0)
    layers = [nn.MaxPool2d(3, 2, 1)]
    for _ in range(2):
        norm = nn.BatchNorm2d(16, **options)
        for parameter in norm.parameters():
            nn.init.normal_(parameter)
        layers += [norm, nn.ReLU(), nn.ZeroPad2d(0), nn.Conv2d(16, 16, 3, padding=1)]
    return nn.Sequential(nn.Conv2d(2, 16, 1), *layers)


@pytest.mark.parametrize(
    "model",
    [
        make_conv_blocks(),
        make_conv_blocks().eval(),
        make_conv_blocks(affine=False, track_running_stats=False),
    ],
    ids=["train", "eval", "bare"],
)
def test_normalised_activations_are_not_saved(model):
    x = make_sample(4, 2, 14, 14, dtype=torch.float32)
    graphs = assert_matches_eager(model, (x,), tolerance=0)
    assert graphs.backward.code.count("aten.relu.") == 2
    actual_bytes, eager_bytes = (
        measure_saved_bytes(function, model, {"input": x})
        for function in (graphs.module(), model)
    )
    assert actual_bytes < 0.75 * eager_bytes


def test_max_pool_tie_breaking_matches_eager():
    x = make_sample(2, 16, 7, 7, dtype=torch.float32).detach().round()
    x[0, :, 2, 2], x[1, :, :3] = torch.nan, -torch.inf
    pool = nn.MaxPool2d(3, 2, 1, return_indices=True)
    assert_matches_eager(pool, (x.requires_grad_(),), tolerance=0)


def test_copied_joint_graph_has_same_second_order_gradients(monkeypatch):
    monkeypatch.setattr(residual_selection, "MIN_BYTES", 0)
    monkeypatch.setattr(residual_selection, "COST_BUDGET", 1)

    def compute_output(x, weight):
        normalized = nn.functional.batch_norm(x, None, None, training=True)
        return normalized.relu() @ weight

    def compute_second_order(joint):
        inputs = (
            make_sample(8, 3),
            make_sample(3, 2, phase=2),
            make_sample(8, 2, phase=3),
        )
        return observe_step(build_backward(joint, inputs).module(), None, inputs, {})

    joint = build_backward(compute_output, (make_sample(8, 3), make_sample(3, 2))).joint
    assert joint.code.count("aten.native_batch_norm.") == 2
    assert_close(
        compute_second_order(copy.deepcopy(joint)), compute_second_order(joint)
    )
