"""Random programs of views, writes and arithmetic match eager's values and gradients."""

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.compare import assert_matches_eager, make_sample, observe_step


def call_without_grad(function):
    with torch.no_grad():
        return function()


# Each operation takes two 4 x 4 tensors and returns one.
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: (a * 0.5).tanh() - b,
    lambda a, b: a @ b / 4,
    lambda a, b: a.t(),
    lambda a, b: a.clone(),
    lambda a, b: a.contiguous(),
    lambda a, b: a.detach(),
    lambda a, b: a.reshape(2, 8).reshape(4, 4),
    lambda a, b: a[1].expand(4, 4) * 1,
    lambda a, b: torch.cat([a[2:], b[:2]]),
    lambda a, b: torch.nn.functional.dropout(a, 0.25),
    lambda a, b: torch.nn.functional.hardtanh(a),
    lambda a, b: torch.ones(4, 4, dtype=a.dtype),
    lambda a, b: a.add_(b * 2),
    lambda a, b: a.copy_(b.sin()),
    lambda a, b: (a[1:3].mul_(3), a)[1],
    lambda a, b: (a[:, 2].copy_(b[0] + 1), a)[1],
    lambda a, b: (a.diagonal().zero_(), a)[1],
    lambda a, b: call_without_grad(lambda: a.sub_(0.25)),
]
instruction_strategy = st.tuples(
    st.sampled_from(OPERATIONS), st.integers(1, 4), st.integers(1, 4)
)


@settings(max_examples=250, derandomize=True, deadline=None)
@given(st.lists(instruction_strategy, min_size=2, max_size=9), st.booleans())
def test_random_program_matches_eager(instructions, primitives):
    def run_program(x, y):
        values = [x * 1, y * 1, x + y, x.cos()]
        for operation, left_offset, right_offset in instructions:
            values.append(operation(values[-left_offset], values[-right_offset]))
        return values[-1], values[-2] * values[-4]

    try:
        observe_step(run_program, None, (make_sample(4, 4), make_sample(4, 4)), {})
    except RuntimeError:  # the program overwrote a tensor that eager saved
        assume(False)
    assert_matches_eager(
        run_program,
        (make_sample(4, 4), make_sample(4, 4, phase=2)),
        primitives=primitives,
    )
