"""Interval analysis, compared with the results of generated programs."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsmith.extract.analysis.value_ranges import propagate_ranges
from gradsmith.extract.format.program import Call, Program
from gradsmith.extract.format.tensor_meta import TensorMeta
from tests.extract.helpers import PROPERTY_SETTINGS, run_program

CALL_TEMPLATES = [
    *[
        (f"{op}.default", ["a"])
        for op in ["neg", "abs", "relu", "sigmoid", "tanh", "reciprocal", "hardtanh"]
    ],
    *[(f"{op}.Tensor", ["a", "b"]) for op in ["add", "sub", "mul", "div", "rsub"]],
    *[(f"{op}.default", ["a", "b"]) for op in ("maximum", "minimum")],
    ("add.Scalar", ["a", 2, -3]),
    ("clamp.default", ["a", None, 1]),
    ("clamp.default", ["a", -2]),
    ("clamp.Tensor", ["a", None, "b"]),
    ("clamp.Tensor", ["a", "b"]),
    ("cumsum.default", ["a", 0]),
    ("pow.Tensor_Scalar", ["a", 2]),
    ("pow.Tensor_Scalar", ["a", 3]),
]


@settings(PROPERTY_SETTINGS, max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(CALL_TEMPLATES), st.integers(0, 9), st.integers(0, 9)
        ),
        max_size=5,
    ),
    st.integers(-3, 3),
)
def test_results_lie_within_inferred_ranges(call_specs, low):
    values = {
        "x": TensorMeta("x", (8,), "torch.float64", min_val=low, max_val=low + 4),
        "y": TensorMeta("y", (8,), "torch.float64"),
    }
    calls = []
    for (op, args), *operand_indices in call_specs:
        operands = dict(
            zip(
                "ab",
                (list(values)[index % len(values)] for index in operand_indices),
                strict=True,
            )
        )
        inputs, name = [
            operands[arg] for arg in args if arg in operands
        ], f"v{len(values)}"
        arguments = [operands.get(arg, arg) for arg in args]
        calls.append(
            Call(
                f"torch.ops.aten.{op}",
                op.split(".")[0],
                "",
                arguments,
                {},
                inputs,
                [name],
            )
        )
        values[name] = TensorMeta(name, (8,), "torch.float64")
    program = Program(["x", "y"], calls, list(values), values)
    assert Program.from_json(program.to_json()) == program
    x = torch.linspace(low, low + 4, 8, dtype=torch.float64)
    results = run_program(program, x, torch.linspace(20, -21, 8, dtype=torch.float64))
    for (lower_bound, upper_bound), result in zip(
        propagate_ranges(program).values(), results, strict=True
    ):
        finite = result[result.isfinite()]
        assert ((lower_bound - 1e-9 <= finite) & (finite <= upper_bound + 1e-9)).all()
