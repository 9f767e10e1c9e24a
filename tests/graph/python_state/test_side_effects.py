"""A model's writes to Python state happen on each call, and never during a build."""

import collections
import dataclasses
import functools
import io
import signal
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.support.models import make_model
from gradsmith import build_backward
from gradsmith.errors import UnsupportedError
from tests.graph.python_state.test_guards import CALL_COUNT, Box, Formula
from tests.support.compare import make_sample


@dataclasses.dataclass(slots=True, frozen=True)
class Statistics:
    mean: torch.Tensor


def store_object(state, y):
    state.value = Statistics(y.mean())


def store_closure(state, y):
    state.value = lambda: y.detach()


def store_twice(state, y):
    state.value = state.alias = [y.detach()]


def reset_flag(state, y):
    state.value = False


def count_in_array(state, y):
    state.value[0] += 1


def mark_tensor(state, y):
    state.value.call_count = getattr(state.value, "call_count", 0) + 1


def consume_flag(state):
    value, state.value = state.value, True
    return value


def register_gradient_hook(state, y):
    state.value = []
    y.register_hook(state.value.append)


#: By name: the initial value, the model's write, and what the caller does after a step.
WRITES = {
    "slots": (lambda: None, store_object, lambda s: s.value.mean),
    "closure": (lambda: None, store_closure, lambda s: s.value()),
    "alias": (lambda: None, store_twice, lambda s: (s.value is s.alias, s.value.pop())),
    "same_value": (lambda: False, reset_flag, consume_flag),
    "array": (lambda: np.zeros(2), count_in_array, lambda s: s.value.copy()),
    "append": (list, lambda s, y: s.value.append(y.sum()), lambda s: list(s.value)),
    "pop": (
        lambda: list(range(9)),
        lambda s, y: s.value.pop(0),
        lambda s: list(s.value),
    ),
    "set": (set, lambda s, y: s.value.add(len(s.value)), lambda s: sorted(s.value)),
    "bounded_deque": (
        lambda: collections.deque(maxlen=2),
        lambda s, y: s.value.append(y.detach()),
        lambda s: list(s.value),
    ),
    "counter": (
        collections.Counter,
        lambda s, y: s.value.update(["calls"]),
        lambda s: dict(s.value),
    ),
    "defaultdict": (
        lambda: collections.defaultdict(list),
        lambda s, y: s.value["outputs"].append(y),
        lambda s: list(s.value["outputs"]),
    ),
    "tensor_attribute": (
        lambda: torch.ones(1),
        mark_tensor,
        lambda s: s.value.call_count,
    ),
    "stream": (io.StringIO, lambda s, y: s.value.write("a"), lambda s: s.value.tell()),
    "hook": (lambda: None, register_gradient_hook, lambda s: list(s.value)),
}


@pytest.mark.parametrize("name", WRITES)
def test_write_matches_eager(name):
    make_value, write, observe = WRITES[name]

    def run(wrap):
        state = Box(value=make_value())

        def run_model(x):
            y = x.sin()
            write(state, y)
            return y * x

        call, observations = wrap(run_model), []
        for phase in range(CALL_COUNT):
            call(make_sample(3, phase=phase)).sum().backward()
            observations.append(observe(state))
        return observations

    actual = run(
        lambda run_model: build_backward(run_model, (make_sample(3),)).module()
    )
    assert_close(actual, run(lambda run_model: run_model))


def test_activation_hook_causes_no_trace(count_traces):
    model, activations, latest = nn.Sequential(nn.Tanh(), nn.GELU()), [], {}
    model[0].register_forward_hook(lambda module, args, y: activations.append(y))
    model[1].register_forward_hook(lambda module, args, y: latest.update(output=y))
    module = build_backward(model, (make_sample(3),)).module()
    inputs = [make_sample(3, phase=phase) for phase in range(CALL_COUNT)]
    outputs = list(map(module, inputs))
    assert_close(activations, [x.tanh() for x in inputs])
    assert latest["output"] is outputs[-1]
    assert count_traces() == 1  # once `latest` has its key


def test_write_reaches_the_arguments_of_each_call():
    def run_model(x, log, counts):
        log.append("called")
        counts.total += 1
        return x * 2, log

    module = build_backward(run_model, (make_sample(3), [], Box(total=0))).module()
    for _ in range(CALL_COUNT):
        log, counts = [], Box(total=0)
        assert module(make_sample(3), log, counts)[1] is log
        assert (log, counts.total) == (["called"], 1)


def test_each_call_returns_new_objects():
    module = build_backward(
        lambda x: (x * 2, Box(notes=[])), (make_sample(3),)
    ).module()
    module(make_sample(3))[1].notes.append("first")
    assert module(make_sample(3))[1].notes == []


def test_stored_input_keeps_its_identity():
    def apply_formula(state, x):
        is_repeated, state.last = x is state.last, x
        return x * (1 + is_repeated)

    state, first, second = Box(last=None), make_sample(3), make_sample(3)
    module = build_backward(functools.partial(apply_formula, state), (first,)).module()
    outputs = [module(x) for x in (first, first, second, second, first)]
    assert_close(outputs, [first * factor for factor in (1, 2, 1, 2, 1)])


def test_print_runs_on_each_call(capsys):
    module = build_backward(lambda x: print("ran") or x * 2, (make_sample(3),)).module()
    capsys.readouterr()
    module(make_sample(3)), module(make_sample(3))
    assert capsys.readouterr().out == "ran\nran\n"


def test_memoized_tensor_does_not_leak():
    @functools.cache
    def make_mask(length):
        return torch.arange(length)

    def run_model(x):
        return x * make_mask(len(x))

    module = build_backward(run_model, (make_sample(3),)).module()
    assert_close(module(make_sample(3)), run_model(make_sample(3)))


@pytest.mark.parametrize(
    "make_optimizer",
    [functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.Adam],
)
def test_optimizer_step_and_zero_grad(make_optimizer):
    def run(wrap):
        def apply_formula(self, y):
            self.optimizer.step()
            self.optimizer.zero_grad()
            return (y.detach() * self.weight).square().sum()

        model = Formula(apply_formula)
        model.optimizer = make_optimizer(model.parameters(), 0.1)
        call = wrap(model)
        for _ in range(CALL_COUNT):
            call(make_sample(3)).backward()
        return model.weight, model.weight.grad

    actual = run(lambda model: build_backward(model, (make_sample(3),)).module())
    assert_close(actual, run(lambda model: model))


def test_parameter_creation_is_rejected():
    def apply_formula(self, y):
        self.extra = nn.Parameter(torch.ones(3))
        return y * self.extra

    model = Formula(apply_formula)
    with pytest.raises(UnsupportedError, match="a parameter"):
        build_backward(model, (make_sample(3),))
    assert list(model.state_dict()) == ["weight"]


def test_failed_build_undoes_writes():
    def apply_formula(self, y):
        self.log.append(y)
        self.register_forward_hook(print)
        torch.set_default_dtype(torch.float64)
        raise ValueError("invalid input")

    model = Formula(apply_formula, log=[])
    with pytest.raises(ValueError, match="invalid input"):
        build_backward(model, (make_sample(3),))
    assert (model.log, torch.get_default_dtype()) == ([], torch.float32)
    assert not model._forward_hooks


def test_failed_call_keeps_earlier_writes():
    def apply_formula(self, y):
        self.step += 1
        if self.step == 1 and self.is_armed:
            raise ValueError("first step")
        return y * self.step

    model = Formula(apply_formula, step=0, is_armed=False)
    module = build_backward(model, (make_sample(3),)).module()
    model.is_armed = True
    with pytest.raises(ValueError, match="first step"):
        module(make_sample(3))
    assert_close(module(make_sample(3)), 2 * make_sample(3) * model.weight)


def test_modified_argument_that_is_also_state_is_rejected():
    counts = {"calls": 0}

    def run_model(x, argument):
        counts["calls"] += 1
        return x * argument["calls"]

    with pytest.raises(UnsupportedError, match="both an argument and part of"):
        build_backward(run_model, (make_sample(3), counts))


def test_import_during_build_keeps_its_registrations(tmp_path, monkeypatch):
    registry = types.ModuleType("scenario_registry")
    registry.scales = {}
    monkeypatch.setitem(sys.modules, registry.__name__, registry)
    source = "import scenario_registry\nscenario_registry.scales['plugin'] = 2\n"
    (tmp_path / "scenario_plugin.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def run_model(x):
        import scenario_plugin  # noqa: F401

        return x * registry.scales["plugin"]

    build_backward(run_model, (make_sample(3),))
    del sys.modules["scenario_plugin"]
    assert registry.scales == {"plugin": 2}


def test_hidden_state_hooks_are_installed_once():
    model, inputs = make_model("llama")
    inputs["output_hidden_states"] = True
    module = build_backward(model, (), inputs).module()
    assert not any(child._forward_hooks for child in model.modules())
    for _ in range(2):
        assert_close(module(**inputs).hidden_states, model(**inputs).hidden_states)
    assert max(len(child._forward_hooks) for child in model.modules()) == 1


def test_interrupt_stops_the_model_at_its_next_module():
    def apply_formula(self, y):
        signal.raise_signal(signal.SIGINT)
        self.activation(y)
        raise AssertionError("the build continued")

    model = Formula(apply_formula, activation=nn.Tanh())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            build_backward(model, (make_sample(3),))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert type(model.weight) is nn.Parameter
