"""Refuses the gradient where a write may truncate a float, and `activity` has no test for it.

Testing the dtype at such a write would keep its loop from fusing. One check of the inputs'
dtypes, before the gradient, costs nothing.
"""

from collections.abc import Container, Sequence
from functools import cache, reduce

from gradsmith.codegen.formula.autodiff.activity import (
    find_inner_nodes,
    get_differentiable_operands,
    get_dtype_operands,
)
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.builder import FALSE, TRUE, make_node
from gradsmith.codegen.formula.ir.function import EFFECT_LABEL, Result
from gradsmith.codegen.formula.ir.loops import Loop
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.types import (
    BOOL,
    DTYPE,
    FLOAT,
    INTEGRAL_DTYPES,
    NEVER,
    STR,
    TENSOR,
)

#: Without a `dtype` argument, these may give integers.
_INTEGER_FACTORIES = ("arange", "randint", "randperm")
_MESSAGE = (
    "{op}: the formula writes floating-point values to a tensor that takes its dtype from "
    "integer inputs, so its gradient is not derived. Pass floating-point inputs, or cast "
    "the value in the formula, as in `out[t] = value.long()`."
)


def make_truncation_checks(
    op_name: str, outputs: Sequence[Node], tested_writes: Container[Node]
) -> list[Result]:
    """Return the effects that raise if a write outside `tested_writes` may truncate."""
    writes = [
        node
        for node in find_inner_nodes(outputs)
        if node.kind in (OpKind.WRITE_REGIONS, OpKind.FIT) and node not in tested_writes
    ]
    if not writes:
        return []
    analysis = _DtypeAnalysis(outputs)
    conditions = dict.fromkeys(map(analysis.make_truncation_condition, writes))
    message = builder.make_const(_MESSAGE.format(op=op_name), STR)
    throw = intern(OpKind.THROW, NEVER, (message,), "NotImplementedError")
    return [Result(EFFECT_LABEL, throw, c) for c in conditions if c is not FALSE]


class _DtypeAnalysis:
    def __init__(self, outputs: Sequence[Node]) -> None:
        #: The initial and the next value of each loop variable.
        self.state_values: dict[Node, Sequence[Node]] = {}
        for node in walk(outputs):
            if node.kind is OpKind.LOOP:
                loop = Loop.from_node(node)
                values = zip(loop.initial_values, loop.next_values, strict=True)
                self.state_values.update(zip(loop.states, values, strict=True))
        self.make_inexact_test = cache(self._make_inexact_test)

    def make_truncation_condition(self, write: Node) -> Node:
        """Return the condition that a float input reaches `write`, and none sets its dtype."""
        inputs = self.find_inputs(write.args[write.kind is OpKind.WRITE_REGIONS])
        dtype_sources = walk([write], self.get_dtype_sources)
        # An input that also sets the dtype cannot be truncated.
        tests = (
            _test_input(node, FALSE) for node in inputs if node not in dtype_sources
        )
        return builder.make_and(
            builder.make_not(self.make_inexact_test(write)),
            reduce(builder.make_or, tests, FALSE),
        )

    def find_inputs(self, value: Node) -> list[Node]:
        """Return the inputs whose gradients pass through `value`, in any step."""
        # A state's next value depends on the state, so `walk` would meet a cycle.
        nodes, pending = dict[Node, None](), [value]
        while pending:
            if (node := pending.pop()) not in nodes:
                nodes[node] = None
                pending += self.state_values.get(node, ())
                pending += get_differentiable_operands(node)
        return [n for n in nodes if n.kind is OpKind.READ and n.type.contains_tensors]

    def get_dtype_sources(self, node: Node) -> Sequence[Node]:
        if node.is_call_to("detach"):
            return node.args
        return self.state_values.get(node, ())[:1] or get_dtype_operands(node)

    def _make_inexact_test(self, node: Node) -> Node:
        """Return a test of the inputs that implies that `node` has an inexact dtype."""
        if node.kind is OpKind.READ:
            return _test_input(node, TRUE)
        if node.kind is OpKind.CONST:
            is_dtype = node.type.required == DTYPE
            return TRUE if is_dtype and node.attr not in INTEGRAL_DTYPES else FALSE
        if node.kind is OpKind.IF:
            return builder.make_and(*map(self.make_inexact_test, node.args[1:]))
        if sources := self.get_dtype_sources(node):
            return reduce(builder.make_or, map(self.make_inexact_test, sources))
        if node.is_call_to("full"):  # It takes the dtype of its fill value.
            fill_value = node.args[1]
            is_float = fill_value.type == FLOAT or isinstance(fill_value.attr, float)
            return TRUE if is_float else FALSE
        is_factory = node.kind is OpKind.CALL and not node.is_call_to(
            *_INTEGER_FACTORIES
        )
        has_tensors = any(arg.type.contains_tensors for arg in node.args)
        return TRUE if is_factory and node.type == TENSOR and not has_tensors else FALSE


def _test_input(value: Node, if_absent: Node) -> Node:
    """Return whether `value`, a dtype, a tensor or a list of tensors, has a float dtype."""
    if value.type.is_optional:
        test = _test_input(builder.unwrap(value), if_absent)
        return builder.make_if(builder.make_is_present(value), test, if_absent)
    if value.type.is_list and value.type.contains_tensors:
        tests = builder.map_lists(lambda element: _test_input(element, FALSE), value)
        return make_node(OpKind.ANY, BOOL, tests)
    if value.type == TENSOR:
        value = make_node(OpKind.DTYPE, DTYPE, value)
    return make_node(OpKind.IS_FLOATING, BOOL, value) if value.type == DTYPE else FALSE
