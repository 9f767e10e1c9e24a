"""The generator formats only the snippets that the output directory does not contain."""

import json
import random
import shutil
from importlib.metadata import version

import black
import pytest

from gradsmith.codegen.driver import formatting
from tests.support.specs import CUBE, SQUARE, format_op_spec, generate_files, write_file


@pytest.fixture
def formatted_snippets(monkeypatch):
    """The list of all snippets that were passed to a formatter."""
    snippets, format_batch = [], formatting._format_batch
    monkeypatch.setattr(
        formatting,
        "_format_batch",
        lambda batch: snippets.extend(batch) or format_batch(batch),
    )
    return snippets


def test_recorded_formatter_versions_are_installed():
    expected = formatting.FORMATTER_VERSIONS
    assert {name: version(name) for name in expected} == expected


def test_assembled_modules_are_formatted(tmp_path):
    spec = format_op_spec(
        "out = reshape(x, x.shape[n + 1 :] + x.shape[: n + 1]) * 1e20",
        '(Tensor x, int n, str mode = "a", int[] dims = [1], *, bool flag = true)',
        extra='  description: "Two \\"lines\\".\\n\\nMore."\n',
    )
    files = generate_files(tmp_path, spec + CUBE)
    for name in ("__init__.py", "python/__init__.py", "python/ops.py"):
        text = files[name].decode()
        assert black.format_str(text, mode=black.Mode()) == text


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_fresh_clone_formats_only_the_edited_op(tmp_path, formatted_snippets, newline):
    edited = SQUARE + CUBE.replace("* 3", "* 4")
    expected = generate_files(tmp_path / "expected", edited)
    for name, content in generate_files(tmp_path / "origin", SQUARE + CUBE).items():
        write_file(tmp_path / "pkg", content.replace(b"\n", newline), name)
    formatted_snippets.clear()
    actual = generate_files(tmp_path, edited)
    assert {n: text.replace(b"\r\n", b"\n") for n, text in actual.items()} == expected
    templates = sorted(snippet.template for snippet in formatted_snippets)
    assert templates == ["cpp/op.cpp", "cpp/op.h", "python/op.py"]
    assert all("cube" in snippet.text for snippet in formatted_snippets)


def test_index_from_another_version_of_a_file_is_ignored(tmp_path):
    """A merge can combine a file and its digest with the other side's index."""
    expected = generate_files(tmp_path / "expected", CUBE)
    files = generate_files(tmp_path, CUBE.replace("* 3", "* 4"))
    manifest = json.loads(files["gradsmith.json"])
    manifest["snippets"] = json.loads(expected["gradsmith.json"])["snippets"]
    write_file(tmp_path, json.dumps(manifest), "pkg/gradsmith.json")
    assert generate_files(tmp_path, CUBE) == expected


@pytest.mark.parametrize("seed", range(4))
def test_corrupt_index_is_ignored(tmp_path, seed):
    expected, rng = generate_files(tmp_path / "origin", CUBE), random.Random(seed)
    shutil.copytree(tmp_path / "origin/pkg", tmp_path / "pkg")
    manifest = json.loads(expected["gradsmith.json"])
    for name, index in manifest["snippets"].items():
        choices = [index[: rng.randrange(len(index))], f"{index}0", 7, None]
        manifest["snippets"][name] = rng.choice(choices)
    write_file(tmp_path, json.dumps(manifest), "pkg/gradsmith.json")
    assert generate_files(tmp_path, CUBE) == expected
