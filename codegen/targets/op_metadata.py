"""The metadata of an op, for its reference page, `gradsmith ops` and `gradsmith verify`."""

import re
from dataclasses import asdict
from typing import Any

from gradsmith.codegen.formula.ir.function import LoweredOp
from gradsmith.codegen.spec.catalog import Catalog


def build_op_metadata(lowered: LoweredOp, catalog: Catalog) -> dict[str, Any]:
    """Return the row of ops.json for `lowered`."""
    op, rule = lowered.op, lowered.rule
    metadata: dict[str, Any] = {
        "name": op.name,
        "operator": catalog.get_operator(op).dispatcher_name,
        "source": op.location.source.name,
        "is_new": op.defines_operator,
        "is_cuda_only": "cuda_only" in op.traits,
        "gradient": _describe_gradient(lowered),
        "has_composite": lowered.forward is not None,
    }
    if op.hints:
        metadata["hints"] = {
            hint.name: {
                key: value
                for key, value in asdict(hint).items()
                if key != "name" and value is not None
            }
            for hint in op.hints
        }
        metadata["arguments"] = [argument.name for argument in op.signature.inputs]
    auxiliary_names = (*op.intermediates, *op.non_differentiable)
    outputs = op.signature.outputs
    if indices := [
        index for index, out in enumerate(outputs) if out.name in auxiliary_names
    ]:
        metadata["auxiliary_outputs"] = indices
    if op.is_external or lowered.kernel:
        metadata["kernel"] = "external" if op.is_external else "wrapped"
    if op.traits:
        metadata["traits"] = sorted(op.traits)
    if rule:
        calls_kernel = any(
            called.is_backward_kernel or "foreign" in called.traits
            for called in rule.composite.called_ops
        )
        metadata |= {
            "gradient_kernel": bool(rule.kernel or calls_kernel),
            "gradient_composite": not calls_kernel,
            "max_order": rule.max_order,
            "surrogate": rule.surrogate,
            "forward_mode": not isinstance(rule.tangents, str),
        }
        called = {
            callee.name
            for body in rule.bodies
            for callee in body.called_ops
            if not callee.is_helper
        }
        if names := sorted(
            name for name in called if "backward" in name or "_grad" in name
        ):
            metadata["backward_kernels"] = names
    if op.defines_operator:
        backward_op = rule and rule.backward_op
        gradient = backward_op and (backward_op.composite or backward_op.invoke)
        formula = op.composite or op.invoke
        metadata |= {
            "signature": f"{op.signature.args_text} -> {op.signature.output_text}",
            "description": op.description,
            "formula": (
                _normalize_indentation(formula.value)
                if formula
                else f"{op.kernel}(...)"
            ),
            "gradient_formula": (
                _normalize_indentation(gradient.value) if gradient else None
            ),
            "fusion": {
                phase: fusion.outcome for phase, fusion in lowered.fusions.items()
            },
            "reads": rule.residuals if rule else {},
        }
        callees = lowered.forward.called_ops if lowered.forward else []
        if operators := [
            catalog.get_operator(callee).dispatcher_name
            for callee in callees
            if callee.defines_operator
        ]:
            metadata["calls"] = operators
    return metadata


def _describe_gradient(lowered: LoweredOp) -> str:
    if lowered.rule and lowered.rule.gradients:
        return "written" if lowered.rule.backward_op else "derived"
    if not lowered.op.is_differentiable:
        return "not differentiable"
    return "by expansion" if lowered.forward else "no rule yet"


def escape_markdown(text: str) -> str:
    """Return Markdown that renders as exactly `text`."""
    escaped = re.sub(r"[\\`*_\[\]<>&|#~$!]", r"\\\g<0>", text)
    lines = (line.strip() for line in escaped.splitlines())
    return "\n".join(re.sub(r"^(\d*)([-+=.)])", r"\1\\\2", line) for line in lines)


def _make_fence(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def format_code_span(text: str) -> str:
    fence, padding = _make_fence(text, 1), " " * ("`" in text)
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def format_code_block(text: str, language: str = "") -> str:
    return f"{_make_fence(text, 3)}{language}\n{text}\n{_make_fence(text, 3)}"


def _normalize_indentation(formula: str) -> str:
    """Indent each level of `formula` by 4 spaces, whatever the spec file uses."""
    lines, widths = [], [0]
    for line in formula.strip().expandtabs().splitlines():
        if text := line.strip():
            width = len(line) - len(line.lstrip())
            widths = [*(outer for outer in widths if outer < width), width]
            text = "    " * (len(widths) - 1) + text
        lines.append(text)
    return "\n".join(lines)
