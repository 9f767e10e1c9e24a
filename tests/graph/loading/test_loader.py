"""Saves graphs, loads them, and compares their training with the eager model's."""

import collections
import copy
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradsmith
from benchmarks.support.models import make_model
from gradsmith.errors import GradsmithError, GuardError, UnsupportedError
from tests.support.compare import make_sample, observe_step

FORMAT_1_PATH = Path(__file__).parents[2] / "compatibility/graphs_format_1.pt2"
Pair = collections.namedtuple("Pair", "first second")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.tied = nn.Linear(4, 4)
        self.tied.weight = self.linear.weight
        self.register_buffer("scale", torch.arange(4.0), persistent=False)
        self.offset = torch.tensor([1.0, -1.0, 0.5, 2.0])

    def forward(self, x, power=2):
        hidden = F.dropout(self.norm(self.linear(x)), 0.25, self.training)
        return {"out": self.tied(hidden * self.scale + self.offset) ** power}


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def save_and_load(tmp_path, model, args, kwargs=None, **options):
    graphs = gradsmith.build_backward(model, args, kwargs, **options)
    graphs.save(tmp_path / "graphs.pt2")
    return gradsmith.load(tmp_path / "graphs.pt2")


def assert_same_step(module, model, args, kwargs=None):
    actual, expected = (
        observe_step(call, call, *copy.deepcopy((args, kwargs or {})))
        for call in (module, model)
    )
    assert_close(actual, expected)


def rewrite_member(path, suffix, edit):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, edit(data) if name.endswith(suffix) else data)


@pytest.fixture
def path(tmp_path):
    gradsmith.build_backward(Block(), (torch.ones(3, 4),)).save(tmp_path / "block.pt2")
    return tmp_path / "block.pt2"


FUNCTIONS = {
    "detach": lambda x: (x.detach() * x).sin(),
    "function": lambda x: Scaled.apply(x * 2) * x,
    "nested": lambda x: [Pair(x.exp(), 3), {"max": x.max(0)}, None, x.argmax()],
    "constants": lambda x: x.masked_fill(x < 0, -torch.inf).softmax(1) * torch.tensor([1.0, 2, 3, 4]),
    "data_dependent": lambda x: x[x > 0].square().sum(),
    "complex": lambda x: (x * 2j + 1).abs(),
    "identity": lambda x: (x, x.t(), x.unbind()),
    "built_in_op": lambda x: gradsmith.ops.round_ste(x),
}  # fmt: skip


@pytest.mark.parametrize("name", FUNCTIONS)
def test_loaded_function_matches_eager(name, tmp_path):
    function, x = FUNCTIONS[name], make_sample(3, 4)
    function(x)
    assert_same_step(save_and_load(tmp_path, function, (x,)).module(), function, (x,))


@pytest.mark.parametrize("primitives", [False, True])
def test_loaded_module_trains_like_the_model(tmp_path, primitives):
    model, x = Block(), make_sample(5, 4, dtype=torch.float32)
    module = save_and_load(tmp_path, model, (x, 3), primitives=primitives).module()
    assert set(module.state_dict()) == set(model.state_dict())
    assert module.tied.weight is module.linear.weight
    assert_same_step(module, model, (x, 3))
    assert_same_step(
        module,
        model,
        (),
        {"power": 3, "x": x.detach().t().contiguous().t().requires_grad_()},
    )


def test_signature_and_provenance_survive(tmp_path):
    graphs = gradsmith.build_backward(Block(), (torch.ones(3, 4),))
    graphs.save(tmp_path / "first.pt2")
    gradsmith.load(tmp_path / "first.pt2").save(tmp_path / "second.pt2")
    loaded = gradsmith.load(tmp_path / "second.pt2")

    def describe(graphs):
        calls = [x for x in graphs.backward.graph.nodes if x.op == "call_function"]
        return [(x.target, *x.meta["gradsmith"]) for x in calls]

    assert describe(loaded) == describe(graphs)
    targets = [
        [x.target for x in y.signature.backward_outputs] for y in (loaded, graphs)
    ]
    assert targets[0] == targets[1]


def test_checkpointed_dropout_is_saved_with_only_pytorchs_ops(tmp_path):
    def compute_output(x):
        return checkpoint(lambda x: F.dropout(x.sin()).exp(), x, use_reentrant=False)

    loaded = save_and_load(tmp_path, compute_output, (make_sample(8, 8),))
    assert "gradsmith" not in loaded.joint.code
    assert_same_step(loaded.module(), compute_output, (make_sample(8, 8),))


def test_unused_output_gives_no_gradient_and_no_nan(tmp_path):
    def compute_outputs(x, y):
        return x.sin(), (x * y).sqrt()

    x, y = make_sample(3), torch.zeros(3, dtype=torch.float64, requires_grad=True)
    save_and_load(tmp_path, compute_outputs, (x, y)).module()(x, y)[0].sum().backward()
    assert_close(x.grad, x.detach().cos())
    assert y.grad is None


def test_dynamic_sizes_survive_with_their_conditions(tmp_path):
    def compute_output(x, y):
        joined = torch.cat([x, y]).reshape(-1, 2)
        return joined.mean(0) * (2 if x.shape[0] > 3 else 3)

    batch = Dim("batch", max=16)
    shapes = [{0: batch}, {0: batch + 1}]
    example = make_sample(4, 4), make_sample(5, 4)
    module = save_and_load(
        tmp_path, compute_output, example, dynamic_shapes=shapes
    ).module()
    assert_same_step(module, compute_output, (make_sample(9, 4), make_sample(10, 4)))
    for sizes in [(3, 4), (17, 18), (6, 6), (1, 2)]:
        with pytest.raises(GuardError, match="were saved for"):
            module(*(make_sample(size, 4) for size in sizes))


def test_call_that_the_file_does_not_cover_raises(path):
    module, x = gradsmith.load(path).module(), torch.ones(3, 4)
    for args, message in [
        ((torch.ones(2, 4),), r"`x` has shape \[2, 4\]"),
        ((x.double(),), "`x` has dtype"),
        ((x.clone().requires_grad_(),), "`x` requires grad"),
        ((x, 3), "the arguments are"),
    ]:
        with pytest.raises(GuardError, match=message):
            module(*args)
    with pytest.raises(UnsupportedError, match="only a first derivative"):
        torch.autograd.grad(
            module(x)["out"].sum(), module.linear.bias, create_graph=True
        )
    with pytest.raises(GuardError, match="is in eval mode"):
        module.eval()(x)


def test_models_train_in_a_process_without_their_source(tmp_path):
    names = "bert", "gpt2", "llama", "vit", "resnet"
    for name in names:
        model, inputs = make_model(name)
        gradsmith.build_backward(model, (), inputs, strict=True).save(
            tmp_path / f"{name}.pt2"
        )
        torch.manual_seed(1)
        model(**inputs).loss.backward()
        gradients = {key: x.grad for key, x in model.named_parameters()}
        torch.save((inputs, gradients), tmp_path / f"{name}.pt")
    program = f"""
import sys, torch, gradsmith
for name in {names}:
    inputs, expected = torch.load(name + ".pt")
    module = gradsmith.load(name + ".pt2").module()
    torch.manual_seed(1)
    module(**inputs).loss.backward()
    torch.testing.assert_close({{k: x.grad for k, x in module.named_parameters()}}, expected)
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_plain_torch_runs_the_joint_graph(path):
    model, x = Block(), torch.randn(3, 4)
    torch.manual_seed(0)
    out, *gradients = torch.export.load(path).module()(x, torch.ones(3, 4))
    torch.manual_seed(0)
    expected = model(x)["out"]
    assert_close(out, expected)
    assert_close(
        gradients, torch.autograd.grad(expected.sum(), list(model.parameters()))
    )


def test_file_of_format_1_loads():
    module, model = gradsmith.load(FORMAT_1_PATH).module(), Block()
    model.load_state_dict(module.state_dict())
    assert_same_step(module, model, (torch.randn(6, 4),))


def test_damaged_or_newer_file_is_a_clear_error(path, tmp_path):
    data = path.read_bytes()
    weight = Block().linear.weight.detach().numpy().tobytes()
    for damaged in (b"", data[: len(data) // 2], data.replace(weight, weight[::-1])):
        (tmp_path / "damaged.pt2").write_bytes(damaged)
        with pytest.raises(GradsmithError, match="damaged.pt2: the file is damaged"):
            gradsmith.load(tmp_path / "damaged.pt2")
    rewrite_member(
        path, "gradsmith.json", lambda x: json.dumps(json.loads(x) | {"format": 2})
    )
    with pytest.raises(GradsmithError, match="format 2.*Upgrade gradsmith"):
        gradsmith.load(path)


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("weights_config.json", '"use_pickle": false', '"use_pickle": true'),
        ("model.json", "torch.ops.aten.t.default", "torch.os.system"),
        ("model.json", "torch.ops.aten.t.default", "torch.ops.aten.from_file.default"),
        (
            "model.json",
            '"name": "mat2", "arg"',
            '"kind": 2, "name": "a=1) or (b", "arg"',
        ),
        ("gradsmith.json", '"x"', '"x=print()"'),
    ],
)
def test_code_in_a_file_is_refused(path, member, old, new):
    def edit(data):
        assert old.encode() in data
        edited = data.replace(old.encode(), new.encode())
        return (
            edited.replace(b'"kind": 1}]', b'"kind": 2}]') if "kind" in new else edited
        )

    rewrite_member(path, member, edit)
    with pytest.raises(GradsmithError, match="Cannot load"):
        gradsmith.load(path)


def test_pickled_example_inputs_are_not_read(path, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    rewrite_member(path, "sample_inputs/model.pt", lambda _: pickle.dumps(Payload()))
    assert gradsmith.load(path).signature.backward_outputs
    assert not (tmp_path / "unpickled").exists()


def test_failed_save_keeps_the_old_file(path):
    def compute_with_hook(x):
        y = x.sin()
        y.register_hook(lambda grad: print(grad))
        return y * 2

    def compute_with_input_hook(x):
        x.register_hook(torch.neg)
        return x * 2

    data = path.read_bytes()
    edited = gradsmith.build_backward(torch.sin, (make_sample(2),))
    edited.backward.register_forward_hook(lambda *_: None)
    for graphs, message in [
        (gradsmith.build_backward(compute_with_hook, (make_sample(2),)), "Python code"),
        (gradsmith.build_backward(compute_with_input_hook, (make_sample(2),)), "hook"),
        (
            gradsmith.build_backward(nn.Linear(2, 2, device="meta"), (torch.ones(2),)),
            "meta",
        ),
        (edited, "edited"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            graphs.save(path)
    assert path.read_bytes() == data and list(path.parent.iterdir()) == [path]
