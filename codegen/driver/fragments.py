"""Renders one lowered op into a fragment, the unit of caching."""

from gradsmith.codegen.driver.target import Fragment
from gradsmith.codegen.driver.targets import TARGETS
from gradsmith.codegen.formula.ir.function import Fusion, LoweredOp
from gradsmith.codegen.formula.ir.node import allow_deep_recursion
from gradsmith.codegen.formula.schedule.scheduler import (
    ScheduleLimitError,
    schedule_body,
)
from gradsmith.codegen.fusion.pipeline import fuse_op
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.targets.declarations import collect_declarations
from gradsmith.codegen.targets.op_metadata import build_op_metadata


@allow_deep_recursion()
def render_fragment(
    fragment: Fragment, lowered: LoweredOp, catalog: Catalog, class_prefix: str
) -> None:
    """Render `lowered` into `fragment`. Its class names start with `class_prefix`."""
    if lowered.op.is_helper and not lowered.forward:  # It is always inlined.
        return
    fusions = fuse_op(lowered, catalog).items()
    lowered.fusions = {
        phase: _discard_unprintable_fusion(fusion) for phase, fusion in fusions
    }
    if not lowered.op.is_helper:
        fragment.declarations = collect_declarations(lowered)
        fragment.op_metadata = build_op_metadata(lowered, catalog)
    for target in TARGETS:
        target.render_op(fragment, lowered, catalog, class_prefix)


def _discard_unprintable_fusion(fusion: Fusion) -> Fusion:
    """Return `fusion`, or an unfused result if its body cannot be scheduled.

    `check_specs` does not fuse, so fusion must not reject a spec that it accepts.
    """
    try:
        if fusion.body:
            schedule_body(fusion.body)
    except (ScheduleLimitError, RecursionError):
        return Fusion(None, "not fused: the formula is too large")
    return fusion
