"""Copies live nodes to a new tape, eliminating no-ops and common subexpressions."""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import Operator, aten, get_operator, parse_op_names
from gradsmith.graph.ir.traversal import (
    find_live_nodes,
    get_at_path,
    get_storage_owner,
    substitute_arguments,
)
from gradsmith.graph.passes.decomposition import LoweredNode
from gradsmith.graph.passes.peephole import REWRITES
from gradsmith.graph.shapes.inference import make_symbolic_key
from gradsmith.graph.tracing.aliasing import LAZY_VIEWS
from gradsmith.graph.tracing.tape import DETACH, MARKERS, Tape

#: The clone that gives an input the strides its graph expects. `module()` skips it.
ROW_MAJOR = Operator(aten.clone.default)
_VIEW = get_operator(aten.view.default)
_MAX_SHARED_LITERAL_NUMEL = 64
# The result of these views is determined by its layout and its storage.
_SIMPLE_VIEWS = parse_op_names(
    """
    alias expand permute select.int slice.Tensor squeeze squeeze.dim squeeze.dims t
    transpose.int unsqueeze view _unsafe_view _reshape_alias
    """,
    "aten::",
)
_RESHAPES = frozenset(("aten::view", "aten::_unsafe_view", "aten::_reshape_alias"))
#: The operators whose meaning depends on the strides of their first argument.
AS_STRIDED_OPS = frozenset(
    f"aten::{name}" for name in ("as_strided", "as_strided_copy", "as_strided_scatter")
)
STRIDE_SENSITIVE_OPS = (
    _RESHAPES
    | AS_STRIDED_OPS
    | {"aten::view_as_complex", "aten::view.dtype"}
    | {"higher_order::cond", "higher_order::scan"}
)


class Simplifier:
    """Maps the nodes of `source` to simplified nodes on `tape`."""

    def __init__(self, source: Tape) -> None:
        self.tape = source.fork(keeps_history=False)
        self._source = source
        #: The replacement of each source value. Inputs have no entry.
        self.values: dict[Value, Any] = {}
        #: Returns the nodes that replace a node, and their result; or None to keep it.
        self.lower: Callable[[Node], LoweredNode | None] | None = None
        #: The result of `hardtanh`, by its arguments.
        self.clamped: dict[tuple[Any, ...], Value] = {}
        self.min_mask_bytes = 0
        self._nodes_by_key: dict[Hashable, Node] = {}
        self._literals: dict[Hashable, Value] = {}
        self._protected: set[Node | None] = set()
        #: The new values whose storage the caller can write to.
        self._exposed: set[Value] = set()

    def fork(self) -> Simplifier:
        """Return a simplifier with the same value mapping and an empty tape."""
        other = copy.copy(self)
        other.tape, other.values = self.tape.fork(False), dict(self.values)
        other._nodes_by_key, other._exposed = {}, set()
        return other

    def protect(self, inputs: Iterable[Value], results: Iterable[Value]) -> None:
        """Keep `inputs` and `results` from gaining aliases, since the caller may mutate them."""
        self._exposed = set(inputs)
        self._protected = {get_storage_owner(value).node for value in results}

    def __getitem__(self, value: Value) -> Value:
        new: Value = self.values.get(value, value)
        return new

    def get_result(self, value: Value) -> Value:
        """Return the replacement of `value`. Raise UnsupportedError if lowering dropped it."""
        if self.values.get(value, value) is None:
            raise _make_missing_result_error(value)
        return self[value]

    def make_row_major(self, value: Value) -> None:
        if len(value.layout.shape) > 1:
            options = {"memory_format": torch.contiguous_format}
            self.values[value] = self.tape.record(ROW_MAJOR, [value], options).result

    def add_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.tape.provenance = node.provenance
            self.add(node)

    def add(self, node: Node) -> None:
        values = self.values
        for value in node.inputs:
            if value not in values:
                if value.literal is not None:
                    values[value] = self._deduplicate_literal(value)
                elif value.node is not None and value.layout is None:
                    self.add(value.node)  # a size that only a decomposition needs
            elif values[value] is None:
                raise _make_missing_result_error(value)
        args, kwargs = substitute_arguments(node, values)
        is_unprotected = node not in self._protected
        result = (
            self._find_equivalent_value(node, args)
            if is_unprotected or node.op.shares_memory
            else None
        )
        if result is None:
            if self.lower is not None and (lowered := self.lower(node)) is not None:
                return self._add_lowered(node, lowered)
            if self.lower is None and is_unprotected and node.op.name in REWRITES:
                result = REWRITES[node.op.name](self, node, args)
            if result is None:
                result = self._record(node, args, kwargs, is_unprotected).result
        for old in node.outputs:
            values[old] = get_at_path(result, old.path) if old.path else result
        if not is_unprotected:
            self._exposed.update(values[old] for old in node.outputs)
        return None

    def _add_lowered(self, node: Node, lowered: LoweredNode) -> None:
        steps, outputs = lowered
        if node in self._protected:
            self._protected.update(
                get_storage_owner(new).node for new in outputs if new
            )
        for step in steps:
            self.add(step)
        for old, new in zip(node.outputs, outputs, strict=True):
            self.values[old] = new and self[new]

    def _deduplicate_literal(self, value: Value) -> Value:
        assert value.literal is not None
        if value.literal.numel() > _MAX_SHARED_LITERAL_NUMEL or value.literal.is_meta:
            return value
        key = value.layout, repr(value.literal.tolist())
        return self._literals.setdefault(key, value)

    def is_same_layout(self, first: Layout, second: Layout) -> bool:
        if self.tape.sizes is None:
            return first == second
        if first is second:
            return True
        return bool(make_symbolic_key(first) == make_symbolic_key(second))

    def _find_equivalent_value(self, node: Node, args: list[Any]) -> Value | None:
        """Return the existing value that `node` equals, if `node` is a no-op."""
        name = node.op.name
        if node.op in MARKERS:
            return None
        if name in _SIMPLE_VIEWS:
            source: Value = args[0]
            if not self.is_same_layout(source.layout, node.args[0].layout):
                return None
            while not self.is_same_layout(source.layout, node.result.layout):
                if source.node is None or source.node.op.name not in _SIMPLE_VIEWS:
                    return None
                source = source.node.args[0]
            return source
        if node.op is DETACH:
            return None if node.args[0].active else args[0]
        if name in ("aten::clone", "aten::_to_copy"):
            source = args[0]
            if source.node is not None and source.node.op.short_name in LAZY_VIEWS:
                return None  # the clone materializes the lazy view
        elif name == "aten::constant_pad_nd":
            if any(type(width) is not int or width for width in args[1]):
                return None
            source = args[0]
        elif name == "aten::copy":
            source = args[1]
        elif name in ("aten::mul.Tensor", "aten::mul.Scalar", "aten::div.Scalar"):
            if type(args[1]) not in (int, float) or args[1] != 1:
                return None
            source = args[0]
        else:
            return None
        if type(source) is not Value or source.layout is None:
            return None
        if not self.is_same_layout(source.layout, node.result.layout):
            return None
        # The copy protects a saved value from the caller's writes.
        return None if get_storage_owner(source) in self._exposed else source

    def _record(
        self, node: Node, args: list[Any], kwargs: Any, is_unprotected: bool
    ) -> Node:
        op = node.op
        key = None
        if is_unprotected and not node.has_effect and (op.is_aten or op.is_python):
            key = (
                op,
                _make_cse_key(args),
                kwargs and _make_cse_key(kwargs.items()) or None,
            )
            if (cached_node := self._nodes_by_key.get(key)) is not None:
                return cached_node
        if (
            self.lower is not None
            and not node.defines_symbols
            and not all(
                self.is_same_layout(self[old].layout, old.layout) for old in node.inputs
            )
        ):
            new = self._record_with_new_strides(node, args, kwargs)
        else:
            if op.name in _RESHAPES:
                while args[0].node is not None and args[0].node.op is _VIEW:
                    args[0] = args[0].node.args[0]
            elif op.name == "aten::native_batch_norm_backward" and args[7]:
                args[3] = args[4] = None  # unused in training, and updated in place
            new = self.tape.copy(node, args, kwargs)
            if op.name == "aten::_unsafe_view":
                new.op = _VIEW
        if key is not None:
            self._nodes_by_key[key] = new
        return new

    def _record_with_new_strides(
        self, node: Node, args: list[Any], kwargs: Any
    ) -> Node:
        """Record `node` after a decomposition changed the strides of one of its inputs."""
        if node.op.name in STRIDE_SENSITIVE_OPS:
            is_exact = node.op.name in AS_STRIDED_OPS
            args[0] = self.restride(args[0], node.args[0].layout, is_exact)
        if node.op.name == "aten::sym_size.int":
            return self.tape.copy(node, args, kwargs)
        op = _VIEW if node.op.name in _RESHAPES else node.op
        new = self.tape.record(op, args[:2] if op is _VIEW else args, kwargs)
        new.has_effect = node.has_effect
        return new

    def restride(self, value: Value, layout: Layout, is_exact: bool) -> Value:
        """Return `value` with the strides of `layout`, adding nodes if necessary."""
        scratch_tape = self._source.fork(keeps_history=False)
        scratch_tape.provenance = self.tape.provenance
        result = scratch_tape.restride(value, layout, is_exact)
        for step in find_live_nodes(scratch_tape.steps, [result]):
            self.add(step)
        return self[result]


def _make_missing_result_error(value: Value) -> UnsupportedError:
    assert value.node is not None
    return UnsupportedError(
        f"{value.node.provenance}: result {list(value.path)} of {value.node.op.name} is used, "
        "but only its kernel gives it, and no primitive does."
    )


def _make_cse_key(items: Any) -> tuple[Any, ...]:
    """Return a key that is equal for identical values and equal constants."""
    return tuple(
        [
            (
                item
                if (kind := type(item)) is Value or kind is int
                else (
                    _make_cse_key(item)
                    if isinstance(item, (list, tuple))
                    else repr(item)
                )
            )
            for item in items
        ]
    )
