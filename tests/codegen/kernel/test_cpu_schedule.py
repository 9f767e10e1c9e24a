"""The loops, scratch buffers and memoized values of a CPU kernel."""

from gradsmith.codegen.kernel.cpu_schedule import schedule_kernel
from gradsmith.codegen.kernel.ir import Opcode
from tests.support.kernels import lower_kernels


def schedule_loops(directory, formula):
    (kernel,) = lower_kernels(directory, formula)
    stages = schedule_kernel(kernel).stages
    return [loop for stage in stages for loop in stage.loops.values()]


def test_expensive_value_of_two_loops_is_materialized(tmp_path):
    first, second = schedule_loops(tmp_path, "out = exp(a) / sum(exp(a), [-1], True)")
    assert [value.opcode for value in first.materialized_values] == [Opcode.EXP]
    assert second.loaded_values == first.materialized_values


def test_cheap_value_of_two_loops_is_recomputed(tmp_path):
    loops = schedule_loops(tmp_path, "out = (a + b) / sum(a + b, [-1], True)")
    assert [loop.materialized_values for loop in loops] == [[], []]


def test_independent_reductions_share_a_loop(tmp_path):
    (loop,) = schedule_loops(tmp_path, "out = sum(a, [-1], True) * amax(b, [-1], True)")
    assert [value.opcode for value in loop.reductions] == [Opcode.SUM, Opcode.AMAX]


def test_only_a_function_of_a_single_input_is_memoized(tmp_path):
    (loop,) = schedule_loops(tmp_path, "out = tanh(a) * exp(a * b)")
    assert [value.opcode for value in loop.memoized_values] == [Opcode.TANH]
