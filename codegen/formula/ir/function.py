"""The result of lowering an op: the functions that the targets print."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.node import Node, intern, is_random_call, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.shape_inference import infer_shape
from gradsmith.codegen.spec.model import BackwardOp, Op
from gradsmith.codegen.spec.types import BOOL, Type

INPUT, OUTPUT, OUTPUT_GRAD, TANGENT = "input", "output", "output_grad", "tangent"
#: The label of a result that is evaluated for its side effect, and then discarded.
EFFECT_LABEL = "!"


def make_read(role: str, name: str, type: Type) -> Node:
    """Return the leaf that reads `name` in `role`, such as `INPUT`."""
    return intern(OpKind.READ, type, (), (role, name))


def make_needs(name: str) -> Node:
    """Return the condition that the gradient of the input `name` is requested."""
    return intern(OpKind.NEEDS, BOOL, (), name)


@dataclass(frozen=True)
class Result:
    """One result of a function. It is computed only where `condition` holds."""

    label: str
    node: Node
    condition: Node = builder.TRUE
    #: Whether a None value is returned by binding nothing.
    may_be_absent: bool = False


@dataclass(eq=False)
class Body:
    """One function: its results, and the variable names that its formula used."""

    results: Sequence[Result]
    names: dict[Node, str]
    #: A condition that holds on every call.
    assumption: Node = builder.TRUE
    #: The checks and random draws that run first, in program order.
    effects: Sequence[Result] = ()

    @property
    def roots(self) -> list[Node]:
        return [result.node for result in self.results]

    @cached_property
    def nodes(self) -> list[Node]:
        return walk([*self.roots, *self.effect_nodes])

    @cached_property
    def effect_nodes(self) -> list[Node]:
        return walk(
            n for effect in self.effects for n in (effect.condition, effect.node)
        )

    @property
    def draws_random_numbers(self) -> bool:
        return any(map(is_random_call, self.nodes))

    @cached_property
    def called_ops(self) -> list[Op]:
        return list(dict.fromkeys(n.attr for n in self.nodes if n.kind is OpKind.CALL))


@dataclass
class Rule:
    """The gradient of one op. `backward_op` is None if the gradient was derived."""

    name: str
    backward_op: BackwardOp | None
    composite: Body
    #: The gradient through backward kernels, if it differs from `composite`.
    kernel: Body | None
    surrogate: bool
    supports_complex: bool
    max_order: int | None
    #: The outputs whose gradients the rule covers.
    covered_outputs: tuple[str, ...] = ()
    #: For each gradient, the forward inputs and outputs whose values it reads.
    residuals: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: The forward-mode function, or the reason why there is none. Only new ops have
    #: one.
    tangents: Body | str = "forward mode is not generated for this op"

    @property
    def bodies(self) -> list[Body]:
        return [self.composite, *([self.kernel] if self.kernel else [])]

    @property
    def gradients(self) -> tuple[str, ...]:
        return tuple(result.label for result in self.composite.results)


@dataclass
class Fusion:
    """A body with kernel launches (None if nothing fused), and a summary for users."""

    body: Body | None
    outcome: str


@dataclass
class LoweredOp:
    """Every function that is generated for `op`."""

    op: Op
    #: None for a helper that is always inlined.
    forward: Body | None
    rule: Rule | None = None
    #: The call of the existing kernel that a new op wraps.
    kernel: Body | None = None
    #: The fusion results of a new op, under the keys "forward" and "backward".
    fusions: dict[str, Fusion] = field(default_factory=dict)

    @property
    def bodies(self) -> list[Body]:
        forward_bodies = [self.forward, self.kernel]
        rule_bodies = [*self.rule.bodies, self.rule.tangents] if self.rule else []
        return [
            body for body in (*forward_bodies, *rule_bodies) if isinstance(body, Body)
        ]

    @property
    def called_ops(self) -> list[Op]:
        return [op for body in self.bodies for op in body.called_ops]


def make_gradient_results(gradients: Mapping[str, Node]) -> list[Result]:
    """Return one optional result for each input name in `gradients`."""
    return [
        Result(name, _strip_final_fit(grad, name), make_needs(name), True)
        for name, grad in gradients.items()
    ]


def _strip_final_fit(grad: Node, name: str) -> Node:
    """Remove a final fit of `grad` to the input `name`, which the grad maker repeats."""
    if grad.kind in (OpKind.FIT, OpKind.SUM_TO):
        shape = infer_shape(grad)
        primal = shape.args[0] if shape.kind is OpKind.SHAPE else shape
        primal = primal.args[0] if primal.kind is OpKind.UNWRAP else primal
        is_own_input = primal.kind is OpKind.READ and primal.attr == (INPUT, name)
        return _strip_final_fit(grad.args[0], name) if is_own_input else grad
    if grad.kind is OpKind.SOME:
        return builder.make_some(_strip_final_fit(grad.args[0], name))
    if grad.kind is OpKind.IF:
        return builder.make_if(
            grad.args[0], *(_strip_final_fit(branch, name) for branch in grad.args[1:])
        )
    return grad
