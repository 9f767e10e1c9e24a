"""A built-in package skips compilation in a fresh clone, and never hides drift."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from gradsmith.cli import main
from gradsmith.codegen.driver import cache, compile_ops
from gradsmith.codegen.driver.generate import generate_package
from tests.support.specs import CUBE, format_op_spec, read_files, write_file


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A package with an empty cache, and stub sources in place of the generator's."""
    for name in ("codegen", "templates"):
        directory = tmp_path / name
        write_file(directory, "", "nested/module.py")
        write_file(directory, "", "nested/op.py.j2")
        monkeypatch.setattr(cache, name, SimpleNamespace(__path__=[str(directory)]))
    origin = tmp_path / "origin"
    generate_package([write_file(origin, CUBE)], origin / "pkg", "gradsmith")
    directory = shutil.copytree(origin, tmp_path / "clone")
    lowered_ops, lower_op = [], compile_ops.lower_op
    monkeypatch.setattr(
        compile_ops,
        "lower_op",
        lambda op, catalog: lowered_ops.append(op.name) or lower_op(op, catalog),
    )

    def run_generate(*flags):
        arguments = [directory / "ops.yaml", "-o", directory / "pkg", *flags]
        return main(["generate", *map(str, arguments), "--namespace", "gradsmith"])

    return SimpleNamespace(
        directory=directory,
        package=directory / "pkg",
        files=read_files(origin / "pkg"),
        lowered_ops=lowered_ops,
        run_generate=run_generate,
    )


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_fresh_clone_lowers_nothing(clone, newline):
    for name, content in read_files(clone.directory).items():
        write_file(clone.directory, content.replace(b"\n", newline), name)
    assert clone.run_generate("--check") == clone.run_generate() == 0
    assert not clone.lowered_ops


def test_spec_edit_is_detected(clone):
    write_file(clone.directory, CUBE.replace("* 3", "* 4"))
    assert clone.run_generate("--check") == 1
    assert clone.run_generate() == clone.run_generate("--check") == 0
    assert b"* 4" in read_files(clone.package)["python/ops.py"]


@pytest.mark.parametrize(
    "name", ["codegen/nested/module.py", "templates/nested/op.py.j2"]
)
def test_generator_edit_recompiles_and_equal_code_passes_check(clone, tmp_path, name):
    write_file(tmp_path, "# Edited.", name)
    assert clone.run_generate("--check") == 0
    assert clone.lowered_ops == ["cube"]
    assert clone.run_generate() == 0
    changed = dict(read_files(clone.package).items() - clone.files.items())
    assert list(changed) == ["gradsmith.json"]


def test_edit_or_deletion_of_any_generated_file_is_detected(clone):
    for name in clone.files.keys() - {"gradsmith.json"}:
        write_file(clone.package, clone.files[name] + b"# Edited.\n", name)
        assert clone.run_generate("--check") == clone.run_generate() == 1
        (clone.package / name).unlink()
        assert clone.run_generate("--check") == 1
        assert clone.run_generate() == 0
        assert read_files(clone.package) == clone.files


def test_fingerprint_from_the_other_side_of_a_merge_does_not_match(clone):
    write_file(clone.directory, CUBE.replace("* 3", "* 4"))
    assert clone.run_generate() == 0
    write_file(clone.directory, CUBE)
    manifest = json.loads((clone.package / "gradsmith.json").read_text())
    manifest["fingerprint"] = json.loads(clone.files["gradsmith.json"])["fingerprint"]
    write_file(clone.package, json.dumps(manifest, indent=2) + "\n", "gradsmith.json")
    assert clone.run_generate("--check") == 1


@pytest.mark.parametrize("base", [b"", b'||||||| base\n  "fingerprint": "0",\n'])
def test_conflict_in_the_fingerprint_is_repaired_without_force(clone, base):
    conflict = rb"<<<<<<< HEAD\n\g<0>" + base + rb"=======\n\g<0>>>>>>>> topic\n"
    manifest = re.sub(rb' *"fingerprint".*\n', conflict, clone.files["gradsmith.json"])
    write_file(clone.package, manifest, "gradsmith.json")
    assert clone.run_generate("--check") == 1
    assert clone.run_generate() == 0
    assert read_files(clone.package) == clone.files


def test_skipped_entries_are_not_hidden_from_a_later_run(clone):
    write_file(clone.directory, CUBE + format_op_spec("out = undefined"))
    assert clone.run_generate("--skip-invalid") == 0
    assert clone.run_generate() == 1
