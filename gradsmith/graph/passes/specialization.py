"""Selects build options for a partition that only `module()` runs, and no user sees."""

from dataclasses import replace

from gradsmith.graph.autodiff.program import Program
from gradsmith.graph.ir.node import Node
from gradsmith.graph.tracing.options import LSTM_OP, BuildOptions


def specialize_options(program: Program, uses_inductor: bool) -> BuildOptions:
    """Return the options that make `module()` fastest, which may be those of `program`.

    A program that trades time for memory keeps the partition that its report describes,
    and a training step has no backward to partition.
    """
    options = program.options
    has_budget = options.memory_budget is not None
    if has_budget or program.tape.annotations.checkpoints or options.updates_in_place:
        return options
    has_lstm = any(
        type(step) is Node and step.op.name == LSTM_OP for step in program.tape.steps
    )
    return replace(options, fills_lstm_workspace=has_lstm, is_compiled=uses_inductor)
