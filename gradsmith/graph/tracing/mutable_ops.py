"""Defines functional forms of custom operators that mutate their arguments."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.graph.ir.operators import Operator, get_operator
from gradsmith.graph.ir.traversal import map_leaves

NAMESPACE = "gradsmith_functional"
_library = torch.library.Library(NAMESPACE, "DEF")


@cache
def define_functional(op: Operator) -> Operator:
    """Return an operator that calls `op` on copies of the arguments that it mutates.

    It returns the results of `op`, followed by those copies.
    """
    declarations = [
        f"{_format_type(parameter)} {parameter.name}" for parameter in op.parameters
    ]
    returns = [_format_type(result) for result in op.returns]
    returns += [_format_type(op.parameters[index]) for index in op.mutated_indices]
    base_name = name = op.name.replace("::", "_").replace(".", "_") + "_functional"
    while hasattr(getattr(torch.ops, NAMESPACE), name):  # `op` was defined again
        name = f"{base_name}_{len(name)}_{id(op)}"
    _library.define(f"{name}({', '.join(declarations)}) -> ({', '.join(returns)})")
    kernel = partial(_call_on_copies, op)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    internals.library.register_fake(_library, f"{NAMESPACE}::{name}", kernel)
    functional = get_operator(getattr(getattr(torch.ops, NAMESPACE), name).default)
    functional.has_effect = True
    return functional


def _format_type(parameter: Any) -> str:
    return internals.dispatch.format_schema_type(parameter.real_type)


def _call_on_copies(op: Operator, *args: Any) -> Any:
    arguments = list(args)
    for index in op.mutated_indices:
        arguments[index] = map_leaves(Tensor, Tensor.clone, arguments[index])
    result = op.call_positionally(arguments)
    results = list(result) if len(op.returns) > 1 else [result] * len(op.returns)
    results += [arguments[index] for index in op.mutated_indices]
    return tuple(results) if len(results) > 1 else results[0]
