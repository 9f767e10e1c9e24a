"""Infers the declaration of a hand-written rule from the bare call that names it."""

from typing import NamedTuple

from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.diagnostics import (
    Diagnostic,
    SpecError,
    format_name_list,
    make_error,
    suggest_name,
)
from gradsmith.codegen.spec.model import Argument, BackwardOp, Call, Signature
from gradsmith.codegen.spec.reserved_names import can_name_rule


class Declaration(NamedTuple):
    """A rule that takes `inputs` and one flag per gradient, and returns `gradients`."""

    name: str
    inputs: tuple[Argument, ...]
    #: The forward inputs that get a gradient, named as in the backward op.
    gradients: tuple[Argument, ...]

    @property
    def signature(self) -> Signature:
        flags, outputs = [], []
        for primal in self.gradients:
            is_list = primal.type.required.is_list
            flag_type = types.make_list(types.BOOL) if is_list else types.BOOL
            flags.append(Argument(f"needs_{primal.name}", flag_type))
            gradient_type = types.get_gradient_type(primal.type)
            outputs.append(Argument(f"{primal.name}_grad", gradient_type))
        return Signature((*self.inputs, *flags), tuple(outputs))


def infer_declaration(rule: BackwardOp, call: Call, forward: Signature) -> Declaration:
    """Infer the declaration from `call` and the signature `forward` of the forward op.

    Raise `SpecError` if the call has an invalid argument or omits a gradient.
    """
    if not can_name_rule(call.name):
        fix = "choose a lowercase name that is not a keyword of Python or C++"
        raise make_error(call.text.location, f"`{call.name}` cannot name a rule", fix)
    forward = rule.rename_signature(forward)
    available_inputs = _get_available_inputs(rule, forward)
    primals = {
        f"{argument.name}_grad": argument
        for argument in forward.inputs
        if argument.type.contains_tensors
    }
    if rule.outputs is not None:
        primals = {
            output.name: primals[output.name]
            for output in rule.outputs
            if output.name in primals
        }
    inputs: dict[str, Argument] = {}
    gradients: dict[str, Argument] = {}
    diagnostics: list[Diagnostic] = []
    for name in call.arguments:
        if name in available_inputs and name not in inputs:
            inputs[name] = available_inputs[name]
        elif name in primals and name not in gradients:
            gradients[name] = primals[name]
        else:
            valid_names = [*available_inputs, *primals]
            diagnostics.append(_describe_invalid_argument(call, name, valid_names))
    if diagnostics:
        raise SpecError(*diagnostics)
    if not gradients and rule.outputs is not None:
        gradients = primals  # In Paddle, a call that names no gradient returns all.
    missing_names = [name for name in primals if name not in gradients]
    if not gradients or (missing_names and rule.outputs is not None):
        raise make_error(
            call.text.location,
            f"this call of the hand-written rule `{call.name}` omits "
            f"{format_name_list(missing_names) or 'its gradients'}",
            "name the gradients after its inputs; for a formula, assign them instead, "
            "as in `x_grad = ...`",
        )
    return Declaration(call.name, (*inputs.values(),), (*gradients.values(),))


def _get_available_inputs(rule: BackwardOp, forward: Signature) -> dict[str, Argument]:
    """Return the arguments that the call may pass, by name.

    An argument keeps its default only if the forward op does not have it.
    """
    forward_types = {
        argument.name: argument.type for argument in (*forward.inputs, *forward.outputs)
    }
    forward_types |= {
        f"{output.name}_grad": output.type
        for output in forward.outputs
        if output.type.contains_tensors
    }
    implicit_inputs = [Argument(*item) for item in forward_types.items()]
    available_inputs = {}
    for argument in implicit_inputs if rule.inputs is None else rule.inputs:
        name = argument.name
        if name in forward_types:
            value_type = forward_types[name]
            if argument.type.is_optional or name in rule.optional:
                value_type = types.make_optional(value_type)
            argument = Argument(name, value_type)
        available_inputs[name] = argument
    return available_inputs


def _describe_invalid_argument(
    call: Call, argument: str, valid_names: list[str]
) -> Diagnostic:
    """Diagnose an argument that is repeated, undeclared or not a plain name."""
    location, excerpt = call.text.find(argument), argument[:80]
    if argument in valid_names:
        message = f"`{argument}` is passed to `{call.name}` twice"
        return Diagnostic(location, message, "remove one")
    if argument.isidentifier():
        message = f"`{call.name}` is passed `{excerpt}`, which is not declared"
        fix = suggest_name(argument, valid_names, "add it to `args`")
        return Diagnostic(location, message, fix)
    keyword, equals_sign, _ = map(str.strip, argument.partition("="))
    fix = "pass only names; for a formula, assign its value, as in `x_grad = ...`"
    return Diagnostic(
        location,
        f"a bare call names a hand-written rule, which cannot be passed `{excerpt}`",
        f"write just `{keyword}`" if equals_sign and keyword in valid_names else fix,
    )
