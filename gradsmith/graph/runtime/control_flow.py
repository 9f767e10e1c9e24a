"""Runs `torch.cond` and `scan` in `module()`, on compiled bodies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from gradsmith.graph.ir.control_flow import ScanOperator
from gradsmith.graph.ir.graph import Subgraph
from gradsmith.graph.ir.operators import Operator
from gradsmith.graph.passes.body_simplification import simplify_body

type CompiledBody = Callable[[list[Any]], Sequence[Any]]


def make_control_flow_kernel(
    op: Operator, compile_body: Callable[[Subgraph], CompiledBody]
) -> Callable[..., Sequence[Any]]:
    """Return a function that takes the arguments of a node of `op`, and runs its bodies."""
    bodies = [compile_body(simplify_body(body)) for body in op.bodies]
    if isinstance(op, ScanOperator):
        return partial(_run_scan, op, *bodies)
    return partial(_run_cond, *bodies)


def _run_cond(
    run_true: CompiledBody, run_false: CompiledBody, predicate: Any, *operands: Any
) -> Sequence[Any]:
    return (run_true if predicate else run_false)(list(operands))


def _run_scan(op: ScanOperator, run_body: CompiledBody, *inputs: Any) -> Sequence[Any]:
    carries, sequences, invariants = op.split_inputs(inputs)
    length, carry_count = len(sequences[0]), op.carry_count
    if not length:  # one iteration on zeros gives the shapes of the outputs
        zeros = [sequence.new_zeros(sequence.shape[1:]) for sequence in sequences]
        outputs = run_body(carries + zeros + invariants)[carry_count:]
        return [*map(torch.clone, carries), *_allocate_stacks(outputs, 0)]
    stacks = []
    for index in range(length):
        results = run_body([*carries, *[x[index] for x in sequences], *invariants])
        carries, outputs = list(results[:carry_count]), results[carry_count:]
        if not index:
            stacks = _allocate_stacks(outputs, length)
        for stack, output in zip(stacks, outputs, strict=True):
            stack[index].copy_(output)
    return carries + stacks


def _allocate_stacks(
    outputs: Sequence[torch.Tensor], length: int
) -> list[torch.Tensor]:
    return [output.new_empty(length, *output.shape) for output in outputs]
