"""Lowers an op: its forward formula, and its written or derived gradient."""

from collections.abc import Sequence
from dataclasses import replace

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.frontend.statements import expand_composite
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.function import (
    INPUT,
    Body,
    LoweredOp,
    Result,
    Rule,
    make_read,
)
from gradsmith.codegen.formula.ir.loops import prune_loops
from gradsmith.codegen.formula.ir.node import Node, allow_deep_recursion, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.precision import narrow, widen
from gradsmith.codegen.formula.lowering.outlining import lower_helper, should_outline
from gradsmith.codegen.formula.lowering.random_draws import (
    drop_redundant_effects,
    save_draws,
)
from gradsmith.codegen.formula.lowering.rule_lowering import RuleLowering
from gradsmith.codegen.formula.schedule.scheduler import (
    ScheduleLimitError,
    schedule_body,
)
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import SpecError, make_error
from gradsmith.codegen.spec.model import Op


@allow_deep_recursion()
def lower_op(op: Op, catalog: Catalog) -> LoweredOp:
    """Lower and schedule every function of `op`.

    Raise `SpecError` if one is invalid.
    """
    try:
        if op.is_helper:
            helper = lower_helper(op, catalog)
            return _schedule_bodies(
                LoweredOp(op, helper.body if helper.is_outlined else None)
            )
        return _schedule_bodies(_OpLowering(op, catalog).lower())
    except RecursionError:
        message = "the formulas of this op chain or nest too many operations"
    except ScheduleLimitError as error:
        message = f"the formulas of this op {error}"
    raise make_error(
        op.location, message, "write its gradient, or split it into smaller ops"
    )


def _schedule_bodies(op: LoweredOp) -> LoweredOp:
    """Schedule every body of `op` now, so that `check` reports exceeded limits."""
    if op.rule and isinstance(op.rule.tangents, Body):
        try:
            schedule_body(op.rule.tangents)
        except ScheduleLimitError:
            op.rule.tangents = "it has too many inputs or conditions for forward mode"
    for body in op.bodies:
        schedule_body(body)
    return op


class _OpLowering:
    def __init__(self, op: Op, catalog: Catalog) -> None:
        self.op = op
        self.backward_op = catalog.get_rule(op)
        self.context = LoweringContext(
            catalog, expand_composite, should_widen=op.defines_operator
        )
        # Checking `no_need_buffer` requires the whole rule to be inlined.
        if op.describes_kernel and not (
            self.backward_op and self.backward_op.no_need_buffer
        ):
            self.context.should_outline = should_outline
        self.effects: list[Result] = []
        signature = op.signature
        self.inputs = [make_read(INPUT, a.name, a.type) for a in signature.inputs]

    def lower(self) -> LoweredOp:
        op, values, forward = self.op, None, None
        has_failed = False
        if op.composite or op.invoke:
            inputs = (
                list(map(widen, self.inputs)) if op.defines_operator else self.inputs
            )
            with self.context.catalog.diagnostics.collect_errors(op.name):
                with self.context.collect_effects(op.defines_operator) as self.effects:
                    values = expand_composite(self.context, op, inputs)
                forward = self.make_forward_body(values)
            has_failed = forward is None
        rule = None
        may_derive = (op.defines_operator or op.is_external) and op.is_differentiable
        if self.backward_op or (values and may_derive):
            with self.context.catalog.diagnostics.collect_errors(
                (self.backward_op or op).name
            ):
                try:
                    rule = RuleLowering(op, self.context).lower_rule(values)
                except SpecError:
                    # The gradient may have failed because it reads a random draw.
                    if lowered := values and self.lower_with_saved_draws(values):
                        return lowered
                    raise
            has_failed = has_failed or rule is None
        elif op.defines_operator and op.is_differentiable:
            # Without a formula, the grad maker raises an error that names the requested
            # input.
            names = tuple(output.name for output in op.signature.outputs)
            rule = Rule(
                f"{op.name}_grad", None, Body([], {}), None, False, False, None, names
            )
        if has_failed:
            raise SpecError()
        return LoweredOp(op, forward, rule, self.lower_kernel_call())

    def lower_with_saved_draws(self, values: Sequence[Node]) -> LoweredOp | None:
        """Derive the gradient with each draw as an intermediate, if there is a draw."""
        saved = save_draws(self.context, self.op, values, self.effects)
        if saved is None or self.backward_op:
            return None
        self.op = saved.op
        rule = RuleLowering(saved.op, self.context).lower_rule(saved.replayed_values)
        return LoweredOp(saved.op, self.make_forward_body(saved.forward_values), rule)

    def lower_kernel_call(self) -> Body | None:
        """Return the call of the existing kernel that a new op wraps, or None."""
        op = self.op
        if not (op.kernel and op.defines_operator):
            return None
        wrapped = replace(op, traits=frozenset(["foreign"]))
        call = intern(
            OpKind.CALL, op.signature.result_type, tuple(self.inputs), wrapped
        )
        outputs = op.signature.outputs
        values = (
            [builder.make_item(call, i) for i in range(len(outputs))]
            if outputs[1:]
            else [call]
        )
        pairs = zip(outputs, values, strict=True)
        return Body([Result(output.name, value) for output, value in pairs], {})

    def make_forward_body(self, values: Sequence[Node]) -> Body:
        # Pruning rebuilds a draw that reads a loop, so its effect must be pruned with it.
        roots = [*values, *(effect.node for effect in self.effects)]
        roots, results = prune_loops(roots, self.context.names), []
        values, effect_nodes = roots[: len(values)], roots[len(values) :]
        effects = [
            replace(effect, node=node)
            for effect, node in zip(self.effects, effect_nodes, strict=True)
        ]
        for output, value in zip(self.op.signature.outputs, values, strict=True):
            if self.context.should_widen and output.name not in self.op.intermediates:
                value = narrow(value)
            results.append(Result(output.name, value))
        effects = drop_redundant_effects(effects, values)
        return Body(results, self.context.names, effects=effects)
