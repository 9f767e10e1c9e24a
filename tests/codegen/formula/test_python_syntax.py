"""A formula that is the body of a PyTorch function computes what that function does."""

import functools
import math
import os
import random
import string

import pytest
import torch

from benchmarks.support.packages import make_package
from gradsmith.codegen.formula.lowering.lower_op import lower_op
from tests.codegen.formula.python_functions import CASES, make_arguments
from tests.support.compare import flatten_tensors, make_cotangent, make_sample
from tests.support.spec_templates import check_template, read_catalog
from tests.support.specs import format_op_spec

#: The number of drawn subscripts, and of drawn einsum equations.
DRAW_COUNT = int(os.environ.get("GRADSMITH_SYNTAX_DRAWS", "12"))
#: A build takes about a minute, so the default run does without one.
BACKEND = os.environ.get("GRADSMITH_SYNTAX_BACKEND", "python")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    specs = "".join(case.spec for case in CASES.values())
    return make_package(tmp_path_factory.mktemp("syntax"), "syntax_ops", specs, BACKEND)


def compute_derivatives(function, arguments):
    """Return the outputs, two orders of gradients, and the next random number."""
    inputs = [tensor for tensor in flatten_tensors(arguments) if tensor.requires_grad]
    torch.manual_seed(0)
    results = values = flatten_tensors(function(*arguments))
    for _ in range(2):
        losses = [(y * make_cotangent(y)).sum() for y in values if y.requires_grad]
        loss = sum(losses) + sum(0 * x.sum() for x in inputs)
        values = torch.autograd.grad(loss, inputs, create_graph=True)
        results = [*results, *values]
    return [*results, torch.rand(1)]


def assert_same_function(op, function, arguments, description=""):
    torch.testing.assert_close(
        compute_derivatives(op, arguments),
        compute_derivatives(function, arguments),
        msg=lambda message: f"{description}: {message}",
    )


@pytest.mark.parametrize("name", CASES)
def test_op_matches_its_function(package, name):
    for call in CASES[name].calls:
        op, function = getattr(package, name), CASES[name].function
        assert_same_function(op, function, make_arguments(call), call)


@pytest.mark.parametrize(
    "call",
    [
        [(3,), 3, 0.5, None],
        [(2, 3), 3, 12.0, None],
        [(2, 3), 3, -1e-7, None],
        [(2, 3), 4, 0.5, None],
        [(2, 3), 3, 0.5, "mean"],
        [torch.full((2, 3), 100.0), 3, 0.5, None],
    ],
)
def test_failed_check_raises_the_written_exception(package, call):
    with pytest.raises((AssertionError, IndexError, ValueError)) as expected:
        CASES["check_arguments"].function(*make_arguments(call))
    is_unavailable = BACKEND == "cpp" and expected.type is AssertionError
    with pytest.raises(RuntimeError if is_unavailable else expected.type) as actual:
        package.check_arguments(*make_arguments(call))
    assert str(actual.value) == str(expected.value)


def test_check_of_tensor_values_is_skipped_on_meta_tensors(package):
    result = package.check_arguments(torch.empty(2, 3, device="meta"), 3, 0.5, None)
    assert result.shape == (2, 3)


def test_unmatched_branch_chain_raises(package):
    with pytest.raises((KeyError, RuntimeError), match="`name` is not a key"):
        package.select_by_name(torch.ones(2, 2), "relu")


def test_draw_inside_a_called_op_is_saved(tmp_path):
    specs = format_op_spec(
        "out = x * torch.rand_like(x) * gain",
        "(Tensor x, Tensor gain)",
        "jitter",
        "  non_differentiable: gain\n",
    ) + format_op_spec("out = jitter(x, x) * jitter(x, x)", name="jitter_twice")

    def jitter_twice(x):
        first, second = (x * torch.rand_like(x) * x.detach() for _ in range(2))
        return first * second

    op = make_package(tmp_path, "jitter_ops", specs).jitter_twice
    assert_same_function(op, jitter_twice, make_arguments([(2, 3)]))


_SIZE = 3
_SUBSCRIPTS = (
    *("0", "-1", ":", ":", "1:", "::2", "None", "[2, 0]"),
    *("first", "first", "second", "second"),
)
#: Masks and indices for dimensions of size `_SIZE`. Each selects two elements, or one.
_INDEX_TENSORS = (
    torch.tensor([2, -3]),
    torch.tensor([[1], [1], [0]], dtype=torch.int32),
    torch.tensor(1),
    torch.tensor([True, False, True]),
    torch.arange(9).view(3, 3) % 5 == 2,
)


def sample_subscript(rng):
    subscripts = rng.choices(_SUBSCRIPTS, k=rng.randint(1, 3))
    subscripts.insert(rng.randint(0, len(subscripts)), rng.choice(["first", "[1]"]))
    if rng.random() < 0.5:
        subscripts.insert(rng.randint(0, len(subscripts)), "...")
    return f"x[{', '.join(subscripts)}] ** 2"


def make_drawn_ops(directory, name, args, expressions):
    specs = "".join(
        format_op_spec(f"return {expression}", args, f"f{index}")
        for index, expression in enumerate(expressions)
    )
    package = make_package(directory, name, specs, BACKEND)
    return [getattr(package, f"f{index}") for index in range(len(expressions))]


def test_drawn_subscripts_match_eager(tmp_path):
    rng = random.Random(0)
    expressions = [sample_subscript(rng) for _ in range(DRAW_COUNT)]
    args = "(Tensor x, Tensor first, Tensor second)"
    ops = make_drawn_ops(tmp_path, "subscript_ops", args, expressions)
    compared_count = 0
    for expression, op in zip(expressions * 6, ops * 6, strict=True):
        function = eval(f"lambda x, first, second: {expression}")
        arguments = make_arguments([(_SIZE,) * 5, *rng.choices(_INDEX_TENSORS, k=2)])
        try:
            function(*arguments)
        except IndexError:
            continue
        try:
            assert_same_function(op, function, arguments, expression)
            compared_count += 1
        except NotImplementedError as error:
            assert "0-d tensor index" in str(error)
            assert any(index.ndim == 0 for index in arguments[1:])
    assert compared_count > 4 * DRAW_COUNT


def sample_equation(rng):
    """Return an einsum equation, and the subscripts of each operand."""
    letters = rng.sample(string.ascii_letters, 5)
    terms = [
        rng.choices(letters, k=rng.randint(0, 3)) for _ in range(rng.randint(1, 3))
    ]
    terms += [rng.sample(letters, 3)] * (rng.random() < 0.6)
    used_letters = sorted({letter for term in terms for letter in term})
    output = rng.sample(used_letters, rng.randint(0, len(used_letters)))
    for term in (*terms, output) if rng.random() < 0.5 else ():
        if rng.random() < 0.7:
            term.insert(rng.randint(0, len(term)), "...")
    arrow = f" -> {''.join(output)}" if rng.random() < 0.8 else ""
    return ",".join(map("".join, terms)) + arrow, terms


def sample_operand(rng, term, phase):
    """Return a tensor for the subscripts `term`, with some dimensions that broadcast."""
    sizes = {
        label: (
            [rng.choice([1, size, size]) for size in (3, 2)][rng.randint(0, 2) :]
            if label == "..."
            else [1 if rng.random() < 0.15 else 2 + ord(label) % 3]
        )
        for label in term
    }
    shape = [size for label in term for size in sizes[label]]
    return (
        make_sample(math.prod(shape), phase=phase).detach().view(shape).requires_grad_()
    )


def test_drawn_einsums_match_eager(tmp_path):
    rng = random.Random(0)
    equations = [sample_equation(rng) for _ in range(DRAW_COUNT)]
    expressions = [f"torch.einsum({equation!r}, *xs)" for equation, _ in equations]
    ops = make_drawn_ops(tmp_path, "einsum_ops", "(Tensor[] xs)", expressions)
    for (equation, terms), op in zip(equations * 3, ops * 3, strict=True):
        operands = [sample_operand(rng, term, i + 1) for i, term in enumerate(terms)]
        function = functools.partial(torch.einsum, equation)
        assert_same_function(op, function, [operands], equation)


@pytest.mark.parametrize(
    ("equation", "uses_matmul"),
    [
        ("bdn,bn->bd", False),
        ("bi,bj->bij", False),
        ("bid,bjd->bij", True),
        ("...i,ij", True),
    ],
)
def test_einsum_uses_matmul_only_for_matrix_products(equation, uses_matmul):
    catalog = read_catalog(
        format_op_spec(
            f"return torch.einsum({equation!r}, x, y)", "(Tensor x, Tensor y)"
        )
    )
    names = {op.name for op in lower_op(catalog.ops["f"], catalog).forward.called_ops}
    assert ("matmul" in names, "mul_tensor" in names) == (uses_matmul, not uses_matmul)


@pytest.mark.parametrize(
    ("formula", "expected_message"),
    [
        ("return torch.einsum(mode, x)", "must be a constant string"),
        ("return torch.einsum('i..j', x)", "cannot read the equation"),
        ("return torch.einsum('i->ij', x)", "repeated or unknown subscript"),
        ("return torch.einsum('i,j', x)", "needs 2 tensors"),
        ("def f(a):\n  return f(a)\nreturn f(x)", "calls deep"),
        ("def f(a):\n  return a\nreturn f(x, a=y)", "`a` is given twice"),
        ("return (lambda a, b: a)(x)", "`b` is missing"),
        ("return x, y", "must be Tensor, got Tensor[]"),
        ("return x[..., 0, ...]", "more than one `...`"),
        ("return x[dims]", "a tuple or a list"),
        ("return x * x.item()", "cannot read the values of a tensor"),
        ("return torch.tensor([[1], [1, 2]])", "do not form a tensor"),
        ("return torch.tensor([x, y])", "needs numbers"),
        ("raise OSError('no')", "cannot raise this exception"),
        ("with open(mode):\n  out = x", "context manager"),
        ("if flag:\n  z = x\nreturn z", "assigned in only one branch"),
        ("z = x * y\nz.unsqueeze_(0)\nreturn z", "`unsqueeze_` is not supported"),
        ("z = x * y\nreturn z.mul_(2) if flag else z", "part of a conditional"),
        ("x.mul_(2)\nreturn x", "cannot change its input"),
        ("def f(a):\n  a.mul_(2)\nz = x * y\nf(z)\nreturn z", "also change `z`"),
        ("z = x * y\nwith torch.no_grad():\n  z.mul_(2)\nreturn z", "under `no_grad`"),
        ("for t in xs:\n  return t\nreturn x", "cannot leave a loop"),
        ("return cat([t + torch.rand(1) for t in xs])", "in each iteration"),
    ],
)
def test_unsupported_syntax_reports_its_cause(formula, expected_message):
    (diagnostic,) = check_template("formula", formula)
    assert expected_message in diagnostic
