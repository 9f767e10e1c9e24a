"""Each scenario changes or observes Python state between calls, and must match eager."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import functools
import logging
import math
import operator
import os
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradsmith import build_backward
from gradsmith.errors import GuardError
from tests.support.compare import make_sample

#: Enough calls for the guards to be compiled.
CALL_COUNT = 5
GLOBAL_SCALE = 1.0


class Formula(nn.Module):
    def __init__(self, formula, **attributes):
        super().__init__()
        self.weight, self.formula = nn.Parameter(make_sample(3).detach()), formula
        vars(self).update(attributes)

    def forward(self, x):
        return self.formula(self, x * self.weight)


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 2.0


class Box:
    default = 2.0

    def __init__(self, **attributes):
        vars(self).update(attributes)

    @property
    def doubled(self):
        return 2 * self.scale

    def __call__(self, y):
        return y * self.scale


@dataclasses.dataclass
class ScaleConfig:
    scale: float = 2.0


def make_box():
    return Box(scale=2.0)


def set_scale(container):
    container.scale = 3.0


def set_item(key):
    return lambda container: container.__setitem__(key, 3.0)


def make_function():
    def apply_scale(y, scale=2.0, *, shift=0.0):
        return y * scale + shift + getattr(apply_scale, "offset", 0)

    return apply_scale


def make_python_module():
    module = types.ModuleType("settings")
    module.scale = 2.0
    return module


def make_thread_local():
    local = threading.local()
    local.scale = 2.0
    return local


def make_weak_reference():
    box = make_box()
    return Box(target=box, reference=weakref.ref(box), proxy=weakref.proxy(box))


def make_subclass_instance():
    return type("Derived", (type("Base", (), {"scale": 2.0}),), {})()


def read_scale(container, y):
    return y * container.scale


#: By name: a factory of the state, a function that reads it, and one that changes it.
READS = {
    "slot": (Slotted, read_scale, set_scale),
    "property": (make_box, lambda s, y: y * s.doubled, set_scale),
    "special_method": (make_box, lambda s, y: s(y), set_scale),
    "computed_name": (
        lambda: Box(gain_0=2.0),
        lambda s, y: y * getattr(s, f"gain_{y.ndim - 1}"),
        lambda s: vars(s).update(gain_0=3.0),
    ),
    "attrgetter": (
        lambda: Box(inner=make_box(), get=operator.attrgetter("inner.scale")),
        lambda s, y: y * s.get(s),
        lambda s: set_scale(s.inner),
    ),
    "vars": (make_box, lambda s, y: y * sum(vars(s).values()), set_scale),
    "dunder_dict": (make_box, lambda s, y: y * sum(s.__dict__.values()), set_scale),
    "asdict": (ScaleConfig, lambda s, y: y * dataclasses.astuple(s)[0], set_scale),
    "copy": (make_box, lambda s, y: y * copy.copy(s).scale, set_scale),
    "format": (
        make_box,
        lambda s, y: y * float(f"{s.scale}"),
        set_scale,
    ),  # noqa: UP030, UP032
    "namespace_equality": (
        lambda: types.SimpleNamespace(gain=2.0),
        lambda s, y: y * (s == types.SimpleNamespace(**{"ga" + "IN".lower(): 2.0})),
        lambda s: setattr(s, "gain", 3.0),
    ),
    "absent": (Box, lambda s, y: y * getattr(s, "scale", 2.0), set_scale),
    "deleted": (
        make_box,
        lambda s, y: y * hasattr(s, "scale"),
        lambda s: delattr(s, "scale"),
    ),
    "shadowed": (Box, lambda s, y: y * s.default, lambda s: setattr(s, "default", 3)),
    "base_class": (
        make_subclass_instance,
        read_scale,
        lambda s: set_scale(type(s).__base__),
    ),
    "derived_class": (make_subclass_instance, read_scale, lambda s: set_scale(type(s))),
    "class_assignment": (
        make_subclass_instance,
        read_scale,
        lambda s: setattr(s, "__class__", type("Other", (), {"scale": 3.0})),
    ),
    "negative_zero": (
        lambda: Box(scale=0.0),
        lambda s, y: y * math.copysign(1, s.scale),
        lambda s: setattr(s, "scale", -0.0),
    ),
    "list_item": (
        lambda: [[2.0]],
        lambda s, y: y * s[0][0],
        lambda s: set_item(0)(s[0]),
    ),
    "list_length": (list, lambda s, y: y * len(s), lambda s: s.append(None)),
    "long_list": (lambda: [1.0] * 100, lambda s, y: y * sum(s), set_item(70)),
    "deque": (lambda: collections.deque([2.0]), lambda s, y: y * s[0], set_item(0)),
    "set": (set, lambda s, y: y * ("on" in s), lambda s: s.add("on")),
    "empty_dict": (dict, lambda s, y: y * s.get("scale", 2), set_item("scale")),
    "dict_order": (
        lambda: collections.OrderedDict(a=1.0, b=2.0),
        lambda s, y: y * next(iter(s.values())),
        lambda s: s.move_to_end("a"),
    ),
    "defaultdict": (
        lambda: collections.defaultdict(float),
        lambda s, y: y * s["scale"],
        set_item("scale"),
    ),
    "user_dict": (
        lambda: collections.UserDict(scale=2.0),
        lambda s, y: y * s["scale"],
        set_item("scale"),
    ),
    "array_item": (lambda: np.ones(3), lambda s, y: y * s[1], set_item(1)),
    "array_tensor": (lambda: np.ones(3), lambda s, y: y * torch.tensor(s), set_item(1)),
    "bytearray": (
        lambda: bytearray(1),
        lambda s, y: y * s[0],
        lambda s: s.insert(0, 3),
    ),
    "defaults": (
        make_function,
        lambda s, y: s(y),
        lambda s: setattr(s, "__defaults__", (3.0,)),
    ),
    "keyword_defaults": (
        make_function,
        lambda s, y: s(y),
        lambda s: s.__kwdefaults__.update(shift=1.0),
    ),
    "function_attribute": (
        make_function,
        lambda s, y: s(y),
        lambda s: setattr(s, "offset", 1),
    ),
    "partial": (
        lambda: functools.partial(torch.add, other=1.0),
        lambda s, y: s(y),
        lambda s: s.keywords.update(other=3.0),
    ),
    "python_module": (make_python_module, read_scale, set_scale),
    "thread_local": (make_thread_local, read_scale, set_scale),
    "context_variable": (
        lambda: contextvars.ContextVar("scale", default=2.0),
        lambda s, y: y * s.get(),
        lambda s: s.set(3.0),
    ),
    "weak_reference": (
        make_weak_reference,
        lambda s, y: y * s.reference().scale,
        lambda s: set_scale(s.target),
    ),
    "weak_proxy": (
        make_weak_reference,
        lambda s, y: y * s.proxy.scale,
        lambda s: set_scale(s.target),
    ),
    "event": (threading.Event, lambda s, y: y * s.is_set(), threading.Event.set),
    "logger_level": (
        lambda: logging.Logger("scenario", logging.ERROR),
        lambda s, y: y * (s.getEffectiveLevel() < logging.ERROR),
        lambda s: s.setLevel(logging.INFO),
    ),
    "tensor_replaced": (
        lambda: [make_sample(3)],
        lambda s, y: y * s[0],
        lambda s: s.__setitem__(0, make_sample(3, phase=2)),
    ),
    "tensor_shape": (
        lambda: [torch.ones(2)],
        lambda s, y: y * s[0].shape[0],
        lambda s: s.__setitem__(0, torch.ones(4)),
    ),
    "tensor_attribute": (
        lambda: torch.ones(2),
        lambda s, y: y * getattr(s, "scale", 2.0),
        set_scale,
    ),
    "tensor_identity": (
        lambda: [torch.ones(1)] * 2,
        lambda s, y: y * (s[0] is s[1]),
        lambda s: s.__setitem__(0, torch.ones(1)),
    ),
    "tensor_grad": (
        lambda: make_sample(3),
        lambda s, y: y if s.grad is None else y * s.grad,
        lambda s: setattr(s, "grad", make_sample(3, phase=2).detach()),
    ),
}


def run_step(call):
    x = make_sample(3)
    output = call(x)
    return output, torch.autograd.grad(output.sum(), x)


def assert_follows_change(model, change):
    graphs = build_backward(model, (make_sample(3),))
    module, pinned_module = graphs.module(), graphs.module(rebuild=False)
    for _ in range(CALL_COUNT):
        before = run_step(module)
    assert_close([before, run_step(pinned_module)], [run_step(model)] * 2)
    change()
    after = run_step(module)
    assert_close(after, run_step(model))
    assert not torch.equal(after[0], before[0])
    return pinned_module


@pytest.mark.parametrize("name", READS)
def test_changed_state_is_detected(name):
    make_state, read_state, change_state = READS[name]
    state = make_state()
    model = Formula(lambda self, y: read_state(self.state, y), state=state)
    pinned_module = assert_follows_change(model, lambda: change_state(state))
    if name in ("tensor_replaced", "array_tensor"):  # these are inputs of the graphs
        assert_close(run_step(pinned_module), run_step(model))
    else:
        with pytest.raises(GuardError):
            run_step(pinned_module)


@pytest.mark.parametrize(
    "read_scale",
    [
        lambda: GLOBAL_SCALE,
        lambda: globals()["_".join(["GLOBAL", "SCALE"])],
        lambda: sys.modules[__name__].GLOBAL_SCALE,
        lambda: float(os.environ.get("SCENARIO_SCALE", 1)),
        lambda: float(os.getenv("SCENARIO_SCALE", "1")),
    ],
)
def test_changed_global_is_detected(read_scale, monkeypatch):
    def change():
        monkeypatch.setitem(globals(), "GLOBAL_SCALE", 3.0)
        monkeypatch.setenv("SCENARIO_SCALE", "3")

    assert_follows_change(lambda x: x * read_scale(), change)


def test_patched_torch_function_is_detected(monkeypatch):
    patch = functools.partial(monkeypatch.setattr, nn.functional, "gelu")
    assert_follows_change(nn.GELU(), lambda: patch(lambda x, **_: x.sin()))


def test_changed_backend_flag_is_detected():
    with contextlib.ExitStack() as stack:
        assert_follows_change(
            lambda x: x * (1 + torch.backends.cudnn.benchmark),
            lambda: stack.enter_context(torch.backends.cudnn.flags(benchmark=True)),
        )


def test_global_module_hook_is_detected(request):
    def register_hook():
        register = nn.modules.module.register_module_forward_hook
        request.addfinalizer(register(lambda module, args, output: output * 2).remove)

    model = nn.Tanh()
    module = build_backward(model, (make_sample(3),)).module()
    run_step(module)
    register_hook()
    assert_close(run_step(module), run_step(model))


@pytest.mark.parametrize(
    "read_value",
    [
        time.perf_counter_ns,
        lambda: int.from_bytes(os.urandom(6)),
        lambda: random.SystemRandom().getrandbits(40),
        lambda: int(np.random.default_rng().integers(2**40)),
    ],
)
def test_unguardable_read_is_repeated(read_value):
    x = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    module = build_backward(lambda x: x + read_value(), (x,)).module()
    assert len({module(x).item() for _ in range(3)}) == 3


def test_model_does_not_see_itself_compiled():
    def run_model(x):
        return x.sin() if torch.compiler.is_compiling() else x.cos()

    assert_close(
        run_step(build_backward(run_model, (make_sample(3),)).module()),
        run_step(run_model),
    )


def test_keyword_order_is_followed():
    def run_model(**tensors):
        return torch.cat(list(tensors.values()))

    first, second = make_sample(3), make_sample(3, phase=2)
    module = build_backward(run_model, (), {"a": first, "b": second}).module()
    assert_close(module(b=second, a=first), torch.cat([second, first]))


def test_unread_state_causes_no_trace(count_traces):
    model = Formula(lambda self, y: y * self.state.scale, state=Box(scale=2.0, epoch=0))
    module = build_backward(model, (make_sample(3),)).module()
    for epoch in range(CALL_COUNT):
        model.state.epoch, model.state.scale = epoch, float("2")
        run_step(module)
    assert count_traces() == 0
