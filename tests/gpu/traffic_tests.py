"""Counts the bytes that the built-in ops move, from the addresses in the interpreter.

A cache serves a program's second read of an address, and all but the first read of a
tensor that is broadcast across rows. Neither is counted.
"""

import collections

import numpy
import pytest
import torch
from triton.runtime import interpreter

from gradsmith import ops
from gradsmith.gpu.executors import InterpreterExecutor
from gradsmith.gpu.program import override_executor
from tests.gpu.built_in_cases import CASES, make_arguments

#: An H100 has 132 processors, so this is the ratio of 8,448 rows on one.
ROWS_PER_PROCESSOR = 64


class TrafficCounter:
    def __init__(self, cached_tensors):
        self.cached_ranges = [(x.data_ptr(), x.nbytes) for x in cached_tensors]
        self.accesses = collections.defaultdict(list)
        self.launch_index = 0

    def record(self, kind, pointers, mask):
        addresses = pointers.data[numpy.broadcast_to(mask.data, pointers.data.shape)]
        if not addresses.size:
            return
        is_cached = any(0 <= int(addresses[0]) - a < n for a, n in self.cached_ranges)
        program = None if is_cached else interpreter.interpreter_builder.grid_idx
        size = pointers.get_element_ty().primitive_bitwidth // 8 or 1
        self.accesses[kind, size, self.launch_index, program].append(addresses)

    @property
    def byte_count(self):
        return sum(
            size * numpy.unique(numpy.concatenate(addresses)).size
            for (_, size, *_), addresses in self.accesses.items()
        )


def instrument_interpreter(monkeypatch, counter):
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store
    set_grid = builder.set_grid_dim

    def count_load(self, pointers, mask, *arguments):
        counter.record("load", pointers, mask)
        return load(self, pointers, mask, *arguments)

    def count_store(self, pointers, values, mask, *arguments):
        counter.record("store", pointers, mask)
        return store(self, pointers, values, mask, *arguments)

    def count_launch(self, *sizes):
        counter.launch_index += 1
        return set_grid(self, *sizes)

    monkeypatch.setattr(builder, "create_masked_load", count_load)
    monkeypatch.setattr(builder, "create_masked_store", count_store)
    monkeypatch.setattr(builder, "set_grid_dim", count_launch)


@pytest.mark.parametrize("width", [1024, 8192])
@pytest.mark.parametrize("name", CASES)
def test_op_moves_little_more_than_its_operands(monkeypatch, name, width):
    # Only the partial sums of a weight's gradient depend on the number of rows.
    shape = (2, ROWS_PER_PROCESSOR // 2 if "w" in CASES[name][1] else 2, width)
    arguments = make_arguments(name, shape, torch.bfloat16, "cpu")
    kinds = dict(zip(arguments, CASES[name][1], strict=True))
    counter = TrafficCounter([x for x in arguments if kinds[x] in "wp"])
    instrument_interpreter(monkeypatch, counter)
    leaves = [x for x in arguments if x.requires_grad]
    with override_executor(InterpreterExecutor()):
        outputs = getattr(ops, name)(*arguments)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.autograd.grad(outputs, leaves, list(map(torch.randn_like, outputs)))
    # The backward of a linear op does not read the tensor that it differentiates.
    is_linear = name == "rotary_embedding"
    residuals = arguments[1:] if is_linear else arguments
    operands = [*arguments, *outputs, *outputs, *residuals, *leaves]
    if name == "add_rms_norm":  # Both addends receive the same gradient.
        operands.pop(0)
    ratio = counter.byte_count / sum(tensor.nbytes for tensor in operands)
    print(f"{name} at width {width} moves {ratio:.3f} times the bytes of its operands")
    assert 0.5 < ratio <= 1.1
