"""Validates entries against one another. Formulas are checked during lowering."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.declarations import infer_declaration
from gradsmith.codegen.spec.diagnostics import (
    Diagnostic,
    SpecError,
    make_error,
    make_warning,
    suggest_choice,
    suggest_name,
)
from gradsmith.codegen.spec.external_ops import get_signature, has_formula
from gradsmith.codegen.spec.higher_order import GRADIENT
from gradsmith.codegen.spec.key_effects import check_backward_keys, check_op_keys
from gradsmith.codegen.spec.model import Argument, BackwardOp, Entry, Op, Signature
from gradsmith.codegen.spec.paddle import check_invoke
from gradsmith.codegen.spec.reserved_names import can_name_argument, can_name_op


def validate_catalog(catalog: Catalog) -> set[Entry]:
    """Add errors and warnings to `catalog.diagnostics`, and return the valid entries."""
    validator, valid_entries = _Validator(catalog), set()
    for entry in catalog.iter_entries():
        with catalog.diagnostics.collect_errors(entry.name):
            validator.check_entry(entry)
            valid_entries.add(entry)
        with catalog.diagnostics.collect_errors(entry.name):
            validator.check_backward_reference(entry)
            continue
        # If the entry stayed valid, a derived gradient would replace the missing one.
        if entry not in validator.external_entries:
            valid_entries.discard(entry)
    return valid_entries


class _Validator:
    """Each `check_` method raises `SpecError` for an invalid entry."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        #: The name of a backward op -> the entries whose `backward` names it.
        self.forward_entries: dict[str, list[Entry]] = {}
        for entry in catalog.iter_entries():
            if entry.backward:
                self.forward_entries.setdefault(entry.backward.value, []).append(entry)
        self.external_entries = {
            entry
            for op in catalog.external_ops
            for entry in catalog.get_gradient_chain(op)
        }
        self.is_complete = all(file.is_complete for file in catalog.files)
        self.rules_of_invalid_entries = set(catalog.invalid_entries.values())
        #: The name of a hand-written rule -> its input types and its first caller.
        self.declarations: dict[str, tuple[list[types.Type], BackwardOp]] = {}

    def check_entry(self, entry: Entry) -> None:
        if entry in self.external_entries and self.is_complete:
            self.add_diagnostics(entry, check_invoke(entry, self.catalog))
        if isinstance(entry, BackwardOp):
            self.check_rule(entry)
        elif isinstance(entry, Op) and entry not in self.external_entries:
            _check_op(entry)
            # A promoted op has the keys of its backward op, which is checked itself.
            if entry.defines_operator and GRADIENT not in entry.traits:
                self.add_diagnostics(entry, check_op_keys(entry))

    def add_diagnostics(self, entry: Entry, diagnostics: Iterable[Diagnostic]) -> None:
        """Record `diagnostics`, and raise `SpecError` if one of them is an error."""
        has_errors = False
        for diagnostic in diagnostics:
            self.catalog.diagnostics.add(replace(diagnostic, entry=entry.name))
            has_errors |= diagnostic.severity == "error"
        if has_errors:
            raise SpecError()

    def check_backward_reference(self, entry: Entry) -> None:
        if entry.backward is None or self.catalog.get_rule(entry) is not None:
            return
        name = entry.backward.value
        if name in self.catalog.invalid_entries or not self.is_complete:
            raise SpecError()
        unreferenced_names = set(self.catalog.backward_ops) - set(self.forward_entries)
        raise make_error(
            entry.backward.location,
            f"there is no backward op `{name}`",
            suggest_name(name, unreferenced_names, f"add `- backward_op: {name}`"),
        )

    def check_rule(self, rule: BackwardOp) -> None:
        forward_entries = self.forward_entries.get(rule.name, [])
        if not forward_entries:
            if self.is_complete and rule.name not in self.rules_of_invalid_entries:
                raise self.make_unreferenced_rule_error(rule)
            return
        if rule not in self.external_entries and not (rule.composite or rule.invoke):
            raise _make_missing_implementation_error(rule)
        forward_names = [entry.name.rstrip("_") for entry in forward_entries]
        if rule.forward_name and rule.forward_name.rstrip("_") not in forward_names:
            raise make_error(
                rule.get_location("forward"),
                f"`forward` names `{rule.forward_name}`, but this is the gradient of "
                f"`{forward_entries[0].name}`",
                "correct the name, or omit `forward`",
            )
        for entry in forward_entries:
            signature = get_signature(entry)
            if signature is None:
                raise make_error(
                    entry.get_location("backward"),
                    f"`{entry.name}` has a `backward`, but no signature",
                    f"add `args` and `output` to `{entry.name}`",
                )
            _check_forward_signature(rule, entry.name, signature)
            forward = rule.rename_signature(signature)
            if isinstance(entry, Op) and GRADIENT in entry.traits:
                _check_gradient_name_conflicts(rule, forward)
            _check_rule_arguments(rule, entry.name, forward)
            self.add_diagnostics(rule, _compare_defaults(rule, entry.name, forward))
            self.check_hand_written(rule, signature)
            if rule not in self.external_entries:
                self.add_diagnostics(rule, check_backward_keys(rule, forward))

    def make_unreferenced_rule_error(self, rule: BackwardOp) -> SpecError:
        name = rule.forward_name or rule.name.removesuffix("_grad")
        entry = self.catalog.ops.get(name) or self.catalog.backward_ops.get(name)
        if rule.forward_name and entry is None:
            message = f"its forward op `{name}` is not in these specs"
            return make_error(
                rule.location, message, "add that op, or remove this entry"
            )
        if entry and entry.backward and not self.catalog.get_rule(entry):
            # `check_backward_reference` reports that entry, and suggests this rule.
            return SpecError()
        fix = f"add `backward: {rule.name}` to its forward op"
        return make_error(rule.location, "no op names this gradient", fix)

    def check_hand_written(self, rule: BackwardOp, forward: Signature) -> None:
        if (call := rule.hand_written) is None:
            return
        declaration = infer_declaration(rule, call, forward)
        passes_only_inputs = len(declaration.inputs) == len(call.arguments)
        if (
            passes_only_inputs
            and rule not in self.external_entries
            and any(self.catalog.find_callables(call.name))
        ):
            raise make_error(
                call.text.location,
                "this value is not assigned",
                f"write `{declaration.gradients[0].name}_grad = {call.name}(...)`",
            )
        input_types = [argument.type for argument in declaration.signature.inputs]
        expected_types, first_caller = self.declarations.setdefault(
            call.name, (input_types, rule)
        )
        if input_types != expected_types:
            first_location = first_caller.get_location("composite")
            raise make_error(
                call.text.location,
                f"`{call.name}` is called with other types at {first_location}",
                "pass the same types, or give the rules distinct names",
            )


def _make_missing_implementation_error(rule: BackwardOp) -> SpecError:
    fix = "add `composite: x_grad = ...`"
    if rule.kernel:
        return make_error(
            rule.get_location("kernel"),
            f"PyTorch cannot call the kernel `{rule.kernel}`",
            f"name it as `namespace.op` and list its `args`, or {fix}",
        )
    message = "this backward op has no `composite`, `invoke` or `kernel`"
    return make_error(rule.location, message, fix)


def _check_op(op: Op) -> None:
    """Check that `op` has an implementation, and a new op's names and outputs."""
    if not (op.kernel or op.composite or op.invoke):
        message = "this op has no `composite`, `invoke` or `kernel`"
        fix = "add `composite: out = ...` or `kernel: {func: namespace.op}`"
        raise make_error(op.location, message, fix)
    if not op.defines_operator:
        return
    if not can_name_op(op.name):
        message = f"`{op.name}` cannot name an op"
        raise make_error(op.location, message, "choose another name")
    inputs, outputs = op.signature.inputs, op.signature.outputs
    names = [argument.name for argument in (*inputs, *outputs)]
    gradient_names = _get_gradient_types((*inputs, *outputs))
    for key, arguments in (("args", inputs), ("output", outputs)):
        for name in (argument.name for argument in arguments):
            if not can_name_argument(name):
                message = f"the name `{name}` is reserved"
                fix = f"rename it, for example to `{name.strip('_') or 'value'}_`"
                raise make_error(op.get_location(key, name), message, fix)
            shadows_gradient = name in gradient_names and GRADIENT not in op.traits
            if names.count(name) > 1 or shadows_gradient:
                message = f"`{name}` is also the name of an output or of a gradient"
                raise make_error(op.get_location(key, name), message, "rename it")
    for output in outputs:
        if output.type not in (types.TENSOR, types.TENSORS):
            raise make_error(
                op.get_location("output", output.name),
                f"the output `{output.name}` has type {output.type}",
                "a new op returns `Tensor` or `Tensor[]`",
            )
    if set(op.intermediates) == {output.name for output in outputs}:
        raise make_error(
            op.get_location("intermediate"),
            "every output is intermediate",
            "remove at least one output from `intermediate`",
        )


def _get_gradient_types(arguments: Iterable[Argument]) -> dict[str, types.Type]:
    """Map `NAME_grad` to the type of NAME, for each argument that contains tensors."""
    return {
        f"{argument.name}_grad": argument.type
        for argument in arguments
        if argument.type.contains_tensors
    }


def _check_forward_signature(
    rule: BackwardOp, op_name: str, signature: Signature
) -> None:
    """Check that the `forward` key of `rule` matches the forward op's `signature`."""
    if rule.forward is None:
        return
    input_count = len(rule.forward.inputs)
    # Paddle omits trailing attributes that the gradient does not use.
    may_omit_inputs = not has_formula(rule) and all(
        argument.has_default for argument in signature.inputs[input_count:]
    )
    fix = f"write `{op_name}{signature.args_text} -> {signature.output_text}`, or omit `forward`"
    if (
        len(rule.forward.outputs) != len(signature.outputs)
        or input_count > len(signature.inputs)
        or (input_count < len(signature.inputs) and not may_omit_inputs)
    ):
        message = (
            f"`forward` and `{op_name}` differ in their number of arguments or outputs"
        )
        raise make_error(rule.get_location("forward"), message, fix)
    actual_arguments = (*rule.forward.inputs, *rule.forward.outputs)
    expected_arguments = (*signature.inputs[:input_count], *signature.outputs)
    for actual, expected in zip(actual_arguments, expected_arguments, strict=True):
        if not _is_compatible(actual.type, expected.type):
            message = f"`{actual.name}` has type {actual.type}, but `{op_name}` has `{expected}` at that position"
            raise make_error(rule.get_location("forward", actual.name), message, fix)


def _check_gradient_name_conflicts(rule: BackwardOp, forward: Signature) -> None:
    names = {argument.name for argument in (*forward.inputs, *forward.outputs)}
    for name in sorted(name for name in names if f"{name}_grad" in names):
        raise make_error(
            rule.get_location("forward"),
            f"`{name}_grad` would mean both an argument and the gradient of `{name}`",
            f"give it another name, such as `grad_{name}`, in this entry's `forward`",
        )


def _check_rule_arguments(rule: BackwardOp, op_name: str, forward: Signature) -> None:
    """Check the names and types that `rule` declares against the renamed `forward`."""
    input_types = {
        argument.name: argument.type for argument in (*forward.inputs, *forward.outputs)
    }
    input_types |= {f"{output.name}_grad": output.type for output in forward.outputs}
    for argument in rule.inputs or ():
        name = argument.name
        if name not in input_types and not argument.has_default:
            raise make_error(
                rule.get_location("args", name),
                f"`{name}` is not an input, output or output gradient of `{op_name}`",
                suggest_choice(name, input_types),
            )
        expected_type = input_types.get(name, argument.type)
        if not _is_compatible(argument.type, expected_type):
            raise make_error(
                rule.get_location("args", name),
                f"`{name}` has type {expected_type} in the forward op",
                f"declare it as {expected_type}",
            )
    output_types = _get_gradient_types(forward.inputs)
    for output in rule.outputs or ():
        name = output.name
        if name not in output_types and name not in rule.intermediates:
            raise make_error(
                rule.get_location("output", name),
                f"`{name}` is not the gradient of a tensor input of `{op_name}`",
                suggest_choice(name, output_types),
            )
        expected_type = output_types.get(name, output.type)
        if not _is_compatible(output.type, expected_type):
            raise make_error(
                rule.get_location("output", name),
                f"`{name}` is the gradient of a {expected_type.required}",
                f"declare it as {expected_type.required}",
            )
    if rule.inputs is not None:
        return  # The parser has checked the keys below against `args`.
    for key, names in (
        ("optional", rule.optional),
        ("no_need_buffer", rule.no_need_buffer),
    ):
        for name in names:
            if name not in input_types and name not in output_types:
                raise make_error(
                    rule.get_location(key, name),
                    f"`{key}` names `{name[:80]}`, which `{op_name}` does not have",
                    suggest_choice(name, input_types),
                )


def _compare_defaults(
    rule: BackwardOp, op_name: str, forward: Signature
) -> Iterator[Diagnostic]:
    """Warn of defaults that differ from those of the renamed `forward`.

    They have no effect, because a maker always receives the forward call's values.
    """
    forward_arguments = {
        argument.name: argument for argument in forward.inputs if argument.has_default
    }
    arguments_by_key = {
        "forward": rule.forward.inputs if rule.forward else (),
        "args": rule.inputs or (),
    }
    for key, arguments in arguments_by_key.items():
        for actual in arguments:
            expected = forward_arguments.get(actual.name, actual)
            if actual.has_default and actual.default != expected.default:
                yield make_warning(
                    rule.get_location(key, actual.name),
                    f"the default of `{actual}` differs from `{expected}` in `{op_name}`",
                    "use the same default in both",
                )


def _is_compatible(first: types.Type, second: types.Type) -> bool:
    """Return whether the types match, ignoring optionality and the kind of number."""
    first, second = first.required, second.required
    if first.is_list and second.is_list:
        return _is_compatible(first.inner, second.inner)
    return first == second or {first, second} <= set(types.NUMBERS)
