"""The reverse pass, which calls the grad makers and accumulates their gradients."""

from collections.abc import Iterable, Sequence
from functools import cache

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.autodiff import fallback
from gradsmith.graph.autodiff.maker_arguments import (
    get_needs_input_grad,
    get_output_grads,
)
from gradsmith.graph.autodiff.tensor_hooks import get_sibling_outputs, is_hook_step
from gradsmith.graph.control_flow.gradients import ControlFlowGradient
from gradsmith.graph.ir.node import CustomGradient, Node, NodeProvenance, Step, Value
from gradsmith.graph.ir.operators import aten, get_operator
from gradsmith.graph.ir.traversal import (
    collect_leaves,
    get_at_path,
    substitute_arguments,
)
from gradsmith.graph.tracing.options import BuildOptions
from gradsmith.graph.tracing.tape import find_node_rule, get_schema_results
from gradsmith.graph.tracing.trace_cache import TraceCache
from gradsmith.graph.tracing.tracer import Tracer
from gradsmith.makers.registry import OpRule

#: Values, each with one contribution to its gradient.
type Contributions = Iterable[tuple[Value, Value | None]]
#: The accumulated gradient of each value.
type Grads = dict[Value, Value]
#: The values that depend differentiably on one whose gradient is requested.
type ActiveValues = set[Value]
_ADD = get_operator(aten.add.Tensor)


def find_active_values(sources: Iterable[Value], steps: Sequence[Step]) -> ActiveValues:
    """Return `sources` and the active outputs of `steps` that depend on them."""
    active_values = set(sources)
    for step in steps:
        if not active_values.isdisjoint(step.inputs):
            active_values.update([value for value in step.outputs if value.active])
    return active_values


def is_materializing_function(step: Step) -> bool:
    """Return whether `step` is a Function whose backward gets zeros in place of None."""
    return type(step) is CustomGradient and getattr(
        step.backward, "materializes_grads", False
    )


class ReversePass:
    """Appends gradient nodes to the tape of `tracer`, which must be the current mode.

    `fallbacks` collects the names of the operators and Functions that had no rule.
    """

    def __init__(self, tracer: Tracer, options: BuildOptions) -> None:
        self.tracer = tracer
        self.tape = tracer.tape
        self.options = options
        self.fallbacks: list[str] = []
        self._trace_cache = TraceCache()
        #: Maps each value whose gradient is zeros, unless another one arrives, to a
        #: gradient that the zeros derive from. Eager computes such zeros, and
        #: optimizers treat them differently from None.
        self._zero_grad_sources: Grads = {}
        #: The values that eager's engine visits with an undefined gradient. It still
        #: calls a Function's backward and hooks for them.
        self._undefined: set[Value] = set()
        #: Whether a later step of the walk may add a callback.
        self._has_custom_steps = False

    def run(
        self,
        steps: Sequence[Step],
        cotangents: Contributions,
        wrt: Sequence[Value],
        absent: Iterable[Value] = (),
    ) -> list[Value | None]:
        """Return the gradient of each value in `wrt`, or None if it is undefined.

        `cotangents` pairs results of `steps` with their gradients. The results in
        `absent` are visited with an undefined gradient.
        """
        active_values, wrt_set = find_active_values(wrt, steps), set(wrt)
        grads: Grads = {}
        wrt_grads: Grads = {}
        self._has_custom_steps |= CustomGradient in map(type, steps)
        self._accumulate(grads, cotangents, active_values)
        undefined = self._undefined
        undefined.update(absent := active_values.intersection(absent))
        # An absent result may be one that eager's engine does not visit at all.
        visited = set() if absent else undefined
        siblings = get_sibling_outputs(steps) if self.tape.annotations.observed else {}
        with self.tape.assume_generic_sizes():
            for step in reversed(steps):
                incoming = {
                    output: grads.pop(output)
                    for output in step.outputs
                    if output in grads
                }
                if (
                    self._zero_grad_sources
                    and not self._zero_grad_sources.keys().isdisjoint(step.outputs)
                ):
                    self._propagate_zeros(step, incoming, active_values)
                if not wrt_set.isdisjoint(incoming):
                    wrt_grads.update(incoming)
                is_called = bool(incoming)
                if (
                    undefined
                    and not incoming
                    and not undefined.isdisjoint(step.outputs)
                ):
                    is_called = is_materializing_function(step)
                    undefined.update(active_values.intersection(step.inputs))
                if siblings and not is_called and is_hook_step(step):
                    # Eager calls the hook with None if it runs the node of the tensor.
                    is_called = any(
                        value in grads
                        or value in visited
                        or value in self._zero_grad_sources
                        for value in siblings.get(step.inputs[0], ())
                    )
                if is_called and not active_values.isdisjoint(step.inputs):
                    contributions = self._differentiate_step(
                        step, incoming, active_values
                    )
                    if self.tracer.optional_grads and type(step) is Node:
                        contributions = list(contributions)
                        outgoing = [grad for _, grad in contributions]
                        self.tracer.propagate_optional(incoming.values(), outgoing)
                    self._accumulate(grads, contributions, active_values)
                    if self._zero_grad_sources and self.tape.annotations.callbacks:
                        self._materialize_zeros(grads, active_values)
        return [
            wrt_grads.get(value) or grads.get(value) or self._make_zeros(value)
            for value in wrt
        ]

    def _propagate_zeros(
        self, step: Step, incoming: Grads, active_values: ActiveValues
    ) -> None:
        """Pass the zero gradients of the outputs of `step` to its inputs or its backward."""
        if isinstance(step, CustomGradient) and step.backward is not None:
            for value in step.outputs:  # its backward need not map zeros to zeros
                if zeros := value not in incoming and self._make_zeros(value):
                    incoming[value] = zeros
        elif not incoming:
            source = next(filter(None, map(self._zero_grad_sources.get, step.outputs)))
            self._zero_grad_sources |= dict.fromkeys(
                active_values.intersection(step.inputs), source
            )

    def _materialize_zeros(self, grads: Grads, active_values: ActiveValues) -> None:
        """Add the pending zeros to `grads`.

        A callback may return None at run time, so another gradient cannot replace them.
        """
        zeros = [(value, self._make_zeros(value)) for value in self._zero_grad_sources]
        self._zero_grad_sources.clear()
        self._accumulate(grads, zeros, active_values)

    def _make_zeros(self, value: Value) -> Value | None:
        """Record a gradient of zeros for `value`, or return None if eager has none."""
        if value not in self._zero_grad_sources:
            return None
        shape, _, dtype, device, _ = value.layout
        options = {"dtype": dtype, "device": device}
        zeros: Value = self.tape.call(aten.full.default, list(shape), 0, **options)
        # Depend on the source, since run time decides which gradients are None.
        if self.tape.annotations.callbacks or self._has_custom_steps:
            source = self.tape.call(
                aten.full_like.default, self._zero_grad_sources[value], 0, **options
            )
            zeros = self.tape.call(
                aten.add.Tensor, zeros, self.tape.call(aten.sum.default, source)
            )
            self.tracer.propagate_optional([self._zero_grad_sources[value]], [zeros])
        return zeros

    def _accumulate(
        self, grads: Grads, contributions: Contributions, active_values: ActiveValues
    ) -> None:
        for value, grad in contributions:
            if grad is not None and value in active_values:
                if value in grads:
                    node = self.tape.record(_ADD, (grads[value], grad), {})
                    self.tape.activate(node)
                    if self.tracer.optional_grads:
                        self.tracer.propagate_optional(node.inputs, node.outputs)
                    grad = node.result
                grads[value] = grad

    def _differentiate_step(
        self, step: Step, incoming: Grads, active_values: ActiveValues
    ) -> Contributions:
        """Return the gradient contributions of `step`, given its `incoming` gradients."""
        if step.provenance.orders_left == 0:
            raise UnsupportedError(
                f"{step.provenance}: the rule {step.provenance.rule} is not valid at this order "
                "of derivative."
            )
        if isinstance(step, CustomGradient):
            return self._run_custom_backward(step, incoming)
        annotations = self.tape.annotations
        if annotations.overwritten_arguments:
            substitutes = {
                value: table[value]
                for values, table in (
                    (step.inputs, annotations.overwritten_arguments),
                    (step.outputs, annotations.overwritten_results),
                )
                for value in values
                if value in table
            }
            if substitutes:
                return self._differentiate_overwritten(
                    step, incoming, active_values, substitutes
                )
        return self._differentiate_node(step, incoming, active_values)

    def _differentiate_overwritten(
        self,
        node: Node,
        incoming: Grads,
        active_values: ActiveValues,
        substitutes: Grads,
    ) -> Contributions:
        """Differentiate a `node` whose arguments or results were overwritten through `.data`.

        `substitutes` maps them to their new contents, which eager's backward reads for
        exactly the tensors that it saved.
        """
        tape = self.tape
        self._set_provenance(node, None, node.op.name)
        stale = substitutes.keys() - tape.annotations.unchanged
        if stale:
            saved_values = fallback.find_saved_values(
                self.tracer, node, incoming, active_values
            )
            if saved_values.isdisjoint(stale):
                substitutes = {
                    value: new
                    for value, new in substitutes.items()
                    if value not in stale
                }
                stale = set()
            elif node.has_effect or not saved_values.isdisjoint(node.outputs):
                # The saved arguments and results are inconsistent, so only PyTorch's
                # own formula reproduces eager's gradient.
                if self.options.strict:
                    raise UnsupportedError(
                        f"{node.provenance}: a tensor that {node.op.name} saves is overwritten "
                        "through .data, and strict=True forbids PyTorch's own backward."
                    )
                self._begin_fallback(node, node.op.name)
                return fallback.differentiate_with_autograd(
                    self.tracer, node, incoming, active_values, substitutes
                )
        # Otherwise eager's result is the gradient at the overwritten arguments.
        current_values = {
            value: tape.call(aten.alias.default, substitutes.get(value, value))
            for value in node.inputs
            if value.layout is not None
        }
        args, kwargs = substitute_arguments(node, current_values)
        if stale:
            cloned_node = tape.record(node.op, args, kwargs)
            tape.activate(cloned_node)
        else:
            cloned_node = Node(
                node.op,
                args,
                kwargs,
                collect_leaves(Value, (args, kwargs)),
                node.provenance,
            )
            cloned_node.result, cloned_node.outputs = node.result, node.outputs
        cloned_node.provenance = node.provenance
        outputs = dict(zip(node.outputs, cloned_node.outputs, strict=True))
        originals = {
            new: old for old, new in current_values.items() if old in active_values
        }
        cloned_incoming = {outputs[value]: grad for value, grad in incoming.items()}
        contributions = self._differentiate_node(
            cloned_node, cloned_incoming, set(originals)
        )
        self._zero_grad_sources |= {
            old: self._zero_grad_sources[new]
            for new, old in originals.items()
            if new in self._zero_grad_sources
        }
        return [
            (originals[value], grad)
            for value, grad in contributions
            if value in originals
        ]

    def _differentiate_node(
        self, node: Node, incoming: Grads, active_values: ActiveValues
    ) -> Contributions:
        """Differentiate `node` with its maker, else its composite, else PyTorch's backward."""
        rule = find_node_rule(node)
        try:
            if rule is not None and rule.maker is not None:
                return self._run_maker(node, rule, incoming, active_values)
            if rule is not None and rule.composite is not None and not node.has_effect:
                return self._differentiate_composite(
                    node, rule, incoming, active_values
                )
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{node.provenance}: {node.op.name}: {error}"
            ) from error
        except RuntimeError as error:
            if not internals.fake_tensors.is_data_dependent_guard_error(error):
                raise
            raise UnsupportedError(
                f"{node.provenance}: the rule of {node.op.name} branches on a size that "
                "depends on data."
            ) from error
        if node.op.bodies:
            self._set_provenance(node, node.op.name, None)
            return ControlFlowGradient(
                self.tape, node, incoming, active_values, self._run_on_body
            ).record()
        if self.options.strict:
            raise fallback.make_missing_rule_error(node)
        self._begin_fallback(node, node.op.name)
        return fallback.differentiate_with_autograd(
            self.tracer, node, incoming, active_values
        )

    def _run_on_body(
        self, steps: Sequence[Step], cotangents: Contributions, wrt: Sequence[Value]
    ) -> list[Value | None]:
        """Like `run`, but share no cached value with the enclosing graph."""
        body_pass = ReversePass(self.tracer, self.options)
        body_pass.fallbacks = self.fallbacks
        return body_pass.run(steps, cotangents, wrt)

    def _set_provenance(
        self,
        step: Step,
        rule: str | None,
        fallback: str | None,
        max_order: int | None = None,
    ) -> None:
        """Attribute the next nodes to the gradient of `step`, by `rule` or by `fallback`.

        `max_order` is the highest order of derivative for which `rule` is valid.
        """
        module, source, _, earlier_rule, _, remaining_orders, checkpoint = (
            step.provenance
        )
        if remaining_orders is not None and (
            max_order is None or remaining_orders <= max_order
        ):
            rule, max_order = earlier_rule, remaining_orders
        remaining_orders = None if max_order is None else max_order - 1
        self.tape.provenance = NodeProvenance(
            module,
            source,
            step.outputs[0],
            rule,
            fallback,
            remaining_orders,
            checkpoint,
        )

    def _begin_fallback(self, step: Step, name: str) -> None:
        if name not in self.fallbacks:
            self.fallbacks.append(name)
        self._set_provenance(step, None, name)

    def _run_maker(
        self, node: Node, rule: OpRule, incoming: Grads, active_values: ActiveValues
    ) -> Contributions:
        maker = rule.maker
        assert maker is not None
        self._set_provenance(
            node, _format_rule_label(rule.source, maker.rule), None, maker.max_order
        )
        arguments = node.op.bind(node.args, node.kwargs)
        results = get_schema_results(node)
        # A backward kernel may lack a derivative, but every composite has one.
        composite = self.tape.keeps_history or self.options.should_use_composite(
            node.op.name
        )

        def run_maker(*maker_arguments: Sequence[object]) -> object:
            needs = [get_needs_input_grad(item, active_values) for item in arguments]
            return self.options.run_maker(rule, composite, *maker_arguments, needs)

        input_activity = map(active_values.__contains__, node.inputs)
        grads = self._trace_cache.trace_call(
            self.tracer,
            (rule.op, composite, *node.kwargs, *input_activity),
            run_maker,
            (arguments, results, get_output_grads(results, incoming)),
        )
        contributions: list[tuple[Value, Value | None]] = []
        for name, argument, grad in zip(maker.inputs, arguments, grads, strict=True):
            if type(argument) is Value:
                contributions.append((argument, grad))
                is_zero = (
                    grad is None
                    and argument in active_values
                    and len(node.outputs) == 1
                )
                if is_zero and name not in maker.non_differentiable:
                    self._zero_grad_sources[argument] = incoming[node.outputs[0]]
            elif grad is not None:
                contributions += zip(argument, grad, strict=True)
        return contributions

    def _differentiate_composite(
        self, node: Node, rule: OpRule, incoming: Grads, active_values: ActiveValues
    ) -> Contributions:
        """Trace the composite of `rule` on the arguments of `node`, and differentiate that."""
        assert rule.composite is not None
        self._set_provenance(
            node, _format_rule_label(rule.source, node.op.short_name), None
        )
        tape, start = self.tape, len(self.tape.steps)
        keeps_history, tape.keeps_history = tape.keeps_history, True
        tape.provenance = tape.provenance._replace(
            orders_left=node.provenance.orders_left
        )
        arguments = node.op.bind(node.args, node.kwargs)
        result = self._trace_cache.trace_call(
            self.tracer, rule, rule.composite, arguments
        )
        tape.keeps_history = keeps_history
        cotangents = [
            (get_at_path(result, output.path), grad)
            for output, grad in incoming.items()
        ]
        wrt = [value for value in dict.fromkeys(node.inputs) if value in active_values]
        end = len(tape.steps)
        grads = self.run(tape.steps[start:], cotangents, wrt)
        for step in tape.steps[end:]:
            if isinstance(step, Node):
                step.provenance = step.provenance._replace(forward=node.outputs[0])
        return zip(wrt, grads, strict=True)

    def _run_custom_backward(
        self, step: CustomGradient, incoming: Grads
    ) -> Contributions:
        grads: Sequence[Value | None] = [
            incoming.get(output) for output in step.outputs
        ]
        if step.backward is None:
            self._set_provenance(step, None, None)
        elif self.options.strict and step.is_fallback:
            raise fallback.make_missing_rule_error(step)
        else:
            if step.is_fallback:
                self._begin_fallback(step, step.name)
            overwritten = self.tape.annotations.overwritten_arguments
            saved = [overwritten.get(value, value) for value in step.saved]
            grads = step.backward(self.tracer, saved, grads)
            contributions = zip(step.inputs, grads, strict=True)
            self._undefined.update(
                value for value, grad in contributions if grad is None and value.active
            )
        return zip(step.inputs, grads, strict=True)


@cache
def _format_rule_label(source: str, entry: str) -> str:
    """Return the name of a rule for node metadata, as "FILE: ENTRY"."""
    return f"{source.rpartition('/')[2]}: {entry}"
