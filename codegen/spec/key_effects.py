"""Reports the keys that have no effect on a new op or on its backward ops.

Ignoring a key is an error if the op then differs from what the key says, and otherwise a
warning. `keys.Key.effect` classifies the keys that never have an effect. The functions
here find those that another key overrides, or whose value has none.
"""

from collections.abc import Iterator

from gradsmith.codegen.spec import keys
from gradsmith.codegen.spec.diagnostics import Diagnostic, Location, Text, make_warning
from gradsmith.codegen.spec.entries import value_parser
from gradsmith.codegen.spec.model import BackwardOp, Entry, Op, Signature
from gradsmith.codegen.spec.yaml_tree import (
    MappingNode,
    SequenceNode,
    YamlNode,
    strip_locations,
)

_ALIASING_FIXES = {
    "inplace": "remove it, and call `input.copy_(result)` where the op is used",
    "view": "remove it; to share storage, call a view op of PyTorch outside this op",
}


def check_op_keys(op: Op) -> Iterator[Diagnostic]:
    yield from _check_unused_keys(op, keys.OP)
    yield from _check_kernel_keys(
        op, [argument.name for argument in op.signature.inputs]
    )
    if op.composite and op.invoke:
        yield _make_key_warning(op, "invoke", "since `composite` overrides it on an op")
    for trait in (
        value_parser.parse_list(op.fields["traits"][1]) if _is_set(op, "traits") else ()
    ):
        if "::" in trait:
            location = value_parser.locate_element(trait, op.fields["traits"][1])
            yield _make_no_effect_warning(
                location, f"the trait `{trait[:80]}`", "on a new op"
            )
    if op.backward and not op.is_differentiable:
        yield _make_key_warning(
            op, "backward", "since no output of this op is differentiable"
        )
    for argument in op.signature.inputs:
        if (
            argument.name in op.non_differentiable
            and not argument.type.contains_tensors
        ):
            cause = f"on `{argument.name}`, which is not a tensor"
            yield _make_key_warning(op, "non_differentiable", cause)
    yield from _check_hints(op)


def check_backward_keys(rule: BackwardOp, forward: Signature) -> Iterator[Diagnostic]:
    """`forward` is the forward op's signature, under the names that `rule` uses."""
    yield from _check_unused_keys(rule, keys.BACKWARD_OP)
    if rule.kernel and _is_set(rule, "invoke"):
        yield _make_key_warning(rule, "kernel", "since `invoke` overrides it")
    elif rule.kernel and not (rule.kernel.namespace and rule.inputs is not None):
        yield _make_key_warning(rule, "kernel", "without a namespace and `args`")
    else:
        yield from _check_kernel_keys(
            rule, [argument.name for argument in rule.inputs or ()]
        )
    if _is_set(rule, "backward") and rule.hand_written:
        cause = "on a hand-written rule, whose body autograd differentiates"
        yield _make_key_warning(rule, "backward", cause)
    elif _is_set(rule, "backward") and _is_set(rule, "composite"):
        for key in ("invoke", "kernel"):
            if _is_set(rule, key) and not rule.python_kernel:
                cause = "since a backward op with its own `backward` runs `composite`"
                yield _make_key_warning(rule, key, cause)
    arguments = {
        argument.name: argument.type for argument in (*forward.inputs, *forward.outputs)
    }
    for name in rule.no_need_buffer:
        if name not in arguments or not arguments[name].contains_tensors:
            cause = f"on `{name}`, which is not a tensor of the forward op"
            yield _make_key_warning(rule, "no_need_buffer", cause)
    for name in () if rule.hand_written else rule.optional:
        if name in arguments and not arguments[name].is_optional:
            cause = f"on `{name}`, which the forward op does not declare optional"
            yield _make_key_warning(rule, "optional", cause)


def _check_unused_keys(entry: Entry, kind: str) -> Iterator[Diagnostic]:
    for name, (text, _) in entry.fields.items():
        effect = keys.KEYS[kind][name].effect
        if not _is_set(entry, name) or effect in ("used", f"used_on_{kind}"):
            continue
        if effect == "aliasing" and kind == keys.OP:
            message = (
                f"`{name}` is not supported on a new op, "
                "whose outputs never mutate or alias its inputs"
            )
            yield Diagnostic(text.location, message, _ALIASING_FIXES[name])
        elif effect.startswith("used_on_"):
            other_kind = effect.removeprefix("used_on_")
            yield _make_key_warning(
                entry, name, f"here, only in an entry of kind `{other_kind}`"
            )
        else:
            yield _make_key_warning(entry, name, "in PyTorch; only Paddle reads it")


def _check_kernel_keys(entry: Entry, argument_names: list[str]) -> Iterator[Diagnostic]:
    kernel = entry.fields["kernel"][1] if entry.kernel else None
    for name, (text, node) in (
        kernel.fields.items() if isinstance(kernel, MappingNode) else ()
    ):
        effect = keys.KERNEL_KEYS.get(name)
        if effect == "unused":
            cause = "in PyTorch; only Paddle reads it"
            yield _make_no_effect_warning(
                text.location, f"`{name}` under `kernel`", cause
            )
        elif (
            effect == "argument_order"
            and value_parser.parse_list(node) != argument_names
        ):
            yield Diagnostic(
                text.location,
                f"`{name}` differs from `args`, which the kernel receives in order",
                f"replace `kernel` with `invoke: {entry.kernel}(...)`",
            )


def _check_hints(op: Op) -> Iterator[Diagnostic]:
    arguments = op.fields["verify"][1] if op.hints else None
    for _, hints in (
        arguments.fields.values() if isinstance(arguments, MappingNode) else ()
    ):
        assert isinstance(hints, MappingNode)
        for name, (text, node) in hints.fields.items():
            value_count = len(node.items) if isinstance(node, SequenceNode) else 1
            if value_count == 0 and name != "shape":
                yield _make_no_effect_warning(
                    text.location, f"the hint `{name}`", "without a value"
                )
            elif value_count > 1 and name in ("dtype", "matrix"):
                description = f"each value of the hint `{name}` before the last"
                yield _make_no_effect_warning(
                    text.location, description, "on the test inputs"
                )


def _is_set(entry: Entry, key: str) -> bool:
    return key in entry.fields and not _is_empty(entry.fields[key][1])


def _is_empty(node: YamlNode) -> bool:
    return (
        node.value in keys.NULL_LITERALS
        if isinstance(node, Text)
        else not strip_locations(node)
    )


def _make_key_warning(entry: Entry, key: str, cause: str) -> Diagnostic:
    return _make_no_effect_warning(entry.fields[key][0].location, f"`{key}`", cause)


def _make_no_effect_warning(
    location: Location, description: str, cause: str
) -> Diagnostic:
    return make_warning(location, f"{description} has no effect {cause}", "remove it")
