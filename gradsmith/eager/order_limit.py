"""An identity op that raises when differentiated more often than a rule's `max_order`.

It is a dispatcher operator, so each level of nested `torch.func` transforms records it.
Its `anchors` argument lists the tensors that the derivative depends on, which keeps the
op in the autograd graph even if the rule detached them.
"""

from typing import override

import torch
from torch import Tensor

from gradsmith.eager.grad_node import GradNode
from gradsmith.eager.operator import Operator
from gradsmith.errors import UnsupportedError
from gradsmith.makers import GradMaker, OpRule


class LimitOrderGrad(GradMaker):
    rule = "limit_order_grad"
    inputs = ("x", "anchors", "orders_left", "limited_rule")
    gradients = ("x", "anchors")
    supports_complex = True

    @override
    def composite(self) -> None:
        self.bind("x", self._propagate_derivative(self.output_grad("out")))

    @override
    def tangents(self) -> None:
        self.bind_tangent("out", self._propagate_derivative(self.tangent("x")))

    def _propagate_derivative(self, derivative: Tensor | None) -> Tensor | None:
        """Return `derivative` with one order fewer left, or raise if none is left."""
        _, anchors, orders_left, rule = self.arguments
        if orders_left == 0:
            raise UnsupportedError(
                f"{rule} is correct only up to its `max_order`, but a derivative of "
                "higher order was requested."
            )
        if derivative is None:
            return None
        limited_derivative: Tensor = torch.ops.gradsmith_eager.limit_order(
            derivative, anchors, orders_left - 1, rule
        )
        return limited_derivative


class LimitOrderNode(GradNode):
    maker = LimitOrderGrad
    reads = {"x": ("anchors",), "anchors": ("anchors",)}


_OP_NAME = "gradsmith_eager::limit_order"
RULE = OpRule(_OP_NAME, "order_limit.py", __name__, LimitOrderGrad, lambda x, *_: x)
OPERATOR = Operator(
    _OP_NAME,
    "(Tensor x, Tensor[] anchors, int orders_left, str limited_rule) -> Tensor",
    node=LimitOrderNode,
)
