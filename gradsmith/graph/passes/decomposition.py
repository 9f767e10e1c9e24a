"""The primitive set, and how `primitives=True` lowers everything else to it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.layout import Layout, invert_permutation
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import Operator, aten, get_operator, parse_op_names
from gradsmith.graph.ir.traversal import collect_leaves, find_live_nodes, get_at_path
from gradsmith.graph.tracing.options import BuildOptions
from gradsmith.graph.tracing.session import activate_tracer
from gradsmith.graph.tracing.tape import Tape, find_node_rule
from gradsmith.graph.tracing.trace_cache import TraceCache
from gradsmith.graph.tracing.tracer import Tracer

#: The primitives outside core ATen, by the reason that they have no decomposition.
EXTRA_PRIMITIVES: dict[str, frozenset[str]] = {
    "factorisations and solvers": parse_op_names("""
        _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd
        cholesky_inverse cholesky_solve geqrf linalg_cholesky_ex linalg_eig
        linalg_householder_product linalg_inv_ex linalg_lstsq linalg_lu
        linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_pinv linalg_qr
        linalg_solve_triangular lu_unpack ormqr triangular_solve
        """),
    "complex numbers and Fourier transforms": parse_op_names(
        "_conj _fft_c2c _neg_view complex view_as_complex view_as_real"
    ),
    "special functions": parse_op_names("""
        digamma erfc erfinv i0 igamma igammac lgamma polygamma special_erfcx special_i0e
        special_i1 special_i1e special_ndtri special_zeta frexp nextafter
        special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
        special_modified_bessel_k0 special_modified_bessel_k1
        """),
    "scans and searches": parse_op_names("""
        cummax cummin cumprod logcumsumexp searchsorted repeat_interleave histc bincount
        _unique2 unique_consecutive unique_dim
        """),
    "selections that break ties in their own way": parse_op_names(
        "kthvalue median mode nanmedian sort"
    ),
    "random draws": parse_op_names("""
        _dirichlet_grad _sample_dirichlet _standard_gamma binomial _standard_gamma_grad
        rand_like randn_like normal normal_functional
        exponential multinomial poisson randint random uniform _philox_key_fold_in
        _philox_key_split _philox_normal _philox_randint _philox_uniform
        """),
    "checks": parse_op_names(
        "_assert_async _assert_scalar _functional_assert_async _linalg_check_errors"
    ),
}
_EXTRA_PRIMITIVE_NAMES = frozenset(
    name for names in EXTRA_PRIMITIVES.values() for name in names
)

#: The nodes that replace a node, and the replacement of each of its outputs.
LoweredNode = tuple[list[Node], list[Value | None]]


def is_primitive(target: Any) -> bool:
    """Return whether an FX node's `target` may appear in a graph built with `primitives=True`."""
    return _is_primitive(get_operator(target))


def _is_primitive(op: Operator) -> bool:
    if op.is_python:  # arithmetic on sizes, and `getitem`
        return True
    if not op.is_aten or "backward" in op.name:
        return op.name.startswith("gradsmith_random::")
    return op.is_core or op.short_name in _EXTRA_PRIMITIVE_NAMES


class Lowering:
    """Decomposes nodes into primitives after differentiation, so gradients are unaffected."""

    def __init__(self, tape: Tape, options: BuildOptions) -> None:
        self._tape, self._options = tape, options
        self._trace_cache = TraceCache()

    def lower(self, node: Node) -> LoweredNode | None:
        """Return the decomposition of `node`, or None to keep it.

        Raise UnsupportedError if there is none for an ATen op, or for any op with
        `strict`.
        """
        if node.op.bodies:
            raise UnsupportedError(
                f"{node.provenance}: {node.op.short_name} cannot be lowered to primitives, "
                "which have no control flow."
            )
        if self._should_keep(node.op):
            return None
        tracer = Tracer(self._tape.fork(keeps_history=False))
        tracer.tape.provenance = node.provenance
        with (
            activate_tracer(tracer, autocast=False),
            tracer.tape.assume_generic_sizes(),
        ):
            lowered = self._lower(tracer, node, ())
        if lowered is None and (node.op.is_aten or self._options.strict):
            raise UnsupportedError(
                f"{node.provenance}: {node.op.name} cannot be lowered to primitives. Give it "
                "a `composite` in a spec, or put it on the Controller's skip list."
            )
        return lowered

    def _should_keep(self, op: Operator) -> bool:
        return _is_primitive(op) or self._options.should_keep_kernel(op.name)

    def _lower(
        self, tracer: Tracer, node: Node, ancestors: tuple[Operator, ...]
    ) -> LoweredNode | None:
        op, steps = node.op, tracer.tape.steps
        if ancestors.count(op) > 1:
            return None
        for key, function, args in _iterate_decompositions(node):
            start = len(steps)
            try:
                result = self._trace_cache.trace_call(tracer, (op, key), function, args)
            except NotImplementedError:
                continue
            if result is NotImplemented:
                continue
            outputs = [
                _match_output(tracer.tape, get_at_path(result, output.path), output)
                for output in node.outputs
            ]
            nodes = find_live_nodes(steps[start:], collect_leaves(Value, outputs))
            if (
                lowered := self._lower_all(tracer, nodes, outputs, (*ancestors, op))
            ) is not None:
                return lowered
        return None

    def _lower_all(
        self,
        tracer: Tracer,
        nodes: list[Node],
        outputs: list[Any],
        ancestors: tuple[Operator, ...],
    ) -> LoweredNode | None:
        for node in nodes:
            if (
                not self._should_keep(node.op)
                and self._lower(tracer, node, ancestors) is None
            ):
                return None
        return nodes, outputs


def _match_output(tape: Tape, new: Any, old: Value) -> Value | None:
    """Return `new` cast to the dtype of `old`, or None if their shapes differ."""
    if not isinstance(new, Value) or old.layout is None:
        return cast(Value | None, new)
    actual, expected = new.layout, old.layout
    # Each call creates a new symbol for a data-dependent size.
    has_fresh_symbols = old.node is not None and old.node.op.reads_values
    if len(actual.shape) != len(expected.shape) or (
        not has_fresh_symbols and actual.shape != expected.shape
    ):
        return None
    if actual.dtype != expected.dtype:
        return cast(Value, tape.call(aten._to_copy.default, new, dtype=expected.dtype))
    return new


def _iterate_decompositions(
    node: Node,
) -> Iterator[tuple[str, Callable[..., Any], Any]]:
    """Yield `(cache key, function, args)` for each decomposition, in order of preference."""
    op = node.op
    arguments = op.bind(node.args, node.kwargs)
    if op.name in _CUSTOM_DECOMPOSITIONS:
        yield "own", _CUSTOM_DECOMPOSITIONS[op.name], arguments
    if (rule := find_node_rule(node)) is not None and rule.composite is not None:
        yield "spec", rule.composite, arguments
    if (decomposition := internals.dispatch.get_decomposition(op.target)) is not None:
        call = partial(_call_with_keywords, decomposition, list(node.kwargs))
        yield " ".join(node.kwargs), call, (list(node.args), list(node.kwargs.values()))


def _call_with_keywords(function: Any, names: list[str], args: Any, values: Any) -> Any:
    return function(*args, **dict(zip(names, values, strict=True)))


def _decompose_bernoulli(reference: Tensor, p: float, generator: None) -> Any:
    """Use the core op that generates the same random numbers on the given device."""
    if reference.is_cuda:
        dtype = torch.promote_types(reference.dtype, torch.float32)
        return (
            aten.rand.default(reference.shape, dtype=dtype, device=reference.device) < p
        )
    if not 0 < p < 1:
        return NotImplemented
    ones = aten.full_like.default(reference, 1, dtype=torch.float32)
    return aten.native_dropout.default(ones, 1 - p, True)[1]


def _decompose_empty_like(
    x: Tensor, dtype: Any, layout: Any, device: Any, _: Any, order: Any
) -> Any:
    return aten.full_like.default(x, 0, dtype=dtype, device=device, memory_format=order)


def _decompose_randint_like(
    x: Tensor, low: int, high: int, dtype: Any, *rest: Any
) -> Any:
    """Generate the samples in the memory order of the result, as the kernel does."""
    reference = torch.empty_like(x, dtype=dtype, device=rest[1], memory_format=rest[-1])
    order = Layout.from_tensor(reference).get_dim_order()
    shape = [reference.shape[dim] for dim in order]
    samples = aten.randint.low(
        low, high, shape, dtype=reference.dtype, device=reference.device
    )
    return samples.permute(invert_permutation(order))


def _decompose_fake_quantize(
    x: Tensor, scale: Any, zero_point: Any, low: int, high: int
) -> Any:
    """The kernels multiply by the reciprocal of `scale`, which they hold in float32."""
    if not isinstance(scale, Tensor):
        scale = aten.full.default([], scale, dtype=torch.float32, device=x.device)
    level = (x * scale.reciprocal()).round() + zero_point
    output = (level.clamp(low, high) - zero_point) * scale
    return output, (level >= low) & (level <= high)


def _decompose_fake_quantize_per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int
) -> Any:
    if zero_point.is_floating_point():
        return NotImplemented
    shape = [-1 if dim == axis % x.ndim else 1 for dim in range(x.ndim)]
    return _decompose_fake_quantize(
        x, scale.view(shape), zero_point.view(shape), low, high
    )


_CUSTOM_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten::fake_quantize_per_tensor_affine_cachemask": _decompose_fake_quantize,
    "aten::fake_quantize_per_channel_affine_cachemask": _decompose_fake_quantize_per_channel,
    "aten::detach": lambda x: x,
    "aten::bernoulli.p": _decompose_bernoulli,
    "aten::empty_like": _decompose_empty_like,
    "aten::randint_like": lambda x, *rest: _decompose_randint_like(x, 0, *rest),
    "aten::randint_like.low_dtype": _decompose_randint_like,
    "aten::max": lambda x: aten.amax.default(x, []),
    "aten::min": lambda x: aten.amin.default(x, []),
    "aten::t": lambda x: aten.permute.default(x, list(range(x.ndim))[::-1]),
    "aten::_unsafe_view": aten.view.default,
}
