"""Traces the calls that a model makes to `torch.cond` and `scan`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, NoReturn, override

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.control_flow.recording import (
    OpenBody,
    drop_unused_operands,
    extract_body,
    make_placeholder,
    make_slice_placeholder,
    record_cond,
    record_scan,
)
from gradsmith.graph.ir.node import Value
from gradsmith.graph.tracing.aliasing import Alias
from gradsmith.graph.tracing.session import restrict_to_current_thread
from gradsmith.graph.tracing.tape import Tape
from gradsmith.graph.tracing.traced_tensor import TracedTensor
from gradsmith.graph.tracing.tracer import Tracer

type Function = Callable[..., Any]


def intercept_control_flow(tracer: Tracer) -> AbstractContextManager[None]:
    """Return a context in which `tracer` records `torch.cond` and `scan` as subgraphs."""
    interceptor = _ControlFlowInterceptor(tracer)
    return internals.control_flow.intercept_control_flow(
        interceptor.trace_cond, interceptor.trace_scan, restrict_to_current_thread
    )


class _TracedFunction(NamedTuple):
    """The trace of a branch or a `combine_fn`."""

    body: OpenBody
    #: What the function returned, its leaves, and their nesting.
    result: Any
    leaves: list[Any]
    structure: Any
    #: For each leaf: the shape, dtype and device of a tensor, or else the leaf itself.
    types: list[Any]


class _ExpiredAlias(Alias):
    """The alias of a tensor of a body, after the trace of that body."""

    @override
    def read(self, tape: Tape) -> NoReturn:
        raise UnsupportedError(
            f"{tape.provenance}: a tensor from inside torch.cond or scan is stored or "
            "used outside. Return it from the branch or combine_fn instead."
        )


class _ControlFlowInterceptor:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.tape = tracer, tracer.tape

    def trace_cond(
        self, pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any]
    ) -> Any:
        tracer = self.tracer
        tracer.update_provenance()
        if isinstance(pred, Tensor):
            predicate = tracer.read_value(pred)
        else:
            is_symbolic = isinstance(pred, torch.SymBool)
            predicate = self.tape.get_number_value(pred) if is_symbolic else pred
            if not isinstance(predicate, Value):
                return (true_fn if predicate else false_fn)(*operands)
        values = self._read_tensors(operands)
        true_trace, false_trace = (
            self._trace_function(branch, operands, list(map(make_placeholder, values)))
            for branch in (true_fn, false_fn)
        )
        if true_trace.structure != false_trace.structure:
            tracer.raise_unsupported(
                "the branches of torch.cond return differently nested results"
            )
        if true_trace.types != false_trace.types:
            tracer.raise_unsupported(
                "the branches of torch.cond must return equal shapes, dtypes, devices "
                f"and constants, not {true_trace.types} and {false_trace.types}"
            )
        branches, values = drop_unused_operands(
            [true_trace.body, false_trace.body], values
        )
        results = record_cond(
            self.tape, predicate, branches, values, self._is_differentiable
        )
        return self._wrap_results(true_trace, results)

    def trace_scan(
        self,
        combine_fn: Function,
        init: Sequence[Tensor],
        xs: Sequence[Tensor],
        additional_inputs: Sequence[Any],
        mutated_arg_indices: str = "",
    ) -> Any:
        tracer = self.tracer
        tracer.update_provenance()
        if not (init and xs):
            tracer.raise_unsupported("scan needs a tensor in both init and xs")
        carries, sequences, invariants = map(
            self._read_tensors, (init, xs, additional_inputs)
        )
        placeholders = [
            make_placeholder(carry, carry.layout.contiguous()) for carry in carries
        ]
        for carry in placeholders:  # a later iteration may get an active value
            carry.active = self._is_differentiable and carry.layout.is_differentiable
        placeholders += map(make_slice_placeholder, sequences)
        placeholders += map(make_placeholder, invariants)
        trace = self._trace_function(
            combine_fn, [*init, *xs, *additional_inputs], placeholders
        )
        if not internals.control_flow.has_carry_structure(combine_fn, trace.result):
            tracer.raise_unsupported("the carry of scan must be nested like init")
        init_types, carry_types = list(map(_get_type, init)), trace.types[: len(init)]
        if carry_types != init_types:
            tracer.raise_unsupported(
                "the carry of scan must keep the shapes, dtypes and devices of init, "
                f"which are {init_types}, not {carry_types}"
            )
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in trace.leaves):
            tracer.raise_unsupported("combine_fn of scan must return tensors or None")
        results = record_scan(
            self.tape,
            trace.body,
            carries,
            sequences,
            invariants,
            self._is_differentiable,
        )
        return self._wrap_results(trace, results)

    @property
    def _is_differentiable(self) -> bool:
        return torch.is_grad_enabled() and self.tape.keeps_history

    def _read_tensors(self, tree: Any) -> list[Value]:
        leaves, _ = internals.control_flow.flatten_tree(tree)
        return [self.tracer.read_value(x) for x in leaves if isinstance(x, Tensor)]

    def _wrap_results(self, trace: _TracedFunction, results: Sequence[Value]) -> Any:
        return self._replace_tensors(trace.leaves, trace.structure, results)

    def _replace_tensors(
        self, leaves: Sequence[Any], structure: Any, values: Sequence[Value]
    ) -> Any:
        """Return the tree of `leaves`, with traced tensors of `values` for its tensors."""
        tensors = map(self.tracer.wrap_attached, values)
        return internals.control_flow.unflatten_tree(
            [next(tensors) if isinstance(x, Tensor) else x for x in leaves], structure
        )

    def _trace_function(
        self, function: Function, operands: Sequence[Any], placeholders: list[Value]
    ) -> _TracedFunction:
        """Trace `function` on `operands`, whose tensors `placeholders` replace."""
        tracer, flatten_tree = self.tracer, internals.control_flow.flatten_tree
        start = len(self.tape.steps)
        leaves, structure = flatten_tree(operands)
        arguments = self._replace_tensors(leaves, structure, placeholders)
        with self._isolate_body(flatten_tree(arguments)[0]):
            result = function(*arguments)
            leaves, structure = flatten_tree(result)
            outputs = self._read_tensors(leaves)
        body = extract_body(self.tape, start, placeholders, outputs)
        tracer.update_provenance()
        types = list(map(_get_type, leaves))
        return _TracedFunction(body, result, leaves, structure, types)

    @contextmanager
    def _isolate_body(self, arguments: Sequence[Any]) -> Iterator[None]:
        """Reject effects of a body on outer tensors, and later uses of its own tensors."""
        tracer = self.tracer
        get_alias, wrap_alias = tracer.get_alias, tracer.wrap_alias
        local_tensors = [x for x in arguments if isinstance(x, TracedTensor)]
        local_aliases: set[Alias] = set()
        initial_versions: dict[Alias, int] = {}

        def record_version(tensor: Tensor) -> Alias:
            alias = get_alias(tensor)
            owner = alias.owner or alias
            if owner not in local_aliases or owner in tracer.source_values:
                initial_versions.setdefault(owner, owner.version)
            return alias

        def record_tensor(alias: Alias, requires_grad: bool = False) -> TracedTensor:
            local_aliases.add(alias)
            local_tensors.append(wrap_alias(alias, requires_grad))
            return local_tensors[-1]

        initial_counts = self._count_autograd_effects()
        read_count = len(tracer.deferred_reads)
        with (
            internals.patching.replace_attribute(tracer, "get_alias", record_version),
            internals.patching.replace_attribute(tracer, "wrap_alias", record_tensor),
        ):
            yield
            for deferred_read in tracer.deferred_reads[read_count:]:
                deferred_read()
        del tracer.deferred_reads[read_count:]
        tracer.resolve_pending_activity()
        torch.clear_autocast_cache()  # it holds tensors of the body
        if any(owner.version != version for owner, version in initial_versions.items()):
            tracer.raise_unsupported(
                "a function of torch.cond or scan writes to an operand or an outer "
                "tensor, such as a running mean. Return the new value instead"
            )
        if self._count_autograd_effects() != initial_counts:
            tracer.raise_unsupported(
                "tensor hooks, retain_grad(), .data and changes of requires_grad are not "
                "supported inside torch.cond or scan"
            )
        for tensor in local_tensors:
            alias = tensor.alias
            if alias not in tracer.source_values and alias.value.literal is None:
                tensor.alias = _ExpiredAlias(alias.value)

    def _count_autograd_effects(self) -> list[int]:
        tracer = self.tracer
        return [
            len(tracer.hooks),
            len(tracer.data_aliases),
            len(tracer.rebound_tensors),
            len(tracer.frozen_leaves),
            len(tracer.activated_inputs),
            len(tracer.detached_inputs),
            len(self.tape.annotations.retained),
        ]


def _get_type(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape), leaf.dtype, leaf.device
    return leaf
