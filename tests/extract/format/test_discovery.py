"""The expansion of source arguments into named sources."""

import pytest

from gradsmith.extract import extract
from gradsmith.extract.format.discovery import find_sources
from tests.extract.helpers import (
    get_outcomes,
    snapshot_directory,
    write_sample,
)


def test_list_file_accepts_bom_crlf_comments_and_relative_paths(tmp_path):
    for name in ("repo/samples/a", "outside", "absolute"):
        write_sample(tmp_path / name)
    (tmp_path / "repo/config").mkdir()
    lines = ["# note", " samples/a/ ", "", "../../outside", str(tmp_path / "absolute")]
    list_file = tmp_path / "repo/config/list.txt"
    list_file.write_text(
        "\r\n".join([*lines, "samples/a", "gone"]), encoding="utf-8-sig"
    )
    before = snapshot_directory(tmp_path)
    report = extract(list_file, tmp_path / "out", jobs=0)
    expected_successes = dict.fromkeys(
        ["samples/a", "outside", "absolute"], "extracted"
    )
    assert get_outcomes(report) == expected_successes | {"gone": "failed"}
    after = snapshot_directory(tmp_path)
    assert {
        path: after[path] for path in after if path.split("/")[0] != "out"
    } == before


@pytest.mark.parametrize(
    ("use_flat_names", "expected"), [(True, ["a_m", "b_m"]), (False, ["a/m", "b/m"])]
)
def test_duplicate_names_are_disambiguated(tmp_path, use_flat_names, expected):
    arguments = [str(write_sample(tmp_path / parent / "m")) for parent in "ab"]
    assert [
        source.name
        for source in find_sources(arguments, tmp_path / "out", use_flat_names)
    ] == expected
