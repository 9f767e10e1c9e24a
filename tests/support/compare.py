"""Runs a model eagerly and through its graphs, and compares the results."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import gradsmith
from gradsmith.graph.ir.pytree import flatten


def flatten_tensors(tree):
    leaves = []
    flatten(tree, leaves)
    return [leaf for _, leaf in leaves if isinstance(leaf, torch.Tensor)]


def make_cotangent(tensor):
    """Return a non-uniform output gradient for `tensor`."""
    weights = torch.arange(tensor.numel(), dtype=torch.float64).mul(0.7).cos() + 0.2
    return weights.reshape(tensor.shape).to(tensor.device, tensor.dtype)


def observe_step(call, model, args, kwargs):
    """Return the outputs, gradients, buffers and inputs after one seeded step."""
    torch.manual_seed(1)
    outputs = flatten_tensors(call(*args, **kwargs))
    inputs = flatten_tensors((args, kwargs))
    state = dict(model.named_parameters()) if isinstance(model, nn.Module) else {}
    state |= {f"input {index}": x for index, x in enumerate(inputs) if x.is_leaf}
    differentiable_outputs = [out for out in outputs if out.requires_grad]
    torch.autograd.backward(
        differentiable_outputs, [make_cotangent(out) for out in differentiable_outputs]
    )
    return {
        "outputs": outputs,
        "requires_grad": [out.requires_grad for out in outputs],
        "gradients": {
            name: torch.zeros_like(x) if x.grad is None else x.grad
            for name, x in state.items()
        },
        "buffers": dict(model.named_buffers()) if isinstance(model, nn.Module) else {},
        "inputs": inputs,
    }


def assert_matches_eager(model, args=(), kwargs=None, tolerance=None, **options):
    reference, reference_args, reference_kwargs = copy.deepcopy(
        (model, args, kwargs or {})
    )
    graphs = gradsmith.build_backward(model, args, kwargs, **options)
    expected = observe_step(reference, reference, reference_args, reference_kwargs)
    actual = observe_step(graphs.module(), model, args, kwargs or {})
    tolerances = {} if tolerance is None else {"rtol": tolerance, "atol": tolerance}
    assert_close(actual, expected, equal_nan=True, **tolerances)
    return graphs


def make_sample(*shape, phase=1, dtype=torch.float64):
    """Return a tensor of distinct, deterministic values that requires grad."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    values = (steps * 1.37 + 0.61 * phase).sin() * 1.5
    return values.reshape(shape).to(dtype).clone().requires_grad_()


def run_joint(graphs, state):
    """Return the joint graph's results by (kind, target). `state` is keyed by target."""
    signature = graphs.signature
    inputs = [
        graphs.constants[slot.name] if slot.kind == "constant" else state[slot.target]
        for slot in signature.forward_inputs
    ]
    with torch.no_grad():
        results = graphs.forward(*inputs)
        results_by_slot = dict(zip(signature.forward_outputs, results, strict=True))
        outputs = {
            s.target: x for s, x in results_by_slot.items() if s.kind == "output"
        }
        tangents = [
            make_cotangent(outputs[slot.target])
            for slot in signature.backward_inputs
            if slot.kind == "tangent"
        ]
        saved = [x for slot, x in results_by_slot.items() if slot.kind == "saved"]
        gradients = graphs.backward(*saved, *tangents)
        joint = graphs.joint(*inputs, *tangents)
    assert_close(list(joint), [*results[: len(results) - len(saved)], *gradients])
    slots = [s for s in signature.forward_outputs if s.kind != "saved"]
    slots += signature.backward_outputs
    return {(s.kind, s.target): x for s, x in zip(slots, joint, strict=True)}
