"""Random programs that control autograd match eager or raise `GradsmithError`.

GRADSMITH_RANDOM_PROGRAMS sets the number of programs. The seed of a program is its
index.
"""

import collections
import os
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradsmith import GradsmithError, build_backward
from tests.support.compare import make_cotangent, make_sample

PROGRAM_COUNT = int(os.environ.get("GRADSMITH_RANDOM_PROGRAMS", "200"))


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x)
        ctx.y = y
        return x.tanh() + y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos(), grad * ctx.y


class Scheduled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, model):
        ctx.model = model
        return x + y

    @staticmethod
    def backward(ctx, grad):
        ctx.model.log["backward_count"] += 1
        return grad * ctx.model.strength, None, None


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class TripleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def call_without_grad(function):
    with torch.no_grad():
        return function()


def assign_data(tensor, new_data):
    tensor.data = new_data
    return tensor


def add_hook(tensor, hook):
    if tensor.grad_fn is not None:
        tensor.register_hook(hook)
    return tensor


# Each operation takes the model and two 3 x 3 tensors, and returns a 3 x 3 tensor.
OPERATIONS = {
    "add": lambda model, a, b: a + b,
    "multiply": lambda model, a, b: a * b,
    "matmul": lambda model, a, b: a @ b / 3,
    "sin": lambda model, a, b: a.sin(),
    "tanh": lambda model, a, b: a.tanh(),
    "times_one": lambda model, a, b: a * 1,
    "clone": lambda model, a, b: a.clone(),
    "scale": lambda model, a, b: a * model.scale,
    "branch": lambda model, a, b: a.cos() if model.flag else a - b,
    "transpose": lambda model, a, b: a.t(),
    "reshape": lambda model, a, b: a.reshape(9).view(3, 3),
    "contiguous": lambda model, a, b: a.contiguous(),
    "concatenate": lambda model, a, b: torch.cat([a[1:], b[:1]]),
    "add_in_place": lambda model, a, b: a.add_(b * 2),
    "copy_in_place": lambda model, a, b: a.copy_(b + 1),
    "relu_in_place": lambda model, a, b: a.relu_(),
    "write_rows": lambda model, a, b: (a[1:].mul_(0.5), a)[1],
    "write_column": lambda model, a, b: (a[:, 2].copy_(b[0] + 1), a)[1],
    "detach": lambda model, a, b: a.detach(),
    "detach_in_place": lambda model, a, b: a.detach_(),
    "write_detached": lambda model, a, b: (a.detach().add_(0.5), a)[1],
    "compute_without_grad": lambda model, a, b: call_without_grad(lambda: a * b),
    "write_without_grad": lambda model, a, b: call_without_grad(lambda: a.sub_(0.25)),
    "read_data": lambda model, a, b: a.data,
    "write_data": lambda model, a, b: (a.data.mul_(0.75), a)[1],
    "write_data_row": lambda model, a, b: (a.data[0].add_(1), a)[1],
    "assign_data": lambda model, a, b: assign_data(a, a.data * 0.5 + 0.1),
    "make_leaf": lambda model, a, b: a.detach().cos().requires_grad_(),
    "hook": lambda model, a, b: add_hook(a, lambda grad: grad * model.strength + 0.1),
    "closure_hook": lambda model, a, b: add_hook(a, lambda grad: grad * b.detach()),
    "surrogate": lambda model, a, b: Surrogate.apply(a, b),
    "scheduled": lambda model, a, b: Scheduled.apply(a, b, model),
    "identity": lambda model, a, b: Identity.apply(a),
    "triple_in_place": lambda model, a, b: TripleInPlace.apply(a),
}
ProgramSpec = collections.namedtuple("ProgramSpec", "steps outputs options")
OPTIONS = "primitives", "defers_backward", "retains_grad", "changes_state"


def sample_program_spec(generator):
    names = generator.choices(list(OPERATIONS), k=generator.randint(2, 7))
    steps = [
        (name, *generator.choices(range(value_count), range(1, value_count + 1), k=2))
        for value_count, name in enumerate(names, 7)
    ]
    value_count = len(steps) + 7
    outputs = [
        value_count - 1,
        *generator.sample(range(value_count), generator.randint(0, 2)),
    ]
    return ProgramSpec(
        steps, outputs, {name for name in OPTIONS if generator.random() < 0.5}
    )


class RandomModel(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.spec = spec
        self.weight = nn.Parameter(make_sample(3, 3, phase=7).detach())
        self.register_buffer("buffer", make_sample(3, 3, phase=8).detach())
        self.scale, self.flag, self.strength = 2.0, False, 0.5
        self.log = {"backward_count": 0}

    def forward(self, x, y):
        values = [
            self.buffer,
            y,
            self.weight,
            x,
            x + y,
            self.weight + 1,
            x * self.weight,
        ]
        for name, left_index, right_index in self.spec.steps:
            values.append(
                OPERATIONS[name](self, values[left_index], values[right_index])
            )
        return [values[index] for index in self.spec.outputs]


def make_inputs(index):
    leaf = make_sample(3, 3, phase=index)
    return leaf, leaf + 0.5, make_sample(3, 3, phase=index + 3).detach()


def observe_calls(spec, wrap):
    """Return the outputs, gradients and model state after two calls and their backwards."""
    model, observations, grad_holders, losses = RandomModel(spec), [], [], []
    call = wrap(model, make_inputs(0)[1:])
    for index in range(2):
        leaf, x, y = make_inputs(index)
        outputs = call(x, y)
        observations += [
            [tensor.detach().clone(), tensor.requires_grad]
            for tensor in (*outputs, x, y)
        ]
        attached = [tensor for tensor in outputs if tensor.requires_grad]
        if "retains_grad" in spec.options:
            for output in attached:
                output.retain_grad()
            grad_holders += attached
        grad_holders.append(leaf)
        losses += [(output * make_cotangent(output)).sum() for output in attached]
        if losses and (index or "defers_backward" not in spec.options):
            sum(losses).backward()
            losses.clear()
        if "changes_state" in spec.options:
            model.scale, model.flag, model.strength = -1.5, True, 3.0
    observations.append([tensor.grad for tensor in (*grad_holders, model.weight)])
    state = model.weight.detach(), model.buffer.detach(), model.weight.requires_grad
    return observations, state, model.log


def check_program(seed):
    """Return "matched" or "unsupported" for the program of `seed`. Raise on a mismatch."""
    generator = random.Random(seed)
    while True:
        spec = sample_program_spec(generator)
        try:
            expected = observe_calls(spec, lambda model, args: model)
            break
        except (RuntimeError, TypeError):  # invalid in eager, or a hook gets None
            continue

    def wrap(model, args):
        primitives = "primitives" in spec.options
        return build_backward(model, args, primitives=primitives).module()

    try:
        assert_close(observe_calls(spec, wrap), expected)
    except GradsmithError:
        return "unsupported"
    except Exception as error:
        error.add_note(f"seed {seed}: {spec}")
        raise
    return "matched"


@pytest.mark.parametrize(
    "seed",
    [97, 332, 940, 1274, 1360, 1710, 1945, 2334, 3854, 4130, 4441, 103672, 104302],
)
def test_regression_seed_matches_eager(seed):
    assert check_program(seed) == "matched"


@pytest.mark.parametrize("seed", [102539, 103917, 104271, 201208])
def test_write_after_rebinding_or_detaching_is_refused(seed):
    assert check_program(seed) == "unsupported"


@pytest.mark.filterwarnings("ignore:.*grad attribute of a Tensor")
def test_random_programs_match_eager():
    counts = collections.Counter(map(check_program, range(PROGRAM_COUNT)))
    assert counts["unsupported"] <= 0.05 * PROGRAM_COUNT
