"""Small programs and modules give the same outputs and gradients traced as in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradsmith import build_backward
from gradsmith.errors import UnsupportedError
from gradsmith.graph import is_primitive
from gradsmith.graph.passes.decomposition import _CUSTOM_DECOMPOSITIONS
from tests.support.compare import assert_matches_eager, make_sample

PROGRAMS = []


def register_program(function):
    PROGRAMS.append(function)
    return function


@register_program
def write_through_nested_views(x, y):
    z = x * 2
    z.t()[1:, 0].mul_(y[0, 1:])
    z.view(-1)[5] = y[1, 1]
    return z * x


@register_program
def read_sibling_view_after_write(x, y):
    z = x.clone()
    row, column = z[0], z[:, 1]
    row.add_(y[1])
    return column.exp()


@register_program
def write_through_diagonal_and_permute(x, y):
    z = (x @ y.t()).unsqueeze(0).permute(2, 0, 1)
    z.squeeze(1).diagonal().zero_()
    return z.sin()


@register_program
def write_through_as_strided(x, y):
    z = x + y
    z.as_strided((2, 2), (4, 2), 1).mul_(3)
    return z * z


@register_program
def fill_preallocated_tensor(x, y):
    out = torch.zeros(3, 8, dtype=x.dtype)
    out[:, :4] = x
    out[1:, 4:] += y[1:].tanh()
    out[torch.tensor([0, 2]), torch.tensor([7, 7])] = y[0, :2]
    return out


@register_program
def write_under_no_grad(x, y):
    z = x * y
    with torch.no_grad():
        z.clamp_(-0.5, 0.5)
    return z * z


@register_program
def write_through_detach_and_data(x, y):
    z, w = x + 1, y + 1
    z.detach().mul_(2)
    w.data = w.data.sign()
    return z * w


@register_program
def apply_straight_through_estimator(x, y):
    return (x.round() - x).detach() + x * y


@register_program
def change_layout_in_place(x, y):
    z = x * y
    z.t_().unsqueeze_(0)
    return z.reshape(2, 6).cos()


@register_program
def write_to_out_argument(x, y):
    scale = torch.empty(0, dtype=x.dtype)
    torch.add(x.detach(), 1, out=scale)
    return scale * y


@register_program
def add_other_dtype_in_place(x, y):
    z = x.float()
    z += y
    return z.double()


@register_program
def call_item_on_constants(x, y):
    weights = torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=x.dtype)
    return x * weights / weights.sum().item() + torch.arange(4).tolist()[2], weights


@register_program
def return_nested_outputs(x, y):
    return {"a": [x * y, None, 3], "b": (y.sum(), x > 0), "same": x}


@register_program
def return_duplicate_outputs(x, y):
    z = x * y
    return z, z, z[0], z.detach()


@register_program
def ignore_second_input(x, y):
    return x.exp()


@register_program
def apply_dropout_to_transpose(x, y):
    torch.rand(3)
    return F.dropout(x.t() * 2, 0.4) + F.dropout(y, 0.6).t() * torch.rand(3)


@register_program
def apply_checkpoint(x, y):
    z = checkpoint(lambda a: (a * y).sin(), x, use_reentrant=False)
    return checkpoint(torch.tanh, z, use_reentrant=True)


@register_program
def apply_vmap(x, y):
    return torch.vmap(torch.dot)(x, y)


@register_program
def compute_inner_gradient(x, y):
    (gradient,) = torch.autograd.grad((x * y).tanh().sum(), x, create_graph=True)
    return gradient * gradient


@register_program
def compute_inner_gradient_of_new_leaf(x, y):
    point = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad((point * y).sin().sum(), point)
    return gradient * x


@register_program
def index_by_boolean_mask(x, y):
    selected = x[y > 0]
    return selected.exp().mean() + (selected * selected).sum(), x[y[:, 0] > 0] * y[0]


@register_program
def index_by_nonzero(x, y):
    rows, columns = (y > 0).nonzero(as_tuple=True)
    return (x[rows, columns] * y[rows, columns]).sum()


@register_program
def use_item_as_size(x, y):
    count = (y > 0).sum().item()
    return x.sum() * x.new_ones(count), x * count


@register_program
def index_by_scalar_tensor(x, y):
    z = x * 2
    z[y[:, 0].argmax()].mul_(y[0])
    return z[:, y[0].argmin()], z


@register_program
def conjugate_after_write_to_real(x, y):
    z = torch.complex(x, y)
    z.real.mul_(2)
    return z.conj().imag * z.real


@register_program
def compute_loss_on_masked_tensors(x, y):
    return F.smooth_l1_loss(x[y > 0], (x * y)[y > 0], reduction="sum")


@register_program
def build_tensor_from_tensors(x, y):
    return (
        torch.tensor([[x.data.mean(), 0.1], [y.data.std(), 2]], dtype=x.dtype) * x[0, 0]
    )


@register_program
def validate_with_compound_conditions(x, y):
    if not ((x < 9).all() and x.ndim == 2):
        raise ValueError("too large")
    if x.isnan().any() or y.max() > 9:
        raise ValueError("out of range")
    return x * y


@register_program
def sample_random_integers(x, y):
    return x.t() * torch.empty_like(x.t()).random_(2, 9) + torch.randint_like(y.t(), 4)


@register_program
def count_node_degrees(x, y):
    target_nodes = y.argmax(0)
    return (
        x
        * torch.bincount(target_nodes, minlength=3)[target_nodes]
        * target_nodes.unique().sum()
    )


@register_program
def run_in_profiler_range(x, y):
    with torch.profiler.record_function("product"):
        return x * y


@register_program
def run_under_autocast(x, y):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return F.linear(x.float(), y.float()).relu()


@pytest.mark.parametrize("primitives", [False, True])
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_program_matches_eager(function, primitives):
    inputs = make_sample(3, 4), make_sample(3, 4, phase=2)
    graphs = assert_matches_eager(function, inputs, primitives=primitives)
    graphs.joint.graph.lint()
    if primitives:
        calls = [
            node for node in graphs.joint.graph.nodes if node.op == "call_function"
        ]
        assert all(is_primitive(node.target) for node in calls)


class TiedLinears(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.frozen, self.unused = (
            nn.Linear(4, 4) for _ in range(4)
        )
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.scale = torch.full((4,), 0.5, dtype=torch.float64)

    def forward(self, x):
        return self.second(self.frozen(self.first(x)).tanh()) * self.scale


class MovingAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("assigned", torch.ones(4))
        self.register_buffer("written", torch.full((4,), 2.0))

    def forward(self, x):
        y = x * self.assigned * self.written.clone()
        self.assigned = 0.9 * self.assigned + 0.1 * x.detach().mean(0)
        self.written.mul_(3)
        return y


def apply_twice(module):
    return nn.Sequential(module, nn.Tanh(), module)


MODULES = {
    "tied": TiedLinears,
    "averaging": MovingAverage,
    "batch_norm_twice": lambda: apply_twice(nn.BatchNorm1d(4)),
    "batch_norm_eval": lambda: nn.BatchNorm1d(4).eval(),
    "instance_norm": lambda: nn.InstanceNorm1d(
        3, affine=True, track_running_stats=True
    ),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)),
    "hooked_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 2)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
    "lstm": lambda: nn.LSTM(4, 3),
    "gru": lambda: nn.GRU(4, 3, bidirectional=True),
    "encoder_layer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "rrelu": nn.RReLU,
}


@pytest.mark.parametrize("name", MODULES)
def test_module_matches_eager(name):
    torch.manual_seed(0)
    assert_matches_eager(MODULES[name]().double(), (make_sample(3, 4),))


@pytest.mark.parametrize("bias", [True, False])
def test_float32_lstm_needs_no_fallback(bias):
    model = nn.LSTM(4, 3, num_layers=2, bias=bias, bidirectional=True)
    assert_matches_eager(
        model, (make_sample(3, 2, 4, dtype=torch.float32),), strict=True
    )


@pytest.mark.parametrize(
    "x",
    [make_sample(4, 3).t(), make_sample(4).expand(3, 4), make_sample(5, 9)[1:4, 1::2]],
)
def test_non_contiguous_input_matches_eager(x):
    x = x.detach().requires_grad_()
    assert_matches_eager(lambda x: x.reshape(-1).sin() * x.t().reshape(-1), (x,))


def test_mutated_input_matches_eager():
    def increment_counter(x, counter):
        y = x * counter.clone()
        counter[1:].add_(1)
        return y * counter

    assert_matches_eager(
        increment_counter, (make_sample(3), torch.ones(3, dtype=torch.float64))
    )


@pytest.mark.parametrize("is_forked", [True, False])
def test_manual_seed_is_recorded(is_forked):
    def apply_dropouts(x):
        before = F.dropout(x, 0.5)
        with torch.random.fork_rng(enabled=is_forked):
            early = F.dropout(x, 0.5)
            torch.manual_seed(7)
            seeded = F.dropout(x, 0.5)
        return before, early, seeded, F.dropout(x, 0.5)

    graphs = assert_matches_eager(
        apply_dropouts, (make_sample(40),), strict=True, primitives=is_forked
    )
    assert "gradsmith_random.seed" in graphs.forward.code


def test_equality_of_data_dependent_sizes_is_checked():
    x = make_sample(3, 4)
    module = build_backward(lambda x, y: F.l1_loss(x[x > 0], y[y > 0]), (x, x)).module()
    with pytest.raises(RuntimeError, match="The graph assumes"):
        module(x, x - x.flatten().topk(2).values[1])  # one element would broadcast


@pytest.mark.parametrize("high", [9, None])
def test_random_from_overload_prints_as_valid_python(high):
    graphs = build_backward(
        lambda x: x * x.detach().clone().random_(2, high), make_sample(3)
    )
    assert graphs.forward(torch.ones(3).double())[0].min() >= 2


def test_decomposition_without_a_used_result_raises(monkeypatch):
    op = torch.ops.aten.log_sigmoid_forward.default
    monkeypatch.setitem(
        _CUSTOM_DECOMPOSITIONS, op.name(), lambda x: (x.sigmoid().log(), None)
    )
    with pytest.raises(UnsupportedError, match=r"result \[1\] of aten::log_sigmoid"):
        build_backward(op, make_sample(3), primitives=True)


def test_module_created_in_forward_has_path_of_caller():
    class Block(nn.Module):
        def forward(self, x):
            return nn.Tanh()(x)

    graph = build_backward(nn.Sequential(Block()), make_sample(3)).forward.graph
    assert {node.meta["gradsmith"].module for node in graph.nodes} == {"", "0"}
