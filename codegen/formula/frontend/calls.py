"""Resolves calls to ops of the specs, and inlines the ops that are only formulas."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce

from gradsmith.codegen.formula.frontend.builtins import FUNCTION_NAMES
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.conversions import convert
from gradsmith.codegen.formula.ir.function import EFFECT_LABEL, Result
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import (
    Location,
    SpecError,
    find_closest_name,
    make_error,
)
from gradsmith.codegen.spec.model import Argument, Entry, Op
from gradsmith.errors import GradsmithError

MAX_EXPRESSION_COUNT = 50_000


@dataclass
class LoweringContext:
    """The state that is shared while the formulas of one op are lowered."""

    catalog: Catalog
    #: Lowers an op's composite on the given arguments, to one node for each output.
    expand: Callable[[LoweringContext, Op, Sequence[Node]], list[Node]]
    #: Decides whether to call a helper as a function. If None, all helpers are inlined.
    should_outline: Callable[[LoweringContext, Op, Sequence[Node]], bool] | None = None
    #: New ops compute float16 and bfloat16 in float32.
    should_widen: bool = False
    #: True in the gradient of a new op that does not support complex values.
    assumes_real: bool = False
    #: The variable name that the formula gave to each value.
    names: dict[Node, str] = field(default_factory=dict)
    inlining_stack: list[Entry] = field(default_factory=list)
    #: The results of inlined formulas, by op and arguments, so that equal calls share
    #: them.
    inline_cache: dict[tuple[object, ...], list[Node]] = field(default_factory=dict)
    #: The number of other ops' rules that are currently being inlined.
    rule_depth: int = 0
    expression_count: int = 0
    random_call_count: int = 0
    #: The checks and random draws of a new op's forward so far. None in other formulas.
    effects: list[Result] | None = None
    #: The conditions under which the current expression runs, outermost first.
    branch_conditions: list[Node] = field(default_factory=list)
    #: The number of loops around the current expression.
    loop_depth: int = 0
    #: The subscripts with a tensor index, whose result is a copy and not a view.
    copying_subscripts: set[ast.Subscript] = field(default_factory=set)
    #: The operators that concatenate or repeat lists, whose result holds their tensors.
    list_operations: set[ast.BinOp] = field(default_factory=set)
    #: The elements of each list literal, before their conversion to a common type.
    literal_elements: dict[Node, list[Node]] = field(default_factory=dict)
    #: The type of each variable occurrence through which a statement writes in place.
    written_types: dict[ast.Name, types.Type] = field(default_factory=dict)

    @contextmanager
    def collect_effects(self, is_enabled: bool) -> Iterator[list[Result]]:
        """Yield the list that receives the effects of the `with` block."""
        effects: list[Result] = []
        previous, self.effects = self.effects, effects if is_enabled else None
        try:
            yield effects
        finally:
            self.effects = previous

    @contextmanager
    def enter_branch(self, condition: Node) -> Iterator[None]:
        self.branch_conditions.append(condition)
        try:
            yield
        finally:
            self.branch_conditions.pop()

    @contextmanager
    def enter_loop(self) -> Iterator[None]:
        self.loop_depth += 1
        try:
            yield
        finally:
            self.loop_depth -= 1

    def get_path_condition(self, start: int = 0) -> Node:
        """Return the conjunction of `branch_conditions[start:]`."""
        return reduce(builder.make_and, self.branch_conditions[start:], builder.TRUE)

    def count_expression(self, location: Location) -> None:
        """Count one lowered expression. Raise past `MAX_EXPRESSION_COUNT`."""
        self.expression_count += 1
        if self.expression_count > MAX_EXPRESSION_COUNT:
            message = (
                f"the formula expands to more than {MAX_EXPRESSION_COUNT} expressions"
            )
            # Abort the run: every other caller would take as long to reach the same
            # error.
            raise GradsmithError(
                make_error(location, message, "split the op into smaller ones")
            )

    @contextmanager
    def disable_outlining(self, condition: bool = True) -> Iterator[None]:
        """Inline every helper inside the `with` block, if `condition` is true."""
        previous = self.should_outline
        self.should_outline = None if condition else previous
        try:
            yield
        finally:
            self.should_outline = previous

    def call_aten(self, name: str, *args: Node, **keywords: Node) -> Node:
        """Call an ATen op that the generator itself inserts, such as `add` for `+`."""
        location = Location(self.catalog.files[0].source)
        return lower_call(self, self.catalog, f"aten.{name}", args, keywords, location)


def lower_call(
    context: LoweringContext,
    scope: Catalog,
    name: str,
    args: Sequence[Node],
    keywords: Mapping[str, Node],
    location: Location,
) -> Node:
    """Resolve `name` in `scope` and call it.

    Raise `SpecError` if no overload matches.
    """
    candidates = list(scope.find_callables(name))
    if not candidates:
        if name in scope.invalid_entries:
            raise SpecError()
        if name in scope.ops and name not in FUNCTION_NAMES:
            fix = "write its kernel as `namespace.op`, or give it only a `composite`"
            raise make_error(
                location, f"PyTorch cannot call the kernel of `{name}`", fix
            )
        if name in FUNCTION_NAMES:
            argument_types = ", ".join(str(arg.type) for arg in args)
            raise make_error(
                location,
                f"`{name}` does not take ({argument_types})",
                _suggest_none_test(args),
            )
        valid_names = scope.get_callable_names().union(FUNCTION_NAMES)
        fix = "define it, or see `gradsmith ops` for what exists"
        if closest_name := find_closest_name(name, valid_names):
            fix = f"did you mean `{closest_name}`? Otherwise {fix}"
        raise make_error(location, f"unknown function `{name}`", fix)
    return call_overloads(context, name, candidates, args, keywords, location)


def call_overloads(
    context: LoweringContext,
    name: str,
    candidates: Sequence[Op],
    args: Sequence[Node],
    keywords: Mapping[str, Node],
    location: Location,
    alternative: str = "",
    accepts_input_keyword: bool = False,
) -> Node:
    """Call the first candidate that takes the arguments.

    If none does, `alternative` is appended to the error's fix. With
    `accepts_input_keyword`, `input=` names a parameter `x`, as in PyTorch's bindings.
    """
    # An op's formula may call the built-in op that it is named after.
    non_recursive = [
        op for op in candidates if op not in context.inlining_stack or op.kernel
    ]
    for coerces_ints in (False, True):
        for op in non_recursive or candidates:
            renamed = _rename_input(op, keywords) if accepts_input_keyword else keywords
            bound = _bind_arguments(op, args, renamed, coerces_ints)
            if not isinstance(bound, str):
                return _drop_intermediates(op, _emit_call(context, op, bound, location))
            reason = bound
    forms = (f"`{name}{op.signature.args_text}`" for op in non_recursive or candidates)
    signatures = " or ".join(dict.fromkeys(forms))
    argument_types = ", ".join(
        [str(arg.type) for arg in args]
        + [f"{keyword}={value.type}" for keyword, value in keywords.items()]
    )
    cause = f": {reason}" if len(non_recursive or candidates) == 1 else ""
    fix = _suggest_none_test([*args, *keywords.values()], f"call it as {signatures}")
    fix = f"{fix}; {alternative}" if alternative else fix
    raise make_error(location, f"`{name}` does not take ({argument_types}){cause}", fix)


def _rename_input(op: Op, keywords: Mapping[str, Node]) -> Mapping[str, Node]:
    if "x" in keywords or all(a.name != "x" for a in op.signature.inputs):
        return keywords
    return {"x" if key == "input" else key: value for key, value in keywords.items()}


def _suggest_none_test(args: Sequence[Node], fix: str = "check the operands") -> str:
    if any(arg.type.is_optional and arg.kind is not OpKind.CONST for arg in args):
        return f"test a value that may be None with `is not None` first, and {fix}"
    return fix


def _bind_arguments(
    op: Op, args: Sequence[Node], keywords: Mapping[str, Node], coerces_ints: bool
) -> list[Node] | str:
    """Return every argument of `op` in schema order, or the reason for the mismatch.

    With `coerces_ints`, one or several ints are accepted for an `int[]`, and tensors
    for a final `Tensor[]`.
    """
    inputs, positional = op.signature.inputs, op.signature.positional
    last = len(positional) - 1
    takes_varargs = (
        coerces_ints and positional and positional[last].type.required == types.INTS
    )
    if takes_varargs and len(args) > last + 1:
        ints = [n for arg in args[last:] if (n := convert(arg, types.INT))]
        if len(ints) == len(args) - last and all(a.type != types.BOOL for a in args):
            args = [*args[:last], intern(OpKind.LIST, types.INTS, tuple(ints))]
    if (
        coerces_ints
        and positional
        and positional[last].type == types.TENSORS
        and {arg.type for arg in args[last:]} == {types.TENSOR}
    ):
        args = [*args[:last], intern(OpKind.LIST, types.TENSORS, tuple(args[last:]))]
    if len(args) > len(positional):
        return f"it has {len(positional)} positional arguments"
    arguments = {
        argument.name: arg for argument, arg in zip(positional, args, strict=False)
    }
    for name, value in keywords.items():
        if name in arguments or all(name != argument.name for argument in inputs):
            return (
                f"`{name}` is given twice"
                if name in arguments
                else f"it has no `{name}`"
            )
        arguments[name] = value
    bound = []
    for argument in inputs:
        if argument.name not in arguments:
            if not argument.has_default:
                return f"`{argument.name}` is missing"
            bound.append(make_default(argument))
            continue
        value = arguments[argument.name]
        if (
            coerces_ints
            and value.type == types.INT
            and argument.type.required == types.INTS
        ):
            value = intern(OpKind.LIST, types.INTS, (value,))
        converted = convert(value, argument.type)
        if converted is None:
            return f"`{argument.name}` must be {argument.type}"
        bound.append(converted)
    return bound


def make_default(argument: Argument) -> Node:
    """Return the default value of `argument` as a constant."""
    return builder.make_const(argument.default, argument.type)


def is_inlined(op: Op) -> bool:
    """Return whether a call of `op` is equivalent to its formula."""
    stops_gradients = op.non_differentiable or "discrete" in op.traits
    # The kernel in a bare `invoke` has no traits, so equal calls of it would be merged.
    invokes_random_kernel = "random" in op.traits and op.composite is None
    return not (op.kernel or op.backward or stops_gradients or invokes_random_kernel)


def _emit_call(
    context: LoweringContext, op: Op, args: Sequence[Node], location: Location
) -> Node:
    """Return the call of `op` on bound `args`, inlined or widened as `context` requires."""
    should_outline = context.should_outline
    is_outlined = (
        op.is_helper
        and should_outline is not None
        and should_outline(context, op, args)
    )
    if is_inlined(op) and not is_outlined:
        return inline(context, op, args, location)
    if inlined := _inline_if_random(context, op, args, location):
        return inlined
    if not context.should_widen:
        return _make_call(context, op, args, location)
    args = [
        _widen_dtype(arg) if arg.type.required == types.DTYPE else arg for arg in args
    ]
    result = _make_call(context, op, args, location)
    may_return_narrow = any(
        arg.type.required == types.DTYPE and _may_be_narrow(arg) for arg in args
    )
    if may_return_narrow and result.type == types.TENSOR:
        return builder.make_node(OpKind.WIDEN, result.type, result)
    return result


def _make_call(
    context: LoweringContext, op: Op, args: Sequence[Node], location: Location
) -> Node:
    """Return the `CALL` of `op`, and record it as an effect if it is random."""
    call = intern(OpKind.CALL, op.signature.result_type, tuple(args), op)
    if "random" not in op.traits:
        return call
    context.random_call_count += 1
    # A draw that does not depend on the innermost loop would be hoisted out of it.
    if context.loop_depth > bool(call.free_variables):
        message = f"`{op.name}` cannot draw new random numbers in each iteration"
        raise make_error(
            location, message, "draw them all before the loop, and index them"
        )
    if context.effects is not None and not context.loop_depth:
        context.effects.append(Result(EFFECT_LABEL, call, context.get_path_condition()))
    return call


def _inline_if_random(
    context: LoweringContext, op: Op, args: Sequence[Node], location: Location
) -> Node | None:
    """Inline a new op with a derived gradient if it draws, and otherwise return None.

    Its operator returns the draws as outputs that its signature does not list.
    """
    if op.kernel or op.backward or not (op.composite and op.non_differentiable):
        return None

    def stop_gradients(
        arguments: Sequence[Argument], values: Sequence[Node]
    ) -> list[Node]:
        return [
            (
                builder.map_tensors(value, partial(context.call_aten, "detach"))
                if argument.name in op.non_differentiable or not op.is_differentiable
                else value
            )
            for argument, value in zip(arguments, values, strict=True)
        ]

    if op.is_helper or op in context.inlining_stack:
        return None
    draw_count, effect_count = context.random_call_count, len(context.effects or ())
    result = inline(context, op, stop_gradients(op.signature.inputs, args), location)
    if context.random_call_count == draw_count:
        del (context.effects or [])[effect_count:]
        return None
    outputs = op.signature.outputs
    values = stop_gradients(outputs, result.args if outputs[1:] else [result])
    return (
        intern(OpKind.TUPLE, result.type, tuple(values), result.attr)
        if outputs[1:]
        else values[0]
    )


def widen_builtin(context: LoweringContext, node: Node) -> Node:
    """Adapt the built-in `node` to a new op, which computes in float32 or wider."""
    if node.kind is OpKind.CONJ and context.assumes_real:
        return node.args[0]
    if node.kind is OpKind.IS_COMPLEX and context.assumes_real:
        return builder.FALSE
    if node.kind is not OpKind.CAST:
        return node
    dtype = _widen_dtype(node.args[1])
    result = builder.make_node(OpKind.CAST, node.type, node.args[0], dtype)
    return (
        builder.make_node(OpKind.WIDEN, node.type, result)
        if _may_be_narrow(dtype)
        else result
    )


def _widen_dtype(dtype: Node) -> Node:
    """Map a tensor's dtype to its compute dtype. Literal dtypes are unchanged."""
    if dtype.kind in (OpKind.SOME, OpKind.IF):
        args = [
            _widen_dtype(arg) if arg.type.required == types.DTYPE else arg
            for arg in dtype.args
        ]
        return builder.make_node(dtype.kind, dtype.type, *args)
    if dtype.kind in (OpKind.DTYPE, OpKind.PROMOTE_TYPES):
        return builder.make_node(OpKind.WIDE_DTYPE, types.DTYPE, dtype)
    return dtype


def _may_be_narrow(dtype: Node) -> bool:
    if dtype.kind is OpKind.SOME:
        return _may_be_narrow(dtype.args[0])
    if dtype.kind is OpKind.CONST:
        return dtype.attr in ("float16", "bfloat16")
    return dtype.kind is not OpKind.WIDE_DTYPE


def inline(
    context: LoweringContext, op: Op, args: Sequence[Node], location: Location
) -> Node:
    """Return the formula of `op` on `args`. Raise `SpecError` if it is recursive."""
    if op in context.inlining_stack:
        cycle = [
            entry.name
            for entry in context.inlining_stack[context.inlining_stack.index(op) :]
        ]
        raise make_error(
            location,
            f"the formulas call each other in a cycle: {' -> '.join([*cycle, op.name])}",
            "write one of them in simpler ops",
        )
    key = (
        op,
        context.should_outline,
        context.should_widen,
        context.assumes_real,
        *args,
    )
    effect_counts = context.random_call_count, len(context.effects or ())
    results = context.inline_cache.get(key) or context.expand(context, op, args)
    if effect_counts == (context.random_call_count, len(context.effects or ())):
        context.inline_cache[key] = results
    if len(results) == 1:
        return results[0]
    names = tuple(output.name for output in op.signature.outputs)
    return intern(OpKind.TUPLE, op.signature.result_type, tuple(results), names)


def _drop_intermediates(op: Op, result: Node) -> Node:
    """Return `result` without the intermediates of `op`, if `op` is a new op."""
    if op.describes_kernel or not op.intermediates:
        return result
    outputs = tuple(
        builder.make_item(result, index)
        for index, output in enumerate(op.signature.outputs)
        if output.name not in op.intermediates
    )
    if len(outputs) == 1:
        return outputs[0]
    return intern(
        OpKind.TUPLE, types.make_tuple(*(node.type for node in outputs)), outputs
    )
