"""`generate_package` updates the output directory incrementally and atomically."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gradsmith.cli import main
from gradsmith.codegen.driver import compile_ops
from gradsmith.codegen.driver.generate import generate_package
from gradsmith.codegen.spec.diagnostics import SpecError
from gradsmith.codegen.spec.source_files import LIBRARY_DIRECTORY
from gradsmith.errors import GradsmithError
from tests.support.specs import (
    CUBE,
    SQUARE,
    format_op_spec,
    generate_files,
    read_files,
    write_file,
)

CALLER = format_op_spec("out = cube(x) + 1", name="caller")


def get_file_versions(directory):
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in directory.rglob("*.*")
    }


def test_output_is_identical_in_serial_and_parallel_runs(tmp_path, monkeypatch):
    """The subprocess may use the process pool, and this process does not."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    many_ops = "".join(
        format_op_spec(f"out = cube(x) * {n}", name=f"op_{n}") for n in range(80)
    )
    specs = [
        write_file(tmp_path, CUBE, "a.yaml"),
        write_file(tmp_path, many_ops, "b.yaml"),
    ]
    generate_package(specs, tmp_path / "here/pkg")
    subprocess.run(
        [
            sys.executable,
            "-m",
            "gradsmith",
            "generate",
            "b.yaml",
            "a.yaml",
            "-o",
            "pkg",
        ],
        cwd=tmp_path,
        env={**os.environ, "PYTHONHASHSEED": "7"},
        check=True,
    )
    assert read_files(tmp_path / "pkg") == read_files(tmp_path / "here/pkg")


def test_output_does_not_depend_on_the_order_of_the_ops(tmp_path, monkeypatch):
    """The number of cores and the state of the cache both change that order."""
    monkeypatch.setattr(
        compile_ops,
        "map_in_parallel",
        lambda function, items, _: [function(items[::-1])],
    )
    committed = LIBRARY_DIRECTORY.parent / "generated" / "aten"
    # Start from the committed files, so that only differing snippets are formatted.
    shutil.copytree(committed, tmp_path / "aten")
    manifest = json.loads((committed / "gradsmith.json").read_text())
    del manifest["fingerprint"]
    write_file(tmp_path, json.dumps(manifest), "aten/gradsmith.json")
    generate_package([LIBRARY_DIRECTORY / "aten"], tmp_path / "aten", "gradsmith_aten")
    for path in (*tmp_path.rglob("*.py"), *tmp_path.rglob("*.h")):
        assert (
            path.read_text()
            == (committed / path.relative_to(tmp_path / "aten")).read_text()
        )


def test_only_changed_files_are_written(tmp_path):
    generate_files(tmp_path, SQUARE + CUBE)
    before = get_file_versions(tmp_path / "pkg")
    generate_files(tmp_path, "# A comment.\n" + SQUARE + CUBE)
    assert get_file_versions(tmp_path / "pkg") == before
    generate_files(tmp_path, SQUARE + CUBE.replace("* 3", "* 4"))
    after = get_file_versions(tmp_path / "pkg")
    written = {path.name for path in after if after[path] != before[path]}
    assert {"cube.h", "ops.py"} <= written
    assert not written & {"square.h", "square.cpp", "__init__.py"}


@pytest.mark.parametrize(
    ("edited", "expected_ops"),
    [
        (CUBE.replace("* 3", "* 4") + SQUARE + CALLER, ["cube", "caller"]),
        (CUBE + SQUARE.replace("x * x", "x * -x") + CALLER, ["square"]),
        (CUBE + SQUARE + CALLER + format_op_spec("out = x + x", name="other"), ["other"]),
        (CUBE.replace("cube", "cubic") + format_op_spec("out = x", name="cube") + SQUARE + CALLER, ["cubic", "cube", "caller"]),
    ],
)  # fmt: skip
def test_edit_recompiles_only_dependent_ops(
    tmp_path, monkeypatch, edited, expected_ops
):
    uncached = generate_files(tmp_path / "uncached", edited)
    generate_files(tmp_path, CUBE + SQUARE + CALLER)
    lowered, lower = [], compile_ops.lower_op
    monkeypatch.setattr(
        compile_ops,
        "lower_op",
        lambda op, catalog: lowered.append(op.name) or lower(op, catalog),
    )
    assert generate_files(tmp_path, edited) == uncached
    assert lowered == expected_ops


def test_new_op_shadows_a_built_in_op(tmp_path):
    caller = format_op_spec("out = tanh(x)")
    generate_files(tmp_path, caller)
    both = caller + format_op_spec("out = x * 0.125", name="tanh")
    assert b"0.125" in generate_files(tmp_path, both)["cpp/ops/f.h"]


def test_removed_ops_are_deleted_and_user_files_are_preserved(tmp_path):
    generate_files(tmp_path, SQUARE + CUBE)
    user_files = {"notes.txt": b"a", "cpp/ops/mine.cpp": b"b", "python/mine.py": b"c"}
    for name, text in user_files.items():
        write_file(tmp_path / "pkg", text, name)
    assert (
        generate_files(tmp_path, SQUARE)
        == generate_files(tmp_path / "uncached", SQUARE) | user_files
    )


def test_deleted_output_is_restored(tmp_path):
    expected = generate_files(tmp_path, SQUARE)
    (tmp_path / "pkg/cpp/ops/square.h").unlink()
    assert generate_files(tmp_path, SQUARE) == expected


def test_bytecode_of_a_rewritten_module_is_deleted(tmp_path):
    generate_files(tmp_path, CUBE)
    bytecode = write_file(tmp_path, "old", "pkg/python/__pycache__/ops.cpython-311.pyc")
    generate_files(tmp_path, CUBE.replace("* 3", "* 4"))
    assert not bytecode.exists()


@pytest.mark.parametrize("conflicting_name", ["README.md", "python"])
def test_conflicting_user_file_aborts_the_run(tmp_path, conflicting_name):
    write_file(tmp_path / "pkg", "mine", conflicting_name)
    with pytest.raises((GradsmithError, OSError), match=conflicting_name):
        generate_files(tmp_path, SQUARE)
    assert [path.name for path in (tmp_path / "pkg").rglob("*")] == [conflicting_name]
    assert read_files(tmp_path / "pkg") == {conflicting_name: b"mine"}


def test_a_failed_run_changes_nothing(tmp_path):
    with pytest.raises(SpecError):
        generate_files(tmp_path, format_op_spec("out = nope"))
    assert not (tmp_path / "pkg").exists()
    before = generate_files(tmp_path, SQUARE)
    with pytest.raises(SpecError):
        generate_files(tmp_path, CUBE + format_op_spec("out = nope"))
    assert read_files(tmp_path / "pkg") == before


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ('{"format": 2, "files": []}', "newer gradsmith"),
        ('{"format": 1, "files": ["../ops.yaml"]}', "outside the directory"),
        ("<<<<<<< HEAD", "cannot read the manifest"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, manifest, message):
    write_file(tmp_path, manifest, "pkg/gradsmith.json")
    with pytest.raises(GradsmithError, match=message):
        generate_files(tmp_path, SQUARE)


@pytest.mark.parametrize("name", ["my-ops", "class", "torch", "json", "gradsmith"])
def test_directory_name_must_be_a_valid_package_name(tmp_path, name):
    with pytest.raises(GradsmithError, match="package's name"):
        generate_package([write_file(tmp_path, SQUARE)], tmp_path / name)


def test_check_shows_drift_and_writes_nothing(tmp_path, capsys):
    before = generate_files(tmp_path, SQUARE + CUBE)
    command = ["generate", str(tmp_path / "ops.yaml"), "-o", str(tmp_path / "pkg")]
    assert main([*command, "--check"]) == 0
    write_file(tmp_path, CUBE.replace("* 3", "* 4"))
    for _ in range(2):
        assert main([*command, "--check"]) == 1
        captured = capsys.readouterr().out
        assert "stale: cpp/ops/square.h" in captured
        assert any(
            line[0] == "+" and "* 4" in line for line in captured.splitlines(True)
        )
    assert read_files(tmp_path / "pkg") == before
    assert main(command) == main([*command, "--check"]) == 0


def test_skip_invalid_skips_dependents_of_invalid_entries(tmp_path, capsys):
    specs = (
        CUBE.replace("* 3", "* three")
        + CALLER
        + format_op_spec("out = nope", name="tanh")
        + format_op_spec("out = tanh(x)", name="not_the_built_in_tanh")
        + format_op_spec("out = x", name="dangling", extra="  backward: absent\n")
    )
    clean = generate_files(tmp_path / "clean", SQUARE)
    command = [
        "generate",
        str(write_file(tmp_path, specs + SQUARE)),
        "-o",
        str(tmp_path / "pkg"),
    ]
    for _ in range(2):  # The second run is a cache hit.
        assert main([*command, "--skip-invalid"]) == 0
        captured = capsys.readouterr()
        skipped_entries = (
            "caller, cube, cube_grad, dangling, not_the_built_in_tanh, tanh"
        )
        assert f"left out: {skipped_entries}\n" in captured.out
        assert "`three` is not defined" in captured.err
    assert read_files(tmp_path / "pkg") == clean
    assert main(command) == 1


def test_skip_invalid_does_not_skip_an_unparsable_file(tmp_path):
    with pytest.raises(SpecError, match="not valid YAML"):
        generate_files(tmp_path, SQUARE + "- [", skip_invalid=True)


def _exit_at_step(step, directory):
    """Exit at the `step`th write or rename in `directory`, truncating a write."""
    steps = itertools.count()

    def wrap_method(original):
        def call_or_exit(path, *data, **options):
            if directory in path.parents and next(steps) == step:
                if data and isinstance(data[0], bytes):
                    original(path, data[0][: len(data[0]) // 2])
                os._exit(9)
            return original(path, *data, **options)

        return call_or_exit

    Path.write_bytes, Path.replace = wrap_method(Path.write_bytes), wrap_method(
        Path.replace
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_killed_run_truncates_no_file(tmp_path):
    old, new = generate_files(tmp_path / "old", SQUARE), generate_files(tmp_path, CUBE)
    output = tmp_path / "pkg"
    for step in itertools.count():
        shutil.rmtree(output)
        shutil.copytree(tmp_path / "old/pkg", output)
        if (child := os.fork()) == 0:
            try:
                _exit_at_step(step, output)
                generate_files(tmp_path, CUBE)
            finally:
                os._exit(0)
        was_killed = os.waitpid(child, 0)[1] != 0
        for name, text in read_files(output).items():
            if not name.endswith((".partial", "gradsmith.json")):
                assert text in (old.get(name), new.get(name))
        # The next run may have other specs than the killed one.
        specs, expected = (CUBE, new) if step % 2 else (SQUARE, old)
        assert generate_files(tmp_path, specs) == expected
        if not was_killed:
            break
    assert step > 12
