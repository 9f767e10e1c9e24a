"""Describes the inputs, outputs and nodes of the built graphs."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple


class Kind(StrEnum):
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"
    INPUT = "input"
    MUTATION = "mutation"
    OUTPUT = "output"
    SAVED = "saved"
    TANGENT = "tangent"
    GRADIENT = "gradient"


@dataclass(frozen=True)
class Slot:
    """One input or output of a graph."""

    kind: Kind
    #: The name of the FX node.
    name: str
    #: A parameter's path, an argument's name or an output's index. A gradient, tangent
    #: or mutation has the target that it belongs to, and so has a saved input.
    target: str | int | None


@dataclass(frozen=True)
class Signature:
    """The joint graph takes the forward's inputs, then the tangents. It returns the
    mutations, the outputs, then the gradients."""

    forward_inputs: tuple[Slot, ...]
    forward_outputs: tuple[Slot, ...]
    backward_inputs: tuple[Slot, ...]
    backward_outputs: tuple[Slot, ...]


class NodeInfo(NamedTuple):
    """What `node.meta["gradsmith"]` holds."""

    phase: Literal["forward", "backward"]
    module: str = ""
    source: tuple[str, int] | None = None
    #: The name of the forward node whose gradient this node helps to compute.
    forward: str | None = None
    rule: str | None = None
    fallback: str | None = None
    #: Whether the forward saves this value for the backward.
    saved: bool = False
