"""Compares `build_train_step` with the eager training loop."""

import copy
from functools import partial, wraps

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint_sequential

import gradsmith
from benchmarks.support.models import make_model
from benchmarks.training_memory import measure_peak_bytes
from gradsmith.errors import GradsmithError, UnsupportedError
from gradsmith.graph.runtime import dispatcher
from gradsmith.graph.step import train_step
from tests.support.backends import needs_compiler

OPTIMIZERS = {
    "sgd": optim.SGD,
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampening": partial(optim.SGD, momentum=0.9, dampening=0.5),
    "adam": partial(optim.Adam, weight_decay=0.1, amsgrad=True, maximize=True),
    "adamw": optim.AdamW,
    "fused": partial(optim.AdamW, fused=True),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True, foreach=True),
    "adagrad": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1),
    "adadelta": optim.Adadelta,
    "adamax": optim.Adamax,
}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)
        self.unused, self.frozen = nn.Linear(2, 2), nn.Linear(4, 4).requires_grad_(
            False
        )
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.double()

    def forward(self, x, target):
        hidden = F.dropout(self.norm(self.first(x)).tanh(), 0.25, self.training)
        return F.mse_loss(self.frozen(self.first(hidden)) * self.gain, target)


def make_batch(seed, size=6):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(2, size, 4, dtype=torch.float64, generator=generator))


def make_optimizer(name, model):
    groups = [
        {"params": [x for x in model.parameters() if x.ndim > 1]},
        {"params": [x for x in model.parameters() if x.ndim <= 1], "lr": 0.02},
    ]
    return OPTIMIZERS[name](groups, lr=0.05)


def make_eager_step(model, optimizer, max_grad_norm=None):
    def run_step(*args, **kwargs):
        optimizer.zero_grad()
        output = model(*args, **kwargs)
        loss = getattr(output, "loss", output)
        loss.backward()
        if max_grad_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        return loss.detach()

    return run_step


def run_training(
    name, is_built, before_step=None, make_scheduler=None, max_grad_norm=None, **options
):
    model = Network()
    optimizer = make_optimizer(name, model)
    scheduler = make_scheduler and make_scheduler(optimizer)
    step = make_eager_step(model, optimizer, max_grad_norm)
    if is_built:
        step = gradsmith.build_train_step(
            model,
            optimizer,
            make_batch(0),
            max_grad_norm=max_grad_norm,
            strict=True,
            **options,
        )
    losses = []
    for index in range(6):
        torch.manual_seed(index)
        size = before_step and before_step(index, model, optimizer)
        losses.append(step(*make_batch(index, size or 6)))
        if scheduler:
            scheduler.step()
    return losses, model.state_dict(), optimizer.state_dict()["state"]


def assert_same_training(name, **options):
    assert_close(
        *(run_training(name, is_built, **options) for is_built in (True, False))
    )


@pytest.fixture
def captures(monkeypatch):
    """The list of all captures that a step makes."""
    captures, capture_model = [], train_step.capture_model

    def record_capture(*args):
        captures.append(capture_model(*args))
        return captures[-1]

    for module in (train_step, dispatcher):
        monkeypatch.setattr(module, "capture_model", record_capture)
    return captures


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_step_follows_the_eager_loop(name, max_grad_norm):
    warm_up = partial(optim.lr_scheduler.LambdaLR, lr_lambda=lambda index: index / 4)
    assert_same_training(name, make_scheduler=warm_up, max_grad_norm=max_grad_norm)


@pytest.mark.parametrize("name", ["adamw", "nesterov", "rmsprop"])
def test_scheduler_of_rate_and_momentum_causes_no_rebuild(name, captures):
    counts = []
    scheduler = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=10)
    assert_same_training(
        name,
        make_scheduler=scheduler,
        before_step=lambda *_: counts.append(len(captures)),
    )
    assert len(set(counts)) == 1


def reload_state(index, model, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    if index == 3:
        state["state"][0]["step"] += 5
    optimizer.load_state_dict(state)


def take_eager_step(index, model, optimizer):
    if index % 2:
        make_eager_step(model, optimizer)(*make_batch(9))


CHANGES = {
    "state": reload_state,
    "eager_step": take_eager_step,
    "weight_decay": lambda index, _, x: x.param_groups[0].update(weight_decay=index % 3 / 4),
    "mode": lambda index, model, _: model.train(index % 2 == 0) and None,
    "batch_size": lambda index, *_: 3 + index % 2,
    "freezing": lambda index, model, _: model.gain.requires_grad_(index not in (2, 3)).grad and None,
}  # fmt: skip


@pytest.mark.parametrize("change", CHANGES)
def test_change_between_steps_is_followed(change):
    assert_same_training("adamw", before_step=CHANGES[change])


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "vit", "resnet"])
def test_model_follows_the_eager_loop_for_20_steps(name):
    histories = []
    for is_built in (True, False):
        model, inputs = make_model(name)
        optimizer = optim.AdamW(model.parameters(), 1e-3)
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        step = make_eager_step(model, optimizer)
        if is_built:
            step = gradsmith.build_train_step(model, optimizer, (), inputs, strict=True)
        torch.manual_seed(1)
        histories.append([(step(**inputs), scheduler.step())[0] for _ in range(20)])
    assert_close(*histories, rtol=1e-4, atol=1e-4)


def test_lstm_follows_the_eager_loop_and_exports():
    torch.manual_seed(0)
    x, histories = torch.randn(3, 2, 4), []
    for is_built in (False, True):
        torch.manual_seed(1)
        lstm = nn.LSTM(4, 3)
        optimizer = optim.SGD(lstm.parameters(), 0.1)
        compute_loss = partial(lambda lstm, x: lstm(x)[0].sum(), lstm)
        step = last_step = make_eager_step(compute_loss, optimizer)
        if is_built:
            step = gradsmith.build_train_step(compute_loss, optimizer, x, strict=True)
        losses = [step(x), step(x)]
        if is_built:
            last_step = torch.no_grad(step.export().module())
        histories.append([*losses, last_step(x), last_step(x)])
    assert_close(*histories)


def test_export_is_functional_and_trains_its_own_state():
    model = Network()
    step = gradsmith.build_train_step(
        model, make_optimizer("adamw", model), make_batch(0)
    )
    step(*make_batch(0))
    program = step.export()
    assert not any("_." in str(node.target) for node in program.graph.nodes)
    module = program.module()
    for index in range(1, 4):
        losses = [
            (torch.manual_seed(index), call(*make_batch(index)))[1]
            for call in (module, step)
        ]
        assert_close(*losses)
    assert_close(module.first.weight, model.first.weight)


def test_failed_call_updates_nothing():
    model = nn.Embedding(3, 2)
    optimizer = optim.AdamW(model.parameters())
    step = gradsmith.build_train_step(
        lambda x: model(x).sum(), optimizer, torch.tensor([0])
    )
    step(torch.tensor([1]))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    with pytest.raises(IndexError):
        step(torch.tensor([7]))
    assert_close(
        (model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0
    )


def test_update_invalidates_an_earlier_autograd_graph():
    model = Network()
    step = gradsmith.build_train_step(
        model, make_optimizer("sgd", model), make_batch(0)
    )
    penalty = model.first.weight.square().sum()
    step(*make_batch(0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


class CountingSGD(optim.SGD):
    def step(self):
        self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1
        super().step()


def test_unsupported_use_is_a_clear_error():
    model, batch = Network(), make_batch(0)
    build = partial(gradsmith.build_train_step, args=batch)
    with pytest.raises(GradsmithError, match=r"must return its loss.*shape \[6, 4\]"):
        build(lambda x, _: model.first(x), make_optimizer("sgd", model))
    with pytest.raises(UnsupportedError, match="keeps state in its attributes"):
        build(model, CountingSGD(model.parameters()))
    with pytest.raises(UnsupportedError, match="Take a step, then export"):
        build(model, make_optimizer("dampening", model)).export()
    step = build(model, make_optimizer("sgd", model))
    calls = []
    step.optimizer.register_step_post_hook(lambda *arguments: calls.append(arguments))
    step(*batch)
    assert len(calls) == 1
    step.optimizer.register_step_pre_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="pre-hook"):
        step(*batch)


class ScaledSGD(optim.Optimizer):
    """Calls `get_scale(optimizer, parameter)` for the factor of each gradient."""

    def __init__(self, parameters, get_scale, **attributes):
        super().__init__(parameters, {"lr": 0.1})
        vars(self).update(attributes, get_scale=get_scale)

    def step(self):
        (group,) = self.param_groups
        for parameter in group["params"]:
            if parameter.grad is not None:
                self.state[parameter].setdefault("step", torch.ones(()))
                scale = self.get_scale(self, parameter)
                parameter.data -= group["lr"] * scale * parameter.grad


def halve_gradients(step):
    @wraps(step)
    def run_step(optimizer):
        for parameter in optimizer.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad /= 2
        step(optimizer)

    return run_step


class DecoratedSGD(optim.SGD):
    @halve_gradients
    def step(self):
        super().step()


def make_scaled_sgd(get_scale, **attributes):
    return lambda x: ScaledSGD(x, get_scale, **copy.deepcopy(attributes))


def replace_step(model, optimizer):
    optimizer.step = partial(halve_gradients(type(optimizer).step), optimizer)


#: A factory of the optimizer, and a change to make after the build and one step.
CUSTOMIZATIONS = {
    "hook": (optim.Adam, lambda model, _: model[0].weight.register_hook(torch.neg)),
    "accumulation_hook": (optim.Adam, lambda model, _: model[0].weight.register_post_accumulate_grad_hook(lambda x: x.grad.neg_() is None or None)),
    "replaced_step": (optim.SGD, replace_step),
    "decorated_step": (DecoratedSGD, None),
    "number": (make_scaled_sgd(lambda self, _: self.scale, scale=1), lambda _, x: setattr(x, "scale", 2)),
    "dict": (make_scaled_sgd(lambda self, _: self.table[0], table={0: 1}), lambda _, x: x.table.update({0: 2})),
    "list": (make_scaled_sgd(lambda self, _: self.calls.append(0) or 1 / len(self.calls), calls=[]), None),
    "tensor": (make_scaled_sgd(lambda self, _: self.scale.mul_(0.9), scale=torch.ones(())), None),
    "noise": (make_scaled_sgd(lambda _, x: torch.rand_like(x)), None),
}  # fmt: skip


def train_two_layers(create_optimizer, change, is_built, depths=(2, 2, 2, 2)):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()
    optimizer, (x, _) = create_optimizer(model.parameters()), make_batch(0)

    def compute_loss(x, depth):
        return model[:depth](x).square().mean()

    step = make_eager_step(compute_loss, optimizer)
    if is_built:
        step = gradsmith.build_train_step(compute_loss, optimizer, (x, depths[0]))
    for index, depth in enumerate(depths):
        if change and index == 1:
            change(model, optimizer)
        step(x, depth)
    return model.state_dict()


@pytest.mark.parametrize("name", CUSTOMIZATIONS)
def test_customized_update_follows_the_eager_loop(name):
    assert_close(*(train_two_layers(*CUSTOMIZATIONS[name], x) for x in (True, False)))


def test_parameter_that_the_example_skips_gets_its_special_first_step():
    train = partial(train_two_layers, OPTIMIZERS["dampening"], None)
    assert_close(train(True, (1, 1, 2, 2)), train(False, (1, 1, 2, 2)))


def decay_rate(optimizer, _):
    optimizer.param_groups[0]["lr"] *= 0.9
    return 1


@pytest.mark.parametrize(
    ("get_scale", "message"),
    [
        (decay_rate, "keeps state in its attributes or parameter groups"),
        (lambda self, x: self.state[x]["step"].add_(x.grad.sum()), "entry 'step'"),
    ],
)
def test_state_that_the_graph_cannot_update_raises(get_scale, message):
    with pytest.raises(UnsupportedError, match=message):
        train_two_layers(make_scaled_sgd(get_scale), None, True)


def test_step_with_a_parameter_hook_cannot_be_exported():
    model = Network()
    model.gain.register_hook(torch.neg)
    optimizer = make_optimizer("sgd", model)
    with pytest.raises(UnsupportedError, match="a parameter has a gradient hook"):
        gradsmith.build_train_step(model, optimizer, make_batch(0)).export()


@needs_compiler
@pytest.mark.slow
def test_inductor_step_follows_the_eager_loop():
    scheduler = partial(optim.lr_scheduler.StepLR, step_size=2)
    assert_same_training("adamw", make_scheduler=scheduler, compiler="inductor")


def test_each_gradient_is_released_before_the_next_layer_has_one():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8)))
    optimizer, x = optim.AdamW(model.parameters()), torch.ones(1, 64)
    step = gradsmith.build_train_step(lambda x: model(x).sum(), optimizer, x)
    step(x)
    assert measure_peak_bytes(partial(step, x)) < 3 * model[0].weight.nbytes


def test_checkpoints_and_budgets_bound_the_peak():
    torch.manual_seed(0)
    layers = nn.Sequential(
        *(x for _ in range(16) for x in (nn.Linear(8, 8), nn.Sigmoid()))
    )
    x = torch.randn(4096, 8)

    def measure_step(function, **options):
        optimizer = optim.SGD(layers.parameters())
        step = gradsmith.build_train_step(function, optimizer, x, **options)
        expected = layers(x).mean().detach()
        assert_close(step(x), expected)
        assert layers(x).mean() < expected
        return measure_peak_bytes(partial(step, x))

    budget = int(0.7 * measure_step(lambda x: layers(x).mean()))
    assert measure_step(lambda x: layers(x).mean(), memory_budget=budget) <= budget
    assert budget > measure_step(
        lambda x: checkpoint_sequential(layers, 4, x, use_reentrant=False).mean()
    )
