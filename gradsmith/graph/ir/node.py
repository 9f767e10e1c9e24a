"""The values, nodes and custom gradients of the graph IR."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.operators import Operator

#: The numbers of nested calls of `torch.utils.checkpoint`, outermost first.
type RegionPath = tuple[int, ...]


class CheckpointInfo(NamedTuple):
    """The checkpoint regions of a forward node, which its backward nodes inherit."""

    regions: RegionPath = ()
    #: The prefix of `regions` that recomputes the outputs, before one whose policy saves them.
    value_scope: RegionPath = ()


class NodeProvenance(NamedTuple):
    """The provenance of a node. `forward` to `orders_left` apply only to backward nodes."""

    module: str = ""
    source: tuple[str, int] | None = None
    forward: Value | None = None
    rule: str | None = None
    fallback: str | None = None
    #: The number of further differentiations allowed; None means unlimited.
    orders_left: int | None = None
    checkpoint: CheckpointInfo = CheckpointInfo()

    def __str__(self) -> str:
        location = "{}:{}".format(*self.source) if self.source else "an unknown line"
        return f"{location} (in `{self.module}`)" if self.module else location


class Value:
    """An SSA value: an immutable tensor or a symbolic number."""

    __slots__ = ("layout", "number", "node", "path", "active", "literal")

    def __init__(
        self, layout: Any, node: Node | None = None, path: tuple[int, ...] = ()
    ) -> None:
        #: None for a number.
        self.layout: Layout = layout
        self.number: Any = None
        #: None for an input of the graph.
        self.node = node
        #: The indices of this value within the nested result of `node`.
        self.path = path
        #: Whether a gradient can flow from this value to a tensor that requires grad.
        self.active = False
        #: The contents of a tensor literal, such as `torch.tensor([1, 2])`.
        self.literal: torch.Tensor | None = None


class Node:
    """One call of one operator. `args` and `kwargs` hold Values in place of tensors."""

    __slots__ = (
        *("op", "args", "kwargs", "inputs", "result", "outputs", "provenance"),
        "has_effect",
        "defines_symbols",
    )

    def __init__(
        self,
        op: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[Value],
        provenance: NodeProvenance,
    ) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.inputs = inputs
        self.provenance = provenance
        #: The result of the operator, with Values in place of tensors.
        self.result: Any = None
        self.outputs: list[Value] = []
        #: Whether this node introduces the symbol of a data-dependent size.
        self.defines_symbols = False
        #: Whether the node is live even if unused. Random nodes advance the RNG state.
        self.has_effect = op.has_effect or (
            op.is_random and op.consumes_rng(args, kwargs)
        )


type Gradients = Sequence[Value | None]


class CustomGradient[TracerT = Any](NamedTuple):
    """A step that computes nothing, but propagates gradients from `outputs` to `inputs`."""

    inputs: list[Value]
    outputs: list[Value]
    provenance: NodeProvenance
    #: Takes the tracer, `saved` and the output gradients. None is the identity.
    backward: Callable[[TracerT, list[Value], Gradients], Gradients] | None = None
    saved: Sequence[Value] = ()
    #: The name under which `backward` is listed as a fallback.
    name: str = ""
    #: False if `backward` only replays gradients that were built earlier.
    is_fallback: bool = True


Step = Node | CustomGradient
