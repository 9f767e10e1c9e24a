"""Marks the steps that a model records inside `torch.utils.checkpoint`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, noop_context_fn

from gradsmith.graph.ir.node import CheckpointInfo, Node
from gradsmith.graph.ir.traversal import collect_leaves, get_storage_owner
from gradsmith.graph.tracing.tracer import Tracer

_RECOMPUTE_POLICIES = (
    CheckpointPolicy.MUST_RECOMPUTE,
    CheckpointPolicy.PREFER_RECOMPUTE,
    False,
)


@contextmanager
def mark_region(tracer: Tracer) -> Iterator[set[Node | None]]:
    """Put the steps recorded in this context into a new region, around their own.

    Yields a set, to which the caller adds the nodes whose outputs the region saves.
    """
    steps, summaries = tracer.tape.steps, tracer.tape.annotations.checkpoints
    start, saved_nodes = len(steps), set[Node | None]()
    yield saved_nodes
    region, saved_indices = len(summaries), []
    for index, step in enumerate(steps[start:], start):
        inner = step.provenance.checkpoint
        value_scope = (region, *inner.value_scope)
        if isinstance(step, Node) and step in saved_nodes:
            value_scope = ()
            saved_indices.append(index)
        info = CheckpointInfo((region, *inner.regions), value_scope)
        provenance = step.provenance._replace(checkpoint=info)
        if isinstance(step, Node):
            step.provenance = provenance
        else:
            steps[index] = step._replace(provenance=provenance)
    summaries.append((start, len(steps), *saved_indices))


def trace_checkpoint(
    tracer: Tracer,
    original: Callable[..., Iterator[None]],
    *args: Any,
    context_fn: Callable[[], tuple[Any, Any]],
    **options: Any,
) -> Iterator[None]:
    """Run `original`, the generator of a non-reentrant checkpoint, in a new region."""

    def make_contexts() -> tuple[Any, Any]:
        forward_context, recompute_context = context_fn()
        if hasattr(forward_context, "policy_fn"):
            policy = _observe_policy(tracer, forward_context.policy_fn, saved_nodes)
            forward_context.policy_fn = policy
        return forward_context, recompute_context

    with mark_region(tracer) as saved_nodes:
        options["context_fn"] = (
            context_fn if context_fn is noop_context_fn else make_contexts
        )
        yield from original(*args, **options)


def _observe_policy(
    tracer: Tracer, policy: Callable[..., Any], saved_nodes: set[Node | None]
) -> Callable[..., Any]:
    """Return a policy that adds the nodes that `policy` saves to `saved_nodes`."""

    def apply_policy(context: Any, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        if policy(context, *args, **kwargs) not in _RECOMPUTE_POLICIES:
            for tensor in collect_leaves(Tensor, context.op_output):
                saved_nodes.add(get_storage_owner(tracer.get_alias(tensor).value).node)
        return CheckpointPolicy.MUST_RECOMPUTE  # PyTorch need not cache traced tensors

    return apply_policy
