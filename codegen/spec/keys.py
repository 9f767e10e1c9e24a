"""The table of valid entry keys, shared by the parser and the JSON Schema."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

SPEC_FORMAT = 1

OP, BACKWARD_OP, HELPER = KINDS = ("op", "backward_op", "helper")
#: Paddle's names for the entry kinds until late 2022.
LEGACY_KINDS = {"api": OP, "backward_api": BACKWARD_OP}
AUTOCAST_POLICIES = ("keep", "lower", "float32")
TRAITS = (
    "pointwise",
    "discrete",
    "random",
    "cuda_only",
    "differentiable_intermediates",
)
TRUE_LITERALS, FALSE_LITERALS = ("true", "yes", "on"), ("false", "no", "off")
TENSOR_HINTS = ("shape", "dtype", "range", "matrix")
ATTRIBUTE_HINTS = ("values",)
NULL_LITERALS = ("", "~", "null")

#: What a key does on a new op and its backward ops. key_effects.py reports all but "used".
#:   used_on_KIND    It is used in that kind of entry, and a warning in the other.
#:   unused          Only Paddle reads it: a warning.
#:   aliasing        It changes an op's semantics: an error. On a backward op it only lets
#:                   Paddle reuse a buffer: a warning.
#:   argument_order  An error unless it repeats `args`.
type Effect = Literal[
    "used", "used_on_op", "used_on_backward_op", "unused", "aliasing", "argument_order"
]
_DOTTED_NAME = r"[A-Za-z_][A-Za-z0-9_]*(?:\.[A-Za-z_][A-Za-z0-9_]*)*"
#: The value of `python` under `kernel`.
PYTHON_FUNCTION_PATTERN = f"{_DOTTED_NAME}:{_DOTTED_NAME}"
KERNEL_KEYS: Mapping[str, Effect] = {
    "func": "used",
    "python": "used",
    "param": "argument_order",
    "data_type": "unused",
    "layout": "unused",
    "backend": "unused",
    "force_backend": "unused",
    "use_gpudnn": "unused",
}

#: The syntax of a key's value. "list" is a comma-separated string or a list of strings.
type ValueSyntax = Literal[
    "name", "text", "list", "bool", "order", "kernel", "hints", "any"
]


class Key(NamedTuple):
    kinds: tuple[str, ...]
    #: A tuple enumerates the valid values.
    syntax: ValueSyntax | tuple[str, ...]
    effect: Effect
    description: str


_OP_KINDS = (OP, BACKWARD_OP)
_KEYS: Mapping[str, Key] = {
    OP: Key((OP,), "name", "used", "The name of a forward op."),
    BACKWARD_OP: Key((BACKWARD_OP,), "name", "used", "The name of a gradient rule."),
    HELPER: Key((HELPER,), "name", "used", "The name of a formula that others call."),
    "description": Key(
        KINDS, "text", "used", "Text for docstrings and the reference page."
    ),
    "args": Key(KINDS, "list", "used", "The inputs: `(Tensor x, double eps = 1e-6)`."),
    "output": Key(
        KINDS, "list", "used", "The outputs: `Tensor(out), Tensor[](parts)`."
    ),
    "optional": Key(KINDS, "list", "used", "The inputs and outputs that may be None."),
    "composite": Key(
        KINDS,
        "text",
        "used",
        "A formula, or on a backward op a call of a hand-written rule.",
    ),
    "kernel": Key(
        _OP_KINDS,
        "kernel",
        "used",
        "An existing operator, `{func: aten.tanh}`, or a Python function, `{python: package.module:function}`.",
    ),
    "invoke": Key(
        _OP_KINDS, "text", "used", "A formula or a bare call that uses fast kernels."
    ),
    "backward": Key(
        _OP_KINDS, "name", "used", "The backward op that is this entry's gradient."
    ),
    "intermediate": Key(
        _OP_KINDS, "list", "used_on_op", "Outputs that only the backward op can read."
    ),
    "no_need_buffer": Key(
        _OP_KINDS, "list", "used_on_backward_op", "Tensors whose values are not read."
    ),
    "traits": Key(_OP_KINDS, "list", "used_on_op", f"Any of {', '.join(TRAITS)}."),
    "non_differentiable": Key((OP,), "list", "used", "Tensors that have no gradient."),
    "autocast": Key(
        (OP,), AUTOCAST_POLICIES, "used", "The dtype to run in under autocast."
    ),
    "verify": Key(
        (OP,), "hints", "used", "Constraints on the test inputs of `gradsmith verify`."
    ),
    "forward": Key(
        (BACKWARD_OP,),
        "text",
        "used",
        "The forward signature. It renames the arguments by position.",
    ),
    "surrogate": Key(
        (BACKWARD_OP,), "bool", "used", "The rule is not the true derivative."
    ),
    "complex": Key(
        (BACKWARD_OP,), "bool", "used", "The rule is correct for complex values."
    ),
    "max_order": Key(
        (BACKWARD_OP,),
        "order",
        "used",
        "The highest derivative order at which the rule is correct.",
    ),
    "inplace": Key(_OP_KINDS, "any", "aliasing", "Paddle only. An error on a new op."),
    "view": Key(_OP_KINDS, "any", "aliasing", "Paddle only. An error on a new op."),
    **{
        name: Key(_OP_KINDS, "any", "unused", "Only Paddle reads this key.")
        for name in (
            *("infer_meta", "data_transform", "interfaces"),
            *("support_dygraph_mode", "support_tensor", "python_api"),
        )
    },
}

#: An entry kind -> its keys, by name.
KEYS = {
    kind: {name: key for name, key in _KEYS.items() if kind in key.kinds}
    for kind in KINDS
}
