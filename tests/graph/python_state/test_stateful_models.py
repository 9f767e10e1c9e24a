"""Models that change Python state as they run: later calls match eager, or raise."""

import copy
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradsmith import build_backward
from gradsmith.errors import UnsupportedError
from tests.support.compare import make_sample

STEP_COUNT = 6


class Stateful(nn.Module):
    """Has the attributes `state`, and `step` for its forward."""

    def __init__(self, step, **state):
        super().__init__()
        self.weight, self.step = nn.Parameter(make_sample(3).detach()), step
        vars(self).update(copy.deepcopy(state))

    def forward(self, x):
        return self.step(self, x * self.weight)


def train(call, model):
    random.seed(0), np.random.seed(0)
    results = []
    for step in range(STEP_COUNT):
        y = call(make_sample(3, phase=step))
        results.append((y, torch.autograd.grad(y.sum(), model.weight)))
    return results


def assert_trains_like_eager(make_model, **options):
    reference, model = make_model(), make_model()
    module = build_backward(model, (make_sample(3),), **options).module()
    assert_close(train(module, model), train(reference, reference))
    return model, reference


class Schedule:
    def __init__(self):
        self.now = 0

    def is_over(self):
        self.now += 1
        return self.now > 3


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


def switch_at_threshold(self, y):
    self.n += 1
    return y.sin() if self.n > 3 else y


def scale_by_call_count(self, y):
    self.n = getattr(self, "n", 0) + 1
    return y * max(1, self.n - 2)


def scale_periodically(self, y):
    self.box[0] += 1
    return y * [1, 1, 1, 5][self.box[0] % 4]


def count_in_dict(self, y):
    self.stats.counts["n"] += 1
    return y * (self.stats.counts["n"] // 3 + 1)


def switch_on_log_length(self, y):
    self.log.append("called")
    return y.exp() if len(self.log) > 3 else y


def change_only_backward(self, y):
    self.n += 1
    return Reversal.apply(y, 1 + (self.n > 3))


def shift_attributes(self, y):
    result = y * self.c
    self.c, self.b, self.a = self.b, self.a, 2
    return result


def scale_by_earlier_value(self, y):
    self.log.append(y.detach())
    return y * self.log[-3] if len(self.log) > 3 else y


STATEFUL_STEPS = [
    (scale_by_earlier_value, {"log": []}),
    (switch_at_threshold, {"n": 0}),
    (scale_by_call_count, {}),
    (scale_periodically, {"box": [0]}),
    (count_in_dict, {"stats": SimpleNamespace(counts={"n": 0})}),
    (switch_on_log_length, {"log": []}),
    (change_only_backward, {"n": 0}),
    (shift_attributes, {"a": 1, "b": 1, "c": 1}),
    (lambda self, y: y * (1 + self.plan.is_over()), {"plan": Schedule()}),
    (lambda self, y: y.sin() if random.random() < 0.5 else y, {}),
    (lambda self, y: y * np.random.beta(1, 1), {}),
    (lambda self, y: y * self.rng.random(), {"rng": np.random.default_rng(0)}),
]


@pytest.mark.parametrize(("step", "state"), STATEFUL_STEPS)
def test_state_read_by_later_calls_matches_eager(step, state):
    model, reference = assert_trains_like_eager(lambda: Stateful(step, **state))
    assert getattr(model, "n", None) == getattr(reference, "n", None)


def test_follows_with_dynamic_sizes():
    shapes = [{0: torch.export.Dim.AUTO}]
    assert_trains_like_eager(
        lambda: Stateful(switch_at_threshold, n=0), dynamic_shapes=shapes
    )


def test_follows_an_object_among_the_arguments():
    x, plan = make_sample(3), Schedule()
    module = build_backward(lambda x, plan: x * plan.is_over(), (x, plan)).module()
    assert [bool(module(x, plan).any()) for _ in range(4)] == [False] * 3 + [True]


GLOBAL_CALLS = 0


def test_follows_globals_closures_and_classes():
    def make_global_counter():
        def run_step(self, y):
            global GLOBAL_CALLS
            GLOBAL_CALLS += 1
            return y * (1 + GLOBAL_CALLS % STEP_COUNT // 3)

        return Stateful(run_step)

    def make_closure_counter():
        calls = 0

        def run_step(self, y):
            nonlocal calls
            calls += 1
            return y * (1 + (calls > 3))

        return Stateful(run_step)

    def make_class_counter():
        class Shared(Stateful):
            calls = 0

            def forward(self, x):
                Shared.calls += 1
                return x * self.weight * (1 + (self.calls > 3))

        return Shared(None)

    for make_model in (make_global_counter, make_closure_counter, make_class_counter):
        assert_trains_like_eager(make_model)


def count_calls(self, y):
    self.n += 1
    self.elements = self.elements + y.numel()
    next(self.ids)
    return y


def log_values(self, y):
    self.log.append(y.detach())
    self.last = y
    return y


def fill_cache(self, y):
    if self.n < len(y):
        self.n, self.table["cos"] = len(y), torch.arange(len(y)).to(y).cos()
        return y * self.table["cos"]
    return y * self.table["cos"][: len(y)]


@pytest.mark.parametrize("step", [count_calls, log_values, fill_cache])
def test_writes_happen_on_each_call(step):
    def make_model():
        state = {"n": 0, "elements": 0, "log": [], "table": {}}
        model = Stateful(step, **state)
        model.ids = itertools.count()
        return model

    actual, expected = (
        (model.n, model.elements, model.log, model.table, next(model.ids))
        for model in assert_trains_like_eager(make_model)
    )
    assert_close(actual, expected)


def test_cache_may_be_buffer_with_length_attribute():
    def run_step(self, y):
        length = torch.arange(len(y)).max() + 1
        if length > self.length:
            self.length, self.table = length, torch.arange(3.0) / length
        return y * self.table

    def make_model():
        model = Stateful(run_step, length=2)
        model.register_buffer("table", torch.zeros(3))
        return model

    assert_trains_like_eager(make_model)


def accumulate_values(self, y):
    self.stored = y.detach() if self.stored is None else self.stored + y.detach()
    return y * self.stored


def store_first_value(self, y):
    if self.stored is None:
        self.stored = y.detach()
    return y * self.stored


def store_weights(self, y):
    if self.stored is None:
        self.stored = self.weight.detach().clone()
    return y * self.stored


def initialize_from_data(self, y):
    if self.stored is None:
        self.stored = True
        self.weight.data.copy_(y.detach())
    return y


@pytest.mark.parametrize(
    "step", [accumulate_values, store_first_value, store_weights, initialize_from_data]
)
def test_first_call_may_differ_from_later_calls(step):
    assert_trains_like_eager(lambda: Stateful(step, stored=None))


def store_loss(self, y):
    self.aux = {"balance": y.square().mean()}
    return y


def append_loss(self, y):
    self.log.append(y.square().mean())
    return y


@pytest.mark.parametrize("step", [store_loss, append_loss])
def test_loss_can_use_stored_tensors(step):
    def compute_losses(call, model):
        def add_stored_losses(x):
            y = call(x)
            return y + model.aux["balance"] + sum(model.log[-1:])

        return train(add_stored_losses, model), len(model.log)

    model, reference = (Stateful(step, aux={"balance": 0}, log=[]) for _ in range(2))
    module = build_backward(model, (make_sample(3),)).module()
    assert_close(compute_losses(module, model), compute_losses(reference, reference))


def test_iterator_advances_only_in_calls():
    scales = iter([1, 2, 3, 4])
    x = make_sample(3)
    module = build_backward(lambda x: x * next(scales), (x,)).module()
    assert_close([module(x), module(x)], [x, 2 * x])
    assert list(scales) == [3, 4]


def test_generator_is_rejected_and_not_consumed():
    scales = (scale for scale in (1, 2))
    with pytest.raises(UnsupportedError, match="`scales` is an iterator"):
        build_backward(lambda x: x * next(scales), (make_sample(3),))
    assert list(scales) == [1, 2]


def test_build_undoes_writes_to_closure_variables():
    shapes, masks = [], {}

    def apply_mask(x):
        shapes.append(x.shape)
        return x * masks.setdefault(len(x), torch.ones(len(x)))

    build_backward(apply_mask, (make_sample(3),))
    assert (shapes, masks) == ([], {})
