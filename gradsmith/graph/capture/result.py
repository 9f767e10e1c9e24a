"""The result of a capture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradsmith.graph.autodiff.program import Program
from gradsmith.graph.capture.arguments import Arguments
from gradsmith.graph.capture.tensor_effects import TensorEffects
from gradsmith.graph.capture.tensor_state import LiftedInput, TensorRecord
from gradsmith.graph.ir.pytree import Structure
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.python_state.side_effects import SideEffects
from gradsmith.graph.python_state.snapshot import StateSnapshot


@dataclass
class StateReads:
    """Everything that a trace read besides the values of its inputs."""

    snapshot: StateSnapshot
    #: The tensors that are reachable from the state or were lifted, by id.
    state_tensors: dict[int, TensorRecord]
    #: One for each leaf of the arguments; None for a dynamic integer.
    arguments: list[TensorRecord | None]
    autocast: dict[str, torch.dtype]
    #: The result of each getter of a global setting that the model may depend on.
    settings: dict[Callable[[], Any], Any]
    reads_grad_mode: bool
    #: The reads and effects that no guard covers. If any, the trace is not reused.
    unguarded: list[str]


@dataclass
class CaptureResult:
    """A program, and how a call of the model maps onto it."""

    model: Callable[..., Any]
    program: Program
    arguments: Arguments
    #: One for each input of the program.
    sources: list[LiftedInput]
    #: For each mutation: its input's index, and whether it was an assignment.
    mutations: list[tuple[int, bool]]
    modules: dict[nn.Module, str]
    #: The modules that a plain function called.
    roots: dict[str, nn.Module]
    #: The names of the inputs that get a gradient, if the caller chose them.
    wrt: list[Any] | None
    #: The call's effects on tensors, besides the values that it computes.
    tensor_effects: TensorEffects
    reads: StateReads
    effects: SideEffects
    #: The grad mode in which the trace started, and the one that the model left.
    initial_grad_mode: bool
    final_grad_mode: bool
    #: The containers around the outputs.
    output_structure: Structure
    #: If the model stores tensors in Python state: this capture with those as its last
    #: outputs.
    extended: CaptureResult | None = None

    def release_arguments(self) -> None:
        """Drop the references to the call's tensors, which keep its autograd graph alive."""
        self.arguments.release_tensors()
        for source in self.sources:
            if source.graph_argument.kind == Kind.INPUT:
                source.real = None
