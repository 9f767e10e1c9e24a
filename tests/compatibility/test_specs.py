"""Specs of commit ca6977e generate, also over the package that it wrote from them."""

import shutil

import pytest

from gradsmith.cli import main
from tests.support.specs import read_files


@pytest.mark.parametrize("edit", [b"", b"# My edit.\n"])
def test_regeneration_needs_no_flag_and_loses_no_edit(
    copy_fixture, tmp_path, capsys, edit
):
    specs, package = copy_fixture("specs"), copy_fixture("released_ops")
    with (package / "python/ops.py").open("ab") as file:
        file.write(edit)
    before = read_files(package)
    for output in (tmp_path / "released_ops", package):
        assert main(["generate", str(specs), "-o", str(output)]) == 0
    message, preserved = capsys.readouterr().err, read_files(package)
    for backup in package.glob(".gradsmith-backup/*"):
        assert str(backup) in message
        preserved |= read_files(backup)
        shutil.rmtree(backup)
    del before["gradsmith.json"]
    assert before.items() <= preserved.items()
    assert read_files(package) == read_files(tmp_path / "released_ops")
