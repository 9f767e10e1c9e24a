"""Reports the rule that gives the first NaN gradient under `detect_anomaly`."""

from functools import partial, update_wrapper

import torch
from torch import Tensor

from gradsmith.errors import GradsmithError
from gradsmith.graph.ir.graph import Subgraph
from gradsmith.graph.ir.node import Node, NodeProvenance, Value
from gradsmith.graph.ir.operators import Operator
from gradsmith.graph.ir.signature import Kind


def is_checking_nan() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def insert_nan_checks(stage: Subgraph) -> Subgraph:
    """Return `stage` with a check of each gradient that a rule returns.

    A rule's intermediates are not checked, since it may mask their NaNs.
    """
    gradients = {x.value for x in stage.inputs if x.kind == Kind.TANGENT}
    rule_results: set[Value] = set()
    for node in stage.nodes:
        for value in gradients.intersection(node.inputs):
            if (
                value.node
                and value.node.provenance.forward is not node.provenance.forward
            ):
                rule_results.add(value)
        if not gradients.isdisjoint(node.inputs):
            gradients.update(node.outputs)
    rule_results |= gradients & {x.value for x in stage.outputs if x.kind != Kind.SAVED}
    nodes = []
    for node in stage.nodes:
        nodes.append(node)
        for value in node.outputs:
            if (
                value in rule_results
                and value.layout
                and value.layout.is_differentiable
            ):
                check = update_wrapper(partial(_check_nan, node.provenance), _check_nan)
                nodes.append(
                    Node(Operator(check), [value], {}, [value], node.provenance)
                )
    return stage._replace(nodes=nodes)


def _check_nan(provenance: NodeProvenance, gradient: Tensor) -> None:
    if not gradient.isnan().any():
        return
    forward_node = provenance.forward and provenance.forward.node
    name = provenance.fallback or (
        forward_node.op.name if forward_node else "an output"
    )
    rule = f"rule {provenance.rule}" if provenance.rule else "no rule"
    raise GradsmithError(
        f"{provenance}: the backward of {name} ({rule}) returned nan values."
    )
