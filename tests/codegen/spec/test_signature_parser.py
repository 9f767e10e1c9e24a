"""Parsing of signatures and default values."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.diagnostics import Location, Source, Text
from gradsmith.codegen.spec.model import Argument, Signature
from gradsmith.codegen.spec.signature_parser import parse_forward, parse_inputs

INTEGERS = st.integers(-(2**63), 2**63 - 1)
FLOATS = st.floats(allow_nan=False)
VALUE_STRATEGIES = {
    types.TENSOR: st.nothing(),
    types.INT: INTEGERS,
    types.FLOAT: FLOATS,
    types.BOOL: st.booleans(),
    types.SCALAR: INTEGERS | FLOATS | st.booleans(),
    types.STR: st.text(max_size=8) | st.text(",()[]{}\"'\\=-> ", max_size=8),
    **{
        value_type: st.sampled_from(names)
        for value_type, names in types.SYMBOLS.items()
    },
}
NAMES = st.from_regex(r"[A-Za-z_][A-Za-z0-9_]{0,5}", fullmatch=True)


def make_text(value):
    return Text(value, Location(Source("a.yaml", "a.yaml", value)))


@st.composite
def generate_argument(draw, name, keyword_only):
    value_type = draw(st.sampled_from(list(VALUE_STRATEGIES)))
    values = VALUE_STRATEGIES[value_type]
    for wrapper in draw(st.sampled_from(["", "?", "[", "[?", "?["])):
        if wrapper == "?":
            value_type, values = types.make_optional(value_type), st.none() | values
        else:
            items = st.just([]) if values.is_empty else st.lists(values, max_size=3)
            value_type, values = types.make_list(value_type), items.map(tuple)
    if values.is_empty or draw(st.booleans()):
        return Argument(name, value_type, keyword_only=keyword_only)
    return Argument(name, value_type, True, draw(values), keyword_only)


@st.composite
def generate_signature(draw):
    names = draw(st.lists(NAMES, max_size=5, unique=True))
    positional_count = draw(st.integers(0, len(names)))
    inputs = [
        draw(generate_argument(name, index >= positional_count))
        for index, name in enumerate(names)
    ]
    outputs = [
        Argument(name, draw(st.sampled_from([types.TENSOR, types.TENSORS, types.INT])))
        for name in draw(st.lists(NAMES, min_size=1, max_size=3, unique=True))
    ]
    return Signature(tuple(inputs), tuple(outputs))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(generate_signature())
def test_printing_and_parsing_round_trip(signature):
    printed = f"f{signature.args_text} -> {signature.output_text}"
    _, parsed = parse_forward(make_text(printed))
    assert repr(parsed) == repr(
        signature
    )  # Unlike `==`, this distinguishes 1 from True.


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        ("float a = 1.0f", 1.0),
        ("float a=.5f", 0.5),
        ("float a = 1.0f/4", 0.25),
        ("int64_t a = 0L", 0),
        ("int64_t a = INT64_MAX", 2**63 - 1),
        ("int a = (2 << 12) - 1", 8191),
        ("bool a = true", True),
        ('str a = ""', ""),
        ("IntArray a = {}", ()),
        ("int[] a = {1, 1}", (1, 1)),
        ('Scalar(double) a = "1e-5"', 1e-5),
        ("DataType a = DataType::FLOAT32", "float32"),
        ("DataType a = DataType::UNDEFINED", None),
        ("Place a = CPUPlace()", "cpu"),
        ("DataLayout a = DataLayout::NCHW", "NCHW"),
    ],
)
def test_paddle_default_values_are_parsed(declaration, expected):
    (argument,) = parse_inputs(make_text(f"({declaration})"))
    assert repr(argument.default) == repr(expected)
