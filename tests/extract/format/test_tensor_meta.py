"""Parsing and formatting of tensor metadata files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradsmith.errors import GradsmithError
from gradsmith.extract.format.tensor_meta import TensorMeta, format_metas, parse_metas
from tests.extract.helpers import PROPERTY_SETTINGS

NUMBERS = st.floats() | st.integers(-(2**63), 2**63)


@st.composite
def generate_metas(draw_value):
    data = draw_value(
        st.none() | st.lists(NUMBERS | st.booleans() | st.complex_numbers(), max_size=4)
    )
    shape = (
        (len(data),)
        if data is not None
        else tuple(draw_value(st.lists(st.integers(0, 9))))
    )
    statistics = [draw_value(st.none() | NUMBERS) for _ in range(4)]
    original_name = draw_value(st.none() | st.text().filter(lambda text: text != "x"))
    return TensorMeta(
        "x", shape, "torch.float32", shape or None, *statistics, data, original_name
    )


@PROPERTY_SETTINGS
@given(st.lists(generate_metas(), max_size=3))
def test_metas_round_trip_in_any_source_layout(expected_metas):
    text = format_metas(expected_metas)
    variants = [text, text.replace("\n    ", "\n\t"), text.replace("\n", "\r\n")]
    wrapped = text.replace('\n    name = "x"', '\n    name = (\n        "x"\n    )')
    for variant in [*variants, wrapped, f"\ufeff# a note\n{text}"]:
        assert repr(parse_metas(variant.encode(), "metas")) == repr(expected_metas)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("shape = open('touched', 'w')", "metas:3: `shape` is not a literal"),
        ("shape = [2, -1]", "metas:1: `shape` must be a list of non-negative integers"),
        ("data = [1, 2]", "metas:1: `data` must contain 1 numbers"),
        ("mean = 'high'", "must be numbers"),
        ("shape = [1", "metas:3"),
        ("shape = " + "[" * 999 + "]" * 999, "metas:3: too many nested"),
    ],
    ids=range(6),
)
def test_invalid_meta_reports_its_location_without_executing(
    tmp_path, monkeypatch, line, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GradsmithError, match=message):
        parse_metas(f'class Meta:\n    name = "x"\n    {line}\n'.encode(), "metas")
    assert not list(tmp_path.iterdir())
