"""Differentiates an operator that has no rule with PyTorch's own backward."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.autodiff.callbacks import record_callback
from gradsmith.graph.autodiff.closure import ClosureTemplate
from gradsmith.graph.autodiff.custom_function import FunctionContext
from gradsmith.graph.autodiff.purity import is_pure
from gradsmith.graph.ir.node import CustomGradient, Node, Step, Value
from gradsmith.graph.ir.operators import Operator
from gradsmith.graph.ir.traversal import (
    collect_leaves,
    find_live_nodes,
    get_at_path,
    map_leaves,
)
from gradsmith.graph.tracing.tape import get_schema_results
from gradsmith.graph.tracing.tracer import Tracer


def differentiate_with_autograd(
    tracer: Tracer,
    node: Node,
    incoming: dict[Value, Value],
    active_values: set[Value],
    substitutes: Mapping[Value, Value] = MappingProxyType({}),
) -> list[tuple[Value, Value | None]]:
    """Trace PyTorch's backward of `node`, and return (input, gradient) pairs.

    `incoming` holds the gradients of the outputs. The backward reads `substitutes` in
    place of the node's arguments and results. Raises `UnsupportedError` if the operator
    has no backward, or if that fails.
    """

    def get_substitute(value: Value) -> Value:
        return substitutes.get(value, value)

    wrt_tensors = {
        value: tracer.wrap_value(get_substitute(value), True)
        for value in node.inputs
        if value in active_values
    }
    args, kwargs = map_leaves(
        Value,
        lambda value: (
            wrt_tensors[value]
            if value in wrt_tensors
            else tracer.wrap_value(get_substitute(value))
        ),
        (node.args, node.kwargs),
    )
    precomputed_result = node.op, map_leaves(Value, get_substitute, node.result)
    with (
        internals.autograd.disable_saved_tensors_hooks(),
        internals.patching.replace_attribute(tracer, "ignores_detach", True),
        internals.patching.replace_attribute(
            tracer, "precomputed_result", precomputed_result
        ),
    ):
        result = node.op.target(*args, **kwargs)
        outputs = {output: get_at_path(result, output.path) for output in incoming}
        differentiable_outputs = [
            output for output, tensor in outputs.items() if tensor.requires_grad
        ]
        if not node.op.is_aten and not internals.dispatch.has_autograd_kernel(
            node.op.target
        ):
            raise make_missing_rule_error(node, "and no backward of its own")
        if not differentiable_outputs:
            return []
        grad_fn = internals.tensors.get_grad_fn(outputs[differentiable_outputs[0]])
        formula = internals.function_interception.get_registered_formula(grad_fn)
        if formula is not None and not _is_traceable(formula.backward, vars(grad_fn)):
            return _record_formula_callback(
                tracer, node, formula, incoming, list(wrt_tensors)
            )
        try:
            grads = internals.autograd.run_engine(
                tuple(outputs[output] for output in differentiable_outputs),
                tuple(
                    tracer.wrap_value(incoming[output])
                    for output in differentiable_outputs
                ),
                *(False, tracer.tape.keeps_history, tuple(wrt_tensors.values()), True),
                accumulate_grad=False,
            )
        except RuntimeError as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise make_missing_rule_error(
                node, f"and its own backward failed ({reason})"
            ) from error
    return list(zip(wrt_tensors, tracer.read_values(grads), strict=True))


def _is_traceable(backward: Any, attributes: dict[str, Any]) -> bool:
    """Return whether one trace of `backward` is valid for every call."""
    return ClosureTemplate(backward, attributes).is_constant and is_pure(
        backward, attributes
    )


def _record_formula_callback(
    tracer: Tracer,
    node: Node,
    formula: Any,
    incoming: dict[Value, Value],
    wrt: list[Value],
) -> list[tuple[Value, Value | None]]:
    """Record a callback that runs the `register_autograd` formula of a custom operator."""
    op, values = node.op, [*node.inputs, *node.outputs]
    pairs = list(zip(op.parameters, op.bind(node.args, node.kwargs), strict=True))
    inputs = tuple(item for parameter, item in pairs if not parameter.kwarg_only)
    keywords = {
        parameter.name: item for parameter, item in pairs if parameter.kwarg_only
    }
    targets = [value for value in collect_leaves(Value, inputs) if value in wrt]

    def run_formula(arguments: list[Any]) -> list[Any]:
        runtime_values = dict(zip(values, arguments, strict=False))
        grads = dict(zip(node.outputs, arguments[len(values) :], strict=True))
        ctx = FunctionContext()
        ctx.needs_input_grad = tuple(
            (
                map_leaves(Value, wrt.__contains__, item)
                if collect_leaves(Value, item)
                else False
            )
            for item in inputs
        )
        if formula.setup_context is not None:
            setup_arguments = {"inputs": inputs, "output": node.result}
            setup_arguments |= {"keyword_only_inputs": keywords} if keywords else {}
            formula.setup_context(
                ctx=ctx, **map_leaves(Value, runtime_values.get, setup_arguments)
            )
        for value, grad in grads.items():
            if grad is None and value.layout and ctx.materialize_grads:
                grads[value] = torch.zeros_like(runtime_values[value])
        result = formula.backward(
            ctx, *map_leaves(Value, grads.get, get_schema_results(node))
        )
        input_grads = []
        for item, grad in zip(
            inputs, result if type(result) is tuple else (result,), strict=False
        ):
            elements = collect_leaves(Value, item)
            element_grads = (
                grad if isinstance(grad, (list, tuple)) else [grad] * len(elements)
            )
            input_grads += [
                element_grad
                for element, element_grad in zip(elements, element_grads, strict=True)
                if element in wrt
            ]
        return input_grads

    arguments = [*values, *map(incoming.get, node.outputs)]
    grads = record_callback(
        tracer, run_formula, arguments, [value.layout for value in targets]
    )
    return list(zip(targets, grads, strict=True))


def find_saved_values(
    tracer: Tracer, node: Node, incoming: dict[Value, Value], active_values: set[Value]
) -> set[Value]:
    """Return the values whose contents PyTorch's backward of `node` reads."""
    if node.op.name == "aten::copy":  # only `copy_` has a backward, which saves nothing
        return set()
    steps = tracer.tape.steps
    start = len(steps)
    grads = [
        grad
        for _, grad in differentiate_with_autograd(
            tracer, node, incoming, active_values
        )
        if grad
    ]
    readers = find_live_nodes(steps[start:], grads)
    return {
        value
        for reader in readers
        if not reader.op.reads_only_layout
        for value in reader.inputs
    }


def make_missing_rule_error(
    step: Step, reason: str = "and strict=True forbids a fallback"
) -> Exception:
    """Return the error for a `step` without a rule, with a YAML template for one."""
    if isinstance(step, CustomGradient) and step.inputs == step.outputs:
        return UnsupportedError(
            f"{step.provenance}: {step.name} has no rule, {reason}."
        )
    if isinstance(step, CustomGradient):
        name = step.name
        advice = "Write it as an op and call that instead"
        inputs = [f"x{index}" for index in range(len(step.inputs))]
        op_name = re.sub(
            r"(?<=[a-z0-9])(?=[A-Z])", "_", name.rpartition(".")[2]
        ).lower()
        args = [f"Tensor {input_name}" for input_name in inputs]
        body = "composite: out = ..."
        outputs = ["Tensor"] * len(step.outputs)
    else:
        name, op_name = step.op.name, step.op.short_name.strip("_")
        advice = "Add one to your specs"
        args, inputs = _format_arguments(step.op)
        body = f"kernel: {{func: {str(step.op.target).removesuffix('.default')}}}"
        outputs = [
            _format_type(schema_return.type) for schema_return in step.op.returns
        ]
    named_outputs = [
        f"{output_type}(out{index or ''})" for index, output_type in enumerate(outputs)
    ]
    formulas = "".join(f"    {input_name}_grad = ...\n" for input_name in inputs)
    return UnsupportedError(
        f"{step.provenance}: {name} has no rule, {reason}. {advice}, starting from:\n\n"
        f"- op: {op_name}\n  args: ({', '.join(args)})\n  output: {', '.join(named_outputs)}\n"
        f"  {body}\n  backward: {op_name}_grad\n\n"
        f"- backward_op: {op_name}_grad\n  composite: |\n{formulas}"
    )


def _format_arguments(op: Operator) -> tuple[list[str], list[str]]:
    """Return the spec declarations of the arguments of `op`, and the names of its tensors."""
    names = [
        "x" if parameter.name == "self" else parameter.name
        for parameter in op.parameters
    ]
    typed_names = [
        (_format_type(parameter.real_type), name)
        for parameter, name in zip(op.parameters, names, strict=True)
    ]
    tensors = [
        name for type_name, name in typed_names if type_name.startswith("Tensor")
    ]
    return [f"{type_name} {name}" for type_name, name in typed_names], tensors


def _format_type(schema_type: object) -> str:
    return internals.dispatch.format_schema_type(schema_type).replace("float", "double")
