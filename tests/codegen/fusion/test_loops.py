"""Which loops become one kernel, and what `gradsmith ops` says of the others."""

import pytest

from gradsmith.codegen.driver.check import get_valid_ops
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.lowering.lower_op import lower_op
from gradsmith.codegen.fusion.pipeline import fuse_op
from gradsmith.codegen.kernel.loop_ir import Role
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine
from gradsmith.codegen.spec.source_files import read_sources
from tests.native.loop_formulas import FORMULAS
from tests.support.specs import format_op_spec, write_file


def fuse_spec(directory, spec):
    catalog = Catalog(
        read_sources([write_file(directory, spec)]), "ops", DiagnosticEngine()
    )
    (op,) = get_valid_ops(catalog)
    return fuse_op(lower_op(op, catalog), catalog)


def fuse_step(directory, next_state):
    formula = (
        "state = torch.zeros_like(x[0])\n"
        "for t in range(len(x)):\n"
        f"    state = {next_state}\n"
        "out = state"
    )
    return fuse_spec(directory, format_op_spec(formula, "(Tensor x, Tensor w)"))


def list_nodes(fusion, kind):
    return (
        [node for node in fusion.body.nodes if node.kind is kind] if fusion.body else []
    )


@pytest.mark.parametrize("name", FORMULAS)
def test_no_loop_remains_outside_the_kernels(tmp_path, name):
    for fusion in fuse_spec(tmp_path, FORMULAS[name].spec).values():
        assert (
            fusion.outcome.startswith("fused into") and "whole loop" in fusion.outcome
        )
        assert list_nodes(fusion, OpKind.LOOP_LAUNCH)
        assert not list_nodes(fusion, OpKind.LOOP)


@pytest.mark.parametrize(
    ("next_state", "has_replay"),
    [("state * w + x[t]", True), ("state / 2 + x[t] * w", False)],
)
def test_backward_replays_only_states_that_it_reads(tmp_path, next_state, has_replay):
    (launch,) = list_nodes(
        fuse_step(tmp_path, next_state)["backward"], OpKind.LOOP_LAUNCH
    )
    kernel = launch.attr
    assert kernel.is_reversed and bool(kernel.replay) == has_replay
    assert kernel.output_roles == (Role.STATE, Role.INVARIANT, Role.SEQUENCE)


@pytest.mark.parametrize(
    ("next_state", "reason"),
    [
        ("state @ w + x[t]", "no row kernel for its m"),
        (
            "state - state.mean(0, keepdim=True) + x[t] * w",
            "no row kernel for its mean",
        ),
        ("state + state.sum() * w + x[t]", "no row kernel for its sum"),
        ("state + (x[t] * w - state) / (t + 1)", "uses the index"),
        ("state + x[2 * t] * w", "uses the index"),
        ("torch.cat([state[..., 1:], x[t][..., :1] * w], -1)", "because"),
    ],
)
def test_other_loops_are_reported_in_both_directions(tmp_path, next_state, reason):
    fusions = fuse_step(tmp_path, next_state)
    assert reason in fusions["forward"].outcome
    for fusion in fusions.values():
        assert "a loop is not one kernel" in fusion.outcome
        assert not list_nodes(fusion, OpKind.LOOP_LAUNCH)


def test_outcome_states_the_condition_on_a_positive_dim(tmp_path):
    fusions = fuse_step(tmp_path, "x[t] + w * state.amax(1, keepdim=True)")
    assert all(
        "if dimension 1 is last" in fusion.outcome for fusion in fusions.values()
    )
