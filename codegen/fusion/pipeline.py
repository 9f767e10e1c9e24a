"""Runs the fusion passes on the forward and the backward of an op."""

from collections import Counter
from dataclasses import replace

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.frontend.statements import expand_composite
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.function import (
    INPUT,
    Body,
    Fusion,
    LoweredOp,
    Result,
    make_read,
)
from gradsmith.codegen.formula.ir.node import Node, is_random_call, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.decomposition import decompose_ops
from gradsmith.codegen.fusion.dimensions import assume_last_dims
from gradsmith.codegen.fusion.flattening import flatten_trailing_dims
from gradsmith.codegen.fusion.indexing import rewrite_row_indexing
from gradsmith.codegen.fusion.keepdim import keep_reduced_dims
from gradsmith.codegen.fusion.loop_bodies import fuse_loop_bodies
from gradsmith.codegen.fusion.loops.pipeline import LoopFusion
from gradsmith.codegen.fusion.partition import CHEAP_OPS, Partitioner, get_op_name
from gradsmith.codegen.fusion.specialization import (
    assume_non_empty,
    specialize_within_limit,
)
from gradsmith.codegen.fusion.summary import FusionSummary
from gradsmith.codegen.fusion.traversal import rewrite_with_shapes, select_roots
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.model import Op
from gradsmith.codegen.spec.types import TENSOR

_MAX_NODE_COUNT = 2000
#: The most launches and branches that are worth compiling for the case in which a `dim`
#: is not the last one.
_MAX_FALLBACK_SIZE = 6
#: The most kernels of one forward or backward, over all of its cases. The time of
#: generation and of the build grows with them.
_MAX_KERNEL_COUNT = 40


class _KernelLimitError(Exception):
    """Fusion has created more than `_MAX_KERNEL_COUNT` kernels."""


def fuse_op(lowered_op: LoweredOp, catalog: Catalog) -> dict[str, Fusion]:
    """Return the fusion results of a new op, under the keys "forward" and "backward"."""
    op, forward, rule = lowered_op.op, lowered_op.forward, lowered_op.rule
    if not op.defines_operator:
        return {}
    fusions, forward_loops = {}, None
    if forward is None or lowered_op.kernel:
        fusions["forward"] = Fusion(None, f"not fused: it runs {op.kernel}")
    else:
        forward_loops = LoopFusion(catalog, forward)
        fusions["forward"] = _fuse_body(catalog, op, forward_loops)
    if rule and rule.backward_op and rule.backward_op.invoke:
        fusions["backward"] = Fusion(None, "not fused: it runs what `invoke` names")
    elif rule and rule.gradients:
        primal_loops = None if rule.backward_op else forward_loops
        loops = LoopFusion(catalog, _assume_requested(rule.composite), primal_loops)
        fusions["backward"] = _fuse_body(catalog, op, loops)
    return fusions


def _assume_requested(body: Body) -> Body:
    """Return `body` with each gradient simplified for the case that it is requested."""
    names = dict(body.names)

    def simplify_result(result: Result) -> Result:
        def transform(node: Node, _: Node) -> Node | None:
            if node.kind is OpKind.LOOP:  # Each gradient would run its own copy of it.
                return node
            return builder.TRUE if node is result.condition else None

        if result.condition.kind is not OpKind.NEEDS:
            return result
        (root,) = rewrite_with_shapes([result.node], transform, names)
        return replace(result, node=root)

    return replace(body, results=list(map(simplify_result, body.results)), names=names)


def _fuse_body(catalog: Catalog, op: Op, loops: LoopFusion) -> Fusion:
    """Return `loops.body` with launches in place of its fusible regions, and a summary."""
    body = loops.body
    if len(body.nodes) > _MAX_NODE_COUNT:
        return Fusion(None, "not fused: the formula is too large")
    # Each level would multiply the cases, and with them the generation and build times.
    if not loops.fused_count and any(
        node.kind is OpKind.LOOP and node.free_variables for node in body.nodes
    ):
        return Fusion(None, "not fused: it has nested loops")
    if any(map(is_random_call, body.effect_nodes)):
        return Fusion(None, "not fused: its random draws must run in program order")
    context = LoweringContext(
        catalog,
        expand_composite,
        should_widen=True,
        assumes_real=True,
        names=dict(body.names),
    )
    try:
        try:
            roots, summary = _Fuser(context, op, body).fuse(body.roots)
        except _KernelLimitError:
            if not any(node.kind is OpKind.LOOP for node in body.nodes):
                raise
            roots, summary = _Fuser(context, op, body, fuses_steps=False).fuse(
                body.roots
            )
    except _KernelLimitError:
        return Fusion(
            None, f"not fused: it needs more than {_MAX_KERNEL_COUNT} kernels"
        )
    except RecursionError:
        return Fusion(None, "not fused: the formula is too deep")
    if not (summary.has_kernels or loops.fused_count):
        return Fusion(None, loops.describe(summary))
    results = [
        replace(result, node=root)
        for result, root in zip(body.results, roots, strict=True)
    ]
    return Fusion(
        Body(results, context.names, body.assumption, body.effects),
        loops.describe(summary),
    )


class _Fuser:
    """Fuses the results of one function, or of one step of a loop."""

    def __init__(
        self, context: LoweringContext, op: Op, body: Body, fuses_steps: bool = True
    ) -> None:
        self.context, self.op, self.body = context, op, body
        self.fuses_steps = fuses_steps
        #: The number of kernels in each case so far, which the fusers of steps share.
        self.kernel_counts: list[int] = []
        types = {argument.name: argument.type for argument in op.signature.inputs}
        #: For each result, the tensor input of which it is the gradient, or None.
        self.primals = [
            (
                builder.unwrap(make_read(INPUT, result.label, types[result.label]))
                if result.condition.kind is OpKind.NEEDS
                and types[result.label].required == TENSOR
                else None
            )
            for result in body.results
        ]

    def fuse(self, roots: list[Node]) -> tuple[list[Node], FusionSummary]:
        """Fuse `roots` both with and without the assumptions that make row ops of them."""
        row_roots, dims = assume_last_dims(roots, self.context.names)
        row_roots, indices = rewrite_row_indexing(self.context, row_roots)
        row_roots, summary = self.fuse_cases(row_roots, bool(dims.conditions))
        condition = builder.make_and(dims.build_condition(), indices.build_condition())
        if condition is builder.TRUE:
            return row_roots, summary
        roots, fallback = self.fuse_cases(roots)
        if not summary.has_kernels or summary == fallback:
            return roots, fallback
        summary.conditions = (
            dims.descriptions | indices.descriptions | summary.conditions
        )
        kinds = Counter(node.kind for node in walk(roots) if node.type.contains_tensors)
        size = kinds[OpKind.LAUNCH] + kinds[OpKind.IF]
        if not kinds[OpKind.LAUNCH] or size > _MAX_FALLBACK_SIZE:
            return select_roots(condition, row_roots), summary
        summary.fallback = fallback
        return select_roots(condition, row_roots, roots), summary

    def fuse_cases(
        self, roots: list[Node], assumes_dims: bool = False
    ) -> tuple[list[Node], FusionSummary]:
        summary = FusionSummary()
        is_non_empty, roots = assume_non_empty(roots, self.context.names)
        roots = specialize_within_limit(
            decompose_ops(self.context, roots),
            lambda case: self.fuse_case(case, summary, assumes_dims),
            self.context.names,
        )
        return select_roots(is_non_empty, roots), summary

    def fuse_case(
        self, roots: list[Node], summary: FusionSummary, assumes_dims: bool
    ) -> list[Node]:
        context = self.context
        # The gradient of `split` becomes a `cat` of a literal list only in each case.
        roots, dims = assume_last_dims(roots, context.names, ("cat",) * assumes_dims)
        flat_roots, preconditions = flatten_trailing_dims(context, roots, self.primals)
        summary.conditions |= dims.descriptions | preconditions.descriptions
        partitioner = Partitioner(
            context, self.op, self.body, keep_reduced_dims(context, flat_roots)
        )
        results = partitioner.rewrite_results()
        summary.kernel_counts.add(len(partitioner.kernels))
        summary.unfused_ops |= _find_unfused_ops(partitioner)
        self.kernel_counts.append(len(partitioner.kernels))
        if sum(self.kernel_counts) > _MAX_KERNEL_COUNT:
            raise _KernelLimitError
        if self.fuses_steps:
            results = fuse_loop_bodies(
                results, lambda step: self.fuse_step(step, summary), context.names
            )
        condition = builder.make_and(
            dims.build_condition(), preconditions.build_condition()
        )
        return select_roots(condition, results)

    def fuse_step(self, roots: list[Node], summary: FusionSummary) -> list[Node]:
        body = Body([Result("result", root) for root in roots], self.context.names)
        fuser = _Fuser(self.context, self.op, body)
        fuser.kernel_counts = self.kernel_counts
        fused_roots, step_summary = fuser.fuse(roots)
        if step_summary not in summary.loops:
            summary.loops.append(step_summary)
        return fused_roots if step_summary.has_kernels else roots


def _find_unfused_ops(partitioner: Partitioner) -> set[str]:
    """Return the names of the ops that run outside the kernels, other than views."""
    instructions = partitioner.instructions
    return {
        get_op_name(node) if is_float else "integer ops"
        for node in walk(partitioner.roots, partitioner.get_data_operands)
        if node.kind in (OpKind.CALL, OpKind.MAP)
        and node.type.contains_tensors
        and not (node.free_variables or instructions.is_fused(node))
        and get_op_name(node) not in CHEAP_OPS
        for is_float in [node not in instructions or instructions[node].is_float]
    }
