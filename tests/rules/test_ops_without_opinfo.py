"""Rules that no OpInfo sample exercises."""

import pytest
import torch
from torch import distributions
from torch.func import _random as prng

import gradsmith
from tests.rules.samples import compute_derivatives, matches_finite_differences
from tests.support.compare import assert_matches_eager

aten = torch.ops.aten
GROUP_OFFSETS = torch.tensor([4, 4, 12], dtype=torch.int32)
SCALES, ZERO_POINTS = torch.tensor([0.1, 0.2, 0.3]), torch.zeros(3, dtype=torch.int32)


def make_random_scaling(method, *args):
    return lambda x: x * getattr(x.clone(), method)(*args)


PROGRAMS = {
    "slice_copy": lambda x: torch.slice_copy(x, 1, 1, None, 2),
    "select_copy": lambda x: torch.select_copy(x, 1, -1),
    "split_copy": lambda x: torch.split_copy(x, 3, 1),
    "_reshape_copy": lambda x: aten._reshape_copy(x, [2, 6]),
    "_lazy_clone": lambda x: torch._lazy_clone(x),
    "norm": lambda x: aten.norm.ScalarOpt_dim(x, 3, [1]) + aten.norm.Scalar(x),
    "complex copies": lambda x: torch.view_as_real_copy(
        torch.view_as_complex(x.view(3, 2, 2)).conj_physical()
    ),
    "polar": lambda x: (torch.polar(x.abs(), x) * (1 + 2j)).angle(),
    "spectrum": lambda x: torch.fft.rfft(x).abs() ** 2,
    "write through a diagonal": lambda x: (y := x * 2, y.diagonal(1).sin_())[0],
    "write through an unfolded view": lambda x: (y := x * 2, y.unfold(1, 2, 2).sin_())[
        0
    ],
    "normal distribution": lambda x: distributions.Normal(x, x.exp()).log_prob(x * x),
    "categorical distribution": lambda x: distributions.Categorical(logits=x).entropy(),
    "normal rsample": lambda x: distributions.Normal(x, x.exp()).rsample(),
    "multivariate normal": lambda x: distributions.MultivariateNormal(
        x[0], x[1].exp().diag()
    ).log_prob(x[2]),
    "no dimensions": lambda x: x.sum().index_fill(0, ZERO_POINTS[:1].long(), x[0, 0]),
    "zero_": lambda x: x + x.clone().zero_(),
}
WITHOUT_PRIMITIVES = {
    "quantize": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7),
    "quantize channels": lambda x: torch.fake_quantize_per_channel_affine(
        x, SCALES, ZERO_POINTS, 0, -8, 7
    ),
    "uniform_": make_random_scaling("uniform_", 1, 2),
    "normal_": make_random_scaling("normal_"),
    "exponential_": make_random_scaling("exponential_"),
    "random_": make_random_scaling("random_", 1, 9),
    "gamma": lambda x: torch._standard_gamma(x.exp()),
}


def make_input(*shape, dtype=torch.float32):
    values = torch.arange(torch.Size(shape).numel(), dtype=dtype) * 1.37 + 0.6
    return (1.5 * values.sin()).view(shape).clone().requires_grad_()


@pytest.mark.parametrize("primitives", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_eager(name, primitives):
    inputs = (make_input(3, 4),)
    assert_matches_eager(PROGRAMS[name], inputs, strict=True, primitives=primitives)


@pytest.mark.parametrize("name", WITHOUT_PRIMITIVES)
def test_kernel_matches_eager(name):
    assert_matches_eager(WITHOUT_PRIMITIVES[name], (make_input(3, 4),), strict=True)


@pytest.mark.parametrize("primitives", [False, True])
@pytest.mark.parametrize(
    "left, right",
    [((12, 8), (3, 8, 16)), ((3, 8, 16), (16, 12)), ((8, 12), (12, 16))],
)
def test_grouped_product_matches_eager(left, right, primitives):
    def multiply_groups(x, y):
        return torch._grouped_mm(x, y, GROUP_OFFSETS)

    inputs = make_input(*left), make_input(*right)
    assert_matches_eager(multiply_groups, inputs, strict=True, primitives=primitives)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.view_as_real(torch.linalg.eig(x).eigenvectors),
        lambda x: torch.remainder(2.3, x),
        lambda x: x.scatter(0, torch.tensor([[0, 0, 1]]), 2.0, reduce="multiply"),
    ],
    ids=[
        "the phase of eigenvectors",
        "remainder of a scalar",
        "scatter that multiplies",
    ],
)
def test_gradient_unsupported_by_eager_matches_finite_differences(function):
    rotation = torch.tensor([[0, -3, 0], [3, 0, 0], [0, 0, 1]])
    inputs = [
        (make_input(3, 3, dtype=torch.float64) + rotation).detach().requires_grad_()
    ]
    module = gradsmith.build_backward(
        lambda x: [function(x)], inputs, strict=True
    ).module()
    assert matches_finite_differences(
        module, inputs, compute_derivatives(module, inputs, 1)
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: distributions.Normal(0, x, validate_args=True).entropy(),
        lambda x: torch.nn.functional.gaussian_nll_loss(x, x, x),
    ],
)
def test_graphs_preserve_argument_validation(function):
    valid = torch.ones(2, requires_grad=True)
    module = gradsmith.build_backward(function, valid).module()
    assert module(valid).isfinite().all()
    with pytest.raises(RuntimeError, match="failed a check"):
        module(-valid)


def test_as_strided_guards_input_storage_offset():
    def read_storage_start(x):
        return x.as_strided([2], [1], 0) * 2

    base = make_input(8)
    graphs = gradsmith.build_backward(read_storage_start, base[:4])
    with pytest.raises(gradsmith.errors.GuardError, match="offset 4"):
        graphs.module(rebuild=False)(base[4:])
    assert torch.equal(graphs.module()(base[4:]), read_storage_start(base[4:]))


STATELESS_RANDOM_PROGRAMS = {
    "tensor bounds": lambda x, key: prng.uniform(key, (2, 3, 4), low=x, high=x[0] + 4),
    "one tensor bound": lambda x, key: prng.uniform(key, (3, 4), low=x, high=3.0),
    "split key": lambda x, key: x * prng.uniform(prng.split(key)[1], (3, 4)),
    "folded key": lambda x, key: x * prng.normal(prng.fold_in(key, 2), (4,)),
    "integers": lambda x, key: x * prng.randint(key, (3, 4), low=1, high=5),
}


@pytest.mark.parametrize("primitives", [False, True])
@pytest.mark.parametrize("name", STATELESS_RANDOM_PROGRAMS)
def test_stateless_random_op_matches_eager(name, primitives):
    inputs = make_input(3, 4), prng.key(3)
    assert_matches_eager(
        STATELESS_RANDOM_PROGRAMS[name], inputs, strict=True, primitives=primitives
    )
