"""Compares the graphs of one OpInfo sample with eager mode and finite differences."""

import math

import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import gradsmith
from gradsmith.graph.passes.decomposition import is_primitive
from tests.support.compare import flatten_tensors, make_cotangent

SEED = 42
EAGER_WRONG = "eager differs, and finite differences agree with the graphs"
EAGER_RAISES = "eager raises, and finite differences agree with the graphs"
EAGER_NAN = "eager has NaNs where the graphs have numbers, and the rest matches"


class MismatchError(Exception):
    """The graphs ran, but their result differs from the expected value."""


class SampleProgram:
    """An op applied to one OpInfo sample, as a function of the sample's tensors."""

    def __init__(self, op, sample):
        self.op, self.sample = op, sample
        self.leaves, self.tree = pytree.tree_flatten(
            (sample.input, sample.args, sample.kwargs), is_leaf=_is_size
        )
        self.tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]

    def __str__(self):
        return self.sample.summary()

    def make_function(self):
        op, process_output = self.op.get_op(), self.sample.output_process_fn_grad
        tree, is_tensor = self.tree, [torch.is_tensor(x) for x in self.leaves]
        constants = [None if torch.is_tensor(x) else x for x in self.leaves]

        def call(*tensors):
            arguments = iter(tensors)
            pairs = zip(constants, is_tensor, strict=True)
            leaves = [next(arguments) if flag else constant for constant, flag in pairs]
            first, args, kwargs = pytree.tree_unflatten(leaves, tree)
            return flatten_tensors(process_output(op(first, *args, **kwargs)))

        return call

    def check(self, order=1, **options):
        """Compare derivatives up to `order`. `options` go to `build_backward`.

        Return None if the graphs match eager mode, and one of the `EAGER_*` reasons if
        eager mode is not a valid oracle. Raise `MismatchError` for a wrong value.
        """
        function = self.make_function()
        inputs = [_copy_as_leaf(tensor) for tensor in self.tensors]
        graphs = gradsmith.build_backward(function, inputs, **options)
        if options.get("primitives"):
            for node in (*graphs.forward.graph.nodes, *graphs.backward.graph.nodes):
                assert node.op != "call_function" or is_primitive(node.target), node
        module = graphs.module()
        actual = compute_derivatives(module, inputs, order)
        try:
            return _compare_orders(actual, compute_derivatives(function, inputs, order))
        except (MismatchError, RuntimeError) as eager_error:
            (outputs,) = compute_derivatives(function, inputs, 0)
            _compare_orders(actual[:1], [outputs])
            # Skip finite differences for a first order that matches eager mode: it may be
            # a surrogate gradient.
            first_order_matches = order > 1 and _is_close(
                actual[:2], compute_derivatives(function, inputs, 1)
            )
            results = [outputs, *actual[1:]]
            if not matches_finite_differences(
                module, inputs, results, start=1 + first_order_matches
            ):
                if isinstance(eager_error, MismatchError):
                    raise
                raise MismatchError("finite differences disagree") from eager_error
            return (
                EAGER_WRONG if isinstance(eager_error, MismatchError) else EAGER_RAISES
            )


def compute_derivatives(function, inputs, order, perturb=lambda tensor: tensor):
    """Return a list of the outputs, followed by the gradients of each order up to `order`.

    Order n differentiates a weighted sum of order n - 1 with respect to the inputs and
    the weights of the lower orders. `perturb` is applied to each of those tensors.
    """
    inputs = [_copy_as_leaf(tensor) for tensor in inputs]
    wrt = [perturb(x) for x in inputs if x.requires_grad]
    torch.manual_seed(SEED)
    results = [function(*inputs)]
    for current_order in range(1, order + 1):
        weights = [
            _make_cotangent(value).requires_grad_()
            for value in _select_floating(results[-1])
        ]
        pairs = zip(_select_floating(results[-1]), map(perturb, weights), strict=True)
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        grads = [None] * len(wrt)
        if pairs and wrt:
            values, cotangents = zip(*pairs, strict=True)
            grads = torch.autograd.grad(
                values,
                wrt,
                cotangents,
                allow_unused=True,
                create_graph=current_order < order,
            )
        pairs = zip(grads, wrt, strict=True)
        results.append(
            [torch.zeros_like(x) if grad is None else grad for grad, x in pairs]
        )
        wrt = wrt + weights
    return results


def matches_finite_differences(function, inputs, results, step=1e-6, start=1):
    """Whether each order in `results`, from `start`, is the derivative of the previous one.

    It compares with a central difference of size `step` in a seeded random direction.
    """
    for order in range(start, len(results)):
        totals = []
        for distance in (step, -step):
            directions, generator = [], torch.Generator().manual_seed(order)

            def perturb(
                x, distance=distance, directions=directions, generator=generator
            ):
                direction = torch.randn(x.shape, dtype=x.dtype, generator=generator)
                directions.append(direction.to(x.device))
                x.detach().add_(directions[-1], alpha=distance)
                return x

            values = _select_floating(
                compute_derivatives(function, inputs, order - 1, perturb)[-1]
            )
            if order == 1:  # The eager outputs determine which are differentiable.
                pairs = zip(values, _select_floating(results[0]), strict=True)
                values = [value for value, output in pairs if output.requires_grad]
            totals.append(_compute_inner_product(values, map(_make_cotangent, values)))
        numerical = (totals[0] - totals[1]) / (2 * step)
        analytical = _compute_inner_product(results[order], directions)
        if not math.isclose(analytical, numerical, rel_tol=1e-5, abs_tol=1e-6):
            return False
    return True


def _is_close(actual, expected):
    try:
        _compare_orders(actual, expected)
    except MismatchError:
        return False
    return True


def _compute_inner_product(first, second):
    pairs = zip(first, second, strict=True)
    return sum((a.detach().conj() * b).sum().real.item() for a, b in pairs)


def _compare_orders(actual, expected):
    """Raise `MismatchError` unless `actual` is close to `expected` at every order.

    Gradient elements that are NaN in `expected` are ignored. Return `EAGER_NAN` if
    `actual` has a number in one of them, and otherwise None.
    """
    reason = None
    for order, (actual_values, expected_values) in enumerate(
        zip(actual, expected, strict=True)
    ):
        pairs = list(zip(actual_values, expected_values, strict=True))
        if order and any((b.isnan() & ~a.isnan()).any() for a, b in pairs):
            expected_values = [torch.where(b.isnan(), a, b) for a, b in pairs]
            reason = EAGER_NAN
        try:
            assert_close(actual_values, expected_values, equal_nan=True)
        except AssertionError as error:
            label = f"order {order}" if order else "outputs"
            raise MismatchError(f"{label}: {error}") from error
    return reason


def _select_floating(values):
    return [x for x in values if x.is_floating_point() or x.is_complex()]


def _make_cotangent(value):
    weights = make_cotangent(value)
    return weights * (weights + 1j) if value.is_complex() else weights


def _copy_as_leaf(tensor):
    """Return a leaf copy of `tensor` with the same strides and offset, in new storage."""
    if tensor.layout != torch.strided:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    resolved = tensor.resolve_conj().resolve_neg()
    storage = resolved.untyped_storage().clone()
    geometry = resolved.storage_offset(), resolved.shape, resolved.stride()
    copy = tensor.new_empty(0).set_(storage, *geometry)
    return copy.requires_grad_(tensor.requires_grad)


def _is_size(item):
    return isinstance(item, torch.Size)
