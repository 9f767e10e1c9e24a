"""Rewrites FX nodes to call PyTorch's higher-order operators on submodules."""

from collections.abc import Sequence

from torch import fx

from gradsmith import internals
from gradsmith.graph.ir.control_flow import ScanOperator
from gradsmith.graph.ir.operators import Operator


def attach_bodies(
    module: fx.GraphModule,
    call: fx.Node,
    op: Operator,
    bodies: Sequence[fx.GraphModule],
) -> None:
    """Add `bodies` to `module`, and make its node `call` of `op` pass them."""
    suffixes = ["body"] if isinstance(op, ScanOperator) else ["true", "false"]
    references = []
    for suffix, body in zip(suffixes, bodies, strict=True):
        name = f"{call.name}_{suffix}"
        module.add_submodule(name, body)
        with module.graph.inserting_before(call):
            references.append(module.graph.get_attr(name))
        references[-1].meta["gradsmith"] = call.meta["gradsmith"]
    if isinstance(op, ScanOperator):
        carries, sequences, invariants = op.split_inputs(call.args)
        call.target = internals.control_flow.SCAN
        call.args = (*references, carries, sequences, tuple(invariants))
    else:
        call.target = internals.control_flow.COND
        call.args = (call.args[0], *references, call.args[1:])
