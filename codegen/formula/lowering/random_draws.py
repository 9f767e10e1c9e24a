"""Saves the random draws of a forward formula, so that its gradient reads the same values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.builder import make_node
from gradsmith.codegen.formula.ir.function import OUTPUT, Result, make_read
from gradsmith.codegen.formula.ir.node import Node, is_random_call, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.shape_inference import try_annotate_shape
from gradsmith.codegen.spec.model import Argument, Op, Signature
from gradsmith.codegen.spec.types import BOOL, FLOAT, INTS, TENSOR


@dataclass(frozen=True)
class SavedDraws:
    """An op that has one more `intermediate` output for each random draw."""

    op: Op
    #: The value of each output of `op`.
    forward_values: list[Node]
    #: The same values, computed from the saved outputs. The gradient is derived from these.
    replayed_values: list[Node]


def drop_redundant_effects(
    effects: Sequence[Result], roots: Sequence[Node]
) -> list[Result]:
    """Return `effects` without duplicates, and without a sole draw that `roots` use."""
    effects = [e for e in dict.fromkeys(effects) if e.condition is not builder.FALSE]
    draws = [effect for effect in effects if is_random_call(effect.node)]
    is_redundant = len(draws) == 1 and draws[0].node in walk(roots)
    return [effect for effect in effects if not (is_redundant and effect in draws)]


def save_draws(
    context: LoweringContext, op: Op, values: Sequence[Node], effects: Sequence[Result]
) -> SavedDraws | None:
    """Add the draws in `effects` to the outputs `values`. Return None if there are none."""
    used_nodes = set(walk(values))
    taken_names = {a.name for a in (*op.signature.inputs, *op.signature.outputs)}
    saved_values: dict[str, Node] = {}
    reads: dict[Node, Node] = {}
    for effect in effects:
        if effect.node in used_nodes and (draw := _get_sample(effect.node)):
            name = f"random_draw_{len(reads)}"
            while name in taken_names:
                name += "_"
            saved_values[name] = builder.make_if(
                effect.condition,
                draw,
                context.call_aten("zeros", builder.make_const((0,), INTS)),
            )
            reads[draw] = try_annotate_shape(make_read(OUTPUT, name, TENSOR), draw)
    if not reads:
        return None

    def replay(old: Node, new: Node) -> Node | None:
        if old.kind is OpKind.ITEM and old.attr == 0:
            mask = (
                reads.get(builder.make_item(old.args[0], 1))
                if _is_dropout(old)
                else None
            )
            return mask and _apply_dropout_mask(context, new.args[0], mask)
        return reads.get(old)

    names = tuple(saved_values)
    outputs = (*op.signature.outputs, *(Argument(name, TENSOR) for name in names))
    extended_op = replace(
        op,
        signature=Signature(op.signature.inputs, outputs),
        intermediates=op.intermediates + names,
        non_differentiable=op.non_differentiable + names,
        traits=op.traits | {"random"},
    )
    context.catalog.register_synthetic_entry(extended_op)
    return SavedDraws(
        extended_op,
        [*values, *saved_values.values()],
        [*builder.rewrite(values, replay, context.names), *reads.values()],
    )


def _is_dropout(item: Node) -> bool:
    return item.args[0].is_call_to("native_dropout")


def _get_sample(call: Node) -> Node | None:
    """Return the random tensor of `call`, or None if a gradient flows through it."""
    if call.is_call_to("native_dropout"):
        return builder.make_item(call, 1)
    is_sample = is_random_call(call) and call.type == TENSOR and call.attr.is_aten
    return call if is_sample and not call.is_call_to("_standard_gamma") else None


def _apply_dropout_mask(context: LoweringContext, dropout: Node, mask: Node) -> Node:
    """Return the first result of the call `dropout`, given its `mask`."""
    tensor, probability, is_training = dropout.args
    zero, one = (builder.make_const(number, FLOAT) for number in (0.0, 1.0))
    keep_probability = make_node(OpKind.SUB, FLOAT, one, probability)
    scale = builder.make_if(
        make_node(OpKind.EQ, BOOL, probability, one),
        zero,
        make_node(OpKind.TRUEDIV, FLOAT, one, keep_probability),
    )
    is_active = builder.make_or(
        builder.make_is_none(is_training), builder.unwrap(is_training)
    )
    masked = context.call_aten("mul", tensor, mask)
    return context.call_aten("mul", masked, builder.make_if(is_active, scale, one))
