"""A loop in a formula computes what it does in eager PyTorch, in every mode."""

import random
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.chunked_loss import measure_peak_bytes
from benchmarks.support.packages import make_package
from gradsmith import ops
from tests.codegen.formula.loop_functions import CASES
from tests.codegen.formula.python_functions import make_arguments
from tests.codegen.formula.test_python_syntax import assert_same_function
from tests.support.backends import needs_compiler
from tests.support.compare import assert_matches_eager, flatten_tensors, make_sample
from tests.support.spec_templates import check_template
from tests.support.specs import format_op_spec

#: A build takes minutes, so the default run does without one.
BACKENDS = ["python", pytest.param("cpp", marks=[needs_compiler, pytest.mark.slow])]


@pytest.fixture(scope="module", params=BACKENDS)
def package(request, tmp_path_factory):
    specs = "".join(case.spec for case in CASES.values())
    name = f"loop_ops_{request.param}"
    return make_package(tmp_path_factory.mktemp(name), name, specs, request.param)


def is_float_tensor(value):
    return torch.is_tensor(value) and value.is_floating_point()


def bind_attributes(function, arguments):
    """Return `function` of only the float tensors in `arguments`, and those tensors."""

    def call(*tensors):
        remaining = iter(tensors)
        return function(
            *(next(remaining) if is_float_tensor(a) else a for a in arguments)
        )

    return call, tuple(a.detach() for a in arguments if is_float_tensor(a))


def compute_tangents(function, arguments):
    call, tensors = bind_attributes(function, arguments)
    return torch.func.jvp(call, tensors, tuple(tensor.cos() for tensor in tensors))


@pytest.mark.parametrize("name", CASES)
def test_op_matches_its_function(package, name):
    op, function = getattr(package, name), CASES[name].function
    for call in CASES[name].calls:
        arguments = make_arguments(call)
        assert_same_function(op, function, arguments, call)
        assert_close(
            compute_tangents(op, arguments), compute_tangents(function, arguments)
        )


@pytest.mark.parametrize("name", CASES)
def test_each_gradient_is_right_when_requested_alone(package, name):
    def compute_gradient(function, index):
        call, tensors = bind_attributes(function, make_arguments(CASES[name].calls[0]))
        tensors[index].requires_grad_()
        loss = flatten_tensors(call(*tensors))[0].sin().sum()
        return torch.autograd.grad(loss, tensors[index])

    for index in range(sum(isinstance(a, tuple) for a in CASES[name].calls[0])):
        expected = compute_gradient(CASES[name].function, index)
        assert_close(compute_gradient(getattr(package, name), index), expected)


@pytest.mark.parametrize("name", ["decay_state", "attend_blockwise", "overlap_frames"])
def test_gradient_can_be_batched_and_traced(package, name):
    arguments = make_arguments(CASES[name].calls[0])
    call, (first, *rest) = bind_attributes(getattr(package, name), arguments)

    def compute_loss(*tensors):
        return sum(output.sin().sum() for output in flatten_tensors(call(*tensors)))

    def compute_gradient(sample):
        return torch.func.grad(compute_loss)(sample, *rest)

    batch = torch.stack([first, first / 2])
    expected = torch.stack([compute_gradient(sample) for sample in batch])
    assert_close(torch.vmap(compute_gradient)(batch), expected)
    assert_matches_eager(compute_loss, tuple(filter(is_float_tensor, arguments)))


class ElementCounter(TorchDispatchMode):
    """Counts the elements that ops other than views produce."""

    element_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.element_count += sum(map(torch.numel, flatten_tensors(result)))
        return result


@pytest.mark.parametrize("name", ["decay_state", "filter_recursively"])
def test_work_of_two_orders_is_linear_in_the_trip_count(package, name):
    def count_elements(length):
        call = {
            "decay_state": [(2, length, 3), (3,), None],
            "filter_recursively": [(2, length), (2,)],
        }[name]
        x, *rest = make_arguments(call)
        with ElementCounter() as counter:
            out = flatten_tensors(getattr(package, name)(x, *rest))[0]
            (grad,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
            grad.square().sum().backward()
        return counter.element_count

    assert count_elements(64) <= 4.5 * count_elements(16)


def test_summed_chunks_hold_one_chunk_at_a_time(package, tmp_path):
    x, weight = make_sample(1024, 2), make_sample(512, 2)

    def run_step():
        torch.autograd.grad(package.sum_chunk_losses(x, weight, 32)[0], [x, weight])

    chunk_bytes = 32 * 512 * x.element_size()
    assert measure_peak_bytes(run_step, tmp_path / "trace.json") <= 5 * chunk_bytes


def test_variable_that_no_step_assigned_raises(package):
    with pytest.raises(RuntimeError):
        package.attend_blockwise(make_sample(2, 3), make_sample(0, 3), 2)


@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_cross_entropy_matches_the_unchunked_loss(has_bias):
    def compute_unchunked(x, weight, target, bias):
        logits = F.linear(x, weight, bias).movedim(-1, 1)
        return F.cross_entropy(logits, target, reduction="none")

    def compute_chunked(*arguments):
        return ops.linear_cross_entropy(*arguments, chunk_size=4)

    target = torch.tensor([[4, -100, 0], [2, 2, -100]])
    arguments = make_arguments([(2, 3, 4), (5, 4), target, (5,) if has_bias else None])
    assert_same_function(compute_chunked, compute_unchunked, arguments)


@pytest.mark.parametrize(
    ("formula", "expected_message"),
    [
        ("out = x\nwhile n > 0:\n  out = out * x", "write `for step in range"),
        ("out = x\nfor r in x:\n  if r.sum() > 0:\n    out = out * r", "cannot branch"),
        ("x[0] = 1\nout = x", "cannot change its input `x`"),
        ("out = x[0]\nfor r in y:\n  out += r", "cannot change its input `x`"),
        ("out = a = x * 2\nfor r in y:\n  a += r", "would also change `out`"),
        ("a = x * 2\nout = a.t()\na[0] = 0", "would also change `out`"),
        (
            "h = x * 2\nhs = []\nfor r in y:\n  h += r\n  hs.append(h)\nout = stack(hs)",
            "would also change `hs`",
        ),
        ("a = [x]\nb = a\na.append(y)\nout = stack(b)", "would also change `b`"),
        (
            "def g(a):\n  a *= 2\n  return a\nh = x + 1\nout = g(h) + h",
            "also change `h`",
        ),
        ("a = [x * 2] * 2\na[0] += y\nout = stack(a)", "it is not a variable"),
        ("out = x * 2\nout[dims[0], ...][y].add_(1)", "cannot assign to"),
        ("out = x\nfor r in y:\n  out = out + rand_like(r)", "draw them all before"),
        ("out = x\nfor r in y:\n  out = out + rand_like(x)", "draw them all before"),
        (
            "h = mode\nfor r in y:\n  h = r if h == 'a' else x\nout = h",
            "`h` is str before a step",
        ),
        (
            "out = x\nfor r in n:\n  out = out * r",
            "must be a range, a list or a tensor",
        ),
    ],
)
def test_invalid_loop_or_write_reports_its_cause(formula, expected_message):
    assert expected_message in "".join(check_template("formula", formula))


def test_equal_tensors_from_two_calls_are_not_aliases():
    formula = "a = zeros_like(x)\nb = zeros_like(x)\na[0] = 1\nout = a + b"
    assert check_template("formula", formula) == []


def draw_loop(generator):
    """Return the body of a function of `x`, which has `n` rows, and of a row `w`."""

    def draw_value(depth=2):
        if not depth:
            return generator.choice(
                ["a", "b", "w", "x[t]", "x[t - 1]", "x[n - 1 - t]", "steps[-1]"]
                + ["out[t].clone()", "out[t - 1].clone()", "x[: t + 1].sum(0)"]
            )
        template = generator.choice(
            ["({} + {})", "({} * {}).sin()", "({} if t % 2 else {})"]
        )
        return template.format(
            draw_value(depth - 1), draw_value(generator.randrange(depth))
        )

    def draw_statement(depth=1):
        templates = [
            *("a = {}", "a, b = b, {}", "total = total + {}", "steps.append({})"),
            *("out[t] = {}", "out[t] += {}", "out[t : t + 2, 1:] = ({})[1:]"),
        ]
        headers = ["if t > 1:", "for _ in range(t % 3):"]
        if depth and generator.random() < 0.3:
            return f"{generator.choice(headers)}\n    {draw_statement(0)}"
        return generator.choice(templates).format(draw_value())

    iterable = generator.choice(
        ["range(n)", "range(1, n)", "reversed(range(n))", "range(0, n, 2)"]
    )
    body = "\n".join(draw_statement() for _ in range(generator.randint(1, 4)))
    return (
        "n, a, b, total, steps, out = len(x), w, w.cos(), 0.25, [w * 2], x.cos()\n"
        f"for t in {iterable}:\n{textwrap.indent(body, '    ')}\n"
        "return out * a + b * total + torch.stack(steps).cumsum(0).sum(0)\n"
    )


@pytest.mark.parametrize(
    "seeds", [(2, 3), pytest.param(range(4, 40), marks=pytest.mark.slow)]
)
def test_drawn_loops_match_eager(tmp_path, seeds):
    bodies = {f"loop_{seed}": draw_loop(random.Random(seed)) for seed in seeds}
    specs = "".join(
        format_op_spec(body, "(Tensor x, Tensor w)", name)
        for name, body in bodies.items()
    )
    package = make_package(tmp_path, f"drawn_loops_{seeds[0]}", specs)
    for name, body in bodies.items():
        scope = {"torch": torch}
        exec(f"def function(x, w):\n{textwrap.indent(body, '    ')}", scope)
        op, function = getattr(package, name), scope["function"]
        for length in (0, 1, 5):
            arguments = make_arguments([(length, 3), (3,)])
            assert_same_function(op, function, arguments, body)
            expected = compute_tangents(function, arguments)
            assert_close(compute_tangents(op, arguments), expected, msg=body)
