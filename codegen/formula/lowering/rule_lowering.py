"""Lowers the gradient of an op, from its backward op or by differentiating it."""

from collections.abc import Sequence

from gradsmith.codegen.formula.autodiff.activity import find_cast_conditions
from gradsmith.codegen.formula.autodiff.branch_masking import mask_branch_gradients
from gradsmith.codegen.formula.autodiff.forward_mode import derive_tangents
from gradsmith.codegen.formula.autodiff.integer_writes import make_truncation_checks
from gradsmith.codegen.formula.autodiff.primitive_vjps import (
    MissingRuleError,
    accumulate_gradients,
    fit_gradient,
    make_absent_gradient,
)
from gradsmith.codegen.formula.autodiff.residuals import find_residuals
from gradsmith.codegen.formula.autodiff.reverse_mode import (
    ReversePass,
    assume_present,
    make_any_present,
)
from gradsmith.codegen.formula.frontend import calls
from gradsmith.codegen.formula.frontend.backward_formulas import (
    apply_rule,
    find_covered_outputs,
    select_formula,
)
from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.frontend.statements import expand_composite
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.function import (
    INPUT,
    OUTPUT,
    OUTPUT_GRAD,
    Body,
    Result,
    Rule,
    make_gradient_results,
    make_needs,
    make_read,
)
from gradsmith.codegen.formula.ir.loops import prune_loops
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.precision import has_complex_values, widen
from gradsmith.codegen.formula.ir.shape_inference import (
    annotate_shape,
    try_annotate_shape,
)
from gradsmith.codegen.spec.diagnostics import make_error
from gradsmith.codegen.spec.model import BackwardOp, Op
from gradsmith.codegen.spec.types import get_gradient_type

type Gradients = dict[str, Node]


class RuleLowering:
    """Builds the `Rule` of `op`, in the `context` of its forward formula."""

    def __init__(self, op: Op, context: LoweringContext) -> None:
        self.op, self.context = op, context
        self.backward_op = context.catalog.get_rule(op)
        signature = op.signature
        self.inputs = [make_read(INPUT, a.name, a.type) for a in signature.inputs]
        self.outputs = [make_read(OUTPUT, o.name, o.type) for o in signature.outputs]
        self.inlined_rules: list[tuple[Op, BackwardOp]] = []
        self.covered_outputs: list[str] = []
        #: The effects that run before the gradient.
        self.checks: list[Result] = []

    def widen_all(self, nodes: Sequence[Node]) -> list[Node]:
        return [widen(node) if self.context.should_widen else node for node in nodes]

    def lower_rule(self, values: Sequence[Node] | None) -> Rule:
        """Return the gradient rule.

        `values` are the forward results, if there is a formula.
        """
        op, backward_op, names = self.op, self.backward_op, self.context.names
        self.context.assumes_real = not (backward_op and backward_op.supports_complex)
        kernel_grads = self.lower_gradients(values, use_kernels=True)
        if self.context.assumes_real and has_complex_values(
            [*(values or ()), *kernel_grads.values()]
        ):
            self.context.assumes_real = False
            kernel_grads = self.lower_gradients(values, use_kernels=True)
        has_two_forms = any(
            rule.invoke and rule.composite for _, rule in self.inlined_rules
        )
        composite_grads = (
            self.lower_gradients(values, use_kernels=False)
            if has_two_forms
            else kernel_grads
        )
        composite_grads = dict(
            zip(
                composite_grads,
                self.inline_backward_kernels(list(composite_grads.values())),
                strict=True,
            )
        )
        kernel_grads, composite_grads = (
            dict(zip(grads, prune_loops(grads.values(), names), strict=True))
            for grads in (kernel_grads, composite_grads)
        )
        if list(kernel_grads) != list(composite_grads):
            assert backward_op is not None
            message = "`invoke` and `composite` give different gradients"
            raise make_error(
                backward_op.get_location("invoke"),
                message,
                "assign the same names in both",
            )
        rules = [rule for _, rule in self.inlined_rules]
        assumption = self.make_maker_precondition(composite_grads)
        rule = Rule(
            name=backward_op.name if backward_op else f"{op.name}_grad",
            backward_op=backward_op,
            composite=Body(
                make_gradient_results(composite_grads), names, assumption, self.checks
            ),
            kernel=(
                None
                if kernel_grads == composite_grads
                else Body(
                    make_gradient_results(kernel_grads), names, assumption, self.checks
                )
            ),
            surrogate=any(rule.surrogate for rule in rules),
            supports_complex=bool(backward_op and backward_op.supports_complex),
            max_order=self.compute_max_order(list(composite_grads.values())),
            covered_outputs=tuple(
                o.name for o in op.signature.outputs if o.name in self.covered_outputs
            ),
        )
        rule.residuals = {
            name: self.find_residual_names([kernel_grads[name], composite_grads[name]])
            for name in composite_grads
        }
        if backward_op:
            self.check_no_need_buffer(backward_op, rule)
        if op.defines_operator:
            rule.tangents = derive_tangents(self.context, op, rule, composite_grads)
        return rule

    def make_maker_precondition(self, gradients: Gradients) -> Node:
        """Return the condition that holds whenever the grad maker runs.

        Some gradient is requested, every requested input is present, and some output
        gradient is present.
        """
        any_requested, any_cotangent, requested_exist = (
            builder.FALSE,
            builder.FALSE,
            builder.TRUE,
        )
        for node in self.inputs:
            if (name := node.attr[1]) in gradients:
                any_requested = builder.make_or(any_requested, make_needs(name))
                exists_if_requested = builder.make_if(
                    make_needs(name), builder.make_is_present(node), builder.TRUE
                )
                requested_exist = builder.make_and(requested_exist, exists_if_requested)
        for name in self.covered_outputs:
            any_cotangent = builder.make_or(
                any_cotangent, builder.make_is_present(self.read_cotangent(name, False))
            )
        is_small = len(gradients) + len(self.covered_outputs) <= 5
        return (
            builder.make_and(
                builder.make_and(any_requested, any_cotangent), requested_exist
            )
            if is_small
            else builder.TRUE
        )

    def lower_gradients(
        self, values: Sequence[Node] | None, use_kernels: bool
    ) -> Gradients:
        op, outputs = self.op, self.op.signature.outputs
        if self.backward_op is None:
            assert values is not None
            self.covered_outputs = [
                o.name for o in outputs if o.name not in op.non_differentiable
            ]
            try:
                return self.derive_gradients(values, self.covered_outputs, use_kernels)
            except MissingRuleError as error:
                raise make_error(
                    op.get_location("composite"),
                    f"cannot derive the gradient: {error}",
                    f"write it in a `backward_op`, and add `backward: {op.name}_grad`",
                ) from None
        gradients = self.lower_backward_op(self.backward_op, values, use_kernels)
        # From the second order on, gradients also flow into the intermediates.
        intermediates = self.find_uncovered_intermediates()
        if intermediates and values is not None:
            try:
                with self.context.disable_outlining():
                    if op.describes_kernel:
                        values = expand_composite(self.context, op, self.inputs)
                    intermediate_grads = self.derive_gradients(
                        values, intermediates, use_kernels
                    )
            except MissingRuleError:
                return gradients
            inputs = {node.attr[1]: self.widen_all([node])[0] for node in self.inputs}
            for name, grad in gradients.items():
                if not builder.is_none_const(intermediate_grads[name]):
                    gradients[name] = accumulate_gradients(
                        fit_gradient(grad, inputs[name]), intermediate_grads[name]
                    )
            self.covered_outputs += intermediates
        return gradients

    def find_uncovered_intermediates(self) -> list[str]:
        covered = (*self.covered_outputs, *self.op.non_differentiable)
        return [name for name in self.op.intermediates if name not in covered]

    def read_cotangent(self, name: str, is_sole_cotangent: bool) -> Node:
        """Return the optional gradient of the output `name`.

        It is always present if `is_sole_cotangent`, because the maker would not run
        otherwise.
        """
        grad_type = next(o.type for o in self.op.signature.outputs if o.name == name)
        grad_type = get_gradient_type(grad_type)
        if is_sole_cotangent:
            return builder.make_some(
                self.widen_all([make_read(OUTPUT_GRAD, name, grad_type.inner)])[0]
            )
        return self.widen_all([make_read(OUTPUT_GRAD, name, grad_type)])[0]

    def lower_backward_op(
        self, rule: BackwardOp, values: Sequence[Node] | None, use_kernels: bool
    ) -> Gradients:
        op = self.op
        self.inlined_rules.append((op, rule))
        self.covered_outputs = find_covered_outputs(op, rule)
        derives_intermediates = bool(
            op.composite and self.find_uncovered_intermediates()
        )
        should_widen = self.context.should_widen
        self.context.should_widen = (
            should_widen and select_formula(rule, use_kernels) is rule.composite
        )
        is_sole_cotangent = len(self.covered_outputs) == 1
        grads = [
            (
                self.read_cotangent(
                    output.name, is_sole_cotangent and not derives_intermediates
                )
                if output.name in self.covered_outputs
                else make_absent_gradient(node)
            )
            for output, node in zip(op.signature.outputs, self.outputs, strict=True)
        ]
        any_present = make_any_present(grads)
        if is_sole_cotangent:
            grads = list(map(assume_present, grads))
        needs = {a.name: make_needs(a.name) for a in op.signature.inputs}
        inputs, outputs = self.widen_all(self.inputs), self.widen_all(self.outputs)
        if values and op.defines_operator:
            outputs = list(map(try_annotate_shape, outputs, values))
            grads = list(map(try_annotate_shape, grads, values))
        gradients = apply_rule(
            self.context, op, rule, use_kernels, inputs, outputs, grads, needs
        )
        self.context.should_widen = should_widen
        if not derives_intermediates:
            return gradients
        return {
            name: builder.make_optional_if(any_present, grad)
            for name, grad in gradients.items()
        }

    def derive_gradients(
        self, values: Sequence[Node], output_names: Sequence[str], use_kernels: bool
    ) -> Gradients:
        """Differentiate the forward `values` of `output_names` with respect to the inputs."""
        op, context = self.op, self.context
        values = mask_branch_gradients(context, values)
        output_values = dict(
            zip((o.name for o in op.signature.outputs), values, strict=True)
        )
        is_sole_cotangent = self.backward_op is None and len(output_names) == 1
        cotangents = [
            (
                output_values[name],
                annotate_shape(
                    self.read_cotangent(name, is_sole_cotangent), output_values[name]
                ),
            )
            for name in output_names
        ]
        sources = {
            argument.name: node
            for argument, node in zip(op.signature.inputs, self.inputs, strict=True)
            if argument.type.contains_tensors
            and argument.name not in op.non_differentiable
        }
        reverse_pass = ReversePass(context, use_kernels)
        if op.defines_operator:
            reverse_pass.cast_conditions = find_cast_conditions(
                values, context.assumes_real
            )
            if self.backward_op is None:
                self.checks = make_truncation_checks(
                    op.name, values, reverse_pass.cast_conditions
                )
        grads = reverse_pass.compute_vjp(cotangents, list(sources.values()))
        self.inlined_rules += reverse_pass.inlined_rules
        saved_intermediates = {
            output_values[output.name]: try_annotate_shape(
                node, output_values[output.name]
            )
            for output, node in zip(op.signature.outputs, self.outputs, strict=True)
            if output.name in op.intermediates
        }
        grads = builder.rewrite(
            grads, lambda old, _: saved_intermediates.get(old), context.names
        )
        for node in walk(grads):
            if node.kind is OpKind.CALL and "random" in node.attr.traits:
                raise make_error(
                    op.get_location("composite", node.attr.name),
                    f"the gradient would draw other random numbers from `{node.attr.name}`",
                    "return each of its results that the gradient reads, and list them under `intermediate`",
                )
        return dict(zip(sources, grads, strict=True))

    def inline_backward_kernels(self, roots: list[Node]) -> list[Node]:
        """Replace each backward kernel with its composite, where it has one."""
        context, finished = self.context, set[Node]()

        def replace(_: Node, node: Node) -> Node:
            op = node.attr
            if node.kind is OpKind.CALL and op.is_backward_kernel and op.composite:
                value = calls.inline(context, op, node.args, op.location)
                context.inlining_stack.append(op)
                (node,) = builder.rewrite([value], replace, context.names, finished)
                context.inlining_stack.pop()
            finished.add(node)
            return node

        return builder.rewrite(roots, replace, context.names)

    def compute_max_order(self, roots: Sequence[Node]) -> int | None:
        """Return the highest order at which the gradient `roots` is correct, or None."""
        orders = [rule.max_order for _, rule in self.inlined_rules if rule.max_order]
        if self.op.defines_operator:
            # Autograd treats the intermediates of ATen ops as constants, and has no
            # gradient for a foreign kernel.
            callees = [node.attr for node in walk(roots) if node.kind is OpKind.CALL]
            if any(
                "foreign" in op.traits
                or (op.is_aten and set(op.intermediates) - set(op.non_differentiable))
                for op in callees
            ):
                orders.append(1)
        return min(orders, default=None)

    def find_residual_names(self, roots: Sequence[Node]) -> tuple[str, ...]:
        residuals = find_residuals(roots)
        return tuple(
            node.attr[1] for node in (*self.inputs, *self.outputs) if node in residuals
        )

    def check_no_need_buffer(self, backward_op: BackwardOp, rule: Rule) -> None:
        """Raise `SpecError` if `rule` reads a tensor that `no_need_buffer` lists."""
        local_signature, forward_signature = (
            backward_op.rename_signature(self.op.signature),
            self.op.signature,
        )
        pairs = zip(
            local_signature.inputs + local_signature.outputs,
            forward_signature.inputs + forward_signature.outputs,
            strict=True,
        )
        renamed = {local.name: actual.name for local, actual in pairs}
        for name in backward_op.no_need_buffer:
            if any(renamed.get(name) in saved for saved in rule.residuals.values()):
                raise make_error(
                    backward_op.get_location("no_need_buffer", name),
                    f"the gradient reads the values of `{name}`",
                    "take it out of `no_need_buffer`; tensors that are not read are never saved",
                )
