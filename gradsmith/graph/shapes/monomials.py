"""Infers symbolic layouts with the static rules, by substituting a prime for each symbol.

Most operators only copy, multiply and divide sizes. If such a call is valid for
distinct primes it is valid for all sizes, so it needs no guard, and factorizing the
result recovers the symbols. That is much faster than a symbolic fake tensor.
"""

from collections.abc import Sequence
from typing import Any

import sympy

from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.operators import Operator, parse_op_names
from gradsmith.graph.ir.traversal import map_leaves
from gradsmith.graph.shapes import inference
from gradsmith.graph.shapes import rules as shape_rules

_MULTIPLICATIVE_OPS = shape_rules.ELEMENTWISE | parse_op_names("""
    _log_softmax _log_softmax_backward_data _safe_softmax
    _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward _softmax _softmax_backward_data
    _to_copy _unsafe_view addmm alias bernoulli bmm clone detach embedding
    embedding_dense_backward empty_like expand full_like index mean mm
    native_layer_norm native_layer_norm_backward nll_loss_backward nll_loss_forward
    ones_like permute pow slice_backward squeeze sum t transpose unsqueeze view zeros_like
    """)


class _NotMonomialError(Exception):
    """A size cannot be encoded unambiguously as a product of primes."""


class Monomials:
    """Encodes products of size symbols as integers, and decodes them."""

    def __init__(self) -> None:
        self._primes: dict[Any, int] = {}
        self._sizes: dict[int, Any] = {}
        self._decoded: dict[int, Any] = {}

    def add(self, symbol: Any, size: Any) -> None:
        """Assign a prime to `symbol`, whose SymInt is `size` and is at least 2."""
        prime = self._primes[symbol] = sympy.nextprime(max(self._sizes, default=1000))
        self._sizes[prime] = size

    def infer(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result layouts, or None if the call requires symbolic inference."""
        if not op.is_aten or op.short_name not in _MULTIPLICATIVE_OPS:
            return None
        try:
            args, kwargs = map_leaves((Value, int), self._encode, (args, kwargs))
            result = inference.infer_by_rule(op, args, kwargs)
        except (_NotMonomialError, RuntimeError, IndexError):
            return None
        return map_leaves(
            Layout,
            lambda layout: Layout(*map_leaves(int, self._decode, layout)),
            result,
        )

    def _encode(self, item: Any) -> Any:
        if isinstance(item, int):
            if item and any(item % prime == 0 for prime in self._sizes):
                raise _NotMonomialError
            return item
        if isinstance(item, Value):
            if item.layout is None:
                return self._encode(item.number)
            shape, stride, dtype, device, offset = item.layout
            sizes = [tuple(map(self._encode, dims)) for dims in (shape, stride)]
            return Value(
                Layout(sizes[0], sizes[1], dtype, device, self._encode(offset))
            )
        encoded = 1
        for base, power in item.node.expr.as_powers_dict().items():
            if (
                not (base.is_Integer or base in self._primes)
                or not power.is_Integer
                or power < 0
            ):
                raise _NotMonomialError
            encoded *= (self._primes.get(base) or self._encode(int(base))) ** int(power)
        if encoded >> 60:
            raise _NotMonomialError
        return encoded

    def _decode(self, encoded: int) -> Any:
        if encoded not in self._decoded:
            cofactor, size = encoded, 1
            for prime, symbol in self._sizes.items():
                while cofactor and cofactor % prime == 0:
                    cofactor, size = cofactor // prime, size * symbol
            self._decoded[encoded] = size * cofactor
        return self._decoded[encoded]
