"""Models that swap the tensors of a module with `functional_call`."""

import torch

import gradsmith


def test_functional_call_restores_parameters():
    layer = torch.nn.Linear(2, 2, bias=False)
    weight = layer.weight

    def run_model(other, x):
        return torch.func.functional_call(layer, {"weight": other}, (x,))

    args = torch.ones(2, 2, requires_grad=True), torch.ones(2)
    graphs = gradsmith.build_backward(run_model, args)
    assert [slot.target for slot in graphs.signature.backward_outputs] == ["other"]
    assert layer.weight is weight


def test_functional_call_with_closure_tensors_matches_eager():
    layer = torch.nn.Linear(2, 2, bias=False)
    weight, teacher = layer.weight, {"weight": torch.eye(2)}

    def run_model(x):
        return torch.func.functional_call(layer, teacher, (x,)) * layer(x)

    x = torch.tensor([2.0, 3.0])
    module = gradsmith.build_backward(run_model, x).module()
    torch.testing.assert_close(module(x), run_model(x))
    assert layer.weight is weight
