"""Reverse-mode differentiation of formulas.

The derivative of a call comes from inlining the op's rule, and that of a primitive from
`primitive_vjps`. This module orders the pass and differentiates
comprehensions, and `loop_vjp` differentiates loops.
"""

from collections.abc import Sequence

from gradsmith.codegen.formula.autodiff.activity import (
    find_active_nodes,
    get_cast_dtype,
    get_differentiable_operands,
)
from gradsmith.codegen.formula.autodiff.branch_masking import mask_branch_gradients
from gradsmith.codegen.formula.autodiff.loop_vjp import (
    ReverseLoopBuilder,
    find_captures,
)
from gradsmith.codegen.formula.autodiff.primitive_vjps import (
    OPTIONAL_TENSOR,
    MissingRuleError,
    OperandGradients,
    accumulate_gradients,
    differentiate_elements,
    differentiate_primitive,
    fit_gradient,
    make_absent_gradient,
    scatter_gradients,
)
from gradsmith.codegen.formula.frontend import calls
from gradsmith.codegen.formula.frontend.backward_formulas import (
    apply_rule,
    find_covered_outputs,
)
from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.builder import make_node
from gradsmith.codegen.formula.ir.list_fold import is_short_list
from gradsmith.codegen.formula.ir.loops import is_loop_result
from gradsmith.codegen.formula.ir.node import Node, intern, make_variable, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.model import BackwardOp, Op
from gradsmith.codegen.spec.source_files import ATEN_SET
from gradsmith.codegen.spec.types import BOOL, DTYPE, INT, TENSOR, get_gradient_type


class ReversePass:
    """One reverse pass. With `use_kernels`, it prefers each rule's `invoke`."""

    def __init__(self, context: LoweringContext, use_kernels: bool) -> None:
        self.context = context
        self.use_kernels = use_kernels
        #: The condition under which a cast to each dtype, or each write, has a gradient.
        self.cast_conditions: dict[Node, Node] = {}
        self.inlined_rules: list[tuple[Op, BackwardOp]] = []

    def compute_vjp(
        self, cotangents: Sequence[tuple[Node, Node]], sources: Sequence[Node]
    ) -> list[Node]:
        """Return the optional gradient of each of `sources`.

        `cotangents` pairs each differentiated value with its gradient. Raise
        `MissingRuleError` if a gradient reaches a node that has no rule.
        """
        roots = [value for value, _ in cotangents]
        leaves, names = set(sources), self.context.names
        active = find_active_nodes(roots, sources)
        #: The accumulated gradients, by node and output index.
        grads: dict[tuple[Node, int], Node] = {}
        #: For each list, its elements at constant indices and their gradients.
        element_grads: dict[Node, OperandGradients] = {}

        def add_gradient(node: Node, grad: Node) -> None:
            if node not in active or builder.is_none_const(grad):
                return
            is_item = node.kind is OpKind.ITEM and node not in leaves
            key = (node.args[0], node.attr) if is_item else (node, 0)
            grad = builder.make_some(grad)
            grads[key] = (
                accumulate_gradients(grads[key], grad) if key in grads else grad
            )
            if node in names:
                name = f"{names[node]}_grad".replace("_grad_grad", "_tangent")
                names.setdefault(builder.unwrap(grads[key]), name)

        def get_active_operands(node: Node) -> Sequence[Node]:
            if node in leaves:
                return ()
            if node.kind is OpKind.LOOP:
                initial_values = (arg for arg in node.args[2:] if arg in active)
                return [*initial_values, *find_captures(node, active).values()]
            if node.kind is OpKind.MAP:
                captured = (
                    (
                        value
                        if value.free_variables <= node.free_variables
                        else value.args[0]
                    )
                    for value in _find_captured_values(node, active)
                )
                return [*node.args[1:], *captured]
            return [arg for arg in get_differentiable_operands(node) if arg in active]

        for value, grad in cotangents:
            add_gradient(value, grad)
        for node in reversed(walk(roots, get_active_operands)):
            for grad in differentiate_elements(element_grads.pop(node, [])):
                add_gradient(node, grad)
            count = len(node.type.element_types) if node.type.kind == "tuple" else 1
            output_grads = [grads.get((node, index)) for index in range(count)]
            if node in leaves or not any(output_grads):
                continue
            if node.kind is OpKind.INDEX and node.args[1].kind is OpKind.CONST:
                element_grads.setdefault(node.args[0], []).append(
                    (node, grads[node, 0])
                )
                continue
            if condition := self.cast_conditions.get(get_cast_dtype(node) or node):
                output_grads = [
                    g and builder.make_optional_if(condition, g) for g in output_grads
                ]
            operand_grads = self._differentiate_node(node, output_grads, active)
            for operand, grad in _guard_by_presence(operand_grads, output_grads):
                add_gradient(operand, grad)
        return [
            grads.get((source, 0), make_absent_gradient(source)) for source in sources
        ]

    def _differentiate_node(
        self, node: Node, output_grads: Sequence[Node | None], active: set[Node]
    ) -> OperandGradients:
        if node.kind is OpKind.CALL:
            return self._differentiate_call(node, output_grads, active)
        if node.kind is OpKind.LOOP:
            if sum(grad is not None for grad in output_grads) == 1:
                output_grads = [grad and assume_present(grad) for grad in output_grads]
            loop_builder = ReverseLoopBuilder(self.context, node, output_grads, active)
            return loop_builder.differentiate(self.compute_vjp)
        assert output_grads[0] is not None
        grad = builder.unwrap(output_grads[0])
        if node.kind is OpKind.MAP:
            return self._differentiate_map(node, grad, active)
        return differentiate_primitive(self.context, node, grad)

    def _differentiate_call(
        self, node: Node, output_grads: Sequence[Node | None], active: set[Node]
    ) -> OperandGradients:
        op: Op = node.attr
        active_args = set(get_differentiable_operands(node)) & active
        if node.is_call_to("cat") and not is_short_list(node.args[0]):
            assert output_grads[0] is not None
            return self._differentiate_cat(node, builder.unwrap(output_grads[0]))
        rule = self.context.catalog.get_rule(op)
        if rule is None:
            if op.composite is None:
                raise MissingRuleError(f"`{op.name}` has no gradient rule")
            return self._differentiate_composite(node, output_grads, active_args)
        rule_grads, composite_grads = self._split_output_grads(op, rule, output_grads)
        if rule_grads == list(output_grads):
            return self._inline_rule(node, rule, output_grads, active_args)
        operand_grads: OperandGradients = []
        if any(rule_grads):
            contributions = self._inline_rule(node, rule, rule_grads, active_args)
            operand_grads += _guard_by_presence(contributions, rule_grads)
        if any(composite_grads):
            contributions = self._differentiate_composite(
                node, composite_grads, active_args
            )
            operand_grads += _guard_by_presence(contributions, composite_grads)
        return operand_grads

    def _differentiate_cat(self, node: Node, grad: Node) -> OperandGradients:
        """Split `grad` with one call, whose own gradient is one `cat`."""
        op, tensors = node.attr, node.args[0]
        scope = self.context.catalog.get_defining_catalog(op)
        grads = calls.lower_call(
            self.context,
            scope,
            "split_cat_gradient",
            [grad, *node.args],
            {},
            op.location,
        )
        grads = make_node(OpKind.IDENTITY, get_gradient_type(grads.type).inner, grads)
        return [
            (tensors, grads if _holds_steps(tensors) else fit_gradient(grads, tensors))
        ]

    def _split_output_grads(
        self, op: Op, rule: BackwardOp, output_grads: Sequence[Node | None]
    ) -> tuple[list[Node | None], list[Node | None]]:
        """Return the gradients that `rule` propagates, and those that the composite must.

        Like eager mode, drop the gradients of a built-in ATen op's intermediates, unless
        it has the trait `differentiable_intermediates`. Raise `MissingRuleError` for a
        gradient that nothing can propagate.
        """
        covered_outputs = find_covered_outputs(op, rule)
        has_constant_intermediates = (
            self.context.catalog.get_defining_catalog(op).namespace == ATEN_SET
            and "differentiable_intermediates" not in op.traits
        )
        rule_grads: list[Node | None] = [None] * len(output_grads)
        composite_grads = rule_grads.copy()
        for index, output in enumerate(op.signature.outputs):
            is_intermediate = output.name in op.intermediates
            if output.name in covered_outputs:
                rule_grads[index] = output_grads[index]
            elif output_grads[index] is None or (
                is_intermediate and has_constant_intermediates
            ):
                continue
            elif is_intermediate and op.composite:
                composite_grads[index] = output_grads[index]
            else:
                raise MissingRuleError(
                    f"`{rule.name}` has no rule for the gradient of output `{output.name}`"
                )
        return rule_grads, composite_grads

    def _inline_rule(
        self,
        node: Node,
        rule: BackwardOp,
        output_grads: Sequence[Node | None],
        active_args: set[Node],
    ) -> OperandGradients:
        op: Op = node.attr
        self.inlined_rules.append((op, rule))
        results = [node]
        if len(output_grads) > 1:
            results = [builder.make_item(node, i) for i in range(len(output_grads))]
        grads = [
            grad or make_absent_gradient(result)
            for grad, result in zip(output_grads, results, strict=True)
        ]
        # The rule runs only if some gradient is present, so a sole gradient is.
        if sum(grad is not None for grad in output_grads) == 1:
            grads = list(map(assume_present, grads))
        arguments = list(zip(op.signature.inputs, node.args, strict=True))
        needs = {
            argument.name: (
                builder.make_is_present(arg) if arg in active_args else builder.FALSE
            )
            for argument, arg in arguments
        }
        self.context.rule_depth += 1
        input_grads = apply_rule(
            self.context, op, rule, self.use_kernels, node.args, results, grads, needs
        )
        self.context.rule_depth -= 1
        is_fitted = op.is_aten and builder.find_sole_tensor_operand(node) is not None
        # Fitting the gradient of each step would rerun the loop, and change nothing.
        is_fitted |= node.is_call_to("stack") and _holds_steps(node.args[0])
        operand_grads = []
        for argument, arg in arguments:
            if arg in active_args and argument.name not in op.non_differentiable:
                if argument.name not in input_grads:
                    raise MissingRuleError(
                        f"`{rule.name}` has no rule for `{argument.name}`"
                    )
                grad = self._reject_complex(input_grads[argument.name], arg, rule)
                operand_grads.append(
                    (arg, grad if is_fitted else fit_gradient(grad, arg))
                )
        return operand_grads

    def _reject_complex(self, grad: Node, arg: Node, rule: BackwardOp) -> Node:
        """Make `grad` raise if `arg` is complex and `rule` supports only real values."""
        may_be_complex = self.context.should_widen and not self.context.assumes_real
        if rule.supports_complex or not may_be_complex or arg.type != TENSOR:
            return grad
        message = f"{rule.name} does not support complex values"
        dtype = make_node(OpKind.DTYPE, DTYPE, arg)
        is_complex = make_node(OpKind.IS_COMPLEX, BOOL, dtype)
        return builder.make_if(is_complex, builder.make_fail(message, grad.type), grad)

    def _differentiate_composite(
        self, node: Node, output_grads: Sequence[Node | None], active_args: set[Node]
    ) -> OperandGradients:
        """Differentiate the formula of the op that `node` calls."""
        op: Op = node.attr
        # Wrapping keeps equal arguments distinct, and ends the inner pass at them.
        args = [
            (
                intern(OpKind.IDENTITY, arg.type, (arg,), index)
                if arg in active_args
                else arg
            )
            for index, arg in enumerate(node.args)
        ]
        originals = {
            wrapper: arg
            for wrapper, arg in zip(args, node.args, strict=True)
            if arg in active_args
        }
        result = calls.inline(self.context, op, args, op.location)
        values = list(result.args) if len(output_grads) > 1 else [result]
        values = mask_branch_gradients(self.context, values, originals)
        cotangents = [
            (value, grad)
            for value, grad in zip(values, output_grads, strict=True)
            if grad
        ]
        self.context.inlining_stack.append(op)
        grads = self.compute_vjp(cotangents, list(originals))
        self.context.inlining_stack.pop()
        grads = builder.rewrite(
            grads, lambda old, _: originals.get(old), self.context.names
        )
        return list(zip(originals.values(), grads, strict=True))

    def _differentiate_map(
        self, node: Node, grad: Node, active: set[Node]
    ) -> OperandGradients:
        body, *lists = node.args
        iterated = {
            variable: source
            for variable, source in zip(node.attr, lists, strict=True)
            if source in active
        }
        captured = _find_captured_values(node, active)
        element_grad = make_variable(grad.type.inner)
        self.context.names[element_grad] = "grad"
        body_grads = self.compute_vjp([(body, element_grad)], [*iterated, *captured])

        def collect(value: Node) -> Node:
            return builder.make_map([*node.attr, element_grad], value, [*lists, grad])

        def sum_iterations(value: Node) -> Node:
            return make_node(OpKind.ADD_ALL, OPTIONAL_TENSOR, collect(value))

        def sum_elementwise(list_grad: Node, source: Node) -> Node:
            index = make_variable(INT)
            element = builder.map_optional(
                list_grad, lambda grads: builder.make_index(grads, index)
            )
            indices = builder.make_indices(builder.unwrap(source))
            sums = builder.make_map([index], sum_iterations(element), [indices])
            return builder.make_optional_if(builder.make_is_present(source), sums)

        operand_grads = []
        for source, body_grad in zip(iterated.values(), body_grads, strict=False):
            grads = collect(body_grad)
            if len(lists) > 1:  # `zip` stops at the shortest list.
                grads = scatter_gradients(grads, builder.make_indices(grads), source)
            operand_grads.append((source, grads))
        for source, body_grad in zip(
            captured, body_grads[len(iterated) :], strict=True
        ):
            if not source.free_variables <= node.free_variables:
                outer_list, index = source.args
                is_absent = builder.make_is_none(body_grad)
                indices = collect(
                    builder.make_if(is_absent, builder.make_int(0), index)
                )
                grads = scatter_gradients(collect(body_grad), indices, outer_list)
                operand_grads.append((outer_list, grads))
            elif source.type.required.is_list:
                operand_grads.append((source, sum_elementwise(body_grad, source)))
            else:
                operand_grads.append((source, sum_iterations(body_grad)))
        return operand_grads


def _holds_steps(tensors: Node) -> bool:
    """Return whether the list `tensors` has elements that a loop produced."""
    lists = walk([tensors], lambda n: [arg for arg in n.args if arg.type.is_list])
    return any(map(is_loop_result, lists))


def assume_present(grad: Node) -> Node:
    """Mark the optional `grad` as present, unless it is the constant None."""
    return (
        grad if builder.is_none_const(grad) else builder.make_some(builder.unwrap(grad))
    )


def make_any_present(grads: Sequence[Node | None]) -> Node:
    """Return the condition that some of the optional `grads` is present."""
    any_present = builder.FALSE
    for grad in filter(None, grads):
        any_present = builder.make_or(any_present, builder.make_is_present(grad))
    return any_present


def _guard_by_presence(
    operand_grads: OperandGradients, output_grads: Sequence[Node | None]
) -> OperandGradients:
    """Make `operand_grads` absent where all of `output_grads` are absent."""
    any_present = make_any_present(output_grads)
    return [
        (operand, builder.make_optional_if(any_present, grad))
        for operand, grad in operand_grads
    ]


def _find_captured_values(loop: Node, active: set[Node]) -> list[Node]:
    """Return the active outer values, and elements of outer lists, that `loop` uses."""
    in_scope = loop.free_variables.union(loop.attr)

    def is_captured(node: Node) -> bool:
        is_element = node.kind is OpKind.INDEX and node.free_variables <= in_scope
        source = node.args[0] if is_element else node
        return source.free_variables <= loop.free_variables

    def get_inner_operands(node: Node) -> Sequence[Node]:
        return () if is_captured(node) else get_differentiable_operands(node)

    nodes = walk(loop.args[:1], get_inner_operands)
    return [node for node in nodes if node in active and is_captured(node)]
