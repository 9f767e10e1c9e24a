"""Derives from an op's formulas the dimensions along which it can run on shards.

As in NumPy's generalized ufuncs, each tensor has a number of trailing core dimensions,
and the dimensions before them are batch dimensions, which broadcast. The op is shardable
if every node treats the batch dimensions elementwise, and nothing reads their sizes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.function import INPUT, OUTPUT, Body, LoweredOp
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind

#: Their operands and their result have the same core rank.
_ALIGNED_KINDS = frozenset(
    (
        *(OpKind.IF, OpKind.SOME, OpKind.UNWRAP, OpKind.IDENTITY, OpKind.LIST),
        *(OpKind.TUPLE, OpKind.ITEM, OpKind.WIDEN, OpKind.CAST, OpKind.CONJ),
        *(OpKind.TENSOR_ADD, OpKind.ACCUMULATE, OpKind.MASK_GRADIENT),
        *(OpKind.SHAPE, OpKind.BROADCAST, OpKind.SUM_TO, OpKind.FIT),
    )
)
#: Their results are the same for a tensor and for its shards.
_INVARIANT_KINDS = frozenset(
    (OpKind.IS_NONE, OpKind.NDIM, OpKind.DEVICE, OpKind.DTYPE, OpKind.EXACT_DTYPE)
)
_ELEMENTWISE_OPS = ("detach", "clone", "zeros_like", "ones_like", "full_like")
#: ATen ops that touch only the dimensions in their `dim` or `dims`, and keep the rank.
_RANK_PRESERVING_OPS = (
    *("slice", "narrow", "cat", "flip", "roll", "sort", "topk"),
    *("softmax", "_softmax", "log_softmax", "_log_softmax"),
    *("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"),
)
_REDUCTION_OPS = (
    *shape_inference.REDUCTIONS,
    *("prod", "var", "std", "var_mean", "logsumexp", "norm", "linalg_vector_norm"),
    *("max", "min", "argmax", "argmin", "any", "all"),
)


class Sharding(NamedTuple):
    """The fields of the runtime's `ShardingRule`."""

    input_core_ranks: dict[str, int]
    output_core_ranks: tuple[int, ...]
    shape_sources: tuple[tuple[str, ...], ...]


class _NotShardableError(Exception):
    """A node may combine elements along a batch dimension."""


def is_random(lowered: LoweredOp) -> bool:
    return any("random" in op.traits for op in (lowered.op, *lowered.called_ops))


def derive_sharding(lowered: LoweredOp) -> Sharding | None:
    """Return the sharding of a new op, or None if it needs whole tensors."""
    forward, rule, signature = lowered.forward, lowered.rule, lowered.op.signature
    parameters = (*signature.inputs, *signature.outputs)
    if forward is None or any(
        parameter.type.contains_tensors and parameter.type.required.is_list
        for parameter in parameters
    ):
        return None
    input_names = [item.name for item in signature.inputs if item.type.contains_tensors]
    analysis = _Analysis()
    try:
        analysis.add_body(forward, OUTPUT)
        # A derived gradient is as local as the forward. A written one may not be.
        for body in rule.bodies if rule and rule.backward_op else ():
            analysis.add_body(body, INPUT)
        ranks = analysis.solve_core_ranks()
    except _NotShardableError:
        return None
    source_sets = analysis.required_sources
    if rule and rule.surrogate:
        # It need not be linear, so the gradients of the shards may not be summed.
        source_sets.update(frozenset([name]) for name in rule.gradients)
    if frozenset() in source_sets:
        return None
    minimal_sets = (
        tuple(name for name in input_names if name in sources)
        for sources in source_sets
        if not any(other < sources for other in source_sets)
    )
    return Sharding(
        {name: ranks.get((INPUT, name), 0) for name in input_names},
        tuple(ranks[OUTPUT, output.name] for output in signature.outputs),
        tuple(sorted(minimal_sets)),
    )


class _Analysis:
    """Collects constraints on core ranks. A variable is a node, or (role, name)."""

    def __init__(self) -> None:
        self._differences: dict[Hashable, list[tuple[Hashable, int]]] = defaultdict(
            list
        )
        self._lower_bounds: dict[Hashable, int] = defaultdict(int)
        #: For each tensor and shape: inputs whose batch dimensions it always has.
        self._sources: dict[Hashable, frozenset[str]] = {}
        #: The sources of the values that would be partial sums if they were replicated.
        self.required_sources: set[frozenset[str]] = set()

    def add_body(self, body: Body, result_role: str) -> None:
        for node in body.nodes:
            self._add_node(node)
        for result in body.results:
            variable = (result_role, result.label)
            self._link(variable, [result.node])
            if result_role == OUTPUT:
                self._sources[variable] = self._sources.get(result.node, frozenset())
                self.required_sources.add(self._sources[variable])

    def _link(
        self, variable: Hashable, operands: Iterable[Hashable], rank_change: int = 0
    ) -> None:
        """Require that `variable` has `rank_change` more core dimensions than each."""
        self._differences.setdefault(variable, [])
        for operand in operands:
            self._differences[variable].append((operand, -rank_change))
            self._differences[operand].append((variable, rank_change))

    def _require_core_dims(self, operands: Iterable[Node], dims: Iterable[int]) -> None:
        rank = max(-dim for dim in dims)
        for operand in operands:
            self._lower_bounds[operand] = max(self._lower_bounds[operand], rank)

    def _add_result(
        self, node: Node, operands: Sequence[Node], rank_change: int = 0
    ) -> None:
        self._link(node, operands, rank_change)
        source_sets = [self._sources[operand] for operand in operands]
        if node.kind in (OpKind.SUM_TO, OpKind.FIT):
            self._sources[node] = self._sources.get(node.args[1], frozenset())
            self.required_sources.add(self._sources[node])
        elif node.kind in (OpKind.IF, OpKind.TUPLE, OpKind.MASK_GRADIENT):
            self._sources[node] = frozenset.intersection(*source_sets)
        else:
            self._sources[node] = frozenset().union(*source_sets)

    def _add_node(self, node: Node) -> None:
        kind = node.kind
        operands = [operand for operand in node.args if operand in self._sources]
        if kind is OpKind.READ and node.type.contains_tensors:
            role, name = node.attr
            variable = (INPUT if role == INPUT else OUTPUT, name)
            self._link(node, [variable])
            self._sources[node] = self._sources.get(variable, frozenset([name]))
        elif kind is OpKind.CALL:
            self._add_call(node, operands)
        elif kind is OpKind.TO_TENSOR:
            self._add_result(node, [])
        elif kind in _INVARIANT_KINDS or kind in (OpKind.CONST, OpKind.FAIL):
            return
        elif not operands:
            if node.type.contains_tensors and kind is not OpKind.IF:
                raise _NotShardableError
        elif kind is OpKind.NARROW:
            self._add_result(node, operands[:1])
        elif kind is OpKind.IF and not node.type.contains_tensors:
            # Both branches must be shapes of tensors.
            if len(operands) < 2:
                raise _NotShardableError
            self._add_result(node, operands)
        elif kind in _ALIGNED_KINDS:
            self._add_result(node, operands)
            for shape in set(node.args) - set(operands):
                if shape.type.is_list:
                    self._require_core_dims([node], [-_count_elements(shape)])
        elif kind in (OpKind.SIZE, OpKind.REDUCED_COUNT, OpKind.KEEPDIM_SHAPE):
            self._require_core_dims(operands, _read_negative_dims(node.args[1]))
            if kind is OpKind.KEEPDIM_SHAPE:
                self._add_result(node, operands)
        else:
            raise _NotShardableError

    def _add_call(self, call: Node, operands: Sequence[Node]) -> None:
        names = (argument.name for argument in call.attr.signature.inputs)
        arguments = dict(zip(names, call.args, strict=True))
        if call.is_call_to("zeros", "ones", "full", "arange", "scalar_tensor"):
            self._add_result(call, operands)
            if call.is_call_to("arange"):
                self._require_core_dims([call], [-1])
            elif not operands and "size" in arguments:
                self._require_core_dims([call], [-_count_elements(arguments["size"])])
            return
        is_pointwise = call.attr.is_aten and "pointwise" in call.attr.traits
        if is_pointwise or call.is_call_to(*_ELEMENTWISE_OPS):
            self._add_result(call, operands)
            return
        dims = _read_negative_dims(arguments.get("dim") or arguments.get("dims"))
        keepdim = arguments.get("keepdim")
        if call.is_call_to("unsqueeze", "stack"):
            self._add_result(call, operands, rank_change=1)
            self._require_core_dims([call], dims)
            return
        self._require_core_dims(operands, dims)
        is_reduction = call.is_call_to(*_REDUCTION_OPS)
        is_exact_squeeze = (
            call.is_call_to("squeeze")
            and dims == [-1]
            and shape_inference.has_one_column(call.args[0])
        )
        if call.is_call_to(*_RANK_PRESERVING_OPS) or (
            is_reduction and keepdim is builder.TRUE
        ):
            self._add_result(call, operands)
        elif (
            call.is_call_to("select")
            or is_exact_squeeze
            or (is_reduction and keepdim is builder.FALSE)
        ):
            self._add_result(call, operands, rank_change=-len(dims))
        else:
            raise _NotShardableError

    def solve_core_ranks(self) -> dict[Hashable, int]:
        """Return the smallest core ranks that satisfy the constraints."""
        ranks: dict[Hashable, int] = {}
        for root in self._differences:
            if root in ranks:
                continue
            offsets, pending = {root: 0}, [root]
            while pending:
                variable = pending.pop()
                for other, difference in self._differences[variable]:
                    expected = offsets[variable] + difference
                    if other not in offsets:
                        pending.append(other)
                    if offsets.setdefault(other, expected) != expected:
                        raise _NotShardableError
            shift = max(
                self._lower_bounds[variable] - offset
                for variable, offset in offsets.items()
            )
            ranks |= {variable: offset + shift for variable, offset in offsets.items()}
        return ranks


def _count_elements(shape: Node) -> int:
    if shape.kind is not OpKind.LIST:
        raise _NotShardableError
    return len(shape.args)


def _read_negative_dims(dims: Node | None) -> list[int]:
    """Return the constant dimensions in `dims`, which must all count from the end."""
    if dims is None:
        raise _NotShardableError
    dims = dims.args[0] if dims.kind is OpKind.SOME else dims
    elements = dims.args if dims.kind is OpKind.LIST else [dims]
    values = [node.attr if node.kind is OpKind.CONST else None for node in elements]
    negative_dims = [value for value in values if isinstance(value, int) and value < 0]
    if not values or negative_dims != values:
        raise _NotShardableError
    return negative_dims
