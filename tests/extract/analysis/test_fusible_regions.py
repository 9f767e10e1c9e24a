"""The detection of fusible regions."""

import pytest

from tests.extract.helpers import (
    run_extraction,
    write_sample,
)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x.sin().mul(2).mm(w).relu().exp()", {"sin-mul": True, "relu-exp": True}),
        ("x.sin().view(16).cos()", {"sin-cos": True}),
        ("x.mul(2).softmax(-1)", {"mul-softmax": True}),
        ("x * x.pow(2).mean(-1, True)", {"pow-mean-mul": True}),
        ("x.exp().mul(w[0])", {"exp-mul": True}),
        ("x.exp().mul(w[0]).add(w[:, :1])", {"exp-mul-add": False}),
        ("x.mul(2).softmax(0)", {}),
        ("x.exp().sum(0, True).mm(w).t().neg()", {"exp-sum": True}),
        ("x.sum(0) * w", {}),
        ("x.sum(1) * w", {}),
        ("x.sin()[1:].cos()", {}),
    ],
)
def test_fusible_regions_report_backward_fusibility(tmp_path, body, expected):
    source = write_sample(tmp_path / "m", f"return ({body},)", x=[4, 4], w=[4, 4])
    entries = run_extraction(source, tmp_path / "out", subgraphs=["fusible"]).sections[
        "fusible"
    ]
    actual = {
        entry["name"].rpartition("-")[0]: entry["backward_is_fusible"]
        for entry in entries
    }
    assert actual == expected
