"""Appends nodes to a functional graph, and tracks which values are active.

A value is active if a gradient can flow from it to a tensor that requires grad.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.annotations import Annotations
from gradsmith.graph.ir.graph import Graph
from gradsmith.graph.ir.layout import SYMBOLIC_TYPES, Layout, invert_permutation
from gradsmith.graph.ir.node import CustomGradient, Node, Value
from gradsmith.graph.ir.operators import Operator, aten, get_operator
from gradsmith.graph.ir.traversal import (
    collect_leaves,
    map_leaves,
    substitute_arguments,
)
from gradsmith.graph.shapes import inference
from gradsmith.makers.registry import OpRule, find_rule

if TYPE_CHECKING:
    from gradsmith.graph.shapes.symbolic import SymbolicSizes


class Tape(Graph):
    """The steps of one program in execution order, with the state needed to add more."""

    def __init__(self, annotations: Annotations | None = None) -> None:
        super().__init__()
        self.annotations = annotations or Annotations()
        #: False while recording gradients that will not be differentiated again.
        self.keeps_history = True
        #: None until a size is symbolic.
        self.sizes: SymbolicSizes | None = None
        #: The first tape in the chain of forks that leads to this one.
        self.root = self

    def fork(self, keeps_history: bool) -> Tape:
        """Return an empty tape whose nodes may read the values of this one."""
        tape = Tape(self.annotations)
        tape.keeps_history, tape.provenance = keeps_history, self.provenance
        tape.root = self.root
        tape.sizes, tape.numbers = self.sizes, dict(self.numbers)
        return tape

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record a differentiable call of `target`, and return its result."""
        node = self.record(get_operator(target), args, kwargs)
        self.activate(node)
        return node.result

    def record(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        """Record a call of `op`. Its results are inactive until `activate` is called."""
        if self.sizes is not None:
            args, kwargs = map_leaves(
                SYMBOLIC_TYPES, self.get_number_value, (args, kwargs)
            )
        inputs: list[Value] = []
        key: tuple[Any, ...] = (
            op,
            torch.get_default_dtype(),
            make_argument_key(args, inputs),
        )
        if kwargs:
            key += (*kwargs, make_argument_key(kwargs.values(), inputs))
        try:
            if self.sizes is None:
                layouts = inference.infer_static(op, args, kwargs, key)
            else:
                layouts = self.sizes.infer(op, args, kwargs, key)
        except inference.DataDependentError:
            if self.sizes is not None:
                raise
            self.make_symbolic()
            return self.record(op, args, kwargs)
        except inference.ShapeInferenceError as error:
            raise UnsupportedError(f"{self.provenance}: {error}") from error
        node = Node(op, args, kwargs, inputs, self.provenance)
        if type(layouts) is Layout:
            node.result = Value(layouts, node)
            node.outputs = [node.result]
        else:
            node.result = _make_output_values(layouts, node, ())
        self.steps.append(node)
        if self.sizes is not None:
            symbol_count = len(self.numbers)
            self.sizes.define_symbols(self, node.outputs)
            node.defines_symbols = len(self.numbers) > symbol_count
        return node

    def copy(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        """Record `node` with new arguments of the same layouts, without shape inference."""
        inputs = [item for item in args if type(item) is Value]
        if len(inputs) != len(node.inputs):
            inputs = collect_leaves(Value, (args, kwargs))
        cloned_node = Node(node.op, args, kwargs, inputs, self.provenance)
        cloned_node.has_effect, cloned_node.defines_symbols = (
            node.has_effect,
            node.defines_symbols,
        )
        for output in node.outputs:
            cloned_output = Value(output.layout, cloned_node, output.path)
            cloned_output.number, cloned_output.active = output.number, output.active
            cloned_node.outputs.append(cloned_output)
        if type(node.result) is Value:
            cloned_node.result = cloned_node.outputs[0]
        else:
            cloned_outputs = iter(cloned_node.outputs)
            cloned_node.result = map_leaves(
                Value, lambda _: next(cloned_outputs), node.result
            )
        self.steps.append(cloned_node)
        return cloned_node

    def copy_nodes(self, nodes: Sequence[Node], values: dict[Value, Any]) -> None:
        """Copy `nodes`, mapping their inputs through `values`, and add their outputs to it."""
        for node in nodes:
            cloned_node = self.copy(node, *substitute_arguments(node, values))
            for index, output in enumerate(node.outputs):
                values[output] = cloned_node.outputs[index]

    def replay(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a call from another tape, on which its sizes may have been symbolic."""
        if op.name == "aten::sym_size.int":
            return args[0].layout.shape[args[1]]
        if op.name == "aten::_assert_scalar":
            return internals.fake_tensors.assume_true(
                map_leaves(Value, lambda value: value.number, args[0])
            )
        if op.is_python:
            return op.target(*map_leaves(Value, lambda value: value.number, args))
        node = self.record(op, args, kwargs)
        self.activate(node)
        return node.result

    def materialize_number(self, number: Any) -> Value:
        """Return a Value for a symbolic number, even if it has been specialized to a constant."""
        value = self.get_number_value(number)
        if not isinstance(value, Value):
            assert self.sizes is not None
            return self.sizes.record_constant(self, value)
        return value

    def get_number_value(self, number: Any) -> Any:
        """Return the Value that computes a symbolic number, or the number if it is constant."""
        assert self.sizes is not None
        return self.sizes.get_value(self, number)

    def make_symbolic(self) -> SymbolicSizes:
        """Enable symbolic sizes on this tape, and return their manager."""
        from gradsmith.graph.shapes.symbolic import SymbolicSizes

        if self.sizes is None:
            self.sizes = SymbolicSizes()
        return self.sizes

    def assume_generic_sizes(self) -> AbstractContextManager[None]:
        return nullcontext() if self.sizes is None else self.sizes.assume_generic()

    def activate(self, node: Node) -> OpRule | None:
        """Activate the outputs of `node` that depend on an active input.

        Returns the rule of `node`, or None if it has no rule or no active input.
        """
        op, inputs = node.op, node.inputs
        if op.stops_gradient or not any(map(_is_active, inputs)):
            return None
        rule = find_node_rule(node)
        outputs = node.outputs
        if rule is not None:
            if not rule.differentiable:
                return rule
            if rule.maker is not None and (
                non_differentiable := rule.maker.non_differentiable
            ):
                arguments = op.bind(node.args, node.kwargs)
                inputs = _get_values_except(
                    non_differentiable, rule.maker.inputs, arguments
                )
                outputs = _get_values_except(
                    non_differentiable, rule.maker.outputs, get_schema_results(node)
                )
                if not any(value.active for value in inputs):
                    return rule
        for value in outputs:
            value.active = value.layout is not None and value.layout.is_differentiable
        return rule

    def detach(self, value: Value) -> Value:
        """Return `value` detached. An inactive one is too, as a later build may activate it."""
        if not (self.keeps_history and value.layout and value.layout.is_differentiable):
            return value
        if value.node is not None and value.node.op is DETACH:
            return value
        detached: Value = self.record(DETACH, (value,), {}).result
        return detached

    def redirect_gradients(self, step: CustomGradient) -> list[Value]:
        """Return aliases of `step.outputs` whose gradients flow through `step` only."""
        aliases = [
            self.record(_ALIAS, (self.detach(value),), {}).result
            for value in step.outputs
        ]
        self.add_custom_gradient(step._replace(outputs=aliases))
        return aliases

    def add_custom_gradient(self, step: CustomGradient) -> None:
        """Append `step`. Its outputs are active if any of its inputs is."""
        active = any(value.active for value in step.inputs)
        for value in step.outputs:
            value.active = active
        self.steps.append(step)

    def attach_history(self, old: Value, new: Value) -> Value:
        """Return the contents of `new` with the gradient history of `old`.

        This represents a write that autograd does not record.
        """
        if not (self.keeps_history and old.layout.is_differentiable):
            return new
        (result,) = self.redirect_gradients(
            CustomGradient([old], [new], self.provenance)
        )
        if old.active:
            self.annotations.predecessors[result] = old
        return result

    def restride(
        self, value: Value, target_layout: Layout, match_addresses: bool
    ) -> Value:
        """Return `value` with the dimension order of `target_layout`.

        With `match_addresses`, the strides and the storage offset are equal too.
        """
        layout = value.layout
        if layout.has_same_strides(target_layout) and (
            not match_addresses or layout.offset == target_layout.offset
        ):
            return value
        if match_addresses:
            shape, stride, _, _, offset = target_layout
            geometry = list(shape), list(stride), offset
            options = {"dtype": layout.dtype, "device": layout.device}
            storage = self.call(
                aten.full.default, [target_layout.get_storage_size()], 0, **options
            )
            storage = self.call(
                aten.as_strided_scatter.default, storage, value, *geometry
            )
            strided: Value = self.call(aten.as_strided.default, storage, *geometry)
            return strided
        order = target_layout.get_dim_order()
        if order != sorted(order):
            value = self.call(aten.permute.default, value, order)
        copied: Value = self.call(
            aten.clone.default, value, memory_format=torch.contiguous_format
        )
        if order != sorted(order):
            copied = self.call(aten.permute.default, copied, invert_permutation(order))
        return copied

    def match_layout(self, value: Value, reference: Value) -> Value:
        """Return `value` with the dtype, strides and offset of `reference`."""
        layout, target_layout = value.layout, reference.layout
        if layout.dtype != target_layout.dtype:
            value = self.call(aten._to_copy.default, value, dtype=target_layout.dtype)
            layout = value.layout
        if (
            layout.has_same_strides(target_layout)
            and layout.offset == target_layout.offset
        ):
            return value
        copied: Value = self.call(aten.copy.default, self.detach(reference), value)
        return copied


DETACH = get_operator(aten.detach.default)
#: Markers for the caller's own tensor of an input, which `module()` saves in place of
#: the marked value. CHECKED_REFERENCE has a version check, and REFERENCE has none.
REFERENCE, CHECKED_REFERENCE = Operator(aten.alias.default), Operator(
    aten.alias.default
)
#: Marks a gradient that is zeros, not None, when the callback before it returns None.
MATERIALIZE = Operator(aten.alias.default)
MARKERS = frozenset((REFERENCE, CHECKED_REFERENCE, MATERIALIZE))
_ALIAS = get_operator(aten.alias.default)
_is_active = attrgetter("active")
_NUMBERS = (int, float, complex)


def is_number(argument: Any) -> bool:
    if isinstance(argument, Value):
        return argument.layout is None
    return isinstance(argument, _NUMBERS)


def find_node_rule(node: Node) -> OpRule | None:
    """Return the rule of `node`. A number as second tensor selects the Scalar overload's."""
    op, args = node.op, node.args
    if 1 in op.tensor_indices and len(args) > 1 and is_number(args[1]):
        scalar_overload = op.scalar_overload
        if (
            scalar_overload is not None
            and (rule := find_rule(scalar_overload.name)) is not None
        ):
            return rule
    return find_rule(op.name)


def get_schema_results(node: Node) -> Sequence[Any]:
    """Return the results of `node`, with one entry for each output of its schema."""
    return node.result if len(node.op.returns) > 1 else (node.result,)


def _get_values_except(
    excluded_names: Sequence[str], names: Sequence[str], items: Sequence[Any]
) -> list[Value]:
    pairs = zip(names, items, strict=True)
    return collect_leaves(
        Value, [item for name, item in pairs if name not in excluded_names]
    )


def make_argument_key(items: Any, inputs: list[Value]) -> tuple[Any, ...]:
    """Return a hashable key for the arguments `items`, and append their Values to `inputs`."""
    key: list[Any] = []
    for item in items:
        item_type = type(item)
        if item_type is Value:
            inputs.append(item)
            key.append(item.layout or item)
        elif item_type is int or item is None:
            key.append(item)
        elif item_type is list or isinstance(item, (list, tuple)):
            key.append(make_argument_key(item, inputs))
        elif item_type is bool or (item_type is float and not item):
            key.append(repr(item))  # False == 0.0 == -0.0
        else:
            key.append(
                (item_type, item)
            )  # 1 == 1.0 == True, but they promote differently
    return tuple(key)


def _make_output_values(result: Any, node: Node, path: tuple[int, ...]) -> Any:
    """Return `result` with a new output of `node` for each layout and symbolic number."""
    if isinstance(result, Layout):
        value = Value(result, node, path)
    elif isinstance(result, SYMBOLIC_TYPES):
        value = Value(None, node, path)
        value.number = result
    elif isinstance(result, (list, tuple)):
        elements = [
            _make_output_values(element, node, (*path, index))
            for index, element in enumerate(result)
        ]
        return elements if isinstance(result, list) else tuple(elements)
    else:
        return result
    node.outputs.append(value)
    return value
