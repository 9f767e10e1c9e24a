"""The dispatch mode that records a running program on a tape.

It runs below autocast and autograd, so it sees the same operators as autograd.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, override

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.constant_eval import evaluate_constant
from gradsmith.graph.ir.layout import SYMBOLIC_TYPES, Layout
from gradsmith.graph.ir.node import Node, NodeProvenance, Value
from gradsmith.graph.ir.operators import Operator, aten, get_operator
from gradsmith.graph.ir.traversal import collect_leaves, map_leaves
from gradsmith.graph.shapes.inference import (
    DataDependentError,
    StaticSizesRequiredError,
)
from gradsmith.graph.tracing.aliasing import Alias, View
from gradsmith.graph.tracing.context import TraceContext
from gradsmith.graph.tracing.functionalization import functionalize
from gradsmith.graph.tracing.op_handlers import OP_HANDLERS
from gradsmith.graph.tracing.source_location import SourceLocator
from gradsmith.graph.tracing.tape import DETACH, Tape
from gradsmith.graph.tracing.traced_tensor import TracedTensor, make_traced_class
from gradsmith.makers.registry import find_rule

_CLONE = get_operator(aten.clone.default)
_RANDINT_LIKE = get_operator(aten.randint_like.low_dtype)
_DEVICE = torch.ops.prim.device.default


class Tracer(internals.dispatch.BareDispatchMode, TraceContext):
    """Appends a node to `tape` for each operator call. See `TraceContext` for its state."""

    supports_higher_order_operators = True

    def __init__(self, tape: Tape) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = tape
        self.lift_tensor: Callable[[Tensor], Any] = self.wrap_constant
        #: None while another component, such as `ReversePass`, sets the provenance.
        self.source_locator: SourceLocator | None = None
        #: An operator, and the values that its next call returns without being
        #: recorded.
        self.precomputed_result: tuple[Operator, Any] | None = None
        #: Set while autograd runs, whose `detach` of a saved tensor stops no gradient.
        self.ignores_detach = False
        self._pending_activity: tuple[Node, list[Tensor]] | None = None
        #: The undetached arguments of custom operators called with grad mode off.
        self._undetached_arguments: dict[Node, Any] = {}
        self.source_values = {}
        self.real_tensors = {}
        self.assigned_grads = {}
        self.data_aliases = []
        self.rebound_tensors = []
        self.frozen_leaves = {}
        self.activated_inputs = set()
        self.detached_inputs = set()
        self.non_differentiable = {}
        self.hooks = []
        #: Callbacks that read the tensors that a backward holds by reference. They run
        #: before each reverse pass.
        self.deferred_reads: list[Callable[[], None]] = []
        self.is_inside_forward = True
        #: Maps each gradient that may be undefined at run time to the callback results it
        #: derives from. It is undefined if the callbacks return None for all of those.
        self.optional_grads: dict[Value, frozenset[Any]] = {}
        #: Real tensors whose values the model read, each with a copy of those values.
        self.read_contents: list[tuple[Tensor, Tensor]] = []

    def register_source(self, traced: TracedTensor, real: Tensor, name: str) -> None:
        """Record that `traced` represents the source `real`, and give it a matching class."""
        self.source_values[traced.alias] = traced.alias.value
        self.real_tensors[id(traced)] = real
        real_class = type(real)
        if real_class is Tensor or real_class is torch.nn.Parameter:
            return
        if not internals.tensors.overrides_dispatch(real_class):
            traced.__class__ = make_traced_class(real_class)
        elif not internals.fake_tensors.is_fake(real):
            self.raise_unsupported(
                f"`{name}` is a {real_class.__name__}, which defines __torch_dispatch__"
            )

    @override
    def wrap_value(self, value: Value, requires_grad: bool = False) -> Any:
        if value.layout is None:
            return value.number
        return self.wrap_alias(Alias(value), requires_grad)

    def wrap_attached(self, value: Value) -> Any:
        """Like `wrap_value`, but an active `value` becomes a non-leaf that requires grad."""
        if not value.active:
            return self.wrap_value(value)
        self.precomputed_result = _CLONE, value
        with torch.enable_grad():
            return _CLONE.target(self.wrap_value(value, True))

    @override
    def wrap_constant(self, tensor: Tensor) -> TracedTensor:
        value = Value(Layout.from_tensor(tensor))
        value.literal = tensor
        return self.wrap_alias(Alias(value))

    def wrap_alias(self, alias: Alias, requires_grad: bool = False) -> TracedTensor:
        """Return a traced tensor for `alias`."""
        shape, stride, dtype, device, offset = alias.value.layout
        tensor: TracedTensor = internals.tensors.make_wrapper(
            TracedTensor,
            shape,
            stride,
            offset,
            None,
            dtype,
            torch.strided,
            device,
            False,
            requires_grad,
            # Computing it from symbolic sizes is slow, and nothing reads it.
            storage_size=None if self.tape.sizes is None else 0,
        )
        tensor.alias = alias
        tensor.tracer = self
        return tensor

    @override
    def get_alias(self, tensor: Tensor) -> Alias:
        if type(tensor) is not TracedTensor and not isinstance(tensor, TracedTensor):
            tensor = self.lift_tensor(tensor)
            assert isinstance(tensor, TracedTensor)
        if tensor.tracer.tape.root is not self.tape.root:
            self.raise_unsupported(
                "this traced tensor escaped from an earlier build_backward"
            )
        return tensor.alias

    @override
    def read_value(self, tensor: Tensor) -> Value:
        if self._pending_activity is not None:
            self.resolve_pending_activity()
        alias = self.get_alias(tensor)
        value = alias.read(self.tape)
        if not value.active and tensor.requires_grad:
            return self._reconcile_requires_grad(tensor, alias)
        return value

    @override
    def read_values(self, items: Any) -> list[Any]:
        return [
            (
                self.read_value(item)
                if isinstance(item, Tensor)
                else self.read_values(item) if isinstance(item, (list, tuple)) else item
            )
            for item in items
        ]

    def _reconcile_requires_grad(self, tensor: Tensor, alias: Alias) -> Value:
        """Return the value of a `tensor` that requires grad although its value is inactive."""
        if alias.is_no_grad_view() and internals.tensors.is_view(tensor):
            return alias.value  # `requires_grad` is inherited from the base
        if (grad_fn := internals.tensors.get_grad_fn(tensor)) is not None:
            node = alias.value.node
            if node is not None and node in self._undetached_arguments:
                # Grad mode was disabled by the operator's own Autograd kernel.
                node.args, node.kwargs = attached = self._undetached_arguments.pop(node)
                node.inputs = collect_leaves(Value, attached)
                self.tape.activate(node)
            elif name := self.non_differentiable.get(alias.value):
                self.raise_unsupported(
                    f"{name} writes to its arguments, so it has no derivative"
                )
            elif node is not None and "CppNode" in grad_fn.name():
                self.raise_unsupported(
                    f"cannot trace the C++ backward of {grad_fn.name()}"
                )
        elif isinstance(tensor, TracedTensor):
            # The program created a leaf that requires grad.
            leaf = self.tape.call(aten.alias.default, alias.value)
            leaf.active = True
            self.tape.annotations.leaves.add(leaf)
            alias.set_value(leaf)
        return alias.value

    @override
    def update_provenance(self) -> NodeProvenance:
        if self.source_locator is not None:
            self.tape.provenance = self.source_locator.get_source_location()
        return self.tape.provenance

    @override
    def raise_unsupported(self, reason: str) -> NoReturn:
        raise UnsupportedError(f"{self.update_provenance()}: {reason}.")

    @override
    def read_constant(self, tensor: Tensor, operation: str) -> Any:
        constant_value = evaluate_constant(self.read_value(tensor))
        if constant_value is None:
            self.raise_unsupported(
                f"{operation} needs values that depend on the inputs, the model's state or "
                "random numbers, and a graph must be valid for all of them"
            )
        return constant_value

    @override
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is _DEVICE:  # a fake tensor dispatches `.device`
            return func(*args)
        if self._pending_activity is not None:
            self.resolve_pending_activity()
        self.update_provenance()
        op, kwargs = get_operator(func), kwargs or {}
        if self.precomputed_result is not None and self.precomputed_result[0] is op:
            (_, values), self.precomputed_result = self.precomputed_result, None
            return map_leaves(Value, self.wrap_value, values)
        if op is DETACH and self.ignores_detach:
            return self.wrap_alias(self.get_alias(args[0]))
        handler = OP_HANDLERS.get(op.short_name) if op.is_aten else None
        if handler is not None:
            result = handler(self, op, args, kwargs)
            if result is not NotImplemented:
                return result
        if op.name.startswith("profiler::"):
            return func(*args, **kwargs)
        if op.is_python:
            self.raise_unsupported(f"cannot capture the operator {op.name}")
        if op.is_composite:  # undecomposed only in inference mode
            with self:
                return internals.dispatch.expand_composite(func, args, kwargs)
        if op.mutated_indices:
            return functionalize(self, op, args, kwargs)
        if op.is_view:
            return self.record_view(op, args, kwargs)
        return self.record_and_wrap(op, args, kwargs)

    @override
    def record_view(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        differentiable = torch.is_grad_enabled() and op.short_name != "detach"
        view = View(op, args[1:], kwargs, differentiable)
        result = view.apply(self.tape, self.read_value(args[0]))
        parent = self.get_alias(args[0])
        if isinstance(result, Value):
            return self.wrap_alias(Alias(result, parent, view))
        return [
            self.wrap_alias(Alias(output, parent, view._replace(output_index=index)))
            for index, output in enumerate(result)
        ]

    @override
    def record(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        values = self.read_values(args)
        options = kwargs and dict(
            zip(kwargs, self.read_values(kwargs.values()), strict=True)
        )
        if options and options.get("generator") is not None:
            self.raise_unsupported(
                "a graph cannot hold a torch.Generator; use the default one"
            )
        if op.name == "aten::random.from" and values[2] is not None:
            # FX cannot print `random.from`. This draws the same numbers.
            op, options = _RANDINT_LIKE, {}
        if not torch.is_grad_enabled() and self.tape.keeps_history:
            values, options = map_leaves(Value, self.tape.detach, (values, options))
        try:
            return self.tape.record(op, values, options)
        except DataDependentError:
            self.raise_unsupported(f"the result of {op.name} depends on tensor values")

    @override
    def record_and_wrap(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        try:
            node = self.record(op, args, kwargs)
        except StaticSizesRequiredError as error:
            rule = find_rule(op.name)
            if rule is None or rule.composite is None or rule.maker is not None:
                self.raise_unsupported(
                    f"{op.name} does not work with dynamic sizes ({error})"
                )
            with self:
                return rule.composite(*op.bind(args, kwargs))
        if type(node.result) is Value:
            result = self.wrap_value(node.result)
        else:
            result = map_leaves(Value, self.wrap_value, node.result)
        if not self.tape.keeps_history:
            return result
        if torch.is_grad_enabled():
            has_rule = self.tape.activate(node) is not None
            if (
                not has_rule
                and op.is_aten
                and self._is_activity_visible_to_autograd(node, args)
            ):
                self._pending_activity = node, collect_leaves(Tensor, result)
        elif not op.is_aten:
            attached = map_leaves(Tensor, self.read_value, (list(args), kwargs))
            if self.tape.sizes is not None:
                attached = map_leaves(
                    SYMBOLIC_TYPES, self.tape.get_number_value, attached
                )
            self._undetached_arguments[node] = attached
        return result

    def _is_activity_visible_to_autograd(self, node: Node, args: Sequence[Any]) -> bool:
        """Return whether autograd sees every active input of `node` as requiring grad.

        That is not so for saved statistics, which autograd treats as constants.
        """
        return any(value.active for value in node.outputs) and all(
            tensor.requires_grad or not self.read_value(tensor).active
            for tensor in collect_leaves(Tensor, args)
        )

    def resolve_pending_activity(self) -> None:
        """Copy `requires_grad` from the last results to the activity of their values.

        Autograd sets it after the dispatch returns. It distinguishes a
        non-differentiable operator from one that only lacks a rule.
        """
        if self._pending_activity is not None:
            (node, tensors), self._pending_activity = self._pending_activity, None
            outputs = [value for value in node.outputs if value.layout is not None]
            for value, tensor in zip(outputs, tensors, strict=True):
                value.active = tensor.requires_grad

    def propagate_optional(
        self, incoming: Iterable[Value], outgoing: Iterable[Value | None]
    ) -> None:
        """Mark the `outgoing` gradients as undefined whenever all of `incoming` are."""
        optional, incoming = self.optional_grads, list(incoming)
        if incoming and all(grad in optional for grad in incoming):
            sources = frozenset().union(*[optional[grad] for grad in incoming])
            for grad in filter(None, outgoing):
                optional.setdefault(grad, sources)

    @override
    def discard_pending_activity(self) -> None:
        self._pending_activity = None
