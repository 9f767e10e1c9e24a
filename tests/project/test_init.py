"""`gradsmith init`. tests/integration/test_installation.py builds a project's wheel."""

import shlex
import tomllib
from importlib import metadata

import pytest
import yaml

from gradsmith.cli import main
from tests.support.specs import read_files, write_file

SOURCE = ["--source", "git+https://example.invalid/gradsmith@1234"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_workflow_detects_a_package_that_differs_from_its_specs(tmp_path, monkeypatch):
    assert main(["init", "fast-ops", *SOURCE]) == 0
    monkeypatch.chdir(project := tmp_path / "fast-ops")
    pyproject = tomllib.loads((project / "pyproject.toml").read_text())
    assert pyproject["project"]["dependencies"] == [f"gradsmith @ {SOURCE[1]}"]
    workflow = yaml.safe_load((project / ".github/workflows/ci.yml").read_text())
    commands = [step.get("run", "") for step in workflow["jobs"]["test"]["steps"]]
    (command,) = (shlex.split(text) for text in commands if "generate --check" in text)
    assert main(command[1:]) == 0
    specs = project / "opspecs/ops.yaml"
    specs.write_text(specs.read_text().replace("sin(", "cos("))
    assert main(command[1:]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["existing", *SOURCE], "Makefile exists"),
        (["json", *SOURCE], "invalid or reserved"),
        (['a"b', *SOURCE], "invalid or reserved"),
        (["ops_", *SOURCE], "must not end in _"),
        (["ops", "--source", "gradsmith"], "must be a URL"),
    ],
)
def test_invalid_arguments_write_nothing(tmp_path, capsys, arguments, message):
    write_file(tmp_path, "all:", "existing/Makefile")
    assert main(["init", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert read_files(tmp_path) == {"existing/Makefile": b"all:"}


def test_unknown_source_is_an_error(monkeypatch, capsys):
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    assert main(["init", "ops"]) == 1
    assert "Pass --source" in capsys.readouterr().err
