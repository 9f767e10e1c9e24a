"""The autograd nodes of one segment.

The first node holds the saved values and starts the backward. A segment with several
groups of gradients has a chain of further nodes, each of which continues the backward for
one group. Autograd thus accumulates and frees a group before the next one is computed.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.graph.autodiff.reverse_mode import is_materializing_function
from gradsmith.graph.passes.segments import ViewPath, trace_reference
from gradsmith.graph.runtime.forward_runner import CallState, call_without_modes
from gradsmith.graph.runtime.second_order import (
    DifferentiableBackward,
    GradientTarget,
    RunnerFactory,
    find_exposed_outputs,
)
from gradsmith.graph.runtime.segment_backward import (
    GradientStream,
    Indices,
    SegmentBackward,
)
from gradsmith.graph.tracing.tape import REFERENCE


class SegmentRunner:
    """Makes the autograd nodes that run `backward`."""

    def __init__(self, backward: SegmentBackward, make_runner: RunnerFactory) -> None:
        self._backward, self._make_runner = backward, make_runner
        self._runner = runner = backward.runner
        self.segment = segment = backward.segment
        #: The indices of the results that the first node returns.
        self.differentiable_outputs = backward.tangent_indices
        #: The keys of the segment's inputs that the nodes are attached to.
        self.edges = backward.edges
        offsets = accumulate(map(len, backward.edge_groups), initial=0)
        self._first_group, *self._later_groups = [slice(*x) for x in pairwise(offsets)]
        values = [argument.value for argument in backward.saved_inputs]
        indices = {value: index for index, value in enumerate(runner.partition.saved)}
        self._saved_indices = [indices[value] for value in values]
        self._runs_without_grads = any(map(is_materializing_function, segment.steps))
        self._scalar_indices = [
            index for index, value in enumerate(values) if value.layout is None
        ]
        self._references: list[tuple[int, ViewPath]] = [
            (index, path)
            for index, value in enumerate(values if runner.references else ())
            if (path := trace_reference(value, runner.references))
        ]
        result_values = runner.partition.forward.outputs
        result_indices = {
            result_values[index].value: index
            for index in reversed(self.differentiable_outputs)
        }
        #: Maps the result index of each output that the backward reads to its saved index.
        self._saved_outputs = {
            result_indices[value]: index
            for index, value in enumerate(values)
            if value in result_indices and value.node is not None
        }
        get_first_value = runner.program.tape.annotations.get_first_value
        input_values = {argument.value for argument in runner.program.inputs}
        #: The values of the edges that come from other segments, by index in `edges`.
        self._result_edges = {
            index: segment.inputs[key].value
            for index, key in enumerate(self.edges)
            if get_first_value(segment.inputs[key].value) not in input_values
        }

    @cached_property
    def _differentiable_backward(self) -> DifferentiableBackward:
        edge_values = list(self._result_edges.values())
        return DifferentiableBackward(self._backward, edge_values, self._make_runner)

    def attach(
        self,
        results: list[Any],
        saved: Sequence[Any],
        state: CallState,
        edges: list[Any],
    ) -> None:
        """Replace this segment's `results` with tensors that are attached to `edges`."""
        targets = [GradientTarget.apply(edges[index]) for index in self._result_edges]
        tokens: tuple[Tensor, ...] = ()
        for group in reversed(self._later_groups):
            tokens = (
                _ContinuationFunction.apply(edges[0].device, *edges[group], *tokens),
            )
        attached = _SegmentFunction.apply(
            self, (results, saved, state, targets), *edges[self._first_group], *tokens
        )
        for index, tensor in zip(self.differentiable_outputs, attached, strict=True):
            results[index] = tensor

    def save_values(
        self, ctx: Any, values: Sequence[Any], state: CallState, outputs: list[Tensor]
    ) -> None:
        """Save the segment's `values` on `ctx`. Those among `outputs` keep their history."""
        saved = [values[index] for index in self._saved_indices]
        for index, saved_index in self._saved_outputs.items():
            saved[saved_index] = outputs[self.differentiable_outputs.index(index)]
        unchecked = {index: saved[index] for index in self._scalar_indices}
        for index, path in self._references if state.caller_inputs else ():
            assert state.caller_inputs is not None and path.base.node is not None
            input_index = self._runner.references[path.base]
            if (
                state.caller_inputs[input_index].stride()
                == state.inputs[input_index].stride()
                or not path.views
            ):
                saved[index] = path.replay(state.caller_inputs[input_index], {})
            if path.base.node.op is REFERENCE:
                unchecked[index] = saved[index]
        for index in unchecked:
            saved[index] = None
        ctx.unchecked = unchecked
        ctx.save_for_backward(*saved)

    def start_backward(self, ctx: Any, tangents: list[Any]) -> GradientStream | None:
        """Return the gradients of the node `ctx`, or None without any. Empties `tangents`."""
        grads = {
            index: tensor
            for index, tensor in zip(self.differentiable_outputs, tangents, strict=True)
            if tensor is not None
        }
        tangents.clear()
        if not grads and not self._runs_without_grads:
            return None
        # As in eager, a node that saves nothing can run again without `retain_graph`.
        saved = list(ctx.saved_tensors) if self._saved_indices else []
        if torch.is_grad_enabled():
            outputs = {key: saved[index] for key, index in self._saved_outputs.items()}
            return self._differentiable_backward.run_backward(
                ctx.state,
                grads,
                self._find_required_edges(ctx),
                ctx.gradient_targets,
                outputs | find_exposed_outputs(ctx),
            )
        for index, value in ctx.unchecked.items():
            saved[index] = value
        if saved and not internals.autograd.is_graph_retained():
            ctx.maybe_clear_saved_tensors()
            del ctx.state, ctx.unchecked
        # A callback runs only if eager would run it.
        required_edges = (
            self._find_required_edges(ctx)
            if self._backward.has_callbacks
            else self.edges
        )
        make_zeros = partial(self._make_zero_tangent, ctx)
        return self._backward.start_backward(saved, grads, required_edges, make_zeros)

    def _make_zero_tangent(self, ctx: Any, index: int) -> Tensor:
        shape, dtype, device = ctx.output_layouts[
            self.differentiable_outputs.index(index)
        ]
        return torch.zeros(shape, dtype=dtype, device=device)

    def _find_required_edges(self, ctx: Any) -> Indices:
        """Return the keys of the edges that the running backward pass follows."""
        return tuple(
            key
            for key, node in zip(self.edges, self._iterate_edge_nodes(ctx), strict=True)
            if internals.autograd.is_node_scheduled(node)
        )

    def _iterate_edge_nodes(self, ctx: Any) -> Iterator[Any]:
        """Yield the autograd node at the end of each edge, or None if it has none."""
        for keys in self._backward.edge_groups:
            nodes = (
                [node for node, _ in ctx.next_functions] if ctx else [None] * len(keys)
            )
            yield from nodes[: len(keys)]
            ctx = nodes[-1] if nodes else None

    def collect_gradients(self, ctx: Any, stream: GradientStream | None) -> list[Any]:
        """Return the gradient of each tensor input of the first node `ctx`."""
        if stream is None:
            return [None] * len(ctx.next_functions)
        gradients = list(call_without_modes(next, stream))
        if self._later_groups:
            token: Any = torch.empty(0, dtype=_TOKEN_DTYPE, device=ctx.token_device)
            token.gradient_stream = stream
            gradients.append(token)
        return gradients


_TOKEN_DTYPE = torch.float32


class _SegmentFunction(torch.autograd.Function):
    #: The engine passes the tangents in a list, so that each is freed after its last use.
    boxed_grads_call = True

    @staticmethod
    def forward(ctx: Any, segment: SegmentRunner, call: Any, *edges: Tensor) -> Any:
        results, saved, ctx.state, ctx.gradient_targets = call
        ctx.segment = segment
        ctx.token_device = edges[0].device if edges else None
        ctx.set_materialize_grads(False)
        # A distinct tensor can be modified in place, and gets its own tangent.
        attached = [results[index].detach() for index in segment.differentiable_outputs]
        segment.save_values(ctx, saved, ctx.state, attached)
        ctx.output_layouts = [
            (tensor.shape, tensor.dtype, tensor.device) for tensor in attached
        ]
        return tuple(attached)

    @staticmethod
    def backward(ctx: Any, *arguments: Any) -> Any:
        (tangents,) = arguments
        stream = ctx.segment.start_backward(ctx, tangents)
        return None, None, *ctx.segment.collect_gradients(ctx, stream)


class _ContinuationFunction(torch.autograd.Function):
    """Returns an empty token, whose gradient carries the stream of the previous node.

    The stream thus belongs to one backward pass, and is freed if that pass ends early.
    The inputs are the edges of one group, then the token of the next node, if any.
    """

    @staticmethod
    def forward(ctx: Any, device: torch.device, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.input_count = len(inputs)
        return torch.empty(0, dtype=_TOKEN_DTYPE, device=device)

    @staticmethod
    def backward(ctx: Any, *arguments: Any) -> Any:
        (token,) = arguments
        if token is None:
            return (None,) * (1 + ctx.input_count)
        gradients = call_without_modes(next, token.gradient_stream)
        if len(gradients) < ctx.input_count:
            return None, *gradients, token
        return None, *gradients
